"""Promise 2, on every kind of rail."""

import asyncio
import random

import numpy as np

from support import KIB, MIB, expose, pattern


async def test_overlapping_operations_act_in_posting_order(any_pair):
    chance, memory = random.Random(1), np.zeros(MIB // 8, np.int64)
    remote, model, checks = expose(any_pair, memory), memory.copy(), []
    for step in range(200):
        start = chance.randrange(len(model) // 4)
        span = slice(start, start + chance.choice([1, 100, 3000, 90_000]))
        data = pattern(model[span].nbytes, step).view(np.int64) >> 16
        match chance.randrange(5):
            case 0:
                checks.append((remote[span].read(), model[span].copy()))
            case 1:
                checks.append((remote[start].fetch_add(step), model[start]))
                model[start] += step
            case 2:
                remote[span].accumulate(data)
                model[span] += data
            case _:
                remote[span].write(data)
                model[span] = data
    await any_pair.to_server.flush()
    assert np.array_equal(memory, model)
    assert all(np.array_equal(future.result(), expected) for future, expected in checks)


async def test_fenced_writes_use_every_rail_and_show_in_order_through_a_cut(cabled):
    memory = np.zeros((300, 64 * KIB), np.uint8)
    remote, rows = expose(cabled, memory), pattern(memory.nbytes).reshape(memory.shape) | 1
    for cable, rate in zip(cabled.cables, (40e6, 20e6, 10e6), strict=True):
        cable.slow(rate)
    writes = [remote[at].write(row, fence=True) for at, row in enumerate(rows)]
    shares = None
    while not writes[-1].done():
        begun = np.flatnonzero(memory[:, 0])
        if len(begun):
            assert np.array_equal(memory[: begun[-1], ::509], rows[: begun[-1], ::509])
        if len(begun) > 100 and not shares:
            shares = [rail.bytes_sent for rail in cabled.to_server.rails]
            cabled.cables[2].cut()
        await asyncio.sleep(0.001)
    await cabled.to_server.flush()
    assert np.array_equal(memory, rows)
    assert min(shares) > 128 * KIB


async def test_signals_follow_earlier_writes(any_pair):
    memory, flag = np.zeros(3 * MIB, np.uint8), np.zeros(1, np.int64)
    remote, remote_flag = expose(any_pair, memory), expose(any_pair, flag)

    async def flag_is_set():
        while not flag[0]:
            await asyncio.sleep(0)

    for seed, (signal, wait) in enumerate(
        [
            (lambda: any_pair.to_server.send(b"done"), any_pair.to_client.recv),
            (lambda: remote_flag[:0].write(b"", imm=1), any_pair.to_client.notification),
            (lambda: remote_flag.write(np.ones(1, np.int64), fence=True), flag_is_set),
            (lambda: remote_flag[0].fetch_add(1), flag_is_set),
        ]
    ):
        flag[0], data = 0, pattern(3 * MIB, seed)
        remote.write(data)
        signal()
        await wait()
        assert np.array_equal(memory[::-1], data[::-1])
        await any_pair.to_server.flush()


async def test_notifications_arrive_in_order(any_pair):
    remote, data = expose(any_pair, np.zeros((40, 100_000), np.uint8)), pattern(100_000)
    for row in range(40):
        size = 1 if row % 2 else 100_000
        remote[row][:size].write(data[:size], imm=row)
    assert [(await any_pair.to_client.notification()).imm for _ in range(40)] == list(range(40))


async def test_a_full_channel_stalls_no_other(any_pair):
    sender, receiver = any_pair.to_server, any_pair.to_client
    stuck = sender.channel(1).send(pattern(5 * MIB))
    await sender.channel(2).send(b"two")
    await sender.send(b"zero")
    assert await receiver.channel(2).recv() == b"two"
    assert await receiver.recv() == b"zero"
    assert not stuck.done()
    assert await receiver.channel(1).recv() == pattern(5 * MIB).tobytes()
    await stuck
