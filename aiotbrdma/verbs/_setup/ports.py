"""The ports of rdma_cm. Each is the UDP port of the same number, which says whose device listens
there. So the kernel keeps programs apart, and a TCP port of that number stays free.

A listener also has a door, at which a relay asks for a host that has no route there.

An answer proves nothing: the request itself travels on the authenticated connection."""

import asyncio
import contextlib
import errno
import secrets
import socket
import struct

from aiotbrdma._control.discovery.interfaces import InterfaceFilter, read_interfaces
from aiotbrdma._control.routing.client import RelayClient
from aiotbrdma._rails import local_sockets, relay, sockets
from aiotbrdma._rails.url import DEFAULT_PORT, is_loopback
from aiotbrdma.verbs._setup.packets import Address

# A mark, the port space, the asker's nonce, a GID and a TCP port. Both have one length.
_MESSAGE = struct.Struct(">5sH8s16sH")
_QUESTION, _ANSWER = b"TBR@\x01", b"TBR=\x01"
_NOBODY = bytes(16)
_FIRST_PAUSE, _LONGEST_PAUSE = 0.05, 1.0
# Programs connect as soon as their peer says that it is about to listen, which takes us longer
# than it takes the kernel.
_PAUSES_AFTER_REFUSALS = (0.005, 0.02, 0.075, 0.2)
# With these, a socket that is not connected hears of a closed port too.
_RECEIVE_ERRORS = {
    socket.AF_INET: [(socket.IPPROTO_IP, 11)],
    socket.AF_INET6: [(socket.IPPROTO_IP, 11), (socket.IPPROTO_IPV6, 25)],
}
# rdma-core's examples listen on 7471, which in UDP is where devices answer for their GIDs.
_ELSEWHERE = {DEFAULT_PORT: 17471}


def _in_udp(address: Address) -> tuple[object, ...]:
    return address._replace(port=_ELSEWHERE.get(address.port, address.port)).for_sockets


class Port:
    def __init__(self, address: Address, space: int, *, ipv6_only: bool) -> None:
        self.space = space
        self._listener = _NOBODY, 0
        self._door: relay.AnsweringDoor | None = None
        self._socket = sockets.adopt(socket.socket(address.family, socket.SOCK_DGRAM))
        try:
            if address.family == socket.AF_INET6:
                self._socket.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY, ipv6_only)
            self._socket.bind(_in_udp(address))
        except OSError:
            self._socket.close()
            raise
        self.address = address._replace(port=address.port or self._socket.getsockname()[1])
        asyncio.get_running_loop().add_reader(self._socket.fileno(), self._answer)

    def listen(self, gid: bytes, tcp_port: int) -> None:
        self._listener = gid, tcp_port
        host = self.address.plain_host if any(self.address.ip) else ""
        if not self._door and not is_loopback(host):
            answer = _MESSAGE.pack(_ANSWER, self.space, b"", gid, tcp_port)
            with contextlib.suppress(OSError):  # the other family of addresses has the door
                self._door = relay.AnsweringDoor(f"cm{self.space}", host, self.address.port, answer)

    def takes(self, address: Address, space: int) -> bool:
        """Whether a request to this address is for us."""
        is_ours = not any(self.address.ip) or address.plain_host == self.address.plain_host
        is_here = (address.port, space) == (self.address.port, self.space)
        return self._listener[0] != _NOBODY and is_here and is_ours

    def _answer(self) -> None:
        with contextlib.suppress(OSError, struct.error):
            question, asker = self._socket.recvfrom(_MESSAGE.size + 1)
            mark, space, nonce, _, _ = _MESSAGE.unpack(question)
            if mark == _QUESTION:
                listener = self._listener if space == self.space else (_NOBODY, 0)
                self._socket.sendto(_MESSAGE.pack(_ANSWER, space, nonce, *listener), asker)

    def close(self) -> None:
        asyncio.get_running_loop().remove_reader(self._socket.fileno())
        self._socket.close()
        if self._door:
            self._door.close()


def source_by_relay(remote: Address, wanted: InterfaceFilter) -> Address:
    """Whether relays do lead there shows when the id connects."""
    usable = [
        i for i in read_interfaces(wanted) if i.is_usable and local_sockets.is_relay_running()
    ]
    for address in (address for interface in usable for address in interface.addresses):
        is_ipv4 = address.version == 4
        if is_ipv4 == (remote.family == socket.AF_INET) and (is_ipv4 or not address.is_link_local):
            return Address(address.ip.packed.ljust(16, b"\0"), family=remote.family)
    raise OSError(errno.ENETUNREACH, "no route and no relay leads there")


async def find_listener(address: Address, space: int, relays: RelayClient) -> tuple[bytes, int]:
    """Its GID and TCP port. Raises ConnectionRefusedError if nobody listens, and asks for ever."""
    for pause in _PAUSES_AFTER_REFUSALS:
        with contextlib.suppress(ConnectionRefusedError):
            return await _ask_relay(address, space, relays) or await _ask(address, space)
        await asyncio.sleep(pause)
    return await _ask_relay(address, space, relays) or await _ask(address, space)


async def _ask_relay(address: Address, space: int, relays: RelayClient) -> tuple[bytes, int] | None:
    answer = await relays.ask_door(f"cm{space}", address.plain_host, address.port, _MESSAGE.size)
    return _MESSAGE.unpack(answer)[3:] if answer else None


async def _ask(address: Address, space: int) -> tuple[bytes, int]:
    nonce, pause = secrets.token_bytes(8), _FIRST_PAUSE
    # It is not connected, since a host may answer from another of its addresses.
    with sockets.adopt(socket.socket(address.family, socket.SOCK_DGRAM)) as sock:
        for level, option in _RECEIVE_ERRORS[sock.family]:
            sock.setsockopt(level, option, 1)
        while True:
            sock.sendto(_MESSAGE.pack(_QUESTION, space, nonce, _NOBODY, 0), _in_udp(address))
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(pause):
                    return await _hear(sock, nonce)
            pause = min(2 * pause, _LONGEST_PAUSE)


async def _hear(sock: socket.socket, nonce: bytes) -> tuple[bytes, int]:
    while True:
        await sockets.ready(sock)
        with contextlib.suppress(BlockingIOError, struct.error):
            mark, _, echoed, gid, tcp_port = _MESSAGE.unpack(sock.recv(_MESSAGE.size + 1))
            if (mark, echoed) == (_ANSWER, nonce):
                if gid == _NOBODY:
                    raise OSError(errno.ECONNREFUSED, "nobody listens there")
                return gid, tcp_port
