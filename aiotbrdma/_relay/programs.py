"""Serving programs: this user's on this host, and a neighbour's whose own relay is dead."""

import asyncio
import contextlib
import errno
import socket
from collections.abc import Callable

from aiotbrdma._control.handshake import Reception, Request, Verdict
from aiotbrdma._control.routing.client import FORWARD
from aiotbrdma._control.server import Server
from aiotbrdma._control.table import ConnectionTable
from aiotbrdma._errors import RdmaError
from aiotbrdma._rails import local_sockets, sockets
from aiotbrdma._rails.relay import LocalAcceptor
from aiotbrdma._rails.url import RailUrl
from aiotbrdma._rails.wire import Fields, Wire
from aiotbrdma._relay.circuits import Circuits
from aiotbrdma._relay.hosts import Hosts

MAX_PROGRAMS = 4096
_ORDER_SECONDS, _ORDER_BYTES = 10.0, 4096


def claim_socket() -> socket.socket:
    try:
        return local_sockets.bind(local_sockets.RELAY)
    except OSError as error:
        if error.errno == errno.EADDRINUSE:
            where = f"process {local_sockets.relay_pid()}"
            raise RdmaError(
                f"a relay already runs for this user, as {where}; one is enough"
            ) from None
        raise


class Programs:
    def __init__(
        self, sock: socket.socket, hosts: Hosts, circuits: Circuits, offers: Callable[[], Fields]
    ) -> None:
        """`offers` returns the streams that each connection could borrow."""
        self._hosts, self._circuits, self._offers = hosts, circuits, offers
        self.tasks: set[asyncio.Task[None]] = set()
        self._acceptor = LocalAcceptor(sock, RailUrl("relay", hosts.own.name), self)

    def close(self) -> None:
        self._acceptor.close()
        for task in self.tasks:
            task.cancel()

    def greet(self, wire: Wire) -> None:
        """It takes a duplicate of the wire's socket."""
        assert isinstance(wire, sockets.SocketWire)
        with contextlib.closing(wire):
            if len(self.tasks) >= MAX_PROGRAMS:
                return
            sock = sockets.adopt(wire.socket.dup())
        self.tasks.add(task := asyncio.create_task(self._serve(sock), name="aiotbrdma program"))
        task.add_done_callback(self.tasks.discard)
        task.add_done_callback(lambda _: sock.close())

    def make_room(self) -> None:
        """These have proved themselves, so none makes way for another."""

    async def _serve(self, sock: socket.socket) -> None:
        with contextlib.suppress(OSError):
            async with asyncio.timeout(_ORDER_SECONDS):
                wish = await local_sockets.receive(sock, limit=_ORDER_BYTES)
            if "watch" not in wish:
                await self._circuits.open_for_program(sock, wish)
                return
            telling = asyncio.create_task(self._tell(sock))
            try:
                await sockets.ready(sock)  # it has gone
            finally:
                telling.cancel()
                await asyncio.wait([telling])

    async def _tell(self, sock: socket.socket) -> None:
        """A program that does not read misses all but the latest."""
        map, offers = None, None
        with contextlib.suppress(OSError):
            while True:
                if (map, offers) == (self._hosts.map, self._offers()):
                    await self._hosts.next_change()
                    continue
                news = (
                    {} if map is self._hosts.map else {"hosts": [*self._hosts.map.hosts.values()]}
                )
                map, offers = self._hosts.map, self._offers()
                await local_sockets.send(sock, {**news, "lend": offers})


class RelayServer(Server):
    """Other relays connect to it as to any listener."""

    def __init__(self, table: ConnectionTable) -> None:
        super().__init__(table)
        self._name = table.identity.name
        # None if programs of other hosts are not served.
        self.on_program: Callable[[Wire], None] | None = None

    def answer(self, wire: Wire, reception: Reception, request: Request) -> None:
        if self.on_program and not request.rail and request.description == FORWARD:
            if isinstance(wire, sockets.SocketWire):
                reception.answer(Verdict(self._name))
                self.on_program(wire)
        else:
            super().answer(wire, reception, request)
