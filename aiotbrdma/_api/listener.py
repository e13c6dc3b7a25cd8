"""Accepting connections."""

import asyncio
import functools
import inspect
from collections.abc import Awaitable, Callable
from typing import Self

from aiotbrdma._api.calls import log_failure
from aiotbrdma._api.connection import Connection, connection_of
from aiotbrdma._api.region import Registry
from aiotbrdma._control.server import Server
from aiotbrdma._errors import ConnectionClosedError


class Listener:
    """`Endpoint.listen` makes it. Peers are served whether or not they are accepted."""

    def __init__(self, server: Server, registry: Registry) -> None:
        self._server, self._registry = server, registry

    @property
    def urls(self) -> list[str]:
        """What a peer on any host passes to `connect`. Port 0 and wildcards are resolved."""
        return [str(url) for url in self._server.urls_for_peers()]

    @property
    def port(self) -> int:
        """The TCP port, which is the first one's if there are several."""
        for acceptor in self._server.acceptors:
            if acceptor.url.kind == "tcp" and acceptor.url.port:
                return acceptor.url.port
        raise ValueError("this listener has no tcp:// rail; use its `urls`")

    async def accept(self) -> Connection:
        """The next connection. Raises ConnectionClosedError once the listener is closed."""
        return connection_of(await self._server.accept(), self._registry)

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Connection:
        try:
            return await self.accept()
        except ConnectionClosedError:
            raise StopAsyncIteration from None

    async def serve(self, handler: Callable[[Connection], Awaitable[object]]) -> None:
        """Runs `handler` in a task for each connection, and closes that when the handler returns.

        A handler's exception is logged, and aborts its connection alone. This returns when the
        listener is closed and all handlers have ended. Cancelling it cancels them.
        """
        if not callable(handler):
            raise TypeError("serve takes an async function of one connection, and not its result")
        async with asyncio.TaskGroup() as tasks:
            async for connection in self:
                task = tasks.create_task(_attend(handler, connection), name="aiotbrdma handler")
                task.add_done_callback(functools.partial(_abort, connection))

    async def close(self) -> None:
        """Takes no more connections. Those that it has made go on, and can still redial here."""
        await self._server.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.close()

    def __repr__(self) -> str:
        return f"<Listener {' '.join(str(acceptor.url) for acceptor in self._server.acceptors)}>"


async def _attend(
    handler: Callable[[Connection], Awaitable[object]], connection: Connection
) -> None:
    try:
        if not inspect.isawaitable(work := handler(connection)):
            raise TypeError("the handler must be an `async def`; aiotbrdma.sync takes plain ones")
        await work
        await connection.close()
    except Exception as error:
        log_failure(repr(connection.peer), error)


def _abort(connection: Connection, _: object) -> None:
    """Also for a task that was cancelled before it began. It does nothing after a close."""
    connection.abort()
