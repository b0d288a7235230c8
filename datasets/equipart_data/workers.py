"""Reads images in child processes, so that a decoder that crashes or hangs costs one image and not the run."""

import contextlib
import gc
import mmap
import os
import pickle
import queue
import select
import signal
import socket
import threading
import time
import warnings
from collections import Counter
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from functools import partial
from typing import Any, NoReturn

import numpy as np
import torch
from torch import Tensor

from equipart_data.decoding import supported_formats
from equipart_data.errors import DataError

Read = Callable[[int], np.ndarray]  # an index to uint8 [height, width, channels]
Allocate = Callable[[int], Tensor]  # a length to uint8 [length] on the host

PATIENCE_SECONDS = 120  # for one image

# A fork in one thread must not copy the socket of a worker that another thread is starting.
_forking = threading.Lock()


@dataclass(frozen=True, eq=False)
class Chunk:
    """Part of a batch. `outcomes` holds, for each index asked for, its (height, width) or the reason it failed."""

    outcomes: list[tuple[int, int] | str]
    pixels: Tensor  # uint8 [bytes]


class Readers:
    """`processes` workers, each served by a thread. With none, one thread reads in this process."""

    def __init__(self, read: Read, allocate: Allocate, processes: int) -> None:
        supported_formats()  # A forked child must not import: another thread may have held the module's lock.
        self._read, self._allocate = read, allocate
        self._fatal: dict[int, str] = {}
        self._owner = os.getpid()
        self._tasks: queue.SimpleQueue[tuple[Sequence[int], Future[Chunk]] | None] = queue.SimpleQueue()
        self._workers = [_Worker(read) for _ in range(processes)]
        for worker in self._workers:
            worker.start()
        # Not a ThreadPoolExecutor: at exit, Python would wait for its threads before anything could end a stuck worker.
        ways = [partial(self._read_apart, worker) for worker in self._workers] or [partial(self._read_here)]
        self._threads = [threading.Thread(target=self._serve, args=(way,), daemon=True) for way in ways]
        for thread in self._threads:
            thread.start()

    def submit(self, indices: Sequence[int]) -> Future[Chunk]:
        future: Future[Chunk] = Future()
        self._tasks.put((indices, future))
        return future

    def close(self) -> None:
        if os.getpid() != self._owner:
            return
        with contextlib.suppress(queue.Empty):
            while task := self._tasks.get_nowait():
                task[1].cancel()
        for worker in self._workers:
            worker.retire()
        for _ in self._threads:
            self._tasks.put(None)
        for thread in set(self._threads) - {threading.current_thread()}:
            thread.join(timeout=5)
        for worker in self._workers:
            worker.release()

    def _serve(self, read_chunk: Callable[[Sequence[int]], Chunk]) -> None:
        for indices, future in iter(self._tasks.get, None):
            if future.set_running_or_notify_cancel():
                try:
                    future.set_result(read_chunk(indices))
                except BaseException as error:
                    future.set_exception(error)

    def _read_here(self, indices: Sequence[int]) -> Chunk:
        outcomes, arrays = _summarise([_attempt(self._read, index) for index in indices])
        pixels = self._allocate(sum(map(len, arrays)))
        if arrays:
            np.concatenate(arrays, out=pixels.numpy())
        return Chunk(outcomes, pixels)

    def _read_apart(self, worker: "_Worker", indices: Sequence[int]) -> Chunk:
        crashes: Counter[int] = Counter()
        while True:
            try:
                return worker.read([self._fatal.get(index, index) for index in indices], self._allocate)
            except BaseException as error:
                ending, index = worker.restart()  # Whatever went wrong, its reply is now out of step.
                if not isinstance(error, TimeoutError | ConnectionError):
                    raise
                crashes[index] += 1
                if isinstance(error, TimeoutError) and index >= 0:
                    self._fatal[index] = f"not read within {PATIENCE_SECONDS} s"
                elif crashes[index] > 1:  # Once may be the out-of-memory killer's choice, and no fault of the file.
                    if index < 0:
                        raise DataError(f"the processes that read images keep ending ({ending})") from error
                    self._fatal[index] = f"crashed the decoder ({ending})"


class _Worker:
    """One forked process. Pixels come back through a socket, which needs no room in /dev/shm.

    It is forked by hand because multiprocessing ends its children with SIGTERM, which these ignore.
    """

    def __init__(self, read: Read) -> None:
        self._read = read
        self._current = np.frombuffer(mmap.mmap(-1, 8), dtype=np.int64)  # the image being read, shared with the child
        self._pid: int | None = None
        self._retired = False
        self._lock = threading.RLock()

    def start(self) -> None:
        # Launchers signal a rank's whole process group. The rank decides what follows, and may still need images.
        ignored = {signal.SIGTERM, signal.SIGINT, signal.SIGUSR1, signal.SIGUSR2}
        with self._lock, _forking, warnings.catch_warnings(action="ignore", category=DeprecationWarning):
            if self._retired:
                raise DataError("the loader is closed")
            self._socket, theirs = socket.socketpair()
            for end in (self._socket, theirs):
                end.setblocking(True)
            parent = os.getpid()
            mask = signal.pthread_sigmask(signal.SIG_BLOCK, ignored)
            try:
                pid = os.fork()
                if pid == 0:
                    self._live(theirs, parent, ignored)
                self._pid = pid
            finally:
                signal.pthread_sigmask(signal.SIG_SETMASK, mask)
                theirs.close()

    def read(self, wanted: list[int | str], allocate: Allocate) -> Chunk:
        """`wanted` holds indices, and in place of one that must not be tried, the reason."""
        self._current[0] = seen = -1
        _send(self._socket, wanted)
        poller = select.poll()
        poller.register(self._socket, select.POLLIN)
        stalled = 0  # Counted in polls, not by the clock, which runs on while a job is suspended.
        while not poller.poll(1000):
            stalled = stalled + 1 if int(self._current[0]) == seen else 1
            seen = int(self._current[0])
            if stalled >= PATIENCE_SECONDS:
                raise TimeoutError
        outcomes, length = _receive(self._socket)
        pixels = allocate(length)
        _fill(self._socket, pixels.numpy().data)
        return Chunk(outcomes, pixels)

    def restart(self) -> tuple[str, int]:
        """Replaces the process. Returns how the old one ended, and the image that it was reading, or -1."""
        code = self._stop()
        index = int(self._current[0])
        self._socket.close()
        self.start()
        return (signal.strsignal(-code) or "a signal").lower() if code < 0 else f"exit status {code}", index

    def retire(self) -> None:
        with self._lock:
            self._retired = True
            self._stop()

    def release(self) -> None:
        """Closes the socket, once no thread waits on it."""
        self._socket.close()

    def _stop(self) -> int:
        with self._lock, contextlib.suppress(OSError):
            pid, self._pid = self._pid, None
            if pid is not None:
                os.kill(pid, signal.SIGKILL)
                return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
        return 0

    def _live(self, connection: socket.socket, parent: int, ignored: set[signal.Signals]) -> NoReturn:
        try:
            gc.freeze()  # Collecting the parent's garbage here could call into CUDA.
            torch.set_num_threads(1)  # OpenMP's threads did not survive the fork, and `read` may use torch.
            warnings.filterwarnings("ignore", module="PIL")  # They name no file, and would come again every epoch.
            for number in ignored:
                signal.signal(number, signal.SIG_IGN)
            signal.pthread_sigmask(signal.SIG_UNBLOCK, ignored)
            self._socket.close()
            threading.Thread(target=_exit_with, args=(parent,), daemon=True).start()
            while True:
                results = []
                for item in _receive(connection):
                    self._current[0] = -1 if isinstance(item, str) else item
                    results.append(item if isinstance(item, str) else _attempt(self._read, item))
                self._current[0] = -1
                outcomes, arrays = _summarise(results)
                _send(connection, (outcomes, sum(map(len, arrays))))
                for array in arrays:
                    connection.sendall(array.data)
        finally:
            os._exit(1)


def _exit_with(parent: int) -> NoReturn:
    while os.getppid() == parent:
        time.sleep(0.1)
    os._exit(0)


def _attempt(read: Read, index: int) -> np.ndarray | str:
    try:
        return read(index)
    except Exception as error:
        reason = str(error) if isinstance(error, DataError) else f"{type(error).__name__}: {error}"
        return " ".join(reason.split())


def _summarise(results: Sequence[np.ndarray | str]) -> tuple[list[tuple[int, int] | str], list[np.ndarray]]:
    outcomes = [result if isinstance(result, str) else (result.shape[0], result.shape[1]) for result in results]
    return outcomes, [result.ravel() for result in results if not isinstance(result, str)]


def _send(connection: socket.socket, message: object) -> None:
    body = pickle.dumps(message)
    connection.sendall(len(body).to_bytes(8) + body)


def _receive(connection: socket.socket) -> Any:
    length = int.from_bytes(_fill(connection, memoryview(bytearray(8))))
    return pickle.loads(_fill(connection, memoryview(bytearray(length))))


def _fill(connection: socket.socket, buffer: memoryview) -> memoryview:
    rest = buffer
    while len(rest):
        received = connection.recv_into(rest, 0, socket.MSG_WAITALL)  # One call, so the GIL is taken back only once.
        if not received:
            raise ConnectionError("the other process has ended")
        rest = rest[received:]
    return buffer
