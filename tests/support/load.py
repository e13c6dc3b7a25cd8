"""Eight tasks whose counts, bytes and messages show any loss, repeat or disorder."""

import asyncio
import itertools

import numpy as np

from support import pattern

TASKS, SLOT_BYTES = 8, 300_000


def _message(task, number):
    return number.to_bytes(8, "little") + pattern(number * 7919 % 70_000, task).tobytes()


async def serve_load(endpoint, connection):
    memory, counter = np.zeros((TASKS, SLOT_BYTES), np.uint8), np.zeros(1, np.int64)
    sums = np.zeros(20_000, np.int32)
    for name, array in (("memory", memory), ("counter", counter), ("sums", sums)):
        endpoint.register(array, name, access="rwa")

    async def follow(task):
        for number in itertools.count():
            message = await connection.channel(task + 1).recv()
            if not message:
                assert np.array_equal(
                    memory[task], pattern(SLOT_BYTES, (number - 1) * TASKS + task)
                )
                break
            assert message == _message(task, number)
        return number

    rounds = sum(await asyncio.gather(*map(follow, range(TASKS))))
    assert counter[0] == rounds
    assert (sums == rounds).all()
    await connection.send(str(rounds).encode())


async def apply_load(connection, is_enough):
    turns, ones = [], np.ones(20_000, np.int32)

    async def work(task):
        channel = connection.channel(task + 1)
        memory, counter, sums = [
            await channel.region(name, 30) for name in ("memory", "counter", "sums")
        ]
        for number in itertools.count():
            data = pattern(SLOT_BYTES, number * TASKS + task)
            memory[task].write(data)
            sums.accumulate(ones)
            turn, fetched = counter[0].fetch_add(1), memory[task].read()
            await channel.send(_message(task, number))
            turns.append(await turn)
            assert np.array_equal(await fetched, data)
            if is_enough():
                await channel.send(b"")
                break
        await channel.flush()

    await asyncio.gather(*map(work, range(TASKS)))
    assert sorted(turns) == list(range(int(await connection.recv())))
    return len(turns)


async def run_load(server, to_client, to_server, is_enough):
    await asyncio.gather(serve_load(server, to_client), apply_load(to_server, is_enough))
