"""Promise 4, on every kind of rail."""

import asyncio
import time

import numpy as np

from support import MIB, expose, pattern

# Blocking pauses, so that the engine gets that far before the loop can see it.
PAUSES = [0, 0.0001, 0.0005, 0.002, 0.01]
AFTERWARDS = 0xEE


async def test_nothing_put_in_a_cancelled_source_reaches_the_peer(any_pair):
    memory = np.zeros(6 * MIB, np.uint8)
    remote = expose(any_pair, memory)
    for pause in PAUSES:
        source = pattern(6 * MIB) & 0x7F
        write = remote.write(source)
        time.sleep(pause)
        assert write.cancel()
        source[:] = AFTERWARDS
        await remote[:0].write(b"", fence=True)
        assert np.count_nonzero(memory == AFTERWARDS) == 0


async def test_nothing_is_stored_in_a_cancelled_target(any_pair):
    remote = expose(any_pair, pattern(6 * MIB))
    for pause in PAUSES:
        out = np.zeros(6 * MIB, np.uint8)
        read = remote.read(out)
        time.sleep(pause)
        assert read.cancel()
        out[:] = AFTERWARDS
        assert np.array_equal(await remote.read(), pattern(6 * MIB))
        assert (out == AFTERWARDS).all()


async def test_a_cancelled_write_does_not_land_on_a_later_one(any_pair):
    memory = np.zeros(4 * MIB, np.uint8)
    remote = expose(any_pair, memory)
    for seed, pause in enumerate(PAUSES):
        write = remote.write(np.zeros_like(memory))
        time.sleep(pause)
        write.cancel()
        await remote.write(pattern(4 * MIB, seed))
        assert np.array_equal(memory, pattern(4 * MIB, seed))


async def test_a_notification_means_that_all_landed(any_pair):
    memory = np.zeros(2 * MIB, np.uint8)
    remote = expose(any_pair, memory)
    for seed, pause in enumerate(PAUSES):
        write = remote.write(pattern(2 * MIB, seed), imm=1)
        time.sleep(pause)
        write.cancel()
        await remote[:0].write(b"", imm=0)
        while (await any_pair.to_client.notification()).imm:
            assert np.array_equal(memory, pattern(2 * MIB, seed))


async def test_a_cancelled_message_arrives_whole_or_not_at_all(any_pair):
    for size in (100, 2 * MIB, 6 * MIB):
        for pause in PAUSES:
            receiving = asyncio.create_task(any_pair.to_client.recv())
            await asyncio.sleep(0)
            source = pattern(size)
            send = any_pair.to_server.send(source)
            time.sleep(pause)
            send.cancel()
            source[:] = AFTERWARDS
            any_pair.to_server.send(b"next")
            if (first := await receiving) != b"next":
                assert first == pattern(size).tobytes()
                assert await any_pair.to_client.recv() == b"next"


async def test_a_cancelled_receive_loses_nothing(any_pair):
    for size in (100, 2 * MIB, 6 * MIB):
        for pause in PAUSES:
            out = np.zeros(size, np.uint8)
            receiving = asyncio.create_task(any_pair.to_client.recv_into(out))
            await asyncio.sleep(0)
            sending = any_pair.to_server.send(pattern(size))
            time.sleep(pause)
            receiving.cancel()
            await asyncio.wait([receiving])
            out[:] = AFTERWARDS
            assert await any_pair.to_client.recv() == pattern(size).tobytes()
            await sending
            assert (out == AFTERWARDS).all()


async def test_a_receive_cancelled_at_any_turn_loses_nothing(any_pair):
    remote = expose(any_pair, np.zeros(1, np.uint8))
    for turns in range(6):
        receiving = asyncio.create_task(any_pair.to_client.notification())
        await asyncio.sleep(0)
        remote.write(b"x", imm=turns)
        time.sleep(0.003)
        for _ in range(turns):
            await asyncio.sleep(0)
        if receiving.cancel():
            receiving = any_pair.to_client.notification()
        assert (await receiving).imm == turns
