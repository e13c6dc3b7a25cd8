"""A GID names one device for its life, and hints at where it listens. docs/protocol.md has it."""

import secrets
import struct
from ipaddress import IPv4Address, IPv6Address

from aiotbrdma._rails.url import RailUrl

_LAYOUT = struct.Struct(">2sH4s8s")  # mark, port, address, random
# A private IPv6 prefix, whose second byte is our version.
_MARK = b"\xfd\x71"
_NOWHERE = IPv4Address(0)


def new(address: IPv4Address | None = None, port: int = 0) -> bytes:
    return _LAYOUT.pack(_MARK, port, (address or _NOWHERE).packed, secrets.token_bytes(8))


def is_ours(gid: bytes) -> bool:
    return gid.startswith(_MARK)


def hint(gid: bytes) -> RailUrl | None:
    _, port, address, _ = _LAYOUT.unpack(gid)
    return RailUrl("tcp", str(IPv4Address(address)), port) if port and any(address) else None


def shm_url(gid: bytes) -> RailUrl:
    return RailUrl("shm", f"device-{gid.hex()}")


def text(gid: bytes) -> str:
    return IPv6Address(gid).exploded
