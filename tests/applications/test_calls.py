"""`Endpoint.handle` and `Connection.call`."""

import asyncio
import contextlib
import mmap
import random
import sys
import threading
import tracemalloc

import numpy as np
import pytest

import aiotbrdma as rdma
from aiotbrdma import sync
from aiotbrdma._api.calls import ProgramCalls
from aiotbrdma._control.calls import MOST_CALLS, Message, trailer
from aiotbrdma._control.channels import Service
from aiotbrdma._engine.native import pin
from aiotbrdma.testing import connected_pair

from support import MIB, eventually, pattern, stays_pending


async def echo(conn, request):
    return request


class Gate:
    """A handler that waits until it is opened."""

    def __init__(self):
        self.opened, self.running, self.most, self.cancelled = asyncio.Event(), 0, 0, 0

    async def __call__(self, conn, request):
        self.running += 1
        self.most = max(self.most, self.running)
        try:
            await self.opened.wait()
        except asyncio.CancelledError:
            self.cancelled += 1
            raise
        finally:
            self.running -= 1
        return request


async def test_each_reply_reaches_its_caller_whatever_the_order_and_the_size(pair):
    chance = random.Random(1)

    async def slowly(conn, request):
        assert conn is pair.to_client
        await asyncio.sleep(chance.random() / 100)
        return [b"<", np.frombuffer(request, np.uint8), b">"] if len(request) % 2 else request

    pair.server.handle("wrap", slowly)
    sizes = [0, 1, 64, 16373, 16384, 65536, 65537, MIB + 1, *chance.sample(range(200_000), 50)]
    requests = [pattern(size, size).tobytes() for size in sizes]
    replies = await asyncio.gather(*(pair.to_server.call("wrap", each) for each in requests))
    assert replies == [b"<%b>" % each if len(each) % 2 else each for each in requests]
    assert {type(reply) for reply in replies} == {bytearray}


async def test_either_end_calls_and_a_handler_may_call_back(pair):
    pair.client.handle("größe", echo)
    pair.server.handle("ask back", lambda conn, request: conn.call("größe", [request, b"!"]))
    pair.server.handle("nothing", lambda *_: asyncio.sleep(0))
    assert await pair.to_server.call("ask back", np.arange(2, dtype=np.uint8)) == b"\0\1!"
    assert await pair.to_server.call("nothing") == b""


async def test_failures_are_told_and_harm_nothing(pair, caplog):
    async def fail(conn, request):
        match bytes(request):
            case b"bug":
                raise KeyError("\x1b[2J")
            case b"refusal":
                raise rdma.CallError("no such prompt")
            case b"cancelled":
                raise asyncio.CancelledError
        return "text"

    pair.server.handle("fail", fail)
    pair.server.handle("plain", lambda conn, request: b"")
    pair.server.handle("echo", echo)
    for name, request, words in [
        ("ehco", b"", "no handler.*'echo'"),
        ("fail", b"bug", "KeyError"),
        ("fail", b"refusal", "no such prompt"),
        ("fail", b"cancelled", "cancelled"),
        ("fail", b"", "reply could not be sent"),
        ("plain", b"", "async def"),
    ]:
        with pytest.raises(rdma.CallError, match=words) as caught:
            await pair.to_server.call(name, request)
        assert str(caught.value).isprintable()
    assert "KeyError" in caplog.text
    assert "no such prompt" not in caplog.text
    for name, request in [(b"echo", b""), ("echo", "text")]:
        with pytest.raises(TypeError):
            await pair.to_server.call(name, request)
    assert await pair.to_server.call("echo", b"still") == b"still"


async def test_memory_that_fails_is_an_error_and_no_hang(cabled, tmp_path):
    with (tmp_path / "file").open("w+b") as file:
        file.truncate(MIB)
        shrunk = mmap.mmap(file.fileno(), MIB)
        file.truncate(0)
    cabled.server.handle("echo", echo)
    cabled.server.handle("shrunk", lambda *_: asyncio.sleep(0, shrunk))
    with pytest.raises(rdma.AccessError):
        await cabled.to_server.call("echo", shrunk)
    with pytest.raises(rdma.CallError):
        await cabled.to_server.call("shrunk")
    assert await cabled.to_server.call("echo", b"still") == b"still"


@pytest.mark.parametrize("nbytes", [8, 8 * MIB])
async def test_a_cancelled_call_leaves_nothing_behind(pair, nbytes):
    pair.server.handle("wait", gate := Gate())
    ours, theirs = (conn._peer.calls for conn in (pair.to_server, pair.to_client))
    for turns in [*range(6), None]:
        request = bytearray(nbytes)
        call = asyncio.create_task(pair.to_server.call("wait", request))
        for _ in range(turns or 0):
            await asyncio.sleep(0)
        await eventually(lambda turns=turns: turns is not None or gate.running)
        call.cancel()
        await asyncio.wait([call])
        request.clear()  # which a buffer that is still pinned refuses
        await eventually(lambda: not (ours._awaited or theirs._running or gate.running))
    assert gate.cancelled
    assert (ours._awaited_bytes, theirs._running_bytes) == (0, 0)
    gate.opened.set()
    assert await pair.to_server.call("wait", b"next") == b"next"


@pytest.mark.parametrize("limit", ["calls", "bytes"])
async def test_calls_beyond_the_limit_wait_their_turn(pair, monkeypatch, limit):
    most = MOST_CALLS
    if limit == "bytes":
        monkeypatch.setattr(ProgramCalls, "most_bytes", 8 * (most := 100))
    pair.server.handle("wait", gate := Gate())
    requests = [number.to_bytes(8) for number in range(2 * most)]
    calls = asyncio.gather(*(pair.to_server.call("wait", each) for each in requests))
    await eventually(lambda: gate.running == most)
    assert await stays_pending(calls)
    assert await pair.to_server.regions() == []
    gate.opened.set()
    assert await calls == requests
    assert gate.most == most


async def test_a_peer_that_ignores_the_limit_is_dropped(pair):
    pair.server.handle("wait", gate := Gate())
    channel = pair.to_server._peer.channel(Service.CALLS)
    for number in range(MOST_CALLS + 1):
        channel.send(pin(trailer(Message.CALL, number, b"wait")))
    assert isinstance(await pair.to_client.wait_closed(), rdma.PeerLostError)
    assert gate.most <= MOST_CALLS
    assert not gate.running


async def test_large_requests_and_replies_are_not_copied(pair):
    data = pattern(32 * MIB)
    pair.server.handle("echo", echo)
    tracemalloc.start()
    try:
        reply = await pair.to_server.call("echo", data)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert np.array_equal(np.frombuffer(reply, np.uint8), data)
    assert peak < 2.5 * data.nbytes  # each end has received it, and waits for the next


@pytest.mark.parametrize("ending", ["close", "abort"])
async def test_the_end_of_the_connection_ends_calls_and_handlers(pair, ending):
    pair.server.handle("wait", gate := Gate())
    calls = [asyncio.create_task(pair.to_server.call("wait")) for _ in range(MOST_CALLS + 2)]
    await eventually(lambda: gate.running == MOST_CALLS)
    await pair.to_client.close() if ending == "close" else pair.to_client.abort()
    for call in [*calls, pair.to_server.call("wait")]:
        with pytest.raises(rdma.ConnectionClosedError):
            await call
    for conn in (pair.to_server, pair.to_client):
        assert (await conn.wait_closed() is None) == (ending == "close")
    assert gate.cancelled == MOST_CALLS


async def test_calls_that_meet_an_orderly_close_say_that_it_is_closed(caplog):
    async def call_on(conn):
        with pytest.raises(rdma.ConnectionClosedError):  # noqa: PT012
            while True:
                with contextlib.suppress(rdma.CallError):
                    await conn.call("post")

    for turns in range(20):
        async with connected_pair(rails=1) as pair:
            pair.server.handle("post", lambda conn, _: conn.send(b""))
            calling = asyncio.gather(*(call_on(pair.to_server) for _ in range(4)))
            for _ in range(turns):
                await asyncio.sleep(0)
            await pair.to_client.close()
            await calling
    assert "Traceback" not in caplog.text


async def test_a_reply_that_was_sent_before_a_close_arrives(pair):
    replied = asyncio.Event()

    async def last(conn, request):
        replied.set()
        return pattern(4 * MIB)

    pair.server.handle("last", last)
    call = asyncio.create_task(pair.to_server.call("last"))
    await replied.wait()
    await pair.server.close()
    assert await call == pattern(4 * MIB).tobytes()


async def test_a_call_runs_once_through_a_cut_in_its_middle(cabled):
    requests = []

    async def note(conn, request):
        requests.append(request)
        return request

    cabled.server.handle("note", note)
    cabled.cables[0].cut(after_bytes=100_000)
    assert [rail.state for rail in cabled.to_server.rails] == ["up"] * 3
    sent = []
    while cabled.to_server.rails[0].state == "up":
        sent.append(pattern(4 * MIB, len(sent)).tobytes())
        assert await cabled.to_server.call("note", sent[-1]) == sent[-1]
    assert requests == sent


def test_the_blocking_twins():
    may_end, threads = threading.Event(), set()

    def answer(conn, request):
        threads.add(threading.current_thread())
        if request == b"slow":
            may_end.wait()
        return [conn.call("name"), request]

    with sync.Endpoint() as server, sync.Endpoint() as client:
        server.handle("answer", answer)
        client.handle("name", lambda conn, request: b"client ")
        with pytest.raises(TypeError, match="plain function"):
            server.handle("echo", echo)
        conn = client.connect(f"tcp://127.0.0.1:{server.listen('tcp://127.0.0.1:0').port}")
        with pytest.raises(TimeoutError):
            conn.call("answer", b"slow", timeout=0.05)
        assert conn.call("answer", b"quick") == b"client quick"
        with pytest.raises(rdma.CallError, match="no handler"):
            conn.call("unknown")
        for ending in (lambda *_: next(iter([])), lambda *_: sys.exit(3)):
            server.handle("odd", ending)
            with pytest.raises(rdma.CallError, match="it raised S"):
                conn.call("odd")
        may_end.set()
        for thread in list(threads):
            thread.join()
        conn.close()
        assert conn.wait_closed() is None
