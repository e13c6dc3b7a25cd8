"""What a process group does by messages between pairs of its ranks. It runs on the endpoint's loop.

A collective of this kind begins with a label, by which the ranks see that all called the same.
"""

import asyncio
import contextlib
import math
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Mapping, Sequence
from typing import Any

import torch

import aiotbrdma as rdma
from aiotbrdma import sync
from aiotbrdma._errors import printable
from aiotbrdma._group.collectives import NOTHING, Collective
from aiotbrdma._group.schedules import ALL_TO_ALL, LABEL
from aiotbrdma.sync._callbacks import LoopFuture, when_done
from aiotbrdma.sync._group import parts_of
from aiotbrdma.torch._call import common_dtype, store, storing_into
from aiotbrdma.torch._point_to_point import PointToPoint, Received, Topic, size_mismatch
from aiotbrdma.torch._work import Step

ByRank = Mapping[int, torch.Tensor]

# A user's tags fit into 32 bits.
_COLLECTIVE_TAG, _FIRST_MONITORING_TAG = -(2**63), -(2**62)
_UNEVEN = "all_to_all(parts x "
_MOST_VERDICT_BYTES = 1 << 16


async def _all_of(steps: Iterable[Awaitable[Any]]) -> list[Any]:
    """Ends only when each has, since each may use a tensor."""
    outcomes = await asyncio.gather(*steps, return_exceptions=True)
    for outcome in outcomes:
        if isinstance(outcome, BaseException):
            raise outcome
    return outcomes


def are_all_to_alls(mismatch: rdma.MismatchError) -> bool:
    """Whether the ranks differ only in that some have uneven parts, as torch allows."""
    calls = mismatch.calls
    is_alike = len({(call.partition("(")[0], call.partition(" x ")[2]) for call in calls}) == 1
    return is_alike and any(call.startswith(_UNEVEN) for call in calls)


class Limit:
    """The time of a send or a receive. As on gloo, it runs only once somebody looks at the work."""

    def __init__(self, seconds: float) -> None:
        self.seconds = seconds
        self.scope: asyncio.Timeout | None = None


@contextlib.asynccontextmanager
async def _within(seconds: float | None, awaited: str) -> AsyncIterator[asyncio.Timeout]:
    try:
        async with asyncio.timeout(seconds) as scope:
            yield scope
    except TimeoutError as error:
        error.args = (f"timed out waiting for {awaited}",)
        raise


class Pairwise:
    def __init__(
        self, group: sync.Group, messages: PointToPoint, ranks: Sequence[int], number: int
    ) -> None:
        """`ranks` are those in the world, and `number` stands for the group there."""
        self._team, self._thread = parts_of(group)
        self._messages, self._ranks, self._number = messages, ranks, number
        self._others = [rank for rank in range(group.size) if rank != group.rank]
        self._turn = asyncio.Lock()
        self._monitored = 0
        self._limits: set[Limit] = set()
        self._last: Step | None = None

    def unfinished(self) -> list[Step]:
        """A step that succeeds once all collectives have ended, however they have."""
        if not self._last or self._last.done():
            return []
        ended: Step = LoopFuture()
        when_done(self._last, lambda _: ended.set_result(None))
        return [ended]

    async def _send(self, data: Any, rank: int, tag: int) -> None:
        topic = Topic(self._number, tag)
        await self._messages.send(data, data.nbytes, self._ranks[rank], topic)

    async def _receive(self, into: Any, room: int, ranks: Iterable[int], tag: int) -> Received:
        sources = [self._ranks[rank] for rank in ranks]
        return await self._messages.receive(into, room, sources, Topic(self._number, tag))

    # ---- Send and receive ----

    def send(self, tensor: torch.Tensor, rank: int, tag: int, limit: Limit) -> Step:
        async def send() -> None:
            async with self._under(limit, f"rank {rank} to receive"):
                await self._send(tensor, rank, tag)

        return self._thread.start(send)

    def receive(self, tensor: torch.Tensor, ranks: Sequence[int], tag: int, limit: Limit) -> Step:
        """Resolves to the sender's rank."""

        async def receive() -> int:
            async with self._under(
                limit, f"{f'rank {ranks[0]}' if len(ranks) == 1 else 'a rank'} to send"
            ):
                received = await self._receive(tensor, tensor.nbytes, ranks, tag)
            return self._ranks.index(received.source)

        return self._thread.start(receive)

    @contextlib.asynccontextmanager
    async def _under(self, limit: Limit, awaited: str) -> AsyncIterator[None]:
        self._limits.add(limit)
        try:
            async with _within(None, awaited) as limit.scope:
                yield
        finally:
            self._limits.remove(limit)

    def start_clocks(self, limits: Sequence[Limit] | None, seconds: float | None = None) -> None:
        """Of those, or of all. `seconds` takes the place of their own time."""

        def start() -> None:
            now = asyncio.get_running_loop().time()
            for limit in self._limits if limits is None else self._limits.intersection(limits):
                if limit.scope and not limit.scope.expired():
                    end = now + (seconds or limit.seconds)
                    limit.scope.reschedule(end if seconds else limit.scope.when() or end)

        with contextlib.suppress(RuntimeError):  # the endpoint has closed, and so ended them
            self._thread.start(start)

    # ---- Collectives ----

    def _start(
        self, first: Collective | None, timeout: float, then: Callable[[], Awaitable[None]]
    ) -> Step:
        """If `first` is an even all_to_all and succeeds, nothing is left to do."""

        async def run() -> None:
            begun = first and first.start(timeout)
            async with self._turn:
                try:
                    if first and begun:
                        await begun
                        if first.kind is ALL_TO_ALL:
                            return
                except rdma.MismatchError as mismatch:
                    if not are_all_to_alls(mismatch):
                        raise
                async with _within(timeout, "the other ranks"):
                    await then()

        self._last = step = self._thread.start(run)
        if first:
            first.enter(self._team.line)
        return step

    def label(self, call: str) -> Collective:
        return Collective(self._team, LABEL, NOTHING, NOTHING, call)

    def uneven_all_to_all(self, dtype: str) -> Collective:
        return self.label(f"{_UNEVEN}{dtype})")

    def exchange(
        self, first: Collective | None, parts: Callable[[], tuple[ByRank, ByRank]], timeout: float
    ) -> Step:
        """`parts` gives the outputs and the inputs, which may overlap."""

        async def receive(output: torch.Tensor, rank: int) -> None:
            source, nbytes, _ = await self._receive(output, output.nbytes, [rank], _COLLECTIVE_TAG)
            if nbytes != output.nbytes:
                raise size_mismatch(source, nbytes, output.nbytes)

        async def keep(output: torch.Tensor, input: torch.Tensor) -> None:
            if input.nbytes != output.nbytes:
                raise size_mismatch(self._team.rank, input.nbytes, output.nbytes)
            store(output, input)

        async def exchange() -> None:
            (outputs, inputs), own = parts(), self._team.rank
            stored = {output.untyped_storage().data_ptr() for output in outputs.values()}
            inputs = {
                rank: input.detach().clone()
                if input.untyped_storage().data_ptr() in stored
                else input
                for rank, input in inputs.items()
            }
            steps = [receive(output, rank) for rank, output in outputs.items() if rank != own]
            steps += [
                self._send(t, rank, _COLLECTIVE_TAG) for rank, t in inputs.items() if rank != own
            ]
            if own in outputs and own in inputs:
                steps.append(keep(outputs[own], inputs[own]))
            await _all_of(steps)

        return self._start(first, timeout, exchange)

    def sum_sparse(self, tensor: torch.Tensor, timeout: float) -> Step:
        """Each rank sends its entries to all, and adds them up in the order of the ranks."""
        own, dims = tensor.detach().cpu().coalesce(), tensor.sparse_dim()
        arrays = own.indices().contiguous(), own.values().contiguous()
        rooms = 8 * dims * math.prod(own.shape[:dims]), own.numel() * own.dtype.itemsize

        async def receive(rank: int) -> torch.Tensor:
            if rank == self._team.rank:
                return own
            parts = await _all_of(self._receive(None, n, [rank], _COLLECTIVE_TAG) for n in rooms)
            indices, values = (
                torch.frombuffer(part.data, dtype=like.dtype) if part.data else like.new_empty(0)
                for part, like in zip(parts, arrays, strict=True)
            )
            count = len(indices) // max(dims, 1)
            entries = indices.view(dims, count), values.view(count, *own.shape[dims:])
            return torch.sparse_coo_tensor(*entries, own.shape, check_invariants=True)

        async def add_up() -> None:
            sends = [self._send(a, rank, _COLLECTIVE_TAG) for rank in self._others for a in arrays]
            parts = (await _all_of([*sends, *map(receive, range(self._team.size))]))[len(sends) :]
            with storing_into(tensor):
                tensor.copy_(sum(parts[1:], parts[0].clone()).coalesce())

        kind = f"{dims} sparse of {list(own.shape)} x {common_dtype([own])}"
        return self._start(self.label(f"all_reduce({kind})"), timeout, add_up)

    # ---- The monitored barrier ----

    def monitored_barrier(self, timeout: float, group_timeout: float, names_all: bool) -> Step:
        """Rank 0 hears from each rank, and tells all what went wrong, if anything."""
        self._monitored += 1
        tag, nothing = _FIRST_MONITORING_TAG + self._monitored, memoryview(b"")

        async def report() -> None:
            async with _within(timeout + group_timeout, "rank 0 in monitoredBarrier"):
                await self._send(nothing, 0, tag)
                verdict = (await self._receive(None, _MOST_VERDICT_BYTES, [0], tag)).data
            if verdict:
                raise TimeoutError(printable(verdict.decode(errors="replace"), len(verdict)))

        async def hear(rank: int) -> bool:
            with contextlib.suppress(TimeoutError, rdma.RdmaError):
                async with asyncio.timeout(timeout):
                    await self._receive(None, 0, [rank], tag)
                    return True
            return False

        async def tell(verdict: str, rank: int) -> None:
            with contextlib.suppress(TimeoutError, rdma.RdmaError):
                async with asyncio.timeout(timeout):
                    await self._send(memoryview(verdict.encode()), rank, tag)

        async def monitor() -> None:
            heard = await _all_of(map(hear, self._others))
            missing = [str(rank) for rank, came in enumerate(heard, 1) if not came]
            # In gloo's words, which programs look for.
            who = missing and (f"Ranks {', '.join(missing)}" if names_all else f"Rank {missing[0]}")
            late = f"[Rank 0]: {who} failed to pass monitoredBarrier in {timeout * 1000:.0f} ms"
            await _all_of(tell(late if missing else "", rank) for rank in self._others)
            if missing:
                raise TimeoutError(late)

        return self._thread.start(report if self._team.rank else monitor)
