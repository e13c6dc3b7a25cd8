"""Choosing the routes to a host: those that carry most together, and share no cable."""

import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple, TypeAlias

from aiotbrdma._control.routing.map import MAX_RELAYS_ON_A_PATH, MUCH_SLOWER, Map

_MOST_ROUTES = 4
# A neighbour is reached directly unless a way round is this much faster.
_WORTH_A_DETOUR = 3

# The rate from one host to another.
_Edges: TypeAlias = dict[tuple[str, str], float]
# A host has a way in and a way out, so that passing it twice can have a price.
_Node: TypeAlias = tuple[str, bool]


class Route(NamedTuple):
    hosts: tuple[str, ...]
    # The same, less an end whose relay is dead. A TCP connection then stands in for that hop.
    relays: tuple[str, ...]
    is_reserve: bool

    @property
    def is_direct(self) -> bool:
        return len(self.hosts) == 2


def choose(map: Map, far: str, direct_rate: float) -> dict[Route, float]:
    """With the rate of each. `direct_rate` is what reaches that host without any relay."""
    edges = _edges(map, far, direct_rate)
    widest = _widest(edges, map.here, far)
    edges = {pair: rate for pair, rate in edges.items() if rate * MUCH_SLOWER >= widest}
    best: dict[tuple[str, ...], float] = {}
    for paths in itertools.islice(_disjoint_paths(edges, map.here, far), _MOST_ROUTES):
        rates = {
            path: min(edges[pair] for pair in itertools.pairwise(path))
            for path in paths
            if len(path) <= MAX_RELAYS_ON_A_PATH
        }
        if _share_no_port(map, list(rates)) and sum(rates.values()) > sum(best.values()):
            best = rates
    direct = (map.here, far)
    is_near = best.get(direct, 0) * _WORTH_A_DETOUR >= max(best.values(), default=0)
    paths = sorted(best, key=lambda path: (path != direct, -best[path], len(path), path))
    return {
        Route(path, tuple(filter(map.has_relay, path)), is_near and path != direct): best[path]
        for path in (paths[:2] if is_near else paths)
    }


def cuts_on(map: Map, route: Route) -> list[tuple[str, str]]:
    return [pair for pair in itertools.pairwise(route.relays) if not _rate(map, *pair)]


def _rate(map: Map, near: str, far: str) -> float:
    """With no news to be had, a link that was down may as well be tried."""
    is_known = map.link(near, far).parts and map.link(far, near).parts
    if map.is_live or not is_known:
        return map.rate(near, far)
    return map.rate(near, far) or sum(part.rate for part in map.link(near, far).parts)


def _edges(map: Map, far: str, direct_rate: float) -> _Edges:
    edges: _Edges = {}
    for near, host in sorted(map.hosts.items()):
        for to in sorted(host.links):
            with_relays = [id for id in (near, to) if map.has_relay(id)]
            if len(with_relays) == 2:
                edges[near, to] = _rate(map, near, to)
            elif (near, to) == (map.here, far):
                edges[near, to] = direct_rate
            elif with_relays and {near, to} - {*with_relays} <= {map.here, far}:
                ours, theirs = map.link(near, to).by_ip, map.link(to, near).by_ip
                if ours and theirs and map.hosts[with_relays[0]].port:
                    edges[near, to] = ours.rate
    return {(a, b): rate for (a, b), rate in edges.items() if rate and a != far and b != map.here}


def _widest(edges: _Edges, start: str, end: str) -> float:
    widths, has_changed = {start: math.inf}, True
    while has_changed:
        has_changed = False
        for (near, far), rate in edges.items():
            if (width := min(widths.get(near, 0), rate)) > widths.get(far, 0):
                widths[far], has_changed = width, True
    return widths.get(end, 0)


def _disjoint_paths(edges: _Edges, start: str, end: str) -> Iterator[list[tuple[str, ...]]]:
    """The cheapest one, then the cheapest two with no link in common, and so on, as a flow of least
    cost. They pass the same relay only where there is no other way."""
    fastest = max(edges.values(), default=0)
    # Whole numbers, so that rounding makes no cycle look cheap, and like rates count alike.
    costs = {pair: max(int(fastest / rate / 2 + 0.5), 1) for pair, rate in edges.items()}
    twice = sum(costs.values())
    arcs: list[tuple[_Node, _Node, int]] = [
        ((near, True), (far, False), cost) for (near, far), cost in costs.items()
    ]
    for host in dict.fromkeys(near for near, _ in edges):
        arcs += [((host, False), (host, True), twice * times) for times in range(_MOST_ROUTES)]
    used: set[int] = set()
    while steps := _cheapest(arcs, (start, True), (end, False)):
        for at in steps:
            near, far, cost = arcs[at]
            arcs[at] = far, near, -cost
        used ^= set(steps)
        yield _as_paths([pair for at, pair in enumerate(costs) if at in used], start, end)


def _cheapest(arcs: list[tuple[_Node, _Node, int]], start: _Node, end: _Node) -> list[int]:
    """By Bellman and Ford, since costs may be negative. Returns the places of the arcs."""
    costs, came_by, has_changed = {start: 0}, {}, True
    while has_changed:
        has_changed = False
        for at, (near, far, cost) in enumerate(arcs):
            if near in costs and costs[near] + cost < costs.get(far, math.inf):
                costs[far], came_by[far], has_changed = costs[near] + cost, at, True
    steps = []
    while end in came_by:
        steps.append(came_by[end])
        end = arcs[steps[-1]][0]
    return steps


def _as_paths(pairs: list[tuple[str, str]], start: str, end: str) -> list[tuple[str, ...]]:
    paths = []
    while pairs:
        path = [start]
        while path[-1] != end:
            pairs.remove(pair := next(pair for pair in pairs if pair[0] == path[-1]))
            path.append(pair[1])
        paths.append(tuple(path))
    return paths


def _share_no_port(map: Map, paths: list[tuple[str, ...]]) -> bool:
    """One cable to a switch leads to many neighbours."""
    ports = [
        {
            (near, part.name)
            for pair in itertools.pairwise(path)
            for near, far in (pair, pair[::-1])
            if (part := map.link(near, far).fastest)
        }
        for path in paths
    ]
    return all(one.isdisjoint(other) for one, other in itertools.combinations(ports, 2))
