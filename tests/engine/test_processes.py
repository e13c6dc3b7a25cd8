"""Peers in other processes, which block, stop, fork, exit and die."""

import asyncio
import ctypes
import hashlib
import os
import resource
import signal
import struct
import subprocess
import sys
import threading
import time

import numpy as np
import psutil
import pytest

import aiotbrdma as rdma

from support import GIB, MIB, eventually, pattern, shm_url, stays_pending
from support.pairs import ANY_PORT
from support.processes import spawn, tell


@pytest.fixture(params=["shm", "tcp"])
def url(request):
    return shm_url() if request.param == "shm" else ANY_PORT


async def serve(url, nbytes=8 * MIB, peer_timeout=10):
    memory = np.zeros(nbytes, np.uint8)
    async with rdma.Endpoint(name="victim", peer_timeout=peer_timeout) as endpoint:
        endpoint.register(memory, "memory", access="rwa")
        listener = await endpoint.listen(url)
        tell(listener.urls[0])
        connection = await listener.accept()
        while (request := await connection.recv()) != b"bye":
            if request == b"block":
                tell("blocked")
                time.sleep(600)
            elif request == b"detail":
                tell(connection.rails[0].detail)
            else:
                tell(hashlib.sha256(memory[int(request) :]).hexdigest())


async def test_a_blocked_loop_is_still_served(url):
    with spawn(serve, url) as peer:
        async with rdma.Endpoint(peer_timeout=1) as endpoint:
            connection = await endpoint.connect(await peer.hear())
            await connection.send(b"block")
            assert await peer.hear() == "blocked"
            await asyncio.sleep(1.3)
            remote = await connection.region("memory")
            await remote.write(pattern(8 * MIB))
            assert np.array_equal(await remote.read(), pattern(8 * MIB))
            await connection.close()


@pytest.mark.one_loop
@pytest.mark.slow
async def test_the_loop_turns_all_through_a_1_gib_transfer(url):
    with spawn(serve, url, GIB) as peer:
        async with rdma.Endpoint() as endpoint:
            connection = await endpoint.connect(await peer.hear())
            write = (await connection.region("memory")).write(np.zeros(GIB, np.uint8))
            tenths_seen = set()
            while not write.done():
                tenths_seen.add(connection.rails[0].bytes_sent * 10 // GIB)
                await asyncio.sleep(0.001)
            assert len(tenths_seen) >= 8
            await connection.send(b"bye")


@pytest.mark.slow
@pytest.mark.one_loop
@pytest.mark.timeout(300)
@pytest.mark.parametrize(("kind", "encrypt"), [("shm", False), ("tcp", False), ("tcp", True)])
async def test_sizes_and_offsets_beyond_32_bits(kind, encrypt):
    data = np.zeros(4 * GIB + 1, np.uint8)  # mostly unbacked pages, with marks that show any shift
    marks = np.arange(0, len(data), 64 * MIB)
    data[marks] = np.arange(1, len(marks) + 1)
    with spawn(serve, shm_url() if kind == "shm" else ANY_PORT, len(data) + 9) as peer:
        async with rdma.Endpoint(encrypt=encrypt) as endpoint:
            connection = await endpoint.connect(await peer.hear())
            remote = await connection.region("memory")
            await remote[9:].write(data)
            await connection.send(b"9")
            assert await peer.hear() == hashlib.sha256(data).hexdigest()
            await remote[-5:].write(b"tail!")
            tail = await remote[-2 * GIB - 1 :].read()
            assert tail[-5:].tobytes() == b"tail!"
            assert np.array_equal(tail[:-5], data[-2 * GIB - 1 : -5])


async def test_a_killed_peer_fails_all_that_is_pending(url):
    with spawn(serve, url) as peer:
        async with rdma.Endpoint(peer_timeout=0.5) as endpoint:
            connection = await endpoint.connect(await peer.hear())
            remote = await connection.region("memory")
            peer.send_signal(signal.SIGSTOP)
            await eventually(lambda: psutil.Process(peer.pid).status() == "stopped")
            pending = [remote.write(pattern(8 * MIB)), remote.read(), connection.recv()]
            peer.kill()
            for outcome in await asyncio.gather(*pending, return_exceptions=True):
                assert isinstance(outcome, rdma.PeerLostError)
                assert "'victim'" in str(outcome)
            with pytest.raises(rdma.PeerLostError):
                await remote.read()


@pytest.mark.one_loop
async def test_a_restarted_peer_is_a_new_peer():
    async with rdma.Endpoint(peer_timeout=600) as endpoint:
        with spawn(serve, ANY_PORT) as peer:
            connection = await endpoint.connect(url := await peer.hear())
            remote = await connection.region("memory")
        with spawn(serve, url) as peer:
            with pytest.raises(rdma.PeerLostError):
                await remote.write(pattern(8 * MIB))
            async with await endpoint.connect(await peer.hear()) as fresh:
                assert not (await (await fresh.region("memory")).read()).any()
                await fresh.send(b"bye")


@pytest.mark.one_loop
@pytest.mark.slow
async def test_a_peer_that_is_stopped_for_a_while_causes_no_error(url):
    with spawn(serve, url) as peer:
        async with rdma.Endpoint() as endpoint:
            connection = await endpoint.connect(await peer.hear())
            remote = await connection.region("memory")
            writes = [remote.write(pattern(8 * MIB, seed)) for seed in range(3)]
            peer.send_signal(signal.SIGSTOP)
            await eventually(lambda: psutil.Process(peer.pid).status() == "stopped")
            read = remote.read()
            assert await stays_pending(read, 2)
            peer.send_signal(signal.SIGCONT)
            await asyncio.gather(*writes)
            assert np.array_equal(await read, pattern(8 * MIB, 2))
            await connection.send(b"bye")


async def be_interrupted(url, activity):
    async with rdma.Endpoint() as endpoint:
        if activity == "connect":
            tell("busy")
            await endpoint.connect(shm_url(), timeout=600)
        connection = await endpoint.connect(url)
        remote, data = await connection.region("memory"), pattern(8 * MIB)
        tell("busy")
        while activity != "recv":
            await (remote.write(data) if activity == "large writes" else remote[:1].write(b"x"))
        await connection.recv()


@pytest.mark.one_loop
@pytest.mark.parametrize("activity", ["connect", "recv", "large writes", "small writes"])
@pytest.mark.slow
async def test_ctrl_c_ends_the_program_cleanly(url, activity):
    with (
        spawn(serve, url, stderr=subprocess.DEVNULL) as peer,
        spawn(be_interrupted, await peer.hear(), activity, stderr=subprocess.PIPE) as program,
    ):
        await program.hear()
        await asyncio.sleep(0.05)
        program.send_signal(signal.SIGINT)
        assert await program.exit_status(5) == -signal.SIGINT
        errors = program.stderr.read()
        assert errors.rstrip().endswith("KeyboardInterrupt")
        assert "never retrieved" not in errors
        assert "was destroyed" not in errors


async def leave_in_flight(url, way):
    endpoint = rdma.Endpoint()
    remote = await (await endpoint.connect(url)).region("memory")
    remote.write(pattern(8 * MIB))
    for _ in range(20):
        remote.read()
    if way == "sys.exit":
        sys.exit(0)


@pytest.mark.one_loop
@pytest.mark.parametrize("way", ["return", "sys.exit"])
async def test_exit_with_work_in_flight_is_clean(url, way):
    with (
        spawn(serve, url, stderr=subprocess.PIPE) as peer,
        spawn(leave_in_flight, await peer.hear(), way, stderr=subprocess.PIPE) as program,
    ):
        assert await program.exit_status() == 0
        assert program.stderr.read() == ""
        assert await peer.exit_status() == 1
        assert "is closed" in peer.stderr.read()


async def fork_in_flight(url):
    async with rdma.Endpoint() as endpoint:
        listener = await endpoint.listen(ANY_PORT)
        connection = await endpoint.connect(url)
        remote = await connection.region("memory")
        for seed in range(3):
            write = remote.write(pattern(8 * MIB, seed))
            if not (child := os.fork()):
                with pytest.raises(RuntimeError, match="fork"):
                    remote.read()
                assert not psutil.Process().net_connections("tcp")
                write.cancel()
                await connection.close()
                await listener.close()
                await endpoint.close()
                os._exit(0)
            assert os.waitpid(child, 0)[1] == 0
            await write
            assert np.array_equal(await remote.read(), pattern(8 * MIB, seed))
        await (await endpoint.connect(*listener.urls)).close()
        await connection.send(b"bye")


@pytest.mark.one_loop
async def test_a_forked_child_does_the_parent_no_harm(url):
    with spawn(serve, url) as peer, spawn(fork_in_flight, await peer.hear()) as program:
        assert await program.exit_status() == 0


async def serve_without_process_vm_readv(url):
    """Has the kernel refuse the call, as a container's seccomp profile does."""
    call = {"x86_64": 310, "aarch64": 270}[os.uname().machine]
    steps = [(0x20, 0, 0, 0), (0x15, 0, 1, call), (6, 0, 0, 0x50001), (6, 0, 0, 0x7FFF0000)]
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *step) for step in steps))
    prctl, number = ctypes.CDLL(None).prctl, ctypes.c_ulong
    assert prctl(38, number(1), number(0), number(0), number(0)) == 0  # no new privileges
    assert prctl(22, number(2), struct.pack("HP", len(steps), ctypes.addressof(code))) == 0
    await serve(url)


@pytest.mark.one_loop
async def test_shm_falls_back_to_its_ring_and_says_so():
    with spawn(serve_without_process_vm_readv, shm_url()) as peer:
        async with rdma.Endpoint() as endpoint:
            connection = await endpoint.connect(await peer.hear())
            remote = await connection.region("memory")
            await remote.write(pattern(8 * MIB))
            assert np.array_equal(await remote.read(), pattern(8 * MIB))
            await connection.send(b"detail")
            assert "shared ring" in await peer.hear()
            await connection.send(b"bye")


def holdings():
    time.sleep(0.2)  # the kernel lists a thread for a moment after it has been joined
    process = psutil.Process()
    maps = sum("aiotbrdma" in m.path and "memfd" in m.path for m in process.memory_maps(False))
    return {"fds": process.num_fds(), "threads": process.num_threads(), "maps": maps}


async def churn(url):
    resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))
    data = pattern(100_000)

    async def rounds(count):
        async with rdma.Endpoint() as server, rdma.Endpoint() as client:
            server.register(np.zeros_like(data), "memory", access="w")
            listener = await server.listen(url)
            for number in range(count):
                connection = await client.connect(*listener.urls)
                accepted = await listener.accept()
                await (await connection.region("memory")).write(data)
                connection.abort() if number % 3 else await connection.close()
                await accepted.wait_closed()
                cancelled = asyncio.create_task(client.connect(shm_url()))
                for _ in range(number % 8):
                    await asyncio.sleep(0)
                cancelled.cancel()
                await asyncio.wait([cancelled])
            return psutil.Process().memory_info().rss

    warm, before = await rounds(200), holdings()
    growth = await rounds(1000) - warm
    for _ in range(100):
        await rounds(1)
    assert threading.active_count() == 1
    return [before, holdings(), growth]


@pytest.mark.one_loop
@pytest.mark.slow
async def test_1000_connections_leave_nothing_behind(url):
    with spawn(churn, url) as program:
        before, after, growth = await program.hear()
    assert after == before
    assert growth < 16 * MIB
