"""Collectives by messages between pairs of ranks. They run on the endpoint's loop.

Each begins with a label, by which the ranks see that all called the same.
"""

import asyncio
import math
from collections.abc import Awaitable, Callable, Mapping

import torch

import aiotbrdma as rdma
from aiotbrdma._group.collectives import NOTHING, Collective
from aiotbrdma._group.schedules import ALL_TO_ALL, LABEL
from aiotbrdma.sync._callbacks import LoopFuture, when_done
from aiotbrdma.torch._call import common_dtype, store, storing_into
from aiotbrdma.torch._messages import COLLECTIVE_TAG, Messages, all_of, within
from aiotbrdma.torch._point_to_point import size_mismatch
from aiotbrdma.torch._work import Step

ByRank = Mapping[int, torch.Tensor]

_UNEVEN = "all_to_all(parts x "


def are_all_to_alls(mismatch: rdma.MismatchError) -> bool:
    """Whether the ranks differ only in that some have uneven parts, as torch allows."""
    calls = mismatch.calls
    is_alike = len({(call.partition("(")[0], call.partition(" x ")[2]) for call in calls}) == 1
    return is_alike and any(call.startswith(_UNEVEN) for call in calls)


class Pairwise:
    def __init__(self, messages: Messages) -> None:
        self._messages, self._team, self._thread = messages, messages.team, messages.thread
        self._turn = asyncio.Lock()
        self._last: Step | None = None

    def unfinished(self) -> list[Step]:
        """A step that succeeds once all collectives have ended, however they have."""
        if not self._last or self._last.done():
            return []
        ended: Step = LoopFuture()
        when_done(self._last, lambda _: ended.set_result(None))
        return [ended]

    def _start(
        self, first: Collective | None, timeout: float, then: Callable[[], Awaitable[None]]
    ) -> Step:
        """If `first` is an even all_to_all and succeeds, nothing is left to do."""

        async def run() -> None:
            # Not by `run_collective`, whose future would resume this by way of another thread.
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
                try:
                    async with within(timeout, "the other ranks"):
                        await then()
                except TimeoutError as error:
                    # A late message would be taken for the next collective's.
                    await self._team.fail_and_say_so(error)
                    raise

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
            source, nbytes, _ = await self._messages.receive(
                output, output.nbytes, [rank], COLLECTIVE_TAG
            )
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
                self._messages.send(t, rank, COLLECTIVE_TAG)
                for rank, t in inputs.items()
                if rank != own
            ]
            if own in outputs and own in inputs:
                steps.append(keep(outputs[own], inputs[own]))
            await all_of(steps)

        return self._start(first, timeout, exchange)

    def sum_sparse(self, tensor: torch.Tensor, timeout: float) -> Step:
        """Each rank sends its entries to all, and adds them up in the order of the ranks."""
        own, dims = tensor.detach().cpu().coalesce(), tensor.sparse_dim()
        arrays = own.indices().contiguous(), own.values().contiguous()
        rooms = 8 * dims * math.prod(own.shape[:dims]), own.numel() * own.dtype.itemsize

        async def receive(rank: int) -> torch.Tensor:
            if rank == self._team.rank:
                return own
            parts = await all_of(
                self._messages.receive(None, n, [rank], COLLECTIVE_TAG) for n in rooms
            )
            indices, values = (
                torch.frombuffer(part.data, dtype=like.dtype) if part.data else like.new_empty(0)
                for part, like in zip(parts, arrays, strict=True)
            )
            count = len(indices) // max(dims, 1)
            entries = indices.view(dims, count), values.view(count, *own.shape[dims:])
            return torch.sparse_coo_tensor(*entries, own.shape, check_invariants=True)

        async def add_up() -> None:
            sends = [
                self._messages.send(a, rank, COLLECTIVE_TAG)
                for rank in self._messages.others
                for a in arrays
            ]
            parts = (await all_of([*sends, *map(receive, range(self._team.size))]))[len(sends) :]
            with storing_into(tensor):
                tensor.copy_(sum(parts[1:], parts[0].clone()).coalesce())

        kind = f"{dims} sparse of {list(own.shape)} x {common_dtype([own])}"
        return self._start(self.label(f"all_reduce({kind})"), timeout, add_up)
