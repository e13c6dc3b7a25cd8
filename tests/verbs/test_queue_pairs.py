"""aiotbrdma.verbs: the scenarios beside Soft-RoCE, and what they cannot show."""

import asyncio
import ctypes
import errno
import gc
import json
import os
import random
import subprocess
import threading
import weakref

import numpy as np
import psutil
import pytest

import aiotbrdma as rdma
from aiotbrdma import sync, verbs
from aiotbrdma._engine import native
from aiotbrdma.verbs import enums as e
from aiotbrdma.verbs._setup.resolver import GidResolver

from support import KIB, MIB, eventually, pattern, shm_url, stays_pending
from support.native import build
from support.pairs import verbs_devices
from support.processes import run_python, spawn, tell
from support.queue_pairs import (
    ALL_ACCESS,
    CM_ON_SOFT_ROCE,
    SCENARIOS,
    SOFT_ROCE,
    SYSTEM_PYTHON,
    ends_on,
    expected_outcomes,
    join,
    loopback_rails,
    new_end,
)

WRITE, READ, SEND = e.IBV_WR_RDMA_WRITE, e.IBV_WR_RDMA_READ, e.IBV_WR_SEND
SHM = ["shm://any"]


@pytest.mark.parametrize("kind", ["shm", "tcp"])
def test_the_scenarios_give_what_soft_roce_gives(kind):
    rails = SHM if kind == "shm" else loopback_rails(3)
    result = run_python(SCENARIOS, "aiotbrdma", *rails, env={"PYTHONPATH": str(SCENARIOS.parent)})
    assert (result.returncode, result.stderr) == (0, "")
    assert json.loads(result.stdout) == expected_outcomes()


@pytest.mark.verbs
def test_soft_roce_still_gives_what_is_on_record():
    devices = verbs_devices()
    if not devices[0].startswith("rxe") or not os.uname().release.startswith("6.1."):
        pytest.skip("the record is of Soft-RoCE on Linux 6.1")
    assert (
        json.loads(subprocess.check_output([SYSTEM_PYTHON, SCENARIOS, "pyverbs", *devices]))
        == SOFT_ROCE
    )
    host = psutil.net_if_addrs()[os.environ["AIOTBRDMA_TEST_VERBS_INTERFACE"]][0].address
    assert (
        subprocess.check_output([build("cm_scenarios"), host, host], text=True) == CM_ON_SOFT_ROCE
    )


# ---- On every kind of rail ----


async def test_large_requests_work_on_every_rail(any_pair):
    a, b = ends_on(any_pair.client, any_pair.server, 3 * MIB)
    a.memory[:] = sent = pattern(3 * MIB)
    b.receive(MIB, MIB)
    a.post(WRITE, 0, MIB, to=b.mr)
    a.post(SEND, MIB, MIB)
    a.post(READ, 2 * MIB, MIB, to=b.mr, at=MIB // 2)
    assert await a.statuses(3) + await b.statuses() == [0] * 4
    assert np.array_equal(b.memory[: 2 * MIB], sent[: 2 * MIB])
    assert np.array_equal(a.memory[2 * MIB :], sent[MIB // 2 : 3 * MIB // 2])


async def credited_ends(pair, receives):
    """The ack of a first message tells how many receives are left."""
    a, b = ends_on(pair.client, pair.server, 8 * MIB)
    a.memory[:] = pattern(8 * MIB)
    for _ in range(1 + receives):
        b.receive(0, 0)
    a.post(SEND, 0, 0)
    assert await a.statuses() + await b.statuses() == [0, 0]
    return a, b


@pytest.mark.parametrize("nbytes", [0, 100 * KIB])
async def test_nothing_passes_a_write_whose_immediate_finds_no_receive(any_pair, nbytes):
    a, b = await credited_ends(any_pair, 3)
    for at in range(4):
        a.post(e.IBV_WR_RDMA_WRITE_WITH_IMM, at * MIB, nbytes, to=b.mr, at=at * MIB)
        a.post(WRITE, (4 + at) * MIB, KIB, to=b.mr, at=(4 + at) * MIB)
    assert await a.statuses(6) + await b.statuses(3) == [0] * 9
    last = asyncio.ensure_future(a.statuses(2))
    assert await stays_pending(last)
    assert not b.memory[7 * MIB :].any()
    b.receive(0, 0)
    assert await last + await b.statuses() == [0] * 3
    for at in range(8):
        written = slice(at * MIB, at * MIB + (nbytes if at < 4 else KIB))
        assert np.array_equal(b.memory[written], a.memory[written])


@pytest.mark.parametrize("nbytes", [0, 100 * KIB])
async def test_writes_with_an_immediate_succeed_though_the_next_is_refused(any_pair, nbytes):
    for _ in range(10):
        a, b = await credited_ends(any_pair, 8)
        for place in (0, MIB, 2 * MIB, 8 * MIB, 3 * MIB):
            length = KIB * 100 if place == 8 * MIB else nbytes
            a.post(e.IBV_WR_RDMA_WRITE_WITH_IMM, 0, length, to=b.mr, at=place)
        assert await a.statuses(5) == [0, 0, 0, e.IBV_WC_REM_ACCESS_ERR, e.IBV_WC_WR_FLUSH_ERR]
        assert await b.statuses(8) == [0] * 3 + [e.IBV_WC_WR_FLUSH_ERR] * 5
        assert not b.memory[3 * MIB :].any()


async def test_one_queue_pair_stripes_and_outlives_its_rails(cabled):
    a, b = ends_on(cabled.client, cabled.server, 4 * MIB)
    for round in range(12):
        a.memory[:] = pattern(4 * MIB, round)
        b.receive(2 * MIB, 2 * MIB)
        a.post(WRITE, 0, 2 * MIB, to=b.mr)
        a.post(SEND, 2 * MIB, 2 * MIB)
        if round == 6:
            assert all(rail.bytes_sent > MIB for rail in cabled.to_server.rails)
            cabled.cables[0].cut()
            cabled.cables[1].silence()
        assert await a.statuses(2) + await b.statuses() == [0] * 3
        assert np.array_equal(a.memory, b.memory)
    assert await cabled.to_server.send(b"the other API shares the connection") is None


@pytest.mark.parametrize("how", ["write", "immediate", "send", "read", "flag"])
@pytest.mark.parametrize("size", [64 * KIB, MIB])
async def test_a_watcher_of_the_last_byte_never_sees_it_early(cabled, how, size):
    a, b = ends_on(cabled.client, cabled.server, size)
    source, target = (b, a) if how == "read" else (a, b)
    for round in range(1, 7):
        for at, cable in enumerate(cabled.cables):
            cable.slow(2_000_000) if at == round % 3 else cable.mend()
        source.memory[:] = round
        b.receive(0, size)
        if how == "flag":
            a.post(WRITE, 0, size - 1, to=b.mr)
            a.post(WRITE, size - 1, 1, to=b.mr, at=size - 1)
        else:
            opcode = {
                "write": WRITE,
                "immediate": e.IBV_WR_RDMA_WRITE_WITH_IMM,
                "send": SEND,
                "read": READ,
            }
            a.post(opcode[how], 0, size, to=b.mr)
        while target.memory[-1] != round:
            await asyncio.sleep(0)
        assert (target.memory == round).all()
        assert not any(await a.statuses(2 if how == "flag" else 1))


@pytest.mark.parametrize("seed", range(3))
async def test_requests_of_middle_size_take_effect_in_posting_order(cabled, seed):
    a, b = ends_on(cabled.client, cabled.server, MIB)
    a.memory[:], b.memory[:] = pattern(MIB, seed), pattern(MIB, seed + 10)
    here, there, chance = a.memory.copy(), b.memory.copy(), random.Random(seed)
    cabled.cables[seed].slow(20e6)
    sizes = [8, 16 * KIB, 16 * KIB + 1, 64 * KIB, 64 * KIB + 1, 256 * KIB, 256 * KIB + 1]
    opcodes = [opcode for opcode in chance.choices([WRITE, READ, SEND], k=15) for _ in range(4)]
    for opcode in opcodes:
        size, local, remote = chance.choice(sizes), *chance.sample(range(200 * KIB), 2)
        local += MIB // 2 * (opcode == READ)  # a card may load a source before a read has stored
        if opcode == SEND:
            b.receive(remote, size)
        a.post(opcode, local, size, to=b.mr, at=remote)
        if opcode == READ:
            here[local:][:size] = there[remote:][:size]
        else:
            there[remote:][:size] = here[local:][:size]
    assert not any(await a.statuses(len(opcodes)))
    assert np.array_equal(a.memory, here)
    assert np.array_equal(b.memory, there)


async def test_a_read_stores_nothing_once_its_region_is_closed(cabled):
    a, b = ends_on(cabled.client, cabled.server, 4 * MIB)
    b.memory[:] = 1
    for cable in cabled.cables:
        cable.slow(2_000_000)
    for at in range(0, 4 * MIB, 64 * KIB):
        a.post(READ, at, 64 * KIB, to=b.mr, at=at)
    await eventually(lambda: a.memory[0])
    a.mr.close()
    a.memory[:] = 2
    assert (await a.statuses(64))[-1]
    assert (a.memory == 2).all()


# ---- Awaiting ----


async def test_a_cancelled_wait_loses_nothing_and_waiters_take_turns(pair):
    a, b = ends_on(pair.client, pair.server)
    waits = [asyncio.create_task(b.qp.scq.wait()) for _ in range(3)]
    assert await stays_pending(waits[0])
    waits.pop(0).cancel()
    for number in (1, 2):
        b.receive(0, 8, number)
        a.post(SEND, 0, 8)
    assert [done.wr_id for (done,) in await asyncio.gather(*waits)] == [1, 2]


async def test_closing_a_queue_ends_the_loop_over_it(pair):
    a, b = ends_on(pair.client, pair.server)
    seen = []

    async def reap():
        async for completion in a.qp.scq:
            seen.append(completion.wr_id)

    reaping = asyncio.create_task(reap())
    a.post(WRITE, 0, 8, to=b.mr, wr_id=2**64 - 1)
    await eventually(lambda: seen)
    a.qp.scq.close()
    await reaping
    assert seen == [2**64 - 1]
    with pytest.raises(verbs.VerbsError, match="the QP is closed"):
        a.post(SEND, 0, 8)


async def test_queues_share_a_channel(pair):
    context = verbs.Context(pair.client)
    channel, pd, b = (
        verbs.CompChannel(context),
        verbs.PD(context),
        new_end(verbs.Context(pair.server)),
    )
    sends, receives = (verbs.CQ(context, 4, name, channel) for name in ("sends", "receives"))
    qp = verbs.QP(pd, verbs.QPInitAttr(scq=sends, rcq=receives))
    join(qp, b.qp)
    sends.req_notify()
    receives.req_notify()
    qp.post_recv(verbs.RecvWR())
    b.post(SEND, 0, 0)
    assert (await channel.cq_event()).cq_context == "receives"
    b.receive(0, 0)
    qp.post_send(verbs.SendWR())
    assert await asyncio.to_thread(channel.get_cq_event) is sends


async def test_an_overflow_is_an_event_and_then_an_error(pair):
    a, b = ends_on(pair.client, pair.server)
    a.qp.scq.resize(2)
    for _ in range(3):
        a.post(WRITE, 0, 8, to=b.mr)
    events = [await a.qp.pd.context.async_event() for _ in range(2)]
    assert events == [(e.IBV_EVENT_CQ_ERR, a.qp.scq), (e.IBV_EVENT_QP_FATAL, a.qp)]
    assert await a.statuses(2) == [0, 0]
    with pytest.raises(verbs.VerbsError, match="overflowed"):
        await a.take()


async def test_a_refused_access_is_an_event_at_the_responder(pair):
    a, b = ends_on(pair.client, pair.server)
    a.post(WRITE, 0, 8, to=b.mr, at=4090)
    assert await b.qp.pd.context.async_event() == (e.IBV_EVENT_QP_ACCESS_ERR, b.qp)
    assert "rkey" in verbs.wc_status_to_str(*await a.statuses())


def test_threads_share_a_device_with_no_loop():
    def add_up(a, b):
        request = verbs.SendWR(opcode=e.IBV_WR_ATOMIC_FETCH_AND_ADD, sg=a.entry(0, 8))
        for _ in range(300):
            a.qp.post_send(request.set_wr_atomic(b.mr.rkey, b.mr.buf, 1))
            while not a.qp.scq.poll()[0]:
                pass

    with sync.Endpoint() as server, sync.Endpoint() as client:
        client.connect(*server.listen(shm_url()).urls)
        counter, threads = np.zeros(1, np.uint64), []
        for _ in range(4):
            a, b = ends_on(client, server)
            b.mr = verbs.MR(b.qp.pd, counter, ALL_ACCESS)
            threads.append(threading.Thread(target=add_up, args=(a, b)))
            threads[-1].start()
        for thread in threads:
            thread.join()
    assert counter[0] == 1200


# ---- Shared receive queues and datagrams ----


async def test_a_shared_queue_tells_of_its_limit_and_of_a_last_entry(pair):
    a, b = ends_on(pair.client, pair.server)
    pd, cq, context = b.qp.pd, b.qp.scq, b.qp.pd.context
    srq = verbs.SRQ(pd)
    for number in range(3):
        srq.post_recv(verbs.RecvWR(number, sg=b.entry(8 * number, 8)))
    srq.modify(verbs.SrqAttr(srq_limit=3), e.IBV_SRQ_LIMIT)
    a = new_end(a.qp.pd.context)
    join(a.qp, sharer := verbs.QP(pd, verbs.QPInitAttr(scq=cq, rcq=cq, srq=srq)))
    with pytest.raises(verbs.VerbsError, match="shared"):
        sharer.post_recv(verbs.RecvWR())
    a.post(SEND, 0, 8)
    event = await context.async_event()
    assert (event.event_type, event.element) == (e.IBV_EVENT_SRQ_LIMIT_REACHED, srq)
    sharer.modify(verbs.QPAttr(qp_state=e.IBV_QPS_ERR), e.IBV_QP_STATE)
    event = await context.async_event()
    assert (event.event_type, event.element) == (e.IBV_EVENT_QP_LAST_WQE_REACHED, sharer)
    assert [done.wr_id for done in await b.take()] == [0]


async def test_datagrams_to_a_dead_peer_hold_up_neither_the_caller_nor_others():
    with verbs.Context(rails=SHM) as gone:
        dead = gone.query_gid(1, 0)
    with verbs.Context(rails=SHM, peer_timeout=1000) as here, verbs.Context(rails=SHM) as there:
        a, b = new_end(here), new_end(there)
        for end in (a, b):
            init = verbs.QPInitAttr(qp_type=e.IBV_QPT_UD, scq=end.qp.scq, rcq=end.qp.scq)
            end.qp = verbs.QP(end.qp.pd, init, verbs.QPAttr(qkey=7))
        a.memory[:5] = list(b"hello")
        b.receive(0, 100)
        for gid in (dead, there.query_gid(1, 0)):
            request = verbs.SendWR(sg=a.entry(0, 5))
            a.qp.post_send(request.set_wr_ud(verbs.AH(a.qp.pd, gid), b.qp.qp_num, 7))
        (done,) = await b.take()
        assert (done.status, done.byte_len, done.src_qp) == (0, 45, a.qp.qp_num)
        assert bytes(b.memory[8:24]) == bytes(here.query_gid(1, 0))
        assert bytes(b.memory[40:45]) == b"hello"
        assert await a.statuses(2) == [0, 0]
        with pytest.raises(TypeError, match=r"AH\(pd, gid\)"):
            request.set_wr_ud(dead, 1, 7)
        with pytest.raises(ValueError, match="24 bits"):
            request.set_wr_ud(verbs.AH(a.qp.pd, dead), 1 << 24, 7)
        with pytest.raises(ValueError, match="needs the peer's GID"):
            verbs.AH(a.qp.pd, None)


# ---- Memory ----


@pytest.mark.parametrize("opcode", [WRITE, SEND, READ])
@pytest.mark.parametrize("closes", ["the region", "the queue pair"])
async def test_nothing_is_stored_once_it_is_closed(cabled, opcode, closes):
    a, b = ends_on(cabled.client, cabled.server, 8 * MIB)
    source, target = (b, a) if opcode == READ else (a, b)
    source.memory[:] = 1
    for cable in cabled.cables:
        cable.slow(4_000_000)
    b.receive(0, 8 * MIB)
    a.post(opcode, 0, 8 * MIB, to=b.mr)
    await eventually(lambda: target.memory[:: 4 * KIB].any())
    (target.mr if closes == "the region" else target.qp).close()
    target.memory[:] = 2
    for cable in cabled.cables:
        cable.mend()
    if target is b or closes == "the region":
        assert await a.statuses() != [0]
    await cabled.to_server.send(bytes(MIB))
    await cabled.to_client.send(bytes(MIB))
    assert (target.memory == 2).all()


async def test_a_region_keeps_its_buffer_alive_and_no_longer(pair):
    pd, array = verbs.PD(verbs.Context(pair.client)), np.zeros(8)
    alive, mr = weakref.ref(array), verbs.MR(pd, array)
    del array
    assert alive() is not None
    pd.close()
    assert alive() is None
    with pytest.raises(verbs.VerbsError, match="closed"):
        mr.read(1)


async def test_keys_are_not_reused_and_do_not_follow_from_each_other(pair):
    pd = verbs.PD(verbs.Context(pair.client))
    keys = [verbs.MR(pd, 8).rkey for _ in range(3000)]
    assert len(set(keys)) == 3000
    assert len(set(np.diff(keys))) > 2900


async def test_an_rkey_opens_only_its_gate_and_guessing_bars_that(pair):
    """The guesser is the client's plain connection, which forges the keys of queue pairs."""

    def read(key):
        channel, memory = pair.to_server._channel, native.pin(bytearray(8))
        return channel.queues.current.post(channel, native.READ, memory, 8, key, b.mr.buf)

    a, b = ends_on(pair.client, pair.server)
    a.post(READ, 0, 8, to=b.mr)
    assert await a.statuses() == [0]
    gate = (2**31 + 1) << 32
    await read(gate | b.mr.rkey)
    wrong = [
        b.mr.rkey,
        2 * gate % 2**64 | b.mr.rkey,
        *(gate | b.mr.rkey ^ n for n in range(1, 8193)),
    ]
    for keys in (wrong, [gate | b.mr.rkey]):
        outcomes = await asyncio.gather(*map(read, keys), return_exceptions=True)
        assert {type(outcome) for outcome in outcomes} == {rdma.AccessError}


async def test_bad_input_is_refused_with_its_remedy(pair):
    a, _ = ends_on(pair.client, pair.server)
    pd, context, cq = a.qp.pd, a.qp.pd.context, a.qp.scq
    loop = verbs.SendWR()
    loop.next_wr = loop
    text = ctypes.create_string_buffer(b"here")
    assert verbs.MR(pd, 4, 0, ctypes.addressof(text)).read(4) == b"here"
    for call, kind, words in [
        (lambda: verbs.Context(name="mlx5_0"), OSError, "the only one is"),
        (lambda: verbs.Context("aiotbrdma0"), TypeError, "name="),
        (lambda: verbs.Context(pair.client, rails=SHM), TypeError, "pass it alone"),
        (lambda: verbs.Context(rails="udp://x"), ValueError, "not a rail"),
        (lambda: context.query_gid(2, 0), OSError, "port 1"),
        (lambda: verbs.GID("10.0.0.1"), ValueError, "query_gid"),
        (lambda: verbs.MR(pd, np.zeros((4, 4))[:, 0]), ValueError, "contiguous"),
        (lambda: verbs.MR(pd, b"frozen", ALL_ACCESS), ValueError, "read-only"),
        (lambda: verbs.MR(pd, 8, 0, 4096), OSError, "no such memory"),
        (lambda: verbs.MR(pd, 8, 64), OSError, "supported"),
        (lambda: a.mr.read(8, 4090), ValueError, "outside"),
        (lambda: verbs.CQ(context, 0), OSError, "1 to 4194304"),
        (lambda: verbs.QP(pd, verbs.QPInitAttr()), OSError, "scq and rcq"),
        (lambda: verbs.QP(pd, verbs.QPInitAttr(e.IBV_QPT_UC, scq=cq, rcq=cq)), OSError, "RC"),
        (
            lambda: verbs.QP(pd, verbs.QPInitAttr(scq=cq, rcq=cq, cap=verbs.QPCap(10**6))),
            OSError,
            "65536",
        ),
        (lambda: a.qp.connect(context.query_gid(1, 0), 1), OSError, "reset it first"),
        (lambda: a.qp.post_send(loop), ValueError, "a loop"),
        (lambda: a.qp.post_send(verbs.RecvWR()), TypeError, "SendWR"),
        (lambda: a.qp.post_send(verbs.SendWR(num_sge=1)), ValueError, "0 entries"),
        (
            lambda: a.qp.post_send(
                verbs.SendWR(sg=[verbs.SGE(8, 8, 0)], send_flags=e.IBV_SEND_INLINE)
            ),
            OSError,
            "no such memory",
        ),
    ]:
        with pytest.raises(kind, match=words):
            call()
    with pytest.raises(verbs.VerbsError) as refusal:
        a.qp.post_send(verbs.SendWR(next_wr=(bad := verbs.SendWR(opcode=9))))
    assert (refusal.value.errno, refusal.value.bad_wr) == (errno.EOPNOTSUPP, bad)


# ---- Peers ----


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
            await eventually(lambda a=a: a.qp.qp_state == e.IBV_QPS_ERR)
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
