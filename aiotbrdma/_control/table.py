"""An endpoint's connections, and the decision which one an arriving rail belongs to."""

from __future__ import annotations

import asyncio
import contextlib
import functools
import os
import socket
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from aiotbrdma import _settings
from aiotbrdma._control.discovery import offers
from aiotbrdma._control.discovery.finder import find_rails
from aiotbrdma._control.discovery.interfaces import InterfaceFilter
from aiotbrdma._control.handshake import (
    MAX_TEXT_LETTERS,
    Identity,
    Reception,
    Request,
    Verdict,
    new_id,
)
from aiotbrdma._control.peer import Peer
from aiotbrdma._control.policy import DefaultPolicy, Policy
from aiotbrdma._control.routing.client import RelayClient
from aiotbrdma._control.secret import Secret
from aiotbrdma._control.status import Reporter
from aiotbrdma._engine.engine import Engine
from aiotbrdma._engine.native import Library
from aiotbrdma._engine.rails import NO_OPENSSL, can_encrypt
from aiotbrdma._errors import ConnectError, explain
from aiotbrdma._rails import kinds, stream_pairing, tb, verbs
from aiotbrdma._rails import url as rail_url
from aiotbrdma._rails.stream import Streams
from aiotbrdma._rails.url import RailUrl
from aiotbrdma._rails.wire import Acceptor, Code, Fields, Refusal, Wire

if TYPE_CHECKING:
    from aiotbrdma._control.server import Server

_REMEMBERED_ENDINGS = 4096
_GOODBYE_SECONDS = 0.6


class ConnectionTable:
    """Also holds what all of them share. It takes the arguments of `Endpoint`."""

    def __init__(
        self,
        name: str | None = None,
        secret: bytes | str | None = None,
        encrypt: bool = False,
        peer_timeout: float = 10.0,
        scheduler: Policy | None = None,
        interfaces: str | Sequence[str] | None = None,
        library: Library | None = None,
    ) -> None:
        name = f"{socket.gethostname()}:{os.getpid()}" if name is None else name
        if not isinstance(name, str) or len(name) > MAX_TEXT_LETTERS or not name.isprintable():
            raise ValueError(f"name must be a str of at most {MAX_TEXT_LETTERS} printable letters")
        if not peer_timeout > 0:
            raise ValueError(f"peer_timeout must be a positive time in seconds, not {peer_timeout}")
        if scheduler is not None and not callable(getattr(scheduler, "plan", None)):
            raise TypeError("scheduler must have a method plan(rails); see aiotbrdma.Policy")
        if (encrypt := _settings.encrypt() or bool(encrypt)) and not can_encrypt():
            raise RuntimeError(f"cannot encrypt: {NO_OPENSSL}")
        self.identity = Identity(name, Secret(secret), encrypt)
        self.peer_timeout, self.interfaces = min(peer_timeout, 1e9), InterfaceFilter(interfaces)
        self.policy = DefaultPolicy() if scheduler is None else scheduler
        self.engine, self.streams, self.is_closing = Engine(library), Streams(), False
        self._reporter: Reporter | None = None
        self.relays = RelayClient(self.identity)
        # By id and by role, since an endpoint may connect to itself.
        self.peers: dict[tuple[str, bool], Peer] = {}
        self.servers: list[Server] = []
        # Each is called with every new peer, to serve its topics there.
        self.services: list[Callable[[Peer], object]] = []
        # A slow rail of a connection that is over must not found it again.
        self._ended: deque[str] = deque(maxlen=_REMEMBERED_ENDINGS)

    @property
    def acceptors(self) -> list[Acceptor]:
        return [acceptor for server in self.servers for acceptor in server.acceptors]

    def live_peers(self) -> list[Peer]:
        peers = list(self.peers.values())
        return [peer for peer in peers if peer.session.native and not peer.session.has_ended()]

    def enter_loop(self) -> None:
        self.engine.bind_to_running_loop()
        if self.is_closing:
            raise RuntimeError("the endpoint is closed")
        if not self._reporter:
            self._reporter = Reporter(self)

    def _new_peer(self, id: str, *, founder: bool) -> Peer:
        peer = self.peers[id, founder] = Peer(self, id, founder=founder)
        peer.on_close(lambda: self._ended.append(self.peers.pop((id, founder)).id))
        peer.serve("ping", lambda: asyncio.sleep(0))
        peer.serve(offers.TOPIC, functools.partial(offers.make, self))
        answer_for_streams = functools.partial(self._answer_for_streams, peer)
        peer.serve(stream_pairing.TOPIC, answer_for_streams, **stream_pairing.QUESTION)
        peer.serve("verbs", lambda **asked: verbs.answer(self.acceptors, **asked), **verbs.QUESTION)
        for service in self.services:
            service(peer)
        return peer

    async def _answer_for_streams(self, peer: Peer, rail: str, **asked: Any) -> Fields:
        peer.scheduler.free_streams_for(rail)
        return await peer.streams.answer(tb.streams_of(self.acceptors), **asked)

    async def connect(self, urls: Sequence[str], timeout: float | None) -> Peer:
        if not urls:
            raise ValueError("name a host, or rails such as 'shm://demo' or 'tcp://10.0.0.1:7471'")
        parsed = [rail_url.parse_either(url) for url in urls]
        if not any(map(kinds.stands_alone, parsed)):
            raise ConnectError(
                f"{', '.join(map(str, parsed))} cannot come up alone; add a tcp:// rail, however "
                "slow. Writing to a stream that the peer has not opened can hang the cable, and "
                "that rail confirms it. Or start the listener first, and vouch for it with "
                "?peer_open=1 on a tb:// URL"
            )
        with self.founding(parsed) as peer:
            given = zip(urls, peer.rails, strict=True)
            seeds = [rail for url, rail in given if rail_url.is_address(url)]
            peer.router.start(seeds)
            await peer.scheduler.wait_for(peer.rails, timeout)
            await (find_rails(peer, seeds) if seeds else peer.router.settle())
        return peer

    async def reach(self, urls: Sequence[RailUrl], timeout: float | None) -> Peer:
        """Connects by these rails, or else through relays to their hosts. It finds no others."""
        with self.founding(urls) as peer:
            peer.router.start([rail for rail in peer.rails if rail.url.kind == "tcp"])
            await peer.scheduler.wait_for(peer.rails, timeout)
        return peer

    @contextlib.contextmanager
    def founding(self, urls: Sequence[RailUrl]) -> Iterator[Peer]:
        """A new connection, whose rails are being dialled. An exception aborts it."""
        self.enter_loop()
        peer = self._new_peer(new_id(), founder=True)
        try:
            peer.scheduler.add(urls)
            yield peer
        except BaseException:
            peer.abort()
            raise

    def admit(
        self, wire: Wire, reception: Reception, request: Request, if_new: Refusal | None
    ) -> Peer | None:
        """Answers an authenticated request. Returns the peer if the rail founded a connection.

        `if_new` refuses a rail that would found one.
        """
        peer = known = self.peers.get((request.connection, not request.founder))
        refusal: Refusal | None = Refusal(
            "the endpoint there is not this connection's peer", code=Code.UNKNOWN_CONNECTION
        )
        if not request.rail:
            refusal = Refusal(wire.url.option("interface") or "", code=Code.PROBE)
        elif peer is None:
            may_found = request.founding and request.founder and not self.is_closing
            refusal = if_new if may_found and request.connection not in self._ended else refusal
        elif not peer.session.has_ended() and peer.endpoint_id == reception.peer_id:
            refusal = peer.scheduler.refusal(request.rail)
        agreement = reception.answer(self._verdict(wire, request, refusal))
        if agreement.verdict.refusal:
            return None
        if peer is None:
            peer = self._new_peer(request.connection, founder=False)
            peer.session.peer, peer.endpoint_id = request.name, reception.peer_id
        if request.path:
            wire.url, wire.path = replace(wire.url, kind="relay", options=()), request.path
        # The peer has been welcomed. If descriptors have run out, it must be able to redial.
        with contextlib.suppress(OSError):
            peer.scheduler.admit(request, wire, agreement)
        return None if known else peer

    def _verdict(self, wire: Wire, request: Request, refusal: Refusal | None) -> Verdict:
        name = self.identity.name
        encrypt = (request.encrypt or self.identity.encrypt) and not wire.is_local
        if refusal:
            return Verdict(name, str(refusal.code), str(refusal))
        if encrypt and not can_encrypt():
            reason = f"the peer cannot encrypt, since there {NO_OPENSSL}"
            return Verdict(name, str(Code.REFUSED), reason)
        try:
            description = wire.describe(self.engine.rails)
            wire.learn(request.description)
        except OSError as error:
            return Verdict(name, str(Code.TROUBLE), f"at the peer, {explain(error)}")
        checksum = request.checksum and wire.url.switch("checksum", True) and not encrypt
        return Verdict(name, "", "", encrypt, checksum or wire.is_lossy, description)

    async def close(self, *, gracefully: bool) -> None:
        if self.engine.forked:
            return
        self.engine.check_caller()
        self.is_closing = True
        self.streams.expect_no_more_clients()
        peers = list(self.peers.values())
        tasks = [peer.task for peer in peers]
        try:
            # The servers outlast this, since a connection may need a rail redialled to finish.
            if gracefully:
                await asyncio.gather(*(peer.close() for peer in peers))
            for peer in peers:
                await peer.streams.settle()
        finally:
            for server in list(self.servers):
                tasks += server.shut()
            for peer in peers:
                peer.abort()
            tasks += self.relays.close() + (self._reporter.close() if self._reporter else [])
            try:
                # Or else the peer's goodbye would be written to an end that has closed.
                await self.streams.until_returned(_GOODBYE_SECONDS)
            finally:
                self.engine.close()
                self.streams.shut()
        await self.streams.until_closed()
        if unfinished := [task for task in tasks if not task.done()]:
            await asyncio.wait(unfinished)
