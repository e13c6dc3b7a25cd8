"""The sends and receives that a program makes, and their time limits."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Sequence

import torch

from aiotbrdma.torch._messages import Messages, within
from aiotbrdma.torch._work import Step


class Limit:
    """The time of a send or a receive. As on gloo, it runs only once somebody looks at the work."""

    def __init__(self, seconds: float) -> None:
        self.seconds = seconds
        self.scope: asyncio.Timeout | None = None


class SendReceive:
    def __init__(self, messages: Messages) -> None:
        self._messages, self._thread = messages, messages.thread
        self._limits: set[Limit] = set()

    def send(self, tensor: torch.Tensor, rank: int, tag: int, limit: Limit) -> Step:
        async def send() -> None:
            async with self._under(limit, f"rank {rank} to receive"):
                await self._messages.send(tensor, rank, tag)

        return self._thread.start(send)

    def receive(self, tensor: torch.Tensor, ranks: Sequence[int], tag: int, limit: Limit) -> Step:
        """Resolves to the sender's rank."""

        async def receive() -> int:
            async with self._under(
                limit, f"{f'rank {ranks[0]}' if len(ranks) == 1 else 'a rank'} to send"
            ):
                received = await self._messages.receive(tensor, tensor.nbytes, ranks, tag)
            return self._messages.sender_of(received)

        return self._thread.start(receive)

    @contextlib.asynccontextmanager
    async def _under(self, limit: Limit, awaited: str) -> AsyncIterator[None]:
        self._limits.add(limit)
        try:
            async with within(None, awaited) as limit.scope:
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
