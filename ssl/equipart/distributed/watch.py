"""Ending a job whose rank has died or hangs, with a message that names the rank.

Each rank posts a heartbeat with its progress to the store, from a thread, and reads those of the others. The first to
find a culprit posts the verdict, which all then adopt; otherwise ranks that had already left would look dead too.
"""

import itertools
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
from typing import Any

import torch.distributed as dist

from equipart.distributed.collectives import barrier
from equipart.distributed.objects import generalized_all_gather, shared_random_seed
from equipart.distributed.progress import Progress
from equipart.distributed.rendezvous import RankFailure, name_ranks
from equipart.distributed.state import get_global_gloo_group, get_rank, get_world_size, world_store

_LONGEST_SILENCE = 120.0  # A heartbeat needs no more than the interpreter lock, however slow the work is.
_COMMUNICATION_ERROR = re.compile(r"gloo|nccl|connection (closed|reset)|timed out waiting", re.IGNORECASE)


@contextmanager
def watch_ranks(
    *, timeout: float = 600, on_failure: Callable[[str], object] | None = None
) -> Iterator[Callable[[str], None]]:
    """Within the block, which all ranks enter, a rank that dies or keeps the others waiting ends the job.

    A collective that fails for that reason raises `RankFailure`. A process that is blocked, as under NCCL, cannot
    raise: it prints the message and exits with status 1. Either way, `on_failure` gets the message in another thread.

    `timeout`, in seconds, should be below the process group's. Time that all ranks spend on their own work, or in
    `on_rank0`, does not count. The block gets a function with which all ranks may label what they begin: "step 17".
    """
    if get_world_size() == 1:
        yield lambda label: None
        return
    watch = _Watch(timeout, on_failure)
    try:
        yield watch.progress.mark
        barrier(get_global_gloo_group())  # Or a rank that has finished would look dead.
    except Exception as error:
        if verdict := watch.explain(error):
            raise RankFailure(verdict) from None
        raise
    finally:
        watch.stop()


@dataclass
class _Peer:
    host: str
    report: dict[str, Any] = field(default_factory=lambda: {"position": [0, 0], "label": "", "where": "", "error": ""})
    silent: float = 0  # seconds since its last heartbeat
    stalled: float = 0  # seconds for which it has been the last, without advancing


class _Watch:
    def __init__(self, timeout: float, on_failure: Callable[[str], object] | None) -> None:
        self._timeout, self._on_failure = timeout, on_failure
        self._rank, self._worker = get_rank(), threading.get_ident()
        self._interval = max(0.2, get_world_size() / 100)  # Every rank reads every rank.
        # A connection of its own, because the main thread may be blocked on the usual one.
        self._store = dist.PrefixStore(f"watch/{shared_random_seed()}", world_store().clone())
        self._store.set(str(self._rank), "")
        self._store.compare_set("verdict", "", "-")
        self._peers = [_Peer(host) for host in generalized_all_gather(socket.gethostname())]
        self.progress = Progress()
        self._error = self._verdict = ""
        self._collective_failed, self._store_silent = False, 0.0
        self._decided, self._stopped = threading.Event(), threading.Event()
        self._threads = [threading.Thread(target=target, daemon=True) for target in (self._exchange, self._enforce)]
        for thread in self._threads:
            thread.start()

    def explain(self, error: Exception) -> str:
        """The verdict behind an exception in the main thread, or "" if it is not another rank's fault."""
        if isinstance(error, dist.DistError | RankFailure) or (
            type(error) is RuntimeError and _COMMUNICATION_ERROR.search(str(error))
        ):
            for peer in self._peers:
                peer.stalled = 0
            self._collective_failed = True
            self._decided.wait(3 * self._grace)
            return self._verdict
        self._error = f"{type(error).__name__}: {error}".splitlines()[0]
        time.sleep(2 * self._interval)  # Until a heartbeat has carried it.
        return ""

    def stop(self) -> None:
        self._stopped.set()
        for thread in self._threads:
            thread.join(self._grace)

    @property
    def _grace(self) -> float:
        return 8 * self._interval

    def _ticks(self) -> Iterator[float]:
        """The seconds between rounds. A longer gap means that this process was suspended, perhaps with all others."""
        last = time.monotonic()
        while not self._stopped.wait(self._interval):
            last, before = time.monotonic(), last
            yield min(last - before, self._grace / 2)

    def _exchange(self) -> None:
        keys = ["verdict", *map(str, range(len(self._peers)))]
        try:
            for beat, elapsed in zip(itertools.count(), self._ticks(), strict=False):
                self._store.set(str(self._rank), json.dumps(self._report() | {"beat": beat}))
                posted, *reports = self._store.multi_get(keys)
                self._store_silent = 0
                self._update(reports, elapsed)
                if posted == b"-" and (found := self._find_culprit()):
                    posted = self._store.compare_set("verdict", "-", found)
                if posted != b"-":
                    self._decide(posted.decode())
                    return
        except RuntimeError:
            if not self._stopped.wait(self._grace / 2):  # A rank 0 that has finished takes the store with it.
                self._decide(self._store_is_gone())

    def _enforce(self) -> None:
        """Apart from `_exchange`, which blocks for good if the store's host freezes."""
        for elapsed in self._ticks():
            self._store_silent += elapsed
            if self._store_silent > self._longest_silence():
                self._decide(self._store_is_gone())
            if self._decided.is_set() and not self._stopped.wait(self._grace / 2) and not self._is_raising():
                sys.stderr.write(f"error: {self._verdict}\n")
                sys.stderr.flush()
                os._exit(1)

    def _decide(self, verdict: str) -> None:
        if self._verdict:
            return
        self._verdict = verdict
        if self._on_failure and not self._error:
            # In a thread of its own, because neither an exception nor a stuck disk may keep this process alive.
            callback = threading.Thread(target=self._on_failure, args=(verdict,), daemon=True)
            callback.start()
            callback.join(self._grace)
        if self._collective_failed:
            time.sleep(2 * self._interval)  # The store may end with this process, so let the others read it.
        self._decided.set()

    def _is_raising(self) -> bool:
        return self._collective_failed or bool(self._error)

    def _report(self) -> dict[str, Any]:
        position, label = self.progress.read()
        frame = sys._current_frames().get(self._worker)
        where = f"{Path(frame.f_code.co_filename).name}:{frame.f_lineno}" if frame else ""
        return {"position": position, "label": label, "where": where, "error": self._error}

    def _update(self, reports: list[bytes], elapsed: float) -> None:
        for peer, text in zip(self._peers, reports, strict=True):
            report = json.loads(text) if text else peer.report
            peer.silent = peer.silent + elapsed if report == peer.report else 0
            peer.stalled = peer.stalled + elapsed if report["position"] == peer.report["position"] else 0
            peer.report = report
        positions = [peer.report["position"] for peer in self._peers]
        first, last = max(positions), min(positions)
        for peer, position in zip(self._peers, positions, strict=True):
            if position != last or first == last:
                peer.stalled = 0

    def _longest_silence(self) -> float:
        return self._grace if self._collective_failed else max(self._grace, min(self._timeout, _LONGEST_SILENCE))

    def _find_culprit(self) -> str:
        peers = list(enumerate(self._peers))
        if failed := [rank for rank, peer in peers if peer.report["error"] and rank != self._rank]:
            return f"{self._name(failed[:1])} failed{self._during(failed[0])}: {peers[failed[0]][1].report['error']}"
        if dead := [rank for rank, peer in peers if peer.silent > self._longest_silence()]:
            return f"{self._name(dead)} died or froze{self._during(self._rank)}"
        patience = 1.5 * self._grace if self._collective_failed else self._timeout
        # A dead rank falls behind before its silence is long enough to tell.
        if hung := [rank for rank, peer in peers if peer.stalled > patience and peer.silent < self._grace / 2]:
            where = self._peers[hung[0]].report["where"]
            return f"{self._name(hung)} kept the others waiting{self._during(self._rank)}, at {where}"
        return ""

    def _store_is_gone(self) -> str:
        return f"{self._name([0])} died or froze{self._during(self._rank)}, or its host cannot be reached"

    def _name(self, ranks: list[int]) -> str:
        return f"{name_ranks(ranks)} (on {', '.join(sorted({self._peers[rank].host for rank in ranks})[:4])})"

    def _during(self, rank: int) -> str:
        label = self.progress.read()[1] if rank == self._rank else self._peers[rank].report["label"]
        return f" during {label}" if label else ""
