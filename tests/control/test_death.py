"""Silence is not death, and death is not silence."""

import asyncio
import contextlib
import resource
import signal
import socket
import subprocess

import psutil
import pytest

import aiotbrdma as rdma
from aiotbrdma._control import scheduler
from aiotbrdma.testing import Cable, connected_pair

from support import MIB, eventually, pattern, stays_pending
from support.pairs import ANY_PORT
from support.processes import spawn, tell

pytestmark = pytest.mark.one_loop

# No test ends by it.
PATIENT = 3600


async def echo(connection):
    async for message in connection:
        await connection.send(message)


async def listen_and_echo(url, descriptors=None):
    if descriptors:
        resource.setrlimit(resource.RLIMIT_NOFILE, (descriptors, descriptors))
    async with rdma.Endpoint(peer_timeout=PATIENT) as endpoint, endpoint.listen(url) as listener:
        tell(listener.urls)
        await listener.serve(echo)


async def dial_and_echo(*urls):
    async with rdma.Endpoint(peer_timeout=PATIENT) as endpoint:
        await echo(await endpoint.connect(*urls))


@contextlib.asynccontextmanager
async def with_peer(role, rails=2):
    async with rdma.Endpoint(peer_timeout=PATIENT) as endpoint:
        listener = await endpoint.listen(ANY_PORT)
        dials = role == "dialler"
        call = (dial_and_echo, *listener.urls * rails) if dials else (listen_and_echo, ANY_PORT)
        with spawn(*call) as peer:
            connection = await (
                listener.accept() if dials else endpoint.connect(*await peer.hear() * rails)
            )
            await eventually(lambda: [rail.state for rail in connection.rails] == ["up"] * rails)
            await connection.send(b"hello")
            await connection.recv()
            yield peer, connection
            connection.abort()


@pytest.mark.parametrize("role", ["listener", "dialler"])
@pytest.mark.parametrize("was_stopped", [False, True])
@pytest.mark.slow
async def test_a_killed_peer_is_known_without_any_timeout(role, was_stopped):
    async with with_peer(role) as (peer, connection):
        if was_stopped:
            peer.send_signal(signal.SIGSTOP)
            await eventually(lambda: all(rail.state == "down" for rail in connection.rails))
        peer.kill()
        with pytest.raises(rdma.PeerLostError):
            await asyncio.wait_for(connection.recv(), 20)


@pytest.mark.parametrize("role", ["listener", "dialler"])
async def test_a_reset_does_not_condemn_a_peer_that_cannot_redial(role, monkeypatch, caplog):
    monkeypatch.setattr(scheduler, "_FIRST_WARNING_SECONDS", 0.1)
    async with with_peer(role, rails=1) as (peer, connection):
        peer.send_signal(signal.SIGSTOP)
        with socket_of_rail(connection) as rail:
            rail.shutdown(socket.SHUT_RDWR)
        await eventually(lambda: "it counts as lost after 3600 s" in caplog.text)
        send = connection.send(b"later")
        assert await stays_pending(send, 0.3)
        peer.send_signal(signal.SIGCONT)
        await send
        assert await connection.recv() == b"later"


def socket_of_rail(connection):
    port = int(connection.rails[0].url.rpartition(":")[2])
    return next(
        socket.socket(fileno=socket.dup(each.fd))
        for each in psutil.Process().net_connections("tcp")
        if each.status == "ESTABLISHED" and port in (each.laddr.port, each.raddr.port)
    )


async def test_a_connection_outlives_its_listener_and_then_frees_the_port():
    async with rdma.Endpoint() as server, rdma.Endpoint() as client:
        async with server.listen(ANY_PORT) as listener:
            (url,) = listener.urls
            cable = Cable(url)
            connection, accepted = await client.connect(cable.url), await listener.accept()
        with cable:
            with pytest.raises(rdma.ConnectError, match="listener there is closed"):
                await client.connect(url, timeout=0.5)
            for listens_again in (False, True):
                if listens_again:
                    async with server.listen(url):
                        await (await client.connect(url)).close()
                cable.cut()
                await eventually(lambda: connection.rails[0].state == "down")
                cable.mend()
                await connection.send(b"still here")
            await connection.close()
        await accepted.wait_closed()
        await client.listen(url)


async def test_the_last_rail_that_works_is_not_removed():
    async with connected_pair() as pair:
        pair.cables[0].cut()
        await eventually(lambda: pair.to_server.rails[0].state == "down")
        with pytest.raises(ValueError, match="last rail that works"):
            await pair.to_server.remove_rail(pair.cables[1].url)
        await pair.to_server.remove_rail(pair.cables[0].url)


async def move_a_megabyte(url, call):
    async with rdma.Endpoint(peer_timeout=2) as endpoint:
        remote = await (await endpoint.connect(url)).region("memory")
        with pytest.raises(rdma.PeerLostError) as lost:
            await getattr(remote, call)(bytearray(MIB))
        return str(lost.value)


async def offer_a_megabyte(url):
    async with rdma.Endpoint(peer_timeout=PATIENT) as endpoint, endpoint.listen(url):
        endpoint.register(pattern(MIB).copy(), "memory", access="rw")
        tell("listening")
        await asyncio.Event().wait()


@pytest.mark.slow
async def test_a_link_that_drops_full_frames_ends_in_an_error_that_names_the_mtu(hosts):
    (url,) = hosts.join(0)
    chain = "type filter hook input priority 0; meta length > 1500 drop;"
    rules = f"table inet narrow {{ chain drops {{ {chain} }}; }}"
    for host in hosts.hosts:
        subprocess.run(["ip", "netns", "exec", host, "nft", rules], check=True)
    with spawn(offer_a_megabyte, url, namespace=hosts.hosts[1]) as server:
        await server.hear()
        with (
            spawn(move_a_megabyte, url, "write", namespace=hosts.hosts[0]) as writer,
            spawn(move_a_megabyte, url, "read", namespace=hosts.hosts[0]) as reader,
        ):
            assert ["MTU" in await client.hear() for client in (writer, reader)] == [True, True]


async def connect_again_and_again(client, urls):
    while True:
        await (await client.connect(*urls, timeout=1)).send(b"welcome")


@pytest.mark.parametrize("descriptors", [40, 41])
@pytest.mark.slow
async def test_a_server_out_of_descriptors_says_so_and_recovers(descriptors):
    with spawn(listen_and_echo, ANY_PORT, descriptors, stderr=subprocess.PIPE) as server:
        async with rdma.Endpoint() as client:
            urls = await server.hear()
            with pytest.raises(rdma.ConnectError, match="ulimit -n"):
                await connect_again_and_again(client, urls)
            await asyncio.gather(*(connection.close() for connection in client.connections))
            await (await client.connect(*urls)).send(b"welcome again")
        server.kill()
        assert "ulimit -n" in server.stderr.read()
