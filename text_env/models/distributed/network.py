"""Makes gloo listen where the other machines of a run can reach it.

gloo listens on the address of the host's name. Debian and Ubuntu map that name to 127.0.1.1, and gloo takes
the loopback address also if the name does not resolve. The other machines would then connect to themselves.
"""

import ipaddress
import os
import socket
from collections.abc import Iterable
from contextlib import suppress
from functools import cache
from typing import Any

import psutil

from .collectives import PROCESS_TIMEOUT

_INTERFACE = "GLOO_SOCKET_IFNAME"


@cache
def choose_gloo_interface() -> Any:
    """Set gloo's interface, unless the user has. All processes call this before they form a group.

    The result is the store at which the processes have met, which the cache keeps open.
    """
    from torch.distributed.rendezvous import rendezvous

    is_one_machine = os.environ.get("LOCAL_WORLD_SIZE", "") == os.environ.get("WORLD_SIZE")
    if is_one_machine or "MASTER_ADDR" not in os.environ:
        return None
    store, address = None, own_address([os.environ["MASTER_ADDR"]])
    if os.environ.keys() >= {"RANK", "WORLD_SIZE", "MASTER_PORT"}:
        # On the main machine, its own name may be loopback too. It then takes its route to another machine.
        store, rank, count = next(rendezvous("env://", timeout=PROCESS_TIMEOUT))
        store.set(f"text-env/address/{rank}", address or "")
        others = (store.get(f"text-env/address/{other}").decode() for other in range(count))
        address = address or own_address(filter(None, others))
    if address and not os.environ.get(_INTERFACE) and not has_reachable_name() and (name := _holder(address)):
        os.environ[_INTERFACE] = name
    return store


def own_address(hosts: Iterable[str]) -> str | None:
    """Return this machine's address on its route to the first of `hosts` that is not reached by loopback."""
    for host in hosts:
        for family, target in _resolved(host):
            with suppress(OSError), socket.socket(family, socket.SOCK_DGRAM) as probe:
                probe.connect(target)  # For UDP, this only looks up the route. Nothing is sent.
                if not _is_loopback(address := probe.getsockname()[0]):
                    return str(address)
    return None


def has_reachable_name() -> bool:
    """Whether gloo's own choice is not loopback. It takes the name's first address that it can listen on."""
    for family, target in _resolved(socket.gethostname()):
        with suppress(OSError), socket.socket(family) as probe:
            probe.bind((target[0], 0, *target[2:]))
            return not _is_loopback(target[0])
    return False


def _holder(address: str) -> str | None:
    """Return the name of the interface that has `address`."""
    for name, entries in psutil.net_if_addrs().items():
        if any(entry.address.partition("%")[0] == address.partition("%")[0] for entry in entries):
            return str(name)
    return None


def _resolved(host: str) -> list[tuple[socket.AddressFamily, Any]]:
    try:
        return [(entry[0], entry[4]) for entry in socket.getaddrinfo(host, 9, type=socket.SOCK_STREAM)]
    except OSError:
        return []


def _is_loopback(address: str) -> bool:
    return ipaddress.ip_address(address).is_loopback
