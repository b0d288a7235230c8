"""A watchdog that ends the job when a rank dies or hangs, with a message that names the rank.

From a thread, each rank posts a heartbeat with its position to the store, and reads those of the others. The first rank
to detect a failure posts the message (the verdict), and all adopt it. Otherwise ranks that had already exited would
look dead too.
"""

import json
import os
import re
import socket
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from equipart.distributed.collectives.objects import generalized_all_gather, shared_random_seed
from equipart.distributed.collectives.tensors import barrier
from equipart.distributed.groups import get_global_gloo_group, get_rank, get_world_size, world_store
from equipart.distributed.startup.initialization import initialize
from equipart.distributed.startup.rendezvous import name_ranks
from equipart.distributed.stop import Stop
from equipart.errors import RankFailure, describe_error

WATCHDOG_LEAD_SECONDS = 30  # The watchdog must time out before the collectives do, as only it can name the late rank.

_COMMAND_TIMEOUT_SECONDS = 1800
_MAX_SILENCE_SECONDS = 120.0  # A heartbeat needs only the GIL, however slow the work is.
_MAX_HOSTS_LISTED = 4
_NO_VERDICT = "-"
_COMMUNICATION_ERROR = re.compile(r"gloo|nccl|connection (closed|reset)|timed out waiting", re.IGNORECASE)

_num_other_exchanges = 0


@contextmanager
def watch_ranks(
    *, timeout: float = 600, on_failure: Callable[[str], object] | None = None, idle_timeout: float | None = None
) -> Iterator[Callable[[str], None]]:
    """End the job if a rank dies or keeps the others waiting inside the block. All ranks must enter it.

    A collective that fails for that reason raises `RankFailure`. A process that is blocked, as under NCCL, cannot
    raise: it prints the message and exits with status 1.

    Args:
        timeout: Seconds that a rank may keep the others waiting. Keep it below the process group's timeout. Time that
            all ranks spend on their own work, or in `on_rank0`, does not count.
        on_failure: Called with the message in either case, in another thread.
        idle_timeout: Seconds that rank 0 may be blocked without using the processor, as on a dead file system. This
            limits the wait in `on_rank0`, but not the work there. Keep it above `timeout`. Needs Linux.

    Yields:
        A function that labels the current phase for the message, such as "step 17". If one rank calls it, all must.
    """
    if get_world_size() == 1:
        yield lambda label: None
        return
    watchdog = _Watchdog(timeout, on_failure, idle_timeout)
    try:
        yield watchdog.position.mark
        barrier(get_global_gloo_group())  # Without it, a rank that has finished would look dead.
    except Exception as error:
        verdict = watchdog.diagnose(error)
        if verdict:
            raise RankFailure(verdict) from None
        raise
    finally:
        watchdog.stop()


@contextmanager
def watched_job(device: str) -> Iterator[torch.device]:
    """Join the job for a command without time limits of its own, and watch its ranks. Yields this rank's device."""
    rank_device = initialize(device=device, timeout=_COMMAND_TIMEOUT_SECONDS + WATCHDOG_LEAD_SECONDS)
    # This stop catches no signal. But its polls let rank 0 notice a dead rank in the middle of its own long work, and
    # let the waiting ranks return to Python, which handles Ctrl-C.
    with (
        watch_ranks(timeout=_COMMAND_TIMEOUT_SECONDS, idle_timeout=2 * _COMMAND_TIMEOUT_SECONDS),
        Stop().interruptible(),
    ):
        yield rank_device


def count_exchange() -> None:
    """Count communication that all ranks perform outside the world's groups, such as a halo exchange."""
    global _num_other_exchanges
    _num_other_exchanges += 1


class _Mark(NamedTuple):
    number: int
    label: str
    num_collectives: int  # started before the mark


class _Position:
    """Counts marks and collectives. On any backend, a rank that holds up the others has started fewer collectives."""

    def __init__(self) -> None:
        self._groups: set[Any] = {group for group in (dist.group.WORLD, get_global_gloo_group()) if group is not None}
        self._last_mark = _Mark(0, "", self._count_collectives())  # One object, because another thread reads it.

    def mark(self, label: str) -> None:
        self._last_mark = _Mark(self._last_mark.number + 1, label, self._count_collectives())

    def read(self) -> tuple[list[int], str]:
        """The position `[marks, collectives since the last mark]`, which orders the ranks, and the last label."""
        mark = self._last_mark
        return [mark.number, self._count_collectives() - mark.num_collectives], mark.label

    def _count_collectives(self) -> int:
        return _num_other_exchanges + sum(group._get_sequence_number_for_group() for group in self._groups)


class _IdleTimer:
    """For how many `seconds` the thread that made it has used no processor time. Stays 0 where that is unknown."""

    def __init__(self) -> None:
        self.seconds = 0.0
        self._used = 0.0
        has_clock = hasattr(time, "pthread_getcpuclockid")
        self._clock = time.pthread_getcpuclockid(threading.get_ident()) if has_clock else time.CLOCK_MONOTONIC

    def update(self, elapsed: float) -> None:
        used = time.clock_gettime(self._clock)
        self.seconds = self.seconds + elapsed if used == self._used else 0
        self._used = used


@dataclass
class _Peer:
    host: str
    report: dict[str, Any] = field(default_factory=lambda: {"position": [0, 0], "label": "", "where": "", "error": ""})
    silent_seconds: float = 0  # since its last heartbeat
    stalled_seconds: float = 0  # spent in last place without advancing


class _Watchdog:
    def __init__(self, timeout: float, on_failure: Callable[[str], object] | None, idle_timeout: float | None) -> None:
        self._timeout = timeout
        self._idle_timeout = idle_timeout
        self._idle_timer = _IdleTimer()
        self._on_failure = on_failure
        self._rank = get_rank()
        self._watched_thread = threading.get_ident()
        self._interval = max(0.2, get_world_size() / 100)  # Every rank reads every rank, so large jobs poll less often.
        self._grace = 8 * self._interval

        # A separate connection, because the main thread may be blocked on the default one.
        self._store = dist.PrefixStore(f"watch/{shared_random_seed()}", world_store().clone())
        self._store.set(str(self._rank), "")
        self._store.compare_set("verdict", "", _NO_VERDICT)
        self._store_silent_seconds = 0.0
        self._peers = [_Peer(host) for host in generalized_all_gather(socket.gethostname())]
        self.position = _Position()

        self._local_error = ""
        self._collective_failed = False
        self._verdict = ""
        self._decided = threading.Event()
        self._stopped = threading.Event()
        self._threads = [threading.Thread(target=loop, daemon=True) for loop in (self._heartbeat_loop, self._exit_loop)]
        for thread in self._threads:
            thread.start()

    def diagnose(self, error: Exception) -> str:
        """The verdict behind an exception in the main thread, or "" if no other rank caused it."""
        if _is_communication_error(error):
            for peer in self._peers:
                peer.stalled_seconds = 0
            self._collective_failed = True
            self._decided.wait(3 * self._grace)
            return self._verdict
        self._local_error = describe_error(error)
        time.sleep(2 * self._interval)  # Let a heartbeat report the error.
        return ""

    def stop(self) -> None:
        self._stopped.set()
        for thread in self._threads:
            thread.join(self._grace)

    def _ticks(self) -> Iterator[float]:
        """Yield the elapsed seconds once per interval, until stopped.

        They are capped: a long gap means that this process was suspended, perhaps with all the others.
        """
        previous = time.monotonic()
        while not self._stopped.wait(self._interval):
            now = time.monotonic()
            yield min(now - previous, self._grace / 2)
            previous = now

    def _heartbeat_loop(self) -> None:
        keys = ["verdict", *map(str, range(len(self._peers)))]
        try:
            for beat, elapsed in enumerate(self._ticks()):
                self._store.set(str(self._rank), json.dumps(self._make_report(beat)))
                verdict, *reports = self._store.multi_get(keys)
                self._store_silent_seconds = 0
                self._update_peers(reports, elapsed)
                self._idle_timer.update(elapsed)
                if verdict.decode() == _NO_VERDICT:
                    failure = self._find_failure()
                    if not failure:
                        continue
                    verdict = self._store.compare_set("verdict", _NO_VERDICT, failure)  # The first one wins.
                self._adopt_verdict(verdict.decode())
                return
        except RuntimeError:
            if not self._stopped.wait(self._grace / 2):  # The store also closes when rank 0 finishes normally.
                self._adopt_verdict(self._describe_lost_store())

    def _exit_loop(self) -> None:
        """Exit if the main thread stays blocked after a verdict.

        It has its own thread, because `_heartbeat_loop` blocks forever if the store's host freezes.
        """
        for elapsed in self._ticks():
            self._store_silent_seconds += elapsed
            if self._store_silent_seconds > self._max_silence():
                self._adopt_verdict(self._describe_lost_store())
            if not self._decided.is_set():
                continue
            stopped = self._stopped.wait(self._grace / 2)
            main_thread_is_raising = self._collective_failed or bool(self._local_error)
            if not stopped and not main_thread_is_raising:
                sys.stderr.write(f"error: {self._verdict}\n")
                sys.stderr.flush()
                os._exit(1)

    def _adopt_verdict(self, verdict: str) -> None:
        if self._verdict:
            return
        self._verdict = verdict
        if self._on_failure and not self._local_error:
            # In its own thread, so that neither an exception nor a stuck disk keeps this process alive.
            callback = threading.Thread(target=self._on_failure, args=(verdict,), daemon=True)
            callback.start()
            callback.join(self._grace)
        if self._collective_failed:
            time.sleep(2 * self._interval)  # The store may end with this process, so let the others read it.
        self._decided.set()

    def _make_report(self, beat: int) -> dict[str, Any]:
        position, label = self.position.read()
        frame = sys._current_frames().get(self._watched_thread)
        where = f"{Path(frame.f_code.co_filename).name}:{frame.f_lineno}" if frame else ""
        return {"beat": beat, "position": position, "label": label, "where": where, "error": self._local_error}

    def _update_peers(self, reports: list[bytes], elapsed: float) -> None:
        for peer, text in zip(self._peers, reports, strict=True):
            report = json.loads(text) if text else peer.report
            is_silent = report == peer.report
            is_stalled = report["position"] == peer.report["position"]
            peer.silent_seconds = peer.silent_seconds + elapsed if is_silent else 0
            peer.stalled_seconds = peer.stalled_seconds + elapsed if is_stalled else 0
            peer.report = report
        positions = [peer.report["position"] for peer in self._peers]
        slowest = min(positions)
        all_level = slowest == max(positions)
        for peer, position in zip(self._peers, positions, strict=True):
            if all_level or position != slowest:
                peer.stalled_seconds = 0

    def _max_silence(self) -> float:
        """Seconds without a heartbeat after which a rank counts as dead."""
        if self._collective_failed:
            return self._grace
        return max(self._grace, min(self._timeout, _MAX_SILENCE_SECONDS))

    def _find_failure(self) -> str:
        """A message about the ranks that raised, died or hang, or "" if there are none."""
        for rank, peer in enumerate(self._peers):
            if peer.report["error"] and rank != self._rank:
                return f"{self._describe_ranks([rank])} failed{self._during(rank)}: {peer.report['error']}"

        dead = [rank for rank, peer in enumerate(self._peers) if peer.silent_seconds > self._max_silence()]
        if dead:
            return f"{self._describe_ranks(dead)} died or froze{self._during(self._rank)}"

        max_stall = 1.5 * self._grace if self._collective_failed else self._timeout
        hung = []
        for rank, peer in enumerate(self._peers):
            # A dead rank stalls too, before it has been silent long enough to count as dead.
            is_alive = peer.silent_seconds < self._grace / 2
            if is_alive and peer.stalled_seconds > max_stall:
                hung.append(rank)
        if hung:
            where = self._peers[hung[0]].report["where"]
            return f"{self._describe_ranks(hung)} kept the others waiting{self._during(self._rank)}, at {where}"

        if self._rank == 0 and self._idle_timeout is not None and self._idle_timer.seconds > self._idle_timeout:
            where = self._peers[0].report["where"]
            return f"{self._describe_ranks([0])} was blocked for {self._idle_timeout:g} s{self._during(0)}, at {where}"
        return ""

    def _describe_lost_store(self) -> str:
        return f"{self._describe_ranks([0])} died or froze{self._during(self._rank)}, or its host cannot be reached"

    def _describe_ranks(self, ranks: list[int]) -> str:
        hosts = sorted({self._peers[rank].host for rank in ranks})
        return f"{name_ranks(ranks)} (on {', '.join(hosts[:_MAX_HOSTS_LISTED])})"

    def _during(self, rank: int) -> str:
        """The clause that names the phase that `rank` is in, or "" if it has set no label."""
        if rank == self._rank:
            _, label = self.position.read()
        else:
            label = self._peers[rank].report["label"]
        return f" during {label}" if label else ""


def _is_communication_error(error: Exception) -> bool:
    if isinstance(error, dist.DistError | RankFailure):
        return True
    return type(error) is RuntimeError and _COMMUNICATION_ERROR.search(str(error)) is not None
