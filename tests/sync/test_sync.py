"""The blocking API."""

import os
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import aiotbrdma as rdma
from aiotbrdma import sync

from support import MIB, pattern, shm_url
from support.pairs import ANY_PORT
from support.processes import spawn, tell


def test_every_operation(ends):
    server, to_server, to_client = ends
    memory = np.zeros((4, MIB // 8), np.int64)
    with server.register(memory, "memory", access="rwa", peer=to_client) as region:
        remote, data = to_server.region("memory"), pattern(2 * MIB).view(np.int64).reshape(2, -1)
        assert (remote.shape, len(remote), to_server.peer) == (memory.shape, 4, "server")
        remote[[3, 1]].write(data, imm=5)
        assert to_client.notification() == rdma.Notification(5, region, None, 2 * MIB)
        remote[3].accumulate(data[0])
        assert np.array_equal(remote.read()[[3, 1]], [2 * data[0], data[1]])
        word = to_server.channel(9).attach(region.token).reshape(-1)[0]
        assert [word.fetch_add(-3), word.compare_swap(-3, 8), memory[0, 0]] == [0, -3, 8]
    with pytest.raises(rdma.AccessError, match="'memory'"):
        remote.read()
    to_server.send(b"small")
    large = to_server.start_send(pattern(6 * MIB))
    with pytest.raises(ValueError, match="still waiting"):
        to_client.recv_into(bytearray(2))
    assert [to_client.recv(), to_client.recv()] == [b"small", pattern(6 * MIB).tobytes()]
    large.result()
    assert [rail.state for rail in to_server.rails] == ["up"]


def test_small_operations_need_no_loop(ends):
    server, to_server, to_client = ends
    remote = to_server.attach(server.register(np.arange(4), access="rw").token)
    done = threading.Event()
    for connection in (to_server, to_client):
        connection._thread.start(done.wait)
    try:
        to_server.send(remote.read())
        assert to_client.recv() == np.arange(4).tobytes()
    finally:
        done.set()


def test_threads_share_a_connection(ends):
    server, to_server, to_client = ends
    counter = to_server.attach(server.register(np.zeros(1, np.int64), access="a").token)[0]

    def work(number):
        to_server.channel(number % 3).send(b"x" * number)
        return counter.fetch_add(1), len(to_client.channel(number % 3).recv())

    for first in (0, 1000):  # the second pool's threads take over the first one's queues
        with ThreadPoolExecutor(6) as pool:
            turns, sizes = zip(*pool.map(work, range(first, first + 1000)), strict=True)
        assert sorted(turns) == sorted(sizes) == list(range(first, first + 1000))


def test_a_timeout_loses_nothing(ends):
    _, to_server, to_client = ends
    for call in (to_client.recv, to_client.notification):
        with pytest.raises(TimeoutError):
            call(timeout=0.01)
    with pytest.raises(TimeoutError):
        to_server.send(bytes(6 * MIB), timeout=0.01)
    to_server.send(b"next")
    assert to_client.recv(timeout=30) == b"next"


def test_closing_wakes_the_threads_that_wait(ends):
    server, _, to_client = ends
    with ThreadPoolExecutor() as pool:
        waits = [pool.submit(to_client.channel(n).recv) for n in range(3)]
        waits.append(pool.submit(server.listen(shm_url()).accept))
        time.sleep(0.05)
        server.close()
        assert all(
            isinstance(w.exception(), rdma.ConnectionClosedError | RuntimeError) for w in waits
        )
    with pytest.raises(rdma.ConnectionClosedError):
        to_client.send(b"")


def wait_in(call, meeting):
    endpoint = sync.Endpoint()
    group = sync.Group.join(endpoint, rank=1, size=2, rendezvous=meeting, listen=[shm_url()])
    if not (child := os.fork()):
        try:
            group.connection(0).send(b"")
        except RuntimeError:
            os._exit(0)
    tell(os.waitpid(child, 0)[1])
    try:
        group.connection(0).recv() if call == "recv" else group.all_reduce(np.zeros(call))
    except KeyboardInterrupt:
        return "interrupted"


@pytest.mark.parametrize("call", ["recv", 1, 1_000_000])
def test_ctrl_c_ends_any_wait_and_the_others_learn_of_it(call):
    with sync.Endpoint() as endpoint, spawn(wait_in, call, meeting := shm_url()) as other:
        group = sync.Group.join(endpoint, rank=0, size=2, rendezvous=meeting, listen=[shm_url()])
        assert other.stdout.readline() == "0\n"
        time.sleep(0.2)
        other.send_signal(signal.SIGINT)
        assert (other.stdout.readline(), other.wait()) == ('"interrupted"\n', 0)
        with pytest.raises(rdma.RdmaError, match="rank 1"):
            group.barrier()


def test_collectives_keep_their_order_whether_or_not_they_wait():
    meeting = shm_url()

    def work(rank):
        with sync.Endpoint() as endpoint:
            group = sync.Group.join(
                endpoint, rank=rank, size=3, rendezvous=meeting, listen=[ANY_PORT]
            )
            array = np.full(100_000, rank + 1)
            for _ in range(5):
                group.all_reduce(array, "max", wait=rank == 0)
                group.all_reduce(array[:2])
                group.broadcast(array[1:3], root=1)
            if pair := group.subgroup([0, 2]):
                pair.timeout = 0.05
                if rank == 0:
                    with pytest.raises(TimeoutError):
                        pair.barrier()
            group.barrier()
            return list(array[:3])

    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(work, range(3))) == [[729, 729, 3]] * 3
