"""Listening: the acceptors of some URLs, the handshakes on them, and the peers that have come."""

import asyncio
import contextlib
import logging
from collections import deque
from collections.abc import Sequence

from aiotbrdma._control.discovery.offers import hardware_urls
from aiotbrdma._control.handshake import Reception, Request
from aiotbrdma._control.peer import Peer
from aiotbrdma._control.table import ConnectionTable
from aiotbrdma._errors import AuthenticationError, ConnectionClosedError, explain
from aiotbrdma._rails.kinds import KINDS
from aiotbrdma._rails.relay import Door
from aiotbrdma._rails.tcp import TcpAcceptor, any_address
from aiotbrdma._rails.url import RailUrl, is_loopback
from aiotbrdma._rails.wire import Acceptor, Refusal, Wire

logger = logging.getLogger("aiotbrdma")

MAX_HANDSHAKES = 256
_LEAST_HANDSHAKES = 8
HANDSHAKE_SECONDS = 10.0
MAX_CONNECTIONS = 4096
# Of connections that came and went unaccepted, and left no message, this many are kept.
_KEPT_ENDED = 128
_SECONDS_BETWEEN_WARNINGS = 10.0


class Server:
    def __init__(self, table: ConnectionTable) -> None:
        table.enter_loop()
        table.servers.append(self)
        self.streams, self.can_be_asked = table.streams, False
        self.acceptors: list[Acceptor] = []
        self.doors: list[Door] = []
        self._table = table
        self._waiting: deque[Peer] = deque()
        self._handshakes: dict[asyncio.Task[None], Reception] = {}
        self._changed, self._accepting, self._opening = (
            asyncio.Event(),
            asyncio.Lock(),
            asyncio.Lock(),
        )
        self._offers_all = self._is_closed = False
        self._capacity, self._live, self._quiet_until = MAX_HANDSHAKES, 0, 0.0

    # ---- Opening and closing ----

    def expect(self, urls: Sequence[RailUrl]) -> None:
        """Says that these are rails too, whether this end listens on them or dials them."""
        self.can_be_asked |= any(url.kind not in ("tb", "shm") for url in urls)

    async def open(self, urls: Sequence[RailUrl]) -> None:
        self.expect(urls)
        for url in urls:
            if url.port != 0 and any(acceptor.url == url for acceptor in self.acceptors):
                continue
            try:
                self.acceptors.append(acceptor := await KINDS[url.kind].listen(url, self))
            except OSError as error:
                raise OSError(error.errno, f"cannot listen on {url}: {explain(error)}") from None
            self._open_door(acceptor)
            if self._is_closed:  # meanwhile
                self.shut()

    def _open_door(self, acceptor: Acceptor) -> None:
        """What listens on loopback alone is not for other hosts, by relay or otherwise."""
        if isinstance(acceptor, TcpAcceptor) and not is_loopback(acceptor.host):
            with contextlib.suppress(OSError):  # a listener on another interface has that port
                self.doors.append(Door(acceptor, self))

    async def open_all(self, port: int) -> None:
        """Streams and verbs devices are looked for again whenever a peer asks what there is."""
        await self.open([RailUrl("tcp", any_address(), port)])
        await self.open([RailUrl("shm", f"port-{self.acceptors[0].url.port}")])
        self._offers_all = True

    async def open_hardware(self) -> list[str]:
        """If it offers all rails, opens those that have appeared, and says what failed."""
        troubles = []
        async with self._opening:
            engine = self._table.engine
            for url in await asyncio.to_thread(hardware_urls, engine) if self._offers_all else ():
                if not self._is_closed and all(a.url != url for a in self._table.acceptors):
                    try:
                        await self.open([url])
                    except OSError as error:
                        troubles.append(explain(error))
        return troubles

    def shut(self) -> list[asyncio.Task[None]]:
        """Returns the tasks that have yet to end."""
        if not self._is_closed:
            self._table.servers.remove(self)
        self._is_closed = True
        self._changed.set()
        for acceptor in (*self.acceptors, *self.doors):
            acceptor.close()
        for task in self._handshakes:
            task.cancel()
        return list(self._handshakes)

    async def close(self) -> None:
        if not self._table.engine.forked and (handshakes := self.shut()):
            await asyncio.wait(handshakes)

    # ---- Wires that have not yet proved the secret ----

    def greet(self, wire: Wire) -> None:
        if not self._handshakes:
            self._capacity = MAX_HANDSHAKES
        self._evict_down_to(self._capacity - 1)
        reception = Reception(wire, self._table.identity)
        task = asyncio.create_task(self._admit(wire, reception), name="aiotbrdma handshake")
        self._handshakes[task] = reception

        def finish(_: object) -> None:
            self._handshakes.pop(task, None)
            wire.close()

        task.add_done_callback(finish)

    def make_room(self) -> None:
        """Strangers may have only part of the descriptors, since a rail needs several."""
        self._capacity = max(len(self._handshakes) // 2, _LEAST_HANDSHAKES)
        self._evict_down_to(self._capacity)

    def _evict_down_to(self, count: int) -> None:
        """An honest peer speaks at once and is soon done, so the silent and the old go first."""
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
        """The wire has proved the secret. It is closed afterwards."""
        is_full = max(self._live, len(self._waiting)) >= MAX_CONNECTIONS
        full = Refusal(f"the listener already has {MAX_CONNECTIONS} connections")
        if peer := self._table.admit(wire, reception, request, full if is_full else None):
            self._live += 1
            peer.on_close(self._note_ending)
            self._waiting.append(peer)
            self._changed.set()

    def _log_refusal(self, wire: Wire, error: Exception) -> None:
        level, now = logging.DEBUG, asyncio.get_running_loop().time()
        if isinstance(error, AuthenticationError | Refusal) and now >= self._quiet_until:
            level, self._quiet_until = logging.WARNING, now + _SECONDS_BETWEEN_WARNINGS
        logger.log(level, "refused a rail on %s: %s", wire.url, explain(error))

    # ---- Peers that wait to be accepted ----

    def _note_ending(self) -> None:
        self._live -= 1
        if len(self._waiting) > _KEPT_ENDED:
            for peer in [peer for peer in self._waiting if not peer.session.native][:-_KEPT_ENDED]:
                self._waiting.remove(peer)

    async def accept(self) -> Peer:
        async with self._accepting:
            while not self._waiting:
                if self._is_closed:
                    raise ConnectionClosedError("the listener is closed")
                self._changed.clear()
                await self._changed.wait()
            return self._waiting.popleft()

    def put_back(self, peer: Peer) -> None:
        self._waiting.appendleft(peer)
        self._changed.set()
