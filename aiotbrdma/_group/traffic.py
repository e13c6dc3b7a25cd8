"""One rank's writes and accumulates in a large collective."""

import asyncio
from collections.abc import Awaitable, Iterable, Mapping
from typing import TypeAlias

from aiotbrdma._api.buffers import Array
from aiotbrdma._engine.channel import EngineChannel
from aiotbrdma._engine.native import NOTIFY, RECEIVE_NOTIFICATION, WRITE, pin
from aiotbrdma._engine.operation import Operation
from aiotbrdma._group.routes import Hop, Plan

# By rank.
Channels: TypeAlias = Mapping[int, EngineChannel]

_NOTIFICATION_BYTES = 32


class Traffic:
    def __init__(
        self, channels: Channels, plan: Plan, keys: Mapping[int, int], adding: int
    ) -> None:
        self.plan = plan
        self._channels, self._keys, self._adding = channels, keys, adding
        self._posted: list[Operation] = []

    async def move(self, source: Array, working: Array) -> None:
        for hop in self.plan.starts:
            self._post(hop, source)
        await all_or_none(self._forward(rank, working) for rank in self.plan.arrivals)
        for operation in reversed(self._posted):
            await operation

    def _post(self, hop: Hop, memory: Array) -> None:
        part = pin(memory[hop.source_start : hop.source_start + hop.nbytes])
        command, key = (self._adding if hop.adds else WRITE) | NOTIFY, self._keys[hop.to]
        channel = self._channels[hop.to]
        self._posted.append(
            channel.queues.current.post(
                channel, command, part, hop.nbytes, key, hop.target_start, hop.number
            )
        )

    async def _forward(self, rank: int, working: Array) -> None:
        notice = pin(body := bytearray(_NOTIFICATION_BYTES))
        for _ in range(self.plan.arrivals[rank]):
            await self._channels[rank].receive(RECEIVE_NOTIFICATION, notice)
            if hop := self.plan.onward.get(int.from_bytes(body[:8], "little")):
                self._post(hop, working)

    def cancel(self) -> None:
        for operation in self._posted:
            operation.cancel()


async def all_or_none(steps: Iterable[Awaitable[object]]) -> None:
    """The first failure cancels the other steps, and is raised when they have ended."""
    tasks = [asyncio.ensure_future(step) for step in steps]
    try:
        await asyncio.gather(*tasks)
    except BaseException:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
        raise
