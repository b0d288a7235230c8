"""Kill a two-rank run with SIGKILL at random moments, continue it each time, and compare it with an unbroken run.

python scripts/kill_and_continue.py [--kills 30] [--seed 0] [overrides of train.py]
"""

import argparse
import json
import multiprocessing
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

from equipart.launch.processes import Hosts
from equipart.training.main import main as train

SETTINGS = [
    *("encoder=tiny", "encoder.widths=[8,16]", "encoder.strides=[2,2]", "method.hidden_dim=32", "train.device=cpu"),
    *("train.batch_size=128", "train.log_every=1", "train.checkpoint_every=3", "eval.every=0"),
]
PATIENCE_SECONDS = 300


class Attempt:
    """Two ranks, forked from this process so that none has to import torch again."""

    def __init__(self, run_dir: Path, overrides: list[str]) -> None:
        self.run_dir, self.output = run_dir, run_dir.with_suffix(".txt")
        self.output.write_text("")
        hosts, arguments = Hosts.alone(2), [*overrides, f"run_dir={run_dir}"]
        fork = multiprocessing.get_context("fork")
        self.ranks = [fork.Process(target=self._rank, args=(hosts.variables(rank), arguments)) for rank in range(2)]
        for rank in self.ranks:
            rank.start()

    def _rank(self, variables: dict[str, str], arguments: list[str]) -> None:
        import torch

        torch.set_num_threads(1)
        os.environ.update(variables)
        with self.output.open("a") as output:
            os.dup2(output.fileno(), 1)
            os.dup2(output.fileno(), 2)
        sys.argv[1:] = arguments
        train()

    def wait_for(self, condition: Callable[[], bool], pause: float = 0.002) -> None:
        deadline = time.monotonic() + PATIENCE_SECONDS
        while not condition():
            if time.monotonic() > deadline or any(rank.exitcode is not None for rank in self.ranks):
                self.kill([0, 1], 0)
                sys.exit(f"the run ended or hung before it could be killed:\n{self.output.read_text()}")
            time.sleep(pause)

    def has_begun(self) -> bool:
        return any(word in self.output.read_text() for word in ("writing to", "continuing"))

    def start_up_for(self, seconds: float) -> None:
        end = time.monotonic() + seconds
        self.wait_for(lambda: time.monotonic() > end or self.has_begun())

    def reach(self, step: int) -> None:
        self.wait_for(self.has_begun)
        self.wait_for(lambda: len(logged_losses(self.run_dir)) >= step)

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
            self.wait_for(lambda: not any(folder.glob(".*")) or len(logged_losses(self.run_dir)) > known + 6)
        self.wait_for(is_caught, pause=0.0002)

    def kill(self, order: list[int], gap: float) -> None:
        """One rank, and after `gap` seconds the other, as a launcher would."""
        for rank, pause in zip(order, (gap, 0), strict=True):
            self.ranks[rank].kill()
            self.ranks[rank].join()
            time.sleep(pause)

    def finish(self) -> None:
        for rank in self.ranks:
            rank.join(PATIENCE_SECONDS)
        if any(rank.exitcode != 0 for rank in self.ranks):
            self.kill([0, 1], 0)
            sys.exit(f"the run failed:\n{self.output.read_text()}")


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
        attempt, order = Attempt(run_dir, overrides), chance.sample([0, 1], 2)
        if kind == "start-up":
            attempt.start_up_for(chance.uniform(0, 1.5))
        else:
            attempt.reach(target)
        if kind == "a save":
            attempt.freeze_during_a_save()
        else:
            time.sleep(chance.uniform(0, 0.05))
        attempt.kill(order, chance.uniform(0, 0.1))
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
        unbroken, killed = Path(folder, "unbroken"), Path(folder, "killed")
        Attempt(unbroken, overrides).finish()
        steps = len(logged_losses(unbroken))
        landed = kill_often(killed, overrides, options.kills, steps, random.Random(options.seed))
        Attempt(killed, overrides).finish()
        expected, found = outcome(unbroken), outcome(killed)
    print(f"{landed.total()} kills: " + ", ".join(f"{count} in {kind}" for kind, count in landed.items()))
    for name in expected:
        print(f"{name}: {'identical' if found[name] == expected[name] else 'DIFFERENT'}")
    sys.exit(found != expected)


if __name__ == "__main__":
    main()
