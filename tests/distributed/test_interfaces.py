"""The choice of gloo's interface, on a mock host: no socket is opened. `launch/test_hosts.py` has real ones."""

import os
from types import SimpleNamespace

import pytest
import torch.distributed as dist

from equipart.distributed.startup import rendezvous

ADDRESSES = {"lo": ["127.0.0.1", "::1"], "eth0": ["fe80::1", "192.0.2.7"], "ib0": ["198.51.100.7"]}
SOURCES = {"127.0": "127.0.0.1", "192.0": "192.0.2.7", "198.51": "198.51.100.7"}  # by the start of the destination


@pytest.mark.parametrize(
    ("store_address", "other_rank", "configured", "expected"),
    [
        ("192.0.2.1", "192.0.2.1", None, "eth0"),
        ("198.51.100.1", "192.0.2.1", None, "ib0"),
        ("192.0.2.1", "192.0.2.1", "ib0", "ib0"),
        ("127.0.1.1", "198.51.100.9", None, "ib0"),
        ("192.0.2.7", "198.51.100.9", None, "ib0"),
        ("127.0.1.1", "127.0.0.1", None, None),
        ("192.0.2.7", "192.0.2.7", None, None),
    ],
)
def test_the_interface_is_the_one_that_leads_to_another_host(
    monkeypatch, store_address, other_rank, configured, expected
):
    table = {name: [SimpleNamespace(address=address) for address in ADDRESSES[name]] for name in ADDRESSES}
    monkeypatch.setattr(rendezvous.psutil, "net_if_addrs", lambda: table)
    monkeypatch.setattr(rendezvous, "_route", lambda host: (SOURCES[host.rsplit(".", 2)[0]], host))
    store = dist.HashStore()
    store.set("address/1", other_rank)
    with monkeypatch.context() as patch:
        patch.setattr(os, "environ", {"GLOO_SOCKET_IFNAME": configured} if configured else {})
        rendezvous.choose_gloo_interface(store, rendezvous.RankInfo(0, 2, 0, store_address, 1234))
        chosen = os.environ.get("GLOO_SOCKET_IFNAME")
    assert chosen == expected


@pytest.mark.parametrize(
    ("name", "given", "expected"),
    [("known", None, "NodeAddr"), ("known", "known", "known"), ("unknown", "unknown", "NodeAddr")],
)
def test_slurm_is_not_asked_about_a_given_address_that_resolves(monkeypatch, name, given, expected):
    def resolve(host, _):
        if host != "known":
            raise rendezvous.socket.gaierror

    monkeypatch.setattr(rendezvous.socket, "getaddrinfo", resolve)
    monkeypatch.setattr(rendezvous, "ask_scontrol", lambda kind, name, field: field)
    monkeypatch.setenv("MASTER_ADDR", given or "")
    assert rendezvous.slurm_node_address(name) == expected
