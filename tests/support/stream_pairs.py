"""Two endpoints on the stand-in's streams."""

import asyncio

import numpy as np
import pytest

from support import MIB, expose, pattern
from support.pairs import ANY_PORT, pair_on
from support.streams import GENERATIONS

every_generation = pytest.mark.parametrize("generation", GENERATIONS.values(), ids=GENERATIONS)


def alone(stream, **options):
    return pair_on(
        stream.server_url, dial=lambda _: [stream.client_url + "?peer_open=1"], **options
    )


def beside_tcp(*streams, **options):
    urls = [stream.server_url for stream in streams]
    return pair_on(
        ANY_PORT, *urls, dial=lambda up: [up[0], *(s.client_url for s in streams)], **options
    )


def states(connection):
    return [rail.state for rail in connection.rails]


async def move_until_carried(pair, rail, nbytes=MIB):
    memory, before = np.zeros(4 * MIB, np.uint8), pair.to_server.rails[rail].bytes_sent
    remote = expose(pair, memory)
    async with asyncio.timeout(30):
        for seed in range(10**6):
            await remote.write(pattern(4 * MIB, seed))
            assert np.array_equal(memory, pattern(4 * MIB, seed))
            if pair.to_server.rails[rail].bytes_sent > before + nbytes:
                return
