"""An endpoint's dealings with relays: it follows the map, and asks for rails."""

import asyncio
import contextlib
import socket
from collections.abc import Callable, Sequence
from typing import NamedTuple

from aiotbrdma._control import handshake
from aiotbrdma._control.handshake import Identity
from aiotbrdma._control.routing.map import Map, read_host, this_host
from aiotbrdma._control.routing.routes import Route, choose
from aiotbrdma._errors import AuthenticationError
from aiotbrdma._rails import local_sockets, relay, sockets, tcp
from aiotbrdma._rails.relay import RelayedWire
from aiotbrdma._rails.url import RailUrl
from aiotbrdma._rails.wire import Fields, Refusal

# How a program of another host says, in its handshake, that it wants a rail forwarded.
FORWARD = "forward"
_LOOK_EVERY, _LOOK_AFTER_LOSS = 0.5, 0.05
_FIRST_SECONDS, _PATIENCE_SECONDS, _OPENING_SECONDS = 0.5, 1.0, 3.0


class Order(NamedTuple):
    """What a program asks of the first relay, and each relay of the next."""

    relays: Sequence[str]
    host: str
    port: int
    # The listener's, if the program has one in mind.
    address: str = ""
    service: str = relay.SERVICE
    # The connection that wants the cables. Empty for a rail in reserve.
    user: str = ""
    # A stream to borrow: its URL at the first relay, and the id of its rail at the second.
    stream: str = ""


def address_across(map: Map, far: str, port: int) -> RailUrl:
    """Where TCP reaches a neighbour."""
    ours, theirs = map.link(map.here, far).by_ip, map.link(far, map.here).by_ip
    if not ours or not theirs:
        raise ConnectionError(f"no link of IP joins {map.label(map.here)} and {map.label(far)}")
    zone = f"%{ours.name}" * theirs.address.startswith("fe80:")
    return RailUrl("tcp", theirs.address + zone, port).given(interface=ours.name)


class RelayClient:
    def __init__(self, identity: Identity) -> None:
        # None until this host has had a relay.
        self.map: Map | None = None
        # The streams that each connection could borrow now.
        self.lendable: dict[str, list[str]] = {}
        self._identity = identity
        self._watchers: set[Callable[[], object]] = set()
        self._task: asyncio.Task[None] | None = None
        self._watch_socket: socket.socket | None = None
        self._has_looked = asyncio.Event()

    # ---- The map ----

    def watch(self, on_change: Callable[[], object]) -> None:
        self._watchers.add(on_change)
        if not self._task or self._task.done():
            self._has_looked.clear()
            self._task = asyncio.create_task(self._run(), name="aiotbrdma watch on the relay")

    def unwatch(self, on_change: Callable[[], object]) -> None:
        self._watchers.discard(on_change)
        if not self._watchers and not (self.map and self.map.is_live):
            self.close()

    def close(self) -> list[asyncio.Task[None]]:
        """Returns the task that has yet to end."""
        task, self._task = self._task, None
        return [task] if task and task.cancel() else []

    async def first_look(self) -> None:
        if self._task and not self._has_looked.is_set():
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(_FIRST_SECONDS):
                    await self._has_looked.wait()

    async def _run(self) -> None:
        pause = _LOOK_EVERY
        while self._watchers:
            with contextlib.suppress(OSError), local_sockets.connect(local_sockets.RELAY) as sock:
                self._watch_socket = sock
                await local_sockets.send(sock, {"watch": True})
                while True:
                    self._take(await local_sockets.receive(sock))
                    pause = _LOOK_AFTER_LOSS
            if self.map and self.map.is_live:
                self._change(Map(self.map.here, self.map.hosts.values(), is_live=False), {})
            self._has_looked.set()
            await asyncio.sleep(pause)
            pause = min(1.2 * pause, _LOOK_EVERY)

    def _take(self, news: Fields) -> None:
        map = _map_of(news) if "hosts" in news else self.map
        try:
            lendable = {str(id): [str(url) for url in urls] for id, urls in news["lend"].items()}
        except (LookupError, TypeError, AttributeError):
            raise ConnectionError("the relay's map is malformed") from None
        self._change(map, lendable)

    def _change(self, map: Map | None, lendable: dict[str, list[str]]) -> None:
        self.map, self.lendable = map, lendable
        self._has_looked.set()
        for on_change in list(self._watchers):
            on_change()

    def why_not_reached(self, place: str) -> str:
        """Empty unless relays should lead to the host of this name or address, and do not."""
        if not (map := self.map) or not map.is_live:
            return why_silent() if map or local_sockets.is_relay_running() else ""
        if len(found := map.find(place)) == 1:
            return map.why_unreached(min(found))
        if found:
            return f"several hosts answer to {place}; give each relay its own --name"
        known = ", ".join(sorted(map.label(id) for id in map.reached))
        return f"the relays know no host {place}, only {known}"

    # ---- Rails ----

    async def open(self, map: Map, route: Route, order: Order, url: RailUrl) -> RelayedWire:
        async with asyncio.timeout(_OPENING_SECONDS):
            wire = RelayedWire(await self._reach(map, route.relays[0]), url, map.own_address())
            try:
                await local_sockets.send(wire.socket, order._asdict())
                if route.relays[0] == map.here:
                    await self._check_if_slow(wire.socket)
                await wire.hear_relay()
            except BaseException:
                wire.close()
                raise
        if not order.stream:
            wire.path = " > ".join(map.label(id) for id in route.hosts)
        return wire

    async def _check_if_slow(self, sock: socket.socket) -> None:
        """A relay that is frozen counts as dead, until it sends a map again."""
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_PATIENCE_SECONDS):
                return await sockets.ready(sock)
        watch_socket = self._watch_socket
        if not await read_map(_PATIENCE_SECONDS):
            if watch_socket and self.map and self.map.is_live:
                with contextlib.suppress(OSError):
                    watch_socket.shutdown(socket.SHUT_RDWR)
            raise ConnectionError(why_silent())
        return None

    async def ask_door(self, service: str, address: str, port: int, nbytes: int) -> bytes | None:
        """What an AnsweringDoor says, or None if relays do not lead to that address."""
        map = await read_map()
        if not map or len(found := map.find(address) & map.reached - {map.here}) != 1:
            return None
        for route in choose(map, min(found), 0):
            order = Order(route.relays, route.hosts[-1], port, address, service)
            url = RailUrl("relay", address, port)
            with contextlib.closing(await self.open(map, route, order, url)) as wire:
                return await wire.receive(nbytes)
        return None

    async def _reach(self, map: Map, first: str) -> socket.socket:
        if first == map.here:
            return local_sockets.connect(local_sockets.RELAY)
        url = address_across(map, first, map.hosts[first].port if first in map.hosts else 0)
        with contextlib.closing(await tcp.open_wire(url)) as wire:
            try:
                await handshake.knock(wire, self._identity, FORWARD)
            except (AuthenticationError, Refusal) as error:
                raise ConnectionError(
                    f"this host's relay has stopped, and {map.label(first)}'s refuses: {error}"
                ) from None
            return sockets.adopt(wire.socket.dup())


def _map_of(news: Fields) -> Map:
    try:
        return Map(this_host(), map(read_host, news["hosts"]))
    except (LookupError, TypeError):
        raise ConnectionError("the relay's map is malformed") from None


def why_silent() -> str:
    """Of this host's relay."""
    if (pid := local_sockets.relay_pid()) is None:
        return "no relay runs on this host"
    return f"the relay of this host, process {pid}, does not answer"


async def read_map(seconds: float = _OPENING_SECONDS) -> Map | None:
    """Once. None if no relay runs on this host, or it does not answer."""
    with contextlib.suppress(OSError), local_sockets.connect(local_sockets.RELAY) as sock:
        async with asyncio.timeout(seconds):
            await local_sockets.send(sock, {"watch": True})
            return _map_of(await local_sockets.receive(sock))
    return None
