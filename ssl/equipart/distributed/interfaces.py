"""Addresses and network interfaces for hosts whose names do not resolve to a reachable address."""

import ipaddress
import os
import re
import socket
import subprocess
from contextlib import suppress

import psutil


def slurm_node_address(name: str) -> str:
    """`name` if DNS resolves it, otherwise the address that SLURM has for that node."""
    with suppress(socket.gaierror):
        socket.getaddrinfo(name, None)
        return name
    with suppress(OSError, subprocess.SubprocessError):
        node = subprocess.run(["scontrol", "show", "node", name], capture_output=True, text=True, timeout=30)
        match = re.search(r"NodeAddr=(\S+)", node.stdout)
        if match:
            return match[1]
    return name


def choose_gloo_interface(address: str, port: int) -> None:
    """Point gloo at the interface that routes to the rendezvous address, if it would listen on loopback.

    gloo listens on the address of the host's name. On many hosts that is loopback, which other hosts cannot reach.
    """
    if "GLOO_SOCKET_IFNAME" in os.environ or _is_external(_hostname_address()):
        return
    source = _source_address(address, port)
    if not _is_external(source):
        return
    for name, entries in psutil.net_if_addrs().items():
        if any(entry.address == source for entry in entries):
            os.environ["GLOO_SOCKET_IFNAME"] = name


def _is_external(address: str | None) -> bool:
    return address is not None and not ipaddress.ip_address(address).is_loopback


def _hostname_address() -> str | None:
    """The address of this host's name, if a socket can listen on it."""
    with socket.socket() as probe, suppress(OSError):
        probe.bind((socket.gethostname(), 0))
        return probe.getsockname()[0]
    return None


def _source_address(address: str, port: int) -> str | None:
    """The local address that packets to `address` would come from."""
    with socket.socket(type=socket.SOCK_DGRAM) as probe, suppress(OSError):
        probe.connect((address, port))  # For UDP, this only looks up the route.
        return probe.getsockname()[0]
    return None
