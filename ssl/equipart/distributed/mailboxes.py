"""Mailboxes, which are direct links between ranks on one host, and an all-gather of small CPU tensors over them."""

from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Any, Protocol
from weakref import WeakKeyDictionary

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import ProcessGroup

from equipart.distributed.gathers import all_gather
from equipart.distributed.groups import get_rank, get_world_size, global_ranks, group_timeout
from equipart.distributed.host_mailbox import HostMailbox
from equipart.distributed.objects import generalized_all_gather
from equipart.distributed.progress import count_exchange

# Every pair of ranks needs a mailbox, so larger groups and tensors use gloo's ring.
_MAX_RANKS = 8
_MAX_BYTES = 1 << 17


class Mailbox(Protocol):
    """One end of a link between two ranks: an inbox that the peer writes into. The peer's inbox is the outbox."""

    address: Any  # what the peer needs to connect

    def connect(self, address: Any) -> None: ...

    def unlink(self) -> None:
        """Remove the address. Called once all ranks have tried to connect."""

    def put(self, tensor: Tensor) -> None:
        """Wait until the outbox is empty, and copy a contiguous tensor of any shape into it."""

    def take(self, out: Tensor) -> None:
        """Wait until the inbox is full, and move its data into a contiguous tensor of the sender's shape."""


_mailboxes_by_group: WeakKeyDictionary[ProcessGroup, dict[int, Mailbox]] = WeakKeyDictionary()


def all_gather_stacked(tensor: Tensor, group: ProcessGroup | None) -> Tensor:
    """Stack every rank's contiguous CPU tensor into `[ranks, ...]`, through shared memory if they are on one host.

    When the ranks keep all cores busy, gloo's threads need a millisecond or more even for a few bytes.
    """
    mailboxes = _connect_all_pairs(group or dist.group.WORLD) if tensor.nbytes <= _MAX_BYTES else {}
    if not mailboxes:
        return torch.stack(all_gather(tensor, group=group))
    count_exchange()
    for mailbox in mailboxes.values():
        mailbox.put(tensor)
    gathered = tensor.expand(len(mailboxes) + 1, *tensor.shape).contiguous()
    for peer, mailbox in mailboxes.items():
        mailbox.take(gathered[peer])
    return gathered


def _connect_all_pairs(group: Any) -> dict[int, Mailbox]:
    """The cached mailboxes to all other ranks. Empty if the group is too large or they cannot connect."""
    if group not in _mailboxes_by_group:
        _mailboxes_by_group[group] = {}
        if get_world_size(group) <= _MAX_RANKS:
            peers = [peer for peer in range(get_world_size(group)) if peer != get_rank(group)]
            with suppress(OSError):
                _mailboxes_by_group[group] = connect_mailboxes(
                    peers, lambda rank: HostMailbox(_MAX_BYTES, rank, group_timeout(group)), group
                )
    return _mailboxes_by_group[group]


def connect_mailboxes(
    peers: Iterable[int], make: Callable[[int], Mailbox], group: ProcessGroup | None
) -> dict[int, Mailbox]:
    """Connect a mailbox to each of `peers`, which are ranks within `group`. `make` gets the peer's global rank.

    Collective. If any connection fails, all ranks raise OSError.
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
        addresses = _run_on_all_ranks(create, "make a buffer", group)
        _run_on_all_ranks(connect, "reach another's memory", group)
    finally:
        for mailbox in mailboxes.values():
            mailbox.unlink()
    return mailboxes


def _run_on_all_ranks(action: Callable[[], Any], purpose: str, group: ProcessGroup | None) -> list[Any]:
    """Run `action` and gather the results. An OSError on any rank is raised on all."""
    result = None
    problem = ""
    try:
        result = action()
    except OSError as error:
        problem = f"rank {get_rank()} cannot {purpose} ({error})"
    outcomes = generalized_all_gather((result, problem), group)
    for _, problem in outcomes:
        if problem:
            raise OSError(problem)
    return [result for result, _ in outcomes]
