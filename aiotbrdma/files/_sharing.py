"""How the hosts of one copy reach each other: by endpoints with a secret for it alone."""

import asyncio
import contextlib
import secrets
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from typing import Any, NamedTuple

import aiotbrdma as rdma
from aiotbrdma import _settings
from aiotbrdma._control.discovery.interfaces import InterfaceFilter, addresses_for_peers
from aiotbrdma._rails import paths
from aiotbrdma._rails.url import RailUrl, parse

_MOST_ADDRESSES = 8
# More than a cable carries in a round trip.
_WINDOW_BYTES = 4 << 20


class _EqualWindows(rdma.DefaultPolicy):
    """Two neighbours supply each other on two connections, and the acks of each wait behind the
    other's blocks. Windows that follow the rates would leave each link idle part of the time."""

    def plan(self, rails: Sequence[rdma.RailStats]) -> Sequence[rdma.RailPlan]:
        return [rdma.RailPlan(plan.stripe_bytes, _WINDOW_BYTES) for plan in super().plan(rails)]


class Terms(NamedTuple):
    secret: str
    encrypt: bool | None

    @classmethod
    def new(cls) -> "Terms":
        return cls(secrets.token_hex(32), _settings.encrypt())

    @classmethod
    def read(cls, given: object) -> "Terms | None":
        """A host that wants encryption keeps it."""
        match given:
            case None:
                return None
            case [str(secret), bool() | None as encrypt]:
                return cls(secret, _settings.encrypt() or encrypt)
        raise ValueError("the request is malformed")


def addresses_of(listener: rdma.Listener) -> list[str]:
    """For `connect`, which then finds all rails."""
    port = next(url.port for url in map(parse, listener.urls) if url.kind == "tcp")
    hosts = addresses_for_peers(InterfaceFilter(None), (4, 6))
    hosts = hosts[:1] if hosts[0] == paths.host_address() else hosts[:_MOST_ADDRESSES]
    return [RailUrl("tcp", host, port).address for host in hosts]


def read_addresses(given: Any) -> list[str]:
    if not isinstance(given, list) or not all(type(a) is str and "/" not in a for a in given):
        raise ValueError("the peer's addresses are malformed")
    return given[:_MOST_ADDRESSES]


@contextlib.asynccontextmanager
async def sharing(
    terms: Terms, handler: Callable[[rdma.Connection], Awaitable[object]]
) -> AsyncIterator[tuple[rdma.Endpoint, list[str]]]:
    """Yields the endpoint and its addresses. It ends abruptly: who asks turns to another."""

    async def attend(connection: rdma.Connection) -> None:
        with contextlib.suppress(rdma.RdmaError, ValueError):
            await handler(connection)
        connection.abort()

    endpoint = rdma.Endpoint(secret=terms.secret, encrypt=terms.encrypt, scheduler=_EqualWindows())
    async with endpoint:
        listener = await endpoint.listen(port=0)
        serving = asyncio.create_task(listener.serve(attend))
        try:
            yield endpoint, addresses_of(listener)
        finally:
            serving.cancel()
            await asyncio.wait([serving])
            for connection in endpoint.connections:
                connection.abort()
