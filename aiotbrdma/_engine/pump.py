"""The engine's threads that pass bytes between sockets and channels."""

import itertools
import os
import socket
from collections import Counter
from collections.abc import Callable
from typing import NamedTuple

from aiotbrdma._engine.channel import EngineChannel
from aiotbrdma._engine.engine import Engine
from aiotbrdma._engine.native import Handle, Status, checked, lib

_SPARE_BYTES = 64 << 20
_CORES_FOR_A_THREAD, _MOST_THREADS = 4, 4


class _Tunnel(NamedTuple):
    native: Handle
    # Which must not be freed before the tunnel is.
    connection: Handle
    on_end: Callable[[], object]


class Pumps:
    def __init__(self, engine: Engine) -> None:
        count = min(len(os.sched_getaffinity(0)) // _CORES_FOR_A_THREAD or 1, _MOST_THREADS)
        spares = _SPARE_BYTES // lib.TBR_CHUNK_BYTES // count
        self._loop = engine.loop
        self._tunnels: dict[int, _Tunnel] = {}
        self._tags = itertools.count(1)
        self._loads: Counter[Handle] = Counter()
        engine.users.append(self._close)
        for _ in range(count):
            pump = checked(lib.tbr_pump_new(engine.native, spares))
            self._loads[pump] = 0
            self._loop.add_reader(lib.tbr_pump_fd(pump), self._reap, pump)

    def join(
        self, sock: socket.socket, channel: EngineChannel, on_end: Callable[[], object]
    ) -> int:
        """Starts a tunnel on a duplicate of the socket, and returns its tag."""
        if not (connection := channel.session.native):
            raise channel.session.failure()
        pump, tag = min(self._loads, key=self._loads.__getitem__), next(self._tags)
        native = checked(lib.tbr_tunnel_new(pump, tag, connection, channel.number, sock.fileno()))
        self._tunnels[tag] = _Tunnel(native, connection, on_end)
        self._loads[pump] += 1
        return tag

    def drain(self, tag: int) -> bool:
        """Returns whether all that the socket will give has been posted. See the C call."""
        return tag not in self._tunnels or lib.tbr_tunnel_drain(self._tunnels[tag].native)

    def _reap(self, pump: Handle) -> None:
        while tag := lib.tbr_pump_reap(pump):
            self._loads[pump] -= 1
            self._tunnels.pop(tag).on_end()

    def _close(self) -> None:
        for tunnel in self._tunnels.values():
            lib.tbr_connection_abort(tunnel.connection, Status.ABORTED)
        while self._loads:
            pump, _ = self._loads.popitem()
            if not self._loop.is_closed():
                self._loop.remove_reader(lib.tbr_pump_fd(pump))
            lib.tbr_pump_free(pump)
        self._tunnels.clear()
