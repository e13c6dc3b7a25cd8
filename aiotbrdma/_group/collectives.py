"""The collectives. Making one checks its arguments; `run` does it, in one exchange if small."""

import asyncio
import functools
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from aiotbrdma._api.buffers import Array, Buffer, bytes_of, check_writable, elements_of
from aiotbrdma._engine.native import REDUCTION_SHIFT, Handle, copy, pin, reduce
from aiotbrdma._engine.turn import Turn
from aiotbrdma._errors import MismatchError, release_frames, releasing_frames
from aiotbrdma._group import routes
from aiotbrdma._group.numbers import Reduction, divide, reduction_of
from aiotbrdma._group.team import Team, label_of

# What a rank copies or divides between two turns of its loop.
_STEP_BYTES = 4 << 20
_NOTHING = np.empty(0)
_NO_REDUCTION = Reduction(0, None)


@functools.lru_cache(maxsize=1024)
def _label(
    name: str,
    detail: object,
    count: int,
    dtype: np.dtype[Any],
    foreign: str | None,
    members: tuple[int, ...],
) -> bytes:
    return label_of(f"{name}({count} x {foreign or dtype}{detail and f', {detail}'})", members)


def _flat(array: Array) -> Array:
    """The bytes in C order: in place if possible, and else a copy."""
    flags = array.flags
    return bytes_of(array if flags.c_contiguous and flags.aligned else array.copy())


async def _in_steps(nbytes: int, work: Callable[[slice], object]) -> None:
    for start in range(0, nbytes, _STEP_BYTES):
        if start:
            await asyncio.sleep(0)
        work(slice(start, start + _STEP_BYTES))


async def _copy(target: Array, source: Array) -> None:
    if target.ctypes.data != source.ctypes.data:
        source = source.copy() if np.may_share_memory(target, source) else source
        await _in_steps(len(target), lambda part: np.copyto(target[part], source[part]))


class Collective(Turn):
    """`source` is read when the collective's turn comes, and `out` holds the result."""

    name: str
    # Whether `out` holds a chunk from each rank, and whether `source` holds one for each.
    gathers = scatters = False

    @releasing_frames
    def __init__(
        self,
        team: Team,
        out: Buffer,
        source: Buffer,
        op: str | None = None,
        root: int | None = None,
    ) -> None:
        self.team, self.root = team, root or 0
        self.source, foreign = elements_of(source)
        is_split = self.gathers or self.scatters
        self.out = self._checked_out(out, foreign) if is_split else self.source
        if not self.out.flags.writeable and root != team.rank:
            check_writable(self.out)
        dtype = self.source.dtype
        self.reduction = _NO_REDUCTION if op is None else reduction_of(op, dtype, foreign)
        detail = op or "" if root is None else f"root={root}"
        self.label = _label(self.name, detail, self.source.size, dtype, foreign, team.members)
        self.is_small = self.source.nbytes <= team.small_bytes or team.size == 1

    def _checked_out(self, buffer: Buffer, foreign: str | None) -> Array:
        (out, out_foreign), source, size = elements_of(buffer), self.source, self.team.size
        if (out.dtype, out_foreign) != (source.dtype, foreign):
            raise TypeError(
                f"{self.name}: out holds {out_foreign or out.dtype} and the array "
                f"{foreign or source.dtype}; convert one of them"
            )
        if self.scatters and source.size % size:
            raise ValueError(
                f"{self.name}: {source.size} elements do not divide among {size} ranks"
            )
        wanted = source.size * (size if self.gathers else 1) // (size if self.scatters else 1)
        if out.size != wanted:
            raise ValueError(
                f"{self.name}: with {size} ranks and {source.size} elements in the array, "
                f"out needs {wanted} and not {out.size}"
            )
        return out

    def start(self) -> asyncio.Task[None]:
        self.team.engine.check_caller()
        task = asyncio.create_task(self._take_turn(), name=f"aiotbrdma {self.name}")
        task.add_done_callback(self._note_end)
        self.enter(self.team.line)
        return task

    async def _take_turn(self) -> None:
        try:
            self.enter(self.team.line)
            await self.wait()
            await self.run()
        except BaseException as error:
            release_frames(error)
            if not isinstance(error, Exception):
                self.team.fail(error)
            elif not isinstance(error, MismatchError):
                await self.team.fail_and_say_so(error)
            raise
        finally:
            self.end()

    def _note_end(self, task: asyncio.Task[None]) -> None:
        """It may have been cancelled before it began."""
        if task.cancelled():
            self.team.fail(asyncio.CancelledError())
            self.end()

    def run_blocking(self, timeout: float | None) -> None:
        """A small one awaits only operations, which block on a thread, so one step ends it."""

        def run() -> None:
            self.enter(self.team.line)
            self.block(queue.deadline)
            for _ in self.run().__await__():
                raise AssertionError("it awaited something of an event loop's")

        queue = next(iter(self.team.channels.values())).for_blocking()
        try:
            queue.call(run, timeout)
        finally:
            self.end()

    def end(self) -> None:
        """The group remembers its last collective, which must not keep the arrays in use."""
        self.source = self.out = _NOTHING
        super().end()

    async def run(self) -> None:
        source, out = self.source, self.out
        flags = out.flags
        staged = out if flags.c_contiguous and flags.aligned else out.copy()
        if self.is_small:
            payload = self.contribution(source if source.flags.c_contiguous else source.copy())
            self.combine(pin(staged), await self.team.exchange(self.label, payload))
            if self.reduction.averaged:
                divide(bytes_of(staged), self.reduction.averaged, self.team.size)
        else:
            result = bytes_of(staged)
            await self.route(result, result if out is source else _flat(source))
            if dtype := self.reduction.averaged:
                await _in_steps(
                    len(result), lambda part: divide(result[part], dtype, self.team.size)
                )
        if staged is not out and flags.writeable:
            out[...] = staged

    def contribution(self, source: Array) -> Buffer:
        return source if source.dtype.kind in "fiu" else bytes_of(source)

    def combine(self, out: Handle, payloads: list[Handle]) -> None:
        raise NotImplementedError

    async def route(self, out: Array, source: Array) -> None:
        raise NotImplementedError

    def _plan(self, router: routes.Router, nbytes: int) -> routes.Plan:
        return routes.plan_for(router, self.team.layout, self.team.rank, nbytes, self.root)

    def _fold(self, out: Handle, payloads: list[Handle], start: int) -> None:
        nbytes, reduction = len(out), self.reduction.command >> REDUCTION_SHIFT
        copy(out, payloads[0] + start, nbytes)
        for payload in payloads[1:]:
            reduce(reduction, out, payload + start, nbytes)


class AllReduce(Collective):
    name = "all_reduce"

    def combine(self, out: Handle, payloads: list[Handle]) -> None:
        self._fold(out, payloads, 0)

    async def route(self, out: Array, source: Array) -> None:
        plan = self._plan(routes.all_reduce, len(out))
        await self.team.run(self.label, plan, out, out, self.reduction.command)


class Broadcast(Collective):
    name = "broadcast"

    def __init__(self, team: Team, array: Buffer, root: int) -> None:
        if not 0 <= operator.index(root) < team.size:
            raise ValueError(f"root is a rank below {team.size}, not {root}")
        super().__init__(team, array, array, None, int(root))

    def contribution(self, source: Array) -> Buffer:
        return super().contribution(source) if self.root == self.team.rank else b""

    def combine(self, out: Handle, payloads: list[Handle]) -> None:
        if self.root != self.team.rank:
            copy(out, payloads[self.root], len(out))

    async def route(self, out: Array, source: Array) -> None:
        await self.team.run(self.label, self._plan(routes.broadcast, len(out)), out, out, 0)


class Barrier(Collective):
    name = "barrier"

    def __init__(self, team: Team) -> None:
        self.team, self.label, self.is_small = team, label_of("barrier()", team.members), True

    async def run(self) -> None:
        await self.team.exchange(self.label, b"")


class AllGather(Collective):
    name, gathers = "all_gather", True

    def combine(self, out: Handle, payloads: list[Handle]) -> None:
        chunk = len(out) // len(payloads)
        for rank, payload in enumerate(payloads):
            copy(out + rank * chunk, payload, chunk)

    async def route(self, out: Array, source: Array) -> None:
        chunk = len(out) // self.team.size
        await _copy(out[self.team.rank * chunk :][:chunk], source)
        await self.team.run(self.label, self._plan(routes.all_gather, chunk), out, out, 0)


class ReduceScatter(Collective):
    name, scatters = "reduce_scatter", True

    def combine(self, out: Handle, payloads: list[Handle]) -> None:
        self._fold(out, payloads, self.team.rank * len(out))

    async def route(self, out: Array, source: Array) -> None:
        plan = self._plan(routes.reduce_scatter, chunk := len(out))
        working = self.team.scratch(plan.working_bytes)
        for start, end in plan.summed:
            await _copy(working[start:end], source[start:end])
            await asyncio.sleep(0)
        await self.team.run(self.label, plan, source, working, self.reduction.command)
        await _copy(out, working[self.team.rank * chunk :][:chunk])
        second, reduction = working[len(source) :], self.reduction.command >> REDUCTION_SHIFT
        await _in_steps(
            len(second),
            lambda part: reduce(reduction, pin(out[part]), pin(second[part]), len(out[part])),
        )


class AllToAll(Collective):
    name, gathers, scatters = "all_to_all", True, True

    def combine(self, out: Handle, payloads: list[Handle]) -> None:
        chunk = len(out) // len(payloads)
        for rank, payload in enumerate(payloads):
            copy(out + rank * chunk, payload + self.team.rank * chunk, chunk)

    async def route(self, out: Array, source: Array) -> None:
        plan = self._plan(routes.all_to_all, chunk := len(out) // self.team.size)
        is_direct = plan.working_bytes <= len(out) and not np.may_share_memory(out, source)
        working = out if is_direct else self.team.scratch(max(plan.working_bytes, len(out)))
        own = slice(self.team.rank * chunk, (self.team.rank + 1) * chunk)
        await _copy(working[own], source[own])
        await self.team.run(self.label, plan, source, working, 0)
        await _copy(out, working[: len(out)])
