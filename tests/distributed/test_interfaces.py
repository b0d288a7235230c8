"""The choice of gloo's interface, on a mock host: no socket is opened."""

import os
from types import SimpleNamespace

import pytest

from equipart.distributed.startup import rendezvous

ADDRESSES = {"lo": ["127.0.0.1", "::1"], "eth0": ["fe80::1", "192.0.2.7"], "ib0": ["198.51.100.7"]}


@pytest.mark.parametrize(
    ("hostname_address", "source_address", "configured", "expected"),
    [
        ("127.0.1.1", "192.0.2.7", None, "eth0"),
        (None, "198.51.100.7", None, "ib0"),
        ("127.0.1.1", "192.0.2.7", "ib0", "ib0"),
        ("198.51.100.7", "192.0.2.7", None, None),
        ("127.0.1.1", "127.0.0.1", None, None),
        ("127.0.1.1", None, None, None),
    ],
)
def test_an_interface_is_set_only_if_gloo_would_be_unreachable(
    monkeypatch, hostname_address, source_address, configured, expected
):
    table = {name: [SimpleNamespace(address=address) for address in ADDRESSES[name]] for name in ADDRESSES}
    monkeypatch.setattr(rendezvous.psutil, "net_if_addrs", lambda: table)
    monkeypatch.setattr(rendezvous, "_hostname_address", lambda: hostname_address)
    monkeypatch.setattr(rendezvous, "_source_address", lambda address, port: source_address)
    with monkeypatch.context() as patch:
        patch.setattr(os, "environ", {"GLOO_SOCKET_IFNAME": configured} if configured else {})
        rendezvous.choose_gloo_interface("head", 1234)
        chosen = os.environ.get("GLOO_SOCKET_IFNAME")
    assert chosen == expected
