"""Our own connections to hosts beyond the neighbours, on lines and rings of network namespaces."""

import asyncio
import filecmp
import signal
import subprocess

import pytest

from support import MIB, pattern
from support.relays import ask, client, connected, hosts_in_line, server, until, working

pytestmark = pytest.mark.one_loop

BOTH_WAYS = ["box0 > box1 > box2", "box0 > box3 > box2"]


@pytest.fixture
async def ring():
    with hosts_in_line(4, ring=True) as hosts:
        await hosts.start_relays()
        await hosts.until_routed()
        yield hosts


def in_reserve(rails):
    return [r["detail"] for r in rails if r["state"] == "up" and "in reserve" in r["detail"]]


@pytest.mark.slow
async def test_the_opposite_host_is_reached_both_ways_round_and_a_neighbour_directly(ring):
    opposite, neighbour = await connected(ring, 0, 2), await connected(ring, 0, 1)
    rails = await until(opposite, lambda rails: working(rails) == BOTH_WAYS)
    assert [(r["kind"], "encrypted" in r["detail"]) for r in rails] == [("tcp", True)] * 2
    assert await ask(opposite, "write") == 8 * MIB
    assert all(rail["bytes_sent"] > MIB for rail in await ask(opposite, "rails"))
    # The reads come back both ways round too.
    assert ring.links[1].bytes_sent(1) > MIB < ring.links[2].bytes_sent(0)

    rails = await until(neighbour, lambda rails: len(rails) == 2 and working(rails) == ["tcp"])
    assert in_reserve(rails) == ["box0 > box3 > box2 > box1, in reserve, encrypted"]

    for name in ("10.77.1.2", "10.77.2.1:7471", "BOX2.local", "box2.tb", ring.addresses[2]):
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
    await until(neighbour, in_reserve)
    before = [rail["url"] for rail in await ask(opposite, "rails")]
    for at in range(4):
        ring.kill_relay(at)
        await both_work()
        await ring.start_relays(at)
        rails = await ask(opposite, "rails")
        assert ([rail["url"] for rail in rails], working(rails)) == (before, BOTH_WAYS)
    await until(neighbour, lambda rails: working(rails) == ["tcp"] and in_reserve(rails))


@pytest.mark.slow
async def test_a_relay_that_is_stopped_interrupts_nothing(ring):
    program = await connected(ring, 0, 2, False, (), 30)
    for at in (0, 1):
        ring.relays[at].send_signal(signal.SIGSTOP)
    await asyncio.sleep(11)  # until the others have given their connections up
    assert await ask(program, "write") == 8 * MIB
    assert working(await ask(program, "rails")) == BOTH_WAYS
    assert await ring.spawn(0, client, ring.addresses[2]).hear() == "connected"
    await ring.until_drawn(0, f"process {ring.relays[0].pid}, does not answer")
    await ring.until_drawn(3, "a relay there has stopped")
    ring.relays[0].send_signal(signal.SIGCONT)
    assert working(await ask(await connected(ring, 0, 0), "rails")) == ["shm"]


@pytest.mark.slow
async def test_rails_over_thunderbolt_alone_are_plain_and_never_move_to_ethernet():
    with hosts_in_line(3, bare=True, prefix="thunderbolt") as line:
        line.net.add_switch(20)
        await line.start_relays()
        await line.until_routed()
        program = await connected(line, 0, 2, None)
        await until(program, lambda rails: working(rails) == ["box0 > box1 > box2"])
        rails = {rail["detail"]: rail["url"] for rail in await ask(program, "rails")}
        assert sorted(rails) == ["box0 > box1 > box2", "in reserve, encrypted"]
        line.links[1].cut()
        await until(program, lambda rails: working(rails) == ["tcp"])
        assert await ask(program, "write") == 8 * MIB
        address = rails["box0 > box1 > box2"].removeprefix("tcp://").partition(":")[0]
        for at in (0, 1):
            assert "No route to host" in await line.output(at, "ip", "route", "get", address)


@pytest.mark.slow
async def test_a_host_with_a_cable_and_ethernet_joins_the_two_networks():
    with hosts_in_line(3, bare=True, prefix="thunderbolt") as line:
        for host in line.net.hosts[1:]:
            for change in ("down", "name eth0", "up"):
                name = "eth0" if change == "up" else "thunderbolt1"
                subprocess.run(f"ip -n {host} link set {name} {change}".split(), check=True)
        await line.start_relays()
        await line.until_routed()
        program = await connected(line, 0, 2, None)
        rails = await until(program, lambda rails: len(rails) == 1)
        assert rails[0]["detail"] == "box0 > box1 > box2, encrypted"
        assert await ask(program, "write") == 8 * MIB


def are_two_that_share_no_end(rails):
    """A rail of an earlier map may stay for a moment."""
    ends = {end for rail in rails for end in rail["url"].split("?")}
    return (len(rails), len(working(rails)), len(ends)) == (2, 2, 4)


async def sent_on_each_cable(hosts, program):
    """The bytes that each end sent while the program wrote 8 MiB and read 4 MiB back."""
    before = [link.bytes_sent(end) for link in hosts.links for end in (0, 1)]
    assert await ask(program, "write") == 8 * MIB
    after = [link.bytes_sent(end) for link in hosts.links for end in (0, 1)]
    return [late - early for early, late in zip(before, after, strict=True)]


def is_shared(sent):
    """Each end had a share of the 12 MiB that crossed two hops, and no measurement is counted."""
    return min(sent) > MIB and sum(sent) < 25 * MIB


@pytest.mark.slow
@pytest.mark.parametrize("measured_megabits", [500, 120])
async def test_double_cables_both_carry_to_a_far_host(measured_megabits):
    """Also if one seemed slow when it was measured, as it may on a busy host."""
    with hosts_in_line(3) as line:
        line.net.cable_in_line(500)
        line.links[0].shape(measured_megabits)
        await line.start_relays()
        line.links[0].shape(500)
        program = await connected(line, 0, 2)
        await until(program, are_two_that_share_no_end)
        # The other hosts route by maps of their own, which may be a measurement behind.
        async with asyncio.timeout(20):
            while not is_shared(sent := await sent_on_each_cable(line, program)):
                print(sent)


@pytest.mark.slow
async def test_with_no_path_left_the_error_names_the_link():
    with hosts_in_line(3) as line:
        await line.start_relays()
        await line.until_routed()
        assert await line.spawn(2, server).hear() == "listening"
        program = line.spawn(0, client, "box2", 3)
        assert await program.hear() == "connected"
        assert "no host box9, only box0, box1, box2" in await refusal(line, "box9")
        assert "Is the peer listening there?" in await refusal(line, "box2:9")
        line.links[1].cut()
        assert "the link between box1 and box2 is down" in await ask(program, "write")
        assert "the link between box1 and box2 is down" in await refusal(line, "box2")


async def refusal(hosts, name):
    return await hosts.spawn(0, client, name, 1, 1).hear()


@pytest.mark.slow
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
        assert await ask(program, "write") == 8 * MIB
        assert working(await ask(program, "rails")) == BOTH_WAYS


@pytest.mark.slow
async def test_cp_and_encryption_go_through_encrypting_relays(tmp_path):
    (tmp_path / "served").mkdir()
    (tmp_path / "served" / "model").write_bytes(pattern(9 * MIB))
    with hosts_in_line(3, prefix="thunderbolt") as line:
        await line.start_relays(options=["--encrypt"])
        line.command(2, "serve", tmp_path / "served", "--port", 7000)
        copy = line.command(0, "cp", "--port", 7000, "box2:model", tmp_path)
        assert await copy.exit_status() == 0
        assert filecmp.cmp(tmp_path / "model", tmp_path / "served" / "model", shallow=False)
        program = await connected(line, 0, 2, None)
        rails = await until(program, lambda rails: working(rails) == ["box0 > box1 > box2"])
        assert rails[0]["detail"].endswith("encrypted")
        assert await ask(program, "write") == 8 * MIB


@pytest.mark.slow
async def test_a_ring_of_eight():
    with hosts_in_line(8, ring=True, bare=True) as ring:
        await ring.start_relays()
        program = await connected(ring, 0, 4)
        await until(program, lambda rails: len(working(rails)) == 2)
        for link in (ring.links[2], ring.links[7]):
            link.cut()
            assert await ask(program, "write") == 8 * MIB
            link.mend()
            await until(program, lambda rails: len(working(rails)) == 2)
