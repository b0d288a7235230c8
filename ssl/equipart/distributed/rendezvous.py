"""How the ranks of a job find each other, and agree on a part of the store that no earlier attempt has used.

torchrun keeps one store over all restarts, so ranks that simply met again would read the addresses of dead processes.
Its restart count does not help, because it can differ between nodes. Instead each rank posts a random greeting, and
rank 0 answers it with a random name for this attempt. A stale greeting gets an answer that nobody confirms.
"""

import functools
import json
import os
import secrets
import socket
import time
from collections.abc import Iterable
from datetime import timedelta

import torch.distributed as dist

from equipart.distributed.environment import Placement

_POLL_SECONDS = 0.02


class RankFailure(RuntimeError):
    """A rank is dead, hung or late. The message names it."""


def name_ranks(ranks: Iterable[int]) -> str:
    ranks = sorted(ranks)
    listed = ", ".join(map(str, ranks[:16])) + (f" and {len(ranks) - 16} more" if len(ranks) > 16 else "")
    return f"rank {listed}" if len(ranks) == 1 else f"ranks {listed}"


def meet(place: Placement, timeout: float) -> dist.Store:
    """Wait for all ranks and return an empty store that they share."""
    hosts = place.rank == 0 and os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True"
    where = f"{place.address}:{place.port}"
    try:
        if not hosts and (obstacle := _knock(place, timeout)):
            raise RankFailure(f"rank 0 did not arrive at {where} for start-up within {timeout:g} s ({obstacle})")
        store = dist.PrefixStore(
            "equipart", _connect("127.0.0.1" if hosts else place.address, place.port, hosts, timeout)
        )
        attempt, absent = (_call_roll if place.rank == 0 else _answer)(store, place, timeout)
    except dist.DistError as error:
        problem = "cannot listen on" if hosts else "cannot be reached at"
        raise RankFailure(f"rank 0 {problem} {where} during start-up: {str(error).splitlines()[0]}") from None
    if absent:
        raise RankFailure(f"{name_ranks(absent)} did not arrive at {where} for start-up within {timeout:g} s")
    return dist.PrefixStore(attempt, store)


def _knock(place: Placement, timeout: float) -> str:
    """Wait until the store listens, or say why it does not. Its own client overruns the timeout and logs stacks."""
    deadline, obstacle = time.monotonic() + timeout, "timed out"
    while (left := deadline - time.monotonic()) > 0:
        try:
            socket.create_connection((place.address, place.port), min(left, 5)).close()
        except socket.gaierror:
            obstacle = f"the name {place.address} does not resolve here; set MASTER_ADDR to one that does"
        except OSError as error:
            obstacle = error.strerror or str(error)
        else:
            return ""
        time.sleep(5 * _POLL_SECONDS)
    return obstacle


@functools.cache  # Kept for the life of the process: a rank that initialises again must not find the server closing.
def _connect(address: str, port: int, hosts: bool, timeout: float) -> dist.Store:
    wait = timedelta(seconds=timeout)
    return dist.TCPStore(address, port, is_master=hosts, timeout=wait, wait_for_workers=False, multi_tenant=True)


def _call_roll(store: dist.Store, place: Placement, timeout: float) -> tuple[str, list[int]]:
    attempt, absent = secrets.token_hex(8), list(range(1, place.world_size))
    deadline = time.monotonic() + timeout
    while absent and time.monotonic() < deadline:
        for rank in absent:
            if store.check([f"greeting/{rank}"]):
                store.set(f"answer/{store.get(f'greeting/{rank}').decode()}", attempt)
        time.sleep(_POLL_SECONDS)
        absent = [rank for rank in absent if not store.check([f"{attempt}/present/{rank}"])]
    store.set(f"{attempt}/absent", json.dumps(absent))
    if absent:
        time.sleep(10 * _POLL_SECONDS)  # The store may end with this process, so let the others read the verdict.
    return attempt, absent


def _answer(store: dist.Store, place: Placement, timeout: float) -> tuple[str, list[int]]:
    greeting = secrets.token_hex(8)
    store.set(f"greeting/{place.rank}", greeting)
    attempt = _read(store, f"answer/{greeting}", timeout)
    if attempt is None:
        return "", [0]
    store.set(f"{attempt}/present/{place.rank}", "")
    # Rank 0 started before it answered, so its own deadline is at most one timeout away.
    absent = _read(store, f"{attempt}/absent", timeout + 1)
    return attempt, [0] if absent is None else json.loads(absent)


def _read(store: dist.Store, key: str, timeout: float) -> str | None:
    """Polls, because a blocking read cannot be interrupted and logs a stack trace when it times out."""
    deadline = time.monotonic() + timeout
    while not store.check([key]):
        if time.monotonic() > deadline:
            return None
        time.sleep(_POLL_SECONDS)
    return store.get(key).decode()
