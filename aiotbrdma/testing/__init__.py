"""For tests of programs that use aiotbrdma: two endpoints, and rails that a test can harm.

It needs no root and no hardware, and its traffic stays on loopback.
"""

import asyncio
import contextlib
import secrets
from collections.abc import AsyncIterator, Callable
from dataclasses import dataclass
from typing import Any

from aiotbrdma import Connection, Endpoint, Listener
from aiotbrdma.testing._cable import Cable

__all__ = ["Cable", "Pair", "connected_pair", "eventually"]


@dataclass(frozen=True)
class Pair:
    client: Endpoint
    server: Endpoint
    to_server: Connection
    """The client's end of the connection."""
    to_client: Connection
    cables: list[Cable]
    """In the order of `to_server.rails`."""
    listener: Listener
    """The server's, at which more clients can connect."""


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
        yield Pair(client, server, to_server, to_client, cables, listener)


async def eventually(condition: Callable[[], object], timeout: float | None = 20.0) -> None:
    """Returns once `condition()` is true, so that a test need not guess how long to sleep."""
    try:
        async with asyncio.timeout(timeout) as limit:
            while not condition():
                await asyncio.sleep(0.005)
    except TimeoutError:
        if not limit.expired():
            raise
        raise TimeoutError(f"the condition is still false after {timeout} s") from None
