"""What queue pairs do, errors included, as JSON. The same code runs on aiotbrdma.verbs and pyverbs.

    scenarios.py aiotbrdma RAIL...
    scenarios.py pyverbs DEVICE DEVICE

It needs nothing but the library under test, since pyverbs belongs to the system's Python.
"""

import errno
import json
import os
import struct
import sys

from rig import ALL_ACCESS, GRH_BYTES, LARGE, LOCAL, QKEY, Rig, e, v

SCENARIOS = []


def scenario(function):
    SCENARIOS.append(function)
    return function


def refusal(call, *arguments):
    try:
        call(*arguments)
    except Exception as error:
        return errno.errorcode[error.error_code]
    return "accepted"


# ---- What succeeds ----


@scenario
def send_and_receive(rig):
    a, b = rig.pair()
    b.receive((100, 64))
    a.post(a.send((3, 40)))
    return a.take(1), b.take(1)


@scenario
def sends_of_every_size(rig):
    a, b = rig.pair()
    sizes = [0, 1, 7, 8, 9, 4096, 16343, 16344, 16345, 16384, 16385, 70001]
    for at, size in enumerate(sizes):
        b.receive((at * 17000 + 1, size + at % 2))
    for at, size in enumerate(sizes):
        a.post(a.send((at, size)))
    return a.take(len(sizes)), b.take(len(sizes))


@scenario
def send_with_immediate(rig):
    a, b = rig.pair()
    b.receive((0, 64))
    b.receive()
    a.post(a.send((0, 10), imm=0xDEADBEEF), a.send(imm=7))
    return a.take(2), b.take(2)


@scenario
def send_gathers_and_receive_scatters(rig):
    a, b = rig.pair()
    b.receive((500, 5), (100, 30), (900, 200))
    b.receive((200000, 30), (2000, 50000), (100000, 50000), (190000, 40))
    a.post(a.send((10, 20), (0, 3), (700, 60)), a.send((150000, 70000), (5, 30000), (90000, 50)))
    return a.take(2), b.take(2)


@scenario
def inline_data_is_copied_at_once(rig):
    a, b = rig.pair()
    flags = e.IBV_SEND_INLINE | e.IBV_SEND_SIGNALED
    a.post(a.send((0, 16), (50, 16), flags=flags), a.write(b, 1000, (20, 48), flags=flags))
    a.mr.write(bytes(100), 100)
    b.receive((0, 64))
    return a.take(2), b.take(1)


@scenario
def writes_of_every_size(rig):
    a, b = rig.pair()
    sizes = [0, 1, 13, 4096, 16384, 16385, 32769, 100003]
    for at, size in enumerate(sizes):
        a.post(a.write(b, at * 20000 + at, (at * 3, size)))
    return a.take(len(sizes)), b.take(0)


@scenario
def write_gathers(rig):
    a, b = rig.pair()
    a.post(a.write(b, 7, (100, 5), (0, 40000), (200000, 20000)), a.write(b, 90000, (9, 9), (1, 1)))
    return a.take(2)


@scenario
def write_with_immediate(rig):
    a, b = rig.pair()
    b.receive((0, 8))
    b.receive()
    a.post(a.write(b, 64, (0, 100), imm=1), a.write(b, 1000, (0, LARGE), imm=2))
    return a.take(2), b.take(2)


@scenario
def empty_requests_need_no_key(rig):
    a, b = rig.pair()
    b.receive()
    a.post(a.write(b, 0, imm=5, rkey=0), a.write(b, 0, rkey=0), a.read(b, 0, rkey=0))
    return a.take(3), b.take(1)


@scenario
def reads_of_every_size(rig):
    a, b = rig.pair()
    sizes = [1, 13, 4096, 16385, 100003]
    for at, size in enumerate(sizes):
        a.post(a.read(b, at * 5, (at * 20000 + at, size)))
    return a.take(len(sizes))


@scenario
def read_scatters(rig):
    a, b = rig.pair()
    a.post(a.read(b, 11, (200000, 30000), (0, 7), (1000, 50000)))
    return a.take(1)


@scenario
def fetch_and_add(rig):
    a, b = rig.pair()
    b.mr.write(struct.pack("Q", 2**64 - 2), 8, 64)
    a.post(*(a.atomic(b, 64, 8 * at, add=at + 1) for at in range(3)))
    return a.take(3), struct.unpack("3Q", a.mr.read(24, 0))


@scenario
def compare_and_swap(rig):
    a, b = rig.pair()
    b.mr.write(struct.pack("Q", 5), 8, 64)
    a.post(a.atomic(b, 64, 0, swap=(4, 9)), a.atomic(b, 64, 8, swap=(5, 6)))
    return a.take(2), struct.unpack("2Q", a.mr.read(16, 0)), struct.unpack("Q", b.mr.read(8, 64))


@scenario
def unsignalled_requests_complete_silently(rig):
    a, b = rig.pair()
    b.receive((5000, 8))
    a.post(a.write(b, 0, (0, 8), flags=0), a.send((0, 8), flags=0), a.write(b, 8, (8, 8)))
    return a.take(1), b.take(1)


@scenario
def a_queue_pair_may_signal_all(rig):
    a, b = rig.pair(signals_all=1)
    a.post(a.write(b, 0, (0, 8), flags=0), a.write(b, 8, (8, 8), flags=0))
    return a.take(2)


@scenario
def a_chain_is_carried_out_in_order(rig):
    a, b = rig.pair()
    b.receive((0, 50))
    a.post(
        a.write(b, 0, (1000, LARGE)),
        a.write(b, 10, (7, 100)),
        a.send((300, 50)),
        a.write(b, 20, (900, 10)),
        a.atomic(b, 24, 200000, add=1),
        a.read(b, 0, (210000, 200)),
    )
    return a.take(6), b.take(1)


@scenario
def a_fence_waits_for_a_read(rig):
    a, b = rig.pair()
    fenced = e.IBV_SEND_FENCE | e.IBV_SEND_SIGNALED
    a.post(a.read(b, 0, (0, LARGE)), a.write(b, LARGE, (0, LARGE), flags=fenced))
    return a.take(2), b.mr.read(LARGE, 0) == b.mr.read(LARGE, LARGE)


@scenario
def both_ends_send_at_once(rig):
    a, b = rig.pair(shared_cq=False)
    for end in (a, b):
        end.receive((LARGE, LARGE))
    for end in (a, b):
        end.post(end.send((0, LARGE)))
    return [end.take(1, cq) for end in (a, b) for cq in (end.cq, end.recv_cq)]


@scenario
def queue_pairs_share_a_completion_queue(rig):
    a, b = rig.pair()
    c, d = rig.pair(like=(a, b))
    for at, (ours, theirs) in enumerate([(a, b), (c, d)]):
        theirs.receive((100 * at, 10))
        ours.post(ours.send((at, 10)))
    return sorted(a.take(2)), sorted(b.take(2))


@scenario
def a_send_waits_for_its_receive_and_holds_back_what_follows(rig):
    a, b = rig.pair()
    a.post(a.send((0, 8)), a.write(b, 100, (0, 8)))
    before = a.take(0), b.digest()
    b.receive((0, 8))
    return before, a.take(2), b.take(1)


@scenario
def a_queue_pair_receives_in_rtr(rig):
    a, b = rig.pair(connect=False)
    b.qp.to_init(b.attr(a))
    b.receive((0, 8))
    b.qp.to_rtr(b.attr(a))
    a.connect(b)
    a.post(a.send((0, 8)), a.write(b, 50, (0, 8)))
    return a.take(2), b.take(1)


@scenario
def a_request_waits_for_the_peer_to_connect(rig):
    a, b = rig.pair(connect=False)
    a.connect(b, timeout=18, retry_cnt=6)
    a.post(a.write(b, 0, (0, 8)))
    before = a.take(0)
    b.connect(a)
    return before, a.take(1)


@scenario
def a_completion_event_comes_once(rig):
    a, b = rig.pair(with_channel=True)
    b.receive((0, 8))
    b.receive((8, 8))
    b.cq.req_notify()
    before = b.has_event(0.1)
    a.post(a.send((0, 8)), a.send((8, 8)))
    return before, b.has_event(20), a.take(2), b.take(2), b.has_event(0.1)


@scenario
def only_a_solicited_send_raises_that_event(rig):
    a, b = rig.pair(with_channel=True)
    b.receive((0, 8))
    b.receive((8, 8))
    b.cq.req_notify(True)
    a.post(a.send((0, 8)))
    before = b.take(1), b.has_event(0.1)
    a.post(a.send((0, 8), flags=e.IBV_SEND_SOLICITED | e.IBV_SEND_SIGNALED))
    return before, b.has_event(20), a.take(2), b.take(1)


# ---- What fails at the requester ----


def failing(a, b, *requests, receives=2):
    """The requests come between two good writes, while the peer has receives posted."""
    for at in range(receives):
        b.receive((250000 + 100 * at, 100))
    a.receive((0, 8))
    a.post(a.write(b, 240000, (0, 8)), *requests, a.write(b, 241000, (0, 8), flags=0))
    return sorted(a.take(len(requests) + 3))


@scenario
def a_wrong_lkey(rig):
    a, b = rig.pair()
    return failing(a, b, a.write(b, 0, (0, 8), lkey=a.mr.lkey ^ 0x5A00)), b.take(0)


@scenario
def a_source_beyond_its_region(rig):
    a, b = rig.pair()
    return failing(a, b, a.send((a.mr.length - 4, 8))), b.take(0)


@scenario
def an_lkey_of_another_domain(rig):
    a, b = rig.pair()
    foreign = rig.keep(v.MR(rig.keep(v.PD(a.context)), 64, LOCAL))
    return failing(a, b, a.write(b, 0, (0, 8), local=foreign))


@scenario
def a_read_into_a_read_only_region(rig):
    a, b = rig.pair()
    a.post(a.read(b, 0, (0, 8), local=rig.keep(v.MR(a.pd, 64, 0))))
    return a.take(1)


@scenario
def no_receive_and_no_retry(rig):
    a, b = rig.pair(rnr_retry=0)
    return failing(a, b, a.send((0, 8)), receives=0), b.take(0)


@scenario
def no_receive_after_some_retries(rig):
    a, b = rig.pair(rnr_retry=3)
    outcome = failing(a, b, a.send((0, LARGE)), receives=0)
    b.receive((0, LARGE))
    return outcome, b.take(0)


@scenario
def a_peer_that_never_connects(rig):
    a, b = rig.pair(connect=False)
    a.connect(b, timeout=12, retry_cnt=1)
    a.post(a.write(b, 0, (0, 8)), a.send((0, 8)))
    return a.take(2)


@scenario
def a_peer_in_error_is_not_written_to(rig):
    a, b = rig.pair()
    a.post(a.write(b, 0, (0, 8)))
    before = a.take(1)
    a.reconnect(b, timeout=12, retry_cnt=1)
    b.enter(e.IBV_QPS_ERR)
    a.post(a.write(b, 100, (0, 8)))
    return before, a.take(1)


@scenario
def a_peer_that_was_destroyed(rig):
    a, b = rig.pair(timeout=12, retry_cnt=1)
    b.qp.close()
    b.qp = None
    a.post(a.send((0, 8)))
    return a.take(1)


# ---- What the responder refuses ----


@scenario
def a_wrong_rkey(rig):
    a, b = rig.pair()
    return failing(a, b, a.write(b, 0, (0, 8), rkey=b.mr.rkey ^ 0x5A00), a.send((0, 8))), b.take(2)


@scenario
def a_write_that_overshoots_stores_nothing(rig):
    a, b = rig.pair()
    return failing(a, b, a.write(b, b.mr.length - LARGE + 1, (0, LARGE))), b.take(2)


@scenario
def a_gathered_write_that_overshoots_stores_nothing(rig):
    a, b = rig.pair()
    return failing(a, b, a.write(b, b.mr.length - 15, (0, 8), (50, 8))), b.take(2)


@scenario
def a_read_before_the_region(rig):
    a, b = rig.pair()
    return failing(a, b, a.read(b, -1, (0, 8))), b.take(2)


@scenario
def a_region_without_the_right(rig):
    outcomes = []
    for right, make in [
        (e.IBV_ACCESS_REMOTE_WRITE, lambda a, b: a.write(b, 0, (0, 8))),
        (e.IBV_ACCESS_REMOTE_READ, lambda a, b: a.read(b, 0, (0, 8))),
        (e.IBV_ACCESS_REMOTE_ATOMIC, lambda a, b: a.atomic(b, 0, 0, add=1)),
    ]:
        a, b = rig.pair(access=ALL_ACCESS & ~right)
        b.receive()
        a.post(make(a, b))
        outcomes.append((a.take(1), b.take(1)))
    return outcomes


@scenario
def a_queue_pair_without_the_right(rig):
    a, b = rig.pair(qp_access_flags=ALL_ACCESS & ~e.IBV_ACCESS_REMOTE_READ)
    return failing(a, b, a.read(b, 0, (0, 8))), b.take(2)


@scenario
def an_rkey_of_another_domain(rig):
    a, b = rig.pair()
    _, other = rig.pair()
    return failing(a, b, a.write(other, 0, (0, 8))), b.take(2)


@scenario
def a_deregistered_region(rig):
    a, b = rig.pair()
    gone = v.MR(b.pd, 64, ALL_ACCESS)
    request = a.write(b, gone.buf - b.mr.buf, (0, 8), rkey=gone.rkey)
    gone.close()
    return failing(a, b, request), b.take(2)


@scenario
def a_send_larger_than_its_receive(rig):
    a, b = rig.pair()
    b.receive((0, 7))
    b.receive((100, 100))
    a.post(a.send((0, 8)), a.send((0, 8)))
    return a.take(2), b.take(2)


@scenario
def a_receive_with_a_wrong_lkey(rig):
    a, b = rig.pair()
    b.receive((0, 8), lkey=b.mr.lkey ^ 0x5A00)
    b.receive((100, 100))
    a.post(a.send((0, 8)), a.send((0, 8)))
    return a.take(2), b.take(2)


@scenario
def a_write_with_immediate_and_a_wrong_rkey(rig):
    outcomes = []
    for size in (8, LARGE):
        a, b = rig.pair()
        wrong = a.write(b, 0, (0, size), imm=1, rkey=b.mr.rkey ^ 0x5A00)
        outcomes.append((failing(a, b, wrong), b.take(2)))
    return outcomes


@scenario
def a_write_with_immediate_finds_no_receive(rig):
    a, b = rig.pair(rnr_retry=0)
    a.post(a.write(b, 0, (0, 8), imm=1))
    return a.take(1)


# ---- States and limits ----


@scenario
def entering_error_flushes_both_queues(rig):
    a, _ = rig.pair()
    a.receive((0, 8))
    a.receive((8, 8))
    a.post(a.send((0, 8)), a.send((0, 8), flags=0))
    a.enter(e.IBV_QPS_ERR)
    return sorted(a.take(4))


@scenario
def a_send_posted_in_error_is_flushed(rig):
    a, b = rig.pair()
    a.enter(e.IBV_QPS_ERR)
    a.post(a.write(b, 0, (0, 8), flags=0))
    return a.take(1)


@scenario
def a_receive_posted_in_error_is_flushed(rig):
    a, _ = rig.pair()
    a.enter(e.IBV_QPS_ERR)
    a.receive((0, 8))
    return a.take(1, seconds=2)


@scenario
def a_reset_forgets_and_the_pair_works_again(rig):
    a, b = rig.pair()
    b.receive((0, 8))
    a.post(a.write(b, 0, (0, 8), rkey=0))
    first = a.take(1), b.take(1)
    b.enter(e.IBV_QPS_RESET)
    b.qp.to_init(b.attr(a))
    b.receive((50, 8))
    a.reconnect(b)
    b.receive((100, 8))
    a.post(a.send((0, 8)))
    return first, a.take(1), b.take(1)


@scenario
def states_cannot_be_skipped(rig):
    a, b = rig.pair(connect=False)
    attr = a.attr(b)
    attr.qp_state = e.IBV_QPS_RTS
    skipping = refusal(a.qp.modify, attr, e.IBV_QP_STATE)
    attr.qp_state = e.IBV_QPS_INIT
    lacking = refusal(a.qp.modify, attr, e.IBV_QP_STATE | e.IBV_QP_PORT)
    attr.port_num = 9
    return skipping, lacking, refusal(a.qp.to_init, attr)


@scenario
def a_send_before_rts(rig):
    a, b = rig.pair(connect=False)
    a.qp.to_init(a.attr(b))
    return refusal(a.post, a.send((0, 8)))


@scenario
def bad_requests_are_refused_at_once(rig):
    a, b = rig.pair()
    cap = a.qp.query(e.IBV_QP_CAP)[1].cap
    inline = e.IBV_SEND_INLINE | e.IBV_SEND_SIGNALED
    return [
        refusal(a.post, a.write(b, 0, (0, 8)), bad, a.write(b, 100, (0, 8)))
        for bad in (
            a.send(*[(0, 1)] * (cap.max_send_sge + 1)),
            a.send((0, cap.max_inline_data + 1), flags=inline),
            a.atomic(b, 4, 0, add=1),
        )
    ], a.take(3)


@scenario
def full_queues_refuse_more(rig):
    a, _ = rig.pair(depth=7)
    for _ in range(7):
        a.receive((0, 8))
        a.post(a.send((0, 8)))
    return refusal(a.receive, (0, 8)), refusal(a.post, a.send((0, 8)))


@scenario
def remote_write_needs_local_write(rig):
    a, _ = rig.pair()
    return refusal(v.MR, a.pd, 64, e.IBV_ACCESS_REMOTE_WRITE)


@scenario
def a_completion_queue_overflows(rig):
    a, b = rig.pair(cqe=3)
    a.post(*(a.write(b, 8 * at, (0, 8)) for at in range(4)))
    while (event := a.context.get_async_event()).event_type != e.IBV_EVENT_CQ_ERR:
        event.ack()
    event.ack()
    return [completion.wr_id for completion in a.cq.poll(3)[1]]


# ---- Shared receive queues ----


def two_pairs_that_share(rig, **options):
    a, b = rig.pair(shares_receives=True, **options)
    return a, b, *rig.pair(like=(a, b), **options)


@scenario
def queue_pairs_take_shared_receives_in_turn(rig):
    a, b, c, d = two_pairs_that_share(rig)
    for at in range(4):
        b.receive((at * 60000, 10), (at * 60000 + 100, 75000 if at == 3 else 50000))
    saw = []
    for end, request in [
        (c, c.send((0, 40))),
        (a, a.send((7, 5), imm=3)),
        (c, c.write(d, 9, (0, 64), imm=4)),
        (a, a.send((1, 70000))),
    ]:
        end.post(request)
        saw += [a.take(1), b.take(1)]
    return saw


@scenario
def sends_wait_for_a_shared_receive(rig):
    a, b, c, _ = two_pairs_that_share(rig)
    a.post(a.send((0, 8)))
    saw = [a.take(0)]
    b.receive((0, 8))
    saw += [a.take(1), b.take(1)]
    c.post(c.send((0, 8)))
    saw += [a.take(0)]
    b.receive((8, 8))
    return *saw, a.take(1), b.take(1)


@scenario
def an_empty_shared_queue_exhausts_the_retries(rig):
    a, _ = rig.pair(shares_receives=True, rnr_retry=1)
    a.post(a.send((0, 8)))
    return a.take(1)


@scenario
def a_failed_queue_pair_leaves_shared_receives_to_the_others(rig):
    _, b, c, _ = two_pairs_that_share(rig)
    b.receive((0, 8))
    b.enter(e.IBV_QPS_ERR)
    flushed = b.take(0)
    c.post(c.send((0, 8)))
    return flushed, c.take(1), b.take(1)


@scenario
def a_shared_queue_has_bounds(rig):
    _, b = rig.pair(shares_receives=True)
    accepted = 0
    while accepted < 100 and (last := refusal(b.receive, (0, 8))) == "accepted":
        accepted += 1
    too_large = v.SrqInitAttr(v.SrqAttr(1 << 24, 1))
    return (
        accepted,
        last,
        refusal(b.srq.modify, v.SrqAttr(srq_limit=100), e.IBV_SRQ_LIMIT),
        refusal(b.qp.post_recv, v.RecvWR(num_sge=1, sg=[v.SGE(b.mr.buf, 8, b.mr.lkey)])),
        refusal(v.SRQ, b.pd, too_large),
    )


# ---- Datagrams ----


def datagram_pair(rig, **options):
    return rig.pair(qp_type=e.IBV_QPT_UD, **options)


@scenario
def datagrams_of_every_size(rig):
    a, b = datagram_pair(rig)
    sizes = [0, 1, 100, 4096]
    for at, size in enumerate(sizes):
        b.receive((at * 5000, GRH_BYTES), (at * 5000 + 51, size + at % 2))
    b.receive((30000, 200))
    a.post(*(a.datagram(b, (at, size)) for at, size in enumerate(sizes)))
    a.post(a.datagram(b, (0, 3), (50, 9), imm=77, flags=e.IBV_SEND_SIGNALED | e.IBV_SEND_INLINE))
    saw = a.take(5), b.take(5)
    for offset in (0, 5000, 10000, 15000, 30000):
        b.erase_header(offset)
    return saw


@scenario
def one_queue_pair_hears_from_several(rig):
    a, b = datagram_pair(rig, shares_receives=True)
    c, d = datagram_pair(rig, like=(a, b))
    saw = []
    for at, (sender, receiver) in enumerate([(a, b), (c, b), (a, d)]):
        b.receive((at * 100, 100))
        sender.post(sender.datagram(receiver, (0, 8)))
        saw += [a.take(1), b.take(1)]
        b.erase_header(at * 100)
    return saw


@scenario
def stray_datagrams_are_dropped(rig):
    a, b = datagram_pair(rig)
    _, reliable = rig.pair()
    b.receive((0, 100))
    reliable.receive((0, 100))
    a.post(a.datagram(b, (0, 1), qkey=QKEY + 1), a.datagram(b, (0, 2), number=0x7777))
    a.post(a.datagram(reliable, (0, 3)), a.datagram(b, (0, 4)))
    saw = a.take(4), b.take(1), reliable.take(0)
    b.erase_header(0)
    return saw


@scenario
def a_datagram_with_no_receive_is_dropped(rig):
    a, b = datagram_pair(rig)
    _, other = datagram_pair(rig)
    other.receive((0, 100))
    a.post(a.datagram(b, (0, 1)), a.datagram(other, (0, 2)))
    saw = a.take(2), other.take(1)
    other.erase_header(0)
    b.receive((0, 100))
    return *saw, b.take(0)


@scenario
def a_datagram_larger_than_its_receive(rig):
    a, b = datagram_pair(rig)
    b.receive((0, GRH_BYTES + 7))
    b.receive((100, 100))
    a.post(a.datagram(b, (0, 8)))
    saw = a.take(1), b.take(1)
    b.erase_header(0)
    return saw


@scenario
def a_datagram_larger_than_the_mtu(rig):
    a, b = datagram_pair(rig)
    b.receive((0, 5000))
    a.post(a.datagram(b, (0, 4097)))
    return a.take(1), b.take(0)


@scenario
def a_datagram_with_a_wrong_lkey(rig):
    a, b = datagram_pair(rig)
    a.post(a.datagram(b, (0, 8), lkey=a.mr.lkey ^ 0x5500), a.datagram(b, (0, 8)))
    return a.take(2)


@scenario
def a_datagram_queue_pair_has_its_own_states(rig):
    a, b = datagram_pair(rig, connect=False)
    place = e.IBV_QP_STATE | e.IBV_QP_PKEY_INDEX | e.IBV_QP_PORT
    attr = a.attr(b, qp_state=e.IBV_QPS_INIT)
    return (
        refusal(a.qp.modify, attr, place),
        refusal(a.qp.modify, attr, place | e.IBV_QP_QKEY | e.IBV_QP_ACCESS_FLAGS),
        refusal(a.qp.modify, attr, place | e.IBV_QP_QKEY),
        refusal(a.post, a.datagram(b, (0, 8))),
        refusal(a.enter, e.IBV_QPS_RTR),
        refusal(a.enter, e.IBV_QPS_RTS),
        a.qp.query(e.IBV_QP_QKEY)[0].qkey == QKEY,
    )


def main():
    outcomes, wanted = {}, os.environ.get("SCENARIO", "")
    with Rig(*sys.argv[2:]) as rig:
        for function in SCENARIOS:
            if wanted in function.__name__:
                outcomes[function.__name__] = {"saw": function(rig), "ends": rig.conclude()}
    lines = [f"{json.dumps(name)}: {json.dumps(outcome)}" for name, outcome in outcomes.items()]
    print("{", ",\n".join(lines), "}", sep="\n")


main()
