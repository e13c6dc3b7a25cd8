"""The blocking endpoint and listener. Their async namesakes describe each call."""

import inspect
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Self

import numpy.typing as npt

import aiotbrdma as rdma
from aiotbrdma._api.buffers import Array, Buffer
from aiotbrdma._api.channel import peer_of
from aiotbrdma._api.endpoint import parts_of
from aiotbrdma._api.listener import log_failure, server_of
from aiotbrdma.sync._callbacks import PolicyOnThread
from aiotbrdma.sync._connection import Connection, twin_of
from aiotbrdma.sync._regions import Region
from aiotbrdma.sync._thread import LoopThread


class Listener:
    def __init__(self, inner: rdma.Listener, thread: LoopThread) -> None:
        self._inner, self._thread = inner, thread

    @property
    def urls(self) -> list[str]:
        return self._inner.urls

    def accept(self, *, timeout: float | None = None) -> Connection:
        async def accept() -> Connection:
            return twin_of(await self._inner.accept(), self._thread)

        server = server_of(self._inner)
        return self._thread.call(accept, timeout, lambda c: server.put_back(peer_of(c._inner)))

    def __iter__(self) -> Iterator[Connection]:
        def next_connection() -> Connection | None:
            try:
                return self.accept() if self._thread.is_running else None
            except rdma.ConnectionClosedError:
                return None

        return iter(next_connection, None)  # unlike a generator, it outlives Ctrl-C

    def serve(self, handler: Callable[[Connection], object]) -> None:
        """Each handler runs on a thread of its own. Ctrl-C aborts their connections."""
        if not callable(handler) or inspect.iscoroutinefunction(handler):
            raise TypeError("a blocking listener serves with a plain function of one connection")
        running: dict[threading.Thread, Connection] = {}

        def attend(connection: Connection) -> None:
            try:
                with connection:
                    handler(connection)
            except Exception as error:
                log_failure(connection.peer, error)
            finally:
                del running[threading.current_thread()]

        try:
            for connection in self:
                thread = threading.Thread(target=attend, args=[connection], daemon=True)
                running[thread] = connection
                thread.start()
            for thread in list(running):
                thread.join()
        finally:
            for connection in list(running.values()):
                connection.abort()

    def close(self) -> None:
        self._thread.finish(self._inner.close)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return repr(self._inner)


class Endpoint:
    """One that is left open closes once it and all made from it are dropped, or else at exit."""

    def __init__(
        self,
        *,
        name: str | None = None,
        secret: bytes | str | None = None,
        encrypt: bool = False,
        peer_timeout: float = 10.0,
        scheduler: rdma.Policy | None = None,
        interfaces: str | Sequence[str] | None = None,
    ) -> None:
        self._inner = rdma.Endpoint(
            name=name,
            secret=secret,
            encrypt=encrypt,
            peer_timeout=peer_timeout,
            scheduler=scheduler,
            interfaces=interfaces,
        )
        table, _ = parts_of(self._inner)
        table.engine.is_shared = True
        if scheduler is not None:
            table.policy = PolicyOnThread(scheduler)
        self._thread = LoopThread(self._inner)

    @property
    def name(self) -> str:
        return self._inner.name

    @property
    def connections(self) -> list[Connection]:
        return [twin_of(inner, self._thread) for inner in self._inner.connections]

    def register(
        self,
        buffer: Buffer,
        name: str | None = None,
        *,
        access: str = "r",
        peer: Connection | None = None,
    ) -> Region:
        only: Any = getattr(peer, "_inner", peer)
        return self._expose(lambda: self._inner.register(buffer, name, access=access, peer=only))

    def register_dict(
        self,
        tensors: Mapping[str, Buffer],
        name: str,
        *,
        access: str = "r",
        peer: Connection | None = None,
    ) -> Region:
        only: Any = getattr(peer, "_inner", peer)
        return self._expose(
            lambda: self._inner.register_dict(tensors, name, access=access, peer=only)
        )

    def _expose(self, register: Callable[[], rdma.Region]) -> Region:
        return self._thread.call(
            lambda: Region(register(), self._thread), undo=lambda region: region._inner.close()
        )

    def empty(self, shape: int | Sequence[int], dtype: npt.DTypeLike = float) -> Array:
        return self._inner.empty(shape, dtype)

    def listen(self, *urls: str, port: int | None = None) -> Listener:
        async def listen() -> Listener:
            return Listener(await self._inner.listen(*urls, port=port), self._thread)

        return self._thread.call(listen, undo=lambda listener: listener._inner.close())

    def connect(self, *urls: str, timeout: float | None = 10.0) -> Connection:
        async def connect() -> Connection:
            return twin_of(await self._inner.connect(*urls, timeout=timeout), self._thread)

        return self._thread.call(connect, undo=lambda connection: connection._inner.abort())

    def close(self) -> None:
        self.__exit__(None)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if self._thread.is_running:
            try:
                self._thread.finish(lambda: self._inner.__aexit__(kind))
            finally:
                self._thread.stop()

    def __repr__(self) -> str:
        return repr(self._inner)


def loop_of(endpoint: Endpoint) -> tuple[rdma.Endpoint, LoopThread]:
    return endpoint._inner, endpoint._thread
