"""The control plane of one process under `aiotbrdma run`: an endpoint, and what it is asked."""

import asyncio
import contextlib
import errno
import logging
import os
import socket
from collections.abc import Callable, Sequence
from typing import cast

from aiotbrdma._api.endpoint import run
from aiotbrdma._control.discovery.speed import port_megabits
from aiotbrdma._control.table import ConnectionTable
from aiotbrdma._engine.native import SLOTS, Library
from aiotbrdma._engine.packets import PACKET_BYTES, Packet, ProgramSocket, Request
from aiotbrdma._engine.proxy import LibraryProxy
from aiotbrdma._errors import RdmaError, explain
from aiotbrdma._rails import sockets
from aiotbrdma.verbs._setup import gids
from aiotbrdma.verbs._setup.aliases import Aliases
from aiotbrdma.verbs._setup.manager import ConnectionManager
from aiotbrdma.verbs._setup.resolver import GidResolver, open_resolver

logger = logging.getLogger("aiotbrdma")

_FLUSH_SECONDS = 1.5


def serve_program(sock: socket.socket, rails: Sequence[str]) -> bool:
    """Serves the program until it ends. Returns whether it has had a peer."""
    resolvers: list[GidResolver] = []
    with sock, contextlib.ExitStack() as stack, contextlib.suppress(ConnectionError):
        pid, uid = sockets.peer_of(sock)
        if uid != os.geteuid():
            return False
        packed, fds, *_ = socket.recv_fds(sock, PACKET_BYTES, 1)
        if fds:
            stack.callback(os.close, fds[0])
            run(_run_device(sock, Packet.unpack(packed), fds[0], pid, rails, resolvers.append))
    return any(resolver.has_had_peer for resolver in resolvers)


async def _run_device(
    sock: socket.socket,
    opening: Packet,
    wake_fd: int,
    pid: int,
    rails: Sequence[str],
    on_open: Callable[[GidResolver], object],
) -> None:
    loop, program = asyncio.get_running_loop(), ProgramSocket(sock)
    library = LibraryProxy(program, wake_fd, pid)
    table = ConnectionTable(f"{socket.gethostname()}:{pid}", library=cast(Library, library))
    try:
        on_open(resolver := await open_resolver(table, rails))
        program.requests.put_nowait(opening)
        loop.add_reader(sock, program.take_request)
        await _Requests(program, library, table, resolver, rails).answer_all()
    except (RdmaError, OSError) as error:
        if not isinstance(error, BrokenPipeError | ConnectionResetError):
            logger.error("cannot open the device: %s", explain(error))
    finally:
        loop.remove_reader(sock)
        await table.close(gracefully=False)


class _Requests:
    """Each is answered when it is done, so that none waits for another. The program may die."""

    def __init__(
        self,
        program: ProgramSocket,
        library: LibraryProxy,
        table: ConnectionTable,
        resolver: GidResolver,
        rails: Sequence[str],
    ) -> None:
        self._program, self._library = program, library
        self._table, self._resolver, self._rails = table, resolver, rails
        self._manager = ConnectionManager(table, resolver, program.send)
        self._aliases = Aliases(
            resolver.gid, resolver.tcp_port, table.interfaces, reaches_hosts=resolver.reaches_hosts
        )
        self._tasks: set[asyncio.Task[None]] = set()
        self._first_searches: dict[bytes, asyncio.Task[bool]] = {}

    async def answer_all(self) -> None:
        try:
            while request := await self._program.requests.get():
                task = asyncio.create_task(self._answer(request))
                self._tasks.add(task)
                task.add_done_callback(self._tasks.discard)
        finally:
            self._manager.close()
            self._aliases.close()

    async def _answer(self, packet: Packet) -> None:
        status = errno.EIO
        try:
            await self._carry_out(packet)
            status = 0
        except OSError as error:
            status = error.errno or errno.EIO
        finally:
            packet.status = status
            if packet.number:
                self._program.send(packet)

    async def _resolve(self, alias: bytes, slot: int) -> bytes:
        if slot not in SLOTS or not any(alias):
            return alias  # it is a card's, which the directory refuses at once
        try:
            async with asyncio.timeout(self._table.peer_timeout):
                gid, place = await self._aliases.find(alias, slot)
        except TimeoutError:
            logger.warning(
                "cannot reach the device with GID %s: nothing answers on UDP port 7471. Is its "
                "program running under `aiotbrdma run`, on a link that both ends may use?",
                gids.text(alias),
            )
            raise OSError(errno.ETIMEDOUT, "the device was not found") from None
        if place:
            self._resolver.want_at(gid, place)
        return gid

    async def _carry_out(self, packet: Packet) -> None:
        match packet.kind:
            case Request.OPEN:
                # The device's own GID is the first two of its table.
                table = [self._resolver.gid, self._resolver.gid, *self._aliases.own]
                self._library.welcome(self._aliases.slot, table)
            case Request.REACH:
                search = self._resolver.want(packet.gid)
                # The program may tell the peer of itself only after this step.
                is_deferred = self._resolver.can_only_wait_for(packet.gid)
                if not is_deferred and not await asyncio.shield(search):
                    raise OSError(errno.ETIMEDOUT, "the device was not reached")
            case Request.WANT:
                is_new = not self._resolver.has_known(packet.gid)
                search = self._resolver.want(packet.gid)
                if is_new:
                    self._first_searches[packet.gid] = search
                    search.add_done_callback(lambda _: self._first_searches.pop(packet.gid, None))
            case Request.RESOLVE:
                packet.gid = await self._resolve(packet.gid, packet.id)
            case Request.SPEED:
                packet.id = port_megabits(self._rails, self._table.interfaces)
            case Request.FLUSH:
                # A datagram to a peer that has come and gone is not worth the wait.
                if unsent := [*self._manager.unsent, *self._first_searches.values()]:
                    await asyncio.wait(unsent, timeout=_FLUSH_SECONDS)
            case _:
                self._manager.call(packet)
