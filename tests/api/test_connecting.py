"""Listening, connecting and closing."""

import asyncio
import socket

import numpy as np
import pytest

import aiotbrdma as rdma
from aiotbrdma._control import server as control_server
from aiotbrdma._rails import tcp
from aiotbrdma._rails.url import FREE_PORTS
from aiotbrdma.testing import Cable

from support import MIB, eventually, pattern, shm_url, stays_pending
from support.pairs import ANY_PORT, pair_on
from support.processes import spawn


@pytest.fixture
def dead_url():
    """A port that is ours, and where nothing listens."""
    with socket.socket() as holder:
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind(("127.0.0.1", 0))
        yield f"tcp://127.0.0.1:{holder.getsockname()[1]}"


@pytest.fixture
async def server():
    async with rdma.Endpoint(name="server") as endpoint:
        yield endpoint


@pytest.fixture
async def client():
    async with rdma.Endpoint(name="client") as endpoint:
        yield endpoint


async def test_either_side_may_start_first(server, client, dead_url):
    urls = [shm_url(), dead_url]
    connecting = asyncio.create_task(client.connect(*urls))
    assert await stays_pending(connecting)
    listener = await server.listen(*urls)
    connection = await connecting
    assert (connection.peer, (await listener.accept()).peer) == ("server", "client")
    await eventually(lambda: [rail.state for rail in connection.rails] == ["up", "up"])
    assert [(rail.url, rail.kind) for rail in connection.rails] == [
        (urls[0], "shm"),
        (urls[1], "tcp"),
    ]


async def test_connect_error_names_each_url_and_cause(client, dead_url):
    urls = [shm_url(), dead_url, dead_url + "?interface=nosuch0"]
    with pytest.raises(rdma.ConnectError) as caught:
        await client.connect(*urls, timeout=0.3)
    assert isinstance(caught.value, ConnectionError)
    for url, cause in zip(urls, ["Connection refused"] * 2 + ["No such device"], strict=True):
        assert f"{url}: {cause}" in str(caught.value)


async def test_a_rail_that_is_down_at_first_joins_later(server, client, dead_url):
    listener = await server.listen(shm_url())
    connection = await client.connect(*listener.urls, dead_url)
    assert [rail.state for rail in connection.rails] == ["up", "down"]
    events = connection.rail_events()
    await server.listen(dead_url)
    event = await anext(events)
    assert (event.url, event.state) == (dead_url, "up")


async def test_a_rail_to_another_endpoint_does_not_join(server, client):
    async with rdma.Endpoint(name="stranger") as stranger:
        listeners = [await server.listen(ANY_PORT), await stranger.listen(ANY_PORT)]
        connection = await client.connect(*listeners[0].urls, *listeners[1].urls)
        assert sorted(rail.state for rail in connection.rails) == ["down", "up"]
        unused = listeners[connection.peer == "server"]
        with pytest.raises(rdma.ConnectError, match="not this connection's peer"):
            await connection.add_rail(*unused.urls)
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(unused.accept(), 0.05)


@pytest.mark.parametrize(
    "url", ["tcp://[::1]:0", "tcp://localhost:0", "tcp://127.0.0.1:0?interface=lo"]
)
async def test_other_kinds_of_address(url):
    if "::1" in url and not socket.has_dualstack_ipv6():
        pytest.skip("this kernel has no IPv6")
    async with pair_on(url) as pair:
        await pair.to_server.send(b"hello")
        assert await pair.to_client.recv() == b"hello"


async def test_source_chooses_the_local_address(client):
    with socket.create_server(("127.0.0.1", 0)) as plain:
        url = f"tcp://127.0.0.1:{plain.getsockname()[1]}?source=127.0.0.9"
        with pytest.raises(rdma.ConnectError):
            await client.connect(url, timeout=0.1)
        accepted, (host, _) = plain.accept()
        accepted.close()
    assert host == "127.0.0.9"


async def test_an_endpoint_may_connect_to_itself(server):
    listener = await server.listen(shm_url(), ANY_PORT)
    near = await server.connect(*listener.urls)
    await near.send(b"echo")
    assert await (await listener.accept()).recv() == b"echo"


async def test_a_peer_is_served_without_accept(server, client):
    server.register(b"data", "name")
    connection = await client.connect(*(await server.listen(shm_url())).urls)
    assert (await (await connection.region("name")).read()).tobytes() == b"data"


async def test_64_peers_on_one_listener(server):
    memory, counter = np.zeros((64, 50_000), np.uint8), np.zeros(1, np.int64)
    server.register(memory, "rows", access="w")
    server.register(counter, "counter", access="a")
    listener = await server.listen(shm_url(), ANY_PORT)

    async def visit(number):
        async with rdma.Endpoint(name=str(number)) as endpoint:
            connection = await endpoint.connect(listener.urls[number % 2], timeout=60)
            await (await connection.region("rows"))[number].write(pattern(50_000, number))
            turn = await (await connection.region("counter"))[0].fetch_add(1)
            assert await connection.recv() == str(number).encode()
            return turn

    visits = asyncio.gather(*map(visit, range(64)))
    for connection in [await listener.accept() for _ in range(64)]:
        await connection.send(connection.peer.encode())
    assert sorted(await visits) == list(range(64))
    assert all(np.array_equal(memory[n], pattern(50_000, n)) for n in range(64))


async def test_a_full_listener_says_so(server, client, monkeypatch):
    monkeypatch.setattr(control_server, "MAX_CONNECTIONS", 2)
    listener = await server.listen(shm_url())
    first, _ = await client.connect(*listener.urls), await client.connect(*listener.urls)
    with pytest.raises(rdma.ConnectError, match="already has 2 connections"):
        await client.connect(*listener.urls)
    await first.close()
    await (await listener.accept()).wait_closed()
    await client.connect(*listener.urls)


async def test_a_connection_has_at_most_32_rails(server, client):
    (url,) = (await server.listen(ANY_PORT)).urls
    connection = await client.connect(*[url] * 32)
    with pytest.raises(ValueError, match="at most 32"):
        await connection.add_rail(url)
    with pytest.raises(ValueError, match="at most 32"):
        await client.connect(*[url] * 33)


async def test_a_taken_address_is_named_and_nothing_stays_open(server, client):
    (taken,), free = (await server.listen(ANY_PORT)).urls, shm_url()
    with pytest.raises(OSError, match=f"cannot listen on {taken}: Address already in use"):
        await client.listen(free, taken)
    await client.listen(free)


async def test_closing_a_listener_ends_its_iteration_and_no_connection(server, client):
    listener = await server.listen(ANY_PORT)
    connection = await client.connect(*listener.urls)

    async def accept_all():
        return [accepted async for accepted in listener]

    accepting = asyncio.create_task(accept_all())
    await asyncio.sleep(0)
    await listener.close()
    (accepted,) = await accepting
    await connection.send(b"still here")
    assert await accepted.recv() == b"still here"
    await server.listen(*listener.urls)


async def test_abort_fails_what_is_pending_at_both_ends(pair):
    pending = [
        pair.to_server.send(pattern(5 * MIB)),
        asyncio.create_task(pair.to_client.channel(3).recv()),
    ]
    await asyncio.sleep(0)
    with pytest.raises(KeyError):
        async with pair.to_server:
            raise KeyError
    for future in pending:
        with pytest.raises(rdma.ConnectionClosedError, match="aborted"):
            await future
    await pair.to_client.wait_closed()
    assert {rail.state for rail in pair.to_client.rails} == {"down"}


async def test_closing_an_endpoint_ends_all_that_waits_on_it(server, client, dead_url):
    listener = await server.listen(shm_url())
    connection = await client.connect(*listener.urls)
    accepted = await listener.accept()
    waits = [
        listener.accept(),
        accepted.recv(),
        connection.notification(),
        server.connect(dead_url),
    ]
    waiting = asyncio.gather(*waits, return_exceptions=True)
    await asyncio.sleep(0.01)
    await server.close()
    assert [type(outcome) for outcome in await waiting] == [rdma.ConnectionClosedError] * 4
    with pytest.raises(RuntimeError, match="closed"):
        server.register(b"")
    with pytest.raises(rdma.ConnectionClosedError):
        await accepted.send(b"")


async def test_a_slow_rail_does_not_found_a_finished_connection_again(server, client):
    listener = await server.listen(ANY_PORT)
    with Cable(*listener.urls) as slow:
        slow.silence()
        connection = await client.connect(*listener.urls, slow.url)
        await (await listener.accept()).close()
        slow.mend()
        await connection.wait_closed()
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(listener.accept(), 0.1)


def test_an_endpoint_belongs_to_one_loop():
    endpoint = rdma.Endpoint()
    endpoint.register(b"before any loop runs", "early")

    async def use():
        await (await endpoint.listen(shm_url())).close()

    asyncio.run(use())
    with pytest.raises(RuntimeError, match="another event loop"):
        rdma.run(use())


@pytest.mark.parametrize(
    ("options", "error"),
    [
        ({"secret": "short"}, ValueError),
        ({"secret": 12345678901234567890}, TypeError),
        ({"peer_timeout": 0}, ValueError),
        ({"peer_timeout": float("nan")}, ValueError),
        ({"name": "two\nlines"}, ValueError),
        ({"scheduler": object()}, TypeError),
    ],
)
def test_bad_options_are_named(options, error):
    with pytest.raises(error, match=next(iter(options))):
        rdma.Endpoint(**options)


@pytest.mark.parametrize("urls", [[ANY_PORT], ["shm"], [ANY_PORT, ANY_PORT, "shm"]], ids=str)
async def test_a_cancelled_connect_leaves_nothing_at_the_listener(client, urls):
    async with rdma.Endpoint(peer_timeout=1000) as server:
        listener = await server.listen(*(shm_url() if url == "shm" else url for url in urls))
        cancelled = 0
        for turns in range(40):
            dialling = asyncio.create_task(client.connect(*listener.urls))
            for _ in range(turns):
                await asyncio.sleep(0)
            cancelled += dialling.cancel()
            await asyncio.wait([dialling])
            if not dialling.cancelled():
                await dialling.result().close()
        await listener.close()
        async with asyncio.timeout(20):
            async for connection in listener:
                await connection.wait_closed()
    assert cancelled > 3


async def listen_on_a_free_port(taken_at):
    family = socket.AF_INET6 if ":" in taken_at else socket.AF_INET
    _taken = [socket.create_server((taken_at, port), family=family) for port in FREE_PORTS[1:]]
    async with rdma.Endpoint() as endpoint:
        return (await endpoint.listen(f"tcp://[::]:{tcp.free_port()}")).port


@pytest.mark.one_loop
@pytest.mark.parametrize("taken_at", ["127.0.0.1", "::1"])
async def test_a_free_port_is_free_on_every_address(hosts, taken_at):
    with spawn(listen_on_a_free_port, taken_at, namespace=hosts.hosts[0]) as program:
        assert await program.hear() == FREE_PORTS[0]
