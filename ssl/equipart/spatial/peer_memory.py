"""An exchanger for one host, where each rank writes its halos straight into its neighbours' memory."""

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from equipart.distributed.host_mailbox import HostMailbox
from equipart.distributed.mailboxes import Mailbox, link
from equipart.distributed.state import group_timeout
from equipart.errors import InputError
from equipart.spatial.exchangers import Arrivals, HaloExchanger

_SMALLEST_BUFFER = 1 << 20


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
        neighbours = [peer for peer in (self.rank - 1, self.rank + 1) if 0 <= peer < self.shards]
        try:
            mailboxes = link(neighbours, lambda peer: _new_mailbox(device, capacity, peer, self.group), self.group)
        except OSError as error:
            raise InputError(f"peer_memory needs ranks on one host, but {error}; use send_recv") from None
        self._pool.append((device, capacity, mailboxes))
        return mailboxes


def _new_mailbox(device: torch.device, capacity: int, peer: int, group: ProcessGroup | None) -> Mailbox:
    if device.type != "cuda":
        return HostMailbox(capacity, peer, group_timeout(group))
    from equipart.spatial.cuda_mailbox import CudaMailbox  # Only torch's CUDA builds bring the driver's bindings.

    return CudaMailbox(capacity, device)
