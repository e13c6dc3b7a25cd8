"""Promise 6, encryption, and peers that mean harm."""

import asyncio
import contextlib
import json
import resource
import socket
from urllib.parse import urlsplit

import numpy as np
import psutil
import pytest

import aiotbrdma as rdma
from aiotbrdma._control import handshake, table
from aiotbrdma._control import server as control_server
from aiotbrdma.testing import Cable

from support import MIB, SECRET, eventually, expose, intruder, pattern, shm_url
from support.intruder import intrude, key_of
from support.pairs import ANY_PORT, pair_on
from support.processes import spawn, tell


@pytest.fixture
async def server():
    async with rdma.Endpoint(name="server") as endpoint:
        endpoint.listener = await endpoint.listen(ANY_PORT)
        (endpoint.url,) = endpoint.listener.urls
        endpoint.register(b"served", "proof")
        yield endpoint
        await is_serving(endpoint.url)
        for connection in endpoint._table.peers.values():
            connection.abort()


async def is_serving(url):
    async with rdma.Endpoint() as honest:
        assert (
            await (await (await honest.connect(url)).region("proof")).read()
        ).tobytes() == b"served"


@contextlib.contextmanager
def recording(url):
    with Cable(url) as cable:
        cable.heard = {"to_server": b"", "to_client": b""}

        def alter(data, direction):
            cable.heard[direction] += data
            return data

        cable.alter = alter
        yield cable


async def nobody_was_let_in(listener):
    with pytest.raises(TimeoutError):
        await asyncio.wait_for(listener.accept(), 0.05)


async def test_a_wrong_secret_is_refused_with_the_remedy(server, caplog):
    async with rdma.Endpoint(secret=SECRET + "!") as client:
        with pytest.raises(rdma.AuthenticationError, match="same `secret`"):
            await client.connect(server.url, timeout=600)
    assert "different secret" in caplog.text
    await nobody_was_let_in(server.listener)


async def test_shm_proves_the_secret_too(server):
    async with rdma.Endpoint(secret=SECRET + "!") as client:
        with pytest.raises(rdma.AuthenticationError, match="different secret"):
            await client.connect(*(await server.listen(shm_url())).urls)


async def test_a_recorded_handshake_holds_no_secret_and_opens_nothing(server):
    with recording(server.url) as cable:
        await is_serving(cable.url)
    await server.listener.accept()
    assert all(SECRET.encode() not in heard for heard in cable.heard.values())
    async with intrude(server.url) as replayer:
        replayer.writer.write(cable.heard["to_server"])
        assert await replayer.is_dropped()
    await nobody_was_let_in(server.listener)

    with pytest.raises(rdma.AuthenticationError):
        await connect_to_one_who_says(cable.heard["to_client"])


async def connect_to_one_who_says(answer):
    async def impersonate(reader, writer):
        writer.write(answer)
        with contextlib.suppress(OSError), contextlib.closing(writer):
            await reader.read()

    async with (
        await asyncio.start_server(impersonate, "127.0.0.1", 0) as fake,
        rdma.Endpoint() as client,
    ):
        await client.connect(f"tcp://127.0.0.1:{fake.sockets[0].getsockname()[1]}", timeout=0.5)


@pytest.mark.parametrize("version", [2, 99])
async def test_another_version_is_told_both_versions(server, caplog, version):
    with pytest.raises(rdma.ConnectError, match=rf"version {version} and this end version 3\b"):
        await connect_to_one_who_says(intruder.message(b"", version=version))
    async with intrude(server.url) as future:
        future.writer.write(intruder.message(b"from the future", version=version))
        assert await future.reader.readexactly(12) == intruder.message(b"", version=3)
    assert f"version {version} and this end version 3" in caplog.text


async def test_something_else_on_the_port_is_named():
    with pytest.raises(rdma.ConnectError, match="not aiotbrdma"):
        await connect_to_one_who_says(b"HTTP/1.1 400 Bad Request\r\n\r\n")


async def test_a_rail_joins_only_its_own_connection(server):
    with recording(server.url) as cable:
        async with rdma.Endpoint() as client:
            await client.connect(cable.url)
            heard = cable.heard["to_server"]
            request = json.JSONDecoder().raw_decode(heard[104:].decode("latin-1"))[0]
            for claim in (request, request | {"is_first": False}, {"is_first": False}):
                async with intrude(server.url) as other:
                    assert (
                        "not this connection's peer" in (await other.shake_hands(**claim))["reason"]
                    )
            assert len((await server.listener.accept()).rails) == 1


async def test_a_peers_name_stays_text(server):
    async with intrude(server.url) as peer:
        await peer.shake_hands(name="a\x1b[2J\nb\u202e" + "c" * 1000)
        assert (await server.listener.accept()).peer == "a?[2J?b?" + "c" * 247


async def test_a_bad_request_fails_alone(server):
    memory = np.zeros(8, np.uint8)
    key = key_of(server.register(memory, access="w"))
    async with intrude(server.url) as peer:
        await peer.shake_hands()
        assert await peer.status_of(200) == 5  # unsupported
        assert await peer.status_of(intruder.WRITE, b"x", key=key + 1) == 1
        assert await peer.status_of(intruder.FETCH_ADD, bytes(8), key=key) == 2
        for offset in (8, 2**63, 2**64 - 1):
            assert await peer.status_of(intruder.WRITE, b"xx", key=key, offset=offset) == 3
        assert not memory.any()
        assert await peer.status_of(intruder.WRITE, b"ok", key=key, offset=6) == 0
    assert memory.tobytes() == b"\0\0\0\0\0\0ok"


async def test_an_early_stripe_is_held_until_its_turn(server):
    memory = np.zeros(3, np.uint8)
    key = intruder.key_of(server.register(memory, access="w"))
    async with intrude(server.url) as peer:
        await peer.shake_hands()
        held = await peer.status_of(intruder.WRITE, b"BB", key=key, offset=1, skip=1, after=1)
        assert held == intruder.HELD
        assert not memory.any()
        assert await peer.status_of(intruder.WRITE, b"AA", key=key, skip=-2) == 0
    assert memory.tobytes() == b"ABB"


BREACHES = {
    "a message beyond its credit": lambda p: p.send(
        intruder.MESSAGE, b"x", size=2**40, flags=intruder.CHARGED
    ),
    "a message that was not granted": lambda p: p.send(intruder.MESSAGE, b"x", size=2**40),
    "a message with a gap": lambda p: [
        p.send(intruder.MESSAGE, b"x", size=2, flags=intruder.CHARGED) for _ in range(2)
    ],
    "credit that was never used": lambda p: p.send(intruder.CREDIT, size=1),
    "an endless read": lambda p: p.send(intruder.READ, size=2**31),
    "more early stripes than may be held": lambda p: [
        p.send(intruder.WRITE, bytes(MIB), skip=1, after=1) for _ in range(16)
    ],
    "a row outside its operation": lambda p: [
        p.send(intruder.ROWS, (8).to_bytes(8, "little"), size=1),
        p.send(intruder.WRITE, b"x", size=8, flags=intruder.HAS_ROWS, skip=-1),
    ],
    "too many rows": lambda p: p.send(intruder.ROWS, bytes(8 * 1025), size=1),
    "a channel that cannot be": lambda p: p.send(
        intruder.MESSAGE, lane=2 * 131072, flags=intruder.CHARGED
    ),
}


@pytest.mark.parametrize("breach", BREACHES)
async def test_a_breach_of_protocol_ends_that_connection_alone(server, breach):
    async with intrude(server.url) as peer:
        await peer.shake_hands()
        connection = await server.listener.accept()
        BREACHES[breach](peer)
        with pytest.raises(rdma.PeerLostError, match="broke the protocol"):
            await connection.recv()


async def test_an_oversized_frame_breaks_its_rail(server):
    async with intrude(server.url) as peer:
        await peer.shake_hands()
        peer.send(intruder.WRITE, length=MIB + 1)
        assert await peer.is_dropped()


async def test_a_handshake_that_dawdles_is_dropped(server, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(control_server, "HANDSHAKE_SECONDS", 0.05)
        async with intrude(server.url) as peer:
            peer.writer.write(intruder.MAGIC)
            assert await peer.is_dropped()


async def serve_proof(descriptors):
    resource.setrlimit(resource.RLIMIT_NOFILE, (descriptors, descriptors))
    async with rdma.Endpoint() as endpoint:
        endpoint.register(b"served", "proof")
        tell((await endpoint.listen(ANY_PORT)).urls[0])
        await asyncio.Event().wait()


@pytest.mark.one_loop
@pytest.mark.parametrize("descriptors", [128, 1024])
async def test_a_crowd_of_strangers_is_bounded_and_keeps_no_one_out(descriptors):
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    with spawn(serve_proof, descriptors) as victim, contextlib.ExitStack() as crowd:
        url, process = await victim.hear(), psutil.Process(victim.pid)
        await is_serving(url)
        memory = process.memory_info().rss
        for number in range(1200):
            stranger = crowd.enter_context(
                socket.create_connection(("127.0.0.1", urlsplit(url).port))
            )
            if number >= 1000:
                noise = pattern(4000, number).tobytes()
                stranger.send(
                    [noise, intruder.message(noise), intruder.message(noise[:48])][number % 3]
                )
            if number % 400 == 399:
                await is_serving(url)
        assert process.num_fds() < control_server.MAX_HANDSHAKES + 64
        assert process.memory_info().rss - memory < 16 * MIB


@pytest.mark.parametrize("who", ["neither", "client", "server"])
async def test_either_end_can_require_encryption(who):
    known, memory = b"the quick brown fox " * 20_000, np.zeros(400_000, np.uint8)
    async with (
        rdma.Endpoint(encrypt=who == "server") as server,
        rdma.Endpoint(encrypt=who == "client") as client,
    ):
        server.register(memory, "quick brown name", access="rw")
        listener = await server.listen(ANY_PORT)
        with recording(*listener.urls) as cable:
            async with await client.connect(cable.url) as connection:
                remote = await connection.region("quick brown name")
                await remote.write(known)
                await remote[:100].write(known[:100])
                await connection.send(known)
                assert (await remote.read()).tobytes() == known
                assert connection.rails[0].detail == ("" if who == "neither" else "encrypted")
    for heard in cable.heard.values():
        assert len(heard) > len(known)
        assert (b"quick brown" in heard) == (who == "neither")


@pytest.mark.parametrize("direction", ["to_server", "to_client"])
async def test_encryption_cannot_be_stripped_on_the_way(server, direction):
    with Cable(server.url) as cable:
        cable.alter = lambda data, way: (
            data.replace(b'"encrypt": true', b'"encrypt":false') if way == direction else data
        )
        async with rdma.Endpoint(encrypt=True) as client:
            with pytest.raises(rdma.AuthenticationError):
                await client.connect(cable.url)


async def test_an_end_that_cannot_encrypt_says_so(server, monkeypatch):
    async with rdma.Endpoint(encrypt=True) as client:
        for module in (table, handshake):
            with monkeypatch.context() as patch:
                patch.setattr(module, "can_encrypt", lambda: False)
                with pytest.raises(rdma.ConnectError, match="libcrypto is not installed"):
                    await client.connect(server.url)


async def test_forged_bytes_never_reach_an_encrypted_region():
    with contextlib.ExitStack() as stack:
        cables = []

        def through_a_cable(urls):
            cables.append(stack.enter_context(Cable(*urls)))
            return [cables[0].url]

        async with pair_on(ANY_PORT, dial=through_a_cable, encrypt=True) as pair:
            memory, forged = np.zeros(MIB, np.uint8), []

            def forge(data, _):
                if len(data) < 20_000:
                    return data
                forged.append(True)
                return data[:10_000] + bytes([data[10_000] ^ 1]) + data[10_001:]

            cables[0].alter = forge
            write = expose(pair, memory).write(bytes(MIB))
            await eventually(lambda: len(forged) >= 3)
            assert not memory.any()
            write.cancel()
