"""Tests of kv_cache.py, to start your own from. They need no root, no hardware and no network.

pip install pytest pytest-asyncio pytest-timeout
pytest test_kv_cache.py
"""

import asyncio
from collections.abc import AsyncIterator

import numpy as np
import pytest
import pytest_asyncio
from kv_cache import Cache, Client, Server, new_cache

from aiotbrdma.testing import Pair, connected_pair

pytestmark = pytest.mark.asyncio


@pytest_asyncio.fixture
async def pair() -> AsyncIterator[Pair]:
    async with connected_pair(rails=2) as pair:
        yield pair


@pytest_asyncio.fixture
async def server(pair: Pair) -> AsyncIterator[Server]:
    server = Server(pair.server, pages=8)
    attending = asyncio.create_task(server.attend(pair.to_client))
    yield server
    attending.cancel()
    await asyncio.gather(attending, return_exceptions=True)


def random_cache(pages: int) -> Cache:
    cache = new_cache(pages)
    for layer in cache.values():
        layer[:] = np.random.default_rng().random(layer.shape, np.float32)
    return cache


async def test_a_prompt_comes_back_though_a_cable_is_cut(pair: Pair, server: Server) -> None:
    client, stored, fetched = await Client.on(pair.to_server), random_cache(4), new_cache(4, 1)
    assert await client.store("hello", stored, [3, 1])
    pair.cables[0].cut()
    assert await client.fetch("hello", fetched, [0, 2], heads=slice(5, 6))
    for name, layer in fetched.items():
        assert np.array_equal(layer[:, [0, 2]], stored[name][:, [3, 1], :, 5:6])


async def test_the_oldest_prompt_makes_room(pair: Pair, server: Server) -> None:
    client, cache = await Client.on(pair.to_server), new_cache(9)
    for prompt in ("first", "second", "third"):
        assert await client.store(prompt, cache, range(4))
    assert not await client.fetch("first", cache, range(4))
    assert not await client.store("too long", cache, range(9))
    assert list(server.prompts) == ["second", "third"]


async def test_a_client_that_dies_halfway_leaks_no_pages(pair: Pair, server: Server) -> None:
    await (await Client.on(pair.to_server)).ask(store="half", pages=5)
    assert len(server.free) == 3
    pair.to_server.abort()
    async with asyncio.timeout(20):
        while len(server.free) < 8:
            await asyncio.sleep(0.01)
    assert not server.prompts
