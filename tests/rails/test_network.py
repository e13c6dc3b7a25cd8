"""Real links between two network namespaces."""

import asyncio
import os
import random
import subprocess
import sys

import pytest

import aiotbrdma as rdma

from support import MIB, SECRET, shm_url
from support.load import apply_load, serve_load
from support.network import PORT
from support.processes import spawn, tell

pytestmark = pytest.mark.one_loop
# `make soak` raises this to five minutes.
SOAK_SECONDS = float(os.environ.get("AIOTBRDMA_SOAK_SECONDS", 4))


async def serve(urls):
    async with rdma.Endpoint(peer_timeout=30) as endpoint:
        await serve_load(endpoint, await (await endpoint.listen(*urls)).accept())


async def load_until_told(urls):
    async with rdma.Endpoint(peer_timeout=30) as endpoint:
        connection = await endpoint.connect(*urls)
        tell("connected")
        told = asyncio.create_task(asyncio.to_thread(sys.stdin.read))
        return await apply_load(connection, told.done)


async def under_load(hosts, listen, connect, meanwhile):
    with (
        spawn(serve, listen, namespace=hosts.hosts[1]) as server,
        spawn(load_until_told, connect, namespace=hosts.hosts[0], stdin=subprocess.PIPE) as client,
    ):
        await client.hear()
        await meanwhile
        client.stdin.close()
        rounds = await client.hear()
        assert (await client.exit_status(), await server.exit_status()) == (0, 0)
    return rounds


async def until_each_has_carried(links, nbytes):
    before = [link.bytes_sent() for link in links]
    async with asyncio.timeout(40):
        while any(
            link.bytes_sent() < start + nbytes for link, start in zip(links, before, strict=True)
        ):
            await asyncio.sleep(0.05)


@pytest.mark.parametrize("fault", ["cut", "silence"])
@pytest.mark.slow
async def test_a_link_fails_under_load_and_returns(hosts, fault):
    urls = hosts.join(200, 200, 200, 200)

    async def harm_one():
        await until_each_has_carried(hosts.links, MIB)
        getattr(hosts.links[2], fault)()
        await until_each_has_carried(hosts.links[:2], 20 * MIB)
        hosts.links[2].mend()
        await until_each_has_carried(hosts.links, MIB)

    await under_load(hosts, urls, urls, harm_one())


@pytest.mark.timeout(SOAK_SECONDS + 120)
@pytest.mark.slow
async def test_everything_happens_once_through_random_cuts(hosts):
    urls, faults = hosts.join(2000, 2000, 2000, 2000), []

    async def harm_at_random():
        chance, clock = random.Random(7), asyncio.get_running_loop().time
        end = clock() + SOAK_SECONDS
        while clock() < end:
            link = chance.choice(hosts.links)
            faults.append(chance.choice([link.cut, link.silence, lambda: link.silence([0])])())  # noqa: B023
            await asyncio.sleep(chance.random() ** 3)
            for link in hosts.links:
                if chance.random() < 0.4:
                    link.mend()
        for link in hosts.links:
            link.mend()

    rounds = await under_load(hosts, urls, urls, harm_at_random())
    print(f"{rounds} rounds through {len(faults)} faults")


async def test_two_links_in_one_subnet_both_carry_data_when_bound(hosts):
    hosts.join(200, 200, one_subnet=True)
    urls = [f"{link.url}?interface={link.name}" for link in hosts.links]
    await under_load(hosts, urls, urls, until_each_has_carried(hosts.links, 5 * MIB))


async def test_a_scoped_link_local_address_is_enough(hosts):
    hosts.join(0)
    for end, host in enumerate(hosts.hosts):
        for command in ("flush dev rail0", f"add fe80::{end + 1}/64 dev rail0 nodad"):
            subprocess.run(["ip", "-n", host, "address", *command.split()], check=True)
    urls = [f"tcp://[fe80::2%rail0]:{PORT}"]
    await under_load(hosts, urls, urls, until_each_has_carried(hosts.links, MIB))


async def knock_as_another_user(url):
    from aiotbrdma._rails import shm

    address = shm._address(rdma._rails.url.parse(url))
    shm._address = lambda _: address
    async with rdma.Endpoint(secret=SECRET) as endpoint:
        os.seteuid(65534)
        geteuid, os.geteuid = os.geteuid, lambda: 0  # the dialler would refuse first
        try:
            await endpoint.connect(url, timeout=0.3)
        except rdma.ConnectError:
            return f"user {geteuid()} was refused"


@pytest.mark.skipif(os.geteuid() != 0, reason="becoming another user needs root")
async def test_shm_refuses_another_user():
    async with rdma.Endpoint() as endpoint:
        with spawn(knock_as_another_user, *(await endpoint.listen(shm_url())).urls) as stranger:
            assert await stranger.hear() == "user 65534 was refused"
