"""Telling `aiotbrdma status` of an endpoint's connections. Until then it is an idle socket."""

import asyncio
import contextlib
import dataclasses
import os
import re
import socket
import weakref
from collections.abc import Callable

from aiotbrdma._control.peer import Peer
from aiotbrdma._control.shared import Shared
from aiotbrdma._rails import local_sockets, sockets
from aiotbrdma._rails.url import RailUrl
from aiotbrdma._rails.wire import Fields, Wire
from aiotbrdma._tasks import start_task

_SERVICE = "status"
_MOST_ASKERS, _SENDING_SECONDS = 16, 5.0
_ANSWER_SECONDS, _MAX_ANSWER_BYTES = 2.0, 64 << 20


class Reporter:
    def __init__(self, table: Shared, live_peers: Callable[[], list[Peer]]) -> None:
        self._table, self._tasks = table, set[asyncio.Task[None]]()
        self._live_peers = live_peers
        # Under `aiotbrdma run`, the program is what its user knows.
        name = f"{_SERVICE}/{table.engine.rails.pid or os.getpid()}/{table.identity.id}"
        sock, url = sockets.new(socket.AF_UNIX), RailUrl("shm", name)
        sock.bind(local_sockets.address(name))
        self._acceptor = sockets.SocketAcceptor(
            sock, url, self, lambda accepted: sockets.SocketWire(accepted, url)
        )
        # The program did not ask for this socket, so it need not close it.
        # Not at exit, when the loop may still run, and would confuse it with the next descriptor.
        weakref.finalize(self, sock.close).atexit = False

    def close(self) -> list[asyncio.Task[None]]:
        """Stops answering, and returns the tasks that have yet to end."""
        self._acceptor.close()
        return [task for task in self._tasks if task.cancel()]

    def greet(self, wire: Wire) -> None:
        assert isinstance(wire, sockets.SocketWire)
        local_sockets.check_user(wire.socket)
        if len(self._tasks) >= _MOST_ASKERS:
            raise ConnectionRefusedError
        self._tasks.add(task := start_task(self._tell(wire.socket), "status"))
        task.add_done_callback(self._tasks.discard)
        task.add_done_callback(lambda _: wire.close())

    def make_room(self, error: OSError) -> None:
        """Does nothing, since it keeps no descriptor for long."""

    async def _tell(self, sock: socket.socket) -> None:
        peers = [
            {"name": peer.name, "rails": list(map(dataclasses.asdict, peer.rail_stats()))}
            for peer in self._live_peers()
        ]
        listening = [str(acceptor.url) for acceptor in self._table.acceptors]
        report = {"name": self._table.identity.name, "listening": listening, "peers": peers}
        with contextlib.suppress(OSError):
            async with asyncio.timeout(_SENDING_SECONDS):
                await local_sockets.send(sock, report)


async def ask_all() -> list[Fields]:
    """Asks this user's endpoints in this network namespace. A silent one gives only a `pid`."""
    listed = sockets.list_unix_sockets()
    pattern = re.escape(f"@{local_sockets.prefix()}") + f"({_SERVICE}/([0-9]+)/[0-9a-f]+)$"
    found = sorted({(int(pid), name) for name, pid in re.findall(pattern, listed, re.MULTILINE)})
    reports = await asyncio.gather(*(_ask(name) for _, name in found))
    return [{"pid": pid} | r for (pid, _), r in zip(found, reports, strict=True) if r is not None]


async def _ask(name: str) -> Fields | None:
    try:
        with sockets.new(socket.AF_UNIX) as sock:
            sock.connect(local_sockets.address(name))
            local_sockets.check_user(sock)
            async with asyncio.timeout(_ANSWER_SECONDS):
                return await local_sockets.receive(sock, _MAX_ANSWER_BYTES)
    except (TimeoutError, BlockingIOError):
        return {}
    except OSError:  # it has just ended, or is another user's
        return None
