"""The endpoint: one engine, its regions, listeners and connections."""

import logging
from collections.abc import Coroutine, Sequence
from typing import Any, Self, TypeVar

import numpy.typing as npt
import uvloop

from aiotbrdma._api.buffers import Array, Buffer, allocate
from aiotbrdma._api.connection import Connection
from aiotbrdma._api.listener import Listener
from aiotbrdma._api.region import Region, Registry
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

    @property
    def name(self) -> str:
        return self._table.identity.name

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
        that connection is granted it.

        A torch tensor cannot be resized meanwhile. Call `share_memory_()` first, if at all: it
        moves the tensor, and the region stays with the memory that the tensor has left.
        """
        self._table.engine.check_usable()
        if peer is not None:
            if not isinstance(peer, Connection) or peer._peer.table is not self._table:
                raise ValueError("peer must be a connection of this endpoint")
            peer._peer.check_open()
        return self._registry.register(buffer, name, access, peer and peer._peer.session.native)

    def empty(self, shape: int | Sequence[int], dtype: npt.DTypeLike = float) -> Array:
        """An ordinary uninitialised array, in the memory that rails move fastest."""
        return allocate(shape, dtype)

    async def listen(self, *urls: str, port: int | None = None) -> Listener:
        """Lets peers connect at each URL. Raises OSError, naming the URL, if one cannot be had.

        With no URL it offers all that the host has, to peers that connect to HOST or HOST:`port`.
        """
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

    async def connect(self, *urls: str, timeout: float | None = 10.0) -> Connection:
        """Makes one connection, with each URL as a rail. Retries for `timeout` seconds.

        Returns when all rails are up, or a moment after the first is. The rest join later.
        Given HOST or HOST:PORT, it reaches the peer there, and adds every rail that the two share.
        """
        return Connection(await self._table.connect(urls, timeout), self._registry)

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
