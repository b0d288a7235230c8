"""One rank of `equipart check`: runs and times each operation, verifies its result, and reports.

An operation makes a `Trial`, which knows this rank's expected result. Tensors are `[rows, columns]`.
"""

import platform
import socket
import statistics
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from equipart import distributed
from equipart.common.console import print_table
from equipart.distributed.groups import world_store
from equipart.distributed.startup.rendezvous import name_ranks
from equipart.errors import InputError
from equipart.spatial.exchangers import SendRecvExchanger

_REPEATS = 5
_SHUTDOWN_SECONDS = 3  # Identifying a failed rank and exiting takes about this long, and counts towards the timeout.
_NEEDS_TWO_RANKS = {"send/recv", "halo exchange"}
_NO_PAYLOAD = {"barrier"}


@dataclass(frozen=True)
class Case:
    """One rank's part in a check, and the shape of its tensors."""

    rank: int
    world_size: int
    rows: int
    columns: int
    device: torch.device

    def pattern(self, key: int) -> Tensor:
        """Test data that depends on `key` and on the position. Small integers, so that sums are exact in any order."""
        positions = torch.arange(self.rows * self.columns, device=self.device).view(self.rows, self.columns)
        return ((positions * (key % 1008 + 1) + key) % 1009 + 1).float()

    def total(self, first_key: int = 0) -> Tensor:
        """The sum of `pattern(first_key + rank)` over all ranks."""
        total = self.zeros()
        for rank in range(self.world_size):
            total += self.pattern(first_key + rank)
        return total

    def zeros(self) -> Tensor:
        return torch.zeros(self.rows, self.columns, device=self.device)


class Trial(NamedTuple):
    run: Callable[[], list[Tensor]]  # may be called many times
    expected: Callable[[], list[Tensor]]


Operation = Callable[[Case], Trial]


@dataclass
class _Outcome:
    mismatch: str  # empty if the result was correct
    latency: float  # seconds for a single element
    duration: float  # seconds for the whole tensor


def run_check(
    *, rows: int, columns: int, backend: str | None, device: str, timeout: float, collectives_only: bool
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
            for name, operation in OPERATIONS.items():
                begin(name)
                if case.world_size == 1 and name in _NEEDS_TWO_RANKS:
                    outcomes[name] = []
                else:
                    outcomes[name] = distributed.generalized_all_gather(_measure(operation, case))
            begin("the report")
            passed = _report(outcomes, case)
            if passed and not collectives_only:
                begin("the GPU's check")
                passed = distributed.on_rank0(_check_own_device, rank_device)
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
        print()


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
        bandwidth = "-" if name in _NO_PAYLOAD else f"{num_bytes / duration / 1e9:.3g} GB/s"
        lines.append([name, result, f"{latency * 1e3:.3f} ms", bandwidth])
    if case.rank == 0:
        print_table(["operation", "result", "latency", "bandwidth"], lines)
        verdict = "FAILED" if errors else "Passed"
        setup = f"{case.world_size} x [{case.rows}, {case.columns}] float32 over {dist.get_backend()}"
        print(f"\n{verdict}: {setup}", flush=True)
        for error in errors:
            print(error, file=sys.stderr, flush=True)
    return not errors


def _send_recv(case: Case) -> Trial:
    """Send around a ring. Even ranks send first and odd ranks receive first, so blocking calls cannot deadlock."""
    local = case.pattern(case.rank)
    received = case.zeros()
    previous_rank = (case.rank - 1) % case.world_size
    next_rank = (case.rank + 1) % case.world_size

    def run() -> list[Tensor]:
        if case.rank % 2 == 0:
            distributed.send(local, next_rank)
        distributed.recv(received, previous_rank)
        if case.rank % 2 == 1:
            distributed.send(local, next_rank)
        return [received]

    return Trial(run, lambda: [case.pattern(previous_rank)])


def _in_place(case: Case, collective: Callable[[Tensor], object], expected: Callable[[], Tensor]) -> Trial:
    local = case.pattern(case.rank)
    buffer = case.zeros()

    def run() -> list[Tensor]:
        collective(buffer.copy_(local))
        return [buffer]

    return Trial(run, lambda: [expected()])


def _broadcast(case: Case) -> Trial:
    return _in_place(case, distributed.broadcast, lambda: case.pattern(0))


def _reduce(case: Case) -> Trial:
    return _in_place(case, distributed.reduce, lambda: case.total() if case.rank == 0 else case.pattern(case.rank))


def _all_reduce(case: Case) -> Trial:
    return _in_place(case, distributed.all_reduce, case.total)


def _gather(case: Case) -> Trial:
    local = case.pattern(case.rank)
    senders = range(case.world_size) if case.rank == 0 else []
    return Trial(lambda: distributed.gather(local) or [], lambda: list(map(case.pattern, senders)))


def _all_gather(case: Case) -> Trial:
    local = case.pattern(case.rank)
    return Trial(lambda: distributed.all_gather(local), lambda: list(map(case.pattern, range(case.world_size))))


def _scatter(case: Case) -> Trial:
    parts = [case.pattern(rank + 1) for rank in range(case.world_size)] if case.rank == 0 else None
    return _in_place(case, lambda buffer: distributed.scatter(buffer, parts), lambda: case.pattern(case.rank + 1))


def _reduce_scatter(case: Case) -> Trial:
    parts = [case.pattern(target + case.rank + 1) for target in range(case.world_size)]
    return _in_place(case, lambda buffer: distributed.reduce_scatter(buffer, parts), lambda: case.total(case.rank + 1))


def _barrier(case: Case) -> Trial:
    """Each rank increments a counter, rank 0 late. After the barrier, every rank must read the full count."""
    store = world_store()
    key = f"check/{distributed.shared_random_seed()}"
    if case.rank == 0:
        time.sleep(0.05)
    store.add(key, 1)
    distributed.barrier()
    arrived = torch.tensor([[store.add(key, 0)]])

    def run() -> list[Tensor]:
        distributed.barrier()
        return [arrived]

    return Trial(run, lambda: [torch.tensor([[case.world_size]])])


def _gather_gradient(case: Case) -> Trial:
    local = case.pattern(case.rank).requires_grad_()
    upstream = torch.cat([case.pattern(owner + case.rank) for owner in range(case.world_size)])

    def run() -> list[Tensor]:
        gathered = distributed.all_gather_with_grad(local, sizes=[case.rows] * case.world_size)
        return list(torch.autograd.grad(gathered, local, upstream))

    return Trial(run, lambda: [case.total(case.rank)])


def _halo_exchange(case: Case) -> Trial:
    exchanger = SendRecvExchanger()
    to_above = case.pattern(2 * case.rank)
    to_below = case.pattern(2 * case.rank + 1)

    def run() -> list[Tensor]:
        wait = exchanger.start(to_above, to_below)
        return list(wait())

    def expected() -> list[Tensor]:
        from_above = case.pattern(2 * case.rank - 1) if case.rank > 0 else case.zeros()
        from_below = case.pattern(2 * case.rank + 2) if case.rank < case.world_size - 1 else case.zeros()
        return [from_above, from_below]

    return Trial(run, expected)


OPERATIONS: dict[str, Operation] = {
    "send/recv": _send_recv,
    "broadcast": _broadcast,
    "reduce": _reduce,
    "all-reduce": _all_reduce,
    "gather": _gather,
    "all-gather": _all_gather,
    "scatter": _scatter,
    "reduce-scatter": _reduce_scatter,
    "barrier": _barrier,
    "gather gradient": _gather_gradient,
    "halo exchange": _halo_exchange,
}
