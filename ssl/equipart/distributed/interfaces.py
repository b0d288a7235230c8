"""Finding the way between hosts whose names do not resolve as they should."""

import fcntl
import ipaddress
import os
import re
import socket
import subprocess
import sys
from contextlib import suppress

_GET_INTERFACE_ADDRESS = 0x8915  # SIOCGIFADDR


def slurm_node_address(name: str) -> str:
    """SLURM's name for a node need not be known to DNS. If it is not, the address that SLURM itself uses."""
    with suppress(socket.gaierror):
        socket.getaddrinfo(name, None)
        return name
    with suppress(OSError, subprocess.SubprocessError):
        node = subprocess.run(["scontrol", "show", "node", name], capture_output=True, text=True, timeout=30)
        if found := re.search(r"NodeAddr=(\S+)", node.stdout):
            return found[1]
    return name


def choose_gloo_interface(address: str, port: int) -> None:
    """gloo listens where the host's name resolves to, and on many hosts that is the loopback address.

    Other hosts then fail to connect. In that case, name the interface that leads to the meeting point instead.
    """
    if "GLOO_SOCKET_IFNAME" in os.environ or sys.platform != "linux" or _is_external(_own_address()):
        return
    route = _address_towards(address, port)
    if _is_external(route):
        for _, name in socket.if_nameindex():
            if _interface_address(name) == route:
                os.environ["GLOO_SOCKET_IFNAME"] = name


def _is_external(address: str | None) -> bool:
    return address is not None and not ipaddress.ip_address(address).is_loopback


def _own_address() -> str | None:
    with socket.socket() as probe, suppress(OSError):
        probe.bind((socket.gethostname(), 0))
        return probe.getsockname()[0]
    return None


def _address_towards(address: str, port: int) -> str | None:
    with socket.socket(type=socket.SOCK_DGRAM) as probe, suppress(OSError):
        probe.connect((address, port))  # For UDP, this only looks up the route.
        return probe.getsockname()[0]
    return None


def _interface_address(name: str) -> str | None:
    with socket.socket(type=socket.SOCK_DGRAM) as probe, suppress(OSError):
        return socket.inet_ntoa(fcntl.ioctl(probe, _GET_INTERFACE_ADDRESS, name.encode().ljust(40, b"\0"))[20:24])
    return None
