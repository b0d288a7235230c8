"""One rank of `equipart check`: runs and times each operation, verifies its result, and reports."""

import platform
import socket
import statistics
import sys
import time
from collections.abc import Mapping
from dataclasses import dataclass, replace

import torch
import torch.distributed as dist
from torch import Tensor

from equipart import distributed
from equipart.distributed.rendezvous import name_ranks
from equipart.errors import InputError
from equipart.launch.check.operations import NEEDS_TWO_RANKS, NO_PAYLOAD, OPERATIONS, Case, Operation, Trial
from equipart.launch.check.table import print_table

_REPEATS = 5
_SHUTDOWN_SECONDS = 3  # Identifying a failed rank and exiting takes about this long, and counts towards the timeout.


@dataclass
class _Outcome:
    mismatch: str  # empty if the result was correct
    latency: float  # seconds for a single element
    duration: float  # seconds for the whole tensor


def run_check(
    *,
    rows: int,
    columns: int,
    backend: str | None,
    device: str,
    timeout: float,
    operations: Mapping[str, Operation] = OPERATIONS,
    collectives_only: bool = False,
) -> bool:
    """Return whether every rank passed. Rank 0 prints the tables, and each failure goes to stderr."""
    watchdog_timeout = max(timeout / 2, timeout - _SHUTDOWN_SECONDS)
    try:
        rank_device = distributed.initialize(device=device, backend=backend, timeout=timeout)
        case = Case(distributed.get_rank(), distributed.get_world_size(), rows, columns, rank_device)
        with distributed.watch_ranks(timeout=watchdog_timeout) as begin:
            begin("start-up")
            _print_ranks(case)
            outcomes: dict[str, list[_Outcome]] = {}
            for name, operation in operations.items():
                begin(name)
                if case.world_size == 1 and name in NEEDS_TWO_RANKS:
                    outcomes[name] = []
                else:
                    outcomes[name] = distributed.generalized_all_gather(_measure(operation, case))
            begin("the report")
            passed = _report(outcomes, case)
            if passed and not collectives_only:
                begin("the GPU's check")
                passed = distributed.on_rank0(lambda: _check_own_device(rank_device))
    except distributed.RankFailure as failure:
        sys.stderr.write(f"error: {failure}\n")  # One write, so that the ranks' lines do not interleave.
        return False
    distributed.destroy_process_group()
    return passed


def _check_own_device(device: torch.device) -> bool:
    if device.type != "cuda":
        return True
    from equipart.launch.check.gpu import check_gpu  # It imports all of training, which takes seconds.

    return check_gpu(device)


def _print_ranks(case: Case) -> None:
    """Print each rank's host, device and versions, after checking that all ranks use the same shape."""
    shape = (case.rows, case.columns)
    gathered = distributed.generalized_all_gather((shape, _describe_rank(case.device)))
    shapes = [shape for shape, _ in gathered]
    mismatched = [rank for rank, shape in enumerate(shapes) if shape != shapes[0]]
    if mismatched:
        raise InputError(f"--rows and --columns differ between rank 0 and {name_ranks(mismatched)}")
    if case.rank == 0:
        lines = [[str(rank), *description] for rank, (_, description) in enumerate(gathered)]
        print_table(["rank", "host", "device", "Python", "torch", "CUDA", "NCCL"], lines)


def _describe_rank(device: torch.device) -> list[str]:
    device_name = "cpu"
    cuda = "-"
    nccl = "-"
    if device.type == "cuda":
        device_name = f"{device} {torch.cuda.get_device_name(device)}"
        cuda = str(torch.version.cuda)
        if dist.is_nccl_available():
            nccl = ".".join(map(str, torch.cuda.nccl.version()))
    return [socket.gethostname(), device_name, platform.python_version(), str(torch.__version__), cuda, nccl]


def _measure(operation: Operation, case: Case) -> _Outcome:
    small_mismatch, latency = _run_trial(operation(replace(case, rows=1, columns=1)), case.device)
    full_mismatch, duration = _run_trial(operation(case), case.device)
    return _Outcome(small_mismatch or full_mismatch, latency, duration)


def _run_trial(trial: Trial, device: torch.device) -> tuple[str, float]:
    """Return the first mismatch, if any, and the median time in seconds."""
    expected = trial.expected()
    mismatch = ""
    times = []
    for _ in range(1 + _REPEATS):
        _synchronize(device)
        distributed.barrier(distributed.get_global_gloo_group())
        start = time.perf_counter()
        result = trial.run()
        _synchronize(device)
        times.append(time.perf_counter() - start)
        mismatch = mismatch or _compare(result, expected)
    return mismatch, statistics.median(times[1:])  # The first run is a warm-up that opens connections.


def _synchronize(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize()


def _compare(result: list[Tensor], expected: list[Tensor]) -> str:
    """Describe the first mismatch between two lists of `[rows, columns]` tensors. Empty if they are equal."""
    if [tensor.shape for tensor in result] != [tensor.shape for tensor in expected]:
        return f"got tensors of the shapes {[list(tensor.shape) for tensor in result]}"
    for actual, correct in zip(result, expected, strict=True):
        if not torch.equal(actual, correct):
            wrong = (actual != correct).nonzero()
            row, column = wrong[0].tolist()
            first = f"{actual[row, column]:g} for {correct[row, column]:g} at row {row}, column {column}"
            return f"got {len(wrong)} of {correct.numel()} values wrong, the first {first}"
    return ""


def _report(outcomes: dict[str, list[_Outcome]], case: Case) -> bool:
    """Print the results on rank 0, and return whether all were correct."""
    num_bytes = 4 * case.rows * case.columns
    lines = []
    errors = []
    for name, by_rank in outcomes.items():
        if not by_rank:
            lines.append([name, "skipped: one rank", "-", "-"])
            continue
        wrong = {rank: outcome.mismatch for rank, outcome in enumerate(by_rank) if outcome.mismatch}
        errors += [f"error: in {name}, rank {rank} {mismatch}" for rank, mismatch in wrong.items()]
        result = f"WRONG on {name_ranks(wrong)}" if wrong else "ok"
        latency = max(outcome.latency for outcome in by_rank)
        duration = max(outcome.duration for outcome in by_rank)
        bandwidth = "-" if name in NO_PAYLOAD else f"{num_bytes / duration / 1e9:.3g} GB/s"
        lines.append([name, result, f"{latency * 1e3:.3f} ms", bandwidth])
    if case.rank == 0:
        print_table(["operation", "result", "latency", "bandwidth"], lines)
        verdict = "FAILED" if errors else "Passed"
        setup = f"{case.world_size} x [{case.rows}, {case.columns}] float32 over {dist.get_backend()}"
        print(f"{verdict}: {setup}", flush=True)
        for error in errors:
            print(error, file=sys.stderr, flush=True)
    return not errors
