"""One address for each host, which any program can use."""

import asyncio
import contextlib
import ipaddress
import os
import select
import socket
import subprocess
import sys
import threading

import pytest

from support import MIB
from support.processes import tell
from support.relays import ask, client, connected, hosts_in_line

pytestmark = pytest.mark.one_loop


@pytest.fixture
async def ring():
    with hosts_in_line(4, ring=True, bare=True) as hosts:
        for host in hosts.net.hosts:
            run(f"ip netns exec {host} sysctl -q net.ipv4.conf.all.rp_filter=1")
        await hosts.start_relays()
        await hosts.until_routed()
        yield hosts


def run(command):
    subprocess.run(command.split(), check=True)


def echo():
    def serve(sock):
        with sock, contextlib.suppress(OSError):
            while data := sock.recv(1 << 16):
                sock.sendall(data)

    with socket.create_server(("", 9000)) as listener:
        tell("listening")
        while True:
            threading.Thread(target=serve, args=(listener.accept()[0],)).start()


def talk(address, flows):
    """Over plain TCP. For each line of input, it has an echo on every flow, and tells how many
    segments it has sent again so far."""
    socks = [socket.create_connection((address, 9000), 20) for _ in range(flows)]
    tell(socks[0].getsockname()[0])
    while True:
        is_asked = select.select([sys.stdin], [], [], 0.01)[0] and sys.stdin.readline()
        for sock in socks:
            sock.sendall(data := os.urandom(1000))
            received = b""
            while len(received) < len(data):
                received += sock.recv(len(data))
            assert received == data
        if is_asked:
            infos = [sock.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, 104) for sock in socks]
            tell(sum(int.from_bytes(info[100:], "little") for info in infos))


def reaches(address):
    try:
        socket.create_connection((address, 9000), 1).close()
    except OSError:
        return False
    return True


async def talker(hosts, at, to, flows=24):
    assert await hosts.spawn(to, echo).hear() == "listening"
    program = hosts.spawn(at, talk, hosts.addresses[to], flows)
    assert await program.hear() == hosts.addresses[at]
    return program


@pytest.mark.slow
async def test_plain_tcp_spreads_both_ways_round_and_outlives_a_cut(ring):
    program = await talker(ring, 0, 2)
    listed = await ring.listed(1)
    assert [(host["name"], host["address"]) for host in listed] == [
        (f"box{at}", ring.addresses[at]) for at in range(4)
    ]
    before = ring.links[0].bytes_sent(0), ring.links[3].bytes_sent(1)
    for _ in range(50):
        await ask(program)
    assert (
        ring.links[0].bytes_sent(0) - before[0] > 50_000 < ring.links[3].bytes_sent(1) - before[1]
    )
    ring.links[1].cut()
    assert await ask(program) >= 0
    link = "box1 [rail1] ==/== [rail1] box2: this link is down"
    findings = await ring.until_drawn(0, "box0 ===== box1 ==/== box2 ===== box3 ===== box0", link)
    assert [f["text"] for f in findings if f["status"] == "problem"] == [link]


@pytest.mark.slow
@pytest.mark.parametrize("harm", ["cut", "silence"])
async def test_plain_tcp_outlives_each_cable_in_turn(ring, harm):
    program = await talker(ring, 0, 2)
    for link in ring.links:
        getattr(link, harm)()
        for _ in range(2):
            await ask(program)
        link.mend()
        await ring.until_drawn(0, "box0 ===== box1 ===== box2 ===== box3 ===== box0")
    assert program.poll() is None


@pytest.mark.slow
async def test_relays_end_and_start_in_any_order_and_no_packet_is_lost(ring):
    program, addresses = await talker(ring, 0, 2), dict(ring.addresses)
    routes = [await ring.output(at, "ip", "route") for at in range(4)]
    for down in ([1], [0, 1], [0, 1, 2, 3]):
        for at in down:
            ring.kill_relay(at)
        for at in down:
            await ring.start_relays(at)
            await ask(program)
        await ring.until_routed()
    # A busy host may delay a few for longer than TCP waits.
    assert await ask(program) < 24
    assert ring.addresses == addresses
    assert [sorted((await ring.output(at, "ip", "route")).split("\n")) for at in range(4)] == [
        sorted(text.split("\n")) for text in routes
    ]


@pytest.mark.slow
async def test_only_the_clusters_addresses_are_forwarded_and_undo_leaves_nothing():
    with hosts_in_line(3) as line:
        looks = [("ip", "route", "show", "table", "main"), ("ip", "rule"), ("ip", "-o", "link")]
        looks += [
            ("ip", "neighbour", "show", "nud", "permanent"),
            ("sysctl", "-ar", r"ipv4.*\.forwarding"),
        ]
        await asyncio.sleep(1.1)  # until the links show as up
        before = [await line.output(1, *look) for look in looks]
        for options in (["--network", "10.172.0.0/16"], []):
            await line.stop_relays()
            await line.start_relays(options=options)
            await line.until_routed()
        assert await line.spawn(2, echo).hear() == "listening"
        run(f"ip -n {line.net.hosts[0]} route add 10.77.1.0/24 via 10.77.0.2")
        run(f"ip -n {line.net.hosts[2]} route add 10.77.0.0/24 via 10.77.1.1")
        assert await line.spawn(0, reaches, line.addresses[2]).hear()
        assert not await line.spawn(0, reaches, "10.77.1.2").hear()
        # The host's owner may forward more.
        run(f"ip netns exec {line.net.hosts[1]} sysctl -q net.ipv4.ip_forward=1")
        async with asyncio.timeout(20):
            while not await line.spawn(0, reaches, "10.77.1.2").hear():
                pass
        run(f"ip netns exec {line.net.hosts[1]} sysctl -q net.ipv4.ip_forward=0")
        while "prohibit" not in await line.output(1, "ip", "rule"):
            await asyncio.sleep(0.1)
        assert await line.command(1, "relay", "--undo").exit_status() == 1
        await line.stop_relays()
        assert await line.command(1, "relay", "--undo").exit_status() == 0
        assert [await line.output(1, *look) for look in looks] == before


@pytest.mark.slow
async def test_clones_get_two_addresses_and_keep_them_through_a_reboot():
    async def boot():
        for at in (0, 1):
            line.relays[at] = line.command(at, "relay", "--name", "clone")
            await asyncio.to_thread(line.relays[at].stdout.readline)
        await line.until_routed()
        return [
            next(host["address"] for host in await line.listed(at) if host["is_this_host"])
            for at in (0, 1)
        ]

    with hosts_in_line(2, bare=True) as line:
        first = await boot()
        assert first[0] != first[1]
        assert await line.spawn(1, echo).hear() == "listening"
        assert await line.spawn(0, reaches, first[1]).hear()
        assert "give each relay its own --name" in await line.spawn(0, client, "clone", 1, 1).hear()
        await line.stop_relays()
        line.links[0].cut()
        for name, reboots in (("clone", True), ("renamed", False), ("renamed", True)):
            if reboots:
                assert await line.command(1, "relay", "--undo").exit_status() == 0
            line.relays[1] = line.command(1, "relay", "--name", name)
            assert first[1] in await asyncio.to_thread(line.relays[1].stdout.readline)
            await line.stop_relays()


@pytest.mark.slow
async def test_a_clash_with_another_network_is_named_and_another_range_helps():
    with hosts_in_line(2) as line:
        run(f"ip -n {line.net.hosts[0]} address add 10.171.3.4/24 dev rail0")
        await line.start_relays(0)
        assert "tbr0" not in await line.output(0, "ip", "link")
        await line.until_drawn(0, "clash with 10.171.3.0/24 on rail0", seconds=0)
        await line.stop_relays()
        await line.start_relays(options=["--network", "10.172.0.0/16"])
        assert ipaddress.ip_address(line.addresses[0]) in ipaddress.ip_network("10.172.0.0/16")
        assert await ask(await connected(line, 0, 1), "write") == 8 * MIB


@pytest.mark.slow
async def test_doctor_suggests_a_range_that_is_free_and_names_a_cable_without_ipv6():
    with hosts_in_line(2, bare=True) as line:
        run(f"ip netns exec {line.net.hosts[0]} sysctl -q net.ipv6.conf.all.disable_ipv6=1")
        run(f"ip -n {line.net.hosts[0]} route add blackhole 10.0.0.0/8")
        await line.start_relays(0)
        findings = await line.until_drawn(0, "no neighbour can be met on rail0", seconds=0)
        assert any("--network 172.29.0.0/16" in finding["fix"] for finding in findings)


async def test_without_the_capability_it_says_so_and_still_names_its_neighbours():
    with hosts_in_line(2) as line:
        relay = sys.executable, "-m", "aiotbrdma", "relay", "--name"
        for at in (0, 1):
            without = "setpriv", "--bounding-set=-net_admin", *relay, f"box{at}"
            line.relays[at] = line.start(at, *without, stderr=subprocess.STDOUT)
        for process in line.relays.values():
            assert "sudo aiotbrdma setup" in await asyncio.to_thread(process.stdout.readline)
        assert await ask(await connected(line, 0, 1), "write") == 8 * MIB
        assert [host["address"] for host in await line.listed(0)] == [None, None]


@pytest.mark.slow
async def test_a_relay_with_another_secret_is_no_neighbour_and_a_second_is_refused():
    with hosts_in_line(2) as hosts:
        hosts.environments[1]["AIOTBRDMA_SECRET"] = "the secret of somebody else"
        await hosts.start_relays()
        await hosts.until_drawn(0, "reaches no other", seconds=0)
        second = hosts.command(0, "relay", stderr=subprocess.PIPE)
        assert await second.exit_status() == 1
        assert (
            f"already runs on this host, as process {hosts.relays[0].pid}" in second.stderr.read()
        )


@pytest.mark.slow
async def test_hosts_keeps_its_block_in_etc_hosts_and_nothing_else(tmp_path):
    (file := tmp_path / "hosts").write_bytes(theirs := b"127.0.0.1 localhost # caf\xe9")
    write = f"mount --bind {file} /etc/hosts && {sys.executable} -m aiotbrdma hosts --write"
    with hosts_in_line(2) as line:
        assert "no relay runs" in await line.output(0, "unshare", "-m", "sh", "-c", write)
        for at in (0, 1):
            await line.start_relays(at)
            await line.until_routed()
            found = await line.output(
                0, "unshare", "-m", "sh", "-c", f"{write}; getent hosts box{at}.tb"
            )
            assert found.split()[-2:] == [line.addresses[at], f"box{at}.tb"]
    assert file.read_bytes().startswith(theirs + b"\n")
    assert file.read_bytes().count(b"box0.tb") == 1
