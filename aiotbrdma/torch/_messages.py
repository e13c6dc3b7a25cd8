"""Messages between the ranks of one process group. They run on the endpoint's loop."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Awaitable, Iterable, Sequence
from typing import Any

from aiotbrdma import sync
from aiotbrdma.sync._group import parts_of
from aiotbrdma.torch._point_to_point import PointToPoint, Received, Topic

# A user's tags fit into 32 bits.
COLLECTIVE_TAG, FIRST_MONITORING_TAG = -(2**63), -(2**62)


class Messages:
    def __init__(
        self, group: sync.Group, world: PointToPoint, ranks: Sequence[int], number: int
    ) -> None:
        """`ranks` are those in the world, and `number` stands for the group there."""
        self.team, self.thread = parts_of(group)
        self.others = [rank for rank in range(group.size) if rank != group.rank]
        self._world, self._ranks, self._number = world, ranks, number

    async def send(self, data: Any, rank: int, tag: int) -> None:
        await self._world.send(data, data.nbytes, self._ranks[rank], Topic(self._number, tag))

    async def receive(self, into: Any, room: int, ranks: Iterable[int], tag: int) -> Received:
        sources = [self._ranks[rank] for rank in ranks]
        return await self._world.receive(into, room, sources, Topic(self._number, tag))

    def sender_of(self, received: Received) -> int:
        """Its rank in this group."""
        return self._ranks.index(received.source)


async def all_of(steps: Iterable[Awaitable[Any]]) -> list[Any]:
    """Ends only when each has, since each may use a tensor."""
    outcomes = await asyncio.gather(*steps, return_exceptions=True)
    for outcome in outcomes:
        if isinstance(outcome, BaseException):
            raise outcome
    return outcomes


@contextlib.asynccontextmanager
async def within(seconds: float | None, awaited: str) -> AsyncIterator[asyncio.Timeout]:
    try:
        async with asyncio.timeout(seconds) as scope:
            yield scope
    except TimeoutError as error:
        error.args = (f"timed out waiting for {awaited}",)
        raise
