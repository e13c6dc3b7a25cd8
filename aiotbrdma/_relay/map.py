"""The hosts and links that the records describe together."""

import math
from collections.abc import Callable, Iterable
from typing import NamedTuple

from aiotbrdma._relay.addresses import network_of
from aiotbrdma._relay.records import MAX_HOSTS, End, Record

# Links whose rates are within this factor count as alike.
_CLASS_FACTOR = 3


class Hop(NamedTuple):
    """One direction of a link that both its ends know of."""

    near: End
    far: End
    # The far end's on the link.
    address: str
    rate: float
    is_up: bool
    is_heard: bool
    is_cable: bool


class Map:
    def __init__(self, here: str, records: Iterable[Record]) -> None:
        self.here, self.hosts = here, {record.id: record for record in records}
        hops = list(self._join_ends())
        heard = self._closure(here, hops, lambda hop: hop.is_heard)
        answering = self._closure(here, hops, lambda hop: hop.is_up)
        # A host that has rebooted is back under another id.
        self.ghosts = {
            id
            for id, host in self.hosts.items()
            if id not in heard
            and any(_is_reborn(host, self.hosts[other], id in answering) for other in heard)
        }
        self.hosts = {id: host for id, host in self.hosts.items() if id not in self.ghosts}
        self.hops = [hop for hop in hops if self.ghosts.isdisjoint((hop.near.host, hop.far.host))]
        self.reached = self._closure(here, self.hops, lambda hop: hop.is_up)
        self.fastest = max((hop.rate for hop in self.hops), default=0)
        # Of the hosts that route with this one. Where two have one address, the first keeps it.
        own, owners = self.hosts[here].address, dict[str, str]()
        for host in sorted(self.hosts.values(), key=lambda host: (host.since, host.id)):
            if own and host.address and network_of(host.address) == network_of(own):
                owners.setdefault(host.address, host.id)
        self.addresses: dict[str, str] = {id: address for address, id in owners.items()}

    def _join_ends(self) -> Iterable[Hop]:
        links = {
            (End(id, link.port), link.far): link
            for id, host in self.hosts.items()
            for link in host.links
        }
        for (near, far), ours in links.items():
            if theirs := links.get((far, near)):
                ports = [self.hosts[host].port(number) for host, number in (near, far)]
                rate = min((port.rate for port in ports if port.rate), default=0)
                is_up = ours.is_up and theirs.is_up and rate > 0
                is_heard = ours.is_heard and theirs.is_heard
                is_cable = all(port.is_cable for port in ports)
                yield Hop(near, far, theirs.address, rate, is_up, is_heard, is_cable)

    @staticmethod
    def _closure(start: str, hops: list[Hop], passes: Callable[[Hop], bool]) -> set[str]:
        found, pairs = {start}, {(hop.near.host, hop.far.host) for hop in hops if passes(hop)}
        while more := {far for near, far in pairs if near in found} - found:
            found |= more
        return found

    def cost(self, rate: float) -> int:
        """Any path of faster links is cheaper than one slower link."""
        ratio = self.fastest / rate if rate else 1e6
        return int(MAX_HOSTS ** math.floor(math.log(max(ratio, 1), _CLASS_FACTOR)))

    def interface(self, end: End) -> str:
        return self.hosts[end.host].port(end.port).interface

    def label(self, id: str) -> str:
        """Its name, unless another host has that too."""
        name = self.hosts[id].name
        return name if sum(host.name == name for host in self.hosts.values()) == 1 else id

    def in_cable_order(self) -> list[str]:
        """The same at every host. A line is followed from one of its ends."""
        fast = {(hop.near.host, hop.far.host) for hop in self.hops if self.cost(hop.rate) == 1}
        costs = {(h.near.host, h.far.host): self.cost(h.rate) for h in sorted(self.hops, key=_rate)}
        order: list[str] = []

        def preference(id: str) -> tuple[object, ...]:
            is_inner = sum(near == id and far not in order for near, far in fast) > 1
            cost = costs.get((order[-1], id), math.inf) if order else 0
            return id not in self.reached, cost, is_inner, self.hosts[id].name, id

        while len(order) < len(self.hosts):
            order.append(min(self.hosts.keys() - order, key=preference))
        return order

    def is_forming(self) -> bool:
        """Whether a neighbour is known of that is not yet, or not rightly, on the map."""
        working = {(hop.near, hop.far) for hop in self.hops if hop.is_up}
        for host in map(self.hosts.__getitem__, self.reached):
            heard = [link for link in host.links if link.is_heard]
            met = {host.port(link.port).interface for link in heard}
            if any(stranger.interface not in met for stranger in host.strangers):
                return True
            if any((End(host.id, link.port), link.far) not in working for link in heard):
                return True
        return False

    def why_unreached(self, id: str) -> str:
        """Empty if packets get there."""
        if id in self.reached:
            ours = [hop for hop in self.hops if hop.near.host == self.here and hop.is_up]
            routed = self._closure(self.here, self.hops, lambda hop: hop.is_up and self.routes(hop))
            if id in routed or any(hop.far.host == id for hop in ours):
                return ""
            unrouted = self.reached - self.addresses.keys()
            idle = ", ".join(sorted(map(self.label, unrouted if self.addresses else [self.here])))
            return f"the relay does not route on {idle}; see `aiotbrdma doctor` there"
        beyond = self._closure(id, self.hops, lambda hop: hop.far.host not in self.reached)
        cuts = {
            f"between {self.label(hop.near.host)} and {self.label(hop.far.host)}"
            for hop in self.hops
            if hop.near.host in self.reached and hop.far.host in beyond
        }
        if not cuts:
            return f"no relay has a link to {self.label(id)}"
        names = ", and ".join(sorted(cuts))
        return f"the links {names} are down" if len(cuts) > 1 else f"the link {names} is down"

    def routes(self, hop: Hop) -> bool:
        return hop.near.host in self.addresses and hop.far.host in self.addresses


def _rate(hop: Hop) -> float:
    return hop.rate


def _is_reborn(old: Record, new: Record, old_answers: bool) -> bool:
    """A clone whose relay is dead has the same name too, but its kernel answers at its address."""
    if old.address and new.address and (old_answers or old.address == new.address):
        return old.address == new.address
    return old.name == new.name
