"""An exchanger for one host, where each rank writes its halos straight into its neighbours' memory."""

from typing import Any, Protocol

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from equipart.distributed import generalized_all_gather
from equipart.errors import InputError
from equipart.spatial.exchangers import Arrivals, HaloExchanger
from equipart.spatial.host_mailbox import HostMailbox

_SMALLEST_BUFFER = 1 << 20


class Mailbox(Protocol):
    """One end of a link between two ranks: a buffer of its own, which the other end writes into."""

    address: Any  # what the other end needs to connect

    def connect(self, address: Any) -> None: ...

    def settle(self) -> None:
        """Called once all ranks have tried to connect."""

    def put(self, tensor: Tensor) -> None:
        """Wait until the other end's buffer is free, and fill it with a contiguous tensor of any shape."""

    def take(self, out: Tensor) -> None:
        """Wait until this end's buffer is full, and empty it into a contiguous tensor of the sender's shape."""


class PeerMemoryExchanger(HaloExchanger):
    """CUDA IPC on GPUs, shared memory on CPUs. The process group serves only to set the buffers up."""

    def __init__(self, group: ProcessGroup | None = None) -> None:
        super().__init__(group)
        # Outgrown buffers stay, because a captured graph may use them. Sizes double, so they add up to little.
        self._pool: list[tuple[torch.device, int, dict[int, Mailbox]]] = []
        self._in_flight = False

    def _start(self, to_above: Tensor, to_below: Tensor) -> Arrivals:
        if self._in_flight:
            raise RuntimeError("finish the last halo exchange before starting another")
        mailboxes = self._mailboxes(to_above.device, max(to_above.nbytes, to_below.nbytes))
        links = self._links(to_above, to_below)
        for peer, outgoing, _ in links:
            if outgoing.numel():
                mailboxes[peer].put(outgoing)
        self._in_flight = True

        def arrivals() -> dict[int, Tensor]:
            arrived = {peer: torch.empty_like(like) for peer, _, like in links if like.numel()}
            for peer, inbox in arrived.items():
                mailboxes[peer].take(inbox)
            self._in_flight = False
            return arrived

        return arrivals

    def _mailboxes(self, device: torch.device, size: int) -> dict[int, Mailbox]:
        """All ranks send the same sizes, so all of them find that the pool must grow in the same call."""
        for where, capacity, mailboxes in self._pool:
            if where == device and size <= capacity:
                return mailboxes
        if device.type == "cuda" and torch.cuda.is_current_stream_capturing():
            raise RuntimeError("run the module once before capturing it, so that its halo buffers exist")
        capacity = max(_SMALLEST_BUFFER, 1 << (size - 1).bit_length())
        self._pool.append((device, capacity, self._connect(device, capacity)))
        return self._pool[-1][2]

    def _connect(self, device: torch.device, capacity: int) -> dict[int, Mailbox]:
        mailboxes: dict[int, Mailbox] = {}
        problem = None
        try:
            for peer in {self.rank - 1, self.rank + 1} & set(range(self.shards)):
                mailboxes[peer] = _new_mailbox(device, capacity)
        except OSError as error:
            problem = f"rank {self._members[self.rank]} cannot make a buffer of {capacity} bytes ({error})"
        try:
            addresses = self._agree({peer: mailbox.address for peer, mailbox in mailboxes.items()}, problem)
            try:
                for peer, mailbox in mailboxes.items():
                    mailbox.connect(addresses[peer][self.rank])
            except OSError as error:
                problem = f"rank {self._members[self.rank]} cannot reach a neighbour's memory ({error})"
            self._agree(None, problem)
        finally:
            for mailbox in mailboxes.values():
                mailbox.settle()
        return mailboxes

    def _agree(self, value: Any, problem: str | None) -> list[Any]:
        """Every rank's `value`, unless a rank has a problem, which all of them then raise."""
        values, problems = zip(*generalized_all_gather((value, problem), self.group), strict=True)
        if found := next(filter(None, problems), None):
            raise InputError(f"peer_memory needs ranks that share a host's memory, but {found}; use send_recv")
        return list(values)


def _new_mailbox(device: torch.device, capacity: int) -> Mailbox:
    if device.type != "cuda":
        return HostMailbox(capacity)
    from equipart.spatial.cuda_mailbox import CudaMailbox  # Only torch's CUDA builds bring the driver's bindings.

    return CudaMailbox(capacity, device)
