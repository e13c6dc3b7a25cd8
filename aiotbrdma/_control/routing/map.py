"""What relays tell each other and their programs: the hosts, and the links between them."""

import functools
import hashlib
import ipaddress
import re
from collections.abc import Iterable
from typing import Any, NamedTuple

from aiotbrdma._control.discovery.offers import this_place
from aiotbrdma._errors import printable

MAX_HOSTS = 32
MAX_RELAYS_ON_A_PATH = 16
MAX_ADDRESSES = 32
MAX_PARTS = 8
# What is this much slower than the best adds too little to be worth its delay.
MUCH_SLOWER = 10
NAME = re.compile(r"\w[\w.-]{0,62}", re.ASCII)
is_host_id = re.compile(r"[0-9a-f]{12}").fullmatch


def this_host() -> str:
    """It lasts until the host reboots, and is another for each user and network namespace."""
    return hashlib.sha256(this_place().encode()).hexdigest()[:12]


class Part(NamedTuple):
    """One rail between two relays, as one of them sees it."""

    name: str
    is_up: bool
    # As measured, in bytes a second.
    rate: float
    # This end's, if the rail is TCP.
    address: str

    @property
    def is_stream(self) -> bool:
        return self.name.startswith("tb://")


class Link(NamedTuple):
    """All that joins a host to one neighbour. It is remembered while it is down."""

    parts: tuple[Part, ...] = ()

    @property
    def rate(self) -> float:
        return sum(part.rate for part in self.parts if part.is_up)

    @property
    def fastest(self) -> Part | None:
        return max(self.parts, key=lambda part: (part.is_up, part.rate), default=None)

    @property
    def by_ip(self) -> Part | None:
        """What is left of it when the relay at one end is dead."""
        return max((p for p in self.parts if p.address), key=lambda part: part.rate, default=None)


class Host(NamedTuple):
    id: str
    # Of two records of one host, the higher counts.
    version: int
    name: str
    # Of its relay, if programs of other hosts may use that. Otherwise 0.
    port: int
    addresses: tuple[str, ...]
    links: dict[str, Link]


def read_host(given: Any) -> Host:
    """From the JSON of a Host."""
    try:
        id, version, name, port, addresses, links = given
        host = Host(
            id,
            version,
            name,
            port,
            tuple(map(_address, addresses[:MAX_ADDRESSES])),
            {to: Link(tuple(map(_part, parts[:MAX_PARTS]))) for to, (parts,) in links.items()},
        )
        is_sound = (
            all(map(is_host_id, [id, *links]))
            and NAME.fullmatch(name)
            and type(version) is type(port) is int
            and 0 <= version < 2**63
            and 0 <= port < 2**16
            and len(links) < MAX_HOSTS
            and id not in links
        )
    except (TypeError, ValueError, LookupError, AttributeError, OverflowError):
        is_sound = False
    if not is_sound:
        raise ConnectionError("a relay's record of a host is malformed")
    return host


def _address(text: str) -> str:
    return str(ipaddress.ip_address(text.partition("%")[0]))


def _part(given: Any) -> Part:
    name, is_up, rate, address = given
    if not 1 <= rate < 1e15:
        raise ValueError
    return Part(printable(name, 64), bool(is_up), float(rate), _address(address) if address else "")


class Map:
    """It never changes, so any thread may read it."""

    def __init__(self, here: str, hosts: Iterable[Host], *, is_live: bool = True) -> None:
        """One that is not live is the last that this host's relay gave before it stopped."""
        self.here, self.is_live = here, is_live
        self.hosts = {host.id: host for host in hosts}
        # The hosts whose relays can be reached.
        self.reached = {here}
        for near in (queue := [here]):
            found = [to for to in self.hosts[near].links if self.rate(near, to)]
            queue += [to for to in found if to not in self.reached]
            self.reached.update(found)
        # A host that has rebooted is back under another id.
        alive = {(self.hosts[id].name, self.hosts[id].addresses) for id in self.reached}
        for id, host in list(self.hosts.items()):
            if id not in self.reached and (host.name, host.addresses) in alive:
                del self.hosts[id]

    def link(self, near: str, far: str) -> Link:
        host = self.hosts.get(near)
        return host.links.get(far, Link()) if host and far in self.hosts else Link()

    def rate(self, near: str, far: str) -> float:
        """0 unless both ends say that the link is up."""
        return min(self.link(near, far).rate, self.link(far, near).rate)

    def has_relay(self, id: str) -> bool:
        return self.is_live if id == self.here else id in self.reached

    @functools.cached_property
    def _by_text(self) -> dict[str, set[str]]:
        ids: dict[str, set[str]] = {}
        for host in self.hosts.values():
            name = host.name.lower()
            short = name.partition(".")[0]
            for text in (host.id, name, short, f"{short}.local", *host.addresses):
                ids.setdefault(text, set()).add(host.id)
        return ids

    def find(self, text: str) -> set[str]:
        """The hosts that have this name or address. Those that can be reached hide the others."""
        found = self._by_text.get(text.lower(), set())
        return found & self.reached or found

    def label(self, id: str) -> str:
        """Its name, unless another host has that too."""
        name = self.hosts[id].name if id in self.hosts else id
        return name if self.find(name) == {id} else id

    def own_address(self) -> str:
        """One by which the other hosts find this one."""
        addresses = self.hosts[self.here].addresses
        return next((a for a in addresses if self.find(a) == {self.here}), self.here)

    def describe_cuts(self, pairs: Iterable[tuple[str, str]]) -> str:
        names = [f"between {self.label(near)} and {self.label(far)}" for near, far in pairs]
        return (
            f"the link{'s' * (len(names) > 1)} {', and '.join(names)} "
            f"{'are' if len(names) > 1 else 'is'} down, or a relay there has stopped"
        )

    def why_unreached(self, id: str) -> str:
        """Empty if relays lead there."""
        if id in self.reached:
            return ""
        beyond = {id}
        for near in (queue := [id]):
            found = {to for to in self.hosts[near].links if to in self.hosts} - self.reached
            queue += found - beyond
            beyond |= found
        cuts = [(a, b) for a in sorted(self.reached) for b in self.hosts[a].links if b in beyond]
        return self.describe_cuts(cuts) if cuts else f"no relay has a link to {self.label(id)}"
