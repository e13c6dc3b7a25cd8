"""What `flush` returns."""

import asyncio
from collections.abc import Sequence
from typing import Any

from aiotbrdma._api.opening import WrappedCoroutine
from aiotbrdma._engine.channel import EngineChannel
from aiotbrdma._engine.operation import Owner, withdraw_all


class Flush(WrappedCoroutine[None]):
    """It is the flush of whoever made it, also if `wait_for` or `gather` runs it in another task,
    and also if that is cancelled before it begins."""

    def __init__(self, channels: Sequence[EngineChannel], owner: Owner) -> None:
        self._channels, self._owner = channels, owner
        # A blocking call waits for its own operation.
        self._operations = [
            operation
            for channel in channels
            for operation in list(channel.pending)
            if operation.ends_on_loop and not operation.is_receive
        ]
        self._own = [operation for operation in self._operations if operation.owner is owner]
        for operation in self._own:
            operation.is_awaited = True
        super().__init__(self._run())

    async def _run(self) -> None:
        try:
            # Operations tend to end in order, so waiting for the last one first wakes us least.
            for operation in reversed(self._operations):
                if not operation.done():
                    await asyncio.wait([operation])
            if any(channel.failures for channel in self._channels):
                await asyncio.sleep(0)  # lets `gather` and its like claim theirs
        except asyncio.CancelledError:
            self._cancel()
            raise
        self._operations = self._own = []
        if errors := [error for channel in self._channels for error in channel.claim(self._owner)]:
            raise errors[0]

    def throw(self, *exception: Any) -> Any:
        self._cancel()
        return super().throw(*exception)

    def _cancel(self) -> None:
        own, self._own, self._operations = self._own, [], []
        withdraw_all([operation.channel.adopt(operation) for operation in own])
