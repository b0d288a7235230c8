"""What each rank does in `equipart check`: run the operations, compare the answers, and report."""

import platform
import socket
import statistics
import sys
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace

import torch
import torch.distributed as dist
from rich import box
from rich.console import Console
from rich.table import Table
from torch import Tensor

from equipart import distributed
from equipart.distributed.rendezvous import name_ranks
from equipart.errors import InputError
from equipart.launch.check_operations import MOVE_NO_DATA, NEED_A_NEIGHBOUR, OPERATIONS, Case, Operation

_REPEATS = 5
_VERDICT_SECONDS = 3  # Naming a rank and exiting takes about this long, and counts towards the timeout.


@dataclass
class _Outcome:
    mistake: str  # empty if the answer was right
    latency: float  # seconds for one number
    duration: float  # seconds for the whole tensor


def run_check(
    *,
    rows: int,
    columns: int,
    backend: str | None,
    device: str,
    timeout: float,
    operations: Mapping[str, Operation] = OPERATIONS,
) -> bool:
    """Whether every rank passed. Rank 0 prints the tables, and each failure goes to standard error."""
    patience = max(timeout / 2, timeout - _VERDICT_SECONDS)
    try:
        chosen = distributed.initialize(device=device, backend=backend, timeout=timeout)
        case = Case(distributed.get_rank(), distributed.get_world_size(), rows, columns, chosen)
        with distributed.watch_ranks(timeout=patience) as begin:
            begin("start-up")
            _introduce(case)
            outcomes = {}
            for name, operation in operations.items():
                begin(name)
                runs = case.ranks > 1 or name not in NEED_A_NEIGHBOUR
                outcomes[name] = distributed.generalized_all_gather(_try(operation, case)) if runs else []
            begin("the report")
            passed = _report(outcomes, case)
    except distributed.RankFailure as failure:
        sys.stderr.write(f"error: {failure}\n")  # In one piece, since all ranks write at once.
        return False
    distributed.destroy_process_group()
    return passed


def _introduce(case: Case) -> None:
    on_gpu = case.device.type == "cuda"
    device = f"{case.device} {torch.cuda.get_device_name(case.device)}" if on_gpu else "cpu"
    versions = [platform.python_version(), str(torch.__version__), str(torch.version.cuda) if on_gpu else "-"]
    versions.append(".".join(map(str, torch.cuda.nccl.version())) if on_gpu and dist.is_nccl_available() else "-")
    everyone = distributed.generalized_all_gather(
        ((case.rows, case.columns), [socket.gethostname(), device, *versions])
    )
    if odd := [rank for rank, (shape, _) in enumerate(everyone) if shape != everyone[0][0]]:
        raise InputError(f"--rows and --columns differ between rank 0 and {name_ranks(odd)}")
    if case.rank == 0:
        lines = [[str(rank), *facts] for rank, (_, facts) in enumerate(everyone)]
        _print_table(["rank", "host", "device", "Python", "torch", "CUDA", "NCCL"], lines)


def _try(operation: Operation, case: Case) -> _Outcome:
    mistakes, seconds = [], []
    for size in (replace(case, rows=1, columns=1), case):
        trial = operation(size)
        expected, times = trial.expected(), []
        for _ in range(1 + _REPEATS):
            answer, elapsed = _timed(trial.run, case.device)
            mistakes.append(_compare(answer, expected))
            times.append(elapsed)
        seconds.append(statistics.median(times[1:]))  # The first run opens connections.
    return _Outcome(next(filter(None, mistakes), ""), *seconds)


def _timed(run: Callable[[], list[Tensor]], device: torch.device) -> tuple[list[Tensor], float]:
    synchronize = torch.cuda.synchronize if device.type == "cuda" else lambda: None
    synchronize()
    distributed.barrier(distributed.get_global_gloo_group())
    start = time.perf_counter()
    answer = run()
    synchronize()
    return answer, time.perf_counter() - start


def _compare(answer: list[Tensor], expected: list[Tensor]) -> str:
    """What is wrong with a list of `[rows, columns]`, or ""."""
    if [part.shape for part in answer] != [part.shape for part in expected]:
        return f"got tensors of the shapes {[list(part.shape) for part in answer]}"
    for ours, right in zip(answer, expected, strict=True):
        if not torch.equal(ours, right):
            wrong = (ours != right).nonzero()
            row, column = wrong[0].tolist()
            first = f"{ours[row, column]:g} for {right[row, column]:g} at row {row}, column {column}"
            return f"got {len(wrong)} of {right.numel()} values wrong, the first {first}"
    return ""


def _report(outcomes: dict[str, list[_Outcome]], case: Case) -> bool:
    size = 4 * case.rows * case.columns
    lines, errors = [], []
    for name, by_rank in outcomes.items():
        if not by_rank:
            lines.append([name, "skipped: one rank", "-", "-"])
            continue
        wrong = {rank: outcome.mistake for rank, outcome in enumerate(by_rank) if outcome.mistake}
        errors += [f"error: in {name}, rank {rank} {mistake}" for rank, mistake in wrong.items()]
        latency, duration = max(one.latency for one in by_rank), max(one.duration for one in by_rank)
        bandwidth = "-" if name in MOVE_NO_DATA else f"{size / duration / 1e9:.3g} GB/s"
        lines.append([name, f"WRONG on {name_ranks(wrong)}" if wrong else "ok", f"{latency * 1e3:.3f} ms", bandwidth])
    if case.rank == 0:
        _print_table(["operation", "result", "latency", "bandwidth"], lines)
        setting = f"{case.ranks} x [{case.rows}, {case.columns}] float32 over {dist.get_backend()}"
        print(f"{'FAILED' if errors else 'Passed'}: {setting}", flush=True)
        for error in errors:
            print(error, file=sys.stderr, flush=True)
    return not errors


def _print_table(headings: list[str], lines: list[list[str]]) -> None:
    table = Table(*headings, box=box.SIMPLE_HEAD)
    for line in lines:
        table.add_row(*line)
    Console(markup=False, highlight=False, width=None if sys.stdout.isatty() else 200).print(table)
