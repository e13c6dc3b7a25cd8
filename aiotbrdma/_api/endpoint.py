"""The endpoint: one engine, its regions, listeners and connections."""

import asyncio
import logging
import os
import socket
from collections.abc import Coroutine, Sequence
from typing import Any, Self, TypeVar

import numpy.typing as npt
import uvloop

from aiotbrdma._api.buffers import Array, Buffer, allocate
from aiotbrdma._api.connection import Connection
from aiotbrdma._api.listener import Listener
from aiotbrdma._api.region import Region
from aiotbrdma._control.dialler import Site
from aiotbrdma._control.discovery.finder import Finder
from aiotbrdma._control.discovery.interfaces import InterfaceFilter
from aiotbrdma._control.handshake import MAX_TEXT_LETTERS, Identity, new_id
from aiotbrdma._control.policy import DefaultPolicy, Policy
from aiotbrdma._control.secret import Secret
from aiotbrdma._control.table import ConnectionTable
from aiotbrdma._engine.engine import Engine
from aiotbrdma._engine.rails import NO_OPENSSL, can_encrypt
from aiotbrdma._errors import ConnectError
from aiotbrdma._rails import url as rail_url
from aiotbrdma._rails.kinds import stands_alone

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
        encrypt: whether every rail that leaves the host must be encrypted.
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
        name = f"{socket.gethostname()}:{os.getpid()}" if name is None else name
        if not isinstance(name, str) or len(name) > MAX_TEXT_LETTERS or not name.isprintable():
            raise ValueError(f"name must be a str of at most {MAX_TEXT_LETTERS} printable letters")
        if not peer_timeout > 0:
            raise ValueError(f"peer_timeout must be a positive time in seconds, not {peer_timeout}")
        if scheduler is not None and not callable(getattr(scheduler, "plan", None)):
            raise TypeError("scheduler must have a method plan(rails); see aiotbrdma.Policy")
        if encrypt and not can_encrypt():
            raise RuntimeError(f"cannot encrypt: {NO_OPENSSL}")
        identity = Identity(name, Secret(secret), bool(encrypt))
        policy = DefaultPolicy() if scheduler is None else scheduler
        wanted = InterfaceFilter(interfaces)
        self._engine = self._new_engine()
        site = Site(identity, wanted, finds_verbs=self._engine.rails.pid is None)
        self._table = ConnectionTable(site, min(peer_timeout, 1e9), policy, self._engine)
        self._listeners: list[Listener] = []

    def _new_engine(self) -> Engine:
        return Engine()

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
        """
        self._engine.check_usable()
        if peer is not None:
            if not isinstance(peer, Connection) or peer._session.engine is not self._engine:
                raise ValueError("peer must be a connection of this endpoint")
            peer._check_open()
        only = None if peer is None else peer._session.native
        return self._table.registry.register(buffer, name, access, only)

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
        listener = self._new_listener()
        try:
            if parsed:
                await listener._open(parsed)
            else:
                await listener._open_all(rail_url.DEFAULT_PORT if port is None else port)
                for trouble in await listener._open_hardware():
                    logger.warning("%s", trouble)
            self._enter_loop()
        except BaseException:
            listener._shut()
            raise
        return listener

    def _new_listener(self) -> Listener:
        self._enter_loop()
        listener = Listener(self._table)
        self._listeners = [*(old for old in self._listeners if not old._is_closed), listener]
        return listener

    async def connect(self, *urls: str, timeout: float | None = 10.0) -> Connection:
        """Makes one connection, with each URL as a rail. Retries for `timeout` seconds.

        Returns when all rails are up, or a moment after the first is. The rest join later.
        Given HOST or HOST:PORT, it reaches the peer there, and adds every rail that the two share.
        """
        if not urls:
            raise ValueError("name a host, or rails such as 'shm://demo' or 'tcp://10.0.0.1:7471'")
        parsed = [rail_url.parse_either(url) for url in urls]
        if not any(map(stands_alone, parsed)):
            raise ConnectError(
                f"{', '.join(map(str, parsed))} cannot come up alone; add a tcp:// rail, however "
                "slow. Writing to a stream that the peer has not opened can hang the cable, and "
                "that rail confirms it. Or start the listener first, and vouch for it with "
                "?peer_open=1 on a tb:// URL"
            )
        self._enter_loop()
        connection = self._table.new_connection(new_id(), founder=True)
        try:
            scheduler = connection._scheduler
            await scheduler.dial(parsed, timeout)
            given = zip(urls, scheduler.rails, strict=False)
            if seeds := [rail for url, rail in given if rail_url.is_address(url)]:
                await Finder(scheduler, seeds).start()
        except BaseException:
            connection.abort()
            raise
        return connection

    def _enter_loop(self) -> None:
        self._engine.bind_to_running_loop()
        if self._table.is_closing:
            raise RuntimeError("the endpoint is closed")

    async def close(self) -> None:
        """Closes the connections, finishing what was posted, and then all else."""
        await self._shut(gracefully=True)

    async def _shut(self, *, gracefully: bool) -> None:
        if self._engine.forked:
            return
        self._engine.check_caller()
        self._table.is_closing = True
        connections = list(self._table.connections.values())
        tasks = [connection._scheduler.task for connection in connections]
        try:
            # The listeners outlast this, since a connection may need a rail redialled to finish.
            if gracefully:
                await asyncio.gather(*(connection.close() for connection in connections))
        finally:
            for listener in self._listeners:
                tasks += listener._shut()
            for connection in connections:
                connection.abort()
            self._engine.close()
            self._table.registry.clear()
        await self._table.site.devices.close()
        if unfinished := [task for task in tasks if not task.done()]:
            await asyncio.wait(unfinished)

    async def __aenter__(self) -> Self:
        self._enter_loop()
        return self

    async def __aexit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if kind is not GeneratorExit:
            await self._shut(gracefully=kind is None)

    def __repr__(self) -> str:
        return f"<Endpoint {self.name!r}>"
