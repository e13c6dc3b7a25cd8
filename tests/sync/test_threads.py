"""The blocking API's callbacks, its one order, and what threads may do to each other."""

import asyncio
import gc
import os
import queue
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest

import aiotbrdma as rdma
from aiotbrdma import sync, verbs

from support import MIB, eventually, pattern, shm_url
from support.pairs import ANY_PORT
from support.processes import spawn


def test_a_callback_may_make_any_blocking_call(ends):
    server, to_server, to_client = ends
    server.register(data := pattern(2 * MIB), "data")
    outcomes = queue.SimpleQueue()

    def callback(future):
        to_server.start_send(future.result()).result(30)
        echo = to_client.start_recv().result(30)
        outcomes.put((echo, to_server.region("data").read(), len(to_server.rails)))
        to_server.close()
        outcomes.put("closed")

    to_server.start_recv().add_done_callback(callback)
    to_client.send(b"hello")
    echo, read, rails = outcomes.get(timeout=30)
    assert (echo, rails, outcomes.get(timeout=30)) == (b"hello", 1, "closed")
    assert np.array_equal(read, data)


def test_callbacks_may_wait_for_later_ones(ends):
    _, to_server, to_client = ends
    all_are_in = threading.Barrier(6, timeout=30)
    for _ in range(5):
        to_client.start_recv().add_done_callback(lambda _: all_are_in.wait())
    for _ in range(5):
        to_server.send(b"")
    all_are_in.wait()


def test_callbacks_begin_in_order_and_outlive_one_that_fails(ends, caplog):
    _, to_server, to_client = ends
    seen = queue.SimpleQueue()
    to_client.start_recv().add_done_callback(lambda _: 1 / 0)
    for _ in range(200):
        to_client.start_recv().add_done_callback(lambda future: seen.put(future.result()[0]))
    for number in [0, *range(200)]:
        to_server.send(bytes([number]))
    assert [seen.get(timeout=30) for _ in range(200)] == list(range(200))
    # The first has begun by now, but its thread may not have come to the log.
    asyncio.run(eventually(lambda: "ZeroDivisionError" in caplog.text))


def test_a_policy_that_blocks_holds_nothing_up():
    is_asked, may_go_on = threading.Event(), threading.Event()

    class Slow(rdma.DefaultPolicy):
        def plan(self, rails):
            is_asked.set()
            may_go_on.wait(60)
            return super().plan(rails)

    with sync.Endpoint() as server, sync.Endpoint(scheduler=Slow()) as client:
        server.register(b"data", "data")
        connection = client.connect(*server.listen(ANY_PORT).urls)
        assert is_asked.wait(30)
        assert bytes(connection.region("data").read()) == b"data"
        may_go_on.set()


def test_calls_that_start_and_calls_that_block_have_one_order(ends):
    _, to_server, to_client = ends
    choices = np.random.default_rng(0).integers(0, 2, (2, 1000))
    for number, starts in enumerate(choices[0]):
        (to_server.start_send if starts else to_server.send)(number.to_bytes(2, "little"))
    results = [to_client.start_recv() if starts else to_client.recv() for starts in choices[1]]
    messages = [each if isinstance(each, bytearray) else each.result(30) for each in results]
    assert [int.from_bytes(message, "little") for message in messages] == list(range(1000))


def test_a_call_that_failed_has_let_go_of_its_buffer(ends):
    server, to_server, to_client = ends
    remote = to_server.attach(server.register(bytes(MIB), access="r").token)
    to_server.channel(1).send(bytes(2 * MIB))
    for error, call in [
        (TimeoutError, lambda buffer: to_client.recv_into(buffer, timeout=0.01)),
        (TimeoutError, lambda buffer: to_server.channel(2).send(buffer * 6, timeout=0.01)),
        (ValueError, to_client.channel(1).recv_into),
        (rdma.AccessError, remote.write),
        (ValueError, remote[1:].read),
    ]:
        with pytest.raises(error) as _kept_with_its_frames:
            call(buffer := bytearray(MIB))
        buffer.clear()


def close_under_threads():
    def hammer(connection, remote):
        with pytest.raises((rdma.ConnectionClosedError, RuntimeError)):  # noqa: PT012
            while True:
                remote.read()
                connection.send(b"")

    for round in range(150):
        with sync.Endpoint() as server, sync.Endpoint() as client:
            connection = client.connect(*server.listen(shm_url()).urls)
            remote = connection.attach(server.register(b"data").token)
            # New threads, so that their first call meets the closing.
            with ThreadPoolExecutor(4) as pool:
                hammers = [pool.submit(hammer, connection, remote) for _ in range(2)]
                pool.submit([connection.abort, client.close, server.close][round % 3])
                hammers.append(pool.submit(hammer, connection, remote))
            [each.result() for each in hammers]


@pytest.mark.slow
def test_closing_harms_no_thread_that_is_just_entering():
    with spawn(close_under_threads, env={"MALLOC_PERTURB_": "165"}) as process:
        assert process.wait(100) == 0


def open_and_drop(kind):
    def usage():
        return psutil.Process().num_fds(), psutil.Process().num_threads()

    def use():
        if kind == "context":
            verbs.CQ(verbs.Context(), 4)
        else:
            endpoint = sync.Endpoint()
            endpoint.connect(*endpoint.listen(ANY_PORT).urls).send(b"unread")

    def settles_at(limits):
        for _ in range(400):
            gc.collect()
            if all(now <= limit for now, limit in zip(usage(), limits, strict=True)):
                return True
            time.sleep(0.05)
        return False

    use()
    time.sleep(0.3)
    before = usage()
    for _ in range(10):
        use()
    assert settles_at(before), (before, usage())


@pytest.mark.parametrize("kind", ["endpoint", "context"])
def test_what_is_dropped_closes(kind):
    with spawn(open_and_drop, kind, env={"AIOTBRDMA_RAILS": ANY_PORT}) as process:
        assert process.wait(100) == 0


def test_a_connection_keeps_its_endpoint_open():
    with sync.Endpoint() as server:
        listener = server.listen(ANY_PORT)
        connection, accepted = sync.Endpoint().connect(*listener.urls), listener.accept()
        gc.collect()
        connection.send(b"still here")
        del connection
        gc.collect()
        assert accepted.recv(timeout=30) == b"still here"
        with pytest.raises(rdma.ConnectionClosedError):
            accepted.recv(timeout=30)


def test_a_pending_future_keeps_its_endpoint_open():
    with sync.Endpoint() as server:
        listener = server.listen(ANY_PORT)
        future, accepted = sync.Endpoint().connect(*listener.urls).start_recv(), listener.accept()
        gc.collect()
        time.sleep(0.05)
        accepted.send(b"late")
        assert future.result(30) == b"late"
        with pytest.raises(rdma.ConnectionClosedError):
            accepted.recv(timeout=30)


def exit_with_callbacks(closes):
    endpoint = sync.Endpoint()
    connection = endpoint.connect(*endpoint.listen(ANY_PORT).urls)
    for _ in range(8):
        connection.start_recv().add_done_callback(lambda _: (time.sleep(0.3), os.write(1, b".")))
    if closes:
        endpoint.close()


@pytest.mark.parametrize("closes", [False, True])
def test_exit_waits_for_callbacks(closes):
    with spawn(exit_with_callbacks, closes) as process:
        assert process.communicate(timeout=60)[0] == "." * 8
