"""Accepting connections."""

import asyncio
import logging
from collections import deque
from collections.abc import Sequence
from typing import Self

from aiotbrdma._api.connection import Connection
from aiotbrdma._control.discovery.offers import hardware_urls
from aiotbrdma._control.handshake import Reception
from aiotbrdma._control.table import ConnectionTable
from aiotbrdma._errors import AuthenticationError, ConnectionClosedError, explain
from aiotbrdma._rails.kinds import KINDS
from aiotbrdma._rails.tcp import any_address
from aiotbrdma._rails.url import RailUrl
from aiotbrdma._rails.wire import Acceptor, Refusal, Wire

logger = logging.getLogger("aiotbrdma")

MAX_HANDSHAKES = 256
_LEAST_HANDSHAKES = 8
HANDSHAKE_SECONDS = 10.0
MAX_CONNECTIONS = 4096
# Of connections that came and went unaccepted, and left no message, this many are kept.
_KEPT_ENDED = 128
_SECONDS_BETWEEN_WARNINGS = 10.0


class _Backlog:
    """Wires that have not yet proved the secret, and connections that wait for `accept`."""

    def __init__(self, table: ConnectionTable) -> None:
        self.waiting: deque[Connection] = deque()
        self.changed = asyncio.Event()
        self.handshakes: dict[asyncio.Task[None], Reception] = {}
        self.devices = table.site.devices
        self._table = table
        self._capacity = MAX_HANDSHAKES
        self._live = 0
        self._quiet_until = 0.0

    def greet(self, wire: Wire) -> None:
        if not self.handshakes:
            self._capacity = MAX_HANDSHAKES
        self._evict_down_to(self._capacity - 1)
        reception = Reception(wire, self._table.identity)
        task = asyncio.create_task(self._admit(wire, reception), name="aiotbrdma handshake")
        self.handshakes[task] = reception

        def finish(_: object) -> None:
            self.handshakes.pop(task, None)
            wire.close()

        task.add_done_callback(finish)

    def make_room(self) -> None:
        """Strangers may have only part of the descriptors, since a rail needs several."""
        self._capacity = max(len(self.handshakes) // 2, _LEAST_HANDSHAKES)
        self._evict_down_to(self._capacity)

    def _evict_down_to(self, count: int) -> None:
        """An honest peer speaks at once and is soon done, so the silent and the old go first."""
        while len(self.handshakes) > count:
            silent = (task for task, heard in self.handshakes.items() if not heard.has_spoken)
            victim = next(silent, None) or next(iter(self.handshakes))
            del self.handshakes[victim]
            victim.cancel()

    async def _admit(self, wire: Wire, reception: Reception) -> None:
        try:
            async with asyncio.timeout(HANDSHAKE_SECONDS):
                request = await reception.hear()
            connection = self._table.admit(wire, reception, request, self._no_room)
        except (OSError, AuthenticationError) as error:
            self._log_refusal(wire, error)
            return
        if connection:
            self._live += 1
            connection._scheduler.task.add_done_callback(self._note_ending)
            self.waiting.append(connection)
            self.changed.set()

    def _log_refusal(self, wire: Wire, error: Exception) -> None:
        level, now = logging.DEBUG, asyncio.get_running_loop().time()
        if isinstance(error, AuthenticationError | Refusal) and now >= self._quiet_until:
            level, self._quiet_until = logging.WARNING, now + _SECONDS_BETWEEN_WARNINGS
        logger.log(level, "refused a rail on %s: %s", wire.url, explain(error))

    def _no_room(self) -> str:
        if max(self._live, len(self.waiting)) < MAX_CONNECTIONS:
            return ""
        return f"the listener already has {MAX_CONNECTIONS} connections"

    def _note_ending(self, _: object) -> None:
        self._live -= 1
        if len(self.waiting) > _KEPT_ENDED:
            spent = [connection for connection in self.waiting if not connection._session.native]
            for connection in spent[:-_KEPT_ENDED]:
                self.waiting.remove(connection)


class Listener:
    """`Endpoint.listen` makes it. Peers are served whether or not they are accepted."""

    def __init__(self, table: ConnectionTable) -> None:
        self._engine = table.engine
        self._all_acceptors = table.site.acceptors
        self._refreshers = table.site.refreshers
        self._finds_verbs = table.site.finds_verbs
        self._backlog = _Backlog(table)
        self._acceptors: list[Acceptor] = []
        self._turn, self._opening = asyncio.Lock(), asyncio.Lock()
        self._is_closed = False

    async def _open(self, urls: Sequence[RailUrl]) -> None:
        for url in urls:
            if url.port != 0 and any(acceptor.url == url for acceptor in self._acceptors):
                continue
            try:
                self._acceptors.append(await KINDS[url.kind].listen(url, self._backlog))
            except OSError as error:
                raise OSError(error.errno, f"cannot listen on {url}: {explain(error)}") from None
            self._all_acceptors.append(self._acceptors[-1])

    async def _open_all(self, port: int) -> None:
        """Streams and verbs devices are opened when a peer asks for them, at the latest."""
        await self._open([RailUrl("tcp", any_address(), port)])
        await self._open([RailUrl("shm", f"port-{self._acceptors[0].url.port}")])
        self._refreshers.append(self._open_hardware)

    async def _open_hardware(self) -> list[str]:
        troubles = []
        async with self._opening:
            for url in await asyncio.to_thread(hardware_urls, with_verbs=self._finds_verbs):
                if not self._is_closed and all(
                    acceptor.url != url for acceptor in self._all_acceptors
                ):
                    try:
                        await self._open([url])
                    except OSError as error:
                        troubles.append(explain(error))
            if self._is_closed:
                self._shut()
        return troubles

    @property
    def urls(self) -> list[str]:
        """What a peer passes to `connect`, with port 0 resolved."""
        return [str(acceptor.url) for acceptor in self._acceptors]

    async def accept(self) -> Connection:
        """The next connection. Raises ConnectionClosedError once the listener is closed."""
        backlog = self._backlog
        async with self._turn:
            while not backlog.waiting:
                if self._is_closed:
                    raise ConnectionClosedError("the listener is closed")
                backlog.changed.clear()
                await backlog.changed.wait()
            return backlog.waiting.popleft()

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Connection:
        try:
            return await self.accept()
        except ConnectionClosedError:
            raise StopAsyncIteration from None

    def _shut(self) -> list[asyncio.Task[None]]:
        self._is_closed = True
        self._backlog.changed.set()
        if self._open_hardware in self._refreshers:
            self._refreshers.remove(self._open_hardware)
        for acceptor in self._acceptors:
            acceptor.close()
            if acceptor in self._all_acceptors:
                self._all_acceptors.remove(acceptor)
        for task in self._backlog.handshakes:
            task.cancel()
        return list(self._backlog.handshakes)

    async def close(self) -> None:
        """Stops listening. Connections go on, but their rails can no longer be redialled here."""
        if not self._engine.forked and (handshakes := self._shut()):
            await asyncio.wait(handshakes)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.close()

    def __repr__(self) -> str:
        return f"<Listener {' '.join(self.urls)}>"
