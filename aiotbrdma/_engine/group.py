"""The engine's half of a group: it runs the schedules of collectives."""

from __future__ import annotations

import asyncio
import enum
import struct
from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

from aiotbrdma._engine.native import Handle, ffi, lib, owned

if TYPE_CHECKING:
    from aiotbrdma._engine.channel import EngineChannel
    from aiotbrdma._engine.engine import Engine

LABEL_BYTES = lib.TBR_LABEL_BYTES
PIECE_BYTES = lib.TBR_PIECE_BYTES

# A place is one of these, plus an offset.
SOURCE = lib.TBR_SOURCE << lib.TBR_ARRAY_SHIFT
OUT = lib.TBR_OUT << lib.TBR_ARRAY_SHIFT
SCRATCH = lib.TBR_SCRATCH << lib.TBR_ARRAY_SHIFT
TOLD = lib.TBR_TOLD << lib.TBR_ARRAY_SHIFT
PIECE = lib.TBR_PIECE << lib.TBR_ARRAY_SHIFT

# These take a group's handle, and return an outcome.
run, run_on = lib.tbr_group_run, lib.tbr_group_run_on

_NEWS = struct.Struct("<QQ")


class Outcome(enum.IntEnum):
    FINISHED = lib.TBR_FINISHED
    RUNNING = lib.TBR_RUNNING
    MISMATCHED = lib.TBR_MISMATCHED
    HEARD_NEWS = lib.TBR_HEARD_NEWS
    FAILED = lib.TBR_FAILED
    STOPPED = lib.TBR_STOPPED


class Step(NamedTuple):
    """As struct tbr_step."""

    first: int
    second: int
    target: int
    nbytes: int
    after: int = 0
    neighbour: int = -1
    divides: bool = False


class Neighbour(NamedTuple):
    channel: EngineChannel
    news_channel: EngineChannel


def schedule_of(sends: Sequence[Step], stores: Sequence[Step], **fields: object) -> Handle:
    """`fields` are the others of struct tbr_schedule."""
    lists = {
        "sends": ffi.new("struct tbr_step[]", sends),
        "stores": ffi.new("struct tbr_step[]", stores),
    }
    fields |= lists | {"send_count": len(sends), "store_count": len(stores)}
    return ffi.gc(ffi.new("struct tbr_schedule *", fields), lambda _: lists)


def news_of(finished: int, text: bytes) -> bytes:
    return _NEWS.pack(True, finished) + text[: lib.TBR_NEWS_BYTES]


class Report(NamedTuple):
    """Why a collective did not finish."""

    labels: list[bytes]
    # The position of the one who is behind it, or -1.
    neighbour: int
    status: int
    news: bytes


class EngineGroup:
    """The engine keeps it until it is released and all that it has sent has arrived."""

    def __init__(
        self,
        engine: Engine,
        rank: int,
        size: int,
        neighbours: Sequence[tuple[Neighbour, bool]],
        relays: Sequence[tuple[int, int, int]],
    ) -> None:
        """The lists are as those of tbr_group_new. A connection that is gone raises LookupError."""
        parent, connections = engine.native, [n.channel.session.native for n, _ in neighbours]
        if not all(connections):
            raise LookupError(connections.index(None))
        listed = [
            (connection, neighbour.channel.number, neighbour.news_channel.number, is_told)
            for connection, (neighbour, is_told) in zip(connections, neighbours, strict=True)
        ]
        self.finished, self._size, self._is_released = 0, size, False
        self._all = engine.groups
        # A thread that holds it keeps it from being freed. None once it is.
        self.native: Handle = None
        if parent:
            made = lib.tbr_group_new(parent, rank, size, listed, len(listed), relays, len(relays))
            self.native = owned(made, lib.tbr_group_free, parent, *connections)
            self._all.add(self)

    async def run_in_background(self, schedule: Handle, out: Handle, source: Handle) -> int:
        """If it is cancelled, the caller must stop the group before it lets the arrays go."""
        if not (native := self.native):
            return Outcome.STOPPED
        outcome = lib.tbr_group_start(native, schedule, out, source)
        if outcome != Outcome.RUNNING:
            return outcome
        loop, fd = asyncio.get_running_loop(), lib.tbr_group_fd(native)
        ended: asyncio.Future[int] = loop.create_future()

        def look() -> None:
            if (outcome := lib.tbr_group_outcome(native)) != Outcome.RUNNING and not ended.done():
                ended.set_result(outcome)

        loop.add_reader(fd, look)
        try:
            return await ended
        finally:
            if not loop.is_closed():
                loop.remove_reader(fd)

    def report(self) -> Report | None:
        if not (native := self.native):
            return None
        report = lib.tbr_group_report(native)
        labels = ffi.buffer(report.labels, self._size * LABEL_BYTES)
        return Report(
            [labels[at : at + LABEL_BYTES] for at in range(0, len(labels), LABEL_BYTES)],
            report.neighbour,
            report.status,
            ffi.buffer(report.news, report.news_bytes)[:],
        )

    def stop(self) -> bool:
        """Afterwards it touches no array. Returns whether freeing it would lose nothing."""
        if not (native := self.native):
            return True
        is_settled = lib.tbr_group_stop(native)
        self.finished = lib.tbr_group_report(native).finished
        return is_settled

    def release(self) -> None:
        """Also frees those that had to wait when they were released."""
        self._is_released = True
        for group in list(self._all):
            if group._is_released and group.stop():
                group.native = None
                self._all.discard(group)
