"""Reads images in child processes, so that a decoder crash or hang loses one image rather than the run."""

import contextlib
import os
import queue
import threading
from collections import Counter
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from torch import Tensor

from equipart_data.errors import DataError
from equipart_data.loading.worker_process import NO_ITEM, Allocate, Outcome, Read, WorkerProcess, read_items

# Turns indices into the items that `Read` takes, in this process. A string is the reason for a failure.
Fetch = Callable[[Sequence[int]], Sequence[Any]]

READ_TIMEOUT_SECONDS = 120  # per image
_JOIN_SECONDS = 1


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

    def __init__(self, process: WorkerProcess | None) -> None:
        self.process = process
        self.task: _Task | None = None
        self.is_fetching = False
        self.attempts = 0
        self.own_position = np.array([NO_ITEM])
        self.stall: str | None = None  # "stopped" or "hung", if the supervisor has killed the process

    @property
    def position(self) -> int:
        return self.process.position if self.process else int(self.own_position[0])


class WorkerPool:
    """Worker processes, each driven by a thread. With no workers, one thread reads in this process.

    A worker that dies is replaced. So is one that makes no progress for `READ_TIMEOUT_SECONDS`, if `supervised`.
    """

    def __init__(
        self, read: Read, allocate: Allocate, num_workers: int, *, fetch: Fetch = list, supervised: bool = True
    ) -> None:
        self._read = read
        self._allocate = allocate
        self._fetch = fetch
        self._fatal: dict[int, str] = {}  # index -> reason, for images that crashed or hung a worker
        self._owner_pid = os.getpid()
        self._tasks: queue.SimpleQueue[_Task | None] = queue.SimpleQueue()
        self._closed = threading.Event()
        self._processes = [WorkerProcess(read) for _ in range(num_workers)]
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
        if reader.is_fetching:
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
            reader.is_fetching = True
            reader.task = task
            try:
                items = self._fetch(task.indices)
                reader.is_fetching = False
                task.future.set_result(self._read_chunk(reader, task.indices, items))
            except BaseException as error:
                task.future.set_exception(error)
            reader.task = None

    def _read_chunk(self, reader: _Reader, indices: Sequence[int], items: Sequence[Any]) -> Chunk:
        if reader.process is not None:
            return self._read_in_worker(reader, reader.process, indices, items)
        outcomes, arrays = read_items(self._read, items, reader.own_position)
        pixels = self._allocate(sum(map(len, arrays)))
        if arrays:
            np.concatenate(arrays, out=pixels.numpy())
        return Chunk(outcomes, pixels)

    def _read_in_worker(
        self, reader: _Reader, process: WorkerProcess, indices: Sequence[int], items: Sequence[Any]
    ) -> Chunk:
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
                    position = NO_ITEM
                crashes[position] += 1
                if stall == "hung" and position != NO_ITEM:
                    self._fatal[indices[position]] = f"not read within {READ_TIMEOUT_SECONDS} s"
                elif crashes[position] > 1:  # A single crash may be the OOM killer, not the file.
                    if position == NO_ITEM:
                        raise DataError(f"the processes that read images keep ending ({stall or cause})") from error
                    self._fatal[indices[position]] = f"crashed the decoder ({cause})"

    def _supervise(self) -> None:
        """Kills each process that stays at one point of a request for too long."""
        points: dict[_Reader, tuple[int, int]] = {}
        seconds: Counter[_Reader] = Counter()  # Counted in ticks, as the clock runs on while a job is suspended.
        while not self._closed.wait(1):
            for reader in self._readers:
                point = (reader.attempts, reader.position)
                is_stalled = reader.task is not None and not reader.is_fetching and point == points.get(reader)
                points[reader] = point
                seconds[reader] = seconds[reader] + 1 if is_stalled else 0
                if reader.process and seconds[reader] >= READ_TIMEOUT_SECONDS:
                    seconds[reader] = 0
                    reader.stall = "stopped" if reader.process.is_stopped else "hung"
                    reader.process.kill()
