"""Halo exchangers. The ranks of a group form a chain, in rank order, and each swaps tensors with its neighbours."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, NamedTuple, Self

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import ProcessGroup

from equipart.distributed import all_gather, get_rank
from equipart.distributed.groups import global_ranks, group_device
from equipart.distributed.watchdog import count_exchange

# Waits, and returns the received tensors by the sender's rank in the group. A missing neighbour is left out.
Receive = Callable[[], dict[int, Tensor]]


class Link(NamedTuple):
    """The traffic with one neighbour."""

    peer: int  # its rank in the group
    outgoing: Tensor
    incoming_like: Tensor  # has the shape of what it sends


class HaloExchanger(ABC):
    """The base class of all exchangers; see `halo_exchanger`. Deep copies of a module share its exchanger.

    Args:
        group: The ranks that share each image, top strip first. None means all ranks.

    Attributes:
        rank: This process's rank in `group`.
        shards: The number of ranks in `group`.
    """

    def __init__(self, group: ProcessGroup | None = None) -> None:
        self.group = group
        self._members = global_ranks(group)
        self.rank = get_rank(group)
        self.shards = len(self._members)

    def start(self, to_above: Tensor, to_below: Tensor) -> Callable[[], tuple[Tensor, Tensor]]:
        """Start an exchange with both neighbours. Finish it before starting the next.

        Args:
            to_above: For the previous rank. Any shape, the same on all ranks.
            to_below: For the next rank. Any shape, the same on all ranks.

        Returns:
            A function that waits and returns `(from_above, from_below)`, shaped like `to_below` and `to_above`. At the
            ends of the chain, the missing one is zeros.
        """
        count_exchange()
        if self.shards == 1 or to_above.numel() + to_below.numel() == 0:
            receive: Receive = _receive_nothing
        else:
            receive = self._start(to_above.detach().contiguous(), to_below.detach().contiguous())

        def finish() -> tuple[Tensor, Tensor]:
            received = receive()
            from_above = received.get(self.rank - 1)
            from_below = received.get(self.rank + 1)
            if from_above is None:
                from_above = torch.zeros_like(to_below)
            if from_below is None:
                from_below = torch.zeros_like(to_above)
            return from_above, from_below

        return finish

    @abstractmethod
    def _start(self, to_above: Tensor, to_below: Tensor) -> Receive:
        """`start` for two or more ranks and contiguous tensors, at least one of them not empty."""

    def _links(self, to_above: Tensor, to_below: Tensor) -> list[Link]:
        links = [Link(self.rank - 1, to_above, to_below), Link(self.rank + 1, to_below, to_above)]
        return [link for link in links if 0 <= link.peer < self.shards]

    def _refuse_capture_over_gloo(self, tensor: Tensor) -> None:
        if tensor.is_cuda and torch.cuda.is_current_stream_capturing() and group_device(self.group).type == "cpu":
            raise RuntimeError("gloo goes through the host, so it cannot be captured; use NCCL or peer_memory")

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return self


class AllGatherExchanger(HaloExchanger):
    """One all-gather, in which every rank receives all halos."""

    def _start(self, to_above: Tensor, to_below: Tensor) -> Receive:
        self._refuse_capture_over_gloo(to_above)
        both = torch.cat([to_above.view(-1), to_below.view(-1)])
        gathered, work = all_gather(both, group=self.group, async_op=True)

        def receive() -> dict[int, Tensor]:
            work.wait()
            split = to_above.numel()
            received = {}
            for peer, _, incoming_like in self._links(to_above, to_below):
                flat = gathered[peer][split:] if peer < self.rank else gathered[peer][:split]
                received[peer] = flat.view_as(incoming_like)
            return received

        return receive


class SendRecvExchanger(HaloExchanger):
    """Point-to-point messages between neighbours."""

    def _start(self, to_above: Tensor, to_below: Tensor) -> Receive:
        self._refuse_capture_over_gloo(to_above)
        device = group_device(self.group)
        operations = []
        buffers = {}
        for peer, outgoing, incoming_like in self._links(to_above, to_below):
            if incoming_like.numel():
                buffers[peer] = torch.empty_like(incoming_like, device=device)
                operations.append(dist.P2POp(dist.irecv, buffers[peer], self._members[peer], self.group))
            if outgoing.numel():
                operations.append(dist.P2POp(dist.isend, outgoing.to(device), self._members[peer], self.group))
        works = dist.batch_isend_irecv(operations)  # Issued one by one, NCCL's sends would deadlock.

        def receive() -> dict[int, Tensor]:
            for work in works:
                work.wait()
            operations.clear()  # The list kept the outgoing copies alive until the sends completed.
            return {peer: buffer.to(to_above.device) for peer, buffer in buffers.items()}

        return receive


class NoCommunicationExchanger(HaloExchanger):
    """Sends nothing, so every halo is zero and RESULTS ARE WRONG. A baseline for timing the other exchangers."""

    def _start(self, to_above: Tensor, to_below: Tensor) -> Receive:
        return _receive_nothing


def _receive_nothing() -> dict[int, Tensor]:
    return {}
