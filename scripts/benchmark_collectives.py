"""The host's collectives in a training step on CPU ranks, and the time that they take.

python scripts/benchmark_collectives.py [--ranks 8] [--steps 60] [OVERRIDES]

As on GPUs, the host gets a gloo group of its own, so those of the networks and the loss are not counted. A collective
blocks if it is awaited before any step has run beside it. The run reads a folder, and logs none of these steps.
"""

import argparse
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import measure
import numpy as np
import torch
import torch.distributed as dist
from PIL import Image

from equipart.distributed import generalized_all_gather, get_global_gloo_group
from equipart.training import compose_settings, train
from equipart.training.step import Trainer

IMAGES_PER_RANK = 4
WARM_UP_STEPS = 5


class Finished(SystemExit):
    """Leaves the run before its clustering."""


class Recorder:
    """Fills a row for each step: collectives, blocking ones, the seconds spent in them, and the time of its start."""

    def __init__(self, steps: int) -> None:
        self.rows: list[list[float]] = [[0, 0, 0, 0]]
        self._steps = steps
        self._host = get_global_gloo_group()
        self._started: dict[dist.Work, int] = {}
        for name in ("allreduce", "allgather", "broadcast", "gather"):
            setattr(dist.ProcessGroup, name, self._starting(getattr(dist.ProcessGroup, name)))
        dist.Work.wait = self._waiting(dist.Work.wait)  # type: ignore[method-assign]
        Trainer.train_step = self._stepping(Trainer.train_step)  # type: ignore[method-assign]

    def _timed(self, function: Callable[..., Any], *arguments: Any) -> Any:
        began = time.perf_counter()
        result = function(*arguments)
        self.rows[-1][2] += time.perf_counter() - began
        return result

    def _starting(self, collective: Callable[..., Any]) -> Callable[..., Any]:
        def start(group: dist.ProcessGroup, *arguments: Any) -> Any:
            if group is not self._host:
                return collective(group, *arguments)
            work = self._timed(collective, group, *arguments)
            self.rows[-1][0] += 1
            self._started[work] = len(self.rows)
            return work

        return start

    def _waiting(self, wait: Callable[..., Any]) -> Callable[..., Any]:
        def finish(work: dist.Work, *arguments: Any) -> Any:
            if work not in self._started:
                return wait(work, *arguments)
            self.rows[-1][1] += self._started.pop(work) == len(self.rows)
            return self._timed(wait, work, *arguments)

        return finish

    def _stepping(self, train_step: Callable[..., Any]) -> Callable[..., Any]:
        def step(*arguments: Any) -> Any:
            if len(self.rows) > self._steps:
                raise Finished
            self.rows.append([0, 0, 0, time.perf_counter()])
            return train_step(*arguments)

        return step


def run_rank(rank: int, ranks: int, steps: int, folder: Path, overrides: list[str]) -> None:
    torch.set_num_threads(1)
    # Under this name for gloo, equipart keeps the host's group apart, as it does under NCCL.
    dist.init_process_group("cpu:gloo", f"file://{folder}/store", world_size=ranks, rank=rank)
    recorder = Recorder(WARM_UP_STEPS + steps + 1)
    settings = [f"data.root={folder}/images", f"run_dir={folder}/run", f"train.batch_size={IMAGES_PER_RANK * ranks}"]
    settings += ["data=folder", "preset=tiny", "clusters=2", "train.epochs=1", "train.log_every=1000000"]
    try:
        train(compose_settings([*settings, "train.device=cpu", "train.workers=0", *overrides]))
    except Finished:
        rows = np.array(recorder.rows[1 + WARM_UP_STEPS :])
        means = [*rows[:-1, :3].mean(axis=0), np.diff(rows[:, 3]).mean()]
        count, blocking, seconds, step = map(statistics.mean, zip(*generalized_all_gather(means), strict=True))
        if rank == 0:
            title = f"Means of {steps} steps on {ranks} ranks; {measure.describe(torch.device('cpu'))}"
            row = [f"{count:g}", f"{blocking:g}", f"{1e3 * seconds:.2f}", f"{1e3 * step:.1f}"]
            measure.print_table(title, ["host collectives", "blocking", "ms in them", "ms for the step"], [row])
    dist.destroy_process_group()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--ranks", type=int, default=8)
    parser.add_argument("--steps", type=int, default=60)
    parser.add_argument("overrides", nargs="*")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "images").mkdir()
        count = IMAGES_PER_RANK * options.ranks * (WARM_UP_STEPS + options.steps + 4)
        for number, pixels in enumerate(np.random.default_rng(0).integers(0, 256, (count, 16, 16, 3), np.uint8)):
            Image.fromarray(pixels).save(folder / f"images/{number}.png")
        arguments = options.ranks, options.steps, folder, options.overrides
        torch.multiprocessing.start_processes(run_rank, arguments, options.ranks, start_method="fork")


if __name__ == "__main__":
    main()
