"""Each rank's peak resident memory when a run starts, when it resumes, and when another starts from it. Linux only.

python scripts/benchmark_resuming.py [OVERRIDES]

Each job takes one step on two CPU ranks, saves, and writes its results. The default checkpoint has 200 MiB.
The heap's fragmentation moves a peak by up to 100 MiB. For steady figures, have glibc return large blocks:

MALLOC_MMAP_THRESHOLD_=1048576 MALLOC_TRIM_THRESHOLD_=0 python scripts/benchmark_resuming.py
"""

import os
import sys
import tempfile
from pathlib import Path

import measure
import numpy as np
import torch

from equipart.cli import hydra_main
from equipart.launch.processes import Hosts

RANKS = 2
DEFAULTS = ["encoder.widths=[696,696,696,696,696]", "encoder.strides=[2,2,2,2,2]", "encoder.grid=1", "optim.name=adamw"]
DEFAULTS += ["train.batch_size=4", "train.device=cpu", "eval.kmeans_restarts=1", "data=arrays", "preset=tiny"]


def run_rank(rank: int, hosts: Hosts, folder: Path, overrides: list[str]) -> None:
    os.environ.update(hosts.variables(rank))
    sys.argv[1:] = [*DEFAULTS, f"data.root={folder}", "clusters=2", *overrides, *sys.argv[1:]]
    hydra_main.main()
    (folder / f"peak_{rank}").write_text(f"{measure._read_status_bytes('VmHWM') / 2**20:,.0f}")


def main() -> None:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        np.savez(folder / "train.npz", images=np.random.default_rng(0).integers(0, 256, (16, 16, 16), np.uint8))
        jobs = {
            "start": [f"run_dir={folder}/run", "train.max_steps=1"],
            "resume": [f"run_dir={folder}/run", "train.max_steps=2"],
            "init_from": [f"run_dir={folder}/other", "train.max_steps=1", f"init_from={folder}/run"],
        }
        rows = []
        for job, overrides in jobs.items():
            arguments = Hosts.alone(RANKS), folder, overrides
            torch.multiprocessing.start_processes(run_rank, arguments, RANKS, start_method="fork")
            rows.append([job, *((folder / f"peak_{rank}").read_text() for rank in range(RANKS))])
        size = max(folder.glob("run/checkpoints/*")).stat().st_size
    title = f"Peak MiB, with a checkpoint of {size / 2**20:,.0f} MiB; {measure.describe(torch.device('cpu'))}"
    measure.print_table(title, ["", *(f"rank {rank}" for rank in range(RANKS))], rows)


if __name__ == "__main__":
    main()
