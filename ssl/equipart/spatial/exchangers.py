"""Ways for ranks that stand in a chain, in the order of a process group, to swap tensors with their neighbours."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, Self

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import ProcessGroup

from equipart.distributed import all_gather, get_rank
from equipart.distributed.progress import count_exchange
from equipart.distributed.state import global_ranks, group_device

# Waits, and gives what arrived by the neighbour's position in the chain. A missing neighbour is left out.
Arrivals = Callable[[], dict[int, Tensor]]


class HaloExchanger(ABC):
    """The interface of all exchangers. Copies of a module share its exchanger."""

    def __init__(self, group: ProcessGroup | None = None) -> None:
        self.group = group
        self._members = global_ranks(group)
        self.rank, self.shards = get_rank(group), len(self._members)

    def start(self, to_above: Tensor, to_below: Tensor) -> Callable[[], tuple[Tensor, Tensor]]:
        """Start sending. Calling the result waits and gives `(from_above, from_below)`, with zeros at the ends.

        Every rank passes the same two shapes, whatever they are, so `from_above` is shaped like `to_below`. Finish one
        exchange before starting the next.
        """
        count_exchange()
        idle = self.shards == 1 or to_above.numel() + to_below.numel() == 0
        arrivals = dict if idle else self._start(to_above.detach().contiguous(), to_below.detach().contiguous())

        def finish() -> tuple[Tensor, Tensor]:
            arrived = arrivals()
            above, below = arrived.get(self.rank - 1), arrived.get(self.rank + 1)
            return (
                torch.zeros_like(to_below) if above is None else above,
                torch.zeros_like(to_above) if below is None else below,
            )

        return finish

    @abstractmethod
    def _start(self, to_above: Tensor, to_below: Tensor) -> Arrivals:
        """`start` for several ranks and contiguous tensors, of which at least one is not empty."""

    def _links(self, to_above: Tensor, to_below: Tensor) -> list[tuple[int, Tensor, Tensor]]:
        """For each neighbour: its position, what goes to it, and a tensor shaped like what comes from it."""
        links = [(self.rank - 1, to_above, to_below), (self.rank + 1, to_below, to_above)]
        return [link for link in links if 0 <= link[0] < self.shards]

    def _refuse_capture_over_gloo(self, tensor: Tensor) -> None:
        if tensor.is_cuda and torch.cuda.is_current_stream_capturing() and group_device(self.group).type == "cpu":
            raise RuntimeError("gloo goes through the host, so it cannot be captured; use NCCL or peer_memory")

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return self


class AllGatherExchanger(HaloExchanger):
    """One collective, in which every rank receives everyone's halos."""

    def _start(self, to_above: Tensor, to_below: Tensor) -> Arrivals:
        self._refuse_capture_over_gloo(to_above)
        parts, work = all_gather(torch.cat([to_above.view(-1), to_below.view(-1)]), group=self.group, async_op=True)

        def arrivals() -> dict[int, Tensor]:
            work.wait()
            split = to_above.numel()
            return {
                peer: (parts[peer][split:] if peer < self.rank else parts[peer][:split]).view_as(like)
                for peer, _, like in self._links(to_above, to_below)
            }

        return arrivals


class SendRecvExchanger(HaloExchanger):
    """Messages between neighbours only."""

    def _start(self, to_above: Tensor, to_below: Tensor) -> Arrivals:
        self._refuse_capture_over_gloo(to_above)
        carrier = group_device(self.group)
        operations, inboxes = [], {}
        for peer, outgoing, like in self._links(to_above, to_below):
            if like.numel():
                inboxes[peer] = torch.empty_like(like, device=carrier)
                operations.append(dist.P2POp(dist.irecv, inboxes[peer], self._members[peer], self.group))
            if outgoing.numel():
                operations.append(dist.P2POp(dist.isend, outgoing.to(carrier), self._members[peer], self.group))
        works = dist.batch_isend_irecv(operations)  # One at a time, NCCL's sends would wait for each other.

        def arrivals() -> dict[int, Tensor]:
            for work in works:
                work.wait()
            operations.clear()  # The outgoing copies had to live until now.
            return {peer: inbox.to(to_above.device) for peer, inbox in inboxes.items()}

        return arrivals


class NoCommunicationExchanger(HaloExchanger):
    """Sends nothing, so every halo is zero and RESULTS ARE WRONG. It shows how much time the real ones cost."""

    def _start(self, to_above: Tensor, to_below: Tensor) -> Arrivals:
        return dict
