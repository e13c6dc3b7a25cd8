"""Which connection leads to which GID. Two devices agree on one, whoever asks first."""

import asyncio
import contextlib
import functools
import logging
import weakref
from collections import Counter, deque

from aiotbrdma._control.peer import Peer
from aiotbrdma._control.server import Server
from aiotbrdma._control.table import ConnectionTable
from aiotbrdma._engine.device import Device
from aiotbrdma._errors import ConnectError, RdmaError, explain
from aiotbrdma._rails.url import RailUrl
from aiotbrdma._tasks import start_task
from aiotbrdma.verbs._setup import gids

logger = logging.getLogger("aiotbrdma")

_TOPIC = "device"
_FIRST_PAUSE, _LONGEST_PAUSE = 0.02, 0.5
_MOST_DEPARTED = 1024

_directories: weakref.WeakValueDictionary[int, "Directory"] = weakref.WeakValueDictionary()


def directory_of(table: ConnectionTable) -> "Directory":
    """On the endpoint's loop."""
    table.enter_loop()
    return _directories.get(id(table)) or Directory(table, gids.new())


class Directory:
    """It uses the connections that the endpoint has, and makes none but one to itself."""

    def __init__(self, table: ConnectionTable, gid: bytes) -> None:
        self.gid = gid
        self.device = Device(table.engine)
        self.loop = asyncio.get_running_loop()
        self._table = table
        self._peers: dict[bytes, tuple[Peer, Peer]] = {}
        self._searches: dict[bytes, asyncio.Task[bool]] = {}
        self._arrivals: dict[bytes, asyncio.Event] = {}
        self._introducing: Counter[bytes] = Counter()
        self._own_far_end: Peer | None = None
        self._is_closed = self.has_had_peer = False
        self._departed: deque[bytes] = deque(maxlen=_MOST_DEPARTED)
        table.services.append(self._serve)
        for connection in table.peers.values():
            self._serve(connection)
        table.engine.close_device = self.close
        _directories[id(table)] = self

    def close(self) -> None:
        if not self._is_closed:
            self._is_closed = True
            self.device.close()
            self._peers.clear()
            for search in [] if self.loop.is_closed() else self._searches.values():
                search.cancel()

    def want(self, gid: bytes) -> asyncio.Task[bool]:
        """Attaches the GID, or has the queue pairs that wait for it give up. Says which it was."""
        if gid not in self._searches:
            self._searches[gid] = start_task(self._search(gid), "GID search")
        return self._searches[gid]

    def connection_to(self, gid: bytes) -> Peer | None:
        return self._peers[gid][0] if self._is_attached(gid) else None

    def gid_at(self, connection: Peer) -> bytes | None:
        return next((gid for gid, ends in self._peers.items() if connection in ends), None)

    def has_known(self, gid: bytes) -> bool:
        return gid in self._peers or gid in self._departed

    async def _search(self, gid: bytes) -> bool:
        troubles: list[str] = []
        try:
            if not self._is_attached(gid):
                self._arrivals[gid] = arrival = asyncio.Event()
                looking = asyncio.create_task(self._look(gid, troubles))
                looking.add_done_callback(lambda _: arrival.set())
                try:
                    with contextlib.suppress(TimeoutError):
                        async with asyncio.timeout(self._table.peer_timeout):
                            await arrival.wait()
                finally:
                    looking.cancel()
            if self._is_attached(gid):
                await self._settle()
        finally:
            del self._searches[gid]
            never_came = self._arrivals.pop(gid, None)
        if self._is_attached(gid):
            return True
        if never_came:  # or else it has done its work and left already
            cause = troubles[-1] if troubles else self._why_silent()
            logger.warning("cannot reach the device with GID %s: %s", gids.text(gid), cause)
        self.device.detach(gid)
        return False

    async def _look(self, gid: bytes, troubles: list[str]) -> None:
        try:
            if not gids.is_ours(gid):
                raise ConnectError("that is no device of aiotbrdma's; both ends must use one")
            await (self._loop_back() if gid == self.gid else self._find(gid, troubles))
        except (RdmaError, OSError, RuntimeError) as error:
            troubles.append(explain(error))

    # ---- What a directory that dials replaces ----

    async def _find(self, gid: bytes, troubles: list[str]) -> None:
        """Goes on until it is cancelled."""
        asked: dict[Peer, asyncio.Task[bool]] = {}
        pause = _FIRST_PAUSE
        async with asyncio.TaskGroup() as tasks:
            while True:
                for connection in self._table.peers.values():
                    is_idle = connection not in asked or asked[connection].done()
                    if is_idle and not self.gid_at(connection):
                        asked[connection] = tasks.create_task(self._introduce(connection, gid))
                await asyncio.sleep(pause)
                pause = min(2 * pause, _LONGEST_PAUSE)

    async def _settle(self) -> None:
        """Gives a new connection's rails time to join."""

    def _why_silent(self) -> str:
        return "no connection of this endpoint leads to it; connect the two endpoints"

    # ---- Agreeing on a connection ----

    async def _loop_back(self) -> None:
        url, server = RailUrl("shm", f"{gids.shm_url(self.gid).place}-itself"), Server(self._table)
        try:
            await server.open([url])
            await self._introduce(await self._table.connect([str(url)], 10.0), self.gid)
        finally:
            server.shut()

    async def _introduce(self, connection: Peer, gid: bytes) -> bool:
        """Returns whether this is now the connection to that GID."""
        if not self._is_attached(gid):
            self._introducing[gid] += 1
            try:
                with contextlib.suppress(OSError, RdmaError):
                    await connection.ask(_TOPIC, wanted=gid, own=self.gid)
                    self._attach(gid, connection)
            finally:
                self._introducing -= Counter([gid])
        return connection in self._peers.get(gid, ())

    def _serve(self, connection: Peer) -> None:
        connection.serve(
            _TOPIC, functools.partial(self._answer, connection), wanted=bytes, own=bytes
        )

    async def _answer(self, connection: Peer, wanted: bytes, own: bytes) -> None:
        if wanted != self.gid or len(theirs := own) != len(self.gid):
            raise ConnectionError("it has another GID")
        if theirs == self.gid:
            self._own_far_end = connection
        elif connection not in self._peers.get(theirs, ()):
            # Where both ends have asked, the question of the lower GID counts.
            if self._introducing[theirs] and self.gid < theirs:
                raise ConnectionError("it is asking too")
            self._attach(theirs, connection)

    def _is_attached(self, gid: bytes) -> bool:
        self._detach_if_ended(gid)
        return gid in self._peers

    def _attach(self, gid: bytes, connection: Peer) -> None:
        incoming = self._own_far_end if gid == self.gid else connection
        if self._is_closed or self._is_attached(gid) or self.gid_at(connection):
            raise ConnectionError("it has a connection already")
        if not incoming or connection.session.has_ended() or incoming.session.has_ended():
            raise ConnectionError("the connection has ended")
        self.device.attach(self.gid, gid, connection.session, incoming.session)
        self.has_had_peer = True
        self._peers[gid] = (connection, incoming)
        connection.on_close(lambda: self._detach_if_ended(gid))
        if gid in self._arrivals:
            self._arrivals.pop(gid).set()

    def _detach_if_ended(self, gid: bytes) -> None:
        if gid in self._peers and self._peers[gid][0].session.has_ended():
            self.device.detach(gid)
            del self._peers[gid]
            self._departed.append(gid)
