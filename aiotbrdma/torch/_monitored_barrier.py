"""torch's barrier that names the ranks that did not come."""

import asyncio
import contextlib

import aiotbrdma as rdma
from aiotbrdma._errors import printable
from aiotbrdma.torch._messages import FIRST_MONITORING_TAG, Messages, all_of, within
from aiotbrdma.torch._work import Step

_MOST_VERDICT_BYTES = 1 << 16


class MonitoredBarrier:
    def __init__(self, messages: Messages) -> None:
        self._messages, self._count = messages, 0

    def start(self, timeout: float, group_timeout: float, names_all: bool) -> Step:
        """Rank 0 hears from each rank, and tells all what went wrong, if anything."""
        self._count += 1
        tag, nothing = FIRST_MONITORING_TAG + self._count, memoryview(b"")

        async def report() -> None:
            async with within(timeout + group_timeout, "rank 0 in monitoredBarrier"):
                await self._messages.send(nothing, 0, tag)
                verdict = (await self._messages.receive(None, _MOST_VERDICT_BYTES, [0], tag)).data
            if verdict:
                raise TimeoutError(printable(verdict.decode(errors="replace"), len(verdict)))

        async def hear(rank: int) -> bool:
            with contextlib.suppress(TimeoutError, rdma.RdmaError):
                async with asyncio.timeout(timeout):
                    await self._messages.receive(None, 0, [rank], tag)
                    return True
            return False

        async def tell(verdict: str, rank: int) -> None:
            with contextlib.suppress(TimeoutError, rdma.RdmaError):
                async with asyncio.timeout(timeout):
                    await self._messages.send(memoryview(verdict.encode()), rank, tag)

        async def monitor() -> None:
            heard = await all_of(map(hear, self._messages.others))
            missing = [str(rank) for rank, came in enumerate(heard, 1) if not came]
            # In gloo's words, which programs look for.
            who = missing and (f"Ranks {', '.join(missing)}" if names_all else f"Rank {missing[0]}")
            late = f"[Rank 0]: {who} failed to pass monitoredBarrier in {timeout * 1000:.0f} ms"
            await all_of(tell(late if missing else "", rank) for rank in self._messages.others)
            if missing:
                raise TimeoutError(late)

        return self._messages.thread.start(report if self._messages.team.rank else monitor)
