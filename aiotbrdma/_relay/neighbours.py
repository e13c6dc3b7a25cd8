"""Meeting the relays at the other ends of the links. Each link has a connection of its own, which
the relay with the lower id dials. If that has not, the other tries, and so learns why."""

import asyncio
import logging
import time
from collections.abc import Callable
from typing import Any

from aiotbrdma._api.connection import connection_of
from aiotbrdma._api.endpoint import Endpoint
from aiotbrdma._control.discovery.beacon import Beacon
from aiotbrdma._control.discovery.interfaces import Interface
from aiotbrdma._control.peer import Peer
from aiotbrdma._control.server import Server
from aiotbrdma._errors import AuthenticationError, ConnectError, RdmaError, explain
from aiotbrdma._rails.tcp import TcpAcceptor
from aiotbrdma._rails.url import RailUrl
from aiotbrdma._rails.wire import Fields
from aiotbrdma._relay.addresses import PORT_NUMBERS
from aiotbrdma._relay.links import Link, Port
from aiotbrdma._relay.records import (
    MAX_LINKS,
    MAX_STRANGERS,
    End,
    LinkRecord,
    Record,
    Stranger,
    read_record,
)

logger = logging.getLogger("aiotbrdma")

_KEY = b"aiotbrdma relays"
_DIAL_SECONDS, _GREETING_SECONDS, _PAUSE_AFTER_REFUSAL = 1.0, 5.0, 30.0
# An IPv6 link-local address is the steadier one, so it gets a head start.
_HEAD_START = 0.05
# How long the lower id has for dialling, and after how much silence a stranger is forgotten.
_PATIENCE_SECONDS, _MEMORY_SECONDS = 2.0, 5.0


class Neighbours:
    def __init__(
        self,
        endpoint: Endpoint,
        server: Server,
        own: Callable[[], Record],
        on_link: Callable[[Peer], object],
    ) -> None:
        self._table, self._registry = endpoint._table, endpoint._registry
        self._server, self._own, self._on_link = server, own, on_link
        self.ports: dict[int, Port] = {}
        self.links: dict[tuple[int, End], Link] = {}
        self.dials: dict[tuple[str, RailUrl], asyncio.Task[None]] = {}
        # By endpoint and interface, with when each was last heard.
        self._strangers: dict[tuple[str, str], tuple[Stranger, float]] = {}
        self._usable: list[Interface] = []
        acceptor = server.acceptors[0]
        assert isinstance(acceptor, TcpAcceptor)
        self._acceptor, self._tcp_port = acceptor, acceptor.url.port or 0
        id = bytes.fromhex(self._table.identity.id)
        self._beacon = Beacon([_KEY], id, self._port_for, self._hear_of)
        self._table.services.append(self._serve)

    @property
    def has_all_interfaces(self) -> bool:
        return {i.name for i in self._usable} <= {port.interface for port in self.ports.values()}

    def strangers(self) -> tuple[Stranger, ...]:
        self._strangers = {
            key: (stranger, heard_at)
            for key, (stranger, heard_at) in self._strangers.items()
            if time.monotonic() - heard_at < _MEMORY_SECONDS and not self._is_linked(*key)
        }
        return tuple(stranger for stranger, _ in self._strangers.values())

    def close(self) -> None:
        self._beacon.close()
        for task in self.dials.values():
            task.cancel()
        self.drop(lambda link: True)

    def drop(self, is_gone: Callable[[Link], bool]) -> None:
        for key in [key for key, link in self.links.items() if is_gone(link)]:
            self.links.pop(key).close()

    def announce(self, interfaces: list[Interface], *, asks: bool) -> None:
        self._usable = [interface for interface in interfaces if interface.is_usable]
        self._acceptor.bind_to_each((i.name, str(a.ip)) for i in self._usable for a in i.addresses)
        self._beacon.announce(self._tcp_port, self._usable)
        if asks:
            self._beacon.ask(_KEY, self._usable)

    def learn(self, host: Record, *, inherits: bool) -> None:
        """After a restart, a link to a host whose relay is dead is known from its last record."""
        for port, far, _, is_up, _ in host.links:
            if far.host != self._own().id or far.port not in self.ports:
                continue
            end = End(host.id, port)
            if link := self.links.get((far.port, end)):
                link.learn(host)
            elif inherits and is_up and len(self.links) < MAX_LINKS:
                self.links[far.port, end] = Link(self.ports[far.port], end, host)

    # ---- Dialling ----

    def _port_for(self, interface: str, asker: object) -> int | None:
        return self._tcp_port if any(i.name == interface for i in self._usable) else None

    def _is_linked(self, endpoint_id: str | None, interface: str | None) -> bool:
        return any(
            link.peer and link.peer.endpoint_id == endpoint_id and link.is_heard
            for link in self.links.values()
            if link.port.interface == interface
        )

    def _hear_of(self, key: bytes, id: bytes, url: RailUrl) -> None:
        interface, dial = url.option("interface") or "", (id.hex(), url)
        if key != _KEY or not self._port_for(interface, None):
            return
        if known := self._strangers.get((id.hex(), interface)):
            self._strangers[id.hex(), interface] = known[0], time.monotonic()
        is_new = dial not in self.dials and not self._is_linked(id.hex(), interface)
        if is_new and len(self.dials) < MAX_LINKS:
            self.dials[dial] = task = asyncio.create_task(self._dial(url, id.hex()))
            task.add_done_callback(lambda _: self.dials.pop(dial))

    async def _dial(self, url: RailUrl, endpoint_id: str) -> None:
        interface = url.option("interface") or ""
        if endpoint_id < self._table.identity.id:
            await asyncio.sleep(_PATIENCE_SECONDS)
        if ":" not in url.place:
            await asyncio.sleep(_HEAD_START)
            rivals = [
                task
                for (id, other), task in self.dials.items()
                if id == endpoint_id and ":" in other.place and other.options == url.options
            ]
            if rivals:
                await asyncio.wait(rivals, timeout=_DIAL_SECONDS)
        if self._is_linked(endpoint_id, interface):
            return
        try:
            with self._table.initiating([url]) as peer:
                await peer.scheduler.wait_for(peer.rails, _DIAL_SECONDS)
                async with asyncio.timeout(_GREETING_SECONDS):
                    self._welcome(peer, (await peer.ask("relay", **self._hello(peer))).get("host"))
        except (OSError, RdmaError) as error:
            is_silent = isinstance(error, ConnectError | TimeoutError)
            level = logging.INFO if is_silent else logging.WARNING
            logger.log(level, "not using the relay at %s: %s", url, explain(error))
            self._note_stranger(endpoint_id, url, error)
            if isinstance(error, AuthenticationError):
                await asyncio.sleep(_PAUSE_AFTER_REFUSAL)

    def _note_stranger(self, endpoint_id: str, url: RailUrl, error: Exception) -> None:
        """Silence at one of its addresses does not outweigh an answer at another."""
        key = endpoint_id, url.option("interface") or ""
        has_other_secret = isinstance(error, AuthenticationError)
        is_silent = isinstance(error, ConnectError | TimeoutError) and "version" not in str(error)
        refusal = "" if is_silent or has_other_secret else explain(error)
        stranger = Stranger(key[1], url.place.partition("%")[0], has_other_secret, refusal[:255])
        is_known = key in self._strangers
        if (is_known and not is_silent) or (not is_known and len(self._strangers) < MAX_STRANGERS):
            self._strangers[key] = stranger, time.monotonic()

    # ---- Answering ----

    async def accept(self) -> None:
        loop = asyncio.get_running_loop()
        while True:
            loop.call_later(_GREETING_SECONDS, self._drop_if_stranger, await self._server.accept())

    def _drop_if_stranger(self, peer: Peer) -> None:
        if all(link.peer is not peer for link in self.links.values()):
            peer.abort()

    def _serve(self, peer: Peer) -> None:
        async def answer(host: list[Any]) -> Fields:
            self._welcome(peer, host)
            return self._hello(peer)

        peer.serve("relay", answer, host=list)

    # ---- Both ----

    def _port_of(self, peer: Peer) -> Port:
        """A cable that returns under another name gets the number that it had, if that is free."""
        if not peer.rails or not (interface := peer.rails[0].url.option("interface")):
            raise ConnectionError("a relay must be reached by one of its links")
        for port in self.ports.values():
            port.look()
            if port.interface == interface:
                return port
        free = [number for number in PORT_NUMBERS if number not in self.ports]
        gone = [number for number, port in self.ports.items() if not port.index]
        if not gone + free:
            raise ConnectionError(f"a relay uses at most {len(PORT_NUMBERS)} interfaces")
        number = (gone + free)[0]
        self.drop(lambda link: link.port.number == number)
        self.ports[number] = Port(number, interface)
        return self.ports[number]

    def _hello(self, peer: Peer) -> Fields:
        """A record with this one link, whose far end is not yet known."""
        port = self._port_of(peer)
        link = LinkRecord(port.number, End("0" * 12, 1), peer.rails[0].local_host, False, False)
        return {"host": self._own()._replace(ports=(port.record,), links=(link,))}

    def _welcome(self, peer: Peer, hello: object) -> None:
        host, port = read_record(hello), self._port_of(peer)
        if host.id == self._own().id or len(host.links) != 1:
            raise ConnectionError("that is no other host's relay")
        if any(link.peer is peer for link in self.links.values()):
            raise ConnectionError("the relay has said who it is already")
        key = port.number, End(host.id, host.links[0].port)
        # What was on this port and is silent has been recabled, or has rebooted.
        kept = self.links.get(key)
        self.drop(
            lambda old: old is not kept and old.port is port and not old.is_up and not old.is_heard
        )
        if not kept and len(self.links) >= MAX_LINKS:
            raise ConnectionError(f"a relay has at most {MAX_LINKS} links")
        link = self.links.setdefault(key, Link(port, key[1], host))
        link.close()
        link.learn(host)
        link.address = peer.rails[0].local_host.partition("%")[0]
        link.peer, link.connection = peer, connection_of(peer, self._registry)
        self._on_link(peer)
