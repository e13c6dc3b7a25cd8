"""The control plane of programs under `aiotbrdma run`: a thread, loop and endpoint for each."""

import asyncio
import contextlib
import logging
import os
import select
import socket
import threading
from collections.abc import Sequence
from typing import Any, cast

from aiotbrdma._api.endpoint import run
from aiotbrdma._control.table import ConnectionTable
from aiotbrdma._engine.device import GID_BYTES
from aiotbrdma._engine.native import Library
from aiotbrdma._engine.proxy import LibraryProxy
from aiotbrdma._errors import RdmaError, explain
from aiotbrdma._rails.sockets import peer_of
from aiotbrdma.verbs._setup.directory import Directory
from aiotbrdma.verbs._setup.resolver import open_resolver

logger = logging.getLogger("aiotbrdma")

_LOOK_SECONDS = 0.02


def serve(
    server: socket.socket, command_fd: int, rails: Sequence[str], options: dict[str, Any]
) -> None:
    """Until the command has ended, and with it every process that had opened the device."""
    threads: list[threading.Thread] = []
    while True:
        is_running = not select.select([command_fd], [], [], 0)[0]
        threads = [thread for thread in threads if thread.is_alive()]
        if not (is_running or threads):
            return
        watched = [server.fileno()] + [command_fd] * is_running
        if (
            server.fileno()
            in select.select(watched, [], [], None if is_running else _LOOK_SECONDS)[0]
        ):
            threads.append(
                threading.Thread(target=_attend, args=(server.accept()[0], rails, options))
            )
            threads[-1].start()


def _attend(questions: socket.socket, rails: Sequence[str], options: dict[str, Any]) -> None:
    with questions, contextlib.ExitStack() as stack, contextlib.suppress(ConnectionError):
        pid, uid = peer_of(questions)
        fds = socket.recv_fds(questions, 1, 2)[1] if uid == os.geteuid() else []
        for fd in fds:
            stack.callback(os.close, fd)
        if len(fds) == 2:
            calls = stack.enter_context(socket.socket(fileno=os.dup(fds[0])))
            run(_run_resolver(questions, LibraryProxy(calls, fds[1], pid), rails, options))


async def _run_resolver(
    questions: socket.socket, library: LibraryProxy, rails: Sequence[str], options: dict[str, Any]
) -> None:
    questions.setblocking(False)
    name = f"{socket.gethostname()}:{library.pid}"
    table = ConnectionTable(name, library=cast(Library, library), **options)
    try:
        await _answer(questions, await open_resolver(table, rails))
    except (RdmaError, OSError) as error:
        if not isinstance(error, BrokenPipeError | ConnectionResetError):
            logger.error("cannot open the device: %s", explain(error))
    finally:
        await table.close(gracefully=False)


async def _answer(questions: socket.socket, directory: Directory) -> None:
    """The program asks for one GID at a time. It may die while it waits."""

    def reply(search: asyncio.Task[bool]) -> None:
        with contextlib.suppress(OSError):
            questions.send(bytes([not search.cancelled() and search.result()]))

    questions.send(directory.gid)
    while gid := await asyncio.get_running_loop().sock_recv(questions, GID_BYTES):
        directory.want(gid).add_done_callback(reply)
