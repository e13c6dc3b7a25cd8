"""A connection's tunnels, each of which joins a TCP socket to a channel of its own."""

import asyncio
import contextlib
import errno
import ipaddress
import random
import socket
import struct
from collections.abc import Callable

from aiotbrdma._control.channels import Service
from aiotbrdma._engine.channel import Channels
from aiotbrdma._engine.native import Status, pin
from aiotbrdma._engine.pump import Pumps
from aiotbrdma._engine.receive import Receive
from aiotbrdma._errors import RdmaError
from aiotbrdma._rails import sockets

MOST_SOCKETS = len(Service.SOCKETS.value) // 2
NUMBER = struct.Struct("<I")
# Bytes that a program has written may take a moment to cross the loopback.
_QUIET_SECONDS = 0.02


class Tunnels:
    def __init__(
        self, channels: Channels, find_pumps: Callable[[], Pumps], *, is_initiator: bool
    ) -> None:
        self._channels, self._session, self._find_pumps = channels, channels.session, find_pumps
        # Each end opens tunnels on its own half of the channels.
        self._own = Service.SOCKETS.value[0 if is_initiator else 1 :: 2]
        self._tags: dict[int, int] = {}
        # The peer may use a channel again just before its last tunnel has ended here.
        self._successors: dict[int, socket.socket] = {}
        self._unclaimed: list[socket.socket] = []

    def __len__(self) -> int:
        return len(self._tags)

    async def open(self) -> socket.socket:
        ours, programs = await _socket_pair()
        with ours, sockets.closed_on_error(programs):
            number = self.open_with(ours)
            channel = self._channels[Service.NEW_SOCKETS.value[0]]
            channel.is_quiet = True  # the socket tells of a failure
            channel.send(pin(number))
        return programs

    async def accept(self) -> socket.socket:
        if self._unclaimed:
            return self._unclaimed.pop()
        channel = self._channels[Service.NEW_SOCKETS.value[0]]
        ours, programs = await _socket_pair()
        with ours, sockets.closed_on_error(programs):
            try:
                number = await Receive(channel, channel.messages, NUMBER.size).run()
            except ValueError:
                raise self._blame_peer() from None
            self.accept_with(number, ours)
        return programs

    def put_back(self, sock: socket.socket) -> None:
        """Keeps a socket for the next `accept`, since its caller has given up."""
        self._unclaimed.append(sock)

    def open_with(self, sock: socket.socket) -> bytes:
        """Joins a duplicate of the socket to a free channel, and returns its packed number."""
        if self._session.has_ended():
            raise self._session.failure()
        number = next((number for number in self._own if number not in self._tags), None)
        if number is None:
            raise OSError(
                errno.ENOBUFS,
                f"{MOST_SOCKETS} sockets to {self._session.peer!r} are open or not yet accepted; "
                "close some, or make another connection",
            )
        self._join(number, sock)
        return NUMBER.pack(number)

    def accept_with(self, message: bytes | bytearray, sock: socket.socket) -> None:
        """Joins a duplicate of the socket to the channel that the peer's `open_with` chose."""
        number = NUMBER.unpack(message)[0] if len(message) == NUMBER.size else -1
        if number not in Service.SOCKETS.value or number in self._own or number in self._successors:
            raise self._blame_peer()
        if number in self._tags:
            self._successors[number] = sockets.adopt(sock.dup())
        else:
            self._join(number, sock)

    async def drain(self) -> None:
        """Returns once all that programs have written to their sockets has been posted."""
        while self._tags and not self._session.has_ended():
            drained = [self._find_pumps().drain(tag) for tag in self._tags.values()]
            if all(drained) and not self._successors:
                return
            await asyncio.sleep(_QUIET_SECONDS)

    def _join(self, number: int, sock: socket.socket) -> None:
        channel = self._channels[number]
        self._tags[number] = self._find_pumps().join(sock, channel, lambda: self._end(number))

    def _end(self, number: int) -> None:
        del self._tags[number]
        if sock := self._successors.pop(number, None):
            with sock, contextlib.suppress(RdmaError):
                self._join(number, sock)

    def _blame_peer(self) -> Exception:
        self._session.abort(Status.PEER_FAULTY)
        return self._session.failure()


def reset_on_close(sock: socket.socket) -> socket.socket:
    """Makes its closing an error for the other end, and no end of stream."""
    sock.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
    return sock


async def _socket_pair() -> tuple[socket.socket, socket.socket]:
    """Returns our end and the program's. They are TCP, since only that can be reset."""
    # Any address of the loopback will do. One alone would run out of ports.
    address = ipaddress.IPv4Address("127.1.0.0") + random.SystemRandom().randrange(1 << 20)
    with (
        socket.create_server((str(address), 0)) as server,
        sockets.closed_on_error(reset_on_close(sockets.new())) as ours,
    ):
        await sockets.connect(ours, sockets.adopt(server).getsockname())
        while True:
            try:
                programs, origin = server.accept()
            except BlockingIOError:
                await sockets.ready(server)
                continue
            if origin == ours.getsockname():
                break
            programs.close()  # any user of this host may connect
        programs.setblocking(False)
        programs.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return ours, programs
