"""Relays on the kernel's own stream driver, and on Soft-RoCE."""

import asyncio
import subprocess

import pytest

from support import MIB
from support.relays import ask, connected, hosts_in_line, until, working
from support.streams import SIMULATED_CABLE, DriverStream

pytestmark = [
    pytest.mark.one_loop,
    pytest.mark.driver,
    pytest.mark.skipif(not SIMULATED_CABLE.exists(), reason="needs the driver's simulated cable"),
]
# Emulation is slow.
SECONDS = 120


def has_borrowed(rails):
    return any(r["detail"] == "borrowed from the relay" and r["state"] == "up" for r in rails)


async def test_killing_programs_reopens_nothing(tmp_path):
    stream = DriverStream()
    before = stream.counts()
    with hosts_in_line(2, 1) as hosts:
        hosts.add_streams(tmp_path, [stream])
        await hosts.start_relays()
        first = await connected(hosts, 0, 1)
        await until(first, has_borrowed, SECONDS)
        assert await ask(first, "write") == 8 * MIB
        second = await connected(hosts, 1, 0)
        assert await asyncio.gather(ask(first, "write"), ask(second, "write")) == [8 * MIB] * 2
        first.kill()
        await until(second, has_borrowed, SECONDS)
        print("load", 60, file=second.stdin, flush=True)
        await asyncio.sleep(1)
        second.kill()
        third = await connected(hosts, 0, 1, port=7000)
        await until(third, has_borrowed, SECONDS)
        assert await ask(third, "write") == 8 * MIB
        counts = stream.counts() - before
        print(dict(counts), hosts.links[0].bytes_sent())
        assert hosts.links[0].bytes_sent() < 8 * MIB
        # Each end has started its two rings once.
        assert (counts["starts"], counts["lone_data"], counts["lone_close"]) == (2, 0, 0)
        await hosts.stop_relays()


async def test_a_write_crosses_a_stream_and_then_a_verbs_device(tmp_path):
    def on_host(at, command):
        prefix = ["ip", "netns", "exec", hosts.net.hosts[at]]
        return subprocess.check_output([*prefix, *command.split()], text=True)

    def packets_received():
        words = on_host(2, "rdma statistic show link card2/1").split()
        return int(words[words.index("rcvd_pkts") + 1])

    with hosts_in_line(3, 0) as hosts:
        hosts.links[0].shape(1)
        hosts.add_streams(tmp_path, [DriverStream()])
        try:
            # Under its usual name Soft-RoCE would only be a reserve for TCP.
            for at in (1, 2):
                on_host(at, f"rdma link add card{at} type rxe netdev rail1")
            await hosts.start_relays()
            program = await connected(hosts, 0, 2)
            await until(program, lambda rails: working(rails) == ["box0 > box1 > box2"], SECONDS)
            await hosts.until_drawn(0, "tb://0-1.0/s0", "verbs://card2", seconds=SECONDS)
            by_ip, packets = hosts.links[0].bytes_sent(), packets_received()
            assert await ask(program, "write") == 8 * MIB
            assert hosts.links[0].bytes_sent() - by_ip < MIB
            assert packets_received() - packets >= 8 * MIB / 4096
            await hosts.stop_relays()
        finally:
            for at in (1, 2):
                on_host(at, f"rdma link delete card{at}")
