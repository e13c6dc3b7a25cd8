"""The endpoint: one engine, its regions, listeners and connections."""

import functools
import logging
from collections.abc import Coroutine, Mapping, Sequence
from typing import Any, Self, TypeVar

import numpy.typing as npt
import uvloop

from aiotbrdma._api.buffers import Array, Buffer, allocate
from aiotbrdma._api.calls import encode_name
from aiotbrdma._api.connection import Connection, Handler, connection_of, serve_peer
from aiotbrdma._api.listener import Listener
from aiotbrdma._api.opening import Opening
from aiotbrdma._api.region import Access, Region, Registry
from aiotbrdma._control.peer import Peer
from aiotbrdma._control.policy import Policy
from aiotbrdma._control.server import Server
from aiotbrdma._control.table import ConnectionTable
from aiotbrdma._engine import unseen
from aiotbrdma._engine.group import close_after_groups
from aiotbrdma._rails import url as rail_url

logger = logging.getLogger("aiotbrdma")

_Result = TypeVar("_Result")


def run(coro: Coroutine[Any, Any, _Result]) -> _Result:
    """`asyncio.run` on uvloop."""
    return uvloop.run(coro)


class Endpoint:
    """Exposes memory, and connects to peers. It belongs to the loop that first uses it.

    Args:
        name: what peers see. The default is the host's name and the process id.
        secret: what both ends of every rail must prove, 16 bytes at least. The default is
            $AIOTBRDMA_SECRET, else the file aiotbrdma/secret in the configuration directory.
        encrypt: True encrypts every rail but shm, and False only those that the peer wants
            encrypted. The default is $AIOTBRDMA_ENCRYPT, else to encrypt all but shm, loopback
            and Thunderbolt cables.
        peer_timeout: how many seconds a peer may be unreachable before it counts as lost. The
            default is $AIOTBRDMA_PEER_TIMEOUT, else 10.
        scheduler: replaces the policy that plans the stripes.
        interfaces: those that rails may use, such as "thunderbolt*,eth0", or "^eth1,eth2" for all
            but those. The default is $AIOTBRDMA_INTERFACES. Without either, rails are found on
            all but Wi-Fi, VPNs and Docker's.
    """

    def __init__(
        self,
        *,
        name: str | None = None,
        secret: bytes | str | None = None,
        encrypt: bool | None = None,
        peer_timeout: float | None = None,
        scheduler: Policy | None = None,
        interfaces: str | Sequence[str] | None = None,
    ) -> None:
        self._table = ConnectionTable(name, secret, encrypt, peer_timeout, scheduler, interfaces)
        self._registry = Registry(self._table.engine)
        self._handlers: dict[str, Handler] = {}
        self._table.services.append(functools.partial(serve_peer, self._registry, self._handlers))

    @property
    def name(self) -> str:
        return self._table.identity.name

    @property
    def connections(self) -> list[Connection]:
        """Those that have not ended, whether they were dialled, accepted or not yet accepted."""
        return [connection_of(peer, self._registry) for peer in self._table.live_peers()]

    def register(
        self,
        buffer: Buffer,
        name: str | None = None,
        *,
        access: Access = "r",
        peer: Connection | None = None,
    ) -> Region:
        """Exposes a C-contiguous buffer in place, until the region or the endpoint is closed.

        `access` holds "r" (read), "w" (write) and "a" (atomics and accumulate). With `peer`, only
        that connection is granted it, and it closes when that connection ends. Its name is then
        that connection's alone, and hides from it a region of the same name that all may use.

        Meanwhile, whatever would move or resize a torch tensor raises RuntimeError.
        """
        return self._registry.register(buffer, name, access, self._grantee(peer))

    def register_dict(
        self,
        tensors: Mapping[str, Buffer],
        name: str,
        *,
        access: Access = "r",
        peer: Connection | None = None,
    ) -> Region:
        """Exposes each buffer of a mapping, such as a `state_dict`, as `register` would.

        Peers find them with `region_dict`. Names that are added to the mapping later do not count.
        """
        return self._registry.register_dict(tensors, name, access, self._grantee(peer))

    def _grantee(self, connection: Connection | None) -> Peer | None:
        self._table.engine.check_usable()
        if connection is None:
            return None
        if not isinstance(connection, Connection) or connection._peer.table is not self._table:
            raise ValueError("peer must be a connection of this endpoint")
        connection._peer.check_open()
        return connection._peer

    def handle(self, name: str, handler: Handler) -> None:
        """Answers every connection's calls of this name, each in a task of its own.

        `async def handler(conn, request)` returns a buffer, a list of them, or None. It is
        cancelled if its caller gives up, or the connection ends.
        """
        self._table.engine.check_usable()
        encode_name(name)
        if not callable(handler):
            raise TypeError("handle takes an async function of a connection and a request")
        self._handlers[name] = handler

    def empty(self, shape: int | Sequence[int], dtype: npt.DTypeLike = float) -> Array:
        """An ordinary uninitialised array, in the memory that rails move fastest."""
        return allocate(shape, dtype)

    def listen(self, *urls: str, port: int | None = None) -> Opening[Listener]:
        """Lets peers connect at each URL. Raises OSError, naming the URL, if one cannot be had.

        With no URL it offers all that the host has, to peers that connect to HOST or HOST:`port`.
        Await it, or use it in `async with`.
        """
        return Opening(self._listen(urls, port))

    async def _listen(self, urls: Sequence[str], port: int | None) -> Listener:
        parsed = rail_url.parse_all(urls)
        if port is not None and (urls or not 0 <= port <= 65535):
            raise ValueError("port is 0 to 65535, and only for listening with no URL")
        server = Server(self._table)
        try:
            if parsed:
                await server.open(parsed)
            else:
                await server.open_all(rail_url.DEFAULT_PORT if port is None else port)
                for trouble in await server.open_hardware():
                    logger.warning("%s", trouble)
            self._table.enter_loop()
        except BaseException:
            server.shut()
            raise
        return Listener(server, self._registry)

    def connect(self, *urls: str, timeout: float | None = 10.0) -> Opening[Connection]:
        """Makes one connection, with each URL as a rail. Retries for `timeout` seconds.

        Returns when all rails are up, or a moment after the first is. The rest join later.
        Given HOST or HOST:PORT, it reaches the peer there, and adds every rail that the two share.
        Await it, or use it in `async with`.
        """
        return Opening(self._connect(urls, timeout))

    async def _connect(self, urls: Sequence[str], timeout: float | None) -> Connection:
        return connection_of(await self._table.connect(urls, timeout), self._registry)

    async def close(self) -> None:
        """Closes the connections, as `Connection.close` does, and then all else."""
        await self.__aexit__(None)

    async def __aenter__(self) -> Self:
        self._table.enter_loop()
        return self

    async def __aexit__(self, kind: type[BaseException] | None, *more: object) -> None:
        if kind is not GeneratorExit:
            gracefully = not unseen.is_failure(kind, *more)
            try:
                await close_after_groups(
                    self._table.engine, self._table.close, gracefully=gracefully
                )
            finally:
                self._registry.forget_if_closed()
            if gracefully:
                unseen.raise_first(lambda session: session.engine is self._table.engine)

    def __repr__(self) -> str:
        return f"<Endpoint {self.name!r}>"
