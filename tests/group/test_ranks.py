"""Groups whose ranks are processes: on cabled hosts, and with ranks that die or freeze."""

import asyncio
import atexit
import contextlib
import signal
import subprocess

import numpy as np
import pytest

import aiotbrdma as rdma
from aiotbrdma import sync

from support import network, shm_url
from support.collectives import LENGTHS, check_all
from support.processes import spawn, tell

pytestmark = pytest.mark.one_loop


async def check_as(rank, size, way):
    if "peers" in way:
        way["peers"] = dict(way["peers"])
    async with (
        rdma.Endpoint() as ep,
        await rdma.Group.join(ep, rank=rank, size=size, **way) as group,
    ):
        for length in LENGTHS:
            await check_all(group, length)
        return "agrees"


@pytest.mark.parametrize("is_ring", [True, False])
@pytest.mark.slow
async def test_four_hosts_that_reach_only_their_neighbours(is_ring):
    if reason := network.why_unavailable():
        pytest.skip(reason)
    with network.Network(4) as hosts, contextlib.ExitStack() as stack:
        peers = [[] for _ in range(4)]
        for ends in [(0, 1), (1, 2), (2, 3), (3, 0)][: 3 + is_ring]:
            hosts.join(0, between=ends)
            for end in (0, 1):
                peers[ends[end]].append([ends[1 - end], [hosts.links[-1].addresses[1 - end]]])
        ranks = [
            stack.enter_context(spawn(check_as, rank, 4, {"peers": peers[rank]}, namespace=host))
            for rank, host in enumerate(hosts.hosts)
        ]
        assert [await rank.hear() for rank in ranks] == ["agrees"] * 4
        if is_ring:
            sent = [link.bytes_sent(end) for link in hosts.links for end in (0, 1)]
            assert min(sent) > max(sent) / 2


async def reduce_until_it_fails(rank, urls, length):
    peers = {other: [urls[other]] for other in (rank - 1, rank + 1) if 0 <= other < 4}
    async with rdma.Endpoint(peer_timeout=2) as endpoint:
        group = await rdma.Group.join(endpoint, rank=rank, size=4, listen=[urls[rank]], peers=peers)
        tell("joined")
        try:
            while True:
                await group.all_reduce(array := np.ones(length, np.float32))
                assert (array == 4).all()
        except rdma.PeerLostError as error:
            return str(error)


@pytest.mark.parametrize("length", [4, 4_000_000])
@pytest.mark.parametrize("fate", [signal.SIGKILL, signal.SIGSTOP])
@pytest.mark.slow
async def test_every_survivor_names_the_rank_that_is_gone(length, fate):
    urls = [shm_url() for _ in range(4)]
    with contextlib.ExitStack() as stack:
        ranks = [
            stack.enter_context(spawn(reduce_until_it_fails, n, urls, length)) for n in range(4)
        ]
        for rank in ranks:
            await rank.hear()
        for number in (signal.SIGSTOP, signal.SIGCONT, fate):  # a short stop does no harm
            await asyncio.sleep(0.2)
            assert all(rank.poll() is None for rank in ranks)
            ranks[0].send_signal(number)
        for rank in ranks[1:]:
            assert (await rank.hear()).startswith("rank 0 is gone: lost peer")


async def call_unless_late(rank, meeting):
    async with rdma.Endpoint() as endpoint:
        way = {"rendezvous": meeting, "listen": [shm_url()]}
        group = await rdma.Group.join(endpoint, rank=rank, size=3, **way)
        call = asyncio.Event().wait() if rank == 2 else group.barrier()
        await asyncio.sleep(0.05)
        tell("called")
        try:
            await call
        except rdma.PeerLostError as error:
            return str(error)


async def test_a_death_is_reported_though_another_rank_has_not_called():
    meeting = shm_url()
    with contextlib.ExitStack() as stack:
        ranks = [stack.enter_context(spawn(call_unless_late, n, meeting)) for n in range(3)]
        for rank in ranks:
            await rank.hear()
        ranks[0].kill()
        assert (await ranks[1].hear()).startswith("rank 0 is gone")


async def leave_a_collective_behind():
    way = {"size": 2, "rendezvous": shm_url(), "listen": [shm_url()]}
    groups = await asyncio.gather(
        *(rdma.Group.join(rdma.Endpoint(), rank=n, **way) for n in (0, 1))
    )
    groups[0].barrier()


async def test_a_program_that_ends_before_its_collective_fails():
    with spawn(leave_a_collective_behind, stderr=subprocess.PIPE) as program:
        assert "nobody awaited" in program.stderr.read()
        assert program.wait() == 1


def exit_without_waiting(meeting):
    group = sync.Group.join(sync.Endpoint(), rank=0, size=2, rendezvous=meeting, listen=[shm_url()])
    group.all_reduce(np.ones(1_000_000), wait=False)
    atexit.register(tell, "exiting")


def test_an_exit_finishes_the_collectives_of_a_blocking_group():
    with sync.Endpoint() as endpoint, spawn(exit_without_waiting, meeting := shm_url()) as other:
        group = sync.Group.join(endpoint, rank=1, size=2, rendezvous=meeting, listen=[shm_url()])
        assert other.stdout.readline() == '"exiting"\n'
        group.all_reduce(array := np.ones(1_000_000))
        assert ((array == 2).all(), other.wait()) == (True, 0)
