"""Listening: the acceptors of some URLs, the handshakes on them, and the peers that have come."""

import asyncio
import contextlib
import functools
import logging
import socket
from collections import deque
from collections.abc import Sequence
from typing import cast

from aiotbrdma._control.discovery.interfaces import InterfaceFilter, addresses_for_peers
from aiotbrdma._control.discovery.rail_lists import hardware_urls
from aiotbrdma._control.handshake import Reception, Request, new_id
from aiotbrdma._control.peer import Peer
from aiotbrdma._control.table import ConnectionTable
from aiotbrdma._errors import AuthenticationError, ConnectionClosedError, explain
from aiotbrdma._rails.kinds import KINDS
from aiotbrdma._rails.tcp import any_address
from aiotbrdma._rails.url import RailUrl
from aiotbrdma._rails.wire import Acceptor, Code, Refusal, Wire
from aiotbrdma._tasks import start_task

logger = logging.getLogger("aiotbrdma")

MAX_HANDSHAKES = 256
_LEAST_HANDSHAKES = 8
HANDSHAKE_SECONDS = 10.0
MAX_CONNECTIONS = 4096
# Of connections that came and went unaccepted, and left no message, this many are kept.
_KEPT_ENDED = 128
_SECONDS_BETWEEN_WARNINGS = 10.0
# A rail keeps two of its own, and the dialler is looked for with a third.
_DESCRIPTORS_FOR_A_RAIL = 3


class Server:
    def __init__(self, table: ConnectionTable) -> None:
        table.enter_loop()
        table.identity.secret.value()  # or else a bad one would show only when a peer comes
        table.servers.append(self)
        self.can_be_asked = False
        self.acceptors: list[Acceptor] = []
        self._table, self._own_shm = table, RailUrl("shm", f"listener-{new_id()[:12]}")
        self._waiting: deque[Peer] = deque()
        self._handshakes: dict[asyncio.Task[None], Reception] = {}
        self._changed, self._accepting, self._opening = (
            asyncio.Event(),
            asyncio.Lock(),
            asyncio.Lock(),
        )
        self._offers_all = self._is_closed = self._is_shut = False
        self._capacity, self._quiet_until = MAX_HANDSHAKES, 0.0
        # The connections that may redial here. A server that is closed stays open for them.
        self._peers: set[Peer] = set()

    # ---- Opening and closing ----

    def expect(self, urls: Sequence[RailUrl]) -> None:
        """Says that these are rails too, whether this end listens on them or dials them."""
        self.can_be_asked |= any(url.kind not in ("tb", "shm") for url in urls)

    async def open(self, urls: Sequence[RailUrl]) -> None:
        self.expect(urls)
        for url in urls:
            if url.port != 0 and any(acceptor.url == url for acceptor in self.acceptors):
                continue
            self._take_over(url)
            try:
                self.acceptors.append(await KINDS[url.kind].listen(url, self))
            except OSError as error:
                raise OSError(error.errno, f"cannot listen on {url}: {explain(error)}") from None
            if self._is_shut:  # meanwhile
                self.shut()

    def _take_over(self, url: RailUrl) -> None:
        """Takes the URL's place from a closed server of this endpoint that still holds it."""
        servers = cast(list[Server], self._table.servers)
        for server in [server for server in servers if server._is_closed]:
            for acceptor in list(server.acceptors):
                if acceptor.url == url or (url.port and acceptor.url.port == url.port):
                    server.acceptors.remove(acceptor)
                    acceptor.close()
                    for peer in server._peers:
                        self._keep_open_for(peer)

    def urls_for_peers(self) -> list[RailUrl]:
        urls = [acceptor.url for acceptor in self.acceptors]
        if self._offers_all:
            # On another host, the other names would lead to that host's own listener and devices.
            urls = [url for url in urls if url.kind == "tcp" or url == self._own_shm]
        return [each for url in urls for each in (self._resolve(url) if url.is_wildcard else [url])]

    def _resolve(self, wildcard: RailUrl) -> list[RailUrl]:
        only, versions = wildcard.option("interface"), (4, 6) if wildcard.place == "::" else (4,)
        wanted = InterfaceFilter(only) if only else self._table.interfaces
        url = wildcard.without("interface")
        return [url.at(host, url.port or 0) for host in addresses_for_peers(wanted, versions)]

    async def open_tcp(self, port: int) -> None:
        await self.open([RailUrl("tcp", any_address(), port)])

    async def open_all(self, port: int) -> None:
        """Listens on tcp and shm. Streams and verbs devices open whenever a peer asks for rails."""
        await self.open_tcp(port)
        await self.open([RailUrl("shm", f"port-{self.acceptors[0].url.port}"), self._own_shm])
        self._offers_all = True

    async def open_hardware(self) -> list[str]:
        """If it offers all rails, opens those that have appeared, and says what failed."""
        troubles = []
        async with self._opening:
            engine = self._table.engine
            for url in await asyncio.to_thread(hardware_urls, engine) if self._offers_all else ():
                if not self._is_shut and all(a.url != url for a in self._table.acceptors):
                    try:
                        await self.open([url])
                    except OSError as error:
                        troubles.append(explain(error))
        return troubles

    def shut(self) -> list[asyncio.Task[None]]:
        """Stops accepting, cancels the handshakes, and returns the tasks that have yet to end."""
        if not self._is_shut:
            self._table.servers.remove(self)
        self._is_closed = self._is_shut = True
        self._changed.set()
        for acceptor in self.acceptors:
            acceptor.close()
        for task in self._handshakes:
            task.cancel()
        return list(self._handshakes)

    async def close(self) -> None:
        if self._table.engine.forked:
            return
        self._table.engine.check_caller()
        self._is_closed = True
        self._changed.set()
        if all(peer.session.has_ended() for peer in self._peers) and (handshakes := self.shut()):
            await asyncio.wait(handshakes)

    # ---- Wires that have not yet proved the secret ----

    def greet(self, wire: Wire) -> None:
        if not self._handshakes:
            self._capacity = MAX_HANDSHAKES
        self._evict_down_to(self._capacity - 1)
        reception = Reception(wire, self._table.identity)
        task = start_task(self._admit(wire, reception), "handshake")
        self._handshakes[task] = reception

        def finish(_: object) -> None:
            self._handshakes.pop(task, None)
            wire.close()

        task.add_done_callback(finish)

    def make_room(self, error: OSError) -> None:
        """Drops half of the handshakes, so that strangers leave the descriptors for a rail."""
        self._warn("cannot accept connections: %s", explain(error))
        self._capacity = max(len(self._handshakes) // 2, _LEAST_HANDSHAKES)
        self._evict_down_to(self._capacity)

    def _evict_down_to(self, count: int) -> None:
        """Cancels handshakes, the silent and the old first. An honest one is prompt and short."""
        while len(self._handshakes) > count:
            silent = (task for task, heard in self._handshakes.items() if not heard.has_spoken)
            victim = next(silent, None) or next(iter(self._handshakes))
            del self._handshakes[victim]
            victim.cancel()

    async def _admit(self, wire: Wire, reception: Reception) -> None:
        try:
            async with asyncio.timeout(HANDSHAKE_SECONDS):
                request = await reception.hear()
            self.answer(wire, reception, request)
        except (OSError, AuthenticationError) as error:
            self._log_refusal(wire, error)

    def answer(self, wire: Wire, reception: Reception, request: Request) -> None:
        """Admits or refuses a wire that has proved the secret. The wire is closed afterwards."""
        if_new, table = None, self._table
        if self._is_closed:
            if_new = Refusal("the listener there is closed", code=Code.TROUBLE)
        elif max(len(self._peers), len(self._waiting)) >= MAX_CONNECTIONS:
            if_new = Refusal(f"the listener already has {MAX_CONNECTIONS} connections")
        elif shortage := _lack_of_descriptors():
            self.make_room(shortage)
            if_new = Refusal(f"at the peer, {explain(shortage)}", code=Code.TROUBLE)
        count = len(table.peers)
        if peer := table.admit(wire, reception, request, if_new):
            self._keep_open_for(peer)
            if len(table.peers) > count:
                peer.after_search = functools.partial(self._enqueue, peer)
                if not any(rail.is_excluded for rail in peer.rails):
                    peer.end_search()

    def _keep_open_for(self, peer: Peer) -> None:
        if peer not in self._peers:
            self._peers.add(peer)
            peer.on_close(functools.partial(self._note_ending, peer))

    def _log_refusal(self, wire: Wire, error: Exception) -> None:
        is_notable = isinstance(error, AuthenticationError | Refusal)
        log = self._warn if is_notable else logger.debug
        log("refused a rail on %s: %s", wire.url, explain(error))

    def _warn(self, text: str, *values: object) -> None:
        """Warns now and then, and otherwise logs at the debug level: strangers can cause it."""
        level, now = logging.DEBUG, asyncio.get_running_loop().time()
        if now >= self._quiet_until:
            level, self._quiet_until = logging.WARNING, now + _SECONDS_BETWEEN_WARNINGS
        logger.log(level, text, *values)

    # ---- Peers that wait to be accepted ----

    def _note_ending(self, ended: Peer) -> None:
        self._peers.remove(ended)
        if self._is_closed and not self._peers:
            self.shut()
        if len(self._waiting) > _KEPT_ENDED:
            for peer in [peer for peer in self._waiting if not peer.session.native][:-_KEPT_ENDED]:
                self._waiting.remove(peer)

    async def accept(self) -> Peer:
        self._table.engine.check_caller()
        async with self._accepting:
            while not self._waiting:
                if self._is_closed:
                    raise ConnectionClosedError("the listener is closed")
                self._changed.clear()
                await self._changed.wait()
            return self._waiting.popleft()

    def _enqueue(self, peer: Peer) -> None:
        self._waiting.append(peer)
        self._changed.set()

    def put_back(self, peer: Peer) -> None:
        self._waiting.appendleft(peer)
        self._changed.set()


def _lack_of_descriptors() -> OSError | None:
    """Returns the error if a rail would lack descriptors, while the dialler can still be told."""
    try:
        with contextlib.ExitStack() as stack:
            for _ in range(_DESCRIPTORS_FOR_A_RAIL):
                stack.enter_context(socket.socket(socket.AF_UNIX))
    except OSError as error:
        return error
    return None
