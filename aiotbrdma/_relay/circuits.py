"""Opening circuits: the part of a relayed rail that lies in this relay.

An order names every relay of its path, so it cannot loop. Each relay first has the rest of the path
opened, and then joins its two legs. A channel is in use only once that has succeeded.
"""

import asyncio
import contextlib
import socket
from collections.abc import Mapping
from typing import Any

from aiotbrdma._control import handshake
from aiotbrdma._control.routing.client import Order, address_across
from aiotbrdma._control.routing.map import MAX_RELAYS_ON_A_PATH
from aiotbrdma._control.table import ConnectionTable
from aiotbrdma._engine.channel import EngineChannel
from aiotbrdma._engine.forwarder import Forwarder, Leg
from aiotbrdma._errors import AuthenticationError, RdmaError, explain, printable
from aiotbrdma._rails import local_sockets, relay, tcp
from aiotbrdma._rails.wire import Code, Fields, Refusal
from aiotbrdma._relay.hosts import Hosts
from aiotbrdma._relay.loans import Loan
from aiotbrdma._relay.neighbour import Neighbour

MAX_CIRCUITS = 1024
_KNOCK_SECONDS = 2.0


def read_order(given: Any) -> Order:
    match given:
        case {
            "relays": list(relays),
            "host": str(host),
            "port": int(port),
            "address": str(address),
            "service": str(service),
            "user": str(user),
            "stream": str(stream),
        } if all(isinstance(id, str) for id in relays) and 0 <= port < 1 << 16:
            texts = [printable(text, 64) for text in (address, service, user, stream)]
            ids = [printable(id, 16) for id in relays]
            order = Order(ids, printable(host, 16), int(port), *texts)
        case _:
            raise ConnectionError("the order for a relayed rail is malformed")
    if not 0 < len(set(ids)) == len(ids) <= MAX_RELAYS_ON_A_PATH or order.host in ids[:-1]:
        raise ConnectionError(f"a path has 1 to {MAX_RELAYS_ON_A_PATH} relays, each of them once")
    if order.stream and (len(ids), ids[-1]) != (2, order.host):
        raise ConnectionError("a stream is lent only for a rail to a neighbour")
    return order


class Circuits:
    def __init__(
        self, table: ConnectionTable, hosts: Hosts, neighbours: Mapping[str, Neighbour]
    ) -> None:
        self._identity, self._hosts, self._neighbours = table.identity, hosts, neighbours
        self._forwarder = Forwarder(table.engine)
        self.count = 0
        self.openings: set[asyncio.Task[None]] = set()

    async def open_for_program(self, sock: socket.socket, given: Fields) -> None:
        """The program hears the outcome. The socket may be closed afterwards."""
        try:
            await self._open(read_order(given), sock, None, 0)
        except OSError as error:
            await local_sockets.send(sock, {"trouble": explain(error)})

    async def open_for_neighbour(self, neighbour: Neighbour, order: Fields, channel: int) -> None:
        """It goes on if the neighbour is lost, since the rest of the path must be closed again."""
        task = asyncio.create_task(self._open(read_order(order), None, neighbour, channel))
        self.openings.add(task)
        task.add_done_callback(self.openings.discard)
        task.add_done_callback(lambda _: task.cancelled() or task.exception())
        await asyncio.shield(task)

    async def _open(
        self, order: Order, program: socket.socket | None, before: Neighbour | None, channel: int
    ) -> None:
        # The first ends with the circuit, and the second with this call.
        with contextlib.ExitStack() as held:
            async with contextlib.AsyncExitStack() as scope:
                after = self._next_relay(order, before)
                self._count_in(held, order, before, after)
                source: Leg = program
                if before:
                    source = self._channel(held, before, channel)
                loan = None
                if order.stream and (lender := before or after):
                    lending = lender.loans.lend(order.user, order.stream)
                    loan = await scope.enter_async_context(lending)
                    order = order._replace(stream=loan.rail_id)
                target: Leg
                if after:
                    target = await self._ask(held, after, order)
                else:
                    target = scope.enter_context(await self._reach_listener(order))
                    if order.host == self._hosts.here:
                        await _greet(target, loan)
                if program:
                    with contextlib.suppress(OSError):  # the forwarder will see that it has gone
                        await _greet(program, loan)
                self._join(held.pop_all(), source, target)

    def _join(self, held: contextlib.ExitStack, source: Leg, target: Leg) -> None:
        try:
            self._forwarder.join(source, target, held.close)
        except OSError:
            # Descriptors have run out. A channel needs none, and its far end must hear of the end.
            ends = [None if isinstance(leg, socket.socket) else leg for leg in (source, target)]
            self._forwarder.join(ends[0], ends[1], held.close)

    def _next_relay(self, order: Order, before: Neighbour | None) -> Neighbour | None:
        here, map = self._hosts.here, self._hosts.map
        ids = ["", *order.relays, ""]
        if here not in ids or ids[ids.index(here) - 1] != (before.id if before else ""):
            raise ConnectionError("the path does not come to this relay that way")
        if not (following := ids[ids.index(here) + 1]):
            return None
        neighbour = self._neighbours.get(following)
        if not neighbour or not neighbour.is_up:
            raise ConnectionError(map.describe_cuts([(here, following)]))
        return neighbour

    def _count_in(self, held: contextlib.ExitStack, order: Order, *sides: Neighbour | None) -> None:
        if self.count >= MAX_CIRCUITS:
            name = self._hosts.own.name
            raise ConnectionError(f"the relay of {name} already carries {MAX_CIRCUITS} rails")
        self.count += 1
        held.callback(lambda: setattr(self, "count", self.count - 1))
        for neighbour in filter(None, sides) if order.user else ():
            neighbour.loans.enter(order.user)
            held.callback(neighbour.loans.leave, order.user)

    def _channel(
        self, held: contextlib.ExitStack, to: Neighbour, theirs: int | None
    ) -> EngineChannel:
        number = to.take_channel(theirs)
        held.callback(to.free_channel, number)
        return to.peer.session.channel(number)

    async def _ask(self, held: contextlib.ExitStack, after: Neighbour, order: Order) -> Leg:
        channel = self._channel(held, after, None)
        try:
            await after.peer.ask("open", order=order._asdict(), channel=channel.number)
        except RdmaError:
            cut = self._hosts.map.describe_cuts([(self._hosts.here, after.id)])
            raise ConnectionError(cut) from None
        return channel

    # ---- The last leg ----

    async def _reach_listener(self, order: Order) -> socket.socket:
        own = self._hosts.own
        if order.host != own.id:
            return await self._reach_across(order)
        for address in [order.address, ""] if order.address else ["", *own.addresses]:
            with contextlib.suppress(ConnectionRefusedError):
                return local_sockets.connect(local_sockets.door(order.service, address, order.port))
        raise ConnectionError(f"{relay.NOBODY} on port {order.port} of {own.name}")

    async def _reach_across(self, order: Order) -> socket.socket:
        """For a neighbour whose relay is dead. Its listener must first prove the secret."""
        map = self._hosts.map
        if order.service != relay.SERVICE or not self._hosts.own.port:
            raise ConnectionError(map.describe_cuts([(map.here, order.host)]))
        url = address_across(map, order.host, order.port)
        try:
            async with asyncio.timeout(_KNOCK_SECONDS):
                with contextlib.closing(await tcp.open_wire(url)) as wire:
                    await handshake.knock(wire, self._identity)
        except (OSError, AuthenticationError) as error:
            if isinstance(error, Refusal) and error.code == Code.PROBE:
                return (await tcp.open_wire(url)).socket
            cause = explain(error)
        else:
            cause = "it is no listener"
        raise ConnectionError(f"{map.describe_cuts([(map.here, order.host)])} ({url}: {cause})")


async def _greet(sock: socket.socket, loan: Loan | None) -> None:
    await local_sockets.send(sock, loan.terms if loan else {}, loan.descriptors if loan else ())
