"""Which rails are encrypted, and which interfaces carry payload. A tap is the judge."""

import asyncio
import contextlib
import socket
import subprocess
import sys

import pytest

import aiotbrdma as rdma
from aiotbrdma._control import handshake
from aiotbrdma._engine.rails import x25519

from support import KIB, network
from support.pairs import ANY_PORT, pair_on
from support.processes import as_command, python, run_command, spawn, tell

pytestmark = pytest.mark.one_loop

MARK = b"PRIVATE-0123456789-abcde"
PAYLOAD = MARK * (8 * KIB)


def tap():
    """For each line of input, tells how many bytes and marks each interface has seen so far."""
    seen = {}
    with socket.socket(socket.AF_PACKET, socket.SOCK_RAW, socket.htons(3)) as packets:
        packets.setsockopt(socket.SOL_SOCKET, 33, 64 << 20)  # SO_RCVBUFFORCE
        packets.setblocking(False)
        tell("tapping")
        for _ in sys.stdin:
            with contextlib.suppress(BlockingIOError):
                while True:
                    frame, (interface, *_) = packets.recvfrom(1 << 17)
                    nbytes, marks = seen.get(interface, (0, 0))
                    seen[interface] = nbytes + len(frame), marks + frame.count(MARK)
            tell(seen)


async def push_to_all(options):
    """It sends as soon as it has a connection."""

    async def push(connection):
        await connection.send(PAYLOAD)
        async for _ in connection:
            await connection.send(PAYLOAD)

    async with rdma.Endpoint(**options) as endpoint, endpoint.listen() as listener:
        tell(listener.urls)
        await listener.serve(push)


async def fetch(urls, options):
    """Tells each rail's detail, and for each line of input asks for more."""
    async with rdma.Endpoint(**options) as endpoint:
        try:
            connection = await endpoint.connect(*urls, timeout=5)
        except rdma.ConnectError as error:
            tell(str(error))
            return
        assert await connection.recv() == PAYLOAD
        tell([rail.detail for rail in connection.rails if rail.state == "up"])
        while await asyncio.to_thread(sys.stdin.readline):
            connection.send(PAYLOAD)
            assert await connection.recv() == PAYLOAD
            tell("again")


@contextlib.asynccontextmanager
async def transfer(hosts, *urls, client=None, server=None):
    """Gives the client, what it first told, and a look at the tap."""
    near, far = hosts.hosts[0], hosts.hosts[-1]
    with (
        spawn(tap, namespace=near, stdin=subprocess.PIPE) as tapping,
        spawn(push_to_all, server or {}, namespace=far) as pushing,
    ):

        def look():
            print(file=tapping.stdin, flush=True)
            return tapping.hear()

        await tapping.hear()
        own_urls = await pushing.hear()
        arguments = urls or own_urls, client or {}
        with spawn(fetch, *arguments, namespace=near, stdin=subprocess.PIPE) as fetching:
            yield fetching, await fetching.hear(), look


def ip(host, command):
    subprocess.run(["ip", "-n", host, *command.split()], check=True)


@pytest.mark.parametrize(
    ("prefix", "client", "server", "is_plain"),
    [
        ("eth", None, None, False),
        ("eth", False, None, False),
        ("eth", None, False, False),
        ("eth", False, False, True),
        ("thunderbolt", None, None, True),
        ("thunderbolt", False, True, False),
    ],
)
@pytest.mark.slow
async def test_a_rail_is_plain_only_on_a_cable_or_if_both_ends_say_so(
    hosts, prefix, client, server, is_plain
):
    hosts.join(0, prefix=prefix)
    options = {"client": {"encrypt": client}, "server": {"encrypt": server}}
    # By the listener's own URLs, which another host must be able to dial.
    async with transfer(hosts, **options) as (_, details, look):
        nbytes, marks = (await look())[f"{prefix}0"]
    assert nbytes > len(PAYLOAD)
    assert (details, bool(marks)) == ([""] if is_plain else ["encrypted"], is_plain)


async def test_a_cable_is_plain_by_ipv6_too(hosts):
    hosts.join(0, prefix="thunderbolt")
    for end, host in enumerate(hosts.hosts, 1):
        ip(host, f"address add fe80::{end}/64 dev thunderbolt0 nodad")
        ip(host, f"address add fd00::{end}/64 dev thunderbolt0 nodad")
    urls = "tcp://[fe80::2%thunderbolt0]:7471", "tcp://[fd00::2]:7471"
    async with transfer(hosts, *urls) as (_, details, _):
        assert details == ["", ""]


async def test_cables_at_both_ends_do_not_vouch_for_the_way_between(hosts):
    with network.Network(3) as line:
        for at in range(2):
            line.join(0, between=(at, at + 1), prefix="thunderbolt")
        line.forward_along_line()
        async with transfer(line, line.links[1].url) as (_, details, _):
            assert details == ["encrypted"]


async def test_a_rail_whose_directions_take_two_cables_is_encrypted_and_works(hosts):
    hosts.join(0, 0, prefix="thunderbolt")
    ip(hosts.hosts[1], "route add 10.77.0.1 dev thunderbolt1")
    async with transfer(hosts, hosts.links[0].url) as (_, details, _):
        assert details == ["encrypted"]


async def test_a_plain_rail_does_not_follow_the_default_route_when_its_cable_is_pulled(hosts):
    (url,) = hosts.join(0, prefix="thunderbolt")
    hosts.join(0, prefix="eth")
    for host, other in zip(hosts.hosts, reversed(hosts.links[1].addresses), strict=True):
        ip(host, f"route add default via {other}")
    async with transfer(hosts, url) as (fetching, details, look):
        for host in hosts.hosts:
            ip(host, "link set thunderbolt0 down")
        print(file=fetching.stdin, flush=True)
        assert (details, await fetching.hear()) == ([""], "again")
        nbytes, marks = (await look())["eth1"]
    assert (nbytes > 2 * len(PAYLOAD), marks) == (True, 0)


@pytest.mark.parametrize("end", ["client", "server"])
@pytest.mark.slow
async def test_an_excluded_interface_finds_the_peer_and_carries_no_payload(hosts, end):
    hosts.join(0, prefix="thunderbolt")
    (url,) = hosts.join(0, prefix="eth")
    options = {end: {"interfaces": "^wlan0,eth1"}}
    async with transfer(hosts, "10.77.1.2", **options) as (fetching, details, look):
        assert details == [""]
        hosts.links[0].cut()
        print(file=fetching.stdin, flush=True)
        await asyncio.sleep(1.5)
        hosts.links[0].mend()
        assert await fetching.hear() == "again"
        assert (await look())["eth1"][0] < len(PAYLOAD) / 4
    hosts.links[0].cut()
    for address in (url, "10.77.1.2"):
        async with transfer(hosts, address, **options) as (_, error, _):
            assert "an interface that is excluded" in error


@pytest.mark.slow
async def test_a_relay_that_encrypts_has_the_programs_of_its_host_do_so(hosts):
    (url,) = hosts.join(0, prefix="thunderbolt")
    with python("-m", "aiotbrdma", "relay", "--encrypt", namespace=hosts.hosts[1]) as relay:
        await asyncio.to_thread(relay.stdout.readline)
        async with transfer(hosts, url) as (_, details, _):
            assert details == ["encrypted"]


async def detail_on_loopback():
    async with pair_on(ANY_PORT) as pair:
        return pair.to_server.rails[0].detail


def test_the_options_of_run_reach_every_endpoint_of_its_command():
    command = as_command(detail_on_loopback)
    result = run_command("run", "--encrypt", "--rail", "shm://unused", "--", *command)
    assert result.stdout == '"encrypted"\n'


def test_x25519_gives_the_shared_secret_of_rfc_7748():
    alice = bytes.fromhex("77076d0a7318a57d3c16c17251b26645df4c2f87ebc0992ab177fba51db92c2a")
    bob = bytes.fromhex("5dab087e624a8a4b79e17f8b83800ee66f3bb1292618b6fd1c2f8b27ff88e0eb")
    shared = "4a5d9d5ba4ce2de1728e3bf480350f25e07e21c947d19e3376f09b3c1e161742"
    assert x25519(alice, x25519(bob)).hex() == shared
    assert x25519(alice, bytes(32)) is None


async def test_the_secret_and_the_transcript_do_not_give_the_keys(monkeypatch):
    def agree_and_keep(exchange, reply):
        agreement = agree(exchange, reply)
        keys.update(agreement.keys)
        guesses.update(exchange._derive(role + b" key") for role in (b"dialler", b"listener"))
        return agreement

    agree, keys, guesses = handshake._Exchange.agree, set(), set()
    monkeypatch.setattr(handshake._Exchange, "agree", agree_and_keep)
    async with pair_on(ANY_PORT, encrypt=True):
        assert len(keys) == len(guesses) == 2
        assert keys.isdisjoint(guesses)
