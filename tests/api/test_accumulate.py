"""The target's arithmetic, against numpy's and torch's."""

import asyncio

import numpy as np
import pytest

import aiotbrdma as rdma

from support import expose, pattern, shm_url

pytestmark = pytest.mark.one_loop
OPERATORS = {"sum": np.add, "min": np.minimum, "max": np.maximum, "prod": np.multiply}


@pytest.mark.parametrize("op", OPERATORS)
async def test_any_bits_of_any_type_combine_as_in_numpy(pair, op):
    for dtype in map(np.dtype, "bhilBHILefd"):
        memory, source = (pattern(70_001 * dtype.itemsize, seed).view(dtype) for seed in (1, 2))
        with np.errstate(all="ignore"):
            expected = OPERATORS[op](memory, source)
        await expose(pair, memory).accumulate(source, op=op)
        assert np.array_equal(memory, expected, equal_nan=True), dtype


@pytest.mark.slow
async def test_bfloat16_rounds_as_in_torch(pair):
    torch = pytest.importorskip("torch")
    memory, source = (
        torch.from_numpy(pattern(200_000, seed)).view(torch.bfloat16) for seed in (1, 2)
    )
    expected = memory + source
    await expose(pair, memory).accumulate(source)
    torch.testing.assert_close(memory, expected, rtol=0, atol=0, equal_nan=True)


async def test_rows_of_the_source_are_added_to_picked_rows(pair):
    memory, source = np.ones((4, 3)), np.arange(18.0).reshape(6, 3)
    expected, remote = memory.copy(), expose(pair, memory)
    np.add.at(expected, [3, 0, 3], source[[5, 5, 1]])
    await remote[[3, 0, 3]].accumulate(source, rows=[5, 5, 1])
    assert np.array_equal(memory, expected)
    with pytest.raises(ValueError, match="those rows have"):
        remote.accumulate(source, rows=[0])
    with pytest.raises(IndexError):
        remote[:1].accumulate(source, rows=[6])


async def test_flat_bytes_that_lie_apart_are_added_as_whole_numbers(pair):
    memory, apart = np.ones(3), np.repeat(np.arange(3.0).view(np.uint8), 2)
    await expose(pair, memory).accumulate(apart[::2])
    await expose(pair, memory).accumulate(apart, rows=range(0, 48, 2))
    assert memory.tolist() == [1, 3, 5]


async def test_peers_that_add_to_one_array_at_once_lose_nothing():
    memory, ones = np.zeros(300_000, np.int32), np.ones(300_000, np.int32)

    async def add(url):
        async with rdma.Endpoint() as endpoint:
            remote = await (await endpoint.connect(url)).region("memory")
            await asyncio.gather(*(remote.accumulate(ones) for _ in range(50)))

    async with rdma.Endpoint() as owner:
        owner.register(memory, "memory", access="a")
        urls = (await owner.listen(shm_url(), "tcp://127.0.0.1:0")).urls
        await asyncio.gather(*map(add, urls * 2))
    assert (memory == 200).all()
