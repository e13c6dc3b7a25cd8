"""tcp:// rails."""

import asyncio
import contextlib
import functools
import random
import socket
from collections.abc import Iterable
from typing import Any

from aiotbrdma._engine.native import Handle
from aiotbrdma._engine.rails import RailMaker
from aiotbrdma._rails import paths, sockets
from aiotbrdma._rails.rail import DialAttempt
from aiotbrdma._rails.url import FREE_PORTS, RailUrl, is_loopback
from aiotbrdma._rails.wire import Acceptor, AcceptorOwner, Greeter, Wire
from aiotbrdma._tasks import in_daemon_thread

# The kernel would repeat a lost SYN only after 1, 3 and 7 seconds. A fresh socket is sooner.
CONNECT_SECONDS = 0.75
# Round a ring, the routes there and back return at different moments.
_FORWARDED_SECONDS = 0.2
_IP_FREEBIND = 15

_shuffler = random.SystemRandom()


def plain_host(host: str) -> str:
    """Strips the prefix that a socket of IPv6 gives to an IPv4 address."""
    return host.removeprefix("::ffff:") if "." in host else host


class TcpWire(sockets.SocketWire):
    def __init__(self, sock: socket.socket, url: RailUrl, *, is_accepted: bool = False) -> None:
        super().__init__(sock, url)
        self._is_accepted = is_accepted

    @functools.cached_property
    def _path(self) -> paths.Path:
        return paths.path_of(self.socket, is_accepted=self._is_accepted)

    @property
    def is_private(self) -> bool:
        return self._path.is_private

    @property
    def interface(self) -> str:
        return self._path.interface

    def stay_private(self) -> None:
        if self._path.needs_binding:
            paths.stay_on(self.socket, self.interface)

    def url_at_peer(self, port: int) -> RailUrl:
        """Returns the URL of another port at the peer's address, by the same link."""
        url = _url_of(self.socket.getpeername(), RailUrl("tcp", ""))
        interface = self.url.option("interface")
        return (url.given(interface=interface) if interface else url).at(url.place, port)

    def local_host(self) -> str:
        return plain_host(self.socket.getsockname()[0])

    def make_rail(self, maker: RailMaker) -> Handle:
        return maker.tcp(self.socket.fileno())


async def resolve(url: RailUrl) -> list[tuple[socket.AddressFamily, Any]]:
    look_up = functools.partial(socket.getaddrinfo, url.place, url.port, type=socket.SOCK_STREAM)
    try:
        found = look_up(flags=socket.AI_NUMERICHOST)
    except socket.gaierror:
        # Not in the loop's executor, for which the program would wait if no name server answers.
        found = await in_daemon_thread(look_up)
    # IPv4 first: both ends then pick the same address of a name such as localhost.
    return sorted({(entry[0], entry[4]): None for entry in found}, key=lambda pair: pair[0])


def bind_free_port(sock: socket.socket, address: Any) -> None:
    """Binds to a free port: one that the firewall lets through, while those last."""
    for port in () if is_loopback(address[0]) else _shuffler.sample(FREE_PORTS, len(FREE_PORTS)):
        with contextlib.suppress(OSError):
            return sock.bind((address[0], port, *address[2:]))
    return sock.bind(address)


def _new_socket(family: socket.AddressFamily, url: RailUrl) -> socket.socket:
    with sockets.closed_on_error(sockets.new(family)) as sock:
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        # Windows keep the queues short, so BBR's pacing and probing would only cost.
        with contextlib.suppress(OSError):
            sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_CONGESTION, b"reno")
        if interface := url.option("interface"):
            sock.setsockopt(socket.SOL_SOCKET, socket.SO_BINDTODEVICE, interface.encode())
    return sock


async def _connect(
    family: socket.AddressFamily, address: Any, url: RailUrl, seconds: float
) -> socket.socket:
    with sockets.closed_on_error(_new_socket(family, url)) as sock:
        if source := url.option("source"):
            sock.bind(socket.getaddrinfo(source, 0, family, flags=socket.AI_NUMERICHOST)[0][4])
        async with asyncio.timeout(seconds):
            await sockets.connect(sock, address)
        if sock.getsockname() == sock.getpeername():
            # With no listener, TCP can connect a socket to itself, which would occupy the port.
            sock.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, b"\1\0\0\0\0\0\0\0")
            raise ConnectionRefusedError("Connection refused")
    return sock


async def dial(attempt: DialAttempt) -> Wire:
    rail = attempt.rail
    return await open_wire(rail.url, _FORWARDED_SECONDS if rail.path else CONNECT_SECONDS)


async def open_wire(url: RailUrl, seconds: float = CONNECT_SECONDS) -> TcpWire:
    *others, last = await resolve(url)
    for family, address in others:
        with contextlib.suppress(OSError):
            return TcpWire(await _connect(family, address, url, seconds), url)
    return TcpWire(await _connect(*last, url, seconds), url)


def host_of(address: Any) -> str:
    host, _, *rest = address
    if rest and rest[1] and "%" not in host:
        host = f"{host}%{socket.if_indextoname(rest[1])}"
    return plain_host(host)


def _url_of(address: Any, url: RailUrl) -> RailUrl:
    return url.at(host_of(address), address[1])


def any_address() -> str:
    try:
        socket.socket(socket.AF_INET6).close()
    except OSError:
        return "0.0.0.0"
    return "::"


def free_port() -> int:
    """Finds a port on which a listener can take every address, of IPv4 and of IPv6."""
    host = any_address()
    with socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET) as sock:
        if sock.family == socket.AF_INET6:
            sock.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY, 0)
        bind_free_port(sock, (host, 0))
        return int(sock.getsockname()[1])


class TcpAcceptor:
    def __init__(
        self, family: socket.AddressFamily, address: Any, url: RailUrl, owner: Greeter
    ) -> None:
        self._owner = owner
        # By the index of the interface and the address that each is bound to.
        self._sockets: dict[tuple[int, str], sockets.SocketAcceptor] = {}
        self._main = self._open(family, address, url, (0, ""))
        host, port, *_ = self._main.getsockname()
        self.host, self.url = str(host).partition("%")[0], url.at(url.place, port)

    def _open(
        self, family: socket.AddressFamily, address: Any, url: RailUrl, key: tuple[int, str]
    ) -> socket.socket:
        def make_wire(accepted: socket.socket) -> Wire:
            return TcpWire(accepted, _url_of(accepted.getsockname(), url), is_accepted=True)

        with sockets.closed_on_error(_new_socket(family, url)) as sock:
            if family == socket.AF_INET6:
                sock.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY, 0)
            if key[0]:
                sock.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, 1)
                sock.setsockopt(socket.IPPROTO_IP, _IP_FREEBIND, 1)  # a new address is tentative
            if address[1]:
                sock.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
                sock.bind(address)
            else:
                bind_free_port(sock, address)
                sock.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            self._sockets[key] = sockets.SocketAcceptor(sock, url, self._owner, make_wire)
        return sock

    def bind_to_each(self, places: Iterable[tuple[str, str]]) -> None:
        """Adds a socket bound to each interface and address. Otherwise all links of one subnet
        would answer over one. What comes for the cluster's addresses may return by any link."""
        if self.url.option("interface") or not self._sockets:
            return
        # Set only now, so that a second listener on this port still fails.
        self._main.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, 1)
        wanted = {(0, "")}
        for name, host in places:
            with contextlib.suppress(OSError):
                wanted.add(key := (socket.if_nametoindex(name), host))
                if key not in self._sockets:
                    family = socket.AF_INET6 if ":" in host else socket.AF_INET
                    self._open(family, (host, self.url.port), self.url.given(interface=name), key)
        indices = {index for index, _ in socket.if_nameindex()}
        # Those of an interface that is only down stay, for the rails that will be redialled.
        for key in self._sockets.keys() - wanted:
            if key[0] not in indices or any(key[0] == index for index, _ in wanted):
                self._sockets.pop(key).close()

    def close(self) -> None:
        while self._sockets:
            self._sockets.popitem()[1].close()


async def listen(url: RailUrl, owner: AcceptorOwner) -> Acceptor:
    return TcpAcceptor(*(await resolve(url))[0], url, owner)
