"""The engine's half of a group: it runs the schedules of collectives."""

from __future__ import annotations

import asyncio
import atexit
import enum
import os
import struct
from collections.abc import Awaitable, Callable, Sequence
from typing import NamedTuple

from aiotbrdma._engine import unseen
from aiotbrdma._engine.channel import EngineChannel
from aiotbrdma._engine.engine import Engine
from aiotbrdma._engine.native import Handle, ffi, lib, owned
from aiotbrdma._engine.turn import Line, Turn

LABEL_BYTES = lib.TBR_LABEL_BYTES
SHAPE_BYTES = lib.TBR_SHAPE_BYTES
PIECE_BYTES = lib.TBR_PIECE_BYTES

# A place is one of these, plus an offset.
SOURCE = lib.TBR_SOURCE << lib.TBR_ARRAY_SHIFT
OUT = lib.TBR_OUT << lib.TBR_ARRAY_SHIFT
SCRATCH = lib.TBR_SCRATCH << lib.TBR_ARRAY_SHIFT
TOLD = lib.TBR_TOLD << lib.TBR_ARRAY_SHIFT
PIECE = lib.TBR_PIECE << lib.TBR_ARRAY_SHIFT

# These take a group's handle.
begin, run = lib.tbr_group_begin, lib.tbr_group_run

_NOTICE = struct.Struct("<QQ")


class Outcome(enum.IntEnum):
    FINISHED = lib.TBR_FINISHED
    RUNNING = lib.TBR_RUNNING
    MISMATCHED = lib.TBR_MISMATCHED
    HEARD_NOTICE = lib.TBR_HEARD_NOTICE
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
    first_terms: int = 0
    second_terms: int = 0
    is_direct: bool = False


class Neighbour(NamedTuple):
    channel: EngineChannel
    notice_channel: EngineChannel
    direct_channel: EngineChannel


def schedule_of(sends: Sequence[Step], stores: Sequence[Step], **fields: object) -> Handle:
    """Builds a struct tbr_schedule from the steps and its other `fields`."""
    lists = {
        "sends": ffi.new("struct tbr_step[]", sends),
        "stores": ffi.new("struct tbr_step[]", stores),
    }
    fields |= lists | {"send_count": len(sends), "store_count": len(stores)}
    return ffi.gc(ffi.new("struct tbr_schedule *", fields), lambda _: lists)


def notice_of(finished: int, text: bytes) -> bytes:
    return _NOTICE.pack(True, finished) + text[: lib.TBR_NOTICE_BYTES]


class Report(NamedTuple):
    """Why a collective did not finish."""

    labels: list[bytes]
    # The position of the neighbour that caused it, or -1.
    neighbour: int
    status: int
    notice: bytes
    # The first rank whose label did not come, or -1.
    awaited: int


class EngineGroup:
    """A group in C. The engine keeps it until it is released and all that it sent has arrived."""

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
            (connection, *(channel.number for channel in neighbour), is_told)
            for connection, (neighbour, is_told) in zip(connections, neighbours, strict=True)
        ]
        self.finished, self._size, self.is_released = 0, size, False
        self._all = engine.groups
        # A thread that holds it keeps it from being freed. None once it is.
        self.native: Handle = None
        if parent:
            made = lib.tbr_group_new(parent, rank, size, listed, len(listed), relays, len(relays))
            self.native = owned(made, lib.tbr_group_free, parent, *connections)
            self._all.add(self)

    async def run_in_background(self, schedule: Handle, out: Handle, source: Handle) -> int:
        """Runs a schedule. If cancelled, the caller must stop the group before the arrays go."""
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
            ffi.buffer(report.notice, report.notice_bytes)[:],
            report.awaited,
        )

    def stop(self) -> bool:
        """Stops all use of the arrays, and returns whether freeing the group would lose nothing."""
        if not (native := self.native):
            return True
        is_settled = lib.tbr_group_stop(native)
        self.finished = lib.tbr_group_report(native).finished
        return is_settled

    def release(self) -> None:
        """Frees the group if it has settled, and any released earlier that have by now."""
        self.is_released = True
        for group in list(self._all):
            if group.is_released and group.stop():
                group.native = None
                self._all.discard(group)


# ---- Work that a program has started, until it succeeds or the program sees its failure ----

_entries: dict[object, tuple[Ledger, Exception | None]] = {}

os.register_at_fork(after_in_child=_entries.clear)


class Ledger:
    """One group's record of such work. Any thread may use it."""

    def __init__(self, engine: Engine, line: Line) -> None:
        self.engine, self._line = engine, line

    def enter(self, work: object) -> None:
        _entries[work] = self, None

    def note_failure(self, work: object, error: Exception | None) -> None:
        if work in _entries:
            _entries[work] = self, error

    def strike(self, work: object) -> Exception | None:
        """Removes the work from the record, and returns its failure."""
        return _entries.pop(work, (self, None))[1]

    def clear(self) -> None:
        _take(lambda ledger: ledger is self)

    def raise_first(self) -> None:
        _raise_first(lambda ledger: ledger is self)

    async def wait(self) -> None:
        """Waits for the collectives that have been called."""
        (turn := Turn()).enter(self._line)
        try:
            await turn.wait()
        finally:
            turn.end()


def _take(belongs: Callable[[Ledger], bool]) -> list[Exception | None]:
    taken = {work: error for work, (ledger, error) in _entries.copy().items() if belongs(ledger)}
    for work in taken:
        _entries.pop(work, None)
    return list(taken.values())


def _raise_first(belongs: Callable[[Ledger], bool]) -> None:
    if error := next(filter(None, _take(belongs)), None):
        error.add_note("Nothing waited for the call that failed, so closing raises its error.")
        raise error


async def close_after_groups(
    engine: Engine, close: Callable[..., Awaitable[None]], *, gracefully: bool
) -> None:
    """Waits for an endpoint's groups, which may be open, and then calls its table's `close`."""
    if not engine.forked:
        engine.check_caller()
    try:
        for ledger, error in list(_entries.values()):
            if gracefully and ledger.engine is engine and not error:
                await ledger.wait()
    except BaseException:
        gracefully = False
        raise
    finally:
        if not gracefully:
            _take(lambda ledger: ledger.engine is engine)
        await close(gracefully=gracefully)
    _raise_first(lambda ledger: ledger.engine is engine)


@atexit.register
def _report_what_is_left() -> None:
    if (errors := _take(lambda _: True)) and not unseen.ends_by_exception():
        unfinished = RuntimeError("the program ended before a collective did; await it")
        unseen.fail_at_exit(next(filter(None, errors), unfinished))
