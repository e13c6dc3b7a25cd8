"""Telling `aiotbrdma status` of an endpoint's connections. Until then it is an idle socket."""

from __future__ import annotations

import asyncio
import contextlib
import dataclasses
import os
import re
import socket
import weakref
from pathlib import Path
from typing import TYPE_CHECKING

from aiotbrdma._rails import local_sockets, sockets
from aiotbrdma._rails.relay import LocalAcceptor
from aiotbrdma._rails.url import RailUrl
from aiotbrdma._rails.wire import Fields, Wire

if TYPE_CHECKING:
    from aiotbrdma._control.table import ConnectionTable

_SERVICE = "status"
_MOST_ASKERS, _SENDING_SECONDS = 16, 5.0
_ANSWER_SECONDS, _MAX_ANSWER_BYTES = 2.0, 64 << 20


class Reporter:
    def __init__(self, table: ConnectionTable) -> None:
        self._table, self._tasks = table, set[asyncio.Task[None]]()
        # Under `aiotbrdma run`, the program is what its user knows.
        name = f"{_SERVICE}/{table.engine.rails.pid or os.getpid()}/{table.identity.id}"
        sock = local_sockets.bind(name)
        self._acceptor = LocalAcceptor(sock, RailUrl("shm", name), self)
        # The program did not ask for this socket, so it need not close it.
        weakref.finalize(self, sock.close)

    def close(self) -> list[asyncio.Task[None]]:
        """Returns the tasks that have yet to end."""
        self._acceptor.close()
        return [task for task in self._tasks if task.cancel()]

    def greet(self, wire: Wire) -> None:
        assert isinstance(wire, sockets.SocketWire)
        if len(self._tasks) >= _MOST_ASKERS:
            raise ConnectionRefusedError
        self._tasks.add(
            task := asyncio.create_task(self._tell(wire.socket), name="aiotbrdma status")
        )
        task.add_done_callback(self._tasks.discard)
        task.add_done_callback(lambda _: wire.close())

    def make_room(self) -> None:
        """None stays long."""

    async def _tell(self, sock: socket.socket) -> None:
        peers = [
            {"name": peer.name, "rails": list(map(dataclasses.asdict, peer.scheduler.stats()))}
            for peer in self._table.live_peers()
        ]
        listening = [str(acceptor.url) for acceptor in self._table.acceptors]
        report = {"name": self._table.identity.name, "listening": listening, "peers": peers}
        with contextlib.suppress(OSError):
            async with asyncio.timeout(_SENDING_SECONDS):
                await local_sockets.send(sock, report)


async def ask_all() -> list[Fields]:
    """Each endpoint of this user in this network namespace. One that is silent has only a `pid`."""
    listed = Path("/proc/net/unix").read_text(errors="replace")
    pattern = re.escape(f"@{local_sockets.prefix()}") + f"({_SERVICE}/([0-9]+)/[0-9a-f]+)$"
    found = sorted({(int(pid), name) for name, pid in re.findall(pattern, listed, re.MULTILINE)})
    reports = await asyncio.gather(*(_ask(name) for _, name in found))
    return [{"pid": pid} | r for (pid, _), r in zip(found, reports, strict=True) if r is not None]


async def _ask(name: str) -> Fields | None:
    try:
        with local_sockets.connect(name) as sock:
            async with asyncio.timeout(_ANSWER_SECONDS):
                return await local_sockets.receive(sock, limit=_MAX_ANSWER_BYTES)
    except (TimeoutError, BlockingIOError):
        return {}
    except OSError:  # it has just ended, or is another user's
        return None
