"""The packets between a program and its helper, as in _native/host/packet.h."""

import asyncio
import contextlib
import enum
import select
import socket
import struct
from collections.abc import Sequence
from dataclasses import dataclass
from ipaddress import IPv6Address, ip_address
from typing import Any, NamedTuple, Self

_PACKET = struct.Struct("<QIiQQ16s24s24s208s4Q")
_ADDRESS = struct.Struct("<16sIHH")
_PORT_SPACE = slice(10, 12)
PACKET_BYTES, TERMS_BYTES, ADDRESS_BYTES = _PACKET.size, 208, _ADDRESS.size
# A completion and the largest message.
_MOST_DATA_BYTES = 32 + 65536


class Request(enum.IntEnum):
    OPEN = 0
    REACH = enum.auto()
    WANT = enum.auto()
    SPEED = enum.auto()
    FLUSH = enum.auto()
    RESOLVE = enum.auto()
    BIND = enum.auto()
    LISTEN = enum.auto()
    CONNECT = enum.auto()
    ACCEPT = enum.auto()
    REJECT = enum.auto()
    ESTABLISH = enum.auto()
    DISCONNECT = enum.auto()
    DESTROY = enum.auto()
    SOURCE = enum.auto()


class Call(enum.IntEnum):
    WELCOME = 64
    POLL = enum.auto()
    CONNECTION_NEW = enum.auto()
    TCP_RAIL = enum.auto()
    SHM_RAIL = enum.auto()
    SHM_CAN_PULL = enum.auto()
    STREAM_RAIL = enum.auto()
    SEALED_RAIL = enum.auto()
    DEVICE_ATTACH = enum.auto()
    DEVICE_DETACH = enum.auto()
    DEVICE_CLOSE = enum.auto()
    POST = enum.auto()
    CONNECTION_CLOSE = enum.auto()
    CONNECTION_ABORT = enum.auto()
    CONNECTION_FREE = enum.auto()
    CONNECTION_STATE = enum.auto()
    RAIL_ATTACH = enum.auto()
    RAIL_PLAN = enum.auto()
    RAIL_STATS = enum.auto()
    RAIL_DETACH = enum.auto()


class Event(enum.IntEnum):
    """With rdma_cm's values."""

    CONNECT_REQUEST = 4
    CONNECT_RESPONSE = 5
    UNREACHABLE = 7
    REJECTED = 8
    ESTABLISHED = 9
    DISCONNECTED = 10
    TIMEWAIT_EXIT = 15


class Address(NamedTuple):
    ip: bytes = bytes(16)
    scope: int = 0
    port: int = 0
    family: int = 0

    @classmethod
    def unpack(cls, data: bytes) -> Self:
        return cls(*_ADDRESS.unpack(data))

    def __bytes__(self) -> bytes:
        return _ADDRESS.pack(*self)

    @property
    def host(self) -> str:
        return str(ip_address(self.ip[:4] if self.family == socket.AF_INET else self.ip))

    @property
    def plain_host(self) -> str:
        """An IPv4 address as such, though it is written as IPv6."""
        mapped = self.family == socket.AF_INET6 and IPv6Address(self.ip).ipv4_mapped
        return str(mapped or self.host)

    @property
    def for_sockets(self) -> tuple[Any, ...]:
        return (self.host, self.port, 0, self.scope)[: 2 if self.family == socket.AF_INET else 4]


@dataclass
class Packet:
    number: int = 0
    kind: int = 0
    status: int = 0
    id: int = 0
    listener: int = 0
    gid: bytes = b""
    local: Address = Address()  # noqa: RUF009
    remote: Address = Address()  # noqa: RUF009
    # Only the programs read these, but for the port space.
    terms: bytes = bytes(TERMS_BYTES)
    arguments: Sequence[int] = ()
    data: bytes = b""

    @classmethod
    def unpack(cls, packed: bytes) -> Self:
        fields = _PACKET.unpack_from(packed)
        number, kind, status, id, listener, gid, local, remote, terms, *arguments = fields
        addresses = Address.unpack(local), Address.unpack(remote)
        data = packed[_PACKET.size :]
        return cls(number, kind, status, id, listener, gid, *addresses, terms, arguments, data)

    def __bytes__(self) -> bytes:
        head = self.number, self.kind, self.status, self.id, self.listener, self.gid
        addresses = bytes(self.local), bytes(self.remote)
        arguments = [*self.arguments, 0, 0, 0, 0][:4]
        return _PACKET.pack(*head, *addresses, self.terms, *arguments) + self.data


def port_space(terms: bytes) -> int:
    return int.from_bytes(terms[_PORT_SPACE], "little")


class ProgramSocket:
    """The helper's end of the socket. It blocks for long only while the program is stopped."""

    def __init__(self, sock: socket.socket) -> None:
        self._socket = sock
        # None follows the last one.
        self.requests: asyncio.Queue[Packet | None] = asyncio.Queue()

    def send(self, packet: Packet, fds: Sequence[int] = ()) -> None:
        """Sends the packet, unless the program has gone."""
        self._is_ready(select.POLLOUT)
        with contextlib.suppress(ConnectionError):
            socket.send_fds(self._socket, [bytes(packet)], fds)

    def call(self, packet: Packet, fds: Sequence[int]) -> Packet | None:
        """Returns the call's answer, or None if the program has gone."""
        self.send(packet, fds)
        while (arrived := self._receive()) and arrived.kind != packet.kind:
            self.requests.put_nowait(arrived)
        return arrived

    def take_request(self) -> None:
        """Queues the request that has arrived, unless a call has done so meanwhile."""
        if self._is_ready(select.POLLIN, 0):
            self.requests.put_nowait(self._receive())

    def _receive(self) -> Packet | None:
        self._is_ready(select.POLLIN)
        with contextlib.suppress(ConnectionError):
            if packed := self._socket.recv(PACKET_BYTES + _MOST_DATA_BYTES):
                return Packet.unpack(packed)
        return None

    def _is_ready(self, event: int, milliseconds: int | None = None) -> bool:
        # Some loops make a socket non-blocking when they watch it.
        poller = select.poll()
        poller.register(self._socket, event)
        return bool(poller.poll(milliseconds))
