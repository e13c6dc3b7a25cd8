"""One rank's place in a group, and failing together.

Every collective begins with each rank telling all others a label of what it was called with. So all
ranks see a mismatch alike. A rank that cannot go on tells its neighbours why, and they pass it on.
"""

import asyncio
import weakref
from collections.abc import Mapping
from typing import Any

from aiotbrdma._api.endpoint import Endpoint
from aiotbrdma._engine.failures import MAPPED_FILE
from aiotbrdma._engine.group import EngineGroup, Ledger, Neighbour, Outcome, notice_of
from aiotbrdma._engine.native import Handle, Status, pin
from aiotbrdma._engine.operation import Operation
from aiotbrdma._engine.turn import Line
from aiotbrdma._errors import (
    AccessError,
    ConnectionClosedError,
    MismatchError,
    PeerLostError,
    printable,
)
from aiotbrdma._group import labels
from aiotbrdma._group.layout import Layout, relays_at

_LOST, _LEFT = b"!", b"-"
GOODBYE_SECONDS = 2.0
_MOST_SCHEDULES = 512


class Team:
    def __init__(
        self,
        endpoint: Endpoint,
        members: tuple[int, ...],
        rank: int,
        layout: Layout,
        neighbours: Mapping[int, Neighbour],
    ) -> None:
        """`members` are the ranks in the first group."""
        self.members, self.rank, self.layout, self.neighbours = members, rank, layout, neighbours
        self.size = len(members)
        self.positions = {rank: at for at, rank in enumerate(neighbours)}
        self._table = endpoint._table
        self.line, self.engine = Line(), self._table.engine
        self.schedules: dict[tuple[Any, ...], Handle] = {}
        self.group: EngineGroup | None = None
        self.failure: Exception | None = None
        self.ledger = Ledger(self.engine, self.line)
        self._goodbyes: list[Operation] | None = None
        for neighbour in neighbours.values():
            neighbour.notice_channel.is_quiet = True

    def name(self, rank: int) -> str:
        first = self.members[rank]
        return f"rank {rank}" if first == rank else f"rank {first} (rank {rank} of this subgroup)"

    def remember(self, key: tuple[Any, ...], schedule: Handle) -> Handle:
        if len(self.schedules) >= _MOST_SCHEDULES:
            self.schedules.clear()
        self.schedules[key] = schedule
        return schedule

    def open(self) -> EngineGroup:
        """For the collective whose turn it is. A group that runs none costs the engine nothing."""
        if not self.group and not self.failure:
            self.engine.check_fork()
            at, told = self.positions, {path[1] for path in self.layout.paths_from(self.rank)}
            relays = [
                (at[source], origin, -1 if onward is None else at[onward])
                for source, origin, onward in relays_at(self.layout, self.rank)
            ]
            neighbours = [(neighbour, rank in told) for rank, neighbour in self.neighbours.items()]
            try:
                group = EngineGroup(self.engine, self.rank, self.size, neighbours, relays)
            except LookupError as gone:
                raise self.blame(gone.args[0], 0) from None
            weakref.finalize(self, group.release).atexit = False
            self.group = group
        if self.failure:
            raise self.failure.with_traceback(None)
        assert self.group
        return self.group

    # ---- Why a collective did not finish ----

    def error_of(self, outcome: int) -> Exception:
        self.engine.check_fork()
        report = self.group.report() if self.group else None
        if report and outcome == Outcome.MISMATCHED:
            return self._mismatch(report.labels)
        if self.failure:
            return self.failure.with_traceback(None)
        if not report or outcome == Outcome.STOPPED or self._table.is_closing:
            return ConnectionClosedError(f"{self.name(self.rank)} has closed its endpoint")
        if outcome == Outcome.HEARD_NOTICE:
            text = printable(report.notice[1:].decode(errors="replace"), 512)
            return (PeerLostError if report.notice[:1] == _LOST else ConnectionClosedError)(text)
        if report.neighbour < 0 and report.status == Status.FAULT:
            return AccessError(f"the memory of an array refused the collective; {MAPPED_FILE}")
        if report.neighbour < 0:
            return MemoryError("out of memory for a collective")
        return self.blame(report.neighbour, report.status)

    def blame(self, position: int, status: int) -> Exception:
        rank, neighbour = list(self.neighbours.items())[position]
        session = neighbour.channel.session
        error = session.failure(status)
        if isinstance(error, ConnectionClosedError):
            return ConnectionClosedError(f"{self.name(rank)} has left the group: {error}")
        if isinstance(error, PeerLostError):
            fate = "cannot be reached" if session.cut else "is gone"
            return PeerLostError(f"{self.name(rank)} {fate}: {error}")
        if isinstance(error, AccessError):
            return AccessError(f"a collective with {self.name(rank)} failed: {error}")
        return error

    def _mismatch(self, told: list[bytes]) -> MismatchError:
        odd, usual = labels.odd_and_usual(told)
        one, other = labels.read(told[odd]), labels.read(told[usual])
        if one.members != other.members:
            details = " on another subgroup", ""
        elif one.call == other.call and one.shape != other.shape:
            details = f" with the shape {one.shape}", f" with {other.shape}"
        else:
            details = "", ""
        error = MismatchError(
            f"{self.name(odd)} called {one.call}{details[0]}, but {self.name(usual)} called "
            f"{other.call}{details[1]}; all ranks must make the same calls in the same order"
        )
        error.calls = [labels.read(label).call for label in told]
        return error

    def awaited(self) -> str:
        """Who held up the collective that was stopped."""
        report = self.group.report() if self.group else None
        return self.name(report.awaited) if report and report.awaited >= 0 else "the other ranks"

    # ---- Failing ----

    def note_seen(self, work: object, ends_group: bool = False) -> None:
        """A program that knows the group to have failed need not hear so from each earlier call."""
        if (self.ledger.strike(work) and self.failure) or ends_group:
            self.ledger.clear()

    def stop(self, cause: BaseException) -> None:
        """On any thread. No collective works here afterwards, and none touches its arrays."""
        if not self.failure and isinstance(cause, PeerLostError | ConnectionClosedError):
            self.failure = cause
        elif not self.failure:
            how = f"failed in ({cause!r})"
            if isinstance(cause, asyncio.CancelledError | KeyboardInterrupt):
                how = "gave up"
            elif isinstance(cause, TimeoutError):
                how = "reached its timeout in"
            self.failure = ConnectionClosedError(
                f"the group is closed, since {self.name(self.rank)} {how} a collective"
            )
        if self.group:
            self.group.stop()

    def fail(self, cause: BaseException) -> None:
        """On the loop. No collective works at any other rank either."""
        self.stop(cause)
        if self._goodbyes is None:
            kind = _LOST if isinstance(self.failure, PeerLostError) else _LEFT
            finished = self.group.finished if self.group else 0
            notice = pin(notice_of(finished, kind + str(self.failure).encode()))
            self._goodbyes = [to.notice_channel.send(notice) for to in self.neighbours.values()]

    async def fail_and_say_so(self, cause: BaseException) -> None:
        """If the process exited before the notice had left, the others would blame this rank."""
        self.fail(cause)
        if goodbyes := self._goodbyes:
            self._goodbyes = []
            await asyncio.wait(goodbyes, timeout=GOODBYE_SECONDS)
        if self.group:
            self.group.release()

    async def finish(self, *, abort: bool = False) -> bool:
        """Leaves the group after what was started. Says whether it had failed."""
        try:
            if not abort:
                await self.ledger.wait()
            return bool(self.failure)
        finally:
            closed = ConnectionClosedError(f"{self.name(self.rank)} has closed the group")
            await self.fail_and_say_so(closed)


def timed_out(seconds: float | None, awaited: str) -> str:
    """It begins as gloo's does, which programs look for."""
    return (
        f"Timed out waiting {1000 * (seconds or 0):.0f}ms for {awaited}; see that every rank runs, "
        "can be reached and makes the same calls, or give the timeout more time"
    )
