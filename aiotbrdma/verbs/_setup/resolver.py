"""A directory with an endpoint to itself, which listens, and dials the GIDs that it needs."""

import asyncio
import errno
import ipaddress
from collections.abc import Sequence

from aiotbrdma._api.connection import Connection
from aiotbrdma._api.endpoint import Endpoint
from aiotbrdma._api.listener import Listener
from aiotbrdma._control.discovery.finder import Finder
from aiotbrdma._control.discovery.interfaces import read_interfaces
from aiotbrdma._errors import AuthenticationError, RdmaError, explain
from aiotbrdma._rails import tb
from aiotbrdma._rails import url as rail_url
from aiotbrdma._rails.tcp import TcpAcceptor
from aiotbrdma._rails.url import RailUrl
from aiotbrdma.verbs._setup import beacon, gids
from aiotbrdma.verbs._setup.directory import Directory

# A peer on this host answers sooner, and then no link is asked.
_HEAD_START = 0.05
_DIAL_SECONDS = 3.0
_PAUSE = 0.25
_MOST_ADDRESSES = 16
_SOMEONE_ELSES = (errno.EADDRNOTAVAIL, errno.EADDRINUSE)


async def open_resolver(endpoint: Endpoint, rails: Sequence[str]) -> "GidResolver":
    """It listens on each rail that it can, and dials the others. Without any, all are found."""
    urls = [rail_url.parse_either(rail) for rail in rails]
    listener, to_dial = endpoint._new_listener(), []
    offers_all = all(map(rail_url.is_address, rails))
    if offers_all:
        await listener._open_all(0)
    for rail, url in zip(rails, urls, strict=True):
        if url.kind != "shm" and not await _try_listening(listener, rail, url):
            to_dial.append(rail)
    uses_shm = offers_all or any(url.kind == "shm" for url in urls)
    acceptors = [acceptor for acceptor in listener._acceptors if isinstance(acceptor, TcpAcceptor)]
    gid = gids.new(*_hint(endpoint, acceptors))
    if uses_shm:
        await listener._open([gids.shm_url(gid)])
    return GidResolver(endpoint, gid, listener, to_dial, uses_shm=uses_shm)


async def _try_listening(listener: Listener, rail: str, url: RailUrl) -> bool:
    if rail_url.is_address(rail) or (url.kind == "tb" and tb.stands_alone(url)):
        return False
    try:
        await listener._open([url])
    except OSError as error:
        if (
            error.errno not in _SOMEONE_ELSES
            or url.kind != "tcp"
            or not url.port
            or url.is_wildcard
        ):
            raise
        return False
    return True


def _hint(
    endpoint: Endpoint, acceptors: Sequence[TcpAcceptor]
) -> tuple[ipaddress.IPv4Address | None, int]:
    """For a peer that is behind a router, and so hears no question."""
    interfaces = [i for i in read_interfaces(endpoint._table.site.interfaces) if i.is_up]
    interfaces.sort(key=lambda interface: (interface.name == "lo", not interface.is_usable))
    own = [a.ip for i in interfaces for a in i.addresses]
    for acceptor in acceptors:
        for address in own if acceptor.url.is_wildcard else [ipaddress.ip_address(acceptor.host)]:
            if isinstance(address, ipaddress.IPv4Address):
                return address, acceptor.url.port or 0
    return None, 0


class GidResolver(Directory):
    def __init__(
        self,
        endpoint: Endpoint,
        gid: bytes,
        listener: Listener,
        to_dial: list[str],
        *,
        uses_shm: bool,
    ) -> None:
        super().__init__(endpoint, gid)
        self._to_dial, self._uses_shm = to_dial, uses_shm
        acceptors = [
            acceptor for acceptor in listener._acceptors if isinstance(acceptor, TcpAcceptor)
        ]
        is_on_links = any(
            not ipaddress.ip_address(acceptor.host).is_loopback for acceptor in acceptors
        )
        self._has_tcp = bool(acceptors)
        self._beacon = beacon.Beacon(gid, acceptors) if is_on_links else None
        self._attempts: set[asyncio.Task[Exception | None]] = set()
        self._joinings: set[asyncio.Task[None]] = set()
        self._accepting = asyncio.create_task(self._accept(listener))

    def close(self) -> None:
        super().close()
        if self._beacon and not self.loop.is_closed():
            self._beacon.close()
        self._beacon = None

    async def _accept(self, listener: Listener) -> None:
        async for _ in listener:
            pass

    def _why_silent(self) -> str:
        return "nothing answers. Is its program running, on a link that both ends may use?"

    async def _find(self, gid: bytes, troubles: list[str]) -> None:
        tried: set[RailUrl] = set()
        async with asyncio.TaskGroup() as tasks:

            def try_address(url: RailUrl) -> None:
                if url not in tried and len(tried) < _MOST_ADDRESSES:
                    tried.add(url)
                    tasks.create_task(self._keep_trying(gid, [str(url)], troubles, finds=True))

            if self._to_dial:
                finds = any(map(rail_url.is_address, self._to_dial))
                urls = [str(rail_url.parse_either(rail)) for rail in self._to_dial]
                tasks.create_task(self._keep_trying(gid, urls, troubles, finds=finds))
            if self._uses_shm:
                tasks.create_task(
                    self._keep_trying(gid, [str(gids.shm_url(gid))], troubles, finds=False)
                )
            await asyncio.sleep(_HEAD_START)
            if self._has_tcp and (hint := gids.hint(gid)):
                try_address(hint)
            if self._beacon:
                await beacon.search(gid, self._table.site.interfaces, try_address)
            await asyncio.Event().wait()  # the peer may dial us

    async def _keep_trying(
        self, gid: bytes, urls: list[str], troubles: list[str], *, finds: bool
    ) -> None:
        while True:
            # It is never cancelled: the peer would be left with a connection that has no rail.
            attempt = asyncio.create_task(self._attempt(gid, urls, finds=finds))
            self._attempts.add(attempt)
            attempt.add_done_callback(self._attempts.discard)
            failure = await asyncio.shield(attempt)
            if isinstance(failure, AuthenticationError):
                troubles.append(explain(failure))
                return
            if failure and not troubles and not urls[0].startswith("shm:"):
                troubles.append(explain(failure))
            await asyncio.sleep(_PAUSE)

    async def _attempt(self, gid: bytes, urls: list[str], *, finds: bool) -> Exception | None:
        try:
            connection = await self._endpoint.connect(*urls, timeout=_DIAL_SECONDS)
        except (RdmaError, RuntimeError) as failure:  # the second: the endpoint has closed
            return failure
        joining = asyncio.create_task(self._join(connection, gid, finds=finds))
        connection._scheduler.helpers.append(joining)
        self._joinings.add(joining)
        await asyncio.wait([joining])
        self._joinings.discard(joining)
        return None

    async def _join(self, connection: Connection, gid: bytes, *, finds: bool) -> None:
        if not await self._introduce(connection, gid):
            connection.abort()
        elif all(rail.kind != "shm" for rail in connection.rails):
            scheduler = connection._scheduler
            seeds = list(scheduler.rails)
            scheduler.add(tb.unpairable(self._table.site.acceptors))
            if finds:
                await Finder(scheduler, seeds).start()

    async def _settle(self) -> None:
        if self._joinings:
            await asyncio.wait(self._joinings, timeout=_DIAL_SECONDS)
