"""One forked process that answers requests over a socket, which needs no space in /dev/shm."""

import contextlib
import gc
import mmap
import os
import pickle
import signal
import socket
import threading
import time
import warnings
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import numpy as np
import psutil
import torch
from torch import Tensor

from equipart_data.errors import DataError, describe

Read = Callable[[Any], np.ndarray]  # an item -> uint8 [H, W, C]
Allocate = Callable[[int], Tensor]  # length -> uint8 [length] on the host
Outcome = tuple[int, int] | str  # (H, W), or the reason for a failure

NO_ITEM = -1
_LENGTH_BYTES = 8  # of the prefix that gives a message's length
_KILL_SECONDS = 1  # A process that waits for a lost network drive may outlive SIGKILL.
# Launchers signal a rank's whole process group. The rank handles the signal, and may still need images.
_IGNORED_SIGNALS = {signal.SIGTERM, signal.SIGINT, signal.SIGUSR1, signal.SIGUSR2}

# A fork in one thread must not inherit the socket of a worker that another thread is starting.
_fork_lock = threading.Lock()


class WorkerProcess:
    """It uses `os.fork` because multiprocessing stops its children with SIGTERM, which workers ignore."""

    def __init__(self, read: Read) -> None:
        self._read = read
        self._position = np.frombuffer(mmap.mmap(-1, 8), dtype=np.int64)  # shared with the child
        self.pid: int | None = None
        self._exit_code = 0
        self._is_shut_down = False
        self._lock = threading.RLock()

    @property
    def position(self) -> int:
        """The position in the request of the item being read, or `NO_ITEM`."""
        return int(self._position[0])

    @property
    def is_stopped(self) -> bool:
        """Whether SIGSTOP or a debugger holds the process."""
        pid = self.pid
        with contextlib.suppress(psutil.Error):
            return pid is not None and psutil.Process(pid).status() in ("stopped", "tracing-stop")
        return False

    def start(self) -> None:
        with self._lock, _fork_lock, warnings.catch_warnings(action="ignore", category=DeprecationWarning):
            if self._is_shut_down:
                raise DataError("the loader is closed")
            self._position[0] = NO_ITEM
            self._socket, child_socket = socket.socketpair()
            for end in (self._socket, child_socket):
                end.setblocking(True)
            parent = os.getpid()
            mask = signal.pthread_sigmask(signal.SIG_BLOCK, _IGNORED_SIGNALS)
            try:
                pid = os.fork()
                if pid == 0:
                    self._run_child(child_socket, parent)
                self.pid = pid
            finally:
                signal.pthread_sigmask(signal.SIG_SETMASK, mask)
                child_socket.close()

    def read(self, items: Sequence[Any], allocate: Allocate) -> tuple[list[Outcome], Tensor]:
        """Each item's outcome, and the flat pixels. Raises `ConnectionError` if the process ends."""
        _send(self._socket, items)
        outcomes, length = _receive(self._socket)
        pixels = allocate(length)
        _receive_into(self._socket, pixels.numpy().data)
        return outcomes, pixels

    def restart(self) -> tuple[str, int]:
        """Replaces the process. Returns how the old one ended, and its last `position`."""
        with self._lock:
            self.kill()
            position = self.position
            self._socket.close()
            self.start()
        if self._exit_code >= 0:
            return f"exit status {self._exit_code}", position
        signal_name = signal.strsignal(-self._exit_code) or "a signal"
        return signal_name.lower(), position

    def kill(self) -> None:
        """Kills the process, and wakes the thread that waits for it."""
        with self._lock, contextlib.suppress(OSError):
            pid = self.pid
            self.pid = None
            if pid is None:
                return
            os.kill(pid, signal.SIGKILL)
            with contextlib.suppress(OSError):
                self._socket.shutdown(socket.SHUT_RDWR)
            self._exit_code = -signal.SIGKILL
            deadline = time.monotonic() + _KILL_SECONDS
            while time.monotonic() < deadline:
                ended, status = os.waitpid(pid, os.WNOHANG)
                if ended:
                    self._exit_code = os.waitstatus_to_exitcode(status)
                    return
                time.sleep(0.001)

    def shut_down(self) -> None:
        with self._lock:
            self._is_shut_down = True
            self.kill()

    def close_socket(self) -> None:
        """Call this only once no thread waits on the socket."""
        self._socket.close()

    def _run_child(self, connection: socket.socket, parent: int) -> NoReturn:
        try:
            gc.freeze()  # Collecting the parent's garbage here could call into CUDA.
            torch.set_num_threads(1)  # OpenMP's threads did not survive the fork, and `read` may use torch.
            warnings.filterwarnings("ignore", module="PIL|pydicom")  # They name no file, and would repeat every epoch.
            for signum in _IGNORED_SIGNALS:
                signal.signal(signum, signal.SIG_IGN)
            signal.pthread_sigmask(signal.SIG_UNBLOCK, _IGNORED_SIGNALS)
            self._socket.close()
            threading.Thread(target=_exit_with_parent, args=(parent,), daemon=True).start()
            while True:
                outcomes, arrays = read_items(self._read, _receive(connection), self._position)
                _send(connection, (outcomes, sum(map(len, arrays))))
                for array in arrays:
                    connection.sendall(array.data)
        finally:
            os._exit(1)


def read_items(read: Read, items: Sequence[Any], position: np.ndarray) -> tuple[list[Outcome], list[np.ndarray]]:
    """Each item's outcome, and the flat pixels of those that were read. `position` [1] follows the progress.

    An item that is a string is the reason why it has already failed.
    """
    outcomes: list[Outcome] = []
    arrays = []
    for number, item in enumerate(items):
        if isinstance(item, str):
            outcomes.append(item)
            continue
        position[0] = number
        try:
            pixels = read(item)
        except Exception as error:
            outcomes.append(describe(error))
        else:
            outcomes.append((pixels.shape[0], pixels.shape[1]))
            arrays.append(pixels.ravel())
        position[0] = NO_ITEM
    return outcomes, arrays


def _exit_with_parent(parent: int) -> NoReturn:
    while os.getppid() == parent:
        time.sleep(0.1)
    os._exit(0)


def _send(connection: socket.socket, message: object) -> None:
    body = pickle.dumps(message)
    connection.sendall(len(body).to_bytes(_LENGTH_BYTES) + body)


def _receive(connection: socket.socket) -> Any:
    prefix = bytearray(_LENGTH_BYTES)
    _receive_into(connection, memoryview(prefix))
    body = bytearray(int.from_bytes(prefix))
    _receive_into(connection, memoryview(body))
    return pickle.loads(body)


def _receive_into(connection: socket.socket, buffer: memoryview) -> None:
    remaining = buffer
    while len(remaining):
        # MSG_WAITALL usually fills the buffer in one call, so the GIL is reacquired only once.
        received = connection.recv_into(remaining, 0, socket.MSG_WAITALL)
        if not received:
            raise ConnectionError("the other process has ended")
        remaining = remaining[received:]
