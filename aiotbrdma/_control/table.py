"""An endpoint's connections, and the decision which one an arriving rail belongs to."""

import asyncio
import contextlib
import functools
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from aiotbrdma._control.discovery import rail_lists
from aiotbrdma._control.discovery.cluster import this_host
from aiotbrdma._control.discovery.interfaces import EXCLUDED
from aiotbrdma._control.finder import find_rails
from aiotbrdma._control.handshake import (
    Reception,
    Reply,
    Request,
    new_id,
)
from aiotbrdma._control.peer import Peer
from aiotbrdma._control.shared import Shared
from aiotbrdma._control.status import Reporter
from aiotbrdma._engine import unseen
from aiotbrdma._engine.rails import NO_OPENSSL, can_encrypt
from aiotbrdma._errors import ConnectError, explain, printable
from aiotbrdma._rails import kinds, verbs
from aiotbrdma._rails import url as rail_url
from aiotbrdma._rails.rail import Purpose
from aiotbrdma._rails.url import RailUrl
from aiotbrdma._rails.wire import Code, Fields, Refusal, Wire

_REMEMBERED_ENDINGS = 4096


class ConnectionTable(Shared):
    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self._reporter: Reporter | None = None
        # By id and by role, since an endpoint may connect to itself.
        self.peers: dict[tuple[str, bool], Peer] = {}
        # Each is called with every new peer, to serve its topics there.
        self.services: list[Callable[[Peer], object]] = []
        # A slow rail of a connection that is over must not begin it again.
        self._ended: deque[str] = deque(maxlen=_REMEMBERED_ENDINGS)

    def live_peers(self) -> list[Peer]:
        peers = [peer for peer in list(self.peers.values()) if not peer.after_search]
        return [peer for peer in peers if peer.session.native and not peer.session.has_ended()]

    def enter_loop(self) -> None:
        self.engine.bind_to_running_loop()
        if self.is_closing:
            raise RuntimeError("the endpoint is closed")
        if not self._reporter:
            self._reporter = Reporter(self, self.live_peers)

    def _new_peer(self, id: str, *, is_initiator: bool) -> Peer:
        peer = self.peers[id, is_initiator] = Peer(self, id, is_initiator=is_initiator)
        peer.on_close(functools.partial(self._forget, peer))
        peer.serve("ping", lambda: asyncio.sleep(0))
        peer.serve(rail_lists.TOPIC, functools.partial(self._list_rails_for, peer), host=str)
        peer.serve("verbs", lambda **asked: verbs.answer(self.acceptors, **asked), **verbs.QUESTION)
        for service in self.services:
            service(peer)
        return peer

    def _forget(self, peer: Peer) -> None:
        self._ended.append(self.peers.pop((peer.id, peer.is_initiator)).id)
        if not self.peers:
            self.watch.pause()

    async def _list_rails_for(self, peer: Peer, host: str) -> Fields:
        if host != this_host() and not peer.far_host:
            peer.far_host = printable(host, 16)
            peer.spawn(self.watch.ask_relay(), "question to the relay")  # to explain a loss
        troubles = [text for server in list(self.servers) for text in await server.open_hardware()]
        return await rail_lists.make(self.acceptors, self.interfaces, troubles)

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
        with self.initiating(parsed) as peer:
            given = zip(urls, peer.rails, strict=True)
            seeds = [rail for url, rail in given if rail_url.is_address(url)]
            for seed in seeds:
                seed.purpose, seed.is_seed = Purpose.SEARCH, True
            await peer.scheduler.wait_for(peer.rails, timeout)
            if seeds:
                await find_rails(peer, seeds)
        return peer

    async def reach(self, urls: Sequence[RailUrl], timeout: float | None, purpose: Purpose) -> Peer:
        """Connects by these rails, or by their hosts' addresses on tbr0. It finds no others."""
        with self.initiating(urls) as peer:
            for rail in peer.rails:
                rail.purpose, rail.is_seed = purpose, rail.url.kind == "tcp"
            await peer.scheduler.wait_for(peer.rails, timeout)
        return peer

    @contextlib.contextmanager
    def initiating(self, urls: Sequence[RailUrl]) -> Iterator[Peer]:
        """Yields a new connection, whose rails are being dialled. An exception aborts it."""
        self.enter_loop()
        peer = self._new_peer(new_id(), is_initiator=True)
        try:
            peer.scheduler.add(urls)
            yield peer
        except BaseException:
            peer.abort()
            raise

    def admit(
        self, wire: Wire, reception: Reception, request: Request, if_new: Refusal | None
    ) -> Peer | None:
        """Answers an authenticated request. Returns the peer, if the rail was welcome.

        `if_new` refuses a rail that would begin a connection.
        """
        peer = self.peers.get((request.connection, not request.is_initiator))
        refusal: Refusal | None = Refusal(
            "the endpoint there is not this connection's peer", code=Code.UNKNOWN_CONNECTION
        )
        if not request.rail:
            refusal = Refusal(wire.url.option("interface") or "", code=Code.PROBE)
        elif peer is None:
            may_begin = request.is_first and request.is_initiator and not self.is_closing
            refusal = if_new if may_begin and request.connection not in self._ended else refusal
        elif not peer.session.has_ended() and peer.endpoint_id == reception.peer_id:
            refusal = peer.scheduler.refusal(request.rail)
        is_excluded = request.excluded or self.interfaces.excludes(wire.interface)
        may_search = request.purpose == Purpose.SEARCH and (not peer or peer.after_search)
        if is_excluded and not may_search and request.purpose != Purpose.MEETING:
            refusal = refusal or Refusal(EXCLUDED)
        agreement = reception.answer(self._reply(wire, request, refusal, is_excluded))
        if agreement.reply.refusal:
            return None
        if peer is None:
            peer = self._new_peer(request.connection, is_initiator=False)
            peer.session.peer, peer.endpoint_id = request.name, reception.peer_id
        # The peer has been welcomed. If descriptors have run out, it must be able to redial.
        with contextlib.suppress(OSError):
            peer.scheduler.admit(request, wire, agreement)
        return peer

    def _reply(
        self, wire: Wire, request: Request, refusal: Refusal | None, is_excluded: bool
    ) -> Reply:
        name = self.identity.name
        if refusal:
            return Reply(name, str(refusal.code), str(refusal))
        try:
            encrypt = (request.encrypt and not wire.is_local) or self.identity.wants_encrypted(wire)
            if encrypt and not can_encrypt():
                reason = f"this rail must be encrypted, and at the peer {NO_OPENSSL}"
                return Reply(name, str(Code.REFUSED), reason)
            description = wire.describe(self.engine.rails)
            wire.learn(request.description)
        except OSError as error:
            return Reply(name, str(Code.TROUBLE), f"at the peer, {explain(error)}")
        checksum = request.checksum and wire.url.switch("checksum", True) and not encrypt
        return Reply(name, "", "", encrypt, checksum or wire.is_lossy, description, is_excluded)

    async def close(self, *, gracefully: bool) -> None:
        if self.engine.forked:
            return
        self.engine.check_caller()
        self.is_closing = True
        if not gracefully:
            # A normal end of `asyncio.run` cancels the task that holds the endpoint.
            for peer in list(self.peers.values()):
                await peer.ends_with_loop()
            unseen.dismiss(lambda its: its.engine is self.engine and not its.is_left_to_finish)
        peers = list(self.peers.values())
        tasks = [peer.task for peer in peers]
        try:
            # The servers outlast this, since a connection may need a rail redialled to finish.
            if gracefully:
                await asyncio.gather(*(peer.close() for peer in peers))
        finally:
            # The goodbyes come first, or else a refusal would tell the peer that we have died.
            for peer in peers:
                peer.session.abort()
            for server in list(self.servers):
                tasks += server.shut()
            self.life_ports.close()
            tasks += self.watch.pause() + (self._reporter.close() if self._reporter else [])
            self.engine.close()
        if unfinished := [task for task in tasks if not task.done()]:
            await asyncio.wait(unfinished)
