"""Arrays from `Endpoint.empty`, which shm peers map."""

import gc
import os
import resource
import signal
import time

import numpy as np
import psutil
import pytest

import aiotbrdma as rdma

from support import MIB, eventually, expose, pattern, shm_url
from support.pairs import pair_on
from support.processes import spawn, tell

pytestmark = pytest.mark.one_loop


def mappings(permissions):
    maps = psutil.Process().memory_maps(grouped=False)
    return sum("aiotbrdma array" in entry.path and entry.perms == permissions for entry in maps)


def filled(endpoint, nbytes):
    array = endpoint.empty(nbytes, np.uint8)
    array[:] = pattern(nbytes)
    return array


@pytest.mark.parametrize("nbytes", [20_001, 300_000, 3 * MIB + 77, 17 * MIB + 1])
async def test_the_peer_maps_the_array_and_lets_go_of_it_when_it_is_freed(nbytes):
    async with pair_on(shm_url()) as pair:
        source, memory = filled(pair.client, 18 * MIB), np.zeros(nbytes + 10, np.uint8)
        await expose(pair, memory)[5:-5].write(source[3 : 3 + nbytes])
        assert np.array_equal(memory, np.pad(source[3 : 3 + nbytes], 5))
        assert (mappings("rw-s"), mappings("r--s")) == (1, 1)
        del source
        gc.collect()
        await eventually(lambda: mappings("rw-s") + mappings("r--s") == 0)


async def receive_and_count(url):
    async with rdma.Endpoint() as endpoint:
        memory = np.zeros(64 * MIB, np.uint8)
        endpoint.register(memory, "memory", access="w")
        connection = await (await endpoint.listen(url)).accept()
        while await connection.recv():
            tell(int(np.count_nonzero(memory == 2)))


async def test_a_peer_that_is_stopped_in_mid_copy_gets_nothing_from_a_cancelled_source():
    with spawn(receive_and_count, url := shm_url()) as peer:
        async with rdma.Endpoint() as endpoint:
            connection = await endpoint.connect(url, timeout=60)
            remote, source = await connection.region("memory"), endpoint.empty(64 * MIB, np.uint8)
            for pause in (0.001, 0.002, 0.003) * 2:
                source[:] = 1
                write = remote.write(source)
                time.sleep(pause)
                peer.send_signal(signal.SIGSTOP)
                write.cancel()
                source[:] = 2
                peer.send_signal(signal.SIGCONT)
                await connection.send(b"count")
                assert await peer.hear() == 0
            await connection.send(b"")


def store_in_a_child():
    array = filled(rdma.Endpoint(), 4 * MIB)
    if not (child := os.fork()):
        was_whole = np.array_equal(array, pattern(4 * MIB))
        array[:] = 0
        del array
        os._exit(not was_whole)
    return os.waitpid(child, 0)[1] == 0 and np.array_equal(array, pattern(4 * MIB))


def make_many():
    resource.setrlimit(resource.RLIMIT_NOFILE, (64, 64))
    endpoint = rdma.Endpoint()
    arrays = [endpoint.empty(2 * MIB, np.uint8) for _ in range(200)]
    for number, array in enumerate(arrays):
        array[-1] = number
    return [int(array[-1]) for array in arrays] == list(range(200)) and mappings("rw-s") == 8


@pytest.mark.parametrize("program", [store_in_a_child, make_many])
async def test_it_is_an_ordinary_array_to_a_child_and_to_a_low_limit_of_descriptors(program):
    with spawn(program) as process:
        assert await process.hear() is True
