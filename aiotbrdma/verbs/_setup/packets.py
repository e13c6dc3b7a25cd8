"""The packets between a program and its helper, as in _native/host/requests.h."""

import enum
import socket
import struct
from dataclasses import dataclass
from ipaddress import IPv6Address, ip_address
from typing import Any, NamedTuple, Self

_PACKET = struct.Struct("<QIiQQ16s24s24s208s")
_ADDRESS = struct.Struct("<16sIHH")
_PORT_SPACE = slice(10, 12)
PACKET_BYTES, TERMS_BYTES, ADDRESS_BYTES = _PACKET.size, 208, _ADDRESS.size


class Request(enum.IntEnum):
    REACH = 0
    WANT = enum.auto()
    SPEED = enum.auto()
    FLUSH = enum.auto()
    BIND = enum.auto()
    LISTEN = enum.auto()
    CONNECT = enum.auto()
    ACCEPT = enum.auto()
    REJECT = enum.auto()
    ESTABLISH = enum.auto()
    DISCONNECT = enum.auto()
    DESTROY = enum.auto()
    SOURCE = enum.auto()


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

    @classmethod
    def unpack(cls, data: bytes) -> Self:
        number, kind, status, id, listener, gid, *addresses, terms = _PACKET.unpack(data)
        local, remote = map(Address.unpack, addresses)
        return cls(number, kind, status, id, listener, gid, local, remote, terms)

    def __bytes__(self) -> bytes:
        head = self.number, self.kind, self.status, self.id, self.listener, self.gid
        return _PACKET.pack(*head, bytes(self.local), bytes(self.remote), self.terms)


def port_space(terms: bytes) -> int:
    return int.from_bytes(terms[_PORT_SPACE], "little")
