"""Mailboxes, which are direct links between ranks on one host, and an all-gather of small CPU tensors over them.

Batch norm on CPUs and the halo exchange use them, since gloo's latency would dominate their small messages.
"""

import os
import select
import shutil
import tempfile
from collections.abc import Callable, Iterable
from contextlib import suppress
from io import FileIO
from pathlib import Path
from typing import Any, Literal, Protocol
from weakref import WeakKeyDictionary

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import ProcessGroup

from equipart.distributed.collectives.gathers import all_gather
from equipart.distributed.collectives.objects import generalized_all_gather
from equipart.distributed.groups import get_rank, get_world_size, global_ranks, group_timeout
from equipart.distributed.watchdog import count_exchange
from equipart.errors import RankFailure

_SHARED_MEMORY = Path("/dev/shm")
_MAX_POLL_MILLISECONDS = 2**31 - 1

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


class HostMailbox:
    """A `Mailbox` of `capacity` bytes on the CPU. It waits up to `timeout` seconds for the global rank `peer`.

    The data passes through shared memory, and the signals through named pipes. Unlike a flag in shared memory, a pipe
    lets the waiting process sleep, acts as a memory barrier on any CPU, and reports the peer's death.
    """

    def __init__(self, capacity: int, peer: int, timeout: float) -> None:
        self._capacity = capacity
        self._peer = peer
        self._timeout = timeout
        parent = _SHARED_MEMORY if _SHARED_MEMORY.is_dir() else None
        self.address = Path(tempfile.mkdtemp(prefix="equipart-mailbox-", dir=parent))
        try:
            # Writing the whole buffer turns a full /dev/shm into an error here, instead of SIGBUS later.
            (self.address / "buffer").write_bytes(bytes(capacity))
            for name in ("filled", "emptied"):
                os.mkfifo(self.address / name)
        except OSError:
            self.unlink()
            raise
        self._inbox = self._map(self.address)
        self._inbox_filled_reader, self._outbox_emptied_reader = _open_pipes(self.address, "rb")
        self._outbox_is_empty = True

    def connect(self, address: Path) -> None:
        self._outbox_filled_writer, self._inbox_emptied_writer = _open_pipes(address, "wb")
        self._outbox = self._map(address)

    def unlink(self) -> None:
        shutil.rmtree(self.address)  # Open files stay usable, and a later kill leaves nothing behind.

    def put(self, tensor: Tensor) -> None:
        if not self._outbox_is_empty:
            self._wait(self._outbox_emptied_reader)
        self._outbox[: tensor.nbytes].view(tensor.dtype).copy_(tensor.view(-1))
        self._outbox_is_empty = False
        _signal(self._outbox_filled_writer)

    def take(self, out: Tensor) -> None:
        self._wait(self._inbox_filled_reader)
        out.view(-1).copy_(self._inbox[: out.nbytes].view(out.dtype))
        _signal(self._inbox_emptied_writer)

    def _wait(self, pipe: FileIO) -> None:
        poll = select.poll()
        poll.register(pipe, select.POLLIN)
        if not poll.poll(min(self._timeout * 1000, _MAX_POLL_MILLISECONDS)):
            raise RankFailure(f"rank {self._peer} did not answer for {self._timeout:g} s")
        if not pipe.read(1):
            raise RankFailure(f"rank {self._peer} ended in the middle of an exchange")

    def _map(self, folder: Path) -> Tensor:
        """Map the folder's buffer as a uint8 tensor `[capacity]`."""
        with torch.inference_mode(False):
            return torch.from_file(str(folder / "buffer"), shared=True, size=self._capacity, dtype=torch.uint8)


def _open_pipes(folder: Path, mode: Literal["rb", "wb"]) -> list[FileIO]:
    def opener(path: str, flags: int) -> int:
        flags &= ~os.O_CREAT
        return os.open(path, flags | os.O_NONBLOCK)  # A blocking open would wait for the peer.

    return [FileIO(str(folder / name), mode, opener=opener) for name in ("filled", "emptied")]


def _signal(pipe: FileIO) -> None:
    with suppress(BrokenPipeError):  # The peer may have finished. If it died, the next wait raises.
        pipe.write(b".")
