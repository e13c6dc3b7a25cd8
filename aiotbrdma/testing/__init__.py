"""For tests of programs that use aiotbrdma: two endpoints, and rails that a test can harm.

It needs no root and no hardware, and its traffic stays on loopback.
"""

import contextlib
import secrets
from collections.abc import AsyncIterator
from dataclasses import dataclass
from typing import Any

from aiotbrdma import Connection, Endpoint
from aiotbrdma.testing._cable import Cable

__all__ = ["Cable", "Pair", "connected_pair"]


@dataclass(frozen=True)
class Pair:
    client: Endpoint
    server: Endpoint
    to_server: Connection
    """The client's end of the connection."""
    to_client: Connection
    cables: list[Cable]
    """In the order of `to_server.rails`."""


@contextlib.asynccontextmanager
async def connected_pair(rails: int = 2, **options: Any) -> AsyncIterator[Pair]:
    """Two endpoints in this process, joined by `rails` cables. Both are made with `options`."""
    options.setdefault("secret", secrets.token_bytes(32))
    async with contextlib.AsyncExitStack() as stack:
        server = await stack.enter_async_context(Endpoint(name="server", **options))
        client = await stack.enter_async_context(Endpoint(name="client", **options))
        listener = await server.listen("tcp://127.0.0.1:0")
        cables = [stack.enter_context(Cable(listener.urls[0])) for _ in range(rails)]
        to_server = await client.connect(*(cable.url for cable in cables))
        to_client = await listener.accept()
        # A graceful close would wait for the cables that the test has left cut.
        stack.callback(to_client.abort)
        stack.callback(to_server.abort)
        yield Pair(client, server, to_server, to_client, cables)
