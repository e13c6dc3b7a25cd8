"""From the map to this host's routes, and to the ways that a connection's rails can take."""

import functools
import heapq
from collections.abc import Iterator
from typing import NamedTuple

from aiotbrdma._control.discovery.cluster import KnownHost, Way
from aiotbrdma._relay.addresses import end_address
from aiotbrdma._relay.map import Hop, Map
from aiotbrdma._relay.records import End

_MOST_WAYS = 4
# A neighbour is reached directly unless a way round is this much faster.
_WORTH_A_DETOUR = 3
# What is this much slower than the best adds too little to be worth its delay.
MUCH_SLOWER = 8
_CARRIES, _DETOUR, _SLOW = range(3)


class _Target(NamedTuple):
    host: str
    # By which packets must arrive, or 0.
    port: int = 0
    cables_only: bool = False
    # Whether links that are down count too.
    is_whole: bool = False


class Routes:
    def __init__(self, map: Map) -> None:
        self._map = map
        self._hops = [hop for hop in map.hops if map.routes(hop) and hop.rate]
        self._toward = functools.cache(self._search)

    def _search(self, target: _Target) -> dict[str, tuple[int, list[Hop]]]:
        """Each host's cost, and the first hops of its cheapest paths. By Dijkstra's method."""
        arriving: dict[str, list[Hop]] = {}
        for hop in self._hops:
            is_allowed = hop.far.host != target.host or target.port in (0, hop.far.port)
            if is_allowed and (hop.is_up or target.is_whole) and hop.is_cable >= target.cables_only:
                arriving.setdefault(hop.far.host, []).append(hop)
        best: dict[str, tuple[int, list[Hop]]] = {target.host: (0, [])}
        queue = [(0, target.host)]
        while queue:
            reached, host = heapq.heappop(queue)
            for hop in arriving.pop(host, ()):
                cost, known = reached + self._map.cost(hop.rate), best.get(hop.near.host)
                if not known or cost < known[0]:
                    best[hop.near.host] = cost, [hop]
                    heapq.heappush(queue, (cost, hop.near.host))
                elif cost == known[0]:
                    known[1].append(hop)
        return best

    def _path(self, target: _Target) -> list[Hop]:
        """From here to an end address. Empty if there is none."""
        best, here = self._toward(target), self._map.here
        if here not in best:
            return []
        path, at, turn = [], here, self._turn_of(End(target.host, target.port))
        while at != target.host:
            options = sorted(best[at][1], key=lambda hop: sorted((hop.near, hop.far)))
            path.append(options[turn % len(options)])
            at = path[-1].far.host
        return path

    def _turn_of(self, end: End) -> int:
        """Ports that lead to the same neighbours take turns, so that double cables both carry."""
        leads: dict[int, set[str]] = {}
        for hop in self._hops:
            if hop.near.host == end.host:
                leads.setdefault(hop.near.port, set()).add(hop.far.host)
        return sum(port < end.port and to == leads[end.port] for port, to in leads.items())

    def _address(self, end: End, cables_only: bool) -> str:
        return end_address(self._map.addresses[end.host], end.port, cables_only=cables_only)

    def table(self) -> dict[str, list[Hop]]:
        """The next hops for each address that the map knows. None means that it is cut off."""
        here, table = self._map.here, {}
        for id, address in self._map.addresses.items():
            if id != here:
                table[address] = self._toward(_Target(id)).get(here, (0, []))[1]
        for end, is_cable in {(h.far, h.is_cable) for h in self._hops if h.far.host != here}:
            for cables_only in {False, is_cable}:
                table[self._address(end, cables_only)] = self._path(_Target(*end, cables_only))[:1]
        return table

    # ---- For programs ----

    def _disjoint_paths(self, id: str) -> Iterator[list[Hop]]:
        """No two share a port. Those that work come first, and then those that would."""
        ends = sorted({hop.far for hop in self._hops if hop.far.host == id})
        used = {end for hop in self._direct(id) for end in (hop.near, hop.far)}
        for is_whole in (False, True):
            paths = [self._path(_Target(*end, False, is_whole)) for end in ends]
            for path in sorted(filter(None, paths), key=self._cost):
                if used.isdisjoint(ports := {end for hop in path for end in (hop.near, hop.far)}):
                    used |= ports
                    yield path

    def _cost(self, path: list[Hop]) -> int:
        return sum(self._map.cost(hop.rate) for hop in path)

    def _direct(self, id: str) -> list[Hop]:
        return [h for h in self._map.hops if (h.near.host, h.far.host) == (self._map.here, id)]

    def describe(self, id: str) -> KnownHost:
        map, host, direct = self._map, self._map.hosts[id], self._direct(id)
        paths = [] if id == map.here else list(self._disjoint_paths(id))[:_MOST_WAYS]
        widths = [min(hop.rate for hop in path) for path in paths]
        nearest = max((hop.rate for hop in direct), default=0)
        widest = max([nearest, *widths])

        def tier(rate: float, is_forwarded: bool) -> int:
            if rate * MUCH_SLOWER < widest:
                return _SLOW
            return _DETOUR if is_forwarded and nearest * _WORTH_A_DETOUR >= widest else _CARRIES

        ways = [self._way(path, tier(rate, True)) for path, rate in zip(paths, widths, strict=True)]
        ways += [
            self._way([hop], tier(hop.rate, False))._replace(link=map.interface(hop.near))
            for hop in direct
            if hop.is_up and map.routes(hop)
        ]
        links = {map.interface(hop.near): tier(hop.rate, False) for hop in direct if hop.is_up}
        address, interface = map.addresses.get(id, "127.0.0.1" if id == map.here else ""), ""
        if not address and (hop := max(direct, key=lambda h: (h.is_up, h.rate), default=None)):
            interface = map.interface(hop.near)
            address = hop.address + f"%{interface}" * hop.address.startswith("fe80:")
        others, cut = list(host.other_addresses), map.why_unreached(id)
        return KnownHost(id, host.name, address, interface, others, links, ways, cut)

    def _way(self, path: list[Hop], tier: int) -> Way:
        cables_only = all(hop.is_cable for hop in path)
        source, address = (self._address(end, cables_only) for end in (path[0].near, path[-1].far))
        names = map(self._map.label, [self._map.here, *(hop.far.host for hop in path)])
        return Way(source, address, " > ".join(names), tier, all(hop.is_up for hop in path))
