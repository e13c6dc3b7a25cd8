"""relay:// rails, whose bytes go through a socket to a relay, and streams borrowed from one.

The handshake of a borrowed stream goes through the relays too. Only the engine uses the device.
"""

import asyncio
import contextlib
import ipaddress
import os
import socket
from dataclasses import replace

from aiotbrdma._engine.native import Handle
from aiotbrdma._engine.rails import RailMaker
from aiotbrdma._errors import printable
from aiotbrdma._rails import local_sockets, sockets
from aiotbrdma._rails.rail import DialAttempt
from aiotbrdma._rails.stream_wires import smaller_ring
from aiotbrdma._rails.tcp import TcpAcceptor
from aiotbrdma._rails.url import RailUrl
from aiotbrdma._rails.wire import Acceptor, AcceptorOwner, FinalRefusal, Greeter, Refusal, Wire

SERVICE = "rails"
# How the last relay says that it found no door.
NOBODY = "no aiotbrdma program listens"
_NOT_BY_URL = "relay:// rails are found, not named; connect to HOST, and listen with no URL"


class RelayedWire(sockets.SocketWire):
    def __init__(self, sock: socket.socket, url: RailUrl, address: str = "") -> None:
        super().__init__(sock, url)
        self._address, self._has_heard_relay = address, False
        # Of a borrowed stream.
        self._descriptors: list[int] = []
        self._ring_frames = 0

    async def hear_relay(self) -> None:
        """The relay's one message comes before all that the peer sends."""
        match await local_sockets.receive(self.socket, self._descriptors), self._descriptors:
            case {"trouble": trouble}, _:
                text = printable(trouble, 1024)
                raise (ConnectionRefusedError if text.startswith(NOBODY) else ConnectionError)(text)
            case {"stream": str(name), "ring_frames": int(frames)}, [_, report_fd]:
                self.url, self._ring_frames = RailUrl("tb", name), frames
                self.is_lossy, self.detail = True, "borrowed from the relay"
                self.lender = sockets.adopt(socket.socket(fileno=report_fd))
                self._descriptors.pop()
            case {"stream": _}, _:
                raise ConnectionError("this process has no descriptors left for a stream")
        self._has_heard_relay = True

    async def receive(self, nbytes: int) -> bytes:
        if not self._has_heard_relay:
            await self.hear_relay()
        return await super().receive(nbytes)

    def local_host(self) -> str:
        return self._address

    def describe(self, maker: RailMaker) -> str:
        return str(self._ring_frames or "")

    def learn(self, description: str) -> None:
        if self._ring_frames:
            self._ring_frames = smaller_ring(self._ring_frames, description)
        else:
            super().learn(description)

    def make_rail(self, maker: RailMaker) -> Handle:
        if self.lender:
            return maker.stream(self._descriptors[0], self.lender.fileno(), self._ring_frames)
        return maker.tcp(self.socket.fileno())

    def close(self) -> None:
        super().close()
        while self._descriptors:
            os.close(self._descriptors.pop())
        if self.lender:
            self.lender.close()


class LocalAcceptor(sockets.SocketAcceptor):
    """Takes only this user's sockets."""

    def __init__(self, sock: socket.socket, url: RailUrl, owner: Greeter) -> None:
        def make_wire(accepted: socket.socket) -> Wire:
            local_sockets.check_user(accepted)
            return RelayedWire(accepted, url)

        super().__init__(sock, url, owner, make_wire)


class Door(LocalAcceptor):
    """Lets a relay bring rails to a listener on TCP."""

    def __init__(self, acceptor: TcpAcceptor, owner: Greeter) -> None:
        is_everywhere = ipaddress.ip_address(acceptor.host).is_unspecified
        self.address, self.port = "" if is_everywhere else acceptor.host, acceptor.url.port or 0
        sock = local_sockets.bind(local_sockets.door(SERVICE, self.address, self.port))
        super().__init__(sock, replace(acceptor.url, kind="relay", options=()), owner)


class AnsweringDoor(LocalAcceptor):
    """Tells whoever comes through a relay the same few bytes."""

    def __init__(self, service: str, address: str, port: int, answer: bytes) -> None:
        self._answer, self._tasks = answer, set[asyncio.Task[None]]()
        sock = local_sockets.bind(local_sockets.door(service, address, port))
        super().__init__(sock, RailUrl("relay", address, port), self)

    def greet(self, wire: Wire) -> None:
        async def answer() -> None:
            with contextlib.suppress(OSError), contextlib.closing(wire):
                await wire.receive(0)
                wire.send(self._answer)

        self._tasks.add(task := asyncio.create_task(answer(), name="aiotbrdma door"))
        task.add_done_callback(self._tasks.discard)

    def make_room(self) -> None:
        """None stays long."""


async def dial(attempt: DialAttempt) -> Wire:
    raise FinalRefusal(_NOT_BY_URL)


async def listen(url: RailUrl, owner: AcceptorOwner) -> Acceptor:
    raise Refusal(_NOT_BY_URL)
