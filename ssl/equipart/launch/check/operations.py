"""The operations of `equipart check`, each with this rank's expected result. Tensors are `[rows, columns]`."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from equipart import distributed
from equipart.distributed.groups import world_store
from equipart.spatial.exchangers import SendRecvExchanger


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
NEEDS_TWO_RANKS = {"send/recv", "halo exchange"}
NO_PAYLOAD = {"barrier"}
