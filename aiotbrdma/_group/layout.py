"""How a group's ranks lie in a ring or a line, and which way a small message goes to all."""

from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

_MOST_SEARCH_STEPS = 200_000


class Layout(NamedTuple):
    order: tuple[int, ...]
    is_ring: bool
    # Whether every rank reaches every other.
    is_mesh: bool

    def walk(self, start: int, direction: int, hops: int) -> list[int]:
        """The ranks from `start` on, in direction 1 or -1."""
        at = self.order.index(start)
        return [self.order[(at + direction * hop) % len(self.order)] for hop in range(hops + 1)]

    def reach(self, rank: int, direction: int) -> int:
        """How many hops a message from this rank goes that way, so that each other gets it once."""
        size, at = len(self.order), self.order.index(rank)
        if self.is_ring:
            return size // 2 if direction > 0 else (size - 1) // 2
        return size - 1 - at if direction > 0 else at

    def paths_from(self, rank: int) -> list[list[int]]:
        if self.is_mesh:
            return [[rank, other] for other in self.order if other != rank]
        walks = (self.walk(rank, way, self.reach(rank, way)) for way in (1, -1))
        return [walk for walk in walks if len(walk) > 1]


def find_layout(neighbours: Sequence[Collection[int]]) -> Layout | None:
    """Prefers a ring to a line, and the order of the ranks to any other."""
    size = len(neighbours)
    if all(len(near) == size - 1 for near in neighbours):
        return Layout(tuple(range(size)), size > 2, True)
    line = None
    for order in _lines(neighbours):
        if order[0] in neighbours[order[-1]]:
            return Layout(order, True, False)
        line = line or order
    return Layout(line, False, False) if line else None


class Cabling(NamedTuple):
    # Each rank's host, by a number.
    hosts: list[int]
    # How many links lead straight from each host to each other.
    links: list[list[int]]

    def layout_of(self, members: Sequence[int]) -> Layout:
        """Of ranks that are all connected. It follows the cables, and visits each host once."""
        hosts = list(dict.fromkeys(self.hosts[rank] for rank in members))
        found = self._follow(hosts)
        if not found and (whole := self._follow(range(len(self.links)))):
            hosts.sort(key=whole.order.index)
        order = [hosts[at] for at in found.order] if found else hosts
        ranks = sorted(range(len(members)), key=lambda at: order.index(self.hosts[members[at]]))
        return Layout(tuple(ranks), found.is_ring if found else len(members) > 2, not found)

    def _follow(self, hosts: Sequence[int]) -> Layout | None:
        """The ring or line of the best-linked hosts. None if all are alike, or there is neither."""
        counts = {self.links[near][far] for near in hosts for far in hosts if near != far}
        layouts = [
            find_layout(
                [
                    {at for at, far in enumerate(hosts) if far != near and row[far] >= least}
                    for near, row in ((near, self.links[near]) for near in hosts)
                ]
            )
            for least in sorted(counts, reverse=True)[:-1]
        ]
        return max(filter(None, layouts), key=lambda layout: layout.is_ring, default=None)


def _lines(neighbours: Sequence[Collection[int]]) -> Iterator[tuple[int, ...]]:
    # A line can only end where there are few neighbours.
    starts = sorted(range(len(neighbours)), key=lambda rank: (len(neighbours[rank]), rank))
    stack: list[tuple[int, ...]] = [(rank,) for rank in reversed(starts)]
    for _ in range(_MOST_SEARCH_STEPS):
        if not stack:
            return
        if len(path := stack.pop()) == len(neighbours):
            yield path
        stack += [
            (*path, rank) for rank in sorted(neighbours[path[-1]], reverse=True) if rank not in path
        ]


class Relay(NamedTuple):
    """A rank takes `origin`'s message from `source`, and may pass it `onward`."""

    source: int
    origin: int
    onward: int | None


def relays_at(layout: Layout, rank: int) -> list[Relay]:
    """In the order of their hops, in which no two ranks wait for each other."""
    stops = [
        (hop, Relay(path[hop - 1], origin, path[hop + 1] if hop + 1 < len(path) else None))
        for origin in layout.order
        for path in layout.paths_from(origin)
        for hop in range(1, len(path))
        if path[hop] == rank
    ]
    return [relay for _, relay in sorted(stops, key=lambda stop: stop[0])]
