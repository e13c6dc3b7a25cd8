"""The relay as a whole. It keeps the map and the streams, and no payload passes through it."""

import asyncio
import contextlib
import errno
import logging
import os
import socket
import time
from collections.abc import Callable
from ipaddress import IPv4Network
from pathlib import Path
from typing import Any

import psutil

from aiotbrdma import thunderbolt
from aiotbrdma._api.endpoint import Endpoint
from aiotbrdma._control import secret
from aiotbrdma._control.discovery import cluster
from aiotbrdma._control.discovery.interfaces import Interface, read_interfaces
from aiotbrdma._control.peer import Peer
from aiotbrdma._control.server import Server
from aiotbrdma._errors import RdmaError
from aiotbrdma._rails import local_sockets, paths, sockets
from aiotbrdma._rails.streams.borrowing import reach_keeper
from aiotbrdma._relay import rates
from aiotbrdma._relay.hosts import Hosts
from aiotbrdma._relay.kernel import Kernel, open_kernel
from aiotbrdma._relay.map import Map
from aiotbrdma._relay.neighbours import Neighbours
from aiotbrdma._relay.records import MAX_ADDRESSES, Record, read_record
from aiotbrdma._relay.router import Router
from aiotbrdma._relay.routes import Routes

logger = logging.getLogger("aiotbrdma")

_TICK_SECONDS, _ROUND_SECONDS, _LEAST_PAUSE = 0.125, 2.0, 0.01
# Before it publishes, for the neighbours to answer; and at most, for their links to be measured.
_LISTENING_SECONDS, _SETTLING_SECONDS = 0.25, 4.0
# The kernel's events of links; of IPv4's addresses, routes and settings; and of IPv6's addresses.
_NETLINK_GROUPS = 0x1 | 0x10 | 0x40 | 0x800000 | 0x100
_MOST_PROGRAMS = 4096
_SECRET_SECONDS = 0.25
_TENTATIVE = 0x40


def claim_socket() -> socket.socket:
    with sockets.closed_on_error(socket.socket(socket.AF_UNIX)) as sock:
        try:
            sock.bind(cluster.SOCKET)
        except OSError as error:
            if error.errno == errno.EADDRINUSE:
                raise RdmaError(
                    f"a relay already runs on this host, as process {cluster.relay_pid()}; "
                    "stop that first"
                ) from None
            raise
        sock.listen(_MOST_PROGRAMS)
    return sock


async def run(name: str, network: IPv4Network, on_ready: Callable[[Map], object]) -> None:
    """Goes on until it is cancelled. With a new secret it starts anew, which interrupts nothing."""
    while True:
        used = secret.Secret(None).value()
        running = asyncio.create_task(_run_once(name, network, on_ready))
        watching = asyncio.create_task(_until_another_secret(used))
        try:
            await asyncio.wait([running, watching], return_when=asyncio.FIRST_COMPLETED)
        finally:
            running.cancel()
            watching.cancel()
            await asyncio.wait([running, watching])
        if not running.cancelled():
            return running.result()
        logger.warning("the secret has changed, so the relay meets its neighbours anew")


async def _until_another_secret(used: bytes) -> None:
    """One that is missing or damaged is probably being replaced."""
    path, seen = secret.secret_path(), None
    while True:
        await asyncio.sleep(_SECRET_SECONDS)
        with contextlib.suppress(OSError, RdmaError):
            status = path.stat()
            if (now := (status.st_ino, status.st_size, status.st_ctime_ns)) != seen:
                if secret.Secret(None).value() != used:
                    return
                seen = now


async def _run_once(name: str, network: IPv4Network, on_ready: Callable[[Map], object]) -> None:
    with claim_socket() as sock, contextlib.ExitStack() as stack:
        async with Endpoint(name=name) as endpoint, open_kernel() as kernel:
            table = endpoint._table
            if table.identity.encrypt:
                stack.enter_context(local_sockets.require_encryption())
            await (server := Server(table)).open_tcp(0)
            await _Relay(endpoint, server, kernel, network).run(sock, on_ready)


async def undo() -> None:
    with claim_socket():
        async with open_kernel() as kernel:
            try:
                await kernel.undo()
            except PermissionError:
                raise PermissionError("removing routes needs root; run this with sudo") from None


class _Relay:
    def __init__(
        self, endpoint: Endpoint, server: Server, kernel: Kernel, network: IPv4Network
    ) -> None:
        self._table, self._region = endpoint._table, rates.register_region(endpoint)
        self._hosts = hosts = Hosts(Record(cluster.this_host(), 0, endpoint.name, "", 0))
        self._neighbours = Neighbours(endpoint, server, lambda: hosts.own, self._meet)
        self._router = Router(kernel, network, hosts, self._neighbours)
        self._needs_review = asyncio.Event()
        self._programs, self._report = set[asyncio.StreamWriter](), (asyncio.Event(), b"")

    async def run(self, sock: socket.socket, on_ready: Callable[[Map], object]) -> None:
        with contextlib.closing(self._neighbours):
            await self._router.take_over()
            await self._router.review()
            async with asyncio.TaskGroup() as tasks:
                for work in (self._follow_kernel, self._follow_map, self._tick, self._route):
                    tasks.create_task(work())
                tasks.create_task(self._neighbours.accept())
                tasks.create_task(_keep_streams())
                await self._settle()
                # Until now programs have gone by the earlier relay's word, which was whole.
                async with await asyncio.start_unix_server(self._tell, sock=sock):
                    on_ready(self._hosts.map)
                    try:
                        await asyncio.Event().wait()
                    finally:
                        for writer in self._programs:  # so that they ask the next relay
                            writer.transport.abort()

    async def _settle(self) -> None:
        links, end = self._neighbours.links, time.monotonic() + _SETTLING_SECONDS

        async def until(condition: Callable[[], bool]) -> None:
            while not condition() and time.monotonic() < end:
                await asyncio.sleep(_TICK_SECONDS / 4)

        def is_measured() -> bool:
            heard = [link for link in links.values() if link.is_heard]
            is_met = len(heard) >= len(self._table.peers)
            return is_met and all(link.is_up and link.port.meter.rate for link in heard)

        def is_mapped() -> bool:
            hops = {(hop.near.port, hop.far) for hop in self._hosts.map.hops if hop.is_up}
            return all(key in hops for key, link in links.items() if link.is_heard)

        is_fresh = _has_tentative_address()
        await asyncio.sleep(_LISTENING_SECONDS)
        await until(lambda: not is_fresh or self._neighbours.has_all_interfaces)
        await until(is_measured)
        self._hosts.is_published = True
        self._update()
        self._hosts.note_change()
        await until(is_mapped)
        await self._router.review()

    # ---- This host's links ----

    async def _follow_kernel(self) -> None:
        before = None
        with sockets.new(socket.AF_NETLINK, socket.SOCK_RAW) as events:
            events.bind((0, _NETLINK_GROUPS))
            while True:
                with contextlib.suppress(OSError):  # an interface has gone meanwhile
                    interfaces = read_interfaces(self._table.interfaces)
                    self._neighbours.announce(interfaces, asks=interfaces != before)
                    self._hosts.update(other_addresses=_addresses_of(before := interfaces))
                for port in self._neighbours.ports.values():
                    port.look()
                self._update()
                if self._router.trouble:  # it may have passed
                    self._needs_review.set()
                await asyncio.sleep(_LEAST_PAUSE)
                with contextlib.suppress(OSError):  # the time is up, or all events have been read
                    async with asyncio.timeout(_ROUND_SECONDS):
                        await sockets.ready(events)
                    self._needs_review.set()
                    while events.recv(1):
                        pass

    async def _tick(self) -> None:
        while True:
            counters = psutil.net_io_counters(pernic=True, nowrap=False)
            for port in self._neighbours.ports.values():
                if own := counters.get(port.interface):
                    port.meter.sample(time.monotonic(), own.bytes_sent, own.bytes_recv)
            for link in self._neighbours.links.values():
                if not link.probe(self._router.ends_of(link)):
                    link.port.look()  # the event of a lost carrier may take a second
                if link.is_heard:
                    link.port.measure_if_due(link, self._hosts.map)
            self._update()
            await asyncio.sleep(_TICK_SECONDS)

    def _update(self) -> None:
        ports, links = self._neighbours.ports.values(), self._neighbours.links.values()
        self._hosts.update(
            ports=tuple(port.record for port in ports),
            links=tuple(link.record for link in links),
            strangers=self._neighbours.strangers(),
        )

    # ---- The map ----

    def _meet(self, peer: Peer) -> None:
        async def take(host: list[Any]) -> None:
            if self._hosts.take(record := read_record(host)):
                self._neighbours.learn(record, inherits=not self._hosts.is_published)

        secret.note_as_shared()
        peer.serve("record", take, host=list)
        peer.spawn(self._hosts.pass_on(peer), "sender of the map")
        self._update()
        self._needs_review.set()

    async def _follow_map(self) -> None:
        name, was_taken = self._hosts.own.name, False
        while True:
            await self._hosts.changed.wait()
            map = self._hosts.map
            self._neighbours.drop(
                lambda link: link.far.host in self._hosts.map.ghosts and not link.is_heard
            )
            is_taken = sum(map.hosts[id].name == name for id in map.reached) > 1
            if is_taken and not was_taken:
                logger.warning("another host is named %s too; give each relay its own --name", name)
            was_taken = is_taken
            self._needs_review.set()

    async def _route(self) -> None:
        while await self._needs_review.wait():
            self._needs_review.clear()
            for port in self._neighbours.ports.values():
                port.look()
            await self._router.review()

    # ---- Programs ----

    async def _tell(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        """A program that does not read misses all but the latest."""

        async def keep_telling() -> None:
            with contextlib.suppress(OSError):
                while True:
                    changed = self._hosts.changed
                    writer.write(self._latest_report())
                    await writer.drain()
                    await changed.wait()

        self._programs.add(writer)
        telling = asyncio.create_task(keep_telling())
        try:
            with contextlib.suppress(OSError, asyncio.CancelledError):
                if len(self._programs) <= _MOST_PROGRAMS:
                    await reader.read(1)  # it has gone
        finally:
            self._programs.remove(writer)
            telling.cancel()
            writer.transport.abort()

    def _latest_report(self) -> bytes:
        if self._report[0] is not self._hosts.changed:
            map = self._hosts.map
            routes = Routes(map)
            hosts = [routes.describe(id)._asdict() for id in map.in_cable_order()]
            fields = {
                "hosts": hosts,
                "records": [*map.hosts.values()],
                "trouble": self._router.trouble,
                "is_forming": map.is_forming(),
                "secret": secret.default_source(),
            }
            self._report = self._hosts.changed, local_sockets.encode(fields)
        return self._report[1]


def _addresses_of(interfaces: list[Interface]) -> tuple[str, ...]:
    """Also an address on a cable that is out still names this host."""
    fit_first = sorted(interfaces, key=lambda interface: not interface.is_usable)
    all = [a.ip for i in fit_first if i.name != paths.INTERFACE for a in i.addresses]
    own = [ip for ip in all if not ip.is_loopback and (ip.version == 4 or not ip.is_link_local)]
    return tuple(map(str, sorted(own, key=lambda ip: ip.version)[:MAX_ADDRESSES]))


def _has_tentative_address() -> bool:
    """Then a link has only just come up, and cannot be used for a second or two."""
    with contextlib.suppress(OSError):
        lines = Path("/proc/net/if_inet6").read_text().splitlines()
        return any(int(line.split()[4], 16) & _TENTATIVE for line in lines)
    return False


async def _keep_streams() -> None:
    """A keeper that a program starts would end with that program's container or login."""
    while True:
        with contextlib.suppress(OSError):
            for stream in thunderbolt.read_topology().streams:
                if os.access(device := stream.device.resolve(), os.R_OK | os.W_OK):
                    (await reach_keeper(device)).close()
        await asyncio.sleep(_ROUND_SECONDS)
