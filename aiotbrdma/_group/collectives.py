"""One call of a collective. Making it checks its arguments; in its turn, the engine runs it.

This is the hot path, and has the same care for Ctrl-C as the engine's queues.
"""

import asyncio
import math
import operator
import time
from typing import Any

import numpy as np

from aiotbrdma._api.buffers import Array, Buffer, check_writable, elements_of, in_c_order
from aiotbrdma._engine.group import Outcome, run, run_on
from aiotbrdma._engine.native import Handle, pin
from aiotbrdma._engine.turn import Turn
from aiotbrdma._errors import MismatchError, release_frames
from aiotbrdma._group.schedules import BROADCAST, LABEL, Kind, schedule_for
from aiotbrdma._group.team import Team

_MOST_SCHEDULES = 512
_ndarray = np.ndarray
_STOPPED = int(Outcome.STOPPED)

NOTHING = np.empty(0)


def checked_root(team: Team, root: int) -> int:
    if not 0 <= (rank := operator.index(root)) < team.size:
        raise ValueError(f"root is a rank below {team.size}, not {root}")
    return rank


class Collective(Turn):
    """`source` is read when the collective's turn comes, and `out` holds the result."""

    # Of arrays that do not lie in C order, until they have been copied and copied back.
    _arrays: tuple[Array, Array] | None = None
    _staged: Array | None = None

    def __init__(self, team: Team, kind: Kind, out: Buffer, source: Buffer, detail: Any) -> None:
        try:
            self._team, self.kind, is_same = team, kind, out is source
            foreign = out_foreign = None
            if type(source) is not _ndarray:
                source, foreign = elements_of(source)
            if is_same:
                out, out_foreign = source, foreign
            elif type(out) is not _ndarray:
                out, out_foreign = elements_of(out)
            key = kind, detail, source.dtype, foreign, source.size, out.dtype, out_foreign, out.size
            try:
                self._schedule = team.schedules[key]
            except (KeyError, TypeError):
                self._schedule = _remember(team, key, schedule_for(team, *key))
            try:
                self._out = memory = pin("char[]", out, True)
                self._source = memory if is_same else pin(source)
            except ValueError:
                if not (kind is BROADCAST and detail == team.rank):
                    check_writable(out)
                self._arrays = out, source
        except BaseException as error:
            del out, source
            self._out = memory = None
            release_frames(error)
            raise

    def _stage(self, out: Array, source: Array) -> None:
        staged = in_c_order(out)
        self._out = pin(staged)
        self._source = self._out if source is out else pin(in_c_order(source))
        self._staged = staged if staged is not out and out.flags.writeable else None

    def _conclude(self, outcome: int) -> None:
        if outcome:
            raise self._team.error_of(outcome)
        if self._arrays and self._staged is not None:
            self._arrays[0][...] = self._staged

    def _explain(self, error: BaseException, timeout: float | None) -> None:
        if isinstance(error, TimeoutError):
            call = "a collective" if self.kind is LABEL else self.kind.name
            error.args = (f"the other ranks did not do their part of {call} within {timeout} s",)

    def end(self) -> None:
        """The group remembers its last collective, which must not keep the arrays in use."""
        self._out = self._source = self._arrays = self._staged = None
        Turn.end(self)

    # ---- On the event loop ----

    def start(self, timeout: float | None = None) -> asyncio.Task[None]:
        """The time counts from its turn."""
        self._team.engine.check_caller()
        task = asyncio.create_task(self._take_turn(timeout), name=f"aiotbrdma {self.kind.name}")
        task.add_done_callback(self._note_end)
        self.enter(self._team.line)
        return task

    async def _take_turn(self, timeout: float | None) -> None:
        team = self._team
        try:
            self.enter(team.line)
            await self.wait()
            if self._arrays:
                self._stage(*self._arrays)
            group = team.open()
            async with asyncio.timeout(timeout):
                outcome = await group.run_in_background(self._schedule, self._out, self._source)
            self._conclude(outcome)
        except MismatchError as error:
            release_frames(error)
            raise
        except BaseException as error:
            self._explain(error, timeout)
            team.fail(error)
            release_frames(error)
            if isinstance(error, Exception):
                await team.fail_and_say_so(error)
            raise
        finally:
            self.end()

    def _note_end(self, task: asyncio.Task[None]) -> None:
        """It may have been cancelled before it began."""
        if task.cancelled():
            self._team.fail(asyncio.CancelledError())
            self.end()

    # ---- On a thread that waits ----

    def run_blocking(self, timeout: float | None) -> None:
        """After any error but a mismatch, the caller must have the loop tell the other ranks."""
        team, deadline = self._team, math.inf if timeout is None else time.monotonic() + timeout
        try:
            self.take(team.line, deadline)
            if self._arrays:
                self._stage(*self._arrays)
            native = team.group.native if team.group else team.open().native
            outcome = run(native, self._schedule, self._out, self._source) if native else _STOPPED
            if outcome or self._arrays:
                self._conclude(_run_to_end(native, outcome, deadline))
        except BaseException as error:
            try:
                self._give_up(error)
            finally:
                self._give_up(error)  # Ctrl-C may have cut the first short
            self._explain(error, timeout)
            raise
        else:
            self.end()

    def _give_up(self, error: BaseException) -> None:
        if not isinstance(error, MismatchError):
            self._team.stop(error)
        self.end()
        release_frames(error)


def _run_to_end(native: Handle, outcome: int, deadline: float) -> int:
    """Not inline: in Python 3.13.0, Ctrl-C in a `while` can escape the `try` round it."""
    while outcome == Outcome.RUNNING:
        if time.monotonic() > deadline:
            raise TimeoutError
        outcome = run_on(native)
    return outcome


def _remember(team: Team, key: tuple[Any, ...], schedule: Handle) -> Handle:
    if len(team.schedules) >= _MOST_SCHEDULES:
        team.schedules.clear()
    team.schedules[key] = schedule
    return schedule
