"""The one question and answer in UDP: who has this key, and on which TCP port does it listen?

A question goes to a whole link, as ARP's does, or to one host. An answer proves nothing: it only
says where to try the handshake.
"""

import asyncio
import contextlib
import errno
import logging
import re
import socket
import struct
from collections.abc import Callable, Collection, Iterable
from typing import Any

from aiotbrdma._control.discovery.interfaces import Interface
from aiotbrdma._errors import explain
from aiotbrdma._rails import sockets, tcp
from aiotbrdma._rails.url import DEFAULT_PORT, RailUrl

logger = logging.getLogger("aiotbrdma")

# A mark, the kind, a key, an id and a TCP port. An answer is no longer than its question.
_MESSAGE, _MARK = struct.Struct(">5sB16s16sH"), b"TBR?\x02"
_ASK_LINK, _ASK_HOST, _ANSWER = range(3)
_NOBODY = bytes(16)
_FIRST_PAUSE, _LONGEST_PAUSE = 0.05, 1.0
_PUBLISHED = "aiotbrdma-key/"
_IP_PKTINFO = 8


class Beacon:
    """Asks and answers in UDP. A host's beacons share the port, and each hears a whole link."""

    def __init__(
        self,
        keys: Collection[bytes] = (),
        id: bytes = _NOBODY,
        port_for: Callable[[str, Any], int | None] = lambda interface, asker: None,
        on_answer: Callable[[bytes, bytes, RailUrl], object] = lambda key, id, url: None,
    ) -> None:
        self._keys, self._id, self._port_for, self._on_answer = keys, id, port_for, on_answer
        self._loop = asyncio.get_running_loop()
        self._sockets: dict[int, socket.socket] = {}
        for version in (6, 4):
            try:
                self._sockets[version] = sock = _shared_socket(version)
                self._loop.add_reader(sock.fileno(), self._hear, version)
            except OSError as error:
                if error.errno != errno.EAFNOSUPPORT:
                    cause = f"UDP port {DEFAULT_PORT}: {explain(error)}"
                    logger.warning("other hosts may not find this one: %s", cause)

    def close(self) -> None:
        while self._sockets:
            with self._sockets.popitem()[1] as sock:
                if sock.fileno() >= 0 and not self._loop.is_closed():
                    self._loop.remove_reader(sock.fileno())

    def ask(self, key: bytes, interfaces: Iterable[Interface]) -> None:
        self._tell_links(_MESSAGE.pack(_MARK, _ASK_LINK, key, self._id, 0), interfaces)

    def announce(self, port: int, interfaces: Collection[Interface]) -> None:
        for key in self._keys:
            self._tell_links(_MESSAGE.pack(_MARK, _ANSWER, key, self._id, port), interfaces)

    def _tell_links(self, message: bytes, interfaces: Iterable[Interface]) -> None:
        for interface in interfaces:
            for version in sorted({a.version for a in interface.addresses}, reverse=True):
                with contextlib.suppress(OSError, KeyError):  # its address is not ready
                    self._tell_link(message, version, socket.if_nametoindex(interface.name))

    def _tell_link(self, message: bytes, version: int, index: int) -> None:
        """Sends to the whole link, even an answer: a firewall cannot tell it was asked for."""
        if version == 6:
            self._sockets[6].sendto(message, ("ff02::1", DEFAULT_PORT, 0, index))
        else:
            way = [(socket.IPPROTO_IP, _IP_PKTINFO, struct.pack("I8x", index))]
            self._sockets[4].sendmsg([message], way, 0, ("255.255.255.255", DEFAULT_PORT))

    def _hear(self, version: int) -> None:
        sock = self._sockets[version]
        with contextlib.suppress(OSError, ValueError, struct.error):
            message, [(level, option, arrival)], _, sender = sock.recvmsg(_MESSAGE.size + 1, 64)
            mark, kind, key, id, port = _MESSAGE.unpack(message)
            (index,) = struct.unpack_from("I", arrival, 16 if version == 6 else 0)
            interface = socket.if_indextoname(index)
            if mark != _MARK or id == self._id != _NOBODY:
                return
            if kind == _ANSWER:
                host = sender[0].partition("%")[0] + f"%{interface}" * sender[0].startswith("fe80:")
                self._on_answer(key, id, RailUrl("tcp", host, port).given(interface=interface))
            elif kind == _ASK_HOST:
                answer = _MESSAGE.pack(_MARK, _ANSWER, key, *look_up(key, id))
                # From the address that was asked, but by whichever link leads back.
                source = bytes(4) + arrival[4:] if version == 4 else arrival[:16] + bytes(4)
                sock.sendmsg([answer], [(level, option, source)], 0, sender)
            elif key in self._keys and (own := self._port_for(interface, sender)) is not None:
                self._tell_link(_MESSAGE.pack(_MARK, _ANSWER, key, self._id, own), version, index)


def _shared_socket(version: int) -> socket.socket:
    family = socket.AF_INET6 if version == 6 else socket.AF_INET
    with sockets.closed_on_error(sockets.new(family, socket.SOCK_DGRAM)) as sock:
        for option in (socket.SO_REUSEADDR, socket.SO_REUSEPORT, socket.SO_BROADCAST):
            sock.setsockopt(socket.SOL_SOCKET, option, 1)
        if version == 6:
            sock.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY, 1)
            sock.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_RECVPKTINFO, 1)
        else:
            sock.setsockopt(socket.IPPROTO_IP, _IP_PKTINFO, 1)
        sock.bind(("", DEFAULT_PORT))
    return sock


# ---- Asking one host. Only one of its beacons hears that, so each answers for all. ----


def publish(key: bytes, id: bytes, port: int) -> socket.socket:
    """Publishes an answer as the name of the socket that it returns, while that is open."""
    sock = sockets.new(socket.AF_UNIX)
    sock.bind(f"\0{_PUBLISHED}{key.hex()}/{id.hex()}/{port}")
    return sock


def look_up(*keys: bytes) -> tuple[bytes, int]:
    listed = sockets.list_unix_sockets()
    for key in keys:
        if found := re.search(f"@{_PUBLISHED}{key.hex()}/([0-9a-f]{{32}})/([0-9]+)", listed):
            return bytes.fromhex(found[1]), int(found[2])
    return _NOBODY, 0


async def ask_host(host: str, key: bytes, second_choice: bytes) -> tuple[bytes, int]:
    """Asks until it has the id and the port. ConnectionRefusedError if nobody has a key."""
    (family, address), *_ = await tcp.resolve(RailUrl("tcp", host, DEFAULT_PORT))
    pause = _FIRST_PAUSE
    while True:
        # From a new port each time, which leads to another beacon if one is stopped.
        with sockets.new(family, socket.SOCK_DGRAM) as sock:
            sock.connect(address)
            sock.send(_MESSAGE.pack(_MARK, _ASK_HOST, key, second_choice, 0))
            with contextlib.suppress(TimeoutError, BlockingIOError, struct.error):
                async with asyncio.timeout(pause):
                    await sockets.ready(sock)
                *_, id, port = _MESSAGE.unpack(sock.recv(_MESSAGE.size + 1))
                if id == _NOBODY:
                    raise OSError(errno.ECONNREFUSED, "nobody listens there")
                return id, port
        pause = min(1.5 * pause, _LONGEST_PAUSE)
