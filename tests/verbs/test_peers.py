"""aiotbrdma.verbs: reaching peers, losing them, and the end of a device."""

import asyncio
import gc
import os
import subprocess

import numpy as np
import psutil
import pytest

import aiotbrdma as rdma
from aiotbrdma import verbs
from aiotbrdma.verbs import enums as e
from aiotbrdma.verbs._setup.resolver import GidResolver

from support import MIB, eventually, pattern, shm_url
from support.processes import spawn, tell
from support.queue_pairs import (
    ends_on,
    join,
    new_end,
)

WRITE, READ, SEND = e.IBV_WR_RDMA_WRITE, e.IBV_WR_RDMA_READ, e.IBV_WR_SEND
SHM = ["shm://any"]


def connections_of(context):
    return list(context._directory._table.peers.values())


@pytest.mark.parametrize("kind", ["shm", "tcp"])
async def test_all_queue_pairs_to_a_peer_share_one_connection(kind):
    rails = SHM if kind == "shm" else ["tcp://127.0.0.1:0"]
    with verbs.Context(rails=rails) as here, verbs.Context(rails=rails) as there:
        pairs = [ends_on(here, there, depth=1) for _ in range(100)]
        for a, b in pairs:
            b.receive(0, 8)
            a.post(SEND, 0, 8)
        assert [await a.statuses() for a, _ in pairs] == [[0]] * 100
        await eventually(lambda: len(connections_of(here)) == len(connections_of(there)) == 1)


async def test_a_device_reaches_itself(pair):
    a, b = ends_on(pair.client, pair.client, MIB)
    a.memory[:] = pattern(MIB)
    b.receive(0, MIB)
    a.post(SEND, 0, MIB)
    assert await a.statuses() + await b.statuses() == [0, 0]
    assert np.array_equal(a.memory, b.memory)


@pytest.mark.parametrize(
    ("gid", "cause"),
    [
        ("fe80::1", "no device of aiotbrdma's"),
        ("fd71::1", "nothing answers"),
        (None, "different secret"),
    ],
)
@pytest.mark.slow
async def test_an_unreachable_gid_fails_its_requests_and_is_explained(gid, cause, caplog):
    rails = ["tcp://127.0.0.1:0"]
    with (
        verbs.Context(rails=rails, peer_timeout=0.5 if gid else 3) as here,
        verbs.Context(rails=rails, secret="another secret altogether") as there,
    ):
        a = new_end(here)
        a.qp.connect(gid or there.query_gid(1, 0), 17)
        a.post(SEND, 0, 8)
        assert await a.statuses() == [e.IBV_WC_RETRY_EXC_ERR]
    assert cause in caplog.text


async def test_a_peer_that_leaves_while_its_rails_settle_was_not_unreachable(monkeypatch, caplog):
    async def settle_until_it_has_left(resolver):
        await eventually(lambda: not resolver._peers)

    monkeypatch.setattr(GidResolver, "_settle", settle_until_it_has_left)
    with verbs.Context(rails=SHM) as here:
        with verbs.Context(rails=SHM) as there:
            (a := new_end(here)).qp.connect(there.query_gid(1, 0), (b := new_end(there)).qp.qp_num)
            b.qp.connect(here.query_gid(1, 0), a.qp.qp_num)
            b.receive(0, 8)
            a.post(SEND, 0, 8)
            assert await a.statuses() == [e.IBV_WC_SUCCESS]
        await eventually(lambda: not here._directory._searches)
    assert "cannot reach" not in caplog.text


async def hold_a_queue_pair(rails, gid, qp_num):
    with verbs.Context(rails=rails) as context:
        end = new_end(context)
        end.qp.connect(gid, qp_num)
        end.post(SEND, 0, 8)
        tell([str(context.query_gid(1, 0)), end.qp.qp_num])
        await asyncio.Event().wait()


@pytest.mark.parametrize("kind", ["shm", "tcp"])
@pytest.mark.slow
async def test_a_killed_peer_fails_what_is_posted(kind):
    rails = SHM if kind == "shm" else ["tcp://127.0.0.1:0"]
    with verbs.Context(rails=rails, peer_timeout=2) as context:
        a = new_end(context)
        with spawn(hold_a_queue_pair, rails, str(context.query_gid(1, 0)), a.qp.qp_num) as peer:
            a.qp.connect(*await peer.hear())
            a.receive(0, 8)
            assert await a.statuses() == [0]
            a.receive(0, 8)
            a.post(SEND, 0, 8)
        assert await a.statuses(2) == [e.IBV_WC_RETRY_EXC_ERR, e.IBV_WC_WR_FLUSH_ERR]


async def test_queue_pairs_work_again_on_a_new_connection():
    async with rdma.Endpoint() as server, rdma.Endpoint() as client:
        listener = await server.listen(shm_url())
        for _ in range(2):
            a, b = ends_on(client, server)
            a.post(WRITE, 0, 8, to=b.mr)
            async with await client.connect(*listener.urls):
                assert await a.statuses() == [0]
            for end in (a, b):
                await eventually(lambda end=end: end.qp.qp_state == e.IBV_QPS_ERR)
    with pytest.raises(verbs.VerbsError, match="closed"):
        verbs.MR(a.qp.pd, 8)


async def test_an_endpoint_with_a_device_still_finishes_its_sends_when_it_closes(pair):
    a, b = ends_on(pair.client, pair.server)
    a.post(WRITE, 0, 8, to=b.mr)
    assert await a.statuses() == [0]
    sending = pair.to_server.send(pattern(4 * MIB))
    await pair.client.close()
    await sending
    assert await pair.to_client.recv() == bytes(pattern(4 * MIB))


async def test_what_an_earlier_life_said_never_harms_a_later_one(pair):
    a, b = ends_on(pair.client, pair.server)
    for _ in range(2000):
        a.post(READ, 0, 8, to=b.mr, at=-8)
        assert await a.statuses() == [e.IBV_WC_REM_ACCESS_ERR]
        for qp in (a.qp, b.qp):
            qp.modify(verbs.QPAttr(e.IBV_QPS_RESET), e.IBV_QP_STATE)
        join(a.qp, b.qp)


def test_nothing_leaks():
    def use():
        with verbs.Context(rails=SHM) as here, verbs.Context(rails=SHM) as there:
            a, b = ends_on(here, there)
            a.post(WRITE, 0, 8, to=b.mr)
            assert asyncio.run(a.statuses()) == [0]

    def held():
        gc.collect()
        return psutil.Process().num_fds(), psutil.Process().num_threads()

    use()
    before = held()
    for _ in range(5):
        use()
    assert np.less_equal(held(), before).all()


def fork_and_exit_with_work_in_flight():
    here, there = verbs.Context(rails=SHM), verbs.Context(rails=SHM)
    a, b = ends_on(here, there, 32 * MIB)
    a.post(WRITE, 0, 8, to=b.mr)
    if not os.fork():
        with pytest.raises(verbs.VerbsError, match="forked"):
            a.post(WRITE, 0, 8, to=b.mr)
        # The device is the parent's, so the child's exit must leave it alone.
        here._directory.device.close = lambda: os._exit(3)
        return None
    assert os.wait()[1] == 0
    assert asyncio.run(a.statuses()) == [0]
    for _ in range(50):
        a.post(WRITE, 0, 32 * MIB, to=b.mr)
    return "done"


def test_fork_and_exit_do_no_harm():
    with spawn(
        fork_and_exit_with_work_in_flight, stderr=subprocess.PIPE, env={"PYTHONWARNINGS": "ignore"}
    ) as process:
        assert (*process.communicate(timeout=60), process.returncode) == ('"done"\n', "", 0)
