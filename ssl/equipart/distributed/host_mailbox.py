"""A mailbox between two processes on one host: shared memory for the data, and named pipes for signalling.

Unlike flags in shared memory, a pipe lets the waiting process sleep, acts as a memory barrier on any CPU, and reports
the peer's death.
"""

import contextlib
import os
import select
import shutil
import tempfile
from io import FileIO
from pathlib import Path
from typing import Literal

import torch
from torch import Tensor

from equipart.errors import RankFailure

_SHARED_MEMORY = Path("/dev/shm")
_MAX_POLL_MILLISECONDS = 2**31 - 1


class HostMailbox:
    """A `Mailbox` of `capacity` bytes on the CPU. It waits up to `timeout` seconds for the global rank `peer`."""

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
    with contextlib.suppress(BrokenPipeError):  # The peer may have finished. If it died, the next wait raises.
        pipe.write(b".")
