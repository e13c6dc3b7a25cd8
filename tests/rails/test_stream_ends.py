"""When streams are opened, lent and closed, with real processes on the stand-in."""

import asyncio
import contextlib
import os
import random
import signal
import socket
import subprocess
import threading
import time
from pathlib import Path

import numpy as np
import psutil
import pytest

import aiotbrdma as rdma
from aiotbrdma._devices import close_stream, keeper_address

from support import MIB, eventually, expose, pattern, stays_pending
from support.pairs import ANY_PORT
from support.processes import python, spawn, tell
from support.stream_pairs import alone, beside_tcp, every_generation, move_until_carried, states
from support.streams import GENERATIONS, stand_in

pytestmark = pytest.mark.one_loop


@every_generation
async def test_an_idle_listener_leaves_the_stream_to_a_job_beside_it(generation):
    with stand_in(generation=generation) as (stream,):
        async with rdma.Endpoint() as idle, rdma.Endpoint() as client:
            listener = await idle.listen(ANY_PORT, stream.server_url)
            assert stream.counts().opens == 0
            async with beside_tcp(stream) as job:
                await move_until_carried(job, 1)
            connection = await client.connect(listener.urls[0], stream.client_url)
            await eventually(lambda: states(connection) == ["up", "up"])
        assert stream.counts().opens == 2


async def keep_loaded(pair, nbytes=4 * MIB, pause=0):
    remote, data = expose(pair, np.zeros(nbytes, np.uint8)), pattern(nbytes)
    while True:
        await remote.write(data)
        await asyncio.sleep(pause)


@contextlib.asynccontextmanager
async def loaded(*arguments):
    task = asyncio.create_task(keep_loaded(*arguments))
    try:
        yield
        assert not task.done()
    finally:
        task.cancel()
        await asyncio.wait([task])


def held(pair):
    return states(pair.to_server).count("up") - 1


async def test_an_idle_borrower_gives_way_and_gets_the_stream_back_when_it_is_busy(caplog):
    with stand_in() as (stream,):
        async with beside_tcp(stream) as first, beside_tcp(stream) as second:
            await eventually(lambda: (held(first), held(second)) == (0, 1))
            assert first.to_server.rails[1].detail.startswith("lent to")
            for busy, idle in [(first, second), (second, first)] * 2:
                await move_until_carried(busy, 1)
                assert (held(busy), held(idle)) == (1, 0)
        assert (stream.counts().opens, caplog.text) == (2, "")


@pytest.mark.slow
async def test_a_busy_borrower_keeps_its_stream_and_a_light_one_does_not():
    with stand_in() as (stream,):
        async with (
            beside_tcp(stream) as light,
            loaded(light, 4096, 0.02),
            beside_tcp(stream) as heavy,
        ):
            await asyncio.sleep(0.6)
            assert (held(light), held(heavy)) == (1, 0)
            async with loaded(heavy):
                await eventually(lambda: held(heavy))
                change = asyncio.ensure_future(anext(heavy.to_server.rail_events()))
                assert await stays_pending(change, 1.5)
                change.cancel()


@pytest.mark.slow
async def test_two_busy_connections_get_a_stream_each():
    with stand_in(2) as streams:
        async with (
            beside_tcp(*streams) as first,
            loaded(first),
            beside_tcp(*streams) as second,
            loaded(second),
        ):
            await eventually(lambda: held(first) == held(second) == 1)
            await asyncio.sleep(1.5)
            assert held(first) == held(second) == 1
        assert [stream.counts().opens for stream in streams] == [2, 2]


async def test_a_connection_never_gives_up_its_only_rail():
    with stand_in() as (stream,):
        async with alone(stream) as lone, beside_tcp(stream) as other, loaded(other):
            await asyncio.sleep(1)
            assert (states(lone.to_server), held(other)) == (["up"], 0)


@every_generation
async def test_when_a_keeper_ends_the_other_follows_and_both_open_once_more(generation):
    with stand_in(generation=generation) as (stream,):
        async with beside_tcp(stream) as pair:
            await move_until_carried(pair, 1)
            with pytest.raises(OSError, match=f"in use by process {os.getpid()}"):
                close_stream(stream.paths[0])
        await eventually(lambda: is_returned(stream))
        keeper_of(stream.paths[0]).kill()
        await eventually(lambda: stream.counts().users == 0)
        async with beside_tcp(stream) as pair:
            await move_until_carried(pair, 1)
        assert stream.counts().opens == 4


def keeper_of(path):
    processes = psutil.process_iter(["cmdline"])
    (keeper,) = [p for p in processes if (p.info["cmdline"] or [""])[-1] == str(path)]
    return keeper


def is_returned(stream):
    files = {file.path for file in psutil.Process().open_files()}
    return files.isdisjoint(map(str, stream.paths))


async def test_a_keeper_ends_with_its_device():
    with stand_in() as (stream,):
        async with beside_tcp(stream):
            keepers = list(map(keeper_of, stream.paths))
    await eventually(lambda: not any(k.is_running() and k.status() != "zombie" for k in keepers))


def borrow_as_nobody(path):
    with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as sock:
        address = keeper_address(Path(path))
        os.setgroups([])
        os.setresgid(65534, 65534, 65534)
        os.setresuid(65534, 65534, 65534)
        sock.connect(address)
        with contextlib.suppress(ConnectionError):
            sock.send(b'{"wish": null}')
            return socket.recv_fds(sock, 100, 1)[1]
    return []


@pytest.mark.skipif(os.geteuid() != 0, reason="needs root, to be another user")
async def test_a_keeper_lends_only_to_those_who_may_open_the_device():
    with stand_in() as (stream,):
        async with beside_tcp(stream):
            pass
        with spawn(borrow_as_nobody, str(stream.paths[0])) as stranger:
            assert await stranger.hear() == []


async def test_a_listener_that_is_told_to_opens_first_beside_another_rail():
    with stand_in() as (stream,):
        async with rdma.Endpoint() as server, rdma.Endpoint() as client:
            await server.listen(ANY_PORT, stream.server_url + "?peer_open=1")
            assert stream.counts().users == 1
            await (await client.connect(stream.client_url + "?peer_open=1")).close()


async def test_a_dialler_that_vouches_still_asks_if_it_can():
    with stand_in() as (stream,):
        async with rdma.Endpoint() as server, rdma.Endpoint() as client:
            listener = await server.listen(ANY_PORT, stream.server_url)
            connection = await client.connect(listener.urls[0], stream.client_url + "?peer_open=1")
            await eventually(lambda: states(connection) == ["up", "up"])


async def listen_and_be_busy(url):
    async with rdma.Endpoint() as endpoint:
        listener = await endpoint.listen(ANY_PORT, url)
        tell(listener.urls[0])
        await (await listener.accept()).recv()
        tell("busy")
        time.sleep(60)


@every_generation
async def test_a_listener_with_a_busy_loop_follows_a_close_in_time(generation):
    with (
        stand_in(generation=generation) as (stream,),
        spawn(listen_and_be_busy, stream.server_url) as server,
    ):
        async with rdma.Endpoint() as client:
            connection = await client.connect(await server.hear(), stream.client_url)
            await eventually(lambda: states(connection) == ["up", "up"])
            await connection.send(b"")
            await server.hear()
        await eventually(lambda: is_returned(stream))
        await asyncio.to_thread(close_stream, stream.paths[0])
        await eventually(lambda: stream.counts().users == 0)


@pytest.mark.parametrize("generation", [73, 74])
async def test_an_endpoint_that_is_cancelled_at_any_moment_keeps_no_descriptor(generation):
    async def visit(urls):
        async with rdma.Endpoint() as client:
            await client.connect(*urls)
            await asyncio.Event().wait()

    with stand_in(generation=generation) as (stream,):
        for delay in (0, 0.002, 0.004, 0.006, 0.008, 0.011, 0.015, 0.02, 0.05):
            async with rdma.Endpoint() as server:
                listener = await server.listen(ANY_PORT, stream.server_url)
                task = asyncio.create_task(visit([listener.urls[0], stream.client_url]))
                await asyncio.sleep(delay)
                task.cancel()
                await asyncio.wait([task])
            await eventually(lambda: is_returned(stream))
        async with beside_tcp(stream) as pair:
            await move_until_carried(pair, 1)
        assert stream.counts().opens == 2


async def test_a_listen_that_is_cancelled_while_it_opens_keeps_no_descriptor():
    with stand_in() as (stream,):
        for delay in (0, 0.0005, 0.001, 0.002, 0.004, 0.008, 0.016, 0.032):
            async with rdma.Endpoint() as server:
                task = asyncio.create_task(server.listen(stream.server_url))
                await asyncio.sleep(delay)
                task.cancel()
                await asyncio.wait([task])
                assert task.cancelled() or not task.exception()
            await eventually(lambda: is_returned(stream))


@pytest.mark.parametrize("side", [0, 1], ids=["dialler", "listener"])
@every_generation
async def test_a_close_that_an_earlier_run_has_left_delays_nobody_for_long(generation, side):
    with stand_in(generation=generation, stale=True, lone_closes=1) as (stream,):
        stream.paths[not side].open("r+b", 0).close()
        async with beside_tcp(stream) as pair:
            await move_until_carried(pair, 1)
        assert stream.counts().opens <= 5


async def test_a_close_that_an_earlier_run_has_left_does_not_fail_a_listener_that_opens_first():
    with stand_in(generation=73, stale=True, lone_closes=3) as (stream,):
        stream.paths[0].open("r+b", 0).close()
        async with rdma.Endpoint() as server, rdma.Endpoint() as client:
            await server.listen(stream.server_url)
            await (await client.connect(stream.client_url + "?peer_open=1")).close()


async def serve_memory(*urls):
    async with rdma.Endpoint(peer_timeout=3) as endpoint:
        endpoint.register(np.zeros((2, 4 * MIB), np.uint8), "memory", access="rw")
        listener = await endpoint.listen(*urls)
        tell(listener.urls[0])
        async for _ in listener:
            pass


@pytest.mark.parametrize("encrypt", [False, True])
async def test_what_is_in_flight_fits_the_ring(encrypt):
    """The stand-in's own ring is twice the driver's default, which the rail must assume."""
    with stand_in(rate=200_000_000) as (stream,):
        async with beside_tcp(stream, encrypt=encrypt) as pair:
            await pair.to_server.remove_rail(pair.to_server.rails[0].url)
            there, here = np.zeros(16 * MIB, np.uint8), np.zeros(16 * MIB, np.uint8)
            remote = expose(pair, there)
            back = pair.to_client.attach(pair.client.register(here, access="r").token)
            for seed in range(3):
                data = pattern(16 * MIB, seed)
                here[:] = data
                small = [remote[at : at + 3000].write(data[at : at + 3000]) for at in range(2000)]
                _, fetched, *_ = await asyncio.gather(remote.write(data), back.read(), *small)
                assert np.array_equal(there, data)
                assert np.array_equal(fetched, data)
        assert 64 < stream.counts().most_queued < 256


async def test_a_copy_that_holds_the_drivers_mutex_stalls_no_other_rail():
    with stand_in() as (stream,):
        async with beside_tcp(stream) as pair:
            remote = expose(pair, np.zeros(32 * MIB, np.uint8))
            counter = expose(pair, np.zeros(1, np.int64), access="a")
            stream.set(hold=True)
            rescue = threading.Timer(20, lambda: stream.set(hold=False))
            rescue.start()
            try:
                writes = [remote.write(pattern(32 * MIB)) for _ in range(4)]
                await eventually(lambda: stream.counts().held)
                for number in range(100):
                    assert await counter[0].fetch_add(1) == number
                    await asyncio.sleep(0.002)
                assert stream.counts().held
            finally:
                rescue.cancel()
                stream.set(hold=False)
            await asyncio.gather(*writes)


@pytest.mark.parametrize("stopped", ["serve", "cp"])
@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT], ids=["SIGTERM", "SIGINT"])
@pytest.mark.slow
async def test_a_command_that_is_stopped_says_goodbye_on_its_stream(tmp_path, stopped, number):
    (tmp_path / "served").mkdir()
    (tmp_path / "served" / "file").write_bytes(pattern(32 * MIB).tobytes())
    with contextlib.ExitStack() as stack:
        (stream,) = stack.enter_context(stand_in(generation=74, rate=4_000_000))

        def command(*words):
            return stack.enter_context(python("-m", "aiotbrdma", *words, stderr=subprocess.PIPE))

        serve = command(
            "serve", tmp_path / "served", "--listen", stream.server_url + "?peer_open=1"
        )
        await asyncio.to_thread(serve.stdout.readline)
        cp = command("cp", "box:file", tmp_path, "--rail", stream.client_url + "?peer_open=1")
        await eventually(lambda: stream.counts().frames > 500)
        victim = serve if stopped == "serve" else cp
        victim.send_signal(number)
        assert await victim.exit_status() == (-number if number == signal.SIGTERM else 1)
        assert "Traceback" not in victim.stderr.read()
        if stopped == "serve":
            assert await cp.exit_status() == 1
            assert "aborted" in cp.stderr.read()
        assert stream.counts().opens == 2


async def keep_writing(*urls):
    async with rdma.Endpoint(peer_timeout=3) as endpoint:
        asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, asyncio.current_task().cancel)
        for seed in range(10**9):
            with contextlib.suppress(rdma.RdmaError):
                async with await endpoint.connect(*urls) as connection:
                    remote = (await connection.region("memory"))[0][: MIB // 2]
                    for step in range(random.Random(seed).choice([1, 100, 10**9])):
                        data = pattern(MIB // 2, seed + step)
                        await remote.write(data)
                        assert np.array_equal(await remote.read(), data)
                        await asyncio.sleep(0.01)


@pytest.mark.slow
@pytest.mark.parametrize("generation", GENERATIONS.values(), ids=GENERATIONS)
async def test_random_faults_break_no_invariant(generation):
    """Nothing but a replug opens the stream again."""
    choices = random.Random(generation)
    seconds = float(os.environ.get("AIOTBRDMA_SOAK_SECONDS", 8))
    with (
        stand_in(generation=generation, close_ms=500, stale=True) as (stream,),
        contextlib.ExitStack() as stack,
    ):
        ends, address, replugs, faults = {}, ANY_PORT, 0, 0

        async def start(name):
            nonlocal address
            if name == "listener":
                ends[name] = stack.enter_context(spawn(serve_memory, address, stream.server_url))
                address = await ends[name].hear()
            else:
                ends[name] = stack.enter_context(spawn(keep_writing, address, stream.client_url))

        async def comes_back():
            before = stream.counts().frames
            await eventually(lambda: stream.counts().frames > before + 200, 90)

        await start("listener")
        await start("dialler")
        await comes_back()
        deadline = time.monotonic() + seconds
        while time.monotonic() < deadline:
            for _ in range(choices.randint(1, 3)):
                fault = choices.choice(["loss", "replug", "stop", "kill"])
                name, pause = choices.choice(list(ends)), choices.choice([0.01, 0.3, 1.5, 6])
                if fault == "loss":
                    stream.set(loss=choices.choice([1, 1, 5]))
                elif fault == "replug":
                    stream.plug(False)
                    await asyncio.sleep(0.5)  # no cable is back sooner
                else:
                    ends[name].send_signal(signal.SIGSTOP if fault == "stop" else signal.SIGKILL)
                await asyncio.sleep(pause * choices.random())
                stream.set(loss=0, plugged=True)
                if fault == "kill":
                    assert await ends[name].exit_status() == -signal.SIGKILL
                    await start(name)
                ends[name].send_signal(signal.SIGCONT)
                faults, replugs = faults + 1, replugs + (fault == "replug")
                await asyncio.sleep(choices.random() / 2)
            await comes_back()
            assert [end.poll() for end in ends.values()] == [None, None]
        print(f"{faults} faults, {replugs} replugs, {stream.counts().opens} opens")
        assert stream.counts().opens <= 2 + 2 * replugs
