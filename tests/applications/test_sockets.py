"""`open_socket` and `accept_socket`. A TCP connection is the judge of how they behave."""

import asyncio
import contextlib
import socket

import psutil
import pytest

import aiotbrdma as rdma
from aiotbrdma import sync
from aiotbrdma._control.channels import Service
from aiotbrdma._control.tunnels import NUMBER, reset_on_close
from aiotbrdma._engine.native import pin

from support import MIB, eventually, pattern, stays_pending
from support.processes import spawn


@contextlib.asynccontextmanager
async def joined(pair):
    with await pair.to_server.open_socket() as near, await pair.to_client.accept_socket() as far:
        yield near, far


async def write(sock, data, *, ends=False):
    await asyncio.get_running_loop().sock_sendall(sock, data)
    if ends:
        sock.shutdown(socket.SHUT_WR)


async def read_all(sock):
    """Returns what came, and whether an end of stream followed it, and no error."""
    data = bytearray()
    with contextlib.suppress(ConnectionError):
        while part := await asyncio.get_running_loop().sock_recv(sock, MIB):
            data += part
        return data, True
    return data, False


async def half_closing(near, far):
    data = pattern(3 * MIB).tobytes()
    _, asked = await asyncio.gather(write(near, data, ends=True), read_all(far))
    _, answered = await asyncio.gather(write(far, data[::-1], ends=True), read_all(near))
    return asked, answered


async def closing(near, far):
    await write(near, b"last words")
    near.close()
    return await read_all(far)


async def resetting(near, far):
    await write(near, b"torn")
    reset_on_close(near).close()
    return await read_all(far)


async def writing_to_the_closed(near, far):
    far.close()
    with pytest.raises(ConnectionError):  # noqa: PT012
        while True:
            await write(near, bytes(65536))
            await asyncio.sleep(0)
    return "an error"


@pytest.mark.parametrize("play", [half_closing, closing, resetting, writing_to_the_closed])
async def test_it_behaves_as_tcp(pair, play):
    with (
        socket.create_server(("127.0.0.1", 0)) as server,
        socket.create_connection(server.getsockname()) as near,
        server.accept()[0] as far,
    ):
        near.setblocking(False)
        far.setblocking(False)
        expected = await play(near, far)
    async with joined(pair) as ends:
        assert await play(*ends) == expected
    await eventually(lambda: not (pair.to_server._peer.tunnels or pair.to_client._peer.tunnels))


async def test_asyncio_streams_get_every_cable_and_outlive_one(cabled):
    data = pattern(48 * MIB).tobytes()
    _, writer = await asyncio.open_connection(sock=await cabled.to_server.open_socket())
    reader, other = await asyncio.open_connection(sock=await cabled.to_client.accept_socket())
    for cable in cabled.cables:
        cable.slow(50e6)
    cabled.cables[0].cut(after_bytes=MIB)
    writer.write(data)
    writer.close()
    assert await reader.read() == data
    other.close()
    assert [rail.state for rail in cabled.to_server.rails] == ["down", "up", "up"]
    assert all(rail.bytes_sent > 4 * MIB for rail in cabled.to_server.rails[1:])


async def test_one_that_is_not_read_holds_up_only_its_own_writer(pair):
    data = pattern(48 * MIB).tobytes()
    async with joined(pair) as (near, far), joined(pair) as others:
        writing = asyncio.create_task(write(near, data, ends=True))
        assert await closing(*others) == (b"last words", True)
        await pair.to_server.send(b"a message")
        assert await stays_pending(writing, 0.3)
        assert await read_all(far) == (data, True)
        await writing


@pytest.mark.parametrize("ending", ["abort", "close", "close the endpoint"])
async def test_the_end_of_the_connection_is_an_error_at_both_ends(pair, ending):
    async with joined(pair) as (near, far):
        await write(near, b"x")
        assert await asyncio.get_running_loop().sock_recv(far, 1) == b"x"
        if ending == "abort":
            pair.to_server.abort()
        else:
            await (pair.to_server if ending == "close" else pair.client).close()
        assert [await read_all(near), await read_all(far)] == [(b"", False)] * 2
    with pytest.raises(rdma.ConnectionClosedError):
        await pair.to_client.accept_socket()
    with pytest.raises(rdma.ConnectionClosedError):
        await pair.to_client.open_socket()


@pytest.mark.parametrize("closes_socket", [True, False])
async def test_an_orderly_close_delivers_what_was_written_even_before_the_accept(
    pair, closes_socket
):
    data = pattern(2 * MIB).tobytes()
    with await pair.to_server.open_socket() as near:
        await write(near, data, ends=closes_socket)
        await pair.client.close()
    with await pair.to_client.accept_socket() as far:
        await asyncio.sleep(0.05)  # lets the socket fill before it is read
        assert await read_all(far) == (data, closes_socket)


async def write_and_end(url, how):
    conn = await rdma.Endpoint().connect(url)
    sock = await conn.open_socket()
    await write(sock, pattern(8 * MIB).tobytes())
    if how == "returns":
        return sock.close()
    return await asyncio.Event().wait()


@pytest.mark.one_loop
@pytest.mark.parametrize("how", ["returns", "is killed"])
async def test_a_program_that_ends_delivers_and_one_that_dies_is_an_error(how):
    async with rdma.Endpoint() as ep, ep.listen("tcp://127.0.0.1:0") as listener:
        with spawn(write_and_end, listener.urls[0], how) as process:
            with await (await listener.accept()).accept_socket() as sock:
                if how == "is killed":
                    process.kill()
                data, is_orderly = await read_all(sock)
            assert is_orderly == (how == "returns")
            assert data == pattern(8 * MIB).tobytes()[: None if is_orderly else len(data)]
            assert (await process.exit_status() == 0) == is_orderly


async def test_many_come_and_go_from_both_ends_and_leave_no_descriptor(pair):
    async def answer(conn):
        while True:
            with await conn.accept_socket() as sock:
                await write(sock, (await read_all(sock))[0])

    async def ask(conn, seed):
        for round in range(20):
            data = pattern(seed * round * 997, seed).tobytes()
            with await conn.open_socket() as sock:
                await write(sock, data, ends=True)
                assert await read_all(sock) == (data, True)

    conns = pair.to_server, pair.to_client

    async def count_descriptors():
        answerers = [asyncio.create_task(answer(conn)) for conn in conns * 3]
        await asyncio.gather(*(ask(conn, seed) for conn in conns for seed in range(1, 6)))
        for answerer in answerers:
            answerer.cancel()
        await asyncio.wait(answerers)
        await eventually(lambda: not any(conn._peer.tunnels for conn in conns))
        return psutil.Process().num_fds()

    assert await count_descriptors() >= await count_descriptors()


@pytest.mark.parametrize("offer", [b"", bytes(9), NUMBER.pack(0), NUMBER.pack(98307)])
async def test_a_peer_cannot_offer_a_channel_that_is_not_its_own(pair, offer):
    pair.to_server._peer.channel(Service.NEW_SOCKETS).send(pin(offer))
    with pytest.raises(rdma.PeerLostError, match="protocol"):
        await pair.to_client.accept_socket()


def test_the_blocking_twins():
    with sync.Endpoint() as server, sync.Endpoint() as client:
        listener = server.listen("tcp://127.0.0.1:0")
        here, there = client.connect(*listener.urls), listener.accept()
        with pytest.raises(TimeoutError):
            there.accept_socket(timeout=0.01)
        with here.open_socket() as near, there.accept_socket() as far:
            near.sendall(b"blocking")
            assert far.recv(8, socket.MSG_WAITALL) == b"blocking"
