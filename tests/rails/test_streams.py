"""tb:// rails, on the stand-in for each generation of the driver."""

import asyncio
import contextlib
import errno
import os
import select
import subprocess
import sys
import threading
import tty

import numpy as np
import psutil
import pytest

import aiotbrdma as rdma
from aiotbrdma._devices import holder_of_lock
from aiotbrdma._rails.streams.packets import Packet, Scanner
from aiotbrdma.testing import Cable

from support import MIB, SECRET, eventually, expose, pattern, stays_pending
from support.load import run_load
from support.pairs import ANY_PORT, pair_on
from support.processes import spawn, tell
from support.stream_pairs import alone, beside_tcp, every_generation, move_until_carried, states
from support.streams import stand_in
from support.topology import Host

pytestmark = pytest.mark.one_loop


def test_the_stand_in_notices_a_write_before_the_peer_has_opened():
    with stand_in(early_data=1, lone_closes=1) as (stream,):
        with stream.paths[0].open("r+b", 0) as file:
            file.write(b"x")
        assert stream.counts().early_writes == 2


def test_the_stand_in_fails_a_test_for_a_close_that_nobody_receives():
    with pytest.raises(AssertionError, match="1 CLOSE frames"), stand_in() as (stream,):
        stream.paths[0].open("r+b", 0).close()


async def test_with_no_way_to_confirm_it_refuses_and_explains():
    with stand_in() as (stream,):
        async with rdma.Endpoint() as client:
            with pytest.raises(rdma.ConnectError, match=r"hang the cable.*peer_open=1"):
                await client.connect(stream.client_url)
        assert stream.counts().opens == 0


async def test_nothing_is_written_until_the_peer_listens_however_slow_the_other_rail():
    with stand_in(2) as streams:
        async with rdma.Endpoint() as server, rdma.Endpoint() as client:
            listener = await server.listen(ANY_PORT, streams[0].server_url)
            with Cable(listener.urls[0]) as cable:
                cable.slow(5000)
                connection = await client.connect(cable.url, *(s.client_url for s in streams))
                await eventually(lambda: "listens on 1 of the 2" in connection.rails[2].detail)
                assert [stream.counts().frames for stream in streams] == [0, 0]
                await server.listen(ANY_PORT, streams[1].server_url)
                await eventually(lambda: states(connection) == ["up"] * 3)
                await connection.close()


@every_generation
@pytest.mark.parametrize("encrypt", [False, True])
async def test_damaged_and_lost_frames_are_mended_without_reopening(generation, encrypt):
    with stand_in(generation=generation) as (stream,):
        async with alone(stream, encrypt=encrypt) as pair:
            stream.set(damage=300, loss=500)
            await run_load(
                pair.server, pair.to_client, pair.to_server, lambda: stream.counts().lost > 20
            )
            assert stream.counts().opens == 2


@every_generation
@pytest.mark.parametrize("harm", ["damage", "loss"])
@pytest.mark.parametrize("encrypt", [False, True])
@pytest.mark.slow
async def test_a_lone_operation_survives_harm_to_its_last_frame(generation, harm, encrypt):
    with stand_in(generation=generation) as (stream,):
        async with alone(stream, encrypt=encrypt) as pair:
            memory = np.zeros(20_000, np.uint8)
            remote = expose(pair, memory)
            stream.set(**{harm: 12})
            for seed, size in enumerate([1, 5000, 20_000] * 6):
                await remote[:size].write(pattern(size, seed))
                assert np.array_equal(await remote[:size].read(), pattern(size, seed))


@pytest.mark.slow
async def test_the_handshake_on_a_stream_survives_harm_and_needs_the_secret():
    with stand_in(damage=6, loss=12) as (stream,):
        async with rdma.Endpoint() as server:
            await server.listen(stream.server_url)
            async with rdma.Endpoint(secret=SECRET + "!") as client:
                with pytest.raises(rdma.AuthenticationError):
                    await client.connect(stream.client_url + "?peer_open=1")
            async with rdma.Endpoint() as client:
                for _ in range(4):
                    await (await client.connect(stream.client_url + "?peer_open=1")).close()
            assert stream.counts().damaged


@every_generation
async def test_one_connection_after_another_reopens_nothing(generation):
    with stand_in(generation=generation) as (stream,):
        async with rdma.Endpoint() as server, rdma.Endpoint() as client:
            listener = await server.listen(stream.server_url)
            for ending in ("close", "abort", "close"):
                connection = await client.connect(stream.client_url + "?peer_open=1")
                await connection.send(ending.encode())
                assert await (await listener.accept()).recv() == ending.encode()
                await connection.close() if ending == "close" else connection.abort()
        async with alone(stream) as pair:
            await move_until_carried(pair, 0)
        assert stream.counts().opens == 2


async def visit(urls, number):
    async with rdma.Endpoint() as client:
        connection = await client.connect(*urls)
        await eventually(lambda: states(connection) == ["up"] * len(urls))
        remote = await connection.region("memory")
        await remote.write(pattern(4 * MIB, number))
        tell("written")
        while number == 1:
            await remote.write(pattern(4 * MIB, number))


@every_generation
@pytest.mark.slow
async def test_peers_come_and_go_and_die_and_leave_their_bytes_behind(generation):
    memory = np.zeros(4 * MIB, np.uint8)
    with stand_in(generation=generation, stale=True, close_ms=500) as (stream,):
        async with rdma.Endpoint(peer_timeout=1) as server:
            server.register(memory, "memory", access="w")
            listener = await server.listen(ANY_PORT, stream.server_url)
            for number in range(3):
                with spawn(visit, [listener.urls[0], stream.client_url], number) as visitor:
                    await visitor.hear()
                    visitor.kill() if number == 1 else await visitor.exit_status()
                    await (await listener.accept()).wait_closed()
            assert np.array_equal(memory, pattern(4 * MIB, 2))
        assert stream.counts().opens == 2


@every_generation
async def test_an_unplugged_cable_rejoins_beside_another_rail(generation):
    with stand_in(2, generation=generation) as streams:
        async with beside_tcp(*streams) as pair:
            for _ in range(2):
                moving = asyncio.create_task(move_until_carried(pair, 0, 8 * MIB))
                await asyncio.sleep(0.01)
                streams[1].plug(False)
                await moving
                await eventually(lambda: "unplugged" in pair.to_server.rails[2].detail)
                assert states(pair.to_server) == ["up", "up", "down"]
                streams[1].plug(True)
                await move_until_carried(pair, 2)
            assert streams[0].counts().opens == 2


@pytest.mark.parametrize("asleep", [0, 1])
@pytest.mark.parametrize("alike", [1, 2])
async def test_an_end_that_slept_through_a_replug_is_opened_anew(asleep, alike):
    with stand_in(alike) as (stream, *others):
        async with beside_tcp(stream, *others) as pair:
            await move_until_carried(pair, 1)
        keeper = psutil.Process(int(holder_of_lock(stream.paths[asleep])))
        await eventually(lambda: len(keeper.net_connections("unix")) == 1)  # no borrower is left
        keeper.suspend()
        try:
            stream.plug(False)
            await eventually(lambda: stream.counts().users == 1)
            stream.plug(True)
        finally:
            keeper.resume()
        async with beside_tcp(stream, *others) as pair:
            await move_until_carried(pair, 1)
        assert [each.counts().opens for each in (stream, *others)] == [4, 2][:alike]


async def test_a_close_that_blocks_stalls_neither_the_loop_nor_other_rails():
    with stand_in(close_ms=3000) as (stream,):
        async with beside_tcp(stream) as pair:
            stream.plug(False)
            await eventually(lambda: states(pair.to_server)[1] == "down")
            await move_until_carried(pair, 0)
            assert stream.counts().users == 2  # both closes are still in progress


async def test_a_vouched_rail_is_not_redialled():
    with stand_in() as (stream,):
        async with alone(stream, peer_timeout=1) as pair:
            stream.plug(False)
            # An end that missed the unplugging would go on probing.
            await eventually(lambda: states(pair.to_server) == states(pair.to_client) == ["down"])
            stream.plug(True)
            frames = stream.counts().frames
            with pytest.raises(rdma.PeerLostError):
                await pair.to_server.send(b"")
            assert stream.counts().frames == frames


async def silence_between_heartbeats(stream):
    """Returns the frames so far. One still on its way would be answered, and earn more probes."""
    while True:
        frames = stream.counts().frames
        await asyncio.sleep(0.1)
        if stream.set(loss=1).frames == frames:
            return frames
        stream.set(loss=0)


@pytest.mark.slow
async def test_a_silent_stream_gets_only_a_few_probes():
    with stand_in() as (stream,):
        async with alone(stream) as pair:
            frames = await silence_between_heartbeats(stream)
            send = pair.to_server.send(b"")
            assert await stays_pending(send, 5)
            assert stream.counts().frames - frames <= 16
            send.cancel()


@pytest.mark.slow
async def test_a_lone_stream_may_stay_silent_for_most_of_peer_timeout():
    with stand_in() as (stream,):
        async with alone(stream, peer_timeout=6) as pair:
            stream.set(loss=1)
            send = pair.to_server.send(b"late")
            assert await stays_pending(send, 3.5)
            stream.set(loss=0)
            assert await pair.to_client.recv() == b"late"


async def test_a_stream_that_fell_silent_is_taken_up_again():
    with stand_in() as (stream,):
        async with beside_tcp(stream) as pair:
            stream.set(loss=1)
            await eventually(lambda: states(pair.to_server)[1] == "down")
            stream.set(loss=0)
            await move_until_carried(pair, 1)


async def test_a_busy_poll_stream_works_without_epoll():
    with stand_in(generation=73, busy_poll=True) as (stream,):
        async with alone(stream) as pair:
            await move_until_carried(pair, 0)


async def test_large_writes_fill_their_frames():
    with stand_in() as (stream,):
        async with alone(stream) as pair:
            await expose(pair, np.zeros(32 * MIB, np.uint8)).write(pattern(32 * MIB))
            assert stream.counts().frames < 1.15 * pair.to_server.rails[0].bytes_sent / 4096


async def hold(url):
    async with rdma.Endpoint() as endpoint:
        await endpoint.listen(url)
        listing = (
            "import os; print([os.path.realpath(e.path) for e in os.scandir('/proc/self/fd')])"
        )
        inherited = subprocess.check_output(
            [sys.executable, "-c", listing], close_fds=False, text=True
        )
        if not (child := os.fork()):
            os._exit(any(os.path.realpath(e.path) == url[5:] for e in os.scandir("/proc/self/fd")))
        tell([url[5:] in inherited, os.waitpid(child, 0)[1]])
        await asyncio.Event().wait()


async def test_a_stream_has_one_holder_who_is_named_and_leaks_it_to_no_child():
    with stand_in() as (stream,), spawn(hold, stream.server_url) as holder:
        assert await holder.hear() == [False, 0]
        async with rdma.Endpoint() as endpoint:
            with pytest.raises(OSError, match=f"lent to process {holder.pid} \\(python"):
                await endpoint.listen(stream.server_url)


async def serve_by_name(url):
    async with rdma.Endpoint() as endpoint:
        endpoint.register(np.zeros(4 * MIB, np.uint8), "memory", access="w")
        tell((await endpoint.listen(ANY_PORT, url)).urls[0])
        await asyncio.Event().wait()


async def test_names_find_the_stream_and_its_cable_under_any_number(tmp_path, monkeypatch):
    here, there = Host(tmp_path / "here"), Host(tmp_path / "there")
    for host, ours, theirs in ((here, "A", "B"), (there, "B", "A")):
        for number in (0, 1):
            host.add_controller(number, f"{ours}{number}")
            host.add_cable(f"{number}-2", f"{theirs}{number}")
    for name, value in here.environment.items():
        monkeypatch.setenv(name, value)
    with stand_in(3) as (left, right, replugged):
        for end, host in enumerate((here, there)):
            host.add_stream("0-2.1", "left", end, device=left.paths[end])
            host.add_stream("1-2.1", "right", 1 - end, device=right.paths[end])
        with spawn(serve_by_name, "tb://left", env=there.environment) as server:
            async with rdma.Endpoint() as client:
                connection = await client.connect(await server.hear(), "tb://left", "tb://right")
                await eventually(lambda: "listens on 0 of" in connection.rails[2].detail)
                await eventually(lambda: states(connection) == ["up", "up", "down"])
                for end, host in enumerate((here, there)):
                    host.remove_stream("0-2.1", "left", end)
                    host.add_stream("0-2.1", "left", 7, device=replugged.paths[end])
                left.plug(False)
                await eventually(
                    lambda: replugged.counts().frames and states(connection)[1] == "up"
                )
                await connection.close()
        assert right.counts().frames == 0


async def test_a_wrong_name_or_path_is_explained(tmp_path, monkeypatch):
    host = Host(tmp_path)
    host.add_stream("0-2.1", "data", 0)
    host.add_stream("1-2.1", "data", 1)
    (tmp_path / "notes").write_text("precious")
    monkeypatch.setenv("AIOTBRDMA_CONFIGFS", str(host.configfs))
    async with rdma.Endpoint() as endpoint:
        for url, number, advice in [
            ("tb://dta", errno.ENOENT, "there is: data"),
            ("tb://data", errno.ENOTUNIQ, "tb://0-2.1/data or tb://1-2.1/data"),
            (f"tb://{tmp_path}/nothing", errno.ENOENT, "there is no"),
            (f"tb://{tmp_path}/notes", errno.ENOTTY, "not a stream"),
        ]:
            with pytest.raises(OSError, match=advice) as caught:
                await endpoint.listen(url)
            assert caught.value.errno == number


@contextlib.contextmanager
def joined_terminals():
    (first, first_end), (second, second_end) = os.openpty(), os.openpty()
    stopping = threading.Event()

    def relay(source, sink):
        os.set_blocking(sink, False)
        data = b""
        while not stopping.is_set():
            if any(select.select([source] * (not data), [sink] * bool(data), [], 0.05)):
                with contextlib.suppress(BlockingIOError):
                    data = data[os.write(sink, data) :] if data else os.read(source, 65536)

    relays = [
        threading.Thread(target=relay, args=way) for way in ((first, second), (second, first))
    ]
    for end, thread in zip((first_end, second_end), relays, strict=True):
        tty.setraw(end)
        thread.start()
    try:
        yield [f"tb://{os.ttyname(end)}" for end in (first_end, second_end)]
    finally:
        stopping.set()
        for thread in relays:
            thread.join()
        for fd in (first, first_end, second, second_end):
            os.close(fd)


async def test_a_raw_terminal_will_do():
    with joined_terminals() as (ours, theirs):
        async with pair_on(ours, dial=lambda _: [theirs + "?peer_open=1"]) as pair:
            await move_until_carried(pair, 0)


def test_packets_are_found_among_any_bytes():
    packets = [Packet(bytes([step]) * 8, step, pattern(40 * step).tobytes()) for step in range(4)]
    first, second, third, fourth = (packet.encode() for packet in packets)
    stream = b"\x89TBR" + first + second[:-1] + b"?" + first[:20] + b"junk" * 9 + third + fourth
    for size in (1, 7, 1000):
        scanner = Scanner()
        found = [
            p for at in range(0, len(stream), size) for p in scanner.feed(stream[at : at + size])
        ]
        assert found == [packets[0], packets[2], packets[3]]
