"""Promise 3, on every kind of rail: each is taken away under load, and added again."""

import asyncio

import numpy as np

from support import MIB, eventually, expose, pattern
from support.pairs import ANY_PORT


async def test_work_moves_off_a_removed_rail_and_back(any_pair):
    connection = any_pair.to_server
    memory, counter = np.zeros(4 * MIB, np.uint8), np.zeros(1, np.int64)
    remote, remote_counter = expose(any_pair, memory), expose(any_pair, counter)
    urls = [rail.url for rail in connection.rails]
    (spare,) = (await any_pair.server.listen(ANY_PORT)).urls
    await connection.add_rail(spare)

    async def change_under_load(seed, change):
        work = [
            remote.write(pattern(4 * MIB, seed)),
            *(remote_counter[0].fetch_add(1) for _ in range(50)),
        ]
        await asyncio.sleep(0)
        await change
        await asyncio.gather(*work)
        assert np.array_equal(memory, pattern(4 * MIB, seed))

    for seed, url in enumerate(urls):
        await change_under_load(seed, connection.remove_rail(url))
    await eventually(lambda: len(any_pair.to_client.rails) == 1)
    await change_under_load(
        10, connection.add_rail(urls[0].replace("?peer_open=1", ""), timeout=30)
    )
    await change_under_load(11, connection.remove_rail(spare))
    assert counter[0] == 50 * (len(urls) + 2)
    assert [(rail.kind, rail.state) for rail in connection.rails] == [(urls[0].split(":")[0], "up")]
