"""`listen()` and `connect(HOST)`. All that probes runs in namespaces of the test's own."""

import asyncio
import contextlib
import ipaddress
import logging
import subprocess
import sys

import numpy as np
import pytest

import aiotbrdma as rdma
from aiotbrdma._control.discovery import pairing, rail_lists
from aiotbrdma._control.discovery.interfaces import InterfaceFilter
from aiotbrdma._rails import url as rail_url
from aiotbrdma._rails import verbs_ports
from aiotbrdma.testing import Cable

from support import MIB, eventually, pattern
from support.processes import spawn, tell
from support.streams import stand_in
from support.topology import Host

pytestmark = pytest.mark.one_loop


async def offer_everything():
    async with rdma.Endpoint() as endpoint:
        endpoint.register(np.zeros(16 * MIB, np.uint8), "memory", access="rw")
        await endpoint.listen()
        tell("listening")
        await asyncio.Event().wait()


async def connect_and_report(host):
    """For each number that it reads, it waits for that many rails, loads them, and lists them."""
    warnings = []
    logging.getLogger("aiotbrdma").addFilter(lambda record: warnings.append(record.getMessage()))
    async with rdma.Endpoint() as endpoint:
        connection = await endpoint.connect(host)
        while line := await asyncio.to_thread(sys.stdin.readline):
            await eventually(
                lambda: [rail.state for rail in connection.rails] == ["up"] * int(line)
            )
            await (await connection.region("memory")).write(pattern(16 * MIB))
            tell({"urls": sorted(rail.url for rail in connection.rails), "warnings": warnings})


@contextlib.asynccontextmanager
async def found(hosts, address="10.77.0.2", *, client=0, envs=(None, None), serve=offer_everything):
    with spawn(serve, namespace=hosts.hosts[1], env=envs[1]) as server:
        await server.hear()
        with spawn(
            connect_and_report,
            address,
            namespace=hosts.hosts[client],
            env=envs[0],
            stdin=subprocess.PIPE,
        ) as process:

            def report(count):
                print(count, file=process.stdin, flush=True)
                return process.hear()

            yield report


def ip(host, command):
    subprocess.run(["ip", "-n", host, *command.split()], check=True)


def bound(link):
    return f"{link.url}?interface={link.name}"


@pytest.mark.parametrize("one_subnet", [False, True])
async def test_each_link_gets_one_rail_and_carries_its_share(hosts, one_subnet):
    hosts.join(500, 500, 500, 500, one_subnet=one_subnet)
    async with found(hosts) as report:
        assert await report(4) == {"urls": list(map(bound, hosts.links)), "warnings": []}
    assert all(link.bytes_sent() > 2 * MIB and link.bytes_sent(1) > 1000 for link in hosts.links)


async def test_link_local_addresses_are_enough(hosts):
    hosts.join(500, 500)
    for end, host in enumerate(hosts.hosts):
        for link in hosts.links:
            ip(host, f"address flush dev {link.name}")
            ip(host, f"address add fe80::{end + 1}:{link.name[-1]}/64 dev {link.name} nodad")
    async with found(hosts, "fe80::2:0%rail0") as report:
        assert (await report(2))["urls"] == [
            f"tcp://[fe80::2:{n}%rail{n}]:7471?interface=rail{n}" for n in (0, 1)
        ]


@pytest.mark.parametrize("address", ["127.0.1.1", " LOCALHOST:7471/ "])
async def test_on_one_host_shared_memory_takes_over(hosts, address):
    hosts.join(0)
    async with found(hosts, address, client=1) as report:
        assert (await report(1))["urls"] == ["shm://port-7471"]


@pytest.mark.parametrize("kind", ["Wi-Fi", "VPN"])
@pytest.mark.slow
async def test_an_unfit_link_that_reached_the_peer_is_only_kept_in_reserve(hosts, tmp_path, kind):
    hosts.join(500, 500, 500)
    (sysfs := tmp_path / "class" / "net" / "rail0").mkdir(parents=True)
    (sysfs / ("wireless" if kind == "Wi-Fi" else "tun_flags")).write_text("1")
    async with found(hosts, envs=({"AIOTBRDMA_SYSFS": str(tmp_path)}, None)) as report:
        await report(3)
        assert (await report(3))["urls"] == [
            "tcp://10.77.0.2:7471?reserve=1",
            *map(bound, hosts.links[1:]),
        ]
        assert hosts.links[0].bytes_sent() < MIB
        for link in hosts.links[1:]:
            ip(hosts.hosts[0], f"link delete {link.name}")
        await report(1)


def test_dockers_bridges_are_avoided_unless_they_are_named():
    assert InterfaceFilter("").why_not("docker0") == "a bridge for containers"
    assert InterfaceFilter(["docker*"]).why_not("docker0") == ""


async def test_a_link_that_is_plugged_in_later_joins(hosts):
    hosts.join(500)
    async with found(hosts) as report:
        await report(1)
        hosts.join(500)
        assert len((await report(2))["urls"]) == 2


@pytest.mark.parametrize("addresses", ["10.77.0.{}/24", "fe80::{}/64 nodad"])
@pytest.mark.slow
async def test_a_lone_cable_may_return_under_another_name(hosts, addresses):
    def plug(name):
        a, b = hosts.hosts
        ip(a, f"link add {name} type veth peer name {name} netns {b}")
        for number, host in enumerate(hosts.hosts, 1):
            ip(host, f"link set {name} addrgenmode none")
            ip(host, f"address add {addresses.format(number)} dev {name}")
            ip(host, f"link set {name} up")

    plug("port0")
    async with found(hosts, "fe80::2%port0" if ":" in addresses else "10.77.0.2") as report:
        await report(1)
        ip(hosts.hosts[0], "link delete port0")
        plug("port1")
        async with asyncio.timeout(30):
            while not (await report(1))["urls"][0].endswith("?interface=port1"):
                pass


async def fail_twice_and_then_offer():
    make, failures = rail_lists.make, [OSError(24, "Too many open files"), KeyError("a bug")]

    async def falter(*arguments):
        if failures:
            raise failures.pop()
        return await make(*arguments)

    rail_lists.make = falter
    await offer_everything()


@pytest.mark.slow
async def test_finding_goes_on_after_an_error_in_reply(hosts):
    hosts.join(500, 500)
    async with found(hosts, serve=fail_twice_and_then_offer) as report:
        outcome = await report(2)
    assert "Too many open files" in outcome["warnings"][1]


async def test_streams_pair_by_their_cable_and_an_unused_cable_is_explained(hosts, tmp_path):
    hosts.join(100)
    sides = here, there = Host(tmp_path / "here"), Host(tmp_path / "there")
    for number in (0, 1):  # crossed, so that no name or number agrees
        here.add_controller(number, f"A{number}")
        there.add_controller(number, f"B{number}")
        here.add_cable(f"{number}-2", f"B{1 - number}")
        there.add_cable(f"{number}-2", f"A{1 - number}")
    with stand_in(3) as (first, second, unanswered):
        here.add_stream("0-2.1", "ours", 0, device=first.paths[0])
        there.add_stream("1-2.1", "theirs", 5, device=first.paths[1])
        here.add_stream("1-2.1", "ours", 1, hopid=12, device=unanswered.paths[0])
        async with found(hosts, envs=[side.environment for side in sides]) as report:
            state = await report(2)
            assert state["urls"] == ["tb://0-2.1/ours", bound(hosts.links[0])]
            (warning,) = (await report(2))["warnings"]
            assert "not using cable 1-2" in warning
            assert "the peer listens on no stream of it" in warning
            there.add_stream("0-2.1", "late", 0, device=second.paths[1])
            here.add_stream("1-2.1", "later", 2, device=second.paths[0])
            assert "tb://1-2.1/later" in (await report(3))["urls"]
            assert min(first.counts().frames, second.counts().frames) > 100
        assert unanswered.counts().opens == 0


def test_verbs_devices_pair_by_their_link():
    def rails(ours, theirs, link="eth0"):
        rail_list = rail_lists.RailList("", "", 0, [], [], [], [], {theirs: link}, [])
        return list(
            map(str, pairing.verbs_on(link, link, {ours: link, "other": "eth9"}, rail_list))
        )

    assert rails("mlx5_0", "mlx5_1") == ["verbs://?device=mlx5_0&peer_device=mlx5_1"]
    assert rails("rxe0", "rxe1") == ["verbs://?device=rxe0&peer_device=rxe1&reserve=1"]
    assert rails("ib0", "ib1", link="") == ["verbs://?device=ib0&peer_device=ib1"]


def with_a_card_that_never_works():
    verbs_ports.device_names = lambda: ["card0"]
    verbs_ports.link_of = lambda device: "rail0"
    verbs_ports.active_ports = lambda device: [1]


async def offer_a_card_that_never_works():
    with_a_card_that_never_works()
    await offer_everything()


async def write_beside_a_card_that_never_works():
    with_a_card_that_never_works()
    async with rdma.Endpoint() as endpoint:
        connection = await endpoint.connect("10.77.0.2")
        await eventually(lambda: all("?" in rail.url for rail in connection.rails))
        await (await connection.region("memory")).write(pattern(16 * MIB))
        return [(rail.kind, rail.state, rail.bytes_sent > 2 * MIB) for rail in connection.rails]


@pytest.mark.slow
async def test_a_verbs_rail_that_never_comes_up_leaves_its_link_to_tcp(hosts):
    hosts.join(500, 500)
    with spawn(offer_a_card_that_never_works, namespace=hosts.hosts[1]) as server:
        await server.hear()
        with spawn(write_beside_a_card_that_never_works, namespace=hosts.hosts[0]) as client:
            assert sorted(await client.hear()) == [
                ["tcp", "up", True],
                ["tcp", "up", True],
                ["verbs", "down", False],
            ]


async def load_on_tcp_beside_a_card():
    """A cable that can be cut plays the card's rail."""

    async def load_on_tcp(card_state):
        await eventually(lambda: (card().state, tcp().state) == (card_state, "up"))
        for _ in range(2):  # by the second, both ends know the card's state
            before = tcp()
            await remote.write(pattern(8 * MIB))
            await remote.read()
        return [
            (tcp().bytes_sent - before.bytes_sent) // MIB,
            (tcp().bytes_received - before.bytes_received) // MIB,
        ]

    def card():
        return next(rail for rail in connection.rails if rail.url == cable.url)

    def tcp():
        return next(rail for rail in connection.rails if rail.url != cable.url)

    with Cable("tcp://10.77.0.2:7471") as cable:
        pairing.verbs_on = lambda *link: [rail_url.parse(cable.url)]
        async with rdma.Endpoint() as endpoint:
            connection = await endpoint.connect("10.77.0.2")
            await eventually(lambda: len(connection.rails) == 2 and "?" in tcp().url)
            remote = (await connection.region("memory"))[: 8 * MIB]
            loads = [await load_on_tcp("up")]
            cable.cut()
            loads.append(await load_on_tcp("down"))
            cable.mend()
            return [*loads, await load_on_tcp("up")]


async def test_tcp_is_in_reserve_just_while_the_card_on_its_link_is_up(hosts):
    hosts.join(2000)
    with spawn(offer_everything, namespace=hosts.hosts[1]) as server:
        await server.hear()
        with spawn(load_on_tcp_beside_a_card, namespace=hosts.hosts[0]) as client:
            assert await client.hear() == [[0, 0], [8, 8], [0, 0]]


def test_a_peers_list_of_rails_is_checked():
    fields = {
        "place": "",
        "host": "",
        "port": 0,
        "shm": ["tcp://10.0.0.1"],
        "controllers": [],
        "streams": [],
        "verbs": {},
        "troubles": ["\x1b"],
    }
    rail_list = rail_lists.read(
        fields | {"entrances": [["lo", "127.0.0.1/8", 22], ["a", "10.0.0.2/8", 1]]}
    )
    assert (rail_list.shm, rail_list.troubles) == ([], ["?"])
    assert rail_list.entrances == [("a", ipaddress.ip_interface("10.0.0.2/8"), 1)]
    for entrances in (None, [[]], [["a", "example.org", 1]], [["a", "10.0.0.2", float("inf")]]):
        with pytest.raises(ConnectionError, match="malformed"):
            rail_lists.read(fields | {"entrances": entrances})


async def rails_of_group(rank):
    async with rdma.Endpoint() as endpoint:
        group = await rdma.Group.join(endpoint, rank=rank, size=2, rendezvous="10.77.0.1:7470")
        connection = group.connection(1 - rank)

        def has_settled():
            # The end that dials drops the rail that it began with, once each link has its own.
            rails = connection.rails
            is_found = rank == 0 or all("?interface=" in rail.url for rail in rails)
            return is_found and [rail.state for rail in rails] == ["up"] * 4

        await eventually(has_settled)
        await group.barrier()
        # The first one measures the rails, and may leave out one that started late.
        for _ in range(2):
            await group.all_reduce(np.ones(2 * MIB))
        return "done"


@pytest.mark.parametrize("one_subnet", [False, True])
@pytest.mark.slow
async def test_a_group_finds_all_rails(hosts, one_subnet):
    hosts.join(500, 500, 500, 500, one_subnet=one_subnet)
    with (
        spawn(rails_of_group, 0, namespace=hosts.hosts[0]) as a,
        spawn(rails_of_group, 1, namespace=hosts.hosts[1]) as b,
    ):
        assert [await a.hear(), await b.hear()] == ["done"] * 2
    assert all(link.bytes_sent(end) > 2 * MIB for link in hosts.links for end in (0, 1))
