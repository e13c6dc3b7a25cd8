"""The connection manager behind our librdmacm: it brings two programs' ids together, over the
connection between their devices. docs/protocol.md has the exchange."""

import asyncio
import enum
import errno
import functools
import itertools
import logging
import secrets
import socket
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from aiotbrdma._control.peer import Peer
from aiotbrdma._control.table import ConnectionTable
from aiotbrdma._engine import packets
from aiotbrdma._engine.packets import Address, Event, Packet, Request
from aiotbrdma._errors import RdmaError, explain
from aiotbrdma._rails.url import DEFAULT_PORT
from aiotbrdma.verbs._setup import ports
from aiotbrdma.verbs._setup.resolver import GidResolver

logger = logging.getLogger("aiotbrdma")

MOST_UNANSWERED = 4096
_TOPIC = "cm"
_MOST_IN_FLIGHT = 64
_ANSWER_SECONDS, _TIMEWAIT_SECONDS, _INTRODUCTION_SECONDS = 60.0, 1.0, 0.5
# InfiniBand's reasons for a rejection, and for the refusal of a datagram service.
_NO_RESOURCES, _GAVE_UP, _NO_LISTENER, _BY_THE_PROGRAM = 3, 4, 8, 28
_FOR_DATAGRAMS = {_NO_LISTENER: 1, _BY_THE_PROGRAM: 2}
_DATAGRAM_SPACES = (0x111, 0x2)
_NO_TERMS = bytes(packets.TERMS_BYTES)
# The program numbers its own ids from 1.
_FIRST_PASSIVE_NUMBER = 1 << 63


class State(enum.Enum):
    BOUND = enum.auto()
    LISTENING = enum.auto()
    REQUEST_SENT = enum.auto()
    REQUEST_RECEIVED = enum.auto()
    REPLY_SENT = enum.auto()
    REPLY_RECEIVED = enum.auto()
    ESTABLISHED = enum.auto()
    DISCONNECT_SENT = enum.auto()
    DISCONNECT_RECEIVED = enum.auto()
    ENDED = enum.auto()


_CONNECTING = (State.REQUEST_SENT, State.REQUEST_RECEIVED, State.REPLY_SENT, State.REPLY_RECEIVED)


class Key(NamedTuple):
    """Names one end of an exchange."""

    gid: bytes
    token: int
    is_active: bool


@dataclass
class Id:
    number: int
    state: State
    space: int
    port: ports.Port | None = None
    key: Key | None = None
    # What it waits for: the search for its listener, or a deadline.
    waits: list[asyncio.Task[None] | asyncio.TimerHandle] = field(default_factory=list)


def _refuse_unless(is_allowed: object) -> None:
    if not is_allowed:
        raise OSError(errno.EINVAL, "the id is in no state for that")


class ConnectionManager:
    def __init__(
        self, table: ConnectionTable, resolver: GidResolver, report: Callable[[Packet], None]
    ) -> None:
        self._table, self._resolver, self._report = table, resolver, report
        self._ids: dict[int, Id] = {}
        self._exchanges: dict[Key, Id] = {}
        # Requests count until the program answers them, even if their sender has given up.
        self._unanswered: set[int] = set()
        self._numbers = itertools.count(_FIRST_PASSIVE_NUMBER)
        self._turns: dict[Peer, asyncio.Semaphore] = {}
        self.unsent: set[asyncio.Task[None]] = set()
        table.services.append(self._serve)
        for connection in table.peers.values():
            self._serve(connection)

    def close(self) -> None:
        for id in list(self._ids.values()):
            self._forget(id)

    # ---- The program's calls ----

    def call(self, packet: Packet) -> None:
        """Carries it out, or raises OSError. It never waits for the peer."""
        if packet.kind == Request.BIND:
            space = packets.port_space(packet.terms)
            port = ports.Port(packet.local, space, ipv6_only=bool(packet.status))
            self._ids[packet.id] = Id(packet.id, State.BOUND, space, port)
            packet.local = port.address
            return
        if packet.kind == Request.SOURCE:
            packet.local = ports.source_by_relay(packet.remote)
            return
        _refuse_unless(packet.id in self._ids)
        self._unanswered.discard(packet.id)
        id = self._ids[packet.id]
        match packet.kind, id.state:
            case Request.LISTEN, State.BOUND | State.LISTENING if id.port:
                id.port.listen(self._resolver.gid, self._resolver.tcp_port)
                id.state = State.LISTENING
            case Request.CONNECT, State.BOUND:
                self._enter(id, State.REQUEST_SENT)
                id.waits.append(asyncio.create_task(self._request(id, packet)))
            case Request.ACCEPT, State.REQUEST_RECEIVED:
                self._say(id.key, "reply", packet.terms)
                self._enter(id, State.ENDED if id.space in _DATAGRAM_SPACES else State.REPLY_SENT)
            case Request.REJECT, state if state in _CONNECTING:
                self._reject(id, _BY_THE_PROGRAM, packet.terms)
            case Request.ESTABLISH, State.REPLY_RECEIVED:
                self._say(id.key, "ready")
                self._enter(id, State.ESTABLISHED)
            case Request.DISCONNECT, State.ESTABLISHED | State.REPLY_SENT:
                self._say(id.key, "disconnect")
                self._enter(id, State.DISCONNECT_SENT)
            case Request.DISCONNECT, State.DISCONNECT_RECEIVED:
                self._say(id.key, "disconnect")
                self._part(id)
            case Request.DISCONNECT, state:
                _refuse_unless(id.key and state in (State.DISCONNECT_SENT, State.ENDED))
            case Request.DESTROY, _:
                self._destroy(id)
            case _:
                _refuse_unless(False)

    async def _request(self, id: Id, packet: Packet) -> None:
        remote = packet.remote
        try:
            async with asyncio.timeout(self._table.peer_timeout):
                gid, place = await ports.find_listener(remote, id.space, self._table.watch)
        except ConnectionRefusedError:
            self._end_as_rejected(id, _NO_LISTENER)
            return
        except OSError as error:
            cause = explain(error) if error.errno else "no answer"
            where = f"{remote.host} on UDP port {DEFAULT_PORT}"
            logger.warning(
                "cannot ask %s who listens: %s; is that host up, and no firewall between?",
                where,
                cause,
            )
            self._end(id, Event.UNREACHABLE, -(error.errno or errno.ETIMEDOUT))
            return
        if not await asyncio.shield(self._resolver.want_at(gid, place if place.port else None)):
            self._end(id, Event.UNREACHABLE, -errno.ETIMEDOUT)
            return
        id.key = Key(gid, secrets.randbits(63), is_active=True)
        self._exchanges[id.key] = id
        self._say(id.key, "request", packet.terms, addresses=bytes(packet.local) + bytes(remote))

    def _destroy(self, id: Id) -> None:
        if id.state in _CONNECTING:
            self._reject(id, _GAVE_UP if id.state == State.REQUEST_SENT else _BY_THE_PROGRAM)
        elif id.state in (State.ESTABLISHED, State.DISCONNECT_RECEIVED):
            self._say(id.key, "disconnect")
        self._forget(id)

    def _forget(self, id: Id) -> None:
        self._enter(id, State.ENDED)
        del self._ids[id.number]
        self._unanswered.discard(id.number)
        if id.port:
            id.port.close()

    # ---- States ----

    def _enter(self, id: Id, state: State) -> None:
        while id.waits:
            id.waits.pop().cancel()
        id.state = state
        if state == State.ENDED and id.key:
            self._exchanges.pop(id.key, None)
        elif state in (State.REQUEST_SENT, State.REPLY_SENT):
            self._after(_ANSWER_SECONDS + 2 * self._table.peer_timeout, id, self._give_up)
        elif state == State.DISCONNECT_SENT:
            self._after(self._table.peer_timeout, id, self._lose)

    def _after(self, seconds: float, id: Id, action: Callable[[Id], None]) -> None:
        id.waits.append(self._resolver.loop.call_later(min(seconds, 1e6), action, id))

    def _tell(self, id: Id, event: Event, status: int = 0, **more: Any) -> None:
        self._report(Packet(0, event, status, id.number, gid=id.key.gid if id.key else b"", **more))

    def _end(self, id: Id, event: Event, status: int, terms: bytes = _NO_TERMS) -> None:
        # As in the kernel, a request that was given up shows only when accepting it fails.
        is_silent = id.state == State.REQUEST_RECEIVED
        self._enter(id, State.ENDED)
        if not is_silent:
            self._tell(id, event, status, terms=terms)

    def _end_as_rejected(self, id: Id, reason: int, terms: bytes = _NO_TERMS) -> None:
        status = _FOR_DATAGRAMS.get(reason, reason) if id.space in _DATAGRAM_SPACES else reason
        self._end(id, Event.REJECTED, status, terms)

    def _reject(self, id: Id, reason: int, terms: bytes = _NO_TERMS) -> None:
        self._say(id.key, "reject", terms, reason)
        self._enter(id, State.ENDED)

    def _give_up(self, id: Id) -> None:
        self._reject(id, _GAVE_UP)
        self._tell(id, Event.UNREACHABLE, -errno.ETIMEDOUT)

    def _part(self, id: Id) -> None:
        self._enter(id, State.ENDED)
        self._after(_TIMEWAIT_SECONDS, id, lambda id: self._tell(id, Event.TIMEWAIT_EXIT))

    def _lose(self, id: Id) -> None:
        """The peer will say no more."""
        if id.state == State.REQUEST_SENT:
            self._end(id, Event.UNREACHABLE, -errno.ETIMEDOUT)
        elif id.state in _CONNECTING:
            self._end_as_rejected(id, _GAVE_UP)
        else:
            self._take_disconnect(id)

    def _take_disconnect(self, id: Id) -> None:
        if id.state == State.DISCONNECT_SENT:
            self._part(id)
        elif id.state == State.ESTABLISHED:
            self._enter(id, State.DISCONNECT_RECEIVED)
        else:
            return
        self._tell(id, Event.DISCONNECTED)

    # ---- The peer ----

    def _say(
        self,
        key: Key | None,
        step: str,
        terms: bytes = _NO_TERMS,
        reason: int = 0,
        addresses: bytes = b"",
    ) -> None:
        if not key:
            return
        if not (connection := self._resolver.connection_to(key.gid)):
            self._resolver.loop.call_soon(self._lose_all, lambda other: other == key)
            return
        fields = {"step": step, "terms": terms, "reason": reason, "addresses": addresses}
        task = connection.spawn(self._send(connection, key, fields), "connection manager")
        self.unsent.add(task)
        task.add_done_callback(self.unsent.discard)

    async def _send(self, connection: Peer, key: Key, fields: dict[str, Any]) -> None:
        async with self._turns[connection]:
            try:
                await connection.ask(_TOPIC, token=key.token, active=key.is_active, **fields)
            except (OSError, RdmaError):
                self._lose_all(lambda other: other == key)

    def _lose_all(self, is_lost: Callable[[Key], bool]) -> None:
        for id in [id for key, id in self._exchanges.items() if is_lost(key)]:
            self._lose(id)

    def _serve(self, connection: Peer) -> None:
        def end() -> None:
            del self._turns[connection]
            self._lose_all(lambda key: not self._resolver.connection_to(key.gid))

        self._turns[connection] = asyncio.Semaphore(_MOST_IN_FLIGHT)
        connection.on_close(end)
        kinds = {"step": str, "token": int, "active": bool, "reason": int}
        hear = functools.partial(self._hear, connection)
        connection.serve(_TOPIC, hear, terms=bytes, addresses=bytes, **kinds)

    async def _hear(self, connection: Peer, token: int, active: bool, **message: Any) -> None:
        # Its request may have overtaken the answer that introduces its device.
        if not self._resolver.gid_at(connection):
            await asyncio.sleep(_INTRODUCTION_SECONDS)
        if not (gid := self._resolver.gid_at(connection)):
            raise ConnectionError("this connection leads to no device")
        self.take(Key(gid, token, not active), **message)

    def take(self, key: Key, step: str, terms: bytes, reason: int, addresses: bytes) -> None:
        """What does not fit the state has crossed a message of ours, and is ignored."""
        if len(terms) != packets.TERMS_BYTES or not 0 <= reason < 1 << 16 or key.token >> 63:
            raise ConnectionError("the message is malformed")
        if not (id := self._exchanges.get(key)):
            if step == "request" and not key.is_active:
                self._take_request(key, terms, addresses)
            return
        match step, id.state:
            case "reply", State.REQUEST_SENT:
                is_done = id.space in _DATAGRAM_SPACES
                self._enter(id, State.ENDED if is_done else State.REPLY_RECEIVED)
                self._tell(id, Event.CONNECT_RESPONSE, terms=terms)
            case "ready", State.REPLY_SENT:
                self._enter(id, State.ESTABLISHED)
                self._tell(id, Event.ESTABLISHED)
            case "reject", state if state in _CONNECTING:
                self._end_as_rejected(id, reason or _BY_THE_PROGRAM, terms)
            case "reject" | "disconnect", _:
                self._lose(id)

    def _take_request(self, key: Key, terms: bytes, addresses: bytes) -> None:
        if len(addresses) != 2 * packets.ADDRESS_BYTES:
            raise ConnectionError("the request is malformed")
        halves = addresses[: packets.ADDRESS_BYTES], addresses[packets.ADDRESS_BYTES :]
        remote, local = (Address.unpack(half)._replace(scope=0) for half in halves)
        if {remote.family, local.family} - {socket.AF_INET, socket.AF_INET6}:
            raise ConnectionError("the request's addresses are not of IP")
        space = packets.port_space(terms)
        listeners = (id for id in self._ids.values() if id.port and id.port.takes(local, space))
        if len(self.unsent) >= MOST_UNANSWERED:
            raise ConnectionError("too many answers wait to leave")
        if not (listener := next(listeners, None)):
            self._say(key, "reject", reason=_NO_LISTENER)
        elif len(self._unanswered) >= MOST_UNANSWERED:
            self._say(key, "reject", reason=_NO_RESOURCES)
        else:
            id = Id(next(self._numbers), State.REQUEST_RECEIVED, space, None, key)
            self._ids[id.number] = self._exchanges[key] = id
            self._unanswered.add(id.number)
            ends = {"local": local, "remote": remote}
            self._tell(id, Event.CONNECT_REQUEST, 0, listener=listener.number, terms=terms, **ends)
