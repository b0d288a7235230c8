"""An exchanger for one host, in which each rank writes its halos directly into its neighbours' memory."""

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from equipart.distributed.collectives.mailboxes import HostMailbox, Mailbox, connect_mailboxes
from equipart.distributed.groups import group_timeout
from equipart.errors import InputError
from equipart.spatial.exchangers import HaloExchanger, Receive

_MIN_BUFFER_BYTES = 1 << 20


class PeerMemoryExchanger(HaloExchanger):
    """CUDA IPC on GPUs, shared memory on CPUs. The process group is used only to set up the buffers."""

    def __init__(self, group: ProcessGroup | None = None) -> None:
        super().__init__(group)
        # Outgrown buffers are kept, because a captured graph may use them. Sizes double, so the overhead is bounded.
        self._pool: list[tuple[torch.device, int, dict[int, Mailbox]]] = []
        self._in_flight = False

    def _start(self, to_above: Tensor, to_below: Tensor) -> Receive:
        if self._in_flight:
            raise RuntimeError("finish the last halo exchange before starting another")
        mailboxes = self._get_mailboxes(to_above.device, max(to_above.nbytes, to_below.nbytes))
        links = self._links(to_above, to_below)
        for peer, outgoing, _ in links:
            if outgoing.numel():
                mailboxes[peer].put(outgoing)
        self._in_flight = True

        def receive() -> dict[int, Tensor]:
            received = {}
            for peer, _, incoming_like in links:
                if incoming_like.numel():
                    received[peer] = torch.empty_like(incoming_like)
                    mailboxes[peer].take(received[peer])
            self._in_flight = False
            return received

        return receive

    def _get_mailboxes(self, device: torch.device, nbytes: int) -> dict[int, Mailbox]:
        """Mailboxes that hold `nbytes`. All ranks send the same sizes, so they all grow the pool in the same call."""
        for pool_device, capacity, mailboxes in self._pool:
            if pool_device == device and nbytes <= capacity:
                return mailboxes
        if device.type == "cuda" and torch.cuda.is_current_stream_capturing():
            raise RuntimeError("run the module once before capturing it, so that its halo buffers exist")
        capacity = _MIN_BUFFER_BYTES
        while capacity < nbytes:
            capacity *= 2
        neighbours = [peer for peer in (self.rank - 1, self.rank + 1) if 0 <= peer < self.shards]
        try:
            mailboxes = connect_mailboxes(
                neighbours, lambda peer: _new_mailbox(device, capacity, peer, self.group), self.group
            )
        except OSError as error:
            raise InputError(f"peer_memory needs ranks on one host, but {error}; use send_recv") from None
        self._pool.append((device, capacity, mailboxes))
        return mailboxes


def _new_mailbox(device: torch.device, capacity: int, peer: int, group: ProcessGroup | None) -> Mailbox:
    if device.type != "cuda":
        return HostMailbox(capacity, peer, group_timeout(group))
    from equipart.spatial.cuda_mailbox import CudaMailbox  # Only torch's CUDA builds have the driver's bindings.

    return CudaMailbox(capacity, device)
