"""tcp:// rails."""

import asyncio
import contextlib
import socket
from collections.abc import Iterable
from typing import Any

from aiotbrdma._engine.native import Handle
from aiotbrdma._engine.rails import RailMaker
from aiotbrdma._rails import sockets
from aiotbrdma._rails.rail import DialAttempt
from aiotbrdma._rails.url import RailUrl
from aiotbrdma._rails.wire import Acceptor, AcceptorOwner, Wire

# The kernel would repeat a lost SYN only after 1, 3 and 7 seconds. A fresh socket is sooner.
_CONNECT_SECONDS = 0.75


def plain_host(host: str) -> str:
    """An IPv4 address as such, also on a socket of IPv6."""
    return host.removeprefix("::ffff:") if "." in host else host


class TcpWire(sockets.SocketWire):
    def local_host(self) -> str:
        return plain_host(self.socket.getsockname()[0])

    def make_rail(self, maker: RailMaker) -> Handle:
        return maker.tcp(self.socket.fileno())


async def resolve(url: RailUrl) -> list[tuple[socket.AddressFamily, Any]]:
    try:
        found = socket.getaddrinfo(
            url.place, url.port, type=socket.SOCK_STREAM, flags=socket.AI_NUMERICHOST
        )
    except socket.gaierror:
        found = await asyncio.to_thread(
            socket.getaddrinfo, url.place, url.port, type=socket.SOCK_STREAM
        )
    # IPv4 first: both ends then pick the same address of a name such as localhost.
    return sorted({(entry[0], entry[4]): None for entry in found}, key=lambda pair: pair[0])


def _new_socket(family: socket.AddressFamily, url: RailUrl) -> socket.socket:
    sock = sockets.adopt(socket.socket(family, socket.SOCK_STREAM))
    try:
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        # Windows keep the queues short, so BBR's pacing and probing would only cost.
        with contextlib.suppress(OSError):
            sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_CONGESTION, b"reno")
        if interface := url.option("interface"):
            sock.setsockopt(socket.SOL_SOCKET, socket.SO_BINDTODEVICE, interface.encode())
    except BaseException:
        sock.close()
        raise
    return sock


async def _connect(family: socket.AddressFamily, address: Any, url: RailUrl) -> socket.socket:
    sock = _new_socket(family, url)
    try:
        if source := url.option("source"):
            sock.bind(socket.getaddrinfo(source, 0, family, flags=socket.AI_NUMERICHOST)[0][4])
        async with asyncio.timeout(_CONNECT_SECONDS):
            await sockets.connect(sock, address)
        if sock.getsockname() == sock.getpeername():
            # With no listener, TCP can connect a socket to itself, which would occupy the port.
            sock.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, b"\1\0\0\0\0\0\0\0")
            raise ConnectionRefusedError("Connection refused")
    except BaseException:
        sock.close()
        raise
    return sock


async def dial(attempt: DialAttempt) -> Wire:
    return await open_wire(attempt.rail.url)


async def open_wire(url: RailUrl) -> TcpWire:
    *others, last = await resolve(url)
    for family, address in others:
        with contextlib.suppress(OSError):
            return TcpWire(await _connect(family, address, url), url)
    return TcpWire(await _connect(*last, url), url)


def _local_url(sock: socket.socket, url: RailUrl) -> RailUrl:
    host, port, *rest = sock.getsockname()
    if rest and rest[1] and "%" not in host:
        host = f"{host}%{socket.if_indextoname(rest[1])}"
    return url.at(plain_host(host), port)


def any_address() -> str:
    try:
        socket.socket(socket.AF_INET6).close()
    except OSError:
        return "0.0.0.0"
    return "::"


class TcpAcceptor:
    def __init__(
        self, family: socket.AddressFamily, address: Any, url: RailUrl, owner: AcceptorOwner
    ) -> None:
        self._family, self._address, self._owner = family, address, owner
        self._sockets: dict[int, sockets.SocketAcceptor] = {}
        self._main = self._open(url, 0)
        self._address = self._main.getsockname()
        self.url = url.at(url.place, self._address[1])

    @property
    def host(self) -> str:
        return str(self._address[0]).partition("%")[0]

    def _open(self, url: RailUrl, index: int) -> socket.socket:
        sock = _new_socket(self._family, url)
        try:
            sock.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            sock.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, bool(index))
            if self._family == socket.AF_INET6:
                sock.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY, 0)
            sock.bind(self._address)
            self._sockets[index] = sockets.SocketAcceptor(
                sock,
                url,
                self._owner,
                lambda accepted: TcpWire(accepted, _local_url(accepted, url)),
            )
        except BaseException:
            sock.close()
            raise
        return sock

    def answer_on(self, interfaces: Iterable[str]) -> None:
        """Adds a socket bound to each. Otherwise all links of one subnet would answer over one."""
        if self.url.option("interface") or not self._sockets:
            return
        # Set only now, so that a second listener on this port still fails.
        self._main.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, 1)
        present = {index for index, _ in socket.if_nameindex()}
        for index in self._sockets.keys() - present - {0}:
            self._sockets.pop(index).close()
        for name in interfaces:
            with contextlib.suppress(OSError):
                if (index := socket.if_nametoindex(name)) not in self._sockets:
                    self._open(self.url.given(interface=name), index)

    def close(self) -> None:
        while self._sockets:
            self._sockets.popitem()[1].close()


async def listen(url: RailUrl, owner: AcceptorOwner) -> Acceptor:
    return TcpAcceptor(*(await resolve(url))[0], url, owner)
