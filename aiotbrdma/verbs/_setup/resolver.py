"""A directory with an endpoint to itself, which listens, and dials the GIDs that it needs."""

import asyncio
import contextlib
import errno
import ipaddress
import socket
from collections.abc import Callable, Sequence
from typing import Any

from aiotbrdma._control.discovery.beacon import Beacon
from aiotbrdma._control.discovery.interfaces import own_addresses, read_interfaces
from aiotbrdma._control.finder import find_rails
from aiotbrdma._control.peer import Peer
from aiotbrdma._control.server import Server
from aiotbrdma._control.table import ConnectionTable
from aiotbrdma._errors import AuthenticationError, RdmaError, explain
from aiotbrdma._rails import tb
from aiotbrdma._rails import url as rail_url
from aiotbrdma._rails.rail import Purpose
from aiotbrdma._rails.tcp import TcpAcceptor
from aiotbrdma._rails.url import RailUrl
from aiotbrdma.verbs._setup import gids
from aiotbrdma.verbs._setup.directory import Directory

# A peer on this host answers sooner, and then no link is asked.
_HEAD_START = 0.05
_DIAL_SECONDS = 3.0
_PAUSE, _LONGEST_PAUSE = 0.25, 1.0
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
    own = [*(a.ip for a in own_addresses(table.interfaces)), ipaddress.IPv4Address("127.0.0.1")]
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
        has_other_kinds = any(a.url.kind not in ("shm", "tcp") for a in server.acceptors)
        self.reaches_hosts = is_on_links or has_other_kinds or bool(to_dial)
        self._hints: dict[bytes, RailUrl] = {}
        self._acceptors = acceptors
        # What to do with an answer, for each GID that is being searched for.
        self._askers: dict[bytes, Callable[[RailUrl], None]] = {}
        self._beacon = Beacon([gid], gid, self._port_for, self._hear_of) if is_on_links else None
        self._joinings: set[asyncio.Task[None]] = set()
        self._accepting = asyncio.create_task(self._accept(server))

    def close(self) -> None:
        super().close()
        if self._beacon:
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

    def _port_for(self, interface: str, asker: Any) -> int | None:
        family = socket.AF_INET6 if ":" in asker[0] else socket.AF_INET
        with socket.socket(family, socket.SOCK_DGRAM) as route:
            route.setsockopt(socket.SOL_SOCKET, socket.SO_BINDTODEVICE, interface.encode())
            route.connect(asker)
            ours = route.getsockname()[0].partition("%")[0]
        fitting = (ours, "::", "0.0.0.0" if "." in ours else "")
        return next((each.url.port for each in self._acceptors if each.host in fitting), None)

    def _hear_of(self, gid: bytes, _: bytes, url: RailUrl) -> None:
        if gid in self._askers:
            self._askers[gid](url)

    async def _ask_links(
        self, beacon: Beacon, gid: bytes, found: Callable[[RailUrl], None]
    ) -> None:
        """Goes on until it is cancelled."""
        self._askers[gid], pause = found, _HEAD_START
        try:
            while True:
                interfaces = await asyncio.to_thread(read_interfaces, self._table.interfaces)
                beacon.ask(gid, [interface for interface in interfaces if interface.is_usable])
                await asyncio.sleep(pause := min(2 * pause, _LONGEST_PAUSE))
        finally:
            if self._askers.get(gid) is found:
                del self._askers[gid]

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
                await self._ask_links(self._beacon, gid, try_address)
            await asyncio.Event().wait()  # the peer may dial us

    async def _keep_trying(
        self, gid: bytes, urls: list[str], troubles: list[str], *, finds: bool
    ) -> None:
        while True:
            try:
                if finds:
                    peer = await self._table.reach(
                        rail_url.parse_all(urls), _DIAL_SECONDS, Purpose.SEARCH
                    )
                else:
                    peer = await self._table.connect(urls, _DIAL_SECONDS)
            except AuthenticationError as error:
                troubles.append(explain(error))
                return
            except (RdmaError, RuntimeError) as error:  # the second: the endpoint has closed
                if not troubles and not urls[0].startswith("shm:"):
                    troubles.append(explain(error))
            else:
                joining = peer.spawn(self._join(peer, gid, troubles, finds), "greeting")
                self._joinings.add(joining)
                joining.add_done_callback(self._joinings.discard)
                await asyncio.wait([joining])
            await asyncio.sleep(_PAUSE)

    async def _join(self, peer: Peer, gid: bytes, troubles: list[str], finds: bool) -> None:
        seeds = list(peer.rails)
        # The device may move payload as soon as it is introduced.
        if searches_first := any(seed.is_excluded for seed in seeds):
            try:
                await find_rails(peer, seeds)
            except RdmaError as error:
                troubles.append(explain(error))
                peer.abort()
        if not await self._introduce(peer, gid):
            peer.abort()
        elif all(rail.url.kind != "shm" for rail in peer.rails):
            peer.scheduler.add(tb.unpairable(self._table.acceptors))
            if finds and not searches_first:
                await find_rails(peer, seeds)

    async def _settle(self) -> None:
        if self._joinings:
            await asyncio.wait(self._joinings, timeout=_DIAL_SECONDS)
