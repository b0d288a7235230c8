"""Kill a two-rank run with SIGKILL at random moments, continue it each time, and compare it with an unbroken run.

python scripts/kill_and_continue.py [--kills 30] [--seed 0] [overrides of train.py]
"""

import argparse
import json
import os
import random
import signal
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from pathlib import Path

import safetensors.numpy
from forked_job import ForkedJob

SETTINGS = [
    *("encoder=tiny", "encoder.widths=[8,16]", "encoder.strides=[2,2]", "method.hidden_dim=32", "train.device=cpu"),
    *("train.batch_size=128", "train.log_every=1", "train.checkpoint_every=3", "eval.every=0"),
]


class Attempt(ForkedJob):
    def __init__(self, run_dir: Path, overrides: list[str]) -> None:
        super().__init__(["train", *overrides, f"run_dir={run_dir}"], ranks=2)
        self.run_dir = run_dir

    def expect(self, condition: Callable[[], bool], pause: float = 0.002) -> None:
        if not self.wait_for(condition, pause):
            sys.exit(f"the run ended before it could be killed:\n{self.output}")

    def has_begun(self) -> bool:
        return any(word in self.output for word in ("writing to", "resuming"))

    def start_up_for(self, seconds: float) -> None:
        end = time.monotonic() + seconds
        self.expect(lambda: time.monotonic() > end or self.has_begun())

    def reach(self, step: int) -> None:
        self.expect(self.has_begun)
        self.expect(lambda: len(logged_losses(self.run_dir)) >= step)

    def freeze_during_a_save(self) -> None:
        """Leave rank 0 stopped with a checkpoint half written."""
        folder = self.run_dir / "checkpoints"
        known = len(logged_losses(self.run_dir))

        def is_caught() -> bool:
            if not any(folder.glob(".*")):
                return False
            os.kill(self.ranks[0].pid, signal.SIGSTOP)
            os.waitid(os.P_PID, self.ranks[0].pid, os.WSTOPPED)
            if not (caught := any(folder.glob(".*"))):
                os.kill(self.ranks[0].pid, signal.SIGCONT)
            return caught

        if any(folder.glob(".*")):  # The last kill's remains, which the next save clears away.
            self.expect(lambda: not any(folder.glob(".*")) or len(logged_losses(self.run_dir)) > known + 6)
        self.expect(is_caught, pause=0.0002)

    def kill_in_turn(self, order: list[int], gap: float) -> None:
        """One rank, and after `gap` seconds the other, as a launcher would."""
        for rank, pause in zip(order, (gap, 0), strict=True):
            self.ranks[rank].kill()
            self.ranks[rank].join()
            time.sleep(pause)

    def finish(self) -> None:
        if not self.wait().has_succeeded:
            sys.exit(f"the run failed:\n{self.output}")


def logged_losses(run_dir: Path) -> list[tuple[int, float]]:
    path = run_dir / "metrics.jsonl"
    rows = map(json.loads, path.read_text().split("\n")[:-1] if path.exists() else [])
    return [(row["step"], row["loss"]) for row in rows]


def outcome(run_dir: Path) -> dict[str, object]:
    def tensors(path: Path) -> dict[str, bytes]:
        return {name: array.tobytes() for name, array in safetensors.numpy.load_file(path).items()}

    return {
        "the encoder's weights": tensors(run_dir / "encoder.safetensors"),
        "the last checkpoint": tensors(max(run_dir.glob("checkpoints/step_*"))),
        "clusters.csv": (run_dir / "clusters.csv").read_bytes(),
        "the logged losses": logged_losses(run_dir),
    }


def kill_often(run_dir: Path, overrides: list[str], kills: int, steps: int, chance: random.Random) -> Counter[str]:
    kinds = [("a save", "a step", "start-up", "a step")[number % 4] for number in range(kills - 1)]
    chance.shuffle(kinds)
    # The last third is a margin, lest the run end before a save has been caught.
    targets = sorted(chance.randrange(1, steps * 2 // 3) for _ in kinds)
    landed: Counter[str] = Counter()
    for kind, target in [*zip(kinds, targets, strict=True), ("the final clustering", steps)]:
        attempt = Attempt(run_dir, overrides)
        order = chance.sample([0, 1], 2)
        if kind == "start-up":
            attempt.start_up_for(chance.uniform(0, 1.5))
        else:
            attempt.reach(target)
        if kind == "a save":
            attempt.freeze_during_a_save()
        else:
            time.sleep(chance.uniform(0, 0.05))
        attempt.kill_in_turn(order, chance.uniform(0, 0.1))
        landed[kind] += attempt.ranks[order[0]].exitcode == -signal.SIGKILL
        print(f"killed rank {order[0]} first, in {kind}, with {len(logged_losses(run_dir))} of {steps} steps logged")
    return landed


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--kills", type=int, default=30)
    parser.add_argument("--seed", type=int, default=0, help="of the moments")
    parser.add_argument("overrides", nargs="*")
    options = parser.parse_args()
    overrides = [*SETTINGS, f"train.epochs={6 + options.kills // 2}", *options.overrides]
    sys.stdout.reconfigure(line_buffering=True)
    with tempfile.TemporaryDirectory() as folder:
        unbroken = Path(folder, "unbroken")
        killed = Path(folder, "killed")
        Attempt(unbroken, overrides).finish()
        steps = len(logged_losses(unbroken))
        landed = kill_often(killed, overrides, options.kills, steps, random.Random(options.seed))
        Attempt(killed, overrides).finish()
        expected = outcome(unbroken)
        found = outcome(killed)
    print(f"{landed.total()} kills: " + ", ".join(f"{count} in {kind}" for kind, count in landed.items()))
    for name in expected:
        print(f"{name}: {'identical' if found[name] == expected[name] else 'DIFFERENT'}")
    sys.exit(found != expected)


if __name__ == "__main__":
    main()
