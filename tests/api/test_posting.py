"""Promise 1: futures, flushing, and receivers that take turns."""

import asyncio
import contextlib
import time

import numpy as np
import pytest

import aiotbrdma as rdma
from aiotbrdma._engine.native import lib
from aiotbrdma.testing import connected_pair

from support import MIB, expose, pattern, stays_pending


async def test_an_operation_starts_when_called(pair):
    memory = np.zeros((5, 8), np.uint8)
    remote = expose(pair, memory)
    writes = [remote[row].write(b"12345678") for row in range(5)]
    assert all(isinstance(write, asyncio.Future) for write in writes)
    deadline = time.monotonic() + 20
    while not memory.all():  # the loop never runs
        assert time.monotonic() < deadline
        time.sleep(0.001)


@pytest.mark.slow
async def test_100_000_operations_at_once(pair):
    memory, data = np.zeros(100_000, np.int64), np.arange(100_000)
    remote = expose(pair, memory)
    await asyncio.gather(*(remote[at].write(data[at : at + 1]) for at in range(100_000)))
    assert np.array_equal(memory, data)


async def test_quick_awaits_let_other_tasks_run(pair):
    remote = expose(pair, bytearray(1))
    other = asyncio.create_task(asyncio.sleep(0))
    for _ in range(200):
        await remote.write(b"x")
    assert other.done()


async def test_flush_raises_the_first_failure_that_no_one_awaited(pair):
    remote = expose(pair, bytearray(8), "r")
    with pytest.raises(rdma.AccessError):
        await remote.write(bytes(8))
    await asyncio.gather(remote.write(bytes(8)), return_exceptions=True)
    awaited_later = remote.write(bytes(8))
    await remote.read()
    with pytest.raises(rdma.AccessError):
        await awaited_later
    await pair.to_server.flush()

    remote.write(bytes(8))
    remote.write(bytes(8))
    read = remote.read()
    with pytest.raises(rdma.AccessError):
        await pair.to_server.flush()
    assert read.done()
    await pair.to_server.flush()


async def test_waiting_receivers_are_served_in_order(pair):
    receivers = [asyncio.create_task(pair.to_client.recv()) for _ in range(6)]
    await asyncio.sleep(0)
    receivers.pop(0).cancel()
    receivers.pop(2).cancel()
    for number in range(4):
        pair.to_server.send(bytes([number]))
    assert await asyncio.gather(*receivers) == [b"\0", b"\1", b"\2", b"\3"]


@pytest.mark.parametrize("unit", [1, MIB])
async def test_a_message_that_does_not_fit_stays(pair, unit):
    sends = [pair.to_server.send(pattern(count * unit)) for count in (3, 5, 1)]
    room = np.zeros(5 * unit, np.uint8)
    assert await pair.to_client.recv_into(room) == 3 * unit
    with pytest.raises(ValueError, match=f"has {5 * unit} bytes"):
        await pair.to_client.recv_into(room[: 3 * unit])
    with pytest.raises(ValueError, match="max_size"):
        await pair.to_client.recv(5 * unit - 1)
    assert await pair.to_client.recv(5 * unit) == pattern(5 * unit).tobytes()
    assert await pair.to_client.recv() == pattern(unit).tobytes()
    await asyncio.gather(*sends)


async def test_senders_wait_at_4_mib_a_channel_and_64_mib_a_connection(pair):
    sender, receiver, data = pair.to_server, pair.to_client, pattern(MIB)
    await asyncio.gather(*(sender.send(data) for _ in range(4)))
    fifth = sender.send(b"x")
    assert await stays_pending(fifth)
    await asyncio.gather(*(sender.channel(n).send(data) for n in range(1, 16) for _ in range(4)))
    beyond = sender.channel(16).send(data)
    assert await stays_pending(beyond)
    await expose(pair, bytearray(1)).write(b"x")
    assert await receiver.channel(16).recv() == data.tobytes()
    await receiver.recv()
    await asyncio.gather(fifth, beyond)


async def test_a_small_message_passes_30_000_channels_that_wait_for_credit(pair):
    sender, receiver, data = pair.to_server, pair.to_client, bytes(MIB)
    await asyncio.gather(*(sender.channel(n).send(bytes(4 * MIB - 4096)) for n in range(1, 17)))
    waiting = [sender.channel(100 + n).send(data) for n in range(30_000)]
    for number in range(200):
        await sender.send(b"%d" % number)
        assert await receiver.recv() == b"%d" % number
    assert not any(send.done() for send in waiting)
    await receiver.channel(1).recv()
    await asyncio.gather(*waiting[:3])
    assert not any(send.done() for send in waiting[4:])


async def test_other_threads_are_told_how_to_reach_the_endpoint(pair):
    remote = expose(pair, bytearray(1))
    for call in (
        lambda: asyncio.run(remote.write(b"x")),
        lambda: pair.server.register(b"x"),
        pair.to_server.abort,
    ):
        with pytest.raises(RuntimeError, match="run_coroutine_threadsafe"):
            await asyncio.to_thread(call)
    await remote.write(b"x")


@pytest.mark.parametrize(
    "call",
    [
        lambda pair, remote: remote.fetch_add(1),
        lambda pair, remote: pair.to_server.send(b"x"),
        lambda pair, remote: pair.to_client.recv(),
        lambda pair, remote: pair.to_server.flush(),
        lambda pair, remote: pair.to_server.regions(),
        lambda pair, remote: pair.to_server.close(),
        lambda pair, remote: pair.server.register(b"x"),
        lambda pair, remote: pair.server.listen("tcp://127.0.0.1:0"),
    ],
)
def test_another_loop_is_refused_before_anything_happens(call):
    async def prepare(stack):
        pair = await stack.enter_async_context(connected_pair())
        await pair.to_server.send(b"first")
        return pair, expose(pair, counter)

    async def misuse():
        with pytest.raises(RuntimeError, match="another event loop"):
            await call(pair, remote)

    async def check():
        await pair.to_server.send(b"second")
        assert [await pair.to_client.recv() for _ in range(2)] == [b"first", b"second"]
        await stack.aclose()

    counter, stack = np.zeros(1, np.int64), contextlib.AsyncExitStack()
    with asyncio.Runner() as own:
        pair, remote = own.run(prepare(stack))
        asyncio.run(misuse())
        own.run(check())
    assert not counter


async def test_no_task_of_the_librarys_is_left_to_an_eager_factory():
    def factory(loop, work, **options):
        started.append(work.__qualname__)
        return getattr(asyncio, "eager_task_factory", plain)(loop, work, **options)

    def plain(loop, work, **options):
        return asyncio.Task(work, loop=loop, **options)

    started, loop = [], asyncio.get_running_loop()
    async with rdma.Endpoint() as server, rdma.Endpoint() as client:
        loop.set_task_factory(factory)
        listener = await server.listen("tcp://127.0.0.1:0")
        assert await (await client.connect(*listener.urls)).regions() == []
        loop.set_task_factory(None)
    assert not started


async def test_a_cancellation_that_ctrl_c_cuts_short_still_ends_as_one(pair):
    send = pair.to_server.send(bytes(6 * MIB))
    lib.tbr_cancel(send.handle)  # the first half of `cancel`
    await asyncio.wait([send])
    assert send.cancelled()
