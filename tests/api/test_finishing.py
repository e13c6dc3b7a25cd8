"""Success means that it happened: flushing, closing, exiting, and failures that nobody awaits."""

import asyncio
import multiprocessing
import subprocess
import sys
import threading

import numpy as np
import pytest

import aiotbrdma as rdma
from aiotbrdma import sync
from aiotbrdma.testing import connected_pair

from support import MIB, eventually, expose, pattern, stays_pending
from support.pairs import ANY_PORT
from support.processes import spawn, tell


def refused_write(pair, nbytes=8):
    return expose(pair, bytearray(nbytes), "r").write(bytes(nbytes))


def silence(pair):
    for cable in pair.cables:
        cable.silence()


def mend(pair):
    for cable in pair.cables:
        cable.mend()


# ---- Flushing ----


async def test_a_connections_flush_covers_every_channel_and_a_channels_its_own(pair):
    send = pair.to_server.channel(7).send(pattern(5 * MIB))
    await pair.to_server.channel(8).flush()
    flush = asyncio.create_task(pair.to_server.flush())
    assert await stays_pending(flush)
    await pair.to_client.channel(7).recv()
    await flush
    assert send.done()


async def test_each_task_is_given_its_own_failure(cabled):
    async def store(access):
        expose(cabled, bytearray(8), access).write(bytes(8))
        await cabled.to_server.flush()

    outcomes = await asyncio.gather(*map(store, "wrwr"), return_exceptions=True)
    assert [type(outcome) for outcome in outcomes] == [type(None), rdma.AccessError] * 2


async def test_the_failure_of_a_task_that_has_ended_goes_to_the_next_flush(pair):
    async def post():
        refused_write(pair)

    await asyncio.create_task(post())
    with pytest.raises(rdma.AccessError):
        await pair.to_server.flush()
    await pair.to_server.close()


async def by_timeout(flush):
    async with asyncio.timeout(0.01):
        await flush


@pytest.mark.parametrize(
    "give_up",
    [by_timeout, lambda flush: asyncio.wait_for(flush, 0.01), lambda f: asyncio.wait_for(f, 0)],
)
async def test_cancelling_a_flush_cancels_the_operations_of_that_task_alone(cabled, give_up):
    async def read_beside():
        await remote.read(beside)

    remote, own, beside = expose(cabled, pattern(MIB)), bytearray(MIB), bytearray(MIB)
    silence(cabled)
    other = asyncio.create_task(read_beside())
    await asyncio.sleep(0)
    read = remote.read(own)
    with pytest.raises(TimeoutError):
        await give_up(cabled.to_server.flush())
    assert read.cancelled()
    mend(cabled)
    await other
    await cabled.to_server.send(b"after all earlier reads")
    assert (own, beside) == (bytes(MIB), pattern(MIB).tobytes())


# ---- What follows a failure ----


@pytest.mark.parametrize("nbytes", [8, 2 * MIB])
@pytest.mark.parametrize("failing", ["write", "read", "accumulate"])
@pytest.mark.parametrize("is_known", [False, True])
async def test_nothing_tells_the_peer_of_success_after_a_failure(pair, failing, nbytes, is_known):
    region = pair.server.register(np.zeros(nbytes, np.uint8), access="rwa")
    gone, fine = pair.to_server.attach(region.token), expose(pair, bytearray(8))
    await region.close()
    failed = getattr(gone, failing)(np.zeros(nbytes, np.uint8))
    if is_known:
        await eventually(failed.done)
    fine.write(bytes(8))
    later = [
        fine.write(bytes(8), imm=1),
        pair.to_server.send(b"done"),
        pair.to_server.send(bytes(MIB)),
    ]
    await pair.to_server.channel(1).send(b"another channel goes on")
    for operation in later:
        with pytest.raises(rdma.AccessError, match=r"earlier operation .* has closed the region"):
            await operation
    await asyncio.gather(fine.write(bytes(8), imm=2), pair.to_server.send(b"it failed"))
    assert (await pair.to_client.notification()).imm == 2
    assert await pair.to_client.recv() == b"it failed"
    await pair.to_server.close()


@pytest.mark.parametrize("is_awaited", [False, True])
async def test_another_tasks_message_passes_only_a_failure_that_is_awaited(cabled, is_awaited):
    async def fail():
        write = refused_write(cabled)
        await (write if is_awaited else asyncio.Event().wait())

    silence(cabled)
    failing = asyncio.create_task(fail())
    await asyncio.sleep(0)
    send = cabled.to_server.send(b"unrelated")
    mend(cabled)
    (outcome,) = await asyncio.gather(send, return_exceptions=True)
    assert type(outcome) is (type(None) if is_awaited else rdma.AccessError)
    failing.cancel()
    await asyncio.gather(failing, return_exceptions=True)
    if not is_awaited:
        with pytest.raises(rdma.AccessError, match="does not allow"):
            await cabled.to_server.flush()


async def test_cancelling_a_write_withholds_that_tasks_later_messages_alone(cabled):
    async def send_beside():
        await cabled.to_server.send(b"unrelated")

    silence(cabled)
    write = expose(cabled, bytearray(2 * MIB)).write(bytes(2 * MIB))
    done, other = cabled.to_server.send(b"done"), asyncio.create_task(send_beside())
    with pytest.raises(TimeoutError):
        await asyncio.wait_for(write, 0.01)
    mend(cabled)
    with pytest.raises(rdma.AccessError, match=r"earlier operation.* was cancelled"):
        await done
    await asyncio.gather(other, cabled.to_server.send(b"gave up"))
    assert [await cabled.to_client.recv() for _ in range(2)] == [b"unrelated", b"gave up"]


# ---- Closing ----


async def test_close_waits_for_a_peer_that_lives_and_receives_late():
    async with connected_pair(peer_timeout=0.4) as pair:
        for seed in range(10):
            pair.to_server.send(pattern(MIB, seed))
        closing = asyncio.create_task(pair.to_server.close())
        assert await stays_pending(closing, 1)
        received = [message async for message in pair.to_client]
        assert received == [pattern(MIB, seed).tobytes() for seed in range(10)]
        await closing


@pytest.mark.parametrize("closed", ["connection", "endpoint"])
@pytest.mark.parametrize(
    ("end", "error"),
    [
        ("abort", rdma.ConnectionClosedError),
        ("close", rdma.ConnectionClosedError),
        ("silence", rdma.PeerLostError),
    ],
)
@pytest.mark.slow
async def test_close_raises_once_if_something_did_not_arrive(closed, end, error):
    async with connected_pair(peer_timeout=0.4 if end == "silence" else 30) as pair:
        close = (pair.to_server if closed == "connection" else pair.client).close
        pair.to_server.channel(3).send(pattern(5 * MIB))
        if end == "silence":
            silence(pair)
        elif end == "abort":
            pair.to_client.abort()
        else:
            await pair.to_client.close()
        with pytest.raises(error):
            await close()
        await close()


async def test_two_ends_that_close_and_never_receive_are_both_told():
    async with connected_pair(peer_timeout=0.4) as pair:
        ends = pair.to_server, pair.to_client
        for end in ends:
            end.send(pattern(5 * MIB))
        for outcome in await asyncio.gather(*(end.close() for end in ends), return_exceptions=True):
            assert "receive before you close" in str(outcome)


def test_a_blocking_close_raises_unless_the_future_was_looked_at():
    with sync.Endpoint() as server, sync.Endpoint() as client:
        listener = server.listen(ANY_PORT)
        seen, unseen, flushed = connections = [client.connect(*listener.urls) for _ in range(3)]
        futures = [connection.start_send(bytes(5 * MIB)) for connection in connections]
        for _ in connections:
            listener.accept().abort()
        assert isinstance(futures[0].exception(), rdma.ConnectionClosedError)
        seen.close()
        with pytest.raises(rdma.ConnectionClosedError, match="aborted"):
            unseen.close()
        (other := threading.Thread(target=flushed.flush)).start()
        other.join()
        with pytest.raises(rdma.ConnectionClosedError, match="aborted"):
            flushed.flush()


# ---- Exiting ----


def post_and_leave(url, way):
    def post(send):
        for seed in range(6):
            send(pattern(MIB, seed))
        tell("posted")
        if "exception" in way:
            raise KeyError

    async def close_nothing():
        post((await rdma.Endpoint().connect(url)).send)

    async def hold(posted):
        async with rdma.Endpoint() as endpoint, endpoint.connect(url) as connection:
            post(connection.send)
            posted.set()
            await asyncio.Event().wait()

    async def return_beside_a_task():
        task = asyncio.create_task(hold(posted := asyncio.Event()))
        await posted.wait()
        return task

    if way == "sync with":
        with sync.Endpoint() as endpoint, endpoint.connect(url) as connection:
            post(connection.start_send)
            sys.exit()
    elif way == "forked":
        child = multiprocessing.get_context("fork").Process(
            target=post_and_leave, args=(url, "sync")
        )
        child.start()
        child.join()
        sys.exit(child.exitcode)
    elif way.startswith("sync"):
        post(sync.Endpoint().connect(url).start_send)
    elif way == "bare loop":
        asyncio.new_event_loop().run_until_complete(close_nothing())
    else:
        rdma.run(return_beside_a_task() if way == "task" else close_nothing())


@pytest.mark.one_loop
@pytest.mark.parametrize("way", ["run", "task", "bare loop", "sync", "sync with", "forked"])
@pytest.mark.parametrize("receives", [True, False])
@pytest.mark.slow
async def test_an_exit_finishes_what_was_posted_or_fails(way, receives):
    async with rdma.Endpoint() as server, server.listen(ANY_PORT) as listener:
        with spawn(post_and_leave, *listener.urls, way, stderr=subprocess.PIPE) as program:
            connection = await listener.accept()
            await program.hear()
            status = asyncio.create_task(program.exit_status())
            assert await stays_pending(status, 0.3)
            if receives:
                received = [message async for message in connection]
                assert received == [pattern(MIB, seed).tobytes() for seed in range(6)]
            connection.abort()
            assert await status == (0 if receives else 1)
            assert ("aborted the connection" in program.stderr.read()) != receives


@pytest.mark.one_loop
@pytest.mark.parametrize("way", ["exception", "sync exception"])
async def test_an_exit_by_an_exception_waits_for_nothing(way):
    async with rdma.Endpoint() as server, server.listen(ANY_PORT) as listener:
        with spawn(post_and_leave, *listener.urls, way, stderr=subprocess.PIPE) as program:
            assert await program.exit_status() == 1
            assert program.stderr.read().endswith("KeyError\n")
