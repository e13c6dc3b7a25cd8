"""The control plane of programs under `aiotbrdma run`: a thread, loop and endpoint for each."""

import asyncio
import contextlib
import errno
import logging
import os
import resource
import select
import socket
import threading
from collections.abc import Sequence
from pathlib import Path
from typing import Any, cast

from aiotbrdma import _settings
from aiotbrdma._api.endpoint import run
from aiotbrdma._control.table import ConnectionTable
from aiotbrdma._engine.native import Library, process_fd
from aiotbrdma._engine.proxy import LibraryProxy
from aiotbrdma._errors import RdmaError, explain
from aiotbrdma._rails import sockets
from aiotbrdma.verbs._setup import descendants
from aiotbrdma.verbs._setup.manager import ConnectionManager
from aiotbrdma.verbs._setup.packets import PACKET_BYTES, Packet, Request
from aiotbrdma.verbs._setup.resolver import GidResolver, open_resolver
from aiotbrdma.verbs._setup.speed import port_megabits

logger = logging.getLogger("aiotbrdma")

_LOOK_SECONDS = 0.02
_FLUSH_SECONDS = 1.5


class Helper:
    def __init__(
        self, server: socket.socket, name: str, rails: Sequence[str], options: dict[str, Any]
    ) -> None:
        self._server, self._name, self._rails, self._options = server, name, rails, options
        self._threads: list[threading.Thread] = []
        self._was_opened = self._had_peer = False

    def serve(self, command_fd: int) -> None:
        """Until the command has ended, and with it every process that it has started."""
        # Each process of the command, and each of its ports, costs descriptors here.
        most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
        self._serve_until_end(command_fd)
        while (pids := descendants.find(self._name)) or self._is_busy():
            self._let_go_of_errors(pids)
            with contextlib.suppress(ProcessLookupError):
                self._serve_until_end(process_fd(pids[0]) if pids else None)

    def tell_of_disuse(self, scratch: Path) -> None:
        if _settings.replaces_gloo():
            if not (scratch / _settings.REPLACEMENT_MARK).exists():
                logger.warning(
                    "no process group ran on aiotbrdma; is that installed for the command's Python?"
                )
        elif not self._was_opened:
            logger.info("the command ended, and had never opened the device")
        elif not self._had_peer:
            logger.info("the command opened the device, but never connected through it")

    def _is_busy(self) -> bool:
        self._threads = [thread for thread in self._threads if thread.is_alive()]
        return bool(self._threads)

    def _let_go_of_errors(self, pids: list[int]) -> None:
        """Whoever reads the command's errors must not wait for a daemon that has closed its own."""
        if pids and not any(map(descendants.shares_our_errors, pids)):
            with open(os.devnull, "wb") as nothing:
                os.dup2(nothing.fileno(), 2)

    def _serve_until_end(self, process_fd: int | None) -> None:
        """With no process, for a moment."""
        watch = select.poll()
        watch.register(self._server, select.POLLIN)
        if process_fd is not None:
            watch.register(process_fd, select.POLLIN)
        patience = 1000 * _LOOK_SECONDS if process_fd is None else None
        while self._server.fileno() in dict(watch.poll(patience)):
            self._is_busy()
            self._threads.append(
                threading.Thread(target=self._attend, args=(self._server.accept()[0],))
            )
            self._threads[-1].start()
        if process_fd is not None:
            os.close(process_fd)

    def _attend(self, program: socket.socket) -> None:
        with program, contextlib.ExitStack() as stack, contextlib.suppress(ConnectionError):
            pid, uid = sockets.peer_of(program)
            fds = socket.recv_fds(program, 1, 2)[1] if uid == os.geteuid() else []
            for fd in fds:
                stack.callback(os.close, fd)
            if len(fds) == 2:
                self._was_opened = True
                calls = stack.enter_context(socket.socket(fileno=os.dup(fds[0])))
                run(self._run_device(program, LibraryProxy(calls, fds[1], pid)))

    async def _run_device(self, program: socket.socket, library: LibraryProxy) -> None:
        name = f"{socket.gethostname()}:{library.pid}"
        table = ConnectionTable(name, library=cast(Library, library), **self._options)
        try:
            resolver = await open_resolver(table, self._rails)
            try:
                await _Requests(program, table, resolver, self._rails).answer_all()
            finally:
                self._had_peer |= resolver.has_had_peer
        except (RdmaError, OSError) as error:
            if not isinstance(error, BrokenPipeError | ConnectionResetError):
                logger.error("cannot open the device: %s", explain(error))
        finally:
            await table.close(gracefully=False)


class _Requests:
    """Each is answered when it is done, so that none waits for another. The program may die."""

    def __init__(
        self,
        program: socket.socket,
        table: ConnectionTable,
        resolver: GidResolver,
        rails: Sequence[str],
    ) -> None:
        self._program, self._table, self._resolver, self._rails = program, table, resolver, rails
        self._manager = ConnectionManager(table, resolver, self._send)
        self._tasks: set[asyncio.Task[None]] = set()
        self._first_searches: dict[bytes, asyncio.Task[bool]] = {}

    def _send(self, packet: Packet) -> None:
        # This blocks only while the program is stopped, as any call into it does.
        room = select.poll()
        room.register(self._program, select.POLLOUT)
        room.poll()
        with contextlib.suppress(OSError):
            self._program.send(bytes(packet))

    async def answer_all(self) -> None:
        self._program.send(self._resolver.gid)
        try:
            while data := await self._receive():
                task = asyncio.create_task(self._answer(Packet.unpack(data)))
                self._tasks.add(task)
                task.add_done_callback(self._tasks.discard)
        finally:
            self._manager.close()

    async def _receive(self) -> bytes:
        await sockets.ready(self._program)
        return self._program.recv(PACKET_BYTES)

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
                self._send(packet)

    async def _carry_out(self, packet: Packet) -> None:
        match packet.kind:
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
            case Request.SPEED:
                packet.id = port_megabits(self._rails, self._table.interfaces)
            case Request.FLUSH:
                # A datagram to a peer that has come and gone is not worth the wait.
                if unsent := [*self._manager.unsent, *self._first_searches.values()]:
                    await asyncio.wait(unsent, timeout=_FLUSH_SECONDS)
            case _:
                self._manager.call(packet)
