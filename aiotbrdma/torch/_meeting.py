"""Agreeing through torch's store on where the ranks meet.

A store outlives restarts, and so may hold anything from earlier attempts. So rank 0 calls a roll
under a fresh name, each rank answers with a fresh name of its own, and a plan counts only for the
ranks whose names it repeats.
"""

import contextlib
import ipaddress
import itertools
import json
import secrets
import socket
import time
from collections.abc import Iterator
from typing import Any, NamedTuple

from aiotbrdma import ConnectError, MismatchError, sync
from aiotbrdma._control.discovery.interfaces import Address, InterfaceFilter, own_addresses
from aiotbrdma._control.discovery.rail_lists import this_place
from aiotbrdma._rails.tcp import any_address, free_port
from aiotbrdma._rails.url import RailUrl

_ROLL = "aiotbrdma/roll"
_FIRST_PAUSE, _LONGEST_PAUSE = 0.002, 0.05
_DIAL_SECONDS = 1.0
_ADVICE = "has every rank started, with this release, and with this backend or --replace-gloo?"


class Meeting(NamedTuple):
    rendezvous: str
    # Of each rank. Those of one host can share memory.
    hosts: list[str]


def arrange(store: Any, rank: int, size: int, endpoint: sync.Endpoint, timeout: float) -> Meeting:
    deadline = time.monotonic() + timeout
    if rank == 0:
        plan = _call_roll(store, size, endpoint.name, deadline)
    else:
        plan = _answer_roll(store, rank, size, deadline)
    hosts = plan["hosts"]
    for other, its_size in enumerate(plan["sizes"]):
        if its_size != len(hosts):
            raise MismatchError(
                f"rank {other} joined with size {its_size}, and rank 0 with {len(hosts)}"
            )
    if not plan["port"]:
        return Meeting(f"shm://torch-{plan['names'][0]}", hosts)
    if rank == 0:
        return Meeting(str(RailUrl("tcp", any_address(), plan["port"])), hosts)
    places = ["127.0.0.1"] if hosts[rank] == hosts[0] else _places(store, plan["addresses"])
    return Meeting(_first_to_answer(endpoint, plan, places, deadline), hosts)


# ---- The roll ----


def _looks(store: Any, deadline: float) -> Iterator[None]:
    pause = _FIRST_PAUSE
    while time.monotonic() < deadline:
        yield
        time.sleep(pause := min(1.5 * pause, _LONGEST_PAUSE))


def _call_roll(store: Any, size: int, name: str, deadline: float) -> Any:
    store.set(_ROLL, roll := secrets.token_hex(8))
    keys = {rank: f"{_ROLL}/{roll}/{rank}" for rank in range(1, size)}
    if keys and not any(store.check(list(keys.values())) for _ in _looks(store, deadline)):
        missing = ", ".join(str(rank) for rank, key in keys.items() if not store.check([key]))
        raise ConnectError(f"rank 0 waited until the timeout for rank {missing}; {_ADVICE}")
    answers = [[roll, this_place(), size], *(json.loads(store.get(key)) for key in keys.values())]
    names, hosts, sizes = zip(*answers, strict=True)
    plan = {"names": names, "hosts": hosts, "sizes": sizes, "port": 0, "endpoint": name}
    if len(set(hosts)) > 1:
        plan |= {"port": free_port(), "addresses": [str(a.ip) for a in _own_addresses()]}
    store.set(f"{_ROLL}/{roll}/plan", json.dumps(plan))
    return plan


def _answer_roll(store: Any, rank: int, size: int, deadline: float) -> Any:
    name, roll = secrets.token_hex(8), ""
    for _ in _looks(store, deadline):
        # Read first: if rank 0 has gone on to another world, its plan for this one is there.
        latest = store.get(_ROLL).decode() if store.check([_ROLL]) else ""
        if roll and store.check([key := f"{_ROLL}/{roll}/plan"]):
            plan = json.loads(store.get(key))
            if plan["names"][rank : rank + 1] == [name]:
                return plan
        if latest != roll:
            roll = latest
            store.set(f"{_ROLL}/{roll}/{rank}", json.dumps([name, this_place(), size]))
    raise ConnectError(
        f"rank {rank} waited until the timeout for rank 0 to find all ranks; {_ADVICE}"
    )


# ---- Reaching rank 0 ----


def _own_addresses() -> list[Address]:
    return own_addresses(InterfaceFilter(None))


def _store_addresses(store: Any) -> list[str]:
    while hasattr(store, "underlying_store"):
        store = store.underlying_store
    with contextlib.suppress(OSError):
        if host := getattr(store, "host", None):
            return [str(entry[4][0]) for entry in socket.getaddrinfo(host, None)]
    return []


def _places(store: Any, listed: list[str]) -> list[str]:
    """Where rank 0 may be, the likeliest first. The store may be on its host, behind a NAT."""
    own, of_store = _own_addresses(), _store_addresses(store)

    def is_ours(place: str) -> bool:
        address = ipaddress.ip_address(place.partition("%")[0])
        return address.is_loopback or address.is_unspecified or any(address == a.ip for a in own)

    near = [place for place in listed if any(ipaddress.ip_address(place) in a.network for a in own)]
    ordered = [place for place in of_store if place in listed] + near + of_store + listed
    return [place for place in dict.fromkeys(ordered) if not is_ours(place)]


def _first_to_answer(endpoint: sync.Endpoint, plan: Any, places: list[str], deadline: float) -> str:
    if len(urls := [RailUrl("tcp", place, plan["port"]) for place in places]) == 1:
        return str(urls[0])
    for url in itertools.cycle(urls):
        with (
            contextlib.suppress(ConnectError),
            endpoint.connect(str(url), timeout=_DIAL_SECONDS) as to,
        ):
            if to.peer == plan["endpoint"]:
                return str(url)
        if time.monotonic() > deadline:
            break
    raise ConnectError(
        f"cannot reach rank 0 at any of [{', '.join(map(str, urls))}] within the timeout; is there "
        "a route or `aiotbrdma relay` on every host, and no firewall?"
    )
