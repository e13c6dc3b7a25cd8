"""A directory with an endpoint to itself, which listens, and dials the GIDs that it needs."""

import asyncio
import contextlib
import errno
import ipaddress
from collections.abc import Sequence

from aiotbrdma._control.discovery.finder import find_rails
from aiotbrdma._control.discovery.interfaces import read_interfaces
from aiotbrdma._control.peer import Peer
from aiotbrdma._control.server import Server
from aiotbrdma._control.table import ConnectionTable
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


async def open_resolver(table: ConnectionTable, rails: Sequence[str]) -> "GidResolver":
    """It listens on each rail that it can, and dials the others. Without any, all are found."""
    urls = [rail_url.parse_either(rail) for rail in rails]
    server, to_dial = Server(table), []
    server.expect(urls)
    offers_all = all(map(rail_url.is_address, rails))
    if offers_all:
        await server.open_all(0)
    for rail, url in zip(rails, urls, strict=True):
        if url.kind != "shm" and not await _try_listening(server, rail, url):
            to_dial.append(rail)
    uses_shm = offers_all or any(url.kind == "shm" for url in urls)
    acceptors = [acceptor for acceptor in server.acceptors if isinstance(acceptor, TcpAcceptor)]
    gid = gids.new(*_hint(table, acceptors))
    if uses_shm:
        await server.open([gids.shm_url(gid)])
    return GidResolver(table, gid, server, to_dial, uses_shm=uses_shm)


async def _try_listening(server: Server, rail: str, url: RailUrl) -> bool:
    if rail_url.is_address(rail) or (url.kind == "tb" and tb.stands_alone(url)):
        return False
    try:
        await server.open([url])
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
    table: ConnectionTable, acceptors: Sequence[TcpAcceptor]
) -> tuple[ipaddress.IPv4Address | None, int]:
    """For a peer that is behind a router, and so hears no question."""
    interfaces = [i for i in read_interfaces(table.interfaces) if i.is_up]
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
        table: ConnectionTable,
        gid: bytes,
        server: Server,
        to_dial: list[str],
        *,
        uses_shm: bool,
    ) -> None:
        super().__init__(table, gid)
        self._to_dial, self._uses_shm = to_dial, uses_shm
        acceptors = [acceptor for acceptor in server.acceptors if isinstance(acceptor, TcpAcceptor)]
        is_on_links = any(
            not ipaddress.ip_address(acceptor.host).is_loopback for acceptor in acceptors
        )
        self.tcp_port = (acceptors[0].url.port or 0) if acceptors else 0
        self._hears_other_hosts = any(a.url.kind != "shm" for a in server.acceptors)
        self._hints: dict[bytes, RailUrl] = {}
        self._beacon = beacon.Beacon(gid, acceptors) if is_on_links else None
        self._joinings: set[asyncio.Task[None]] = set()
        self._accepting = asyncio.create_task(self._accept(server))

    def close(self) -> None:
        super().close()
        if self._beacon and not self.loop.is_closed():
            self._beacon.close()
        self._beacon = None

    def want_at(self, gid: bytes, hint: RailUrl | None) -> asyncio.Task[bool]:
        """As `want`, for a device that is said to listen there."""
        search = self.want(gid)
        if hint:
            self._hints[gid] = hint
            search.add_done_callback(lambda _: self._hints.pop(gid, None))
        return search

    def can_only_wait_for(self, gid: bytes) -> bool:
        """Whether that device must dial us, which it does only once it has been told our GID."""
        can_dial = self._to_dial or (self.tcp_port and gids.hint(gid))
        return gids.is_ours(gid) and gid != self.gid and self._hears_other_hosts and not can_dial

    async def _accept(self, server: Server) -> None:
        with contextlib.suppress(RdmaError):
            while True:
                await server.accept()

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
            for hint in (self._hints.get(gid), gids.hint(gid)):
                if hint and self.tcp_port:
                    try_address(hint)
            if self._beacon:
                await beacon.search(gid, self._table.interfaces, try_address)
            await asyncio.Event().wait()  # the peer may dial us

    async def _keep_trying(
        self, gid: bytes, urls: list[str], troubles: list[str], *, finds: bool
    ) -> None:
        while True:
            try:
                if finds:
                    peer = await self._table.reach(rail_url.parse_all(urls), _DIAL_SECONDS)
                else:
                    peer = await self._table.connect(urls, _DIAL_SECONDS)
            except AuthenticationError as error:
                troubles.append(explain(error))
                return
            except (RdmaError, RuntimeError) as error:  # the second: the endpoint has closed
                if not troubles and not urls[0].startswith("shm:"):
                    troubles.append(explain(error))
            else:
                self._joinings.add(joining := peer.spawn(self._join(peer, gid, finds), "greeting"))
                joining.add_done_callback(self._joinings.discard)
                await asyncio.wait([joining])
            await asyncio.sleep(_PAUSE)

    async def _join(self, peer: Peer, gid: bytes, finds: bool) -> None:
        if not await self._introduce(peer, gid):
            peer.abort()
        elif all(rail.url.kind != "shm" for rail in peer.rails):
            seeds = [rail for rail in peer.rails if not rail.opener]
            peer.scheduler.add(tb.unpairable(self._table.acceptors))
            if finds:
                await find_rails(peer, seeds)

    async def _settle(self) -> None:
        if self._joinings:
            await asyncio.wait(self._joinings, timeout=_DIAL_SECONDS)
