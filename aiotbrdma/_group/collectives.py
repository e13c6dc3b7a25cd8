"""One call of a collective. Making it checks its arguments; in its turn, the engine runs it.

This is the hot path, and has the same care for Ctrl-C as the engine's queues.
"""

import asyncio
import concurrent.futures
import functools
import math
import operator
import time
from collections.abc import Callable, Generator
from typing import Any, Self, TypeAlias

import numpy as np

from aiotbrdma._api.buffers import Array, Buffer, check_writable, elements_of, in_c_order, stage_for
from aiotbrdma._api.tensors import keep_memory_of
from aiotbrdma._engine.group import Outcome, begin, run
from aiotbrdma._engine.native import NULL, Handle, pin
from aiotbrdma._engine.runs import copy_array
from aiotbrdma._engine.turn import Line, Turn
from aiotbrdma._errors import MismatchError, release_frames
from aiotbrdma._group.schedules import BROADCAST, Kind, schedule_for
from aiotbrdma._group.team import Team, timed_out
from aiotbrdma._group.watched_task import WatchedTask

_ndarray = np.ndarray
_STOPPED = int(Outcome.STOPPED)

NOTHING = np.empty(0)


def checked_root(team: Team, root: int) -> int:
    if not 0 <= (rank := operator.index(root)) < team.size:
        raise ValueError(f"invalid root rank: root is a rank below {team.size}, not {root}")
    return rank


class Collective(Turn):
    """`source` is read when the collective's turn comes, and `out` holds the result."""

    # Of arrays that do not lie in C order, until they have been copied and copied back.
    _arrays: tuple[Array, Array] | None = None
    _staged: Array | None = None
    # If it is started on the loop: what must end before its arrays are read.
    after: concurrent.futures.Future[Any] | None = None

    def __init__(
        self, team: Team, kind: Kind, out: Buffer, source: Buffer, detail: Any, purpose: str = ""
    ) -> None:
        try:
            self._team, self.kind, is_same = team, kind, out is source
            foreign = out_foreign = None
            if type(source) is not _ndarray:
                source, foreign = elements_of(source)
            elif source.base is not None:
                keep_memory_of(source)
            if is_same:
                out, out_foreign = source, foreign
            elif type(out) is not _ndarray:
                out, out_foreign = elements_of(out)
            elif out.base is not None:
                keep_memory_of(out)
            dtype, shape = source.dtype, source.shape
            key = kind, detail, purpose, dtype, foreign, shape, out.dtype, out_foreign, out.shape
            try:
                self.schedule = team.schedules[key]
            except (KeyError, TypeError):
                self.schedule = team.remember(key, schedule_for(team, *key))
            try:
                self._out = memory = pin("char[]", out, True)
                self._source = memory if is_same else pin(source)
            except ValueError:
                if not (kind is BROADCAST and detail == team.rank):
                    check_writable(out)
                    stage_for(out)  # refuses one whose elements share memory
                self._arrays = out, source
        except BaseException as error:
            del out, source
            self._out = memory = None
            release_frames(error)
            raise

    @classmethod
    def again(cls, team: Team, kind: Kind, schedule: Handle, memory: Handle) -> Self:
        """In place, by the `schedule` of an earlier one with a like array. Nothing is checked."""
        self = cls.__new__(cls)
        self._team, self.kind, self.schedule = team, kind, schedule
        self._out = self._source = memory
        return self

    def _stage(self, out: Array, source: Array) -> None:
        staged = in_c_order(out)
        self._out = pin(staged)
        self._source = self._out if source is out else pin(in_c_order(source))
        self._staged = staged if staged is not out and out.flags.writeable else None

    def _conclude(self, outcome: int) -> None:
        if outcome:
            raise self._team.error_of(outcome)
        if self._arrays and self._staged is not None:
            copy_array(self._arrays[0], self._staged)

    def _explain(self, error: BaseException, timeout: float | None) -> None:
        if isinstance(error, TimeoutError):
            error.args = (timed_out(timeout, f"{self._team.awaited()} in {self.kind.name}"),)

    def end(self) -> None:
        """The group remembers its last collective, which must not keep the arrays in use."""
        self._out = self._source = self._arrays = self._staged = None
        Turn.end(self)

    # ---- On the event loop ----

    def start(self, timeout: float | None = None) -> WatchedTask:
        """The time counts from its turn."""
        self._team.engine.check_caller()
        task = WatchedTask(self._take_turn(timeout), name=f"aiotbrdma {self.kind.name}")
        task.add_done_callback(self._note_end)
        self.enter(self._team.line)
        return task

    def start_for_program(self) -> asyncio.Task[None]:
        """Unless the program looks at the task, closing the group raises its failure."""
        task = self.start()
        task.on_seen = functools.partial(self._team.note_seen, self)
        self._team.ledger.enter(self)
        return task

    async def _take_turn(self, timeout: float | None) -> None:
        team = self._team
        try:
            self.enter(team.line)
            await self.wait()
            async with asyncio.timeout(timeout):
                if self.after:
                    await asyncio.wrap_future(self.after)
                await self._run_in_background()
            team.ledger.strike(self)
        except MismatchError as error:
            team.ledger.note_failure(self, error)
            release_frames(error)
            raise
        except BaseException as error:
            team.fail(error)
            self._explain(error, timeout)
            team.ledger.note_failure(self, error if isinstance(error, Exception) else team.failure)
            release_frames(error)
            if isinstance(error, Exception):
                await team.fail_and_say_so(error)
            raise
        finally:
            self.end()

    async def _run_in_background(self) -> None:
        if self._arrays:
            self._stage(*self._arrays)
        group = self._team.open()
        self._conclude(await group.run_in_background(self.schedule, self._out, self._source))

    def _note_end(self, task: asyncio.Task[None]) -> None:
        """It may have been cancelled before it began."""
        if task.cancelled():
            self._team.fail(asyncio.CancelledError())
            self._team.ledger.note_failure(self, self._team.failure)
            self.end()

    # ---- On a thread that waits ----

    def run_blocking(self, timeout: float | None) -> None:
        """After any error but a mismatch, the caller must have the loop tell the other ranks."""
        team, deadline = self._team, math.inf if timeout is None else time.monotonic() + timeout
        try:
            self.take(team.line, deadline)
            self._run_here(deadline)
        except BaseException as error:
            try:
                self._give_up(error)
            finally:
                self._give_up(error)  # Ctrl-C may have cut the first short
            self._explain(error, timeout)
            raise
        else:
            self.end()

    def _run_here(self, deadline: float) -> None:
        if self._arrays:
            self._stage(*self._arrays)
        native = (self._team.group or self._team.open()).native
        outcome = run(native, self.schedule, self._out, self._source) if native else _STOPPED
        self._conclude(outcome and _run_to_end(native, outcome, deadline))

    def _give_up(self, error: BaseException) -> None:
        if not isinstance(error, MismatchError):
            self._team.stop(error)
            self._team.note_seen(self, ends_group=True)
        self.end()
        release_frames(error)


class Eager(Collective):
    """A small one that tells the other ranks at once, and is left until somebody needs it."""

    on_hurry: Callable[[], object] | None = None
    # Called before the turn ends, if it has succeeded.
    on_finish: Callable[[], object] | None = None

    def begin(self) -> bool:
        """Its line must be empty. Returns false if other ranks wait for more of this one."""
        try:
            self.enter(self._team.line)
            native = self._team.group and self._team.group.native
            if self.waits_for() or self._team.failure or not native:
                return False
            self._in_use, self.schedule = self.schedule, NULL
            return begin(native, self._in_use, self._out, self._source)
        except BaseException as error:
            self._give_up(error)
            raise

    def take(self, line: Line, deadline: float) -> None:
        self.block(deadline)

    def _conclude(self, outcome: int) -> None:
        Collective._conclude(self, outcome)
        if self.on_finish:
            self.on_finish()

    def hurry(self) -> None:
        if on_hurry := self.on_hurry:
            on_hurry()

    def end(self) -> None:
        self.on_hurry = self.on_finish = None
        Collective.end(self)


# Each is run before the next is made. A mismatch is raised at the `yield`.
Parts: TypeAlias = Generator[Collective, None, None]


class Compound(Collective):
    """Collectives that make up one call, and take one turn together."""

    def __init__(self, team: Team, name: str, parts: Parts) -> None:
        self._team, self.kind, self._parts = team, Kind(name), parts

    def _next(self, mismatch: MismatchError | None) -> Collective | None:
        try:
            return self._parts.throw(mismatch) if mismatch else next(self._parts)
        except StopIteration:
            return None

    async def _run_in_background(self) -> None:
        mismatch = None
        while part := self._next(mismatch):
            self._part, mismatch = part, None
            try:
                await part._run_in_background()
            except MismatchError as error:
                mismatch = error

    def _run_here(self, deadline: float) -> None:
        mismatch = None
        while part := self._next(mismatch):
            self._part, mismatch = part, None
            try:
                part._run_here(deadline)
            except MismatchError as error:
                mismatch = error

    def end(self) -> None:
        """Until now the engine may have been using the last part's arrays."""
        if part := self.__dict__.pop("_part", None):
            part.end()
        self._parts.close()
        Collective.end(self)


def _run_to_end(native: Handle, outcome: int, deadline: float) -> int:
    """Not inline: in Python 3.13.0, Ctrl-C in a `while` can escape the `try` round it."""
    while outcome == Outcome.RUNNING:
        if time.monotonic() > deadline:
            raise TimeoutError
        outcome = run(native, NULL, NULL, NULL)
    return outcome
