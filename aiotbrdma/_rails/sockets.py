"""Stream sockets before the engine has them: connecting, accepting, and the handshake's bytes."""

import asyncio
import contextlib
import errno
import io
import os
import socket
import struct
import weakref
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, TypeVar

from aiotbrdma._rails.url import RailUrl
from aiotbrdma._rails.wire import Greeter, Wire

_BACKLOG = 4096
_ACCEPTS_PER_TURN = 32
_PAUSE_WITHOUT_DESCRIPTORS = 0.02

_File = TypeVar("_File", socket.socket, io.FileIO)

_files: weakref.WeakSet[socket.socket | io.FileIO] = weakref.WeakSet()


def _close_in_child() -> None:
    """Closes the files after a fork. A child would hold a listener's port, and accept no one."""
    for file in list(_files):
        file.close()


os.register_at_fork(after_in_child=_close_in_child)


def keep_from_children(file: _File) -> _File:
    _files.add(file)
    return file


def adopt(sock: socket.socket) -> socket.socket:
    """Makes the socket non-blocking, and has a forked child close it."""
    sock.setblocking(False)
    return keep_from_children(sock)


def new(family: int = socket.AF_INET, kind: int = socket.SOCK_STREAM) -> socket.socket:
    """Returns a new socket, adopted."""
    return adopt(socket.socket(family, kind))


@contextlib.contextmanager
def closed_on_error(sock: socket.socket) -> Iterator[socket.socket]:
    """Closes the socket if the block raises, and otherwise leaves it open."""
    try:
        yield sock
    except BaseException:
        sock.close()
        raise


def list_unix_sockets() -> str:
    """Returns the kernel's table of this network namespace. A socket's name can forge a line."""
    return Path("/proc/net/unix").read_text(errors="replace")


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


async def read_exactly(
    sock: socket.socket, nbytes: int, read: Callable[[int], bytes] | None = None
) -> bytes:
    data = b""
    while len(data) < nbytes:
        try:
            part = (read or sock.recv)(nbytes - len(data))
        except BlockingIOError:
            await ready(sock)
            continue
        if not part:
            raise ConnectionResetError("the peer hung up during the handshake")
        data += part
    return data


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
        return await read_exactly(self.socket, nbytes, self.receive_some)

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
                    self._owner.make_room(error)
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
