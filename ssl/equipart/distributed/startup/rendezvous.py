"""How the ranks find each other: the launcher's variables, a reachable address, and a fresh store.

torchrun keeps one store over all restarts, so without a new prefix the ranks would read the addresses of dead
processes. Its restart count cannot be the prefix, because it can differ between nodes. Instead each rank posts a random
nonce, rank 0 replies to it with a random attempt ID, and the rank confirms. Stale nonces are never confirmed.
"""

import functools
import ipaddress
import json
import os
import re
import secrets
import socket
import subprocess
import time
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from datetime import timedelta

import psutil
import torch.distributed as dist

from equipart.errors import InputError, RankFailure

# The ports of srun steps lie below Linux's ephemeral range.
_MIN_SRUN_PORT = 15000
_NUM_SRUN_PORTS = 14000
_POLL_SECONDS = 0.02
_MAX_RANKS_LISTED = 16


@dataclass(frozen=True)
class RankInfo:
    """A rank within its job. `address` and `port` are those of the rendezvous store."""

    rank: int
    world_size: int
    local_rank: int
    address: str
    port: int

    def __post_init__(self) -> None:
        if not 0 <= self.rank < self.world_size:
            raise InputError(f"RANK={self.rank} does not fit WORLD_SIZE={self.world_size}")
        if not 0 < self.port < 2**16:
            raise InputError(f"MASTER_PORT must be between 1 and 65535, not {self.port}")


def read_rank_info() -> RankInfo | None:
    """None for a plain single process. torchrun's variables take precedence, since srun may have started torchrun."""
    if "RANK" in os.environ and "WORLD_SIZE" in os.environ:
        rank = integer_variable("RANK")
        world_size = integer_variable("WORLD_SIZE")
        if world_size == 1 and "MASTER_ADDR" not in os.environ:
            return None
        local_rank = integer_variable("LOCAL_RANK", 0)
        return RankInfo(rank, world_size, local_rank, _require_variable("MASTER_ADDR"), integer_variable("MASTER_PORT"))
    # An sbatch shell has SLURM_NTASKS and SLURM_PROCID too, but only an srun step has this variable.
    world_size = integer_variable("SLURM_STEP_NUM_TASKS", 1)
    if world_size <= 1:
        return None
    # Jobs and steps that share a node need different ports.
    offset = (integer_variable("SLURM_JOB_ID") * 31 + integer_variable("SLURM_STEP_ID")) % _NUM_SRUN_PORTS
    port = integer_variable("MASTER_PORT", _MIN_SRUN_PORT + offset)
    address = os.environ.get("MASTER_ADDR") or _first_host(_require_variable("SLURM_STEP_NODELIST"))
    return RankInfo(integer_variable("SLURM_PROCID"), world_size, integer_variable("SLURM_LOCALID"), address, port)


def _first_host(nodes: str) -> str:
    """The first host of a SLURM node list: gpu07 for `gpu[07-09,12],cpu1`."""
    return re.sub(r"\[(\d+)[^\]]*\]", r"\1", nodes).split(",")[0]


def _require_variable(name: str) -> str:
    if not os.environ.get(name):
        raise InputError(f"this process is one rank of several, but the environment variable {name} is not set")
    return os.environ[name]


def integer_variable(name: str, default: int | None = None) -> int:
    """Parse an environment variable as an integer. It is required unless there is a `default`."""
    if default is not None and not os.environ.get(name):
        return default
    text = _require_variable(name)
    try:
        return int(text)
    except ValueError:
        raise InputError(f"the environment variable {name} must be a whole number, not {text!r}") from None


def slurm_node_address(name: str) -> str:
    """SLURM's address for a node, whose name may not resolve, or lead to another network.

    A MASTER_ADDR that resolves is kept: it is the user's choice, and every rank would put the question to SLURM.
    """
    if name == os.environ.get("MASTER_ADDR"):
        with suppress(socket.gaierror):
            socket.getaddrinfo(name, None)
            return name
    return ask_scontrol("node", name, "NodeAddr") or name


def ask_scontrol(kind: str, name: str, field: str) -> str | None:
    """A field of a "node" or "job". None outside a SLURM job, and if SLURM does not say."""
    if "SLURM_JOB_ID" not in os.environ:
        return None
    with suppress(OSError, subprocess.SubprocessError):
        command = ["scontrol", "--details", "show", kind, name]
        output = subprocess.run(command, capture_output=True, text=True, errors="replace", timeout=30).stdout
        if match := re.search(rf"^\s*{field}=(\S+)", output, re.MULTILINE):
            return match[1]
    return None


def choose_gloo_interface(store: dist.Store, info: RankInfo) -> None:
    """Point gloo at the interface over which this host reaches the job's others. Collective.

    gloo would listen on the address of the host's name, which may be loopback, or on a card that the others cannot
    reach. The store's own host learns where they are from the addresses that they post.
    """
    store.set(f"address/{info.rank}", _route(info.address)[0])
    posted = store.multi_get([f"address/{rank}" for rank in range(info.world_size)])
    for peer in dict.fromkeys([info.address, *map(bytes.decode, posted)]):
        source, destination = _route(peer)
        if source != destination and not ipaddress.ip_address(source).is_loopback:
            for name, entries in psutil.net_if_addrs().items():
                if any(entry.address == source for entry in entries):
                    os.environ.setdefault("GLOO_SOCKET_IFNAME", name)
            return


def _route(host: str) -> tuple[str, str]:
    """The source and the destination address of packets to `host`; both are loopback if there is no route."""
    for family in (socket.AF_INET, socket.AF_INET6):
        with suppress(OSError), socket.socket(family, socket.SOCK_DGRAM) as probe:
            probe.connect((host, 1))  # For UDP, this only looks up the route.
            return probe.getsockname()[0], probe.getpeername()[0]
    return "127.0.0.1", "127.0.0.1"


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
