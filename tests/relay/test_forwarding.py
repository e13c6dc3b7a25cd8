"""Reaching hosts beyond the neighbours, on lines and rings of network namespaces."""

import asyncio
import filecmp
import signal

import pytest

from support import MIB, pattern
from support.relays import ask, client, connected, hosts_in_line, server, until, working

pytestmark = pytest.mark.one_loop

BOTH_WAYS = ["box0 > box1 > box2", "box0 > box3 > box2"]


@pytest.fixture
async def ring():
    with hosts_in_line(4, ring=True) as hosts:
        await hosts.start_relays()
        yield hosts


def in_reserve(rails):
    return [r["detail"] for r in rails if r["state"] == "up" and "in reserve" in r["detail"]]


async def test_the_opposite_host_is_reached_both_ways_round_and_a_neighbour_directly(ring):
    opposite, neighbour = await connected(ring, 0, 2), await connected(ring, 0, 1)
    rails = await until(opposite, lambda rails: working(rails) == BOTH_WAYS)
    assert [rail["kind"] for rail in rails] == ["relay"] * 2
    assert await ask(opposite, "write") == 8 * MIB
    assert all(rail["bytes_sent"] > MIB for rail in await ask(opposite, "rails"))

    rails = await until(neighbour, lambda rails: len(rails) == 2 and working(rails) == ["tcp"])
    assert in_reserve(rails) == ["box0 > box3 > box2 > box1, in reserve"]

    for name in ("10.77.1.2", "10.77.2.1:7471", "BOX2.local"):
        other = ring.spawn(0, client, name)
        assert await other.hear() == "connected"


@pytest.mark.slow
async def test_each_cable_and_each_relay_may_fail_in_turn(ring):
    opposite, neighbour = await connected(ring, 0, 2), await connected(ring, 0, 1)

    async def both_work():
        assert [await ask(opposite, "write"), await ask(neighbour, "write")] == [8 * MIB] * 2

    for link in ring.links:
        link.cut()
        await both_work()
        rails = await until(opposite, lambda rails: len(working(rails)) == 1)
        link.mend()
        await until(opposite, lambda rails: working(rails) == BOTH_WAYS)
    assert [rail["state"] for rail in rails].count("down") == 1
    for at in range(4):
        ring.kill_relay(at)
        await both_work()
        await ring.start_relays(at)
        urls = [f"relay://box2:7471?via=box0,box{between},box2" for between in (1, 3)]
        await until(opposite, lambda rails: sorted(r["url"] for r in rails) == urls)  # noqa: B023
    await until(neighbour, lambda rails: working(rails) == ["tcp"] and in_reserve(rails))


@pytest.mark.slow
async def test_a_relay_that_is_frozen_counts_as_dead_until_it_goes_on(ring):
    program = await connected(ring, 0, 2)
    ring.relays[0].send_signal(signal.SIGSTOP)
    assert await ask(program, "write") == 8 * MIB
    assert f"process {ring.relays[0].pid}, does not answer" in await refusal(ring, "box2")
    ring.relays[0].send_signal(signal.SIGCONT)
    await until(program, lambda rails: all("via=box0" in rail["url"] for rail in rails))
    assert working(await ask(await connected(ring, 0, 0), "rails")) == ["shm"]


@pytest.mark.slow
async def test_with_no_path_left_the_error_names_the_link():
    with hosts_in_line(3) as line:
        await line.start_relays()
        assert await line.spawn(2, server).hear() == "listening"
        program = line.spawn(0, client, "box2", 3)
        assert await program.hear() == "connected"
        assert "no host box9, only box0, box1, box2" in await refusal(line, "box9")
        assert "no aiotbrdma program listens on port 9 of box2" in await refusal(line, "box2:9")
        line.links[1].cut()
        assert "the link between box1 and box2 is down" in await ask(program, "write")
        assert "the link between box1 and box2 is down" in await refusal(line, "box2")


async def refusal(hosts, name):
    return await hosts.spawn(0, client, name, 1, 1).hear()


async def test_with_no_relay_the_errors_name_the_link_and_the_relay():
    with hosts_in_line(3) as line:
        assert await line.spawn(1, server).hear() == "listening"
        program = line.spawn(0, client, "10.77.0.2", 1)
        assert await program.hear() == "connected"
        assert "`aiotbrdma relay`" in await refusal(line, "10.77.1.2")
        line.links[0].cut()
        assert "the link rail0 is down" in await ask(program, "write")


@pytest.mark.slow
async def test_relays_may_start_and_stop_under_a_program_and_outrank_slow_ethernet():
    with hosts_in_line(4, ring=True) as ring:
        addresses = ring.net.add_switch(20)
        assert await ring.spawn(2, server).hear() == "listening"
        program = ring.spawn(0, client, addresses[2])
        assert await program.hear() == "connected"
        await ring.start_relays()
        await until(program, lambda rails: working(rails) == BOTH_WAYS)
        shares = []
        # The relays load each link once to measure it, and may still be at that.
        while not shares or shares[-1] >= 1 / 100:
            assert len(shares) < 4, shares
            before = ring.net.bytes_on_switch()
            written = await ask(program, "load", 1)
            shares.append((ring.net.bytes_on_switch() - before) / written)
        assert await ring.stop_relays() == [-signal.SIGTERM] * 4
        await until(program, lambda rails: working(rails) == ["tcp"])


async def test_cp_and_encryption_go_through_encrypting_relays(tmp_path):
    (tmp_path / "served").mkdir()
    (tmp_path / "served" / "model").write_bytes(pattern(9 * MIB))
    with hosts_in_line(3) as line:
        await line.start_relays(options=["--encrypt"])
        line.command(2, "serve", tmp_path / "served", "--port", 7000)
        copy = line.command(0, "cp", "--port", 7000, "box2:model", tmp_path)
        assert await copy.exit_status() == 0
        assert filecmp.cmp(tmp_path / "model", tmp_path / "served" / "model", shallow=False)
        program = await connected(line, 0, 2, True)
        assert working(await ask(program, "rails")) == ["box0 > box1 > box2, encrypted"]
        assert await ask(program, "write") == 8 * MIB


@pytest.mark.slow
async def test_a_program_that_is_stopped_holds_up_no_other():
    with hosts_in_line(3, 0) as line:
        await line.start_relays()
        stopped = line.spawn(2, server, 7000)
        assert await stopped.hear() == "listening"
        waiting = [line.spawn(0, client, "box2:7000", 60) for _ in range(2)]
        assert [await program.hear() for program in waiting] == ["connected"] * 2
        other = await connected(line, 0, 2)
        loads = [asyncio.ensure_future(ask(program, "load", 1)) for program in waiting]
        await asyncio.sleep(0.3)
        stopped.send_signal(signal.SIGSTOP)
        assert await ask(other, "load", 1) >= 8 * MIB
        assert not any(load.done() for load in loads)
        stopped.send_signal(signal.SIGCONT)
        assert all(count >= 8 * MIB for count in await asyncio.gather(*loads))


@pytest.mark.slow
async def test_a_ring_of_eight():
    with hosts_in_line(8, ring=True) as ring:
        await ring.start_relays()
        program = await connected(ring, 0, 4)
        await until(program, lambda rails: len(working(rails)) == 2)
        for link in (ring.links[2], ring.links[7]):
            link.cut()
            assert await ask(program, "write") == 8 * MIB
            link.mend()
            await until(program, lambda rails: len(working(rails)) == 2)
