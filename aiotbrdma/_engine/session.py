"""The engine's half of a connection."""

import functools
import itertools
import os
from collections.abc import Callable
from typing import NamedTuple

from aiotbrdma._engine.channel import EngineChannel
from aiotbrdma._engine.engine import Engine
from aiotbrdma._engine.failures import failure
from aiotbrdma._engine.native import Handle, RailState, Status, ffi, owned
from aiotbrdma._errors import PeerLostError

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
        # Any thread may post with it, so it is dropped here, and freed with its last reference.
        self.native: Handle = None
        self.peer = ""
        self.status = Status.OK
        self.on_news: Callable[[], object] = lambda: None
        # Names the link that is missing, if that and not the peer is at fault. Any thread calls it.
        self.find_cut: Callable[[], str] = lambda: ""
        self._timeout_ns = min(int(peer_timeout * 1e9), 2**61)
        self._channels: dict[int, EngineChannel] = {}

    def channel(self, number: int) -> EngineChannel:
        channel = self._channels.get(number)
        return channel or self._channels.setdefault(number, EngineChannel(self, number))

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
            tag, engine = next(_tags), self.engine
            made = self._lib.tbr_connection_new(engine.queue.native, tag, self._timeout_ns)
            self.native = owned(made, self._lib.tbr_connection_free, engine.native)
            engine.sessions[tag] = self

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
        self.on_news()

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
        """It must have ended."""
        if self.native and not self._state().messages_waiting:
            self.release()

    def release(self) -> None:
        self.status = self.status or Status.ABORTED
        self.native = None

    @functools.cached_property
    def cut(self) -> str:
        """For a peer that has been lost."""
        return self.find_cut()

    def failure(self, status: int = 0, region_name: str | None = None) -> Exception:
        """Of an operation that ended with this status, or else of the connection."""
        status = status or self.status
        if status == Status.PEER_LOST and self.cut:
            return PeerLostError(f"no path leads to peer {self.peer!r}: {self.cut}")
        return failure(status, self.peer, region_name)

    # In a cycle of garbage, the connection must end before the buffers of its operations go.
    __del__ = release
