"""Two endpoints in one process, on every kind of rail."""

import contextlib

import pytest

import aiotbrdma as rdma
from aiotbrdma._engine.rails import verbs_support
from aiotbrdma._rails import url as rail_url
from aiotbrdma._rails import verbs_ports
from aiotbrdma.testing import Pair

from support import eventually, shm_url, streams

ANY_PORT = "tcp://127.0.0.1:0"


def is_settled(rail):
    return rail.state == "up" or rail.detail.startswith("lent to process")


@contextlib.asynccontextmanager
async def pair_on(*urls, dial=None, **options):
    """`dial` maps the listener's URLs to those that the client uses."""
    async with (
        rdma.Endpoint(name="server", **options) as server,
        rdma.Endpoint(name="client", **options) as client,
    ):
        listener = await server.listen(*urls)
        to_server = await client.connect(
            *(dial(listener.urls) if dial else listener.urls), timeout=30
        )
        to_client = await listener.accept()
        try:
            await eventually(lambda: all(map(is_settled, to_server.rails)), 60)
            yield Pair(client, server, to_server, to_client, [], listener)
        finally:
            await listener.close()  # or it may open a stream again, for a client that never comes
            to_server.abort()
            to_client.abort()


@contextlib.asynccontextmanager
async def pair_on_hardware(*, tb=False, verbs=False, tcp=False, **options):
    ends = [(ANY_PORT, "")] * tcp + ([verbs_ends()] if verbs else [])
    if verbs:
        options.setdefault("encrypt", False)  # only then does the card reach the program's memory
    with streams.joined_stream() if tb else contextlib.nullcontext() as stream:
        if stream:
            ends.append((stream.server_url, stream.client_url + ("" if tcp else "?peer_open=1")))

        def dial(urls):
            return [
                theirs.format(port=rail_url.parse(url).port) or url
                for url, (_, theirs) in zip(urls, ends, strict=True)
            ]

        async with pair_on(
            *(ours for ours, _ in ends), dial=dial, peer_timeout=60, **options
        ) as pair:
            yield pair


def verbs_devices():
    """Two that reach each other, or one that reaches itself."""
    names = [name for name in verbs_ports.device_names() if verbs_ports.active_ports(name)]
    if not names or verbs_support():
        pytest.skip("needs libibverbs and a verbs device, such as Soft-RoCE")
    return names[0], names[-1]


def verbs_ends():
    ours, theirs = verbs_devices()
    return f"verbs://127.0.0.1:0?device={ours}", f"verbs://127.0.0.1:{{port}}?device={theirs}"


RAIL_SETS = {
    "shm": lambda: pair_on(shm_url()),
    "tcp": lambda: pair_on(ANY_PORT),
    "mix": lambda: pair_on(ANY_PORT, ANY_PORT + "?checksum=off", shm_url()),
    "encrypted": lambda: pair_on(ANY_PORT, ANY_PORT, encrypt=True),
    "tb": lambda: pair_on_hardware(tb=True),
    "tb+tcp+encrypted": lambda: pair_on_hardware(tb=True, tcp=True, encrypt=True),
    "verbs": lambda: pair_on_hardware(verbs=True),
    "tb+verbs+tcp": lambda: pair_on_hardware(tb=True, verbs=True, tcp=True),
}
