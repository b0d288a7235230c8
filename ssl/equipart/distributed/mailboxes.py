"""Direct links between ranks on one host, and a gather of small CPU tensors over them."""

from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Any, Protocol
from weakref import WeakKeyDictionary

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import ProcessGroup

from equipart.distributed.collectives import all_gather
from equipart.distributed.host_mailbox import HostMailbox
from equipart.distributed.objects import generalized_all_gather
from equipart.distributed.progress import count_exchange
from equipart.distributed.state import get_rank, get_world_size, global_ranks, group_timeout

# Every pair of ranks has a link, so gloo's ring wins for many ranks or much data.
_MOST_RANKS, _MOST_BYTES = 8, 1 << 17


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


_all_pairs: WeakKeyDictionary[ProcessGroup, dict[int, Mailbox]] = WeakKeyDictionary()


def all_gather_stacked(tensor: Tensor, group: ProcessGroup | None) -> Tensor:
    """Every rank's contiguous CPU tensor `[...]` as `[ranks, ...]`, through shared memory if they are on one host.

    While the ranks keep all cores busy, gloo's threads take a millisecond or more to pass on even a few bytes.
    """
    mailboxes = _link_all_pairs(group or dist.group.WORLD) if tensor.nbytes <= _MOST_BYTES else {}
    if not mailboxes:
        return torch.stack(all_gather(tensor, group=group))
    count_exchange()
    for mailbox in mailboxes.values():
        mailbox.put(tensor)
    table = tensor.expand(len(mailboxes) + 1, *tensor.shape).contiguous()
    for peer, mailbox in mailboxes.items():
        mailbox.take(table[peer])
    return table


def _link_all_pairs(group: Any) -> dict[int, Mailbox]:
    if group not in _all_pairs:
        _all_pairs[group] = {}
        if get_world_size(group) <= _MOST_RANKS:
            peers = [peer for peer in range(get_world_size(group)) if peer != get_rank(group)]
            with suppress(OSError):
                _all_pairs[group] = link(
                    peers, lambda rank: HostMailbox(_MOST_BYTES, rank, group_timeout(group)), group
                )
    return _all_pairs[group]


def link(peers: Iterable[int], make: Callable[[int], Mailbox], group: ProcessGroup | None) -> dict[int, Mailbox]:
    """A connected mailbox for each of `peers`, which are ranks within `group`; `make` is given the peer's global rank.

    All members call it together. If any link cannot be made, all of them raise OSError.
    """
    mailboxes: dict[int, Mailbox] = {}

    def create() -> dict[int, Any]:
        for peer in peers:
            mailboxes[peer] = make(global_ranks(group)[peer])
        return {peer: mailbox.address for peer, mailbox in mailboxes.items()}

    def connect() -> None:
        for peer, mailbox in mailboxes.items():
            mailbox.connect(addresses[peer][get_rank(group)])

    try:
        addresses = _together(create, "make a buffer", group)
        _together(connect, "reach another's memory", group)
    finally:
        for mailbox in mailboxes.values():
            mailbox.settle()
    return mailboxes


def _together(action: Callable[[], Any], purpose: str, group: ProcessGroup | None) -> list[Any]:
    """Every rank's result, unless one of them meets an OSError."""
    try:
        outcome = action(), ""
    except OSError as error:
        outcome = None, f"rank {get_rank()} cannot {purpose} ({error})"
    outcomes = generalized_all_gather(outcome, group)
    for _, problem in outcomes:
        if problem:
            raise OSError(problem)
    return [result for result, _ in outcomes]
