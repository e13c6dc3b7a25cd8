"""The engine's half of a connection."""

import functools
import os
from collections.abc import Callable
from typing import NamedTuple

from aiotbrdma._engine.binding import Binding
from aiotbrdma._engine.failures import failure
from aiotbrdma._engine.native import Handle, RailState, Status, ffi
from aiotbrdma._errors import PeerLostError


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
    """A connection in C, from its first rail on. Once ended, it lives while messages wait."""

    def __init__(self, engine: Binding, connect: Callable[["Session"], Handle]) -> None:
        self.engine, self._connect = engine, connect
        self._lib = engine.lib
        # Any thread may post with it, so it is dropped here, and freed with its last reference.
        self.native: Handle = None
        self.peer = ""
        self.status = Status.OK
        # The program ended without closing it, so what fails now counts at its exit.
        self.is_left_to_finish = False
        self.on_event: Callable[[], object] = lambda: None
        # Names the link that is missing, if that and not the peer is at fault. Any thread calls it.
        self.find_cut: Callable[[], str] = lambda: ""
        # Of the operations that the program has posted.
        self.count_unfinished: Callable[[], int] = lambda: 0

    def resume(self, channel: int) -> None:
        if native := self.native:
            self._lib.tbr_resume(native, channel)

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
            self.native = self._connect(self)

    def plan(self, slot: int, stripe_bytes: int, window_bytes: int) -> None:
        if self.native:
            self._lib.tbr_rail_plan(self.native, slot, stripe_bytes, window_bytes)

    def counters(self, slot: int) -> Counters:
        if not self.native:
            return Counters()
        stats = ffi.new("struct tbr_rail_stats *", [RailState.BROKEN])
        self._lib.tbr_rail_stats(self.native, slot, stats)
        return Counters(RailState(stats.state), *(getattr(stats, f) for f in Counters._fields[1:]))

    def detach(self, slot: int, *, farewell: bool = False) -> None:
        if self.native:
            self._lib.tbr_rail_detach(self.native, slot, farewell)

    def close(self) -> None:
        if self.native:
            self._lib.tbr_connection_close(self.native)
        else:
            self.abort()

    def abort(self, status: Status = Status.ABORTED) -> None:
        if self.native:
            self._lib.tbr_connection_abort(self.native, status)
            self._state()
        self.status = self.status or status
        self.on_event()

    def _state(self) -> Handle:
        state = ffi.new("struct tbr_connection_state *", [Status.ABORTED])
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
        """Releases a session that has ended, unless messages still wait to be received."""
        if self.native and not self._state().messages_waiting:
            self.release()

    def release(self) -> None:
        self.status = self.status or Status.ABORTED
        self.native = None

    @functools.cached_property
    def cut(self) -> str:
        """The missing link that explains the loss of the peer, or ""."""
        return self.find_cut()

    def ending(self) -> Exception | None:
        """The error that has ended it, or None after an orderly close."""
        return None if self.status == Status.CLOSED else self.failure()

    def failure(self, status: int = 0, region_name: str | None = None) -> Exception:
        """Returns the error of an operation with this status, or else that of the connection."""
        status = status or self.status
        if status == Status.PEER_LOST and self.cut:
            return PeerLostError(f"no path leads to peer {self.peer!r}: {self.cut}")
        return failure(status, self.peer, region_name)

    # In a cycle of garbage, the connection must end before the buffers of its operations go.
    __del__ = release
