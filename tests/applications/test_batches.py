"""`batch`, and operations where asyncio wants a coroutine."""

import asyncio
import subprocess
import weakref

import numpy as np
import pytest

import aiotbrdma as rdma
from aiotbrdma.testing import connected_pair

from support import MIB, eventually, expose, pattern, stays_pending
from support.processes import spawn


def silence(pair):
    for cable in pair.cables:
        cable.silence()


async def mend(pair):
    for cable in pair.cables:
        cable.mend()
    await pair.to_server.send(b"")


async def test_it_awaits_the_operations_of_every_connection(pair, cabled):
    source, there, here = pattern(8 * MIB), np.zeros(8 * MIB, np.uint8), np.zeros(8 * MIB, np.uint8)
    async with rdma.batch():
        operations = [expose(pair, there).write(source), expose(cabled, source).read(here)]
        operations.append(pair.to_server.channel(5).send(b"sent"))
    assert all(operation.done() for operation in operations)
    assert np.array_equal(there, source)
    assert np.array_equal(here, source)


@pytest.mark.parametrize("ending", ["timeout", "exception", "failure", "earlier failure"])
async def test_however_it_ends_nothing_lands_afterwards(pair, cabled, ending):
    pages, remote = np.zeros(MIB, np.uint8), expose(cabled, pattern(MIB))
    refusing = expose(pair, np.zeros(1), access="r")
    silence(cabled)

    async def fetch():
        async with asyncio.timeout(0.05 if ending == "timeout" else None), rdma.batch():
            remote.read(pages)
            if ending == "exception":
                raise KeyError
            if "failure" in ending:
                refused = refusing.write(np.ones(1))
            if ending == "earlier failure":
                await asyncio.wait([refused])

    errors = {"timeout": TimeoutError, "exception": KeyError}
    with pytest.raises(errors.get(ending, rdma.AccessError)):
        await fetch()
    await mend(cabled)
    assert not pages.any()
    await pair.to_server.send(b"the failure has been seen")
    await pair.to_server.close()


async def test_it_leaves_other_operations_alone(cabled):
    memory = np.zeros(3)
    remote = expose(cabled, memory)
    silence(cabled)

    async def write(at):
        await remote[at].write(np.ones(()))

    before = remote[0].write(np.ones(()))
    with pytest.raises(KeyError):  # noqa: PT012
        async with rdma.batch():
            other = asyncio.create_task(write(1))
            assert await stays_pending(other)
            raise KeyError
    async with rdma.batch():
        pass
    await mend(cabled)
    await asyncio.gather(before, other)
    assert list(memory) == [1, 1, 0]


async def test_the_innermost_owns_and_a_failure_that_was_handled_is_not_raised_again(pair):
    remote = expose(pair, np.zeros(1), access="r")
    async with rdma.batch():
        with pytest.raises(rdma.AccessError):
            async with rdma.batch():
                remote.write(np.ones(1))
        with pytest.raises(rdma.AccessError):
            await remote.write(np.ones(1))
        read = remote.read()
    assert read.done()


async def test_it_raises_the_cause_and_the_peer_is_not_told_that_all_is_well(pair):
    with pytest.raises(rdma.AccessError, match=r"^(?!not sent)"):  # noqa: PT012
        async with rdma.batch():
            expose(pair, np.zeros(1), access="r").write(np.ones(1))
            pair.to_server.send(b"done")
    await pair.to_server.send(b"failed")
    assert await pair.to_client.recv() == b"failed"


async def test_it_raises_for_a_connection_that_has_ended():
    async with connected_pair() as pair:
        pair.to_server.abort()
        with pytest.raises(rdma.ConnectionClosedError):
            async with rdma.batch():
                pair.to_server.send(b"lost")


async def test_a_long_one_lets_go_of_what_has_ended(pair):
    remote = expose(pair, np.zeros(1))
    async with rdma.batch():
        first = weakref.ref(await remote.read())
        for _ in range(1100):
            await remote.read()
        assert first() is None


async def test_operations_go_wherever_coroutines_do(pair):
    total, loop = np.zeros(1, np.int64), asyncio.get_running_loop()
    remote = expose(pair, total)
    async with asyncio.TaskGroup() as tasks:
        tasks.create_task(remote.accumulate(np.ones(1, np.int64)))
        tasks.create_task(pair.to_server.send(b""))
        old = tasks.create_task(remote[0].fetch_add(1))
        tasks.create_task(pair.to_server.flush())
    assert (old.result(), total[0]) == (1, 2)

    def from_a_thread():
        asyncio.run_coroutine_threadsafe(remote.accumulate(np.ones(1, np.int64)), loop).result()
        asyncio.run_coroutine_threadsafe(pair.to_server.send([b"a", b"b"]), loop).result()
        return asyncio.run_coroutine_threadsafe(remote.read(), loop).result()

    assert list(await asyncio.to_thread(from_a_thread)) == [3]
    assert [await pair.to_client.recv() for _ in range(2)] == [b"", b"ab"]
    assert len((await asyncio.wait([remote.read(), remote.read()]))[0]) == 2
    with pytest.raises(rdma.AccessError):
        await asyncio.create_task(expose(pair, total, access="r").write(total))
    await pair.to_server.close()


async def test_a_task_that_nobody_awaits_hides_no_failure(pair):
    remote = expose(pair, np.zeros(1), access="r")
    with pytest.raises(rdma.AccessError):  # noqa: PT012
        async with rdma.batch():
            task = asyncio.create_task(remote.write(np.ones(1)), name="write")
            await eventually(task.done)
    assert task.get_name() == "write"


@pytest.mark.parametrize("has_begun", [False, True])
async def test_cancelling_the_task_cancels_the_operation(cabled, has_begun):
    pages, remote = np.zeros(MIB, np.uint8), expose(cabled, pattern(MIB))
    silence(cabled)
    task = asyncio.create_task(read := remote.read(pages))
    if has_begun:
        assert await stays_pending(task)
    task.cancel()
    await asyncio.wait([task])
    assert task.cancelled()
    assert read.cancelled()
    await mend(cabled)
    assert not pages.any()


async def send_from_a_thread():
    async with connected_pair() as pair:
        await asyncio.to_thread(lambda: pair.to_server.send(b"lost") and None)


@pytest.mark.one_loop
async def test_a_thread_that_drops_its_operation_fails_the_program():
    with spawn(send_from_a_thread, stderr=subprocess.PIPE) as process:
        assert await process.exit_status() == 1
        assert "run_coroutine_threadsafe" in process.stderr.read()
