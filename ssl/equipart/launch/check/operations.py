"""The operations of `equipart check`, each with the answer that this rank must get. Tensors are `[rows, columns]`."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from equipart import distributed
from equipart.distributed.state import world_store
from equipart.spatial.exchangers import SendRecvExchanger


@dataclass(frozen=True)
class Case:
    rank: int
    ranks: int
    rows: int
    columns: int
    device: torch.device

    def pattern(self, key: int) -> Tensor:
        """Small whole numbers, so that sums are exact in any order. They differ with the key and with the position."""
        positions = torch.arange(self.rows * self.columns, device=self.device).view(self.rows, self.columns)
        return ((positions * (key % 1008 + 1) + key) % 1009 + 1).float()

    def total(self, first_key: int = 0) -> Tensor:
        """The sum of one pattern for each rank."""
        return sum((self.pattern(first_key + rank) for rank in range(self.ranks)), self.zeros())

    def zeros(self) -> Tensor:
        return torch.zeros(self.rows, self.columns, device=self.device)


class Trial(NamedTuple):
    run: Callable[[], list[Tensor]]  # may be called many times
    expected: Callable[[], list[Tensor]]


Operation = Callable[[Case], Trial]


def _send_recv(case: Case) -> Trial:
    """Around the ring. Even ranks send first and odd ranks receive first, so blocking calls cannot deadlock."""
    mine, inbox = case.pattern(case.rank), case.zeros()
    before, after = (case.rank - 1) % case.ranks, (case.rank + 1) % case.ranks

    def run() -> list[Tensor]:
        if case.rank % 2 == 0:
            distributed.send(mine, after)
        distributed.recv(inbox, before)
        if case.rank % 2 == 1:
            distributed.send(mine, after)
        return [inbox]

    return Trial(run, lambda: [case.pattern(before)])


def _in_place(case: Case, collective: Callable[[Tensor], object], expected: Callable[[], Tensor]) -> Trial:
    mine, buffer = case.pattern(case.rank), case.zeros()

    def run() -> list[Tensor]:
        collective(buffer.copy_(mine))
        return [buffer]

    return Trial(run, lambda: [expected()])


def _broadcast(case: Case) -> Trial:
    return _in_place(case, distributed.broadcast, lambda: case.pattern(0))


def _reduce(case: Case) -> Trial:
    return _in_place(case, distributed.reduce, lambda: case.pattern(case.rank) if case.rank else case.total())


def _all_reduce(case: Case) -> Trial:
    return _in_place(case, distributed.all_reduce, case.total)


def _gather(case: Case) -> Trial:
    mine, senders = case.pattern(case.rank), range(0 if case.rank else case.ranks)
    return Trial(lambda: distributed.gather(mine) or [], lambda: list(map(case.pattern, senders)))


def _all_gather(case: Case) -> Trial:
    mine = case.pattern(case.rank)
    return Trial(lambda: distributed.all_gather(mine), lambda: list(map(case.pattern, range(case.ranks))))


def _scatter(case: Case) -> Trial:
    parts = None if case.rank else [case.pattern(rank + 1) for rank in range(case.ranks)]
    return _in_place(case, lambda buffer: distributed.scatter(buffer, parts), lambda: case.pattern(case.rank + 1))


def _reduce_scatter(case: Case) -> Trial:
    parts = [case.pattern(target + case.rank + 1) for target in range(case.ranks)]
    return _in_place(case, lambda buffer: distributed.reduce_scatter(buffer, parts), lambda: case.total(case.rank + 1))


def _barrier(case: Case) -> Trial:
    """Rank 0 comes late, and every rank must find on leaving that all have signed in."""
    store, key = world_store(), f"check/{distributed.shared_random_seed()}"
    time.sleep(0 if case.rank else 0.05)
    store.add(key, 1)
    distributed.barrier()
    signed_in = torch.tensor([[store.add(key, 0)]])

    def run() -> list[Tensor]:
        distributed.barrier()
        return [signed_in]

    return Trial(run, lambda: [torch.tensor([[case.ranks]])])


def _gather_gradient(case: Case) -> Trial:
    mine = case.pattern(case.rank).requires_grad_()
    upstream = torch.cat([case.pattern(owner + case.rank) for owner in range(case.ranks)])

    def run() -> list[Tensor]:
        gathered = distributed.all_gather_with_grad(mine, sizes=[case.rows] * case.ranks)
        return list(torch.autograd.grad(gathered, mine, upstream))

    return Trial(run, lambda: [case.total(case.rank)])


def _halo_exchange(case: Case) -> Trial:
    exchanger, to_above, to_below = SendRecvExchanger(), case.pattern(2 * case.rank), case.pattern(2 * case.rank + 1)

    def expected() -> list[Tensor]:
        from_above = case.pattern(2 * case.rank - 1) if case.rank > 0 else case.zeros()
        return [from_above, case.pattern(2 * case.rank + 2) if case.rank < case.ranks - 1 else case.zeros()]

    return Trial(lambda: list(exchanger.start(to_above, to_below)()), expected)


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
NEED_A_NEIGHBOUR = {"send/recv", "halo exchange"}
MOVE_NO_DATA = {"barrier"}
