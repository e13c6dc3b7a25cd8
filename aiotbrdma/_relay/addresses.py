"""The cluster's addresses. Each host has a block of 32 in one /16.

Its own address is the first. Each of its ports, which are the interfaces that lead to other relays,
has an *end address*, to which packets always arrive by that port. A Thunderbolt port has a second
one, which is routed over Thunderbolt cables alone, so that rails to it need no encryption.
"""

import contextlib
import functools
import hashlib
import itertools
import logging
from collections.abc import Collection, Container, Iterator
from ipaddress import IPv4Address, IPv4Network
from pathlib import Path

from aiotbrdma._control.secret import secret_path
from aiotbrdma._errors import explain
from aiotbrdma._rails.paths import CABLES_ONLY, PREFIX

logger = logging.getLogger("aiotbrdma")

# Docker, podman, Kubernetes, Tailscale and home routers all have their defaults elsewhere.
DEFAULT_NETWORK = IPv4Network(f"10.171.0.0/{PREFIX}")
PORT_NUMBERS = range(1, CABLES_ONLY - 1)
_BLOCK = 2 * CABLES_ONLY


@functools.lru_cache(1024)
def network_of(address: str) -> IPv4Network:
    return IPv4Network(f"{address}/{PREFIX}", strict=False)


def is_host_address(address: str) -> bool:
    return int(IPv4Address(address)) % _BLOCK == 1


@functools.lru_cache(1024)
def end_address(host_address: str, port: int, *, cables_only: bool = False) -> str:
    return str(IPv4Address(host_address) + port + CABLES_ONLY * cables_only)


def port_of(end: str) -> int:
    return int(IPv4Address(end)) % CABLES_ONLY - 1


def choose(network: IPv4Network, name: str, taken: Container[str] = ()) -> str:
    """The one that the host has had, or else one made of the machine's id and the name."""
    machine = b""
    with contextlib.suppress(OSError):
        machine = Path("/etc/machine-id").read_bytes()
    digests = (hashlib.sha256(machine + f"{name} {n}".encode()).digest() for n in itertools.count())
    blocks: Iterator[int] = (int.from_bytes(digest[:8], "big") for digest in digests)
    with contextlib.suppress(OSError, ValueError):
        blocks = itertools.chain([int(_memory_of(name).read_text())], blocks)
    # The last block has the broadcast address.
    count = network.num_addresses // _BLOCK - 1
    addresses = (str(network[block % count * _BLOCK + 1]) for block in blocks)
    return next(address for address in addresses if address not in taken)


def remember(address: str, name: str) -> None:
    """So that `choose` gives it again, though it was taken after a clash or under another name."""
    if choose(network := network_of(address), name) == address:
        return
    try:
        _memory_of(name).parent.mkdir(0o700, parents=True, exist_ok=True)
        _memory_of(name).write_text(f"{(int(IPv4Address(address)) - int(network[0])) // _BLOCK}\n")
    except OSError as error:
        logger.warning("%s may not last through a reboot: %s", address, explain(error))


def _memory_of(name: str) -> Path:
    return secret_path().with_name(f"address-of-{name}")


def free_network(used: Collection[IPv4Network]) -> IPv4Network | None:
    """One to suggest after a clash."""
    others = map(IPv4Network, ("10.172.0.0/16", "172.29.0.0/16", "198.18.0.0/16"))
    return next((other for other in others if not any(map(other.overlaps, used))), None)
