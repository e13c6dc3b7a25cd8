"""The endpoint: one engine, its regions, listeners and connections."""

import functools
import logging
from collections.abc import Coroutine, Mapping, Sequence
from typing import Any, Self, TypeVar

import numpy.typing as npt
import uvloop

from aiotbrdma._api.buffers import Array, Buffer, allocate
from aiotbrdma._api.connection import Connection, connection_of, serve_names
from aiotbrdma._api.listener import Listener
from aiotbrdma._api.opening import Opening
from aiotbrdma._api.region import Region, Registry
from aiotbrdma._control.peer import Peer
from aiotbrdma._control.policy import Policy
from aiotbrdma._control.server import Server
from aiotbrdma._control.table import ConnectionTable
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
        encrypt: whether every rail that leaves the host must be encrypted. $AIOTBRDMA_ENCRYPT
            can ask for that too.
        peer_timeout: how many seconds a peer may be unreachable before it counts as lost.
        scheduler: replaces the policy that plans the stripes.
        interfaces: where rails may be found, such as "thunderbolt*,eth0", or "^eth1" for all but
            that one. The default is $AIOTBRDMA_INTERFACES, else all but Wi-Fi, VPNs and Docker's.
    """

    def __init__(
        self,
        *,
        name: str | None = None,
        secret: bytes | str | None = None,
        encrypt: bool = False,
        peer_timeout: float = 10.0,
        scheduler: Policy | None = None,
        interfaces: str | Sequence[str] | None = None,
    ) -> None:
        self._table = ConnectionTable(name, secret, encrypt, peer_timeout, scheduler, interfaces)
        self._registry = Registry(self._table.engine)
        self._table.services.append(functools.partial(serve_names, self._registry))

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
        access: str = "r",
        peer: Connection | None = None,
    ) -> Region:
        """Exposes a C-contiguous buffer in place, until the region or the endpoint is closed.

        `access` holds "r" (read), "w" (write) and "a" (atomics and accumulate). With `peer`, only
        that connection is granted it, and it closes when that connection ends.

        A torch tensor cannot be resized meanwhile. Call `share_memory_()` first, if at all: it
        moves the tensor, and the region stays with the memory that the tensor has left.
        """
        return self._registry.register(buffer, name, access, self._grantee(peer))

    def register_dict(
        self,
        tensors: Mapping[str, Buffer],
        name: str,
        *,
        access: str = "r",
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
        """Closes the connections, finishing what was posted, and then all else."""
        await self.__aexit__(None)

    async def __aenter__(self) -> Self:
        self._table.enter_loop()
        return self

    async def __aexit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if kind is not GeneratorExit:
            try:
                await self._table.close(gracefully=kind is None)
            finally:
                self._registry.forget_if_closed()

    def __repr__(self) -> str:
        return f"<Endpoint {self.name!r}>"


def parts_of(endpoint: Endpoint) -> tuple[ConnectionTable, Registry]:
    return endpoint._table, endpoint._registry
