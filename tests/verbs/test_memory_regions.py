"""aiotbrdma.verbs: how long memory is in use, and what its keys open."""

import asyncio
import weakref

import numpy as np
import pytest

import aiotbrdma as rdma
from aiotbrdma import verbs
from aiotbrdma._engine import native
from aiotbrdma.verbs import enums as e

from support import KIB, MIB, eventually
from support.queue_pairs import (
    ends_on,
)

WRITE, READ, SEND = e.IBV_WR_RDMA_WRITE, e.IBV_WR_RDMA_READ, e.IBV_WR_SEND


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
