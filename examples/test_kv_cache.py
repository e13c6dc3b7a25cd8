"""Tests of kv_cache.py, to start your own from. They need no root, no hardware and no network.

pip install pytest pytest-asyncio pytest-timeout
pytest test_kv_cache.py
"""

import asyncio
import random
from collections import Counter
from collections.abc import AsyncIterator

import numpy as np
import pytest
import pytest_asyncio
from kv_cache import Cache, Client, Server, new_cache

from aiotbrdma.testing import Pair, connected_pair, eventually

pytestmark = pytest.mark.asyncio


@pytest_asyncio.fixture
async def pair() -> AsyncIterator[Pair]:
    async with connected_pair(rails=2) as pair:
        yield pair


@pytest_asyncio.fixture
async def server(pair: Pair) -> Server:
    return Server(pair.server, pages=8)


@pytest_asyncio.fixture
async def client(pair: Pair, server: Server) -> Client:
    return await Client.on(pair.client, pair.to_server)


def random_cache(pages: int) -> Cache:
    cache = new_cache(pages)
    for layer in cache.values():
        layer[:] = np.random.default_rng().random(layer.shape, np.float32)
    return cache


def fill(cache: Cache, pages: list[int], value: int) -> None:
    for layer in cache.values():
        layer[:, pages] = value


def holds(cache: Cache, pages: list[int], value: int) -> bool:
    bits = np.float16(value).view(np.uint16)  # integers compare much faster
    return all((layer[:, pages].view(np.uint16) == bits).all() for layer in cache.values())


async def test_a_prompt_comes_back_though_a_cable_is_cut(pair: Pair, client: Client) -> None:
    stored, fetched = random_cache(4), new_cache(4, 1)
    assert await client.store("hello", stored, [3, 1])
    pair.cables[0].cut()
    assert await client.fetch("hello", fetched, [0, 2], heads=slice(5, 6))
    for name, layer in fetched.items():
        assert np.array_equal(layer[:, [0, 2]], stored[name][:, [3, 1], :, 5:6])


async def test_the_oldest_prompt_makes_room(server: Server, client: Client) -> None:
    cache = new_cache(9)
    for prompt in ("first", "second", "third"):
        assert await client.store(prompt, cache, range(4))
    assert not await client.fetch("first", cache, range(4))
    assert not await client.store("too long", cache, range(9))
    assert list(server.prompts) == ["second", "third"]


async def test_a_prompt_that_is_forgotten_during_its_fetch_is_a_miss(
    pair: Pair, client: Client
) -> None:
    cache, fetched = random_cache(8), new_cache(8)
    assert await client.store("first", cache, range(8))
    for cable in pair.cables:
        cable.slow(100_000)
    fetching = asyncio.create_task(client.fetch("first", fetched, range(8)))
    await eventually(lambda: any(layer.any() for layer in fetched.values()))
    other = await Client.on(pair.client, await pair.client.connect(*pair.listener.urls))
    assert await other.store("second", new_cache(8), range(8))
    for cable in pair.cables:
        cable.mend()
    assert not await fetching


async def test_a_client_that_dies_halfway_leaks_no_pages(
    pair: Pair, server: Server, client: Client
) -> None:
    for cable in pair.cables:
        cable.slow(100_000)
    storing = asyncio.create_task(client.store("half", new_cache(5), range(5)))
    await eventually(lambda: len(server.free) == 3)
    pair.to_client.abort()
    await eventually(lambda: len(server.free) == 8)
    assert not server.prompts
    storing.cancel()
    await asyncio.gather(storing, return_exceptions=True)


async def test_no_request_sees_anothers_pages_though_clients_hang_up_at_random(
    pair: Pair, server: Server, client: Client, caplog: pytest.LogCaptureFixture
) -> None:
    """Every number of prompt n is n. There are more prompts than the server has room for."""
    chance, cache, outcomes = random.Random(0), new_cache(8), Counter[str]()
    for cable in pair.cables:
        cable.slow(50e6)  # so that a hang-up finds bytes on their way

    async def request(pages: list[int]) -> None:
        prompt, kind = chance.randrange(1, 7), chance.choice(["store", "fetch"])
        fill(cache, pages, prompt if kind == "store" else 0)
        transfer = client.store if kind == "store" else client.fetch
        try:
            async with asyncio.timeout(chance.choice([None, chance.uniform(0, 0.04)])):
                if await transfer(str(prompt), cache, pages):
                    assert holds(cache, pages, prompt)
                    outcomes[kind] += 1
        except TimeoutError:
            outcomes[f"hang-up in {kind}"] += 1
            fill(cache, pages, -1)  # the next request computes in these pages at once
            await asyncio.sleep(0.02)
            assert holds(cache, pages, -1)

    async def use(pages: list[int]) -> None:
        while len(outcomes) < 4 or min(outcomes.values()) < 15:
            await request(pages)

    async with asyncio.TaskGroup() as tasks:
        for first in range(0, 8, 2):
            tasks.create_task(use([first, first + 1]))
    await eventually(lambda: len(server.free) + 2 * len(server.prompts) == 8)
    for prompt, (_, pages) in server.prompts.items():
        assert holds(server.cache, pages, int(prompt))
    assert await pair.to_client.regions() == []  # the server can read none of our pages now
    assert "handler" not in caplog.text
