"""The Unix sockets among one host's programs and relay, and the messages on them."""

import contextlib
import json
import os
import socket

from aiotbrdma._rails import sockets
from aiotbrdma._rails.wire import Fields, parse_fields

_ENCRYPTS = "encrypts"
_LENGTH_BYTES = 4


def prefix() -> str:
    return f"aiotbrdma-local/{os.geteuid()}/"


def address(name: str) -> str:
    return f"\0{prefix()}{name}"


def check_user(sock: socket.socket) -> None:
    if (user := sockets.peer_of(sock)[1]) != os.geteuid():
        raise PermissionError(f"user {user} holds a socket of this user's")


def require_encryption() -> socket.socket:
    """Returns a relay's socket. While it is open, this user's programs on this host encrypt too."""
    sock = sockets.new(socket.AF_UNIX, socket.SOCK_DGRAM)
    with contextlib.suppress(OSError):  # whoever holds the name has the same effect
        sock.bind(address(_ENCRYPTS))
    return sock


def requires_encryption() -> bool:
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as sock:
        return not sock.connect_ex(address(_ENCRYPTS))


def encode(fields: Fields) -> bytes:
    text = json.dumps(fields).encode()
    return len(text).to_bytes(_LENGTH_BYTES, "little") + text


async def send(sock: socket.socket, fields: Fields) -> None:
    data = encode(fields)
    while data:
        try:
            data = data[sock.send(data, socket.MSG_NOSIGNAL) :]
        except BlockingIOError:
            await sockets.ready(sock, to_write=True)


async def receive(sock: socket.socket, limit: int) -> Fields:
    nbytes = int.from_bytes(await sockets.read_exactly(sock, _LENGTH_BYTES), "little")
    fields = parse_fields(await sockets.read_exactly(sock, nbytes)) if nbytes <= limit else None
    if fields is None:
        raise ConnectionError("a local message is malformed")
    return fields
