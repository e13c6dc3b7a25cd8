"""Asking every link who has a GID, as ARP does for an address. An answer proves nothing: it only
says where to try the handshake."""

import asyncio
import contextlib
import logging
import socket
from collections.abc import Callable, Sequence
from typing import Any

from aiotbrdma._control.discovery.broadcast import EVERYONE, link_socket, plain_host, url_of_sender
from aiotbrdma._control.discovery.interfaces import InterfaceFilter, read_interfaces
from aiotbrdma._errors import explain
from aiotbrdma._rails import sockets
from aiotbrdma._rails.tcp import TcpAcceptor, any_address
from aiotbrdma._rails.url import DEFAULT_PORT, RailUrl

logger = logging.getLogger("aiotbrdma")

# Then the GID, and the port. An answer is no longer than its question.
_QUESTION, _ANSWER = b"TBR?\x01", b"TBR!\x01"
_MESSAGE_BYTES = len(_QUESTION) + 16 + 2
_FIRST_PAUSE, _LONGEST_PAUSE = 0.05, 1.0


class Beacon:
    """Answers whoever knows this GID. All devices of a host share the port."""

    def __init__(self, gid: bytes, acceptors: Sequence[TcpAcceptor]) -> None:
        self._gid, self._acceptors = gid, acceptors
        self._loop = asyncio.get_running_loop()
        everywhere = any_address()
        family = socket.AF_INET6 if ":" in everywhere else socket.AF_INET
        self._socket = sockets.adopt(socket.socket(family, socket.SOCK_DGRAM))
        try:
            self._socket.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            if ":" in everywhere:
                self._socket.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY, 0)
            self._socket.bind((everywhere, DEFAULT_PORT))
        except OSError as error:
            logger.warning(
                "peers may not find this device: UDP port %d: %s", DEFAULT_PORT, explain(error)
            )
        self._loop.add_reader(self._socket.fileno(), self._answer)

    def _answer(self) -> None:
        with contextlib.suppress(OSError):
            question, asker = self._socket.recvfrom(_MESSAGE_BYTES + 1)
            if question == _QUESTION + self._gid + bytes(2) and (port := self._port_for(asker)):
                self._socket.sendto(_ANSWER + self._gid + port.to_bytes(2, "big"), asker)

    def _port_for(self, asker: Any) -> int | None:
        with socket.socket(self._socket.family, socket.SOCK_DGRAM) as route:
            route.connect(asker)
            ours = plain_host(route.getsockname())
        fitting = (ours, "::", "0.0.0.0" if "." in ours else "")
        return next(
            (acceptor.url.port for acceptor in self._acceptors if acceptor.host in fitting), None
        )

    def close(self) -> None:
        self._loop.remove_reader(self._socket.fileno())
        self._socket.close()


async def search(gid: bytes, wanted: InterfaceFilter, found: Callable[[RailUrl], object]) -> None:
    """Goes on until it is cancelled."""
    loop, pause = asyncio.get_running_loop(), _FIRST_PAUSE

    def hear(sock: socket.socket, interface: str) -> None:
        with contextlib.suppress(OSError):
            answer, source = sock.recvfrom(_MESSAGE_BYTES + 1)
            if answer[:-2] == _ANSWER + gid:
                found(url_of_sender(source, interface, int.from_bytes(answer[-2:], "big")))

    while True:
        interfaces = await asyncio.to_thread(read_interfaces, wanted)
        with contextlib.ExitStack() as stack:
            for name in [interface.name for interface in interfaces if interface.is_usable]:
                for family, everyone in EVERYONE.items():
                    with contextlib.suppress(OSError):
                        sock = stack.enter_context(link_socket(family, name))
                        sock.sendto(_QUESTION + gid + bytes(2), (everyone, DEFAULT_PORT))
                        loop.add_reader(sock.fileno(), hear, sock, name)
                        stack.callback(loop.remove_reader, sock.fileno())
            await asyncio.sleep(pause)
        pause = min(2 * pause, _LONGEST_PAUSE)
