"""What a relay refuses, and what it says."""

import asyncio
import os
import resource
import socket
import subprocess

import pytest

import aiotbrdma as rdma
from aiotbrdma._control.routing.client import Order, RelayClient, read_map
from aiotbrdma._rails import local_sockets
from aiotbrdma._relay.circuits import MAX_CIRCUITS

from support import MIB
from support.processes import tell
from support.relays import ask, connected, hosts_in_line, server

pytestmark = pytest.mark.one_loop


@pytest.fixture
async def line():
    with hosts_in_line(3) as hosts:
        await hosts.start_relays()
        yield hosts


async def order(fields):
    """Returns the socket, and the relay's trouble with it."""
    sock = local_sockets.connect(local_sockets.RELAY)
    await local_sockets.send(sock, fields)
    return sock, (await local_sockets.receive(sock)).get("trouble")


async def ids_by_name():
    while len((map := await read_map()).reached) < 3:
        await asyncio.sleep(0.05)
    return [min(map.find(f"box{at}")) for at in range(3)]


async def make_odd_orders():
    a, b, c = await ids_by_name()
    orders = [
        Order([a, b, c], c, 7471),
        Order([a, b, c], c, 8080),
        Order([a, b, c], c, 7000),
        Order([a, b], c, 8080),
        Order([a, b, a, b, c], c, 7471),
        Order([a, c], c, 7471),
        Order([b, c], c, 7471),
        Order([a, b, c], c, 7471, stream="tb://s0"),
    ]
    return [(await order(each._asdict()))[1] for each in orders] + [(await order({}))[1]]


def record_visitors():
    """A server that is not aiotbrdma. Returns what its first visitor sent."""
    with socket.create_server(("", 8080)) as listener:
        tell("listening")
        with listener.accept()[0] as visitor:
            first = visitor.recv(1000)
            visitor.sendall(b"HTTP/1.1 400 Bad Request\r\n\r\n")
            return first[1:7].decode(), len(first)


async def test_it_leads_only_to_our_listeners_and_never_in_a_loop(line):
    others = [
        line.spawn(2, server),
        line.spawn(2, server, 0, False, ["tcp://127.0.0.1:7000"]),
        line.spawn(2, record_visitors),
    ]
    assert [await other.hear() for other in others] == ["listening"] * 3
    fine, *troubles = await line.spawn(0, make_odd_orders).hear()
    assert fine is None
    for trouble, words in zip(
        troubles,
        [
            "no aiotbrdma program listens on port 8080",
            "no aiotbrdma program listens on port 7000",
            "what answers there is not aiotbrdma",
            "each of them once",
            "between box0 and box2 is down",
            "does not come to this relay",
            "only for a rail to a neighbour",
            "malformed",
        ],
        strict=True,
    ):
        assert words in trouble
    # It got the relay's own hello, and nothing of the program's.
    assert await others[2].hear() == ["TBRDMA", 60]


def order_as_another_user():
    os.seteuid(65534)
    with socket.socket(socket.AF_UNIX) as sock:
        sock.connect("\0aiotbrdma-local/0/relay")
        return len(sock.recv(1))


async def test_it_serves_no_other_user_and_no_relay_with_another_secret():
    with hosts_in_line(2) as hosts:
        hosts.environments[1]["AIOTBRDMA_SECRET"] = "the secret of somebody else"
        await hosts.start_relays()
        assert await hosts.spawn(0, order_as_another_user).hear() == 0
        await hosts.until_drawn(0, "box0, this host, reaches no other", seconds=0)
        second = hosts.command(0, "relay", stderr=subprocess.PIPE)
        assert await second.exit_status() == 1
        assert "a relay already runs" in second.stderr.read()


async def order_until_refused():
    resource.setrlimit(resource.RLIMIT_NOFILE, (2 * MAX_CIRCUITS,) * 2)
    ids, held = await ids_by_name(), []
    while not (outcome := await order(Order(ids, ids[2], 7000)._asdict()))[1]:
        held.append(outcome[0])
    return len(held), outcome[1]


def hold_a_door():
    """It takes any number of rails, and reads none."""
    with local_sockets.bind(local_sockets.door("rails", "", 7000)) as door:
        door.listen(4096)
        tell("listening")
        input()


@pytest.mark.slow
async def test_rails_beyond_the_limit_are_refused_and_all_are_freed_afterwards(line):
    assert await line.spawn(2, hold_a_door).hear() == "listening"
    count, trouble = await line.spawn(0, order_until_refused).hear()
    assert (count, trouble) == (MAX_CIRCUITS, "the relay of box0 already carries 1024 rails")
    assert await ask(await connected(line, 0, 2), "write") == 8 * MIB


async def test_doctor_draws_the_ring_and_a_cable_that_is_out():
    async def until_drawn(*texts):
        findings = await ring.until_drawn(0, *texts)
        return [f["text"] for f in findings if (f["topic"], f["status"]) == ("link", "problem")]

    with hosts_in_line(3, ring=True) as ring:
        await ring.start_relays()
        assert not await until_drawn("box0 ===== box1 ===== box2 ===== box0")
        ring.links[1].cut()
        # Each end tells of the cut by itself, and one is enough to break the chain.
        both = "box1 [rail1 (down)] ==/== [rail1 (down)] box2: this link is down"
        assert await until_drawn("box0 ===== box1 ==/== box2 ===== box0", both) == [both]


async def test_a_relayed_rail_cannot_be_named():
    async with rdma.Endpoint() as endpoint:
        with pytest.raises(rdma.ConnectError, match="connect to HOST"):
            await endpoint.connect("relay://box2:7471")
        with pytest.raises(OSError, match="listen with no URL"):
            await endpoint.listen("relay://box2:7471")


@pytest.mark.parametrize("turns", range(1, 8))
async def test_a_dial_is_cancelled_even_as_the_relay_answers(turns):
    """A dialler that went on would keep its connection from ever closing."""

    async def dial(sock):
        await RelayClient(None)._check_if_slow(sock)
        await asyncio.sleep(1)

    ours, relays = socket.socketpair()
    with ours, relays:
        relays.send(b"!")
        task = asyncio.create_task(dial(ours))
        for _ in range(turns):
            await asyncio.sleep(0)
        task.cancel()
        await asyncio.wait([task])
    assert task.cancelled()
