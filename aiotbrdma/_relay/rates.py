"""How much a port carries. Its nominal speed says little, so the relay loads it for a moment.

The rate is the most that its interface's counters have shown. Other programs' traffic therefore
counts too, and later traffic corrects a measurement that was too low.
"""

import asyncio
import itertools
from collections import deque

import numpy as np

from aiotbrdma._api.connection import Connection
from aiotbrdma._api.endpoint import Endpoint
from aiotbrdma._errors import RdmaError

_REGION, _REGION_BYTES, _READS_AT_ONCE = "zeros", 1 << 20, 8
_LOAD_SECONDS = 0.5
_LEAST_RATE, _NOTABLE_RISE = 1e4, 1.25


def register_region(endpoint: Endpoint) -> object:
    return endpoint.register(np.zeros(_REGION_BYTES, np.uint8), _REGION)


class Meter:
    def __init__(self) -> None:
        # In bytes a second, or 0 until it has been loaded.
        self.rate = self._peak = 0.0
        self._is_loaded = False
        # A shaper lets a burst through, so a rate counts only if it holds for two periods.
        self._samples: deque[tuple[float, int, int]] = deque(maxlen=3)

    def sample(self, now: float, sent: int, received: int) -> None:
        self._samples.append((now, sent, received))
        if len(periods := list(itertools.pairwise(self._samples))) > 1:
            for way in (1, 2):
                sustained = min((b[way] - a[way]) / (b[0] - a[0]) for a, b in periods)
                self._peak = max(self._peak, sustained)
        if self._is_loaded and self._peak > _NOTABLE_RISE * self.rate:
            self.rate = round(self._peak)

    def forget(self) -> None:
        """The old rate stands until the next load has ended."""
        self._peak, self._is_loaded = 0.0, False
        self._samples.clear()

    async def load(self, connection: Connection) -> bool:
        """Returns whether the connection lasted."""
        room = np.empty(_REGION_BYTES, np.uint8)

        async def read() -> None:
            while True:
                await remote.read(room)

        try:
            remote = await connection.region(_REGION)
            async with asyncio.TaskGroup() as tasks:
                readers = [tasks.create_task(read()) for _ in range(_READS_AT_ONCE)]
                await asyncio.sleep(_LOAD_SECONDS)
                for reader in readers:
                    reader.cancel()
        except (RdmaError, ExceptionGroup):
            return False
        self.rate, self._is_loaded = round(max(self._peak, _LEAST_RATE)), True
        return True
