"""The machines here are made up. Only `own_address` looks at a real route, that of loopback."""

import os
import socket
import sys
from types import SimpleNamespace

import pytest
import torch

from text_env.models.distributed import network

ADDRESSES = "192.0.2.1", "192.0.2.2"


def chosen_interface(monkeypatch, rank, name_is_reachable=False, **variables):
    """On machine 0, the main machine's name is loopback."""
    store = torch.distributed.HashStore()
    store.set(f"text-env/address/{1 - rank}", "" if rank else ADDRESSES[1])

    def own_address(hosts):
        return ADDRESSES[rank] if set(hosts) - ({"main"} if rank == 0 else set()) else None

    interfaces = {"lo": "127.0.0.1", "docker0": "198.51.100.1", "eth1": ADDRESSES[rank]}
    entries = {name: [SimpleNamespace(address=address)] for name, address in interfaces.items()}
    launch = {"MASTER_ADDR": "main", "MASTER_PORT": "1", "RANK": str(rank), "WORLD_SIZE": "2"}
    monkeypatch.setattr(os, "environ", launch | variables)
    monkeypatch.setattr(
        sys.modules["torch.distributed.rendezvous"], "rendezvous", lambda *_, **__: iter([(store, rank, 2)])
    )
    monkeypatch.setattr(network, "own_address", own_address)
    monkeypatch.setattr(network, "has_reachable_name", lambda: name_is_reachable)
    monkeypatch.setattr(network.psutil, "net_if_addrs", lambda: entries)
    network.choose_gloo_interface.__wrapped__()
    return os.environ.get("GLOO_SOCKET_IFNAME")


@pytest.mark.parametrize("rank", [0, 1])
def test_gloo_gets_the_interface_to_the_other_machine_only_if_it_needs_one(monkeypatch, rank):
    assert chosen_interface(monkeypatch, rank) == "eth1"
    assert chosen_interface(monkeypatch, rank, GLOO_SOCKET_IFNAME="ib0") == "ib0"
    assert chosen_interface(monkeypatch, rank, name_is_reachable=True) is None
    assert chosen_interface(monkeypatch, rank, LOCAL_WORLD_SIZE="2") is None


def test_loopback_is_no_address_for_other_machines(monkeypatch):
    monkeypatch.setattr(socket, "gethostname", lambda: "127.0.1.1")
    assert not network.has_reachable_name()
    assert network.own_address(["127.0.1.1", "localhost"]) is None
