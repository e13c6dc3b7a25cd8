"""aiotbrdma.verbs: datagrams, and shared receive queues."""

import pytest

from aiotbrdma import verbs
from aiotbrdma.verbs import enums as e

from support.queue_pairs import (
    ends_on,
    join,
    new_end,
)

SEND = e.IBV_WR_SEND
SHM = ["shm://any"]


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
