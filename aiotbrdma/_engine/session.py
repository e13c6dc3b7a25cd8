"""The engine's half of a connection."""

import itertools
import os
import threading
from collections.abc import Callable
from typing import NamedTuple

from aiotbrdma._engine.engine import Engine
from aiotbrdma._engine.failures import failure
from aiotbrdma._engine.native import Handle, RailState, Status, checked, ffi

_tags = itertools.count(1)


class Counters(NamedTuple):
    """What the engine knows of one attached rail."""

    state: RailState = RailState.BROKEN
    error: int = 0
    bytes_sent: int = 0
    bytes_received: int = 0
    retransmits: int = 0
    rate: int = 0
    rtt_ns: int = 0


class RailOptions(NamedTuple):
    salt_out: int
    salt_in: int
    checksum: bool


class Session:
    """Opens with its first rail. Once ended, it lives on while messages wait to be received."""

    def __init__(self, engine: Engine, peer_timeout: float) -> None:
        self.engine = engine
        self._lib = engine.lib
        self.native: Handle = None
        # The thread that may post. None without `native`, so that posting needs one check.
        self.owner: int | None = None
        # Other threads post too, so it is freed only when none of them can reach it.
        self.has_guests = False
        self.peer = ""
        self.status = Status.OK
        self.on_news: Callable[[], object] = lambda: None
        self._timeout_ns = min(int(peer_timeout * 1e9), 2**61)

    def attach(self, rail: Handle, options: RailOptions) -> int:
        """Takes the rail, and returns its slot."""
        slot = self._lib.tbr_rail_attach(
            self.native, rail, ffi.new("struct tbr_rail_options *", options)
        )
        if slot < 0:
            raise OSError(-slot, os.strerror(-slot))
        return slot

    def open(self) -> None:
        if self.status:
            raise self.failure()
        if not self.native:
            tag = next(_tags)
            self.native = checked(
                self._lib.tbr_connection_new(self.engine.queue, tag, self._timeout_ns)
            )
            self.owner = threading.get_ident()
            self.engine.sessions[tag] = self

    def plan(self, slot: int, stripe_bytes: int, window_bytes: int) -> None:
        if self.native:
            self._lib.tbr_rail_plan(self.native, slot, stripe_bytes, window_bytes)

    def counters(self, slot: int) -> Counters:
        if not self.native:
            return Counters()
        stats = ffi.new("struct tbr_rail_stats *")
        self._lib.tbr_rail_stats(self.native, slot, stats)
        return Counters(RailState(stats.state), *(getattr(stats, f) for f in Counters._fields[1:]))

    def detach(self, slot: int, *, farewell: bool = False) -> None:
        if self.native:
            self._lib.tbr_rail_detach(self.native, slot, farewell)

    def close(self) -> None:
        if self.native:
            self._lib.tbr_connection_close(self.native)

    def abort(self, status: Status = Status.ABORTED) -> None:
        if self.native:
            self._lib.tbr_connection_abort(self.native, status)
            self._state()
        self.status = self.status or status
        self.on_news()

    def _state(self) -> Handle:
        state = ffi.new("struct tbr_connection_state *")
        self._lib.tbr_connection_state(self.native, state)
        self.status = Status(state.status)
        return state

    def has_ended(self) -> bool:
        if self.native and not self.status:
            self._state()
        return bool(self.status)

    def is_saying_goodbye(self) -> bool:
        return bool(self.native and self._state().open_rails)

    def release_if_drained(self) -> None:
        if (
            self.native
            and self.has_ended()
            and not (self.has_guests or self._state().messages_waiting)
        ):
            self.release()

    def release(self) -> None:
        self.abort()
        native = self.native
        self.disown()
        if native:
            self.engine.free_connection(native)

    def disown(self) -> None:
        self.native = self.owner = None
        self.status = self.status or Status.ABORTED

    def failure(self) -> Exception:
        return failure(self.status, self.peer)

    def __del__(self) -> None:
        if self.native:
            self.engine.free_connection_soon(self.native)
