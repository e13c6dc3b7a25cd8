"""Servers: a handler for each connection, loops over messages, and what a peer may see."""

import asyncio
import threading

import numpy as np
import pytest

import aiotbrdma as rdma
from aiotbrdma import sync

from support import eventually, stays_pending
from support.pairs import ANY_PORT


async def echo(connection):
    async for message in connection:
        if message == b"fail":
            raise ZeroDivisionError
        if message == b"stop":
            return
        await connection.send([b"got ", message])


async def test_each_connection_has_its_handler_and_fails_alone(caplog):
    async with rdma.Endpoint() as server, rdma.Endpoint() as client:
        async with server.listen(ANY_PORT) as listener:
            serving = asyncio.create_task(listener.serve(echo))
            good, bad, brief = await asyncio.gather(
                client.connect(*listener.urls),
                asyncio.wait_for(client.connect(*listener.urls), 10),
                asyncio.create_task(client.connect(*listener.urls)),
            )
            assert set(client.connections) == {good, bad, brief}
            await bad.send(b"fail")
            with pytest.raises(rdma.ConnectionClosedError, match="aborted"):
                await anext(bad)
            await brief.send(b"stop")
            assert [message async for message in brief] == []
        await good.send(b"one")
        assert await good.recv() == b"got one"
        await eventually(lambda: len(server.connections) == 1 and client.connections == [good])
        assert (good.closed, bad.closed, await stays_pending(serving)) == (False, True, True)
        await good.close()
        await serving
    assert [r.exc_info[0] for r in caplog.records if r.exc_info] == [ZeroDivisionError]


async def test_cancelling_serve_aborts_its_connections():
    async with rdma.Endpoint() as endpoint, endpoint.listen(ANY_PORT) as listener:
        serving = asyncio.create_task(listener.serve(echo))
        async with endpoint.connect(*listener.urls) as connection:
            await connection.send(b"")
            await connection.recv()
            serving.cancel()
            await connection.wait_closed()


async def test_a_loop_gets_all_that_was_sent_before_an_orderly_close(pair):
    async with pair.to_server:
        for message in (b"a", b"", b"c"):
            pair.to_server.channel(3).send(message)
    assert [message async for message in pair.to_client.channel(3)] == [b"a", b"", b"c"]


async def test_a_region_of_one_peer_is_seen_by_it_alone_and_ends_with_it():
    async with rdma.Endpoint() as server, rdma.Endpoint() as client:
        listener = await server.listen(ANY_PORT)
        first, second = [await client.connect(*listener.urls) for _ in range(2)]
        granted, buffer = await listener.accept(), bytearray(8)
        shared = sorted(["", *(f"{number:é<900}"[:500] for number in range(100))])
        for name in shared:
            server.register(b"", name)
        server.register(buffer, "yours", peer=granted)
        assert await first.regions() == [*shared, "yours"]
        assert await second.regions() == shared
        await first.close()
        await granted.wait_closed()
        server.register(bytearray(1), "yours")
        buffer.clear()


def test_the_blocking_twins():
    def handler(connection):
        assert connection in server.connections
        for message in connection:
            connection.send((b"got ", message))

    tensors = {"pool": np.arange(12).reshape(4, 3)}
    with sync.Endpoint() as server, sync.Endpoint() as client:
        server.register_dict(tensors, "cache", access="rw")
        with server.listen(ANY_PORT) as listener:
            (serving := threading.Thread(target=listener.serve, args=[handler])).start()
            with client.connect(*listener.urls) as connection:
                connection.send(b"one")
                assert (connection.recv(), connection.regions()) == (b"got one", ["cache"])
                remote, out = connection.region_dict("cache"), np.zeros((3, 2), int)
                remote["pool"][1:3, ::-2].read(out, rows=[2, 0])
                assert out.tolist() == [[8, 6], [0, 0], [5, 3]]
                remote["pool"][0, :2].write(out, rows=[0])
                remote.write({"pool": remote.read()["pool"] * 2})
        serving.join()
        assert (connection.closed, tensors["pool"][0].tolist()) == (True, [16, 12, 4])
