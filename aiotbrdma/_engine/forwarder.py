"""The engine's half of a relay: threads that pass bytes between sockets and channels."""

import asyncio
import itertools
import os
import socket
from collections import Counter
from collections.abc import Callable
from typing import NamedTuple, TypeAlias

from aiotbrdma._engine.channel import EngineChannel
from aiotbrdma._engine.engine import Engine
from aiotbrdma._engine.native import NULL, Handle, checked, lib

# None is a leg that has ended.
Leg: TypeAlias = EngineChannel | socket.socket | None

_SPARE_BYTES = 32 << 20
_CORES_FOR_A_THREAD, _MOST_THREADS = 4, 4


class _Circuit(NamedTuple):
    thread: Handle
    # Which keeps their connections from being freed.
    legs: list[tuple[Handle, int, int]]
    on_end: Callable[[], object]


class Forwarder:
    def __init__(self, engine: Engine) -> None:
        count = min(len(os.sched_getaffinity(0)) // _CORES_FOR_A_THREAD or 1, _MOST_THREADS)
        spares = _SPARE_BYTES // lib.TBR_CHUNK_BYTES // count
        self._engine, self._loop = engine, asyncio.get_running_loop()
        self._circuits: dict[int, _Circuit] = {}
        self._tags = itertools.count(1)
        self._loads: Counter[Handle] = Counter()
        for _ in range(count):
            thread = checked(lib.tbr_forwarder_new(engine.native, spares))
            self._loads[thread] = 0
            self._loop.add_reader(lib.tbr_forwarder_fd(thread), self._reap, thread)
        engine.users.append(self._close)

    def join(self, first: Leg, second: Leg, on_end: Callable[[], object]) -> None:
        """It takes its own duplicates of sockets."""
        if not self._loads:
            raise ConnectionAbortedError("the relay is stopping")
        thread, tag = min(self._loads, key=self._loads.__getitem__), next(self._tags)
        legs = [_as_struct(first), _as_struct(second)]
        if error := lib.tbr_forward(thread, tag, legs):
            raise OSError(error, os.strerror(error))
        self._circuits[tag] = _Circuit(thread, legs, on_end)
        self._loads[thread] += 1

    def _reap(self, thread: Handle) -> None:
        while tag := lib.tbr_forwarder_reap(thread):
            self._loads[thread] -= 1
            self._circuits.pop(tag).on_end()

    def _close(self) -> None:
        while self._loads:
            thread, _ = self._loads.popitem()
            if not self._loop.is_closed():
                self._loop.remove_reader(lib.tbr_forwarder_fd(thread))
            lib.tbr_forwarder_free(thread)
        self._circuits.clear()


def _as_struct(leg: Leg) -> tuple[Handle, int, int]:
    if isinstance(leg, EngineChannel):
        return leg.session.native or NULL, leg.number, -1
    return NULL, 0, leg.fileno() if leg else -1
