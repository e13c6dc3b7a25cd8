"""Stream sockets before the engine has them: connecting, accepting, and the handshake's bytes."""

import asyncio
import contextlib
import errno
import os
import socket
import struct
import weakref
from collections.abc import Callable
from typing import Any

from aiotbrdma._rails.url import RailUrl
from aiotbrdma._rails.wire import Greeter, Wire

_BACKLOG = 4096
_ACCEPTS_PER_TURN = 32
_PAUSE_WITHOUT_DESCRIPTORS = 0.02

_sockets: weakref.WeakSet[socket.socket] = weakref.WeakSet()


def _close_in_child() -> None:
    """A child that kept a listening socket would hold the port, and accept no one."""
    for sock in list(_sockets):
        sock.close()


os.register_at_fork(after_in_child=_close_in_child)


def adopt(sock: socket.socket) -> socket.socket:
    sock.setblocking(False)
    _sockets.add(sock)
    return sock


async def ready(sock: socket.socket, *, to_write: bool = False) -> None:
    # The loops' own sock_* calls resolve names and keep the descriptor past a cancellation.
    loop = asyncio.get_running_loop()
    woken, fd = asyncio.Event(), sock.fileno()
    (loop.add_writer if to_write else loop.add_reader)(fd, woken.set)
    try:
        await woken.wait()
    finally:
        if sock.fileno() == fd:  # in a forked child it is not, and the poller is the parent's
            (loop.remove_writer if to_write else loop.remove_reader)(fd)


def peer_of(sock: socket.socket) -> tuple[int, int]:
    """The process and the user at the other end of a Unix socket."""
    pid, uid, _ = struct.unpack("iII", sock.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))
    return pid, uid


async def connect(sock: socket.socket, address: Any) -> None:
    error = sock.connect_ex(address)
    if error == errno.EINPROGRESS:
        await ready(sock, to_write=True)
        error = sock.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR)
    if error:
        raise OSError(error, os.strerror(error))


class SocketWire(Wire):
    def __init__(self, sock: socket.socket, url: RailUrl) -> None:
        self.socket = sock
        self.url = url

    def send(self, data: bytes) -> None:
        # A dialler that has given up must not be welcomed, and a write would not tell.
        with contextlib.suppress(BlockingIOError):
            if not self.socket.recv(1, socket.MSG_PEEK):
                raise ConnectionResetError("the peer hung up during the handshake")
        if self.socket.send(data, socket.MSG_NOSIGNAL) != len(data):
            raise ConnectionError("the peer does not read")

    async def receive(self, nbytes: int) -> bytes:
        data = b""
        while len(data) < nbytes:
            try:
                part = self.receive_some(nbytes - len(data))
            except BlockingIOError:
                await ready(self.socket)
                continue
            if not part:
                raise ConnectionResetError("the peer hung up during the handshake")
            data += part
        return data

    def receive_some(self, nbytes: int) -> bytes:
        return self.socket.recv(nbytes)

    def close(self) -> None:
        self.socket.close()


class SocketAcceptor:
    def __init__(
        self,
        sock: socket.socket,
        url: RailUrl,
        owner: Greeter,
        make_wire: Callable[[socket.socket], Wire],
    ) -> None:
        sock.listen(_BACKLOG)
        self.url = url
        self._socket = sock
        self._owner = owner
        self._make_wire = make_wire
        self._loop = asyncio.get_running_loop()
        self._watch()

    def _watch(self) -> None:
        if self._socket.fileno() >= 0:
            self._loop.add_reader(self._socket.fileno(), self._accept)

    def _accept(self) -> None:
        for _ in range(_ACCEPTS_PER_TURN):
            try:
                sock = adopt(self._socket.accept()[0])
            except OSError as error:
                if error.errno in (errno.EMFILE, errno.ENFILE, errno.ENOBUFS, errno.ENOMEM):
                    self._owner.make_room()
                    self._loop.remove_reader(self._socket.fileno())
                    self._loop.call_later(_PAUSE_WITHOUT_DESCRIPTORS, self._watch)
                return
            try:
                self._owner.greet(self._make_wire(sock))
            except OSError:
                sock.close()

    def close(self) -> None:
        if self._socket.fileno() >= 0 and not self._loop.is_closed():
            self._loop.remove_reader(self._socket.fileno())
        self._socket.close()
