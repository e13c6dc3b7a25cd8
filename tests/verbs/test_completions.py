"""aiotbrdma.verbs: waiting for completions and events."""

import asyncio
import threading

import numpy as np
import pytest

from aiotbrdma import sync, verbs
from aiotbrdma.verbs import enums as e

from support import eventually, shm_url, stays_pending
from support.queue_pairs import (
    ALL_ACCESS,
    ends_on,
    join,
    new_end,
)

WRITE, SEND = e.IBV_WR_RDMA_WRITE, e.IBV_WR_SEND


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
