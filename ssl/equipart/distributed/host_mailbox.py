"""A link between two processes on one host: shared memory for the data, and named pipes to say whose turn it is.

Unlike flags in memory, a pipe lets the waiting process sleep, orders the writes on any processor, and tells when the
other process has died.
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

from equipart.distributed.rendezvous import RankFailure

_SHARED_MEMORY = Path("/dev/shm")


class HostMailbox:
    def __init__(self, capacity: int, peer: int, timeout: float) -> None:
        """`peer` is the global rank at the other end, and `timeout` the seconds to wait for it."""
        self._capacity, self._peer, self._timeout = capacity, peer, timeout
        in_memory = _SHARED_MEMORY.is_dir()
        self.address = Path(tempfile.mkdtemp(prefix="equipart-mailbox-", dir=_SHARED_MEMORY if in_memory else None))
        try:
            # Writing it now turns a small /dev/shm into an error here, and not into SIGBUS later.
            (self.address / "buffer").write_bytes(bytes(capacity))
            for name in ("filled", "emptied"):
                os.mkfifo(self.address / name)
        except OSError:
            self.settle()
            raise
        self._mine = self._map(self.address)
        self._mine_was_filled, self._theirs_was_emptied = _open_pipes(self.address, "rb")
        self._theirs_is_empty = True

    def connect(self, address: Path) -> None:
        self._filled_theirs, self._emptied_mine = _open_pipes(address, "wb")
        self._theirs = self._map(address)

    def settle(self) -> None:
        shutil.rmtree(self.address)  # What is open stays usable, and a kill from now on leaves nothing behind.

    def put(self, tensor: Tensor) -> None:
        if not self._theirs_is_empty:
            self._wait(self._theirs_was_emptied)
        self._theirs[: tensor.nbytes].view(tensor.dtype).copy_(tensor.view(-1))
        self._theirs_is_empty = False
        _signal(self._filled_theirs)

    def take(self, out: Tensor) -> None:
        self._wait(self._mine_was_filled)
        out.view(-1).copy_(self._mine[: out.nbytes].view(out.dtype))
        _signal(self._emptied_mine)

    def _wait(self, pipe: FileIO) -> None:
        poll = select.poll()
        poll.register(pipe, select.POLLIN)
        if not poll.poll(min(self._timeout * 1000, 2**31 - 1)):
            raise RankFailure(f"rank {self._peer} did not answer for {self._timeout:g} s")
        if not pipe.read(1):
            raise RankFailure(f"rank {self._peer} ended in the middle of an exchange")

    def _map(self, folder: Path) -> Tensor:
        """The folder's buffer as `[capacity]` bytes."""
        with torch.inference_mode(False):
            return torch.from_file(str(folder / "buffer"), shared=True, size=self._capacity, dtype=torch.uint8)


def _open_pipes(folder: Path, mode: Literal["rb", "wb"]) -> list[FileIO]:
    def opener(path: str, flags: int) -> int:
        return os.open(path, flags & ~os.O_CREAT | os.O_NONBLOCK)  # Or it would wait for the other end.

    return [FileIO(str(folder / name), mode, opener=opener) for name in ("filled", "emptied")]


def _signal(pipe: FileIO) -> None:
    with contextlib.suppress(BrokenPipeError):  # The other end may have finished. If it died, the next wait says so.
        pipe.write(b".")
