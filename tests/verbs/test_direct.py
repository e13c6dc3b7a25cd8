"""aiotbrdma.verbs.direct: write-only queue pairs, mapped regions, rings and mailboxes."""

import asyncio
import mmap
import random
import subprocess
import threading
import weakref

import numpy as np
import pytest

import aiotbrdma as rdma
from aiotbrdma import verbs
from aiotbrdma.verbs import direct
from aiotbrdma.verbs import enums as e
from aiotbrdma.verbs.direct import MailboxState

from support import KIB, MIB, eventually, pattern
from support.native import build_mailbox_player
from support.processes import spawn, tell
from support.queue_pairs import ALL_ACCESS, ends_on, join, new_end

WRITE, READ = e.IBV_WR_RDMA_WRITE, e.IBV_WR_RDMA_READ


def write_qp(pair, source, depth=64):
    b, context = new_end(verbs.Context(pair.server), 64 * KIB), verbs.Context(pair.client)
    mr, cq = verbs.MR(verbs.PD(context), source, ALL_ACCESS), verbs.CQ(context, depth)
    qp = direct.WriteQP(mr, cq, rkey=b.mr.rkey, remote_addr=b.mr.buf, max_send_wr=depth)
    join(qp, b.qp)
    return qp, mr, b


async def test_a_write_only_queue_pair_takes_offsets_and_grants_nothing(pair):
    qp, mr, b = write_qp(pair, source := pattern(1000).copy())
    qp.write(10, 500, 90, signaled=False)
    qp.write(0, 0, 10, wr_id=7)
    assert [(done.wr_id, done.status) for done in await qp.scq.wait(2)] == [(7, 0)]
    assert bytes(b.memory[:10]) + bytes(b.memory[500:591]) == bytes(source[:100]) + b"\0"
    assert not hasattr(qp, "post_send")
    b.post(READ, 0, 8, to=mr)
    assert await b.statuses() == [e.IBV_WC_REM_INV_REQ_ERR]


# ---- Mapped regions ----


async def test_parts_of_any_memory_act_as_one_region(any_pair, tmp_path):
    a, b = ends_on(any_pair.client, any_pair.server, 2 * MIB)
    region = direct.MappedRegion(b.qp.pd, 2**50, ALL_ACCESS)
    (path := tmp_path / "part").write_bytes(bytes(MIB))
    with path.open("r+b") as file:
        parts = [
            np.zeros(70_001, np.uint8),
            bytearray(3),
            mmap.mmap(file.fileno(), 0),
            np.zeros(MIB, np.uint8),
        ]
    at = start = 2**40
    for part in parts:
        region.map(at, part)
        at += len(part)
    a.memory[:] = sent = pattern(2 * MIB)
    a.post(WRITE, 0, 2 * MIB, to=region, at=start)
    assert await a.statuses() == [0]
    assert b"".join(map(bytes, parts))[: 2 * MIB] == bytes(sent)
    assert path.read_bytes() == bytes(sent[70_004 : 70_004 + MIB])
    a.memory[:] = 0
    a.post(READ, 0, 2 * MIB, to=region, at=start)
    assert await a.statuses() == [0]
    assert np.array_equal(a.memory, sent)
    region.close()
    parts[2].close()


async def test_maps_and_unmaps_agree_with_a_model(pair):
    a, b = ends_on(pair.client, pair.server, 64)
    region, dice = direct.MappedRegion(b.qp.pd, 64, ALL_ACCESS), random.Random(1)
    model, buffers = [None] * 64, {}
    for number in range(1, 200):
        low, high = sorted(dice.choices(range(65), k=2))
        if dice.random() < 0.75:
            region.map(low, buffer := np.arange(number, number + high - low).astype(np.uint8))
            model[low:high] = [(number, value) for value in buffer.tolist()]
            buffers[number] = weakref.ref(buffer)
            del buffer
        else:
            region.unmap(low, high - low)
            model[low:high] = [None] * (high - low)
        assert {n for n, alive in buffers.items() if alive() is not None} == {
            m[0] for m in model if m
        }
        low, high = sorted(dice.sample(range(65), 2))
        a.post(READ, 0, high - low, to=region, at=low)
        if all(model[low:high]):
            assert await a.statuses() == [0]
            assert a.memory[: high - low].tolist() == [value for _, value in model[low:high]]
        else:
            assert await a.statuses() == [e.IBV_WC_REM_ACCESS_ERR]
            for qp in (a.qp, b.qp):
                qp.modify(verbs.QPAttr(e.IBV_QPS_RESET), e.IBV_QP_STATE)
            join(a.qp, b.qp)
    with pytest.raises(ValueError, match="outside"):
        region.map(60, bytearray(5))


@pytest.mark.parametrize("nbytes", [4 * KIB, 3 * MIB])
async def test_no_byte_enters_a_buffer_once_its_part_is_remapped(any_pair, nbytes):
    """The writes go on without an error, and each buffer that is taken out stays as it is left."""
    a, b = ends_on(any_pair.client, any_pair.server, nbytes)
    a.memory[:] = 1
    region, third = direct.MappedRegion(b.qp.pd, nbytes, ALL_ACCESS), nbytes // 3
    region.map(0, np.zeros(nbytes, np.uint8))
    stop, statuses, retired = threading.Event(), [], []

    def write_on():
        while not stop.is_set() and not any(statuses):
            for _ in range(4):
                a.post(WRITE, 0, nbytes, to=region)
            statuses.extend(asyncio.run(a.statuses(4)))

    writing = asyncio.create_task(asyncio.to_thread(write_on))
    try:
        for _ in range(20):
            region.map(third, current := np.zeros(third, np.uint8))
            for buffer in retired[-1:]:
                buffer[:] = 2
            await eventually(lambda current=current: current[third // 2] or writing.done(), 100)
            retired.append(current)
        assert not any(statuses)
        region.unmap(third, third)
        current[:] = 2
        await asyncio.wait([writing], timeout=100)
    finally:
        stop.set()
        await writing
    assert e.IBV_WC_REM_ACCESS_ERR in statuses
    assert all((buffer == 2).all() for buffer in retired)


# ---- Rings ----


async def reap_all(rings, count):
    found = []
    while len(found) < count:
        found += rings.reap().tolist()
        await asyncio.sleep(0)
    return np.array(found, rings.completions.dtype)


async def test_thousands_of_writes_go_round_the_rings(pair):
    qp, _, b = write_qp(pair, source := pattern(64 * KIB).copy(), depth=1000)
    rings, order, done = direct.Rings(qp), np.random.default_rng(0).permutation(8192), []
    assert rings.entries == 1024
    while (posted := int(rings.doorbell["submitted"])) < 8192:
        batch = rings.reserve(min(700, 8192 - posted))
        rows = batch["wr_id"] = np.arange(posted, posted + len(batch))
        batch["local_offset"], batch["remote_offset"] = 8 * rows, 8 * order[rows]
        batch["length"], batch["send_flags"] = 8, e.IBV_SEND_SIGNALED
        rings.submit(len(batch))
        done.append(await reap_all(rings, len(batch)))
    assert np.concatenate(done)[["wr_id", "status"]].tolist() == [(row, 0) for row in range(8192)]
    assert np.array_equal(b.memory.view("u8")[order], source.view("u8"))


async def test_a_refused_write_stops_its_batch_exactly_there(any_pair):
    qp, _, b = write_qp(any_pair, source := pattern(64 * KIB).copy(), depth=1024)
    rings = direct.Rings(qp)
    batch = rings.reserve(1000)
    batch["local_offset"] = batch["remote_offset"] = 61 * np.arange(1000)
    batch["length"], batch["send_flags"] = 61, e.IBV_SEND_SIGNALED
    batch["remote_offset"][345] = 2**64 - 1
    rings.submit(1000)
    expected = [0] * 345 + [e.IBV_WC_REM_ACCESS_ERR] + [e.IBV_WC_WR_FLUSH_ERR] * 654
    assert (await reap_all(rings, 1000))["status"].tolist() == expected
    assert bytes(b.memory) == bytes(source[: 61 * 345]).ljust(64 * KIB, b"\0")


async def test_the_bare_doorbell_takes_every_kind_of_request(pair):
    a, b = ends_on(pair.client, pair.server)
    rings = direct.Rings(a.qp)
    a.memory[:8], batch = 1, rings.requests[:4]
    b.receive(100, 8)
    batch["opcode"] = [WRITE, e.IBV_WR_ATOMIC_FETCH_AND_ADD, READ, e.IBV_WR_SEND_WITH_IMM]
    batch["addr"], batch["lkey"] = a.mr.buf + np.array([0, 8, 16, 16]), a.mr.lkey
    batch["remote_addr"], batch["rkey"] = b.mr.buf, b.mr.rkey
    batch["length"], batch["compare_add"], batch["imm_data"] = 8, 5, 9
    rings.doorbell["submitted"] += 4
    await eventually(lambda: rings.ring() or rings.doorbell["completed"] == 4)
    assert rings.completions[["status", "opcode"]][:4].tolist() == [(0, 1), (0, 4), (0, 2), (0, 0)]
    assert (await b.take())[0].imm_data == 9
    assert b.memory[100:108].tolist() == [6, 1, 1, 1, 1, 1, 1, 1]


async def test_nonsense_in_the_rings_is_refused(pair):
    a, _ = ends_on(pair.client, pair.server)
    rings = direct.Rings(a.qp)
    rings.reserve(2)["opcode"] = 77
    with pytest.raises(verbs.VerbsError, match="supported") as refusal:
        rings.submit(2)
    assert (refusal.value.bad_wr["opcode"], rings.doorbell["submitted"]) == (77, 0)
    for count, value in (("submitted", 65), ("reaped", 1)):
        rings.doorbell[count] = value
        with pytest.raises(verbs.VerbsError, match="out of step"):
            rings.ring()
        rings.doorbell[count] = 0
    wild = rings.reserve(1)
    wild["opcode"], wild["addr"], wild["length"], wild["send_flags"] = (
        WRITE,
        8,
        8,
        e.IBV_SEND_INLINE,
    )
    rings.submit(1)
    assert (await reap_all(rings, 1))["status"] == [e.IBV_WC_LOC_PROT_ERR]


# ---- Mailboxes ----


class Layout:
    """A mailbox's memory, by the offsets of docs/verbs.md."""

    def __init__(self, mailbox):
        words = mailbox.memory.view("u8")
        assert bytes(mailbox.memory[:8]) == b"MAILBOX1"
        self.header, (slots, slot_bytes) = words[:32], words[1:3].tolist()
        rings = mailbox.memory[256:-64].reshape(2, -1)
        self.letters = [ring[: 64 * slots].view("u8").reshape(slots, 8) for ring in rings]
        self.payloads = [ring[64 * slots :].reshape(slots, slot_bytes) for ring in rings]

    def post(self, n, payload, nbytes=None, flag=None):
        slot = n % len(self.letters[0])
        self.payloads[0][slot, : len(payload)] = payload
        self.letters[0][slot, :2] = 100 + n, len(payload) if nbytes is None else nbytes
        self.letters[0][slot, 2] = n + 1 if flag is None else flag

    async def receive(self, n):
        letter, payload = (ring[1][n % len(ring[1])] for ring in (self.letters, self.payloads))
        await eventually(lambda: letter[2] == n + 1)
        assert letter[0] == 100 + n
        copy = payload[: letter[1]].copy()
        self.header[24] = n + 1
        return copy


async def mailboxes(pair, **shape):
    a, b = (direct.Mailbox(verbs.Context(end), **shape) for end in (pair.client, pair.server))
    a.connect(b.address)
    b.connect(a.address)
    await a.wait_open()
    await b.wait_open()
    return a, b


@pytest.mark.parametrize("slots", [1, 3])
async def test_letters_arrive_whole_and_wait_for_a_slow_receiver(pair, slots):
    a, b = await mailboxes(pair, slots=slots, slot_bytes=MIB)
    sender, receiver = Layout(a), Layout(b)
    letters = [pattern(size, size) for size in (0, 1, MIB, 17_000, 64, MIB - 1, 5, 300_000)]

    async def send_all():
        for n, letter in enumerate(letters):
            await eventually(lambda n=n: n - a.sent < slots)
            sender.post(n, letter)

    sending = asyncio.create_task(send_all())
    await eventually(lambda: a.sent == slots)
    await asyncio.sleep(0.1)
    assert a.sent == slots
    for n, letter in enumerate(letters):
        assert np.array_equal(await receiver.receive(n), letter)
    await sending
    a.close()
    await eventually(lambda: b.state == MailboxState.PEER_GONE)
    assert a.state == MailboxState.CLOSED


@pytest.mark.parametrize("fault", [{"nbytes": 4097}, {"nbytes": 2**32 + 8}, {"flag": 7}])
async def test_a_bad_descriptor_ends_the_mailbox_and_moves_nothing(pair, fault):
    a, b = await mailboxes(pair)
    sender, receiver = Layout(a), Layout(b)
    sender.header[1:3] = 2**40  # the engine keeps the shape to itself
    sender.post(1, pattern(8), **fault)
    sender.post(0, pattern(8))
    assert np.array_equal(await receiver.receive(0), pattern(8))
    await eventually(
        lambda: (a.state, b.state) == (MailboxState.BAD_DESCRIPTOR, MailboxState.PEER_GONE)
    )
    assert not receiver.letters[1][1:].any()
    assert not receiver.payloads[1][1:].any()


async def test_a_mailbox_may_lie_in_the_users_memory_and_checks_its_peer(pair):
    context, size = verbs.Context(pair.client), direct.Mailbox.size(4, 64)
    own = direct.Mailbox(context, slots=4, slot_bytes=64, buffer=(memory := mmap.mmap(-1, size)))
    assert memory[:8] == b"MAILBOX1"
    for call, words in [
        (lambda: own.connect(direct.Mailbox(context).address), "make them equal"),
        (lambda: own.connect(b"nonsense"), "mailbox.address"),
        (lambda: own.path, "share yourself"),
        (lambda: direct.Mailbox(context, slot_bytes=100), "multiple of 64"),
        (lambda: direct.Mailbox(context, buffer=memory), "needs"),
    ]:
        with pytest.raises(ValueError, match=words):
            call()
    context.close()
    with pytest.raises(rdma.ConnectionClosedError, match="CLOSED"):
        await own.wait_open()


ROUNDS = 600


async def play(player, side):
    with verbs.Context() as context:
        mailbox = direct.Mailbox(context)
        tell(mailbox.address.hex())
        mailbox.connect(bytes.fromhex(input()))
        await mailbox.wait_open()
        thread = context._thread
        ((connection, _),) = context._directory._peers.values()

        def links_in_use():
            rails = connection.rail_stats()
            return sorted(rail.url[-5:] for rail in rails if rail.state == "up")

        def block_the_loop():
            tell(mailbox.path)
            input()
            subprocess.run([player, mailbox.path, side, str(ROUNDS)], check=True)

        await eventually(lambda: thread.call(links_in_use) == ["rail0", "rail1"])
        tell("ready")
        input()
        thread.call(block_the_loop)
        await eventually(lambda: mailbox.sent == ROUNDS)
        tell(mailbox.sent)
        input()


def prompt(*processes):
    for process in processes:
        print(file=process.stdin, flush=True)


@pytest.mark.one_loop
@pytest.mark.slow
async def test_c_programs_play_on_two_hosts_through_a_cut_while_both_loops_are_blocked(
    hosts, tmp_path
):
    player = build_mailbox_player(tmp_path)
    hosts.join(0, 0)
    with (
        spawn(play, player, "ping", namespace=hosts.hosts[0], stdin=subprocess.PIPE) as ping,
        spawn(play, player, "pong", namespace=hosts.hosts[1], stdin=subprocess.PIPE) as pong,
    ):
        for teller, hearer in ((ping, pong), (pong, ping)):
            print(await teller.hear(), file=hearer.stdin, flush=True)
        assert [await ping.hear(), await pong.hear()] == ["ready"] * 2
        prompt(ping, pong)
        path, _ = await ping.hear(), await pong.hear()
        header = np.memmap(path, "u8", "r", shape=32)
        for link in hosts.links:
            link.shape(1, burst_bytes=10_000)  # so that the game outlasts the cutting
        before = [link.bytes_sent() for link in hosts.links]
        prompt(ping, pong)
        await eventually(lambda: header[16] >= 20)
        loads = [
            link.bytes_sent() - earlier for link, earlier in zip(hosts.links, before, strict=True)
        ]
        hosts.links[loads.index(max(loads))].cut()
        assert header[16] < ROUNDS
        assert [await ping.hear(), await pong.hear()] == [ROUNDS, ROUNDS]
