"""Accepting connections."""

from typing import Self

from aiotbrdma._api.connection import Connection
from aiotbrdma._api.region import Registry
from aiotbrdma._control.server import Server
from aiotbrdma._errors import ConnectionClosedError


class Listener:
    """`Endpoint.listen` makes it. Peers are served whether or not they are accepted."""

    def __init__(self, server: Server, registry: Registry) -> None:
        self._server, self._registry = server, registry

    @property
    def urls(self) -> list[str]:
        """What a peer passes to `connect`, with port 0 resolved."""
        return [str(acceptor.url) for acceptor in self._server.acceptors]

    async def accept(self) -> Connection:
        """The next connection. Raises ConnectionClosedError once the listener is closed."""
        return Connection(await self._server.accept(), self._registry)

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Connection:
        try:
            return await self.accept()
        except ConnectionClosedError:
            raise StopAsyncIteration from None

    async def close(self) -> None:
        """Stops listening. Connections go on, but their rails can no longer be redialled here."""
        await self._server.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.close()

    def __repr__(self) -> str:
        return f"<Listener {' '.join(self.urls)}>"


def server_of(listener: Listener) -> Server:
    return listener._server
