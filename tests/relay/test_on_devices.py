"""The keepers on the kernel's own stream driver."""

import asyncio

import pytest

from support import MIB, pattern
from support.relays import ask, connected, hosts_in_line, until, working
from support.streams import SIMULATED_CABLE, DriverStream, driver_streams

pytestmark = [
    pytest.mark.one_loop,
    pytest.mark.driver,
    pytest.mark.skipif(not SIMULATED_CABLE.exists(), reason="needs the driver's simulated cable"),
]
# Emulation is slow.
SECONDS = 120


def count_streams(rails):
    return working(rails).count("tb")


async def test_twenty_commands_in_a_row_open_each_stream_once(tmp_path):
    (tmp_path / "served").mkdir()
    (tmp_path / "served" / "model").write_bytes(pattern(4 * MIB))
    with driver_streams(1) as streams, hosts_in_line(2, 1) as hosts:
        before = DriverStream().counts()
        hosts.add_streams(tmp_path, streams)
        await asyncio.to_thread(hosts.command(1, "serve", tmp_path / "served").stdout.readline)
        for number in range(20):
            copy = hosts.command(0, "cp", "10.77.0.2:model", tmp_path / f"copy{number}")
            assert await asyncio.to_thread(copy.wait) == 0
            assert (tmp_path / f"copy{number}").read_bytes() == pattern(4 * MIB).tobytes()
        counts = DriverStream().counts() - before
        print(dict(counts), hosts.links[0].bytes_sent(1))
        assert hosts.links[0].bytes_sent(1) < 20 * MIB
        # Each end has started its rings once.
        assert (counts["starts"], counts["lone_data"], counts["lone_close"]) == (2, 0, 0)


async def test_two_busy_programs_get_a_stream_each_and_killing_them_reopens_nothing(tmp_path):
    with driver_streams(2) as streams, hosts_in_line(2, 20) as hosts:
        before = DriverStream().counts()
        hosts.add_streams(tmp_path, streams)
        await hosts.start_relays()
        first = await connected(hosts, 0, 1, False, (), 60)
        await until(first, lambda rails: count_streams(rails) == 2, SECONDS)
        second = await connected(hosts, 1, 0, False, (), 60)
        for program in (first, second):
            assert await ask(program, "start") == "started"
        for program in (first, second):
            await until(program, lambda rails: count_streams(rails) == 1, SECONDS)
        hosts.kill_relay(0)
        for program in (first, second):
            program.kill()
        await hosts.start_relays(0)
        third = await connected(hosts, 0, 1, False, (), 60, port=7000)
        await until(third, count_streams, SECONDS)
        assert await ask(third, "write") == 8 * MIB
        counts = DriverStream().counts() - before
        print(dict(counts))
        assert (counts["starts"], counts["lone_data"], counts["lone_close"]) == (4, 0, 0)
