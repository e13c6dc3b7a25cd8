"""The task that gives a connection its relayed rails and borrowed streams, as the map changes.

A new rail is up before the one that it replaces is removed. Failover itself is the engine's.
"""

from __future__ import annotations

import asyncio
import contextlib
import functools
import math
import socket
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from aiotbrdma._control.routing import routes
from aiotbrdma._control.routing.client import Order, why_silent
from aiotbrdma._control.routing.map import MUCH_SLOWER, Link, Map, Part, this_host
from aiotbrdma._control.routing.routes import Route
from aiotbrdma._engine.native import MAX_RAILS
from aiotbrdma._errors import RdmaError, printable
from aiotbrdma._rails import tcp
from aiotbrdma._rails import url as rail_url
from aiotbrdma._rails.rail import Rail
from aiotbrdma._rails.url import RailUrl, part_name
from aiotbrdma._rails.wire import Fields, FinalRefusal, Wire

if TYPE_CHECKING:
    from aiotbrdma._control.peer import Peer

_SETTLING_SECONDS = 1.0
_PAUSE_BETWEEN_LOANS = 0.5
# A relay that restarts finds its streams free.
_RESTART_SECONDS = 3.0


class Router:
    """Only the end that called `connect` starts it. The other answers its questions."""

    def __init__(self, peer: Peer) -> None:
        self._peer, self._scheduler, self._client = peer, peer.scheduler, peer.table.relays
        # The peer's host, once the peer has said it, and the address and port of its listener.
        self.far_host, self._door = "", ("", 0)
        self._seeds: list[Rail] = []
        self._places: dict[str, RailUrl] = {}
        self._relayed: dict[Route, Rail] = {}
        self._borrowed: dict[str, Rail] = {}
        self._borrowed_at: dict[str, float] = {}
        # The tb:// rails that the user named, and those of them that have made way for the relay.
        self._named_streams: list[Rail] = []
        self._yielded: list[RailUrl] = []
        self._shared_until = -math.inf
        self._most_routes, self._wanted = 0, dict[Route, float]()
        self._chosen_for: object = None
        self._told_spares: set[str] = set()
        self._is_settled = True
        peer.serve("host", self._answer_host, host=str)
        peer.serve("spares", self._answer_spares, rails=list)

    @property
    def shares_streams(self) -> bool:
        """Whether the streams to the peer's host are the relays', and not to be opened here."""
        return asyncio.get_running_loop().time() < self._shared_until

    def links_to_peer(self) -> set[str] | None:
        """The interfaces and verbs devices that lead there, or None if no relays know."""
        map = self._client.map
        if not map or map.here == self.far_host or not map.is_live:
            return None
        parts = map.link(map.here, self.far_host).parts
        names = {part.name for part in parts if part.is_up and not part.is_stream}
        return names if map.has_relay(self.far_host) else None

    # ---- Answering ----

    async def _answer_host(self, host: str) -> Fields:
        if not self._peer.founder and not self.far_host and host != this_host():
            self.far_host = printable(host, 16)
            self._watch(lambda: None)  # the map then explains a loss
        doors = [door for server in self._peer.table.servers for door in server.doors]
        return {"host": this_host(), "doors": [(door.address, door.port) for door in doors]}

    async def _answer_spares(self, rails: list[Any]) -> None:
        self._scheduler.keep_in_reserve({id for id in rails[:MAX_RAILS] if isinstance(id, str)})

    def _watch(self, on_change: Callable[[], object]) -> None:
        self._client.watch(on_change)
        self._peer.on_close(lambda: self._client.unwatch(on_change))

    # ---- The task ----

    def start(self, seeds: list[Rail]) -> None:
        """Without seeds the user has named the rails, and only their streams are shared."""
        self._seeds, self._places = seeds, {seed.url.place: seed.url for seed in seeds}
        self._named_streams = [rail for rail in self._peer.rails if rail.url.kind == "tb"]
        if self._named_streams or not all(rail_url.is_loopback(seed.url.place) for seed in seeds):
            self._is_settled = False
            self._watch(self._peer.session.on_news)
            self._peer.spawn(self._run(), "router")

    async def settle(self) -> None:
        """Gives the rails that there should be a moment to come up."""
        await self._client.first_look()
        if self._client.map and self.far_host != this_host():
            self._peer.session.on_news()
            await asyncio.sleep(0)
            await self._scheduler.until(lambda: self._is_settled, _SETTLING_SECONDS)

    async def _run(self) -> None:
        await self._scheduler.until(lambda: bool(self._client.map))
        self._peer.spawn(self._ask_host(), "question of the router")
        for seed in self._seeds:
            self._peer.spawn(self._look_up(seed.url), "lookup of a name")
        while self.far_host != this_host() and not self._peer.session.has_ended():
            state, was_settled = self._state(), self._is_settled
            self._review()
            if self._is_settled and not was_settled:
                self._peer.session.on_news()
            is_timed = self._client.lendable.get(self._peer.id) or self._yielded
            pause = _PAUSE_BETWEEN_LOANS if is_timed else None
            await self._scheduler.until_changed(self._state, state, pause)
        self._is_settled = True
        self._peer.session.on_news()

    def _state(self) -> object:
        rails = [(rail, rail.is_up, bool(rail.failure)) for rail in self._peer.rails]
        news = self._client.map, self._client.lendable.get(self._peer.id)
        return rails, news, self.far_host, len(self._places), self._told_spares

    async def _ask_host(self) -> None:
        with contextlib.suppress(OSError, RdmaError, LookupError, TypeError, ValueError):
            answer = await self._peer.ask("host", host=this_host())
            doors = [(printable(address), int(port)) for address, port in answer["doors"]]
            ports = [rail.url.port for rail in self._peer.rails]
            self._door = min(doors, key=lambda door: door[1] not in ports, default=("", 0))
            self.far_host = printable(answer["host"], 16)
        self.far_host = self.far_host or "unknown"
        self._peer.session.on_news()

    async def _look_up(self, url: RailUrl) -> None:
        """A name that only DNS or /etc/hosts knows leads to a host by its address."""
        if self._client.map and not self._client.map.find(url.place):
            with contextlib.suppress(OSError):
                self._places |= {address[0]: url for _, address in await tcp.resolve(url)}
                self._peer.session.on_news()

    def _destination(self, map: Map) -> tuple[str, str, int]:
        """The host, and the address and port of its listener."""
        if self.far_host:
            return self.far_host, *self._door
        for place, url in self._places.items():
            if len(found := map.find(place)) == 1:
                host = map.hosts[min(found)]
                return host.id, place if place in host.addresses else "", url.port or 0
        return "", "", 0

    def _review(self) -> None:
        map = self._client.map
        assert map
        far, _, port = self._destination(map)
        if far in map.hosts and far != map.here and port:
            link = map.link(map.here, far)
            self._review_routes(map, far, link)
            self._review_spares(link)
        elif far == map.here and not self.far_host:
            self._reach_own_name(port)
        self._review_streams(map, far if port else "")
        awaited = [self._relayed.get(route) for route in self._wanted] + [*self._borrowed.values()]
        self._is_settled = (
            bool(self.far_host)
            and self._told_spares == self._scheduler.spares
            and all(not rail or rail.is_up or rail.failure for rail in awaited)
        )

    def _reach_own_name(self, port: int) -> None:
        """The name of this host's relay is one that no resolver knows."""
        for at, seed in enumerate(self._seeds):
            if isinstance(seed.failure, socket.gaierror):
                (self._seeds[at],) = self._scheduler.add([RailUrl("tcp", "127.0.0.1", port)])
                self._scheduler.remove(seed)

    def _add(self, url: RailUrl, route: Route, stream: str = "") -> Rail:
        (rail,) = self._scheduler.add([url])
        rail.opener = functools.partial(self._open, route, stream)
        return rail

    async def _open(self, route: Route, stream: str, rail: Rail) -> Wire:
        map = self._client.map
        assert map
        if stream and rail.attached_at is not None:
            raise FinalRefusal("the stream goes back to the relay")
        if cuts := routes.cuts_on(map, route):
            raise ConnectionError(map.describe_cuts(cuts))
        _, address, port = self._destination(map)
        user = "" if route.is_reserve else self._peer.id
        order = Order(route.relays, route.hosts[-1], port, address, user=user, stream=stream)
        return await self._client.open(map, route, order, rail.url)

    # ---- Relayed rails ----

    def _direct_parts(self, link: Link) -> dict[Rail, Part]:
        """The rails that reach the peer with no relay, where the relays have measured the like."""
        return {
            rail: part
            for rail in self._peer.rails
            if rail.url.kind in ("tcp", "verbs") and rail.is_up
            for part in link.parts
            if part.name == part_name(rail.url) or part.address == (rail.local_host or None)
        }

    def _review_routes(self, map: Map, far: str, link: Link) -> None:
        direct_rate = sum(part.rate for part in set(self._direct_parts(link).values()))
        if self._chosen_for != (map, far, direct_rate):
            self._chosen_for = map, far, direct_rate
            has_streams = any(part.is_stream for part in link.parts)
            self._wanted = {
                route: rate
                for route, rate in routes.choose(map, far, direct_rate).items()
                if (route.relays == route.hosts and (has_streams or 2 * direct_rate < rate))
                or not route.is_direct
                if self._seeds or (route.is_direct and has_streams)
            }
        # A rail that the user has removed stays here, and so is not added again.
        for route in self._wanted:
            if route not in self._relayed and len(self._peer.rails) < MAX_RAILS:
                self._relayed[route] = self._add(self._url_of(map, route), route)
        self._most_routes = max(self._most_routes, sum(not r.is_direct for r in self._wanted))
        wanted = [self._relayed[route] for route in self._wanted if route in self._relayed]
        if any(rail.is_up for rail in wanted):
            for seed in self._seeds:
                if seed.attached_at is None and seed.failure:
                    self._scheduler.remove(seed)
        is_ready = all(rail.is_up or rail not in self._peer.rails for rail in wanted)
        self._retire_routes(map, is_ready and bool(wanted or direct_rate))

    def _retire_routes(self, map: Map, is_replaced: bool) -> None:
        """One that is cut stays to be seen as down, unless another has taken its place."""
        for route, rail in list(self._relayed.items()):
            has_room = sum(not other.is_direct for other in self._relayed) <= self._most_routes
            is_cut = rail.attached_at and not route.is_direct and routes.cuts_on(map, route)
            is_kept = (is_cut and has_room) or not is_replaced
            is_in_the_way = not rail.is_up and len(self._relayed) > MAX_RAILS // 4
            if route not in self._wanted and (is_in_the_way or not is_kept):
                self._scheduler.remove(self._relayed.pop(route))

    def _url_of(self, map: Map, route: Route) -> RailUrl:
        url = RailUrl("relay", map.label(route.hosts[-1]), self._destination(map)[2])
        url = url.given(via=",".join(map.label(id) for id in route.relays))
        return url.given(reserve="1") if route.is_reserve else url

    # ---- Rails in reserve ----

    def _review_spares(self, link: Link) -> None:
        direct = self._direct_parts(link)
        working = {
            route: rail
            for route, rail in self._relayed.items()
            if route in self._wanted and rail.is_up and not route.is_reserve
        }
        rates = [part.rate for part in direct.values()] + [self._wanted[r] for r in working]
        spares = {rail.id for rail, part in direct.items() if part.rate * MUCH_SLOWER < max(rates)}
        # A connection that has all the streams runs as it would with no relay.
        borrowed = sum(rail.is_up for rail in self._borrowed.values())
        if 0 < borrowed >= sum(part.is_stream and part.is_up for part in link.parts):
            spares = {rail.id for route, rail in working.items() if route.is_direct}
        if spares != self._scheduler.spares:
            is_telling = self._told_spares != self._scheduler.spares
            self._scheduler.keep_in_reserve(spares)
            if not is_telling:
                self._peer.spawn(self._tell_spares(), "question of the router")

    async def _tell_spares(self) -> None:
        while self._told_spares != (spares := self._scheduler.spares):
            with contextlib.suppress(OSError):
                await self._peer.ask("spares", rails=sorted(spares))
            self._told_spares = spares
        self._peer.session.on_news()

    # ---- Streams ----

    def _review_streams(self, map: Map, far: str) -> None:
        now, rails = asyncio.get_running_loop().time(), self._peer.rails
        is_shared = map.is_live and bool(map.rate(map.here, far))
        self._shared_until = (
            math.inf if is_shared else min(self._shared_until, now + _RESTART_SECONDS)
        )
        if is_shared and any(rail.is_up for rail in rails if rail not in self._named_streams):
            self._yielded += [rail.url for rail in self._named_streams if rail in rails]
            while self._named_streams:
                self._scheduler.remove(self._named_streams.pop())
        elif not self.shares_streams and self._yielded:
            self._named_streams = self._scheduler.add(self._yielded[: MAX_RAILS - len(rails)])
            self._yielded = []
        for url, rail in list(self._borrowed.items()):
            if rail not in rails or rail.failure or (rail.attached_at and not rail.is_up):
                self._scheduler.remove(self._borrowed.pop(url))
        for url in self._client.lendable.get(self._peer.id, ()) if is_shared else ():
            is_due = now - self._borrowed_at.get(url, -math.inf) >= _PAUSE_BETWEEN_LOANS
            if url not in self._borrowed and is_due and len(rails) < MAX_RAILS:
                route = Route((map.here, far), (map.here, far), is_reserve=False)
                self._borrowed[url] = self._add(rail_url.parse(url), route, url)
                self._borrowed_at[url] = now

    # ---- For errors ----

    def why_no_path(self) -> str:
        """Empty if the relays know of no cut on the way to the peer. Any thread may call it."""
        if (map := self._client.map) and (far := self._destination(map)[0]) in map.hosts:
            return map.why_unreached(far) if map.is_live else why_silent()
        places = [
            seed.url.place for seed in self._seeds if not rail_url.is_loopback(seed.url.place)
        ]
        is_met = self.far_host or self._peer.endpoint_id
        return self._client.why_not_reached(places[0]) if places and not is_met else ""
