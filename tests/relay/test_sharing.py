"""Two hosts whose relays have the stand-in's streams."""

import asyncio
import signal

import pytest

from support import MIB
from support.relays import ask, client, connected, hosts_on_streams, server, until, working
from support.streams import GENERATIONS

pytestmark = pytest.mark.one_loop

SHARED = ["box0 > box1"]


def has_borrowed(rails):
    lent = [rail for rail in rails if rail["detail"].startswith("borrowed from the relay")]
    return len(lent) == 2 and working(rails) == ["tb", "tb", "tcp"]


def opens(hosts):
    return [stream.counts().opens for stream in hosts.streams]


async def writes_on_streams(hosts, program):
    before = hosts.links[0].bytes_sent()
    assert await ask(program, "write") == 8 * MIB
    return hosts.links[0].bytes_sent() - before < MIB


@pytest.mark.parametrize(
    "generation",
    [
        pytest.param(number, id=name, marks=[pytest.mark.slow] * (number != 73))
        for name, number in GENERATIONS.items()
    ],
)
async def test_one_connection_borrows_the_streams_and_two_share_them(tmp_path, generation):
    with hosts_on_streams(tmp_path, generation=generation) as hosts:
        await hosts.start_relays()
        first = await connected(hosts, 0, 1)
        await until(first, has_borrowed)
        assert await writes_on_streams(hosts, first)

        load = asyncio.ensure_future(ask(first, "load", 2))
        second = await connected(hosts, 1, 0, True)
        assert await load >= 8 * MIB
        await until(first, lambda rails: working(rails) == SHARED)
        assert await writes_on_streams(hosts, first)
        assert await writes_on_streams(hosts, second)

        # It dies in the middle of a write, and leaves a torn frame to the next borrower.
        first.kill()
        await until(second, has_borrowed)
        print("load", 10, file=second.stdin, flush=True)
        await asyncio.sleep(0.3)
        second.kill()
        third = await connected(hosts, 0, 1, True, port=7000)
        await until(third, has_borrowed)
        assert await writes_on_streams(hosts, third)
        assert opens(hosts) == [2, 2]


@pytest.mark.slow
async def test_a_borrower_that_is_stopped_keeps_its_streams_and_delays_no_one(tmp_path):
    with hosts_on_streams(tmp_path) as hosts:
        hosts.links[0].shape(500)
        await hosts.start_relays()
        first = await connected(hosts, 0, 1)
        await until(first, lambda rails: working(rails).count("tb") == 2)
        first.send_signal(signal.SIGSTOP)
        second = await connected(hosts, 0, 1, port=7000)
        assert await ask(second, "write") == 8 * MIB
        first.send_signal(signal.SIGCONT)
        assert await ask(first, "write") == 8 * MIB
        first.kill()
        await until(second, lambda rails: working(rails).count("tb") == 2)
        assert opens(hosts) == [2, 2]


@pytest.mark.parametrize("urls", ["10.77.0.2", "tcp://10.77.0.2:7471 tb://s0 tb://s1"])
@pytest.mark.slow
async def test_a_relay_takes_streams_over_from_a_program_and_hands_them_back(tmp_path, urls):
    def has_its_own(rails):
        return [(r["state"], r["detail"]) for r in rails if r["kind"] == "tb"] == [("up", "")] * 2

    with hosts_on_streams(tmp_path) as hosts:
        listens = urls.split() if "tb://" in urls else []
        assert await hosts.spawn(1, server, 7471, False, listens).hear() == "listening"
        program = hosts.spawn(0, client, urls)
        assert await program.hear() == "connected"
        await until(program, has_its_own)
        await hosts.start_relays()
        await until(program, has_borrowed)
        hosts.kill_relay(1)
        await hosts.start_relays(1)
        await until(program, has_borrowed)
        assert await writes_on_streams(hosts, program)
        await hosts.stop_relays()
        await until(program, has_its_own)
        assert await ask(program, "write") == 8 * MIB
        program.stdin.close()
        assert await program.exit_status() == 0


@pytest.mark.slow
async def test_the_relays_follow_a_replug(tmp_path):
    with hosts_on_streams(tmp_path, lone_closes=6) as hosts:
        await hosts.start_relays()
        program = await connected(hosts, 0, 1)
        await until(program, has_borrowed)
        hosts.streams[0].plug(False)
        assert await ask(program, "write") == 8 * MIB
        await until(program, lambda rails: working(rails) == ["tb", "tcp"])
        hosts.streams[0].plug(True)
        await until(program, has_borrowed)
        assert await writes_on_streams(hosts, program)
