"""Which routes have a rail of a connection's, and which of its rails wait in reserve.

A new rail is up before the one that it replaces is removed. Failover itself is the engine's.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from aiotbrdma._control.routing import routes
from aiotbrdma._control.routing.map import MUCH_SLOWER, Link, Map, Part
from aiotbrdma._control.routing.routes import Route
from aiotbrdma._engine.native import MAX_RAILS
from aiotbrdma._rails.rail import Rail
from aiotbrdma._rails.url import RailUrl, part_name

if TYPE_CHECKING:
    from aiotbrdma._control.peer import Peer


class RelayedRails:
    def __init__(self, peer: Peer, add: Callable[[RailUrl, Route], Rail]) -> None:
        """`add` makes a rail that is dialled along a route."""
        self._peer, self._scheduler, self._add = peer, peer.scheduler, add
        self._rails: dict[Route, Rail] = {}
        self._most_routes, self._wanted = 0, dict[Route, float]()
        self._chosen_for: object = None
        self.told_spares: set[str] = set()
        peer.serve("spares", self._answer_spares, rails=list)

    @property
    def wanted(self) -> list[Rail]:
        return [self._rails[route] for route in self._wanted if route in self._rails]

    def review(self, map: Map, far: str, port: int, seeds: Sequence[Rail], borrowed: int) -> None:
        """`borrowed` counts the streams to that host that work, and are this connection's alone."""
        self._review_routes(map, far, port, seeds)
        self._review_spares(map.link(map.here, far), borrowed)

    # ---- Routes ----

    def _direct_parts(self, link: Link) -> dict[Rail, Part]:
        """The rails that reach the peer with no relay, where the relays have measured the like."""
        return {
            rail: part
            for rail in self._peer.rails
            if rail.url.kind in ("tcp", "verbs") and rail.is_up
            for part in link.parts
            if part.name == part_name(rail.url) or part.address == (rail.local_host or None)
        }

    def _review_routes(self, map: Map, far: str, port: int, seeds: Sequence[Rail]) -> None:
        link = map.link(map.here, far)
        direct_rate = sum(part.rate for part in set(self._direct_parts(link).values()))
        if self._chosen_for != (map, far, direct_rate):
            self._chosen_for = map, far, direct_rate
            has_streams = any(part.is_stream for part in link.parts)
            self._wanted = {
                route: rate
                for route, rate in routes.choose(map, far, direct_rate).items()
                if (route.relays == route.hosts and (has_streams or 2 * direct_rate < rate))
                or not route.is_direct
                if seeds or (route.is_direct and has_streams)
            }
        # A rail that the user has removed stays here, and so is not added again.
        for route in self._wanted:
            if route not in self._rails and len(self._peer.rails) < MAX_RAILS:
                self._rails[route] = self._add(_url_of(map, route, port), route)
        self._most_routes = max(self._most_routes, sum(not r.is_direct for r in self._wanted))
        wanted = self.wanted
        if any(rail.is_up for rail in wanted):
            for seed in seeds:
                if seed.attached_at is None and seed.failure:
                    self._scheduler.remove(seed)
        is_ready = all(rail.is_up or rail not in self._peer.rails for rail in wanted)
        self._retire_routes(map, is_ready and bool(wanted or direct_rate))

    def _retire_routes(self, map: Map, is_replaced: bool) -> None:
        """One that is cut stays to be seen as down, unless another has taken its place."""
        for route, rail in list(self._rails.items()):
            has_room = sum(not other.is_direct for other in self._rails) <= self._most_routes
            is_cut = rail.attached_at and not route.is_direct and routes.cuts_on(map, route)
            is_kept = (is_cut and has_room) or not is_replaced
            is_in_the_way = not rail.is_up and len(self._rails) > MAX_RAILS // 4
            if route not in self._wanted and (is_in_the_way or not is_kept):
                self._scheduler.remove(self._rails.pop(route))

    # ---- Rails in reserve ----

    def _review_spares(self, link: Link, borrowed: int) -> None:
        direct = self._direct_parts(link)
        working = {
            route: rail
            for route, rail in self._rails.items()
            if route in self._wanted and rail.is_up and not route.is_reserve
        }
        rates = [part.rate for part in direct.values()] + [self._wanted[r] for r in working]
        spares = {rail.id for rail, part in direct.items() if part.rate * MUCH_SLOWER < max(rates)}
        # A connection that has all the streams runs as it would with no relay.
        if 0 < borrowed >= sum(part.is_stream and part.is_up for part in link.parts):
            spares = {rail.id for route, rail in working.items() if route.is_direct}
        if spares != self._scheduler.spares:
            is_telling = self.told_spares != self._scheduler.spares
            self._scheduler.keep_in_reserve(spares)
            if not is_telling:
                self._peer.spawn(self._tell_spares(), "question of the router")

    async def _tell_spares(self) -> None:
        while self.told_spares != (spares := self._scheduler.spares):
            with contextlib.suppress(OSError):
                await self._peer.ask("spares", rails=sorted(spares))
            self.told_spares = spares
        self._peer.session.on_news()

    async def _answer_spares(self, rails: list[Any]) -> None:
        self._scheduler.keep_in_reserve({id for id in rails[:MAX_RAILS] if isinstance(id, str)})


def _url_of(map: Map, route: Route, port: int) -> RailUrl:
    url = RailUrl("relay", map.label(route.hosts[-1]), port)
    url = url.given(via=",".join(map.label(id) for id in route.relays))
    return url.given(reserve="1") if route.is_reserve else url
