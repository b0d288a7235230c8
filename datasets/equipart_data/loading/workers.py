"""Reads images in child processes, so that a decoder crash or hang loses one image rather than the run.

Each worker is forked, and answers requests over a socket, which needs no space in /dev/shm.
"""

import contextlib
import gc
import mmap
import os
import pickle
import queue
import signal
import socket
import threading
import time
import warnings
from collections import Counter
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any, NoReturn

import numpy as np
import psutil
import torch
from torch import Tensor

from equipart_data.errors import DataError, describe

# One forked process that answers requests over a socket, which needs no space in /dev/shm.

Read = Callable[[Any], np.ndarray]  # an item -> uint8 [H, W, C]
# Turns indices into the items that `Read` takes, in the rank itself. A string is the reason for a failure.
Prepare = Callable[[Sequence[int]], Sequence[Any]]
Allocate = Callable[[int], Tensor]  # length -> uint8 [length] on the host
Outcome = tuple[int, int] | str  # (H, W), or the reason for a failure

READ_TIMEOUT_SECONDS = 120  # per image
_NO_ITEM = -1
_JOIN_SECONDS = 1
_LENGTH_BYTES = 8  # of the prefix that gives a message's length
_KILL_SECONDS = 1  # A process that waits for a lost network drive may outlive SIGKILL.
# Launchers signal a rank's whole process group. The rank handles the signal, and may still need images.
_IGNORED_SIGNALS = {signal.SIGTERM, signal.SIGINT, signal.SIGUSR1, signal.SIGUSR2}

# A fork in one thread must not inherit the socket of a worker that another thread is starting.
_fork_lock = threading.Lock()


class _Worker:
    """One worker. It uses `os.fork` because multiprocessing stops its children with SIGTERM, which workers ignore."""

    def __init__(self, read: Read) -> None:
        self._read = read
        self._position = np.frombuffer(mmap.mmap(-1, 8), dtype=np.int64)  # shared with the child
        self.pid: int | None = None
        self._exit_code = 0
        self._is_shut_down = False
        self._lock = threading.RLock()

    @property
    def position(self) -> int:
        """The position in the request of the item being read, or `_NO_ITEM`."""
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
            self._position[0] = _NO_ITEM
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
                outcomes, arrays = _read_items(self._read, _receive(connection), self._position)
                _send(connection, (outcomes, sum(map(len, arrays))))
                for array in arrays:
                    connection.sendall(array.data)
        finally:
            os._exit(1)


def _read_items(read: Read, items: Sequence[Any], position: np.ndarray) -> tuple[list[Outcome], list[np.ndarray]]:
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
        position[0] = _NO_ITEM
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


@dataclass(frozen=True, eq=False)
class Chunk:
    """Part of a batch. `outcomes` has each requested image's (H, W), or the reason why it failed."""

    outcomes: list[Outcome]
    pixels: Tensor  # flat uint8


@dataclass(eq=False)
class _Task:
    indices: Sequence[int]
    future: Future[Chunk] = field(default_factory=Future)


class _Reader:
    """A thread's state. It drives one process, or reads by itself if `process` is None."""

    def __init__(self, process: _Worker | None) -> None:
        self.process = process
        self.task: _Task | None = None
        self.is_preparing = False
        self.attempts = 0
        self.own_position = np.array([_NO_ITEM])
        self.stall: str | None = None  # "stopped" or "hung", if the supervisor has killed the process

    @property
    def position(self) -> int:
        return self.process.position if self.process else int(self.own_position[0])


class WorkerPool:
    """Worker processes, each driven by a thread. With no workers, one thread reads in this process.

    A worker that dies is replaced. So is one that makes no progress for `READ_TIMEOUT_SECONDS`, if `supervised`.
    """

    def __init__(
        self, read: Read, allocate: Allocate, num_workers: int, *, prepare: Prepare = list, supervised: bool = True
    ) -> None:
        self._read = read
        self._allocate = allocate
        self._prepare = prepare
        self._fatal: dict[int, str] = {}  # index -> reason, for images that crashed or hung a worker
        self._owner_pid = os.getpid()
        self._tasks: queue.SimpleQueue[_Task | None] = queue.SimpleQueue()
        self._closed = threading.Event()
        self._processes = [_Worker(read) for _ in range(num_workers)]
        for process in self._processes:
            process.start()
        self._readers = [_Reader(process) for process in self._processes] or [_Reader(None)]
        # Not a ThreadPoolExecutor: at exit, Python joins its threads before a stuck worker could be killed.
        self._threads = [threading.Thread(target=self._serve, args=(reader,), daemon=True) for reader in self._readers]
        if supervised and self._processes:
            self._threads.append(threading.Thread(target=self._supervise, daemon=True))
        for thread in self._threads:
            thread.start()

    def submit(self, indices: Sequence[int]) -> Future[Chunk]:
        task = _Task(indices)
        self._tasks.put(task)
        return task.future

    def explain_wait(self, future: Future[Chunk], name: Callable[[int], str]) -> str:
        """Why `future` is not done. `name` gives an image's id."""
        busy = [(reader, task) for reader in self._readers if (task := reader.task)]
        if not busy:
            return "the readers are idle"
        reader, task = next((pair for pair in busy if pair[1].future is future), busy[0])
        position = reader.position
        image = name(task.indices[position]) if 0 <= position < len(task.indices) else None
        if reader.is_preparing:
            return f"the storage does not answer for {name(task.indices[0])}"
        if reader.process and reader.process.is_stopped:
            return f"loader worker {reader.process.pid} is stopped" + (f" while reading {image}" if image else "")
        return f"reading {image} does not end" if image else "a loader worker does not answer"

    def close(self) -> None:
        if os.getpid() != self._owner_pid:
            return
        self._closed.set()
        with contextlib.suppress(queue.Empty):
            for task in iter(self._tasks.get_nowait, None):
                task.future.cancel()
        for process in self._processes:
            process.shut_down()
        for _ in self._readers:
            self._tasks.put(None)
        for thread in set(self._threads) - {threading.current_thread()}:
            thread.join(_JOIN_SECONDS)
        for process in self._processes:
            process.close_socket()

    def _serve(self, reader: _Reader) -> None:
        for task in iter(self._tasks.get, None):
            if not task.future.set_running_or_notify_cancel():
                continue
            reader.is_preparing = True
            reader.task = task
            try:
                items = self._prepare(task.indices)
                reader.is_preparing = False
                task.future.set_result(self._read_chunk(reader, task.indices, items))
            except BaseException as error:
                task.future.set_exception(error)
            reader.task = None

    def _read_chunk(self, reader: _Reader, indices: Sequence[int], items: Sequence[Any]) -> Chunk:
        if reader.process is not None:
            return self._read_in_worker(reader, reader.process, indices, items)
        outcomes, arrays = _read_items(self._read, items, reader.own_position)
        pixels = self._allocate(sum(map(len, arrays)))
        if arrays:
            np.concatenate(arrays, out=pixels.numpy())
        return Chunk(outcomes, pixels)

    def _read_in_worker(self, reader: _Reader, process: _Worker, indices: Sequence[int], items: Sequence[Any]) -> Chunk:
        crashes: Counter[int] = Counter()
        while True:
            reader.attempts += 1
            request = [self._fatal.get(index, item) for index, item in zip(indices, items, strict=True)]
            try:
                return Chunk(*process.read(request, self._allocate))
            except BaseException as error:
                cause, position = process.restart()  # After any error, the socket may hold a partial reply.
                stall = reader.stall
                reader.stall = None
                if not isinstance(error, ConnectionError):
                    raise
                if stall == "stopped":  # The image is not to blame.
                    position = _NO_ITEM
                crashes[position] += 1
                if stall == "hung" and position != _NO_ITEM:
                    self._fatal[indices[position]] = f"not read within {READ_TIMEOUT_SECONDS} s"
                elif crashes[position] > 1:  # A single crash may be the OOM killer, not the file.
                    if position == _NO_ITEM:
                        raise DataError(f"the processes that read images keep ending ({stall or cause})") from error
                    self._fatal[indices[position]] = f"crashed the decoder ({cause})"

    def _supervise(self) -> None:
        """Kills each process that stays at one point of a request for too long."""
        points: dict[_Reader, tuple[int, int]] = {}
        seconds: Counter[_Reader] = Counter()  # Counted in ticks, as the clock runs on while a job is suspended.
        while not self._closed.wait(1):
            for reader in self._readers:
                point = (reader.attempts, reader.position)
                is_stalled = reader.task is not None and not reader.is_preparing and point == points.get(reader)
                points[reader] = point
                seconds[reader] = seconds[reader] + 1 if is_stalled else 0
                if reader.process and seconds[reader] >= READ_TIMEOUT_SECONDS:
                    seconds[reader] = 0
                    reader.stall = "stopped" if reader.process.is_stopped else "hung"
                    reader.process.kill()
