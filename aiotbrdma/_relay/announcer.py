"""How relays on one link find each other. An announcement proves nothing: it only says where to try
the handshake."""

import asyncio
import contextlib
import socket
import struct
from collections.abc import Callable

from aiotbrdma._control.discovery.broadcast import EVERYONE, link_socket, url_of_sender
from aiotbrdma._control.discovery.interfaces import Interface, InterfaceFilter, read_interfaces
from aiotbrdma._rails import sockets
from aiotbrdma._rails.url import RailUrl

# In UDP for announcements, and if it is free, in TCP for rails.
PORT = 27471
_ANNOUNCEMENT = struct.Struct(">5s16sH")  # mark, the endpoint's id, its TCP port
_MARK = b"TBR>\x01"
_SECONDS_BETWEEN, _LEAST_PAUSE = 2.0, 0.02
# The kernel's news of links, and of their IPv4 and IPv6 addresses.
_NETLINK_GROUPS = 0x1 | 0x10 | 0x100


class Announcer:
    def __init__(
        self,
        wanted: InterfaceFilter,
        endpoint_id: str,
        port: int,
        on_interfaces: Callable[[list[Interface]], object],
        on_relay: Callable[[str, RailUrl], object],
    ) -> None:
        self._wanted, self._on_interfaces, self._on_relay = wanted, on_interfaces, on_relay
        self._own = _ANNOUNCEMENT.pack(_MARK, bytes.fromhex(endpoint_id), port)
        self._loop, self._is_due = asyncio.get_running_loop(), asyncio.Event()
        # By the interface's index, since a cable that returns makes a new one under the old name.
        self._sockets: dict[tuple[int, socket.AddressFamily], socket.socket] = {}

    def announce_soon(self) -> None:
        self._is_due.set()

    async def run(self) -> None:
        with sockets.adopt(socket.socket(socket.AF_NETLINK, socket.SOCK_RAW)) as news:
            news.bind((0, _NETLINK_GROUPS))
            self._loop.add_reader(news.fileno(), self._take_news, news)
            try:
                while True:
                    self._is_due.clear()
                    with contextlib.suppress(OSError):  # an interface has gone meanwhile
                        self._announce(read_interfaces(self._wanted))
                    await asyncio.sleep(_LEAST_PAUSE)
                    with contextlib.suppress(TimeoutError):
                        async with asyncio.timeout(_SECONDS_BETWEEN):
                            await self._is_due.wait()
            finally:
                self._loop.remove_reader(news.fileno())
                self._close(set(self._sockets))

    def _take_news(self, news: socket.socket) -> None:
        with contextlib.suppress(OSError):
            news.recv(1)
        self._is_due.set()

    def _announce(self, interfaces: list[Interface]) -> None:
        self._on_interfaces(interfaces)
        usable = {socket.if_nametoindex(i.name): i.name for i in interfaces if i.is_usable}
        self._close({key for key in self._sockets if key[0] not in usable})
        for index, name in usable.items():
            for family, everyone in EVERYONE.items():
                with contextlib.suppress(OSError):  # it has no address of this family
                    if (index, family) not in self._sockets:
                        self._sockets[index, family] = sock = link_socket(family, name, PORT)
                        self._loop.add_reader(sock.fileno(), self._hear, sock, name)
                    self._sockets[index, family].sendto(self._own, (everyone, PORT))

    def _hear(self, sock: socket.socket, interface: str) -> None:
        with contextlib.suppress(OSError, struct.error):
            announcement, sender = sock.recvfrom(_ANNOUNCEMENT.size + 1)
            mark, endpoint_id, port = _ANNOUNCEMENT.unpack(announcement)
            if mark == _MARK and announcement != self._own:
                self._on_relay(endpoint_id.hex(), url_of_sender(sender, interface, port))

    def _close(self, keys: set[tuple[int, socket.AddressFamily]]) -> None:
        for key in keys:
            self._loop.remove_reader(self._sockets[key].fileno())
            self._sockets.pop(key).close()
