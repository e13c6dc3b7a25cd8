"""What the two ends of a connection ask each other, and the tasks that serve a connection."""

import asyncio
import itertools

import pytest

import aiotbrdma as rdma
from aiotbrdma._control.calls import MOST_CALLS, Message, trailer
from aiotbrdma._control.channels import Service
from aiotbrdma._engine.native import CHANNELS, pin
from aiotbrdma._rails.wire import Code, Refusal

from support import eventually, stays_pending


@pytest.fixture
def peers(pair):
    return pair.to_server._peer, pair.to_client._peer


def test_the_services_share_out_every_channel_once():
    numbers = sorted(itertools.chain.from_iterable(service.value for service in Service))
    assert len(numbers) == len(set(numbers))
    assert numbers[-1] == CHANNELS - 1
    assert len(Service.UNASSIGNED.value) >= 16384


async def test_the_last_spare_channel_works(peers):
    ours, theirs = (peer.channel(Service.UNASSIGNED, -1) for peer in peers)
    await ours.send(pin(b"spare"))
    assert await theirs.receive(theirs.messages.command, pin(buffer := bytearray(5))) == 5
    assert buffer == b"spare"


async def test_a_slow_answer_holds_no_other_up_and_their_number_is_bounded(peers):
    asker, answerer = peers
    may_answer = asyncio.Event()

    async def slowly(n):
        await may_answer.wait()
        return {"n": n}

    answerer.serve("slow", slowly, n=int)
    slow = [asyncio.create_task(asker.ask("slow", n=n)) for n in range(MOST_CALLS - 1)]
    await asyncio.sleep(0)
    assert await asker.ask("ping") == {}
    slow.append(asyncio.create_task(asker.ask("slow", n=len(slow))))
    assert await stays_pending(slow[-1])
    assert await stays_pending(ping := asyncio.create_task(asker.ask("ping")))
    may_answer.set()
    assert await ping == {}
    assert await asyncio.gather(*slow) == [{"n": n} for n in range(MOST_CALLS)]


async def test_a_refusal_has_a_code_and_harms_nothing(peers, caplog):
    asker, answerer = peers
    with pytest.raises(Refusal) as refused:
        await asker.ask("of a later release")
    assert refused.value.code == Code.UNKNOWN_TOPIC

    async def fail():
        raise KeyError("a bug")

    answerer.serve("buggy", fail)
    with pytest.raises(ConnectionError, match="a bug"):
        await asker.ask("buggy")
    assert "KeyError" in caplog.text
    assert await asker.ask("ping") == {}


MALFORMED = {
    "no trailer": b"short",
    "no such kind": trailer(9, 0),
    "too long a name": trailer(Message.CALL, 0, b"ping")[1:],
    "a name that is no text": trailer(Message.CALL, 0, b"\xff"),
    "not JSON": b"not JSON" + trailer(Message.CALL, 0, b"ping"),
    "no object": b"[]" + trailer(Message.CALL, 0, b"ping"),
    "too deep": b"[" * 50_000 + trailer(Message.CALL, 0, b"ping"),
    "no fields": b"{}" + trailer(Message.CALL, 0, b"tb"),
    "too long": b"{}" + b" " * 70_000 + trailer(Message.CALL, 0, b"ping"),
    "far too long": bytes(5 << 20),
}


@pytest.mark.parametrize("message", MALFORMED.values(), ids=MALFORMED)
async def test_a_malformed_message_ends_the_connection(pair, peers, message):
    peers[0].channel(Service.QUESTIONS).send(pin(message))
    with pytest.raises(rdma.PeerLostError, match="protocol"):
        await pair.to_client.recv()


async def test_a_question_fails_when_its_connection_ends(pair, peers):
    peers[1].serve("never", asyncio.Event().wait)
    asking = asyncio.create_task(peers[0].ask("never"))
    assert await stays_pending(asking)
    pair.to_client.abort()
    with pytest.raises(rdma.ConnectionClosedError):
        await asking


async def test_a_helpers_exception_is_logged_and_helpers_end_with_the_connection(peers, caplog):
    async def fail():
        raise KeyError("a bug")

    peers[0].spawn(fail(), "faulty helper")
    waiting = peers[0].spawn(asyncio.Event().wait(), "patient helper")
    await eventually(lambda: "faulty helper" in caplog.text and "a bug" in caplog.text)
    await peers[0].close()
    assert waiting.cancelled()
