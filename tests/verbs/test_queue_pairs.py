"""aiotbrdma.verbs: the scenarios beside Soft-RoCE, requests on every rail, and bad input."""

import asyncio
import ctypes
import errno
import json
import os
import random
import subprocess

import numpy as np
import psutil
import pytest

from aiotbrdma import verbs
from aiotbrdma.verbs import enums as e

from support import KIB, MIB, eventually, pattern, stays_pending
from support.native import build
from support.pairs import verbs_devices
from support.processes import run_python
from support.queue_pairs import (
    ALL_ACCESS,
    CM_ON_SOFT_ROCE,
    SCENARIOS,
    SOFT_ROCE,
    SYSTEM_PYTHON,
    ends_on,
    expected_outcomes,
    loopback_rails,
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


# ---- Bad input ----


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
        (lambda: verbs.QP(pd, verbs.QPInitAttr(8, scq=cq, rcq=cq)), OSError, "RC"),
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
