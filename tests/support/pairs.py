"""Two endpoints in one process, on every kind of rail."""

import contextlib

import aiotbrdma as rdma
from aiotbrdma.testing import Pair

from support import eventually, shm_url

ANY_PORT = "tcp://127.0.0.1:0"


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
            await eventually(lambda: all(rail.state == "up" for rail in to_server.rails), 60)
            yield Pair(client, server, to_server, to_client, [])
        finally:
            to_server.abort()
            to_client.abort()


RAIL_SETS = {
    "shm": lambda: pair_on(shm_url()),
    "tcp": lambda: pair_on(ANY_PORT),
    "mix": lambda: pair_on(ANY_PORT, ANY_PORT + "?checksum=off", shm_url()),
    "encrypted": lambda: pair_on(ANY_PORT, ANY_PORT, encrypt=True),
}
