"""Every operation, on every kind of rail."""

import asyncio

import numpy as np
import pytest

import aiotbrdma as rdma

from support import KIB, MIB, expose, pattern

# On both sides of each size at which the engine changes its ways.
SIZES = [0, 1, 63, 16 * KIB, 16 * KIB + 1, 32 * KIB + 1, 256 * KIB + 1, MIB + 1, 5 * MIB + 3]


async def test_writes_and_reads_touch_exactly_their_range(any_pair):
    memory = np.zeros(max(SIZES) + 20, np.uint8)
    remote = expose(any_pair, memory)
    for size in SIZES:
        memory[:] = 0
        data, out = pattern(size, size), np.zeros(size + 2, np.uint8)
        assert await remote[7 : 7 + size].write(data) is None
        assert np.array_equal(memory[7 : 7 + size], data)
        assert not memory[:7].any()
        assert not memory[7 + size :].any()
        await remote[7 : 7 + size].read(out[1:-1])
        assert np.array_equal(out, np.pad(data, 1))


async def test_either_end_may_expose_and_reach(any_pair):
    any_pair.client.register(np.arange(5.0), "mine")
    assert (await (await any_pair.to_client.region("mine")).read()).tolist() == [0, 1, 2, 3, 4]


async def test_a_notification_describes_its_write(any_pair):
    memory = np.zeros((8, 100_000), np.uint8)
    region = any_pair.server.register(memory, "rows", access="w")
    remote, data = await any_pair.to_server.region("rows"), pattern(300_000)
    remote[2:5].write(data, imm=2**64 - 1)
    remote[[7, 0]].write(data[:200_000], imm=0)
    remote[3:3].write(b"", imm=5)
    assert await any_pair.to_client.notification() == rdma.Notification(
        2**64 - 1, region, 200_000, 300_000
    )
    assert np.array_equal(memory[2:5].ravel(), data)
    assert await any_pair.to_client.notification() == rdma.Notification(0, region, None, 200_000)
    assert np.array_equal(memory[[7, 0]].ravel(), data[:200_000])
    assert await any_pair.to_client.notification() == rdma.Notification(5, region, 300_000, 0)


@pytest.mark.parametrize("row_bytes", [3, 40_000])
async def test_picked_rows_follow_numpy(any_pair, row_bytes):
    memory = pattern(50 * row_bytes).reshape(50, -1)
    remote, expected = expose(any_pair, memory), memory.copy()
    picked = np.array([4, 5, 6, -1, 17, 5, 0, 17, 17, 30])
    assert np.array_equal(await remote[picked].read(), expected[picked])
    expected[picked] = data = pattern(len(picked) * row_bytes, 1).reshape(len(picked), -1)
    await remote[picked].write(data)
    assert np.array_equal(memory, expected)


@pytest.mark.parametrize(("row_bytes", "count"), [(4, 5000), (700, 3000), (4100, 600)])
async def test_many_rows_that_share_stripes_follow_numpy(any_pair, row_bytes, count):
    memory = pattern(2 * count * row_bytes).view(np.uint32).reshape(2 * count, -1)
    remote, expected = expose(any_pair, memory), memory.copy()
    chance, data = np.random.default_rng(count), pattern(count * row_bytes, 1).view(np.uint32)
    distinct, repeating = chance.permutation(2 * count)[:count], chance.choice(count, count)
    expected[distinct] = data = data.reshape(count, -1)
    np.add.at(expected, repeating, data)
    remote[distinct].write(data)
    remote[repeating].accumulate(data)
    assert np.array_equal(await remote[repeating].read(), expected[repeating])
    assert np.array_equal(memory, expected)


async def test_atomics_return_the_old_value(any_pair):
    signed, unsigned = np.array([0, 5], np.int64), np.array([2**64 - 1], np.uint64)
    word = expose(any_pair, signed)[1]
    assert await word.fetch_add(-7) == 5
    assert await word.compare_swap(1, 9) == -2
    assert await word.compare_swap(-2, -(2**63)) == -2
    assert signed.tolist() == [0, -(2**63)]
    assert await expose(any_pair, unsigned)[0].fetch_add(2) == 2**64 - 1
    assert unsigned[0] == 1


async def test_accumulate_adds_at_the_target(any_pair):
    memory = np.arange(600_000, dtype=np.float32).reshape(6, -1)
    remote, expected = expose(any_pair, memory), memory + 1
    await remote.accumulate(np.ones_like(memory), imm=3)
    assert (await any_pair.to_client.notification()).imm == 3
    await remote[[1, 4, 1]].accumulate(np.ones_like(memory[:3]))
    np.add.at(expected, [1, 4, 1], 1)
    assert np.array_equal(memory, expected)


async def test_messages_keep_their_size_and_order(any_pair):
    messages = [pattern(size, size).tobytes() for size in SIZES + SIZES[::-1]]
    sending = asyncio.gather(*map(any_pair.to_server.send, messages))
    for message in messages:
        received = await any_pair.to_client.recv()
        assert type(received) is bytearray
        assert received == message
    await sending


async def test_both_ends_send_at_once(any_pair):
    async def exchange(connection, mine, theirs):
        sending = [connection.send(pattern(MIB, mine + n)) for n in range(10)]
        out = np.empty(MIB, np.uint8)
        for n in range(10):
            assert await connection.recv_into(out) == MIB
            assert np.array_equal(out, pattern(MIB, theirs + n))
        await asyncio.gather(*sending)

    await asyncio.gather(exchange(any_pair.to_server, 0, 100), exchange(any_pair.to_client, 100, 0))


async def test_a_refused_operation_fails_alone(any_pair):
    memory = pattern(2 * MIB)
    readable, writable = expose(any_pair, memory, "r"), expose(any_pair, memory.copy(), "w")
    for refused in (
        readable.write(np.zeros_like(memory)),
        readable[:1].write(b"x", imm=1),
        readable.view(np.int64)[0].fetch_add(1),
        readable.accumulate(memory),
        writable.read(),
        writable.view(np.int64)[0].compare_swap(0, 1),
    ):
        with pytest.raises(rdma.AccessError, match="does not allow"):
            await refused
    await writable[:1].write(b"x", imm=2)
    assert (await any_pair.to_client.notification()).imm == 2
    assert np.array_equal(await readable.read(), pattern(2 * MIB))


async def test_a_region_that_closes_under_traffic_is_left_alone(any_pair):
    memory, data = np.zeros(8 * MIB, np.uint8), pattern(8 * MIB)
    region = any_pair.server.register(memory, access="rw")
    remote = any_pair.to_server.attach(region.token)
    await remote[:1].write(b"x")
    writes = [remote.write(data) for _ in range(4)]
    await asyncio.sleep(0.001)
    await region.close()
    memory[:] = 0
    outcomes = await asyncio.gather(*writes, remote.read(), return_exceptions=True)
    assert all(outcome is None or isinstance(outcome, rdma.AccessError) for outcome in outcomes)
    assert "has closed" in str(outcomes[-1])
    assert not memory.any()


async def test_close_delivers_what_was_posted(any_pair):
    memory = np.zeros(3 * MIB, np.uint8)
    expose(any_pair, memory).write(pattern(3 * MIB), imm=1)
    any_pair.to_server.send(b"last words")
    await any_pair.to_server.close()
    await any_pair.to_client.wait_closed()
    assert np.array_equal(memory, pattern(3 * MIB))
    assert await any_pair.to_client.recv() == b"last words"
    assert (await any_pair.to_client.notification()).imm == 1
    for call in (
        any_pair.to_client.recv(),
        any_pair.to_client.send(b""),
        any_pair.to_server.recv(),
    ):
        with pytest.raises(rdma.ConnectionClosedError):
            await call
