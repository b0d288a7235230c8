"""Rendezvous: the ranks find each other, and agree on a store prefix that no earlier attempt has used.

torchrun keeps one store over all restarts, so without a new prefix the ranks would read the addresses of dead
processes. Its restart count cannot be the prefix, because it can differ between nodes. Instead each rank posts a random
nonce, rank 0 replies to it with a random attempt ID, and the rank confirms. Stale nonces are never confirmed.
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

from equipart.distributed.environment import RankInfo
from equipart.errors import RankFailure

_POLL_SECONDS = 0.02
_MAX_RANKS_LISTED = 16


def name_ranks(ranks: Iterable[int]) -> str:
    """Format ranks for a message: "rank 3" or "ranks 1, 2"."""
    ranks = sorted(ranks)
    listed = ", ".join(map(str, ranks[:_MAX_RANKS_LISTED]))
    if len(ranks) > _MAX_RANKS_LISTED:
        listed += f" and {len(ranks) - _MAX_RANKS_LISTED} more"
    return f"rank {listed}" if len(ranks) == 1 else f"ranks {listed}"


def rendezvous(info: RankInfo, timeout: float) -> dist.Store:
    """Wait for all ranks and return an empty store that they share."""
    is_server = info.rank == 0 and os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True"
    endpoint = f"{info.address}:{info.port}"
    if not is_server:
        reason = _wait_for_server(info, timeout)
        if reason:
            raise RankFailure(f"rank 0 did not arrive at {endpoint} for start-up within {timeout:g} s ({reason})")
    address = "127.0.0.1" if is_server else info.address
    try:
        store = dist.PrefixStore("equipart", _open_store(address, info.port, is_server, timeout))
        if info.rank == 0:
            attempt, absent = _lead_handshake(store, info, timeout)
        else:
            attempt, absent = _join_handshake(store, info, timeout)
    except dist.DistError as error:
        problem = "cannot listen on" if is_server else "cannot be reached at"
        raise RankFailure(f"rank 0 {problem} {endpoint} during start-up: {str(error).splitlines()[0]}") from None
    if absent:
        raise RankFailure(f"{name_ranks(absent)} did not arrive at {endpoint} for start-up within {timeout:g} s")
    return dist.PrefixStore(attempt, store)


def _wait_for_server(info: RankInfo, timeout: float) -> str | None:
    """Wait until the store accepts connections. Returns None, or after the timeout the reason why it does not.

    TCPStore's own client overruns its timeout and logs stack traces.
    """
    deadline = time.monotonic() + timeout
    reason = "timed out"
    while True:
        remaining = deadline - time.monotonic()
        if remaining <= 0:
            return reason
        try:
            socket.create_connection((info.address, info.port), min(remaining, 5)).close()
        except socket.gaierror:
            reason = f"the name {info.address} does not resolve here; set MASTER_ADDR to one that does"
        except OSError as error:
            reason = error.strerror or str(error)
        else:
            return None
        time.sleep(5 * _POLL_SECONDS)


@functools.cache  # Kept for the life of the process, so that a rank that initialises again finds the server running.
def _open_store(address: str, port: int, is_server: bool, timeout: float) -> dist.Store:
    limit = timedelta(seconds=timeout)
    return dist.TCPStore(address, port, is_master=is_server, timeout=limit, wait_for_workers=False, multi_tenant=True)


def _lead_handshake(store: dist.Store, info: RankInfo, timeout: float) -> tuple[str, list[int]]:
    """Rank 0's side. Returns the attempt ID and the ranks that did not confirm it."""
    attempt = secrets.token_hex(8)
    absent = list(range(1, info.world_size))
    deadline = time.monotonic() + timeout
    while absent and time.monotonic() < deadline:
        for rank in absent:
            if store.check([f"nonce/{rank}"]):
                nonce = store.get(f"nonce/{rank}").decode()
                store.set(f"reply/{nonce}", attempt)
        time.sleep(_POLL_SECONDS)
        absent = [rank for rank in absent if not store.check([f"{attempt}/present/{rank}"])]
    store.set(f"{attempt}/absent", json.dumps(absent))
    if absent:
        time.sleep(10 * _POLL_SECONDS)  # The store may end with this process, so let the others read the list.
    return attempt, absent


def _join_handshake(store: dist.Store, info: RankInfo, timeout: float) -> tuple[str, list[int]]:
    """The other ranks' side. Returns the attempt ID and the absent ranks."""
    nonce = secrets.token_hex(8)
    store.set(f"nonce/{info.rank}", nonce)
    attempt = _poll_key(store, f"reply/{nonce}", timeout)
    if attempt is None:
        return "", [0]
    store.set(f"{attempt}/present/{info.rank}", "")
    # Rank 0 started before it replied, so its deadline is at most one timeout away.
    absent = _poll_key(store, f"{attempt}/absent", timeout + 1)
    if absent is None:
        return attempt, [0]
    return attempt, json.loads(absent)


def _poll_key(store: dist.Store, key: str, timeout: float) -> str | None:
    """The value of `key`, or None on timeout. A blocking read cannot be interrupted, and logs a stack trace."""
    deadline = time.monotonic() + timeout
    while not store.check([key]):
        if time.monotonic() > deadline:
            return None
        time.sleep(_POLL_SECONDS)
    return store.get(key).decode()
