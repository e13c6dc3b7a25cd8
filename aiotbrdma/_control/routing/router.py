"""The task that finds the peer on the relays' map, and reviews its rails as the map changes."""

from __future__ import annotations

import asyncio
import contextlib
import functools
import socket
from collections.abc import Callable
from typing import TYPE_CHECKING

from aiotbrdma._control.routing import routes
from aiotbrdma._control.routing.client import Order, why_silent
from aiotbrdma._control.routing.map import Map, this_host
from aiotbrdma._control.routing.relayed import RelayedRails
from aiotbrdma._control.routing.routes import Route
from aiotbrdma._control.routing.streams import SharedStreams
from aiotbrdma._errors import RdmaError, printable
from aiotbrdma._rails import tcp
from aiotbrdma._rails import url as rail_url
from aiotbrdma._rails.rail import Rail
from aiotbrdma._rails.url import RailUrl
from aiotbrdma._rails.wire import Fields, FinalRefusal, Wire

if TYPE_CHECKING:
    from aiotbrdma._control.peer import Peer

_SETTLING_SECONDS = 1.0


class Router:
    """Only the end that called `connect` starts it. The other answers its questions."""

    def __init__(self, peer: Peer) -> None:
        self._peer, self._scheduler, self._client = peer, peer.scheduler, peer.table.relays
        # The peer's host, once the peer has said it, and the address and port of its listener.
        self.far_host, self._door = "", ("", 0)
        self._seeds: list[Rail] = []
        self._places: dict[str, RailUrl] = {}
        self._relayed = RelayedRails(peer, self._add)
        self._streams = SharedStreams(peer, self._add)
        self._is_settled = True
        peer.serve("host", self._answer_host, host=str)

    @property
    def shares_streams(self) -> bool:
        """Whether the streams to the peer's host are the relays', and not to be opened here."""
        return self._streams.are_shared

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

    def _watch(self, on_change: Callable[[], object]) -> None:
        self._client.watch(on_change)
        self._peer.on_close(lambda: self._client.unwatch(on_change))

    # ---- The task ----

    def start(self, seeds: list[Rail]) -> None:
        """Without seeds the user has named the rails, and only their streams are shared."""
        self._seeds, self._places = seeds, {seed.url.place: seed.url for seed in seeds}
        self._streams.named = [rail for rail in self._peer.rails if rail.url.kind == "tb"]
        if self._streams.named or not all(rail_url.is_loopback(seed.url.place) for seed in seeds):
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
            await self._scheduler.until_changed(self._state, state, self._streams.pause)
        self._is_settled = True
        self._peer.session.on_news()

    def _state(self) -> object:
        rails = [(rail, rail.is_up, bool(rail.failure)) for rail in self._peer.rails]
        news = self._client.map, self._client.lendable.get(self._peer.id)
        return rails, news, self.far_host, len(self._places), self._relayed.told_spares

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
        borrowed = self._streams.borrowed.values()
        if far in map.hosts and far != map.here and port:
            self._relayed.review(map, far, port, self._seeds, sum(rail.is_up for rail in borrowed))
        elif far == map.here and not self.far_host:
            self._reach_own_name(port)
        self._streams.review(map, far if port else "")
        awaited = [*self._relayed.wanted, *self._streams.borrowed.values()]
        self._is_settled = (
            bool(self.far_host)
            and self._relayed.told_spares == self._scheduler.spares
            and all(rail.is_up or rail.failure for rail in awaited)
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
