"""The Unix sockets among one user's programs and relay, and the messages on them.

The relay has one. A listener has a *door* for each TCP port, by which the relay brings it rails.
A relay connects only to doors, so that it leads to nothing else on its host.
"""

import contextlib
import json
import os
import socket
from collections.abc import Sequence

from aiotbrdma._rails import sockets
from aiotbrdma._rails.wire import Fields

RELAY = "relay"
MAX_MESSAGE_BYTES = 1 << 20
_LENGTH_BYTES = 4
_MOST_DESCRIPTORS = 2


def door(service: str, address: str, port: int) -> str:
    """The address is empty for a listener on all of them."""
    return f"{service}/{address}/{port}"


def prefix() -> str:
    return f"aiotbrdma-local/{os.geteuid()}/"


def _address(name: str) -> str:
    return f"\0{prefix()}{name}"


def check_user(sock: socket.socket) -> None:
    if (user := sockets.peer_of(sock)[1]) != os.geteuid():
        raise PermissionError(f"user {user} holds a socket of this user's relay")


def bind(name: str) -> socket.socket:
    with contextlib.ExitStack() as undo:
        sock = undo.enter_context(sockets.adopt(socket.socket(socket.AF_UNIX)))
        sock.bind(_address(name))
        undo.pop_all()
    return sock


def connect(name: str) -> socket.socket:
    with contextlib.ExitStack() as undo:
        sock = undo.enter_context(sockets.adopt(socket.socket(socket.AF_UNIX)))
        sock.connect(_address(name))
        check_user(sock)
        undo.pop_all()
    return sock


def relay_pid() -> int | None:
    """None if no relay runs."""
    with contextlib.suppress(OSError), connect(RELAY) as sock:
        return sockets.peer_of(sock)[0]
    return None


def is_relay_running() -> bool:
    return relay_pid() is not None


async def send(sock: socket.socket, fields: Fields, descriptors: Sequence[int] = ()) -> None:
    text = json.dumps(fields).encode()
    data = len(text).to_bytes(_LENGTH_BYTES, "little") + text
    if descriptors:
        data = data[socket.send_fds(sock, [data], descriptors, socket.MSG_NOSIGNAL) :]
    while data:
        try:
            data = data[sock.send(data, socket.MSG_NOSIGNAL) :]
        except BlockingIOError:
            await sockets.ready(sock, to_write=True)


async def receive(
    sock: socket.socket, descriptors: list[int] | None = None, limit: int = MAX_MESSAGE_BYTES
) -> Fields:
    """Reads nothing beyond the message. The caller closes what is added to `descriptors`."""
    nbytes = int.from_bytes(await _read(sock, _LENGTH_BYTES, descriptors), "little")
    with contextlib.suppress(ValueError, RecursionError):
        if nbytes <= limit and type(fields := json.loads(await _read(sock, nbytes))) is dict:
            return fields
    raise ConnectionError("a relay's message is malformed")


async def _read(sock: socket.socket, nbytes: int, descriptors: list[int] | None = None) -> bytes:
    data = b""
    while len(data) < nbytes:
        room = 0 if descriptors is None or data else socket.CMSG_LEN(4 * _MOST_DESCRIPTORS)
        try:
            part, extras, _, _ = sock.recvmsg(nbytes - len(data), room, socket.MSG_CMSG_CLOEXEC)
        except BlockingIOError:
            await sockets.ready(sock)
            continue
        for level, kind, payload in extras:
            if descriptors is not None and (level, kind) == (socket.SOL_SOCKET, socket.SCM_RIGHTS):
                descriptors += memoryview(payload).cast("i")
        if not part:
            raise ConnectionResetError("the relay has stopped, or has given this rail up")
        data += part
    return data
