"""Programs on two hosts that have the stand-in's streams."""

import signal

import pytest

from support import MIB, pattern
from support.relays import ask, connected, hosts_on_streams, until, working
from support.streams import GENERATIONS

pytestmark = pytest.mark.one_loop


def has_streams(count):
    return lambda rails: working(rails) == ["tb"] * count + ["tcp"]


def opens(hosts):
    return [stream.counts().opens for stream in hosts.streams]


async def writes_on_streams(hosts, program):
    before = hosts.links[0].bytes_sent()
    assert await ask(program, "write") == 8 * MIB
    return hosts.links[0].bytes_sent() - before < MIB


@pytest.mark.parametrize("generation", GENERATIONS.values(), ids=GENERATIONS)
@pytest.mark.slow
async def test_programs_and_relays_come_and_go_and_no_stream_is_reopened(tmp_path, generation):
    with hosts_on_streams(tmp_path, generation=generation) as hosts:
        await hosts.start_relays()
        first = await connected(hosts, 0, 1)
        await until(first, has_streams(2))
        hosts.kill_relay(0)
        assert await writes_on_streams(hosts, first)
        await hosts.start_relays(0)

        second = await connected(hosts, 1, 0, True)
        await until(second, has_streams(2))
        for program in (first, second):
            await ask(program, "start")
        for program in (first, second):
            await until(program, has_streams(1))

        # They die in the middle of a write, and leave torn frames to the next borrower.
        first.kill()
        second.kill()
        third = await connected(hosts, 0, 1, True, port=7000)
        await until(third, has_streams(2), busy=True)
        assert await writes_on_streams(hosts, third)
        assert opens(hosts) == [2, 2]


@pytest.mark.slow
async def test_commands_in_a_row_open_each_stream_once_with_no_relay(tmp_path):
    (tmp_path / "served").mkdir()
    (tmp_path / "served" / "model").write_bytes(pattern(16 * MIB))
    with hosts_on_streams(tmp_path) as hosts:
        for number in range(4):
            serve = hosts.command(1, "serve", tmp_path / "served")
            copy = hosts.command(0, "cp", "10.77.0.2:model", tmp_path / f"copy{number}")
            assert await copy.exit_status() == 0
            serve.kill()
            serve.wait()
        assert hosts.links[0].bytes_sent(1) < 8 * MIB
        assert opens(hosts) == [2, 2]


@pytest.mark.slow
async def test_a_borrower_that_is_stopped_keeps_its_streams_and_delays_no_one(tmp_path):
    with hosts_on_streams(tmp_path) as hosts:
        hosts.links[0].shape(500)
        await hosts.start_relays()
        first = await connected(hosts, 0, 1)
        await until(first, has_streams(2))
        first.send_signal(signal.SIGSTOP)
        second = await connected(hosts, 0, 1, port=7000)
        assert await ask(second, "write") == 8 * MIB
        first.send_signal(signal.SIGCONT)
        assert await ask(first, "write") == 8 * MIB
        first.kill()
        await until(second, has_streams(2), busy=True)
        assert opens(hosts) == [2, 2]


@pytest.mark.slow
async def test_a_replug_opens_that_stream_once_more(tmp_path):
    with hosts_on_streams(tmp_path) as hosts:
        await hosts.start_relays()
        program = await connected(hosts, 0, 1)
        await until(program, has_streams(2))
        hosts.streams[0].plug(False)
        assert await ask(program, "write") == 8 * MIB
        await until(program, has_streams(1))
        hosts.streams[0].plug(True)
        await until(program, has_streams(2))
        assert await writes_on_streams(hosts, program)
        assert opens(hosts) == [4, 2]
