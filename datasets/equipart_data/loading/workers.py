"""Reads images in child processes, so that a decoder crash or hang loses one image rather than the run.

Each worker is forked, and answers over a socket, which needs no space in /dev/shm. A thread of the rank drives it,
and replaces it if it dies or makes no progress.
"""

import contextlib
import gc
import mmap
import os
import pickle
import queue
import signal
import socket
import struct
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

Prepare = Callable[[Sequence[int]], Sequence[Any]]  # indices -> items, in the rank. A string is why one has failed.
Read = Callable[[Any], np.ndarray]  # an item -> uint8 [H, W, C], in a worker
Allocate = Callable[[int], Tensor]  # length -> uint8 [length] on the host
Outcome = tuple[int, int] | str  # (H, W), or the reason for a failure

READ_TIMEOUT_SECONDS = 120  # per image
_NO_ITEM = -1
_LENGTH_BYTES = 8  # of the prefix that gives a message's length
_ONE_SECOND = struct.pack("ll", 1, 0)  # as a socket's option takes it
_CLOSE_SECONDS = 1  # A process that waits for a lost network drive may outlive SIGKILL.
# Launchers signal a rank's whole process group. The rank handles the signal, and may still need images.
_IGNORED_SIGNALS = {signal.SIGTERM, signal.SIGINT, signal.SIGUSR1, signal.SIGUSR2}

# A fork in one thread must not inherit the socket of a worker that another thread is starting.
_fork_lock = threading.Lock()


@dataclass(frozen=True, eq=False)
class Chunk:
    """Part of a batch."""

    outcomes: list[Outcome]  # one for each requested image
    pixels: Tensor  # flat uint8, of those that were read


@dataclass(eq=False)
class _Task:
    indices: Sequence[int]
    future: Future[Chunk] = field(default_factory=Future)
    is_prepared: bool = False


class WorkerPool:
    """Worker processes, each driven by a thread. With no workers, one thread reads in this process.

    A worker that dies is replaced. So is one that makes no progress for `READ_TIMEOUT_SECONDS`, if `supervised`.
    """

    def __init__(
        self, read: Read, allocate: Allocate, num_workers: int, *, prepare: Prepare = list, supervised: bool = True
    ) -> None:
        self._prepare = prepare
        self._owner_pid = os.getpid()
        self._tasks: queue.SimpleQueue[_Task | None] = queue.SimpleQueue()
        fatal: dict[int, str] = {}
        self._readers: list[_Reader] = [_Worker(read, allocate, fatal, supervised) for _ in range(num_workers)]
        self._readers = self._readers or [_Reader(read, allocate)]
        # Not a ThreadPoolExecutor: at exit, Python joins its threads before a stuck worker could be killed.
        self._threads = [threading.Thread(target=self._serve, args=(reader,), daemon=True) for reader in self._readers]
        for thread in self._threads:
            thread.start()

    def submit(self, indices: Sequence[int]) -> Future[Chunk]:
        task = _Task(indices)
        self._tasks.put(task)
        return task.future

    def explain_wait(self, future: Future[Chunk], ids: Sequence[str]) -> str:
        """Why `future` is not done."""
        busy = [(reader, task) for reader in self._readers if (task := reader.task)]
        if not busy:
            return "the readers are idle"
        reader, task = next((pair for pair in busy if pair[1].future is future), busy[0])
        if not task.is_prepared:
            return f"the storage does not answer for {ids[task.indices[0]]}"
        position = reader.position
        image = ids[task.indices[position]] if 0 <= position < len(task.indices) else None
        if isinstance(reader, _Worker) and reader.is_stopped:
            return f"loader worker {reader.pid} is stopped" + (f" while reading {image}" if image else "")
        return f"reading {image} does not end" if image else "a loader worker does not answer"

    def close(self) -> None:
        if os.getpid() != self._owner_pid:
            return
        with contextlib.suppress(queue.Empty):
            for task in iter(self._tasks.get_nowait, None):
                task.future.cancel()
        for reader in self._readers:
            reader.shut_down()
            self._tasks.put(None)
        for thread in set(self._threads) - {threading.current_thread()}:
            thread.join(_CLOSE_SECONDS)

    def _serve(self, reader: "_Reader") -> None:
        with contextlib.closing(reader):
            for task in iter(self._tasks.get, None):
                if not task.future.set_running_or_notify_cancel():
                    continue
                reader.task = task
                try:
                    items = self._prepare(task.indices)
                    task.is_prepared = True
                    task.future.set_result(reader.read_chunk(task.indices, items))
                except BaseException as error:
                    task.future.set_exception(error)
                reader.task = None


class _Reader:
    """Reads in the rank's own process."""

    def __init__(self, read: Read, allocate: Allocate) -> None:
        self.task: _Task | None = None
        self._read = read
        self._allocate = allocate
        self._position = np.frombuffer(mmap.mmap(-1, 8), dtype=np.int64)  # A forked child shares it.
        self._position[0] = _NO_ITEM

    @property
    def position(self) -> int:
        """The position in the task of the item that is being read, or `_NO_ITEM`."""
        return int(self._position[0])

    def read_chunk(self, indices: Sequence[int], items: Sequence[Any]) -> Chunk:
        outcomes, arrays = self._read_items(items)
        pixels = self._allocate(sum(map(len, arrays)))
        if arrays:
            np.concatenate(arrays, out=pixels.numpy())
        return Chunk(outcomes, pixels)

    def shut_down(self) -> None:
        """Ends what it is reading, if it can. Any thread may call it."""

    def close(self) -> None:
        """Its own thread calls it last."""

    def _read_items(self, items: Sequence[Any]) -> tuple[list[Outcome], list[np.ndarray]]:
        """Each item's outcome, and the flat pixels of those that were read."""
        outcomes: list[Outcome] = []
        arrays = []
        for position, item in enumerate(items):
            if isinstance(item, str):
                outcomes.append(item)
                continue
            self._position[0] = position
            try:
                pixels = self._read(item)
            except Exception as error:
                outcomes.append(describe(error))
            else:
                outcomes.append((pixels.shape[0], pixels.shape[1]))
                arrays.append(pixels.ravel())
            self._position[0] = _NO_ITEM
        return outcomes, arrays


class _Worker(_Reader):
    """Reads in a child process. It uses `os.fork`, since multiprocessing stops children with SIGTERM, which it ignores.

    `fatal` holds the reason for each index that has crashed or hung a worker. All workers share it.
    """

    def __init__(self, read: Read, allocate: Allocate, fatal: dict[int, str], supervised: bool) -> None:
        super().__init__(read, allocate)
        self.pid: int | None = None
        self._fatal = fatal
        self._is_supervised = supervised
        self._seconds_at: Counter[int] = Counter()  # by position, in the request that is open
        self._is_shut_down = False
        self._lock = threading.RLock()  # The garbage collector may close the pool from within `_restart`.
        self._start()

    @property
    def is_stopped(self) -> bool:
        """Whether SIGSTOP or a debugger holds the process."""
        pid = self.pid
        with contextlib.suppress(psutil.Error):
            return pid is not None and psutil.Process(pid).status() in ("stopped", "tracing-stop")
        return False

    def read_chunk(self, indices: Sequence[int], items: Sequence[Any]) -> Chunk:
        """Repeats the request on a new process until it is answered, without the images that are to blame."""
        crashes: Counter[int] = Counter()
        while True:
            try:
                return self._ask([self._fatal.get(index, item) for index, item in zip(indices, items, strict=True)])
            except BaseException as error:
                is_stalled, is_stopped = isinstance(error, TimeoutError), self.is_stopped
                position = _NO_ITEM if is_stopped else self.position
                cause = self._restart()  # After any error, the socket may hold part of an answer.
                if not isinstance(error, ConnectionError | TimeoutError):
                    raise
                crashes[position] += 1
                if is_stalled and position != _NO_ITEM:
                    self._fatal[indices[position]] = f"not read within {READ_TIMEOUT_SECONDS} s"
                elif crashes[position] > 1:  # A single crash may be the OOM killer, not the file.
                    if position == _NO_ITEM:
                        cause = "stopped" if is_stopped else "hung" if is_stalled else cause
                        raise DataError(f"the processes that read images keep ending ({cause})") from error
                    self._fatal[indices[position]] = f"crashed the decoder ({cause})"

    def shut_down(self) -> None:
        with self._lock:
            self._is_shut_down = True
            self._kill()

    def close(self) -> None:
        self._socket.close()

    def _ask(self, items: Sequence[Any]) -> Chunk:
        """Raises `ConnectionError` if the process ends, and `TimeoutError` if it makes no progress."""
        self._seconds_at.clear()
        channel = _Channel(self._socket, self._count_second)
        channel.send(items)
        outcomes, length = channel.receive()
        pixels = self._allocate(length)
        channel.receive_into(pixels.numpy().data)
        return Chunk(outcomes, pixels)

    def _count_second(self) -> None:
        """Seconds are counted as they pass, because the clock runs on while a job is suspended."""
        position = self.position
        self._seconds_at[position] += 1
        if self._is_supervised and self._seconds_at[position] >= READ_TIMEOUT_SECONDS:
            raise TimeoutError

    def _restart(self) -> str:
        """Replaces the process, and says how the old one ended."""
        with self._lock:
            exit_code = self._kill()
            self._socket.close()
            if self._is_shut_down:
                raise DataError("the loader is closed")
            self._start()
        return f"exit status {exit_code}" if exit_code >= 0 else (signal.strsignal(-exit_code) or "a signal").lower()

    def _kill(self) -> int:
        """Kills the process, wakes the thread that waits for it, and returns its exit code."""
        pid, self.pid = self.pid, None
        deadline = time.monotonic() + _CLOSE_SECONDS
        with contextlib.suppress(OSError):
            if pid is not None:
                os.kill(pid, signal.SIGKILL)
                with contextlib.suppress(OSError):
                    self._socket.shutdown(socket.SHUT_RDWR)
                while time.monotonic() < deadline:
                    ended, status = os.waitpid(pid, os.WNOHANG)
                    if ended:
                        return os.waitstatus_to_exitcode(status)
                    time.sleep(0.001)
        return -signal.SIGKILL

    def _start(self) -> None:
        with _fork_lock, warnings.catch_warnings(action="ignore", category=DeprecationWarning):
            self._position[0] = _NO_ITEM
            self._socket, child_socket = socket.socketpair()
            for end in (self._socket, child_socket):
                end.setblocking(True)
            # Not `settimeout`, with which each call would move only what the socket's buffer holds.
            for option in (socket.SO_RCVTIMEO, socket.SO_SNDTIMEO):
                self._socket.setsockopt(socket.SOL_SOCKET, option, _ONE_SECOND)
            parent = os.getpid()
            mask = signal.pthread_sigmask(signal.SIG_BLOCK, _IGNORED_SIGNALS)
            try:
                self.pid = os.fork() or self._run_child(_Channel(child_socket), parent)
            finally:
                signal.pthread_sigmask(signal.SIG_SETMASK, mask)
                child_socket.close()

    def _run_child(self, channel: "_Channel", parent: int) -> NoReturn:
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
                outcomes, arrays = self._read_items(channel.receive())
                channel.send((outcomes, sum(map(len, arrays))))
                for array in arrays:
                    channel.send_bytes(array.data)
        finally:
            os._exit(1)


def _exit_with_parent(parent: int) -> NoReturn:
    while os.getppid() == parent:
        time.sleep(0.1)
    os._exit(0)


@dataclass(frozen=True)
class _Channel:
    """Messages and raw bytes over a socket. `on_timeout` is called each time that the socket's time limit passes."""

    connection: socket.socket
    on_timeout: Callable[[], None] = lambda: None

    def send(self, message: object) -> None:
        body = pickle.dumps(message)
        self.send_bytes(memoryview(len(body).to_bytes(_LENGTH_BYTES) + body))

    def receive(self) -> Any:
        prefix = self.receive_into(memoryview(bytearray(_LENGTH_BYTES)))
        return pickle.loads(self.receive_into(memoryview(bytearray(int.from_bytes(prefix)))))

    def send_bytes(self, buffer: memoryview) -> None:
        self._transfer(self.connection.send, buffer)

    def receive_into(self, buffer: memoryview) -> memoryview:
        # MSG_WAITALL usually fills the buffer in one call, so the GIL is reacquired only once.
        self._transfer(lambda rest: self.connection.recv_into(rest, 0, socket.MSG_WAITALL), buffer)
        return buffer

    def _transfer(self, move: Callable[[memoryview], int], rest: memoryview) -> None:
        while len(rest):
            try:
                count = move(rest)
            except BlockingIOError:
                self.on_timeout()
                continue
            if not count:
                raise ConnectionError("the other process has ended")
            rest = rest[count:]
