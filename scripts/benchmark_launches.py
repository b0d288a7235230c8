"""What a training step asks of the host: its kernel launches and its time in Python, by part. It needs no GPU.

python scripts/benchmark_launches.py cifar10_fast [overrides]
python scripts/benchmark_launches.py muon [overrides]                      the recipe of data=cifar10
python scripts/benchmark_launches.py resnet50 [overrides]                  SwAV on 2 + 6 crops
torchrun --nproc-per-node 2 scripts/benchmark_launches.py resnet50         with global batch norm and DDP

The tests' simulated device takes the steps, eagerly and on a small batch. A launch is an operation that is neither a
view nor an allocation, though a GPU may split one into several kernels. Host time leaves out the operations themselves
and the simulator's checks of them, but not its hook on each, so use it only to compare two versions.
"""

import argparse
import statistics
import sys
import tempfile
from pathlib import Path

from measure import print_table

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from equipart.distributed import get_rank, get_world_size, initialize
from simulated_device import simulated_device
from simulated_device.parts import CASES, step_parts


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("case", choices=CASES)
    parser.add_argument("overrides", nargs="*", help="as for train.py")
    parser.add_argument("--steps", type=int, default=5)
    parser.add_argument("--operations", action="store_true", help="list each part's operations")
    arguments = parser.parse_intermixed_args()

    with tempfile.TemporaryDirectory() as root, simulated_device() as device:
        initialize(device="cuda")
        steps = step_parts([*CASES[arguments.case], *arguments.overrides], Path(root), device, arguments.steps)
    if get_rank():
        return

    rows = []
    for name in [*steps[-1], "all"]:
        chosen = [[part for key, part in step.items() if name in (key, "all")] for step in steps]
        launches = statistics.median_low(sum(part.operations.total() for part in parts) for parts in chosen)
        seconds = statistics.median(sum(part.seconds for part in parts) for parts in chosen)
        rows.append([name, f"{launches:,}", f"{seconds * 1e3:.2f}"])
    title = f"{' '.join([arguments.case, *arguments.overrides])}, {get_world_size()} ranks: medians of a step"
    print_table(title, ["", "launches", "host ms"], rows)
    if arguments.operations:
        for name, part in steps[-1].items():
            print(f"\n{name}:", ", ".join(f"{count} {operation}" for operation, count in part.operations.most_common()))


if __name__ == "__main__":
    main()
