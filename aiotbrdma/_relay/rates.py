"""Timing the rails to a neighbour. A link's nominal speed says little of what it carries."""

import asyncio
import itertools
import statistics
import time

import numpy as np

from aiotbrdma._api.connection import Connection
from aiotbrdma._api.endpoint import Endpoint
from aiotbrdma._control.peer import Peer

_REGION, _REGION_BYTES = "zeros", 1 << 20
_READS_AT_ONCE = 16
# The first period does not count, since a shaper lets a burst through.
_PERIODS, _PERIOD_SECONDS = 5, 0.05
LEAST_RATE = 1e5


def offer_region(endpoint: Endpoint) -> object:
    return endpoint.register(np.zeros(_REGION_BYTES, np.uint8), _REGION)


async def measure(connection: Connection, peer: Peer) -> dict[str, float]:
    """Loads all rails at once. Returns the rate of each that stayed up, by its id."""
    remote, room = await connection.region(_REGION), np.empty(_REGION_BYTES, np.uint8)

    async def read() -> None:
        while True:
            await remote.read(room)

    def received() -> dict[str, int]:
        rails = zip(peer.rails, peer.scheduler.stats(), strict=True)
        return {rail.id: stats.bytes_received for rail, stats in rails if rail.is_up}

    readers = [peer.spawn(read(), "measurement") for _ in range(_READS_AT_ONCE)]
    samples = []
    try:
        for _ in range(_PERIODS):
            await asyncio.sleep(_PERIOD_SECONDS)
            samples.append((time.monotonic(), received()))
    finally:
        for reader in readers:
            reader.cancel()
    periods = list(itertools.pairwise(samples))
    return {
        id: max(
            statistics.median_high(
                (b[id] - a[id]) / (end - start) for (start, a), (end, b) in periods
            ),
            LEAST_RATE,
        )
        for id in samples[0][1]
        if all(id in counts for _, counts in samples)
    }
