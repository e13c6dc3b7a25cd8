"""The blocking endpoint and listener. Their async namesakes describe each call."""

import asyncio
import contextlib
import functools
import inspect
import threading
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Self

import numpy.typing as npt

import aiotbrdma as rdma
from aiotbrdma._api.buffers import Array, Buffer
from aiotbrdma._api.calls import log_failure
from aiotbrdma._api.region import Access
from aiotbrdma._tasks import in_daemon_thread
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

    @property
    def port(self) -> int:
        return self._inner.port

    def accept(self, *, timeout: float | None = None) -> Connection:
        async def accept() -> Connection:
            return twin_of(await self._inner.accept(), self._thread)

        server = self._inner._server
        return self._thread.call(accept, timeout, lambda c: server.put_back(c._inner._peer))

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
                log_failure(repr(connection.peer), error)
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
        encrypt: bool | None = None,
        peer_timeout: float | None = None,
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
        table = self._inner._table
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
        access: Access = "r",
        peer: Connection | None = None,
    ) -> Region:
        only: Any = getattr(peer, "_inner", peer)
        return self._expose(lambda: self._inner.register(buffer, name, access=access, peer=only))

    def register_dict(
        self,
        tensors: Mapping[str, Buffer],
        name: str,
        *,
        access: Access = "r",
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

    def handle(
        self,
        name: str,
        handler: Callable[[Connection, bytearray], Buffer | Sequence[Buffer] | None],
    ) -> None:
        """Runs the handler on a thread for each call. If that is cancelled, it runs to its end."""
        if not callable(handler) or inspect.iscoroutinefunction(handler):
            raise TypeError("a blocking endpoint's handler is a plain function")
        # The endpoint must not keep itself open.
        find_thread = weakref.ref(self._thread)

        async def answer(inner: rdma.Connection, request: bytearray) -> Any:
            if not (thread := find_thread()):
                raise rdma.CallError("the endpoint is closing")
            work = functools.partial(handler, twin_of(inner, thread), request)
            running = asyncio.ensure_future(in_daemon_thread(work))
            # The call keeps its place among those of its peer for as long as the thread runs.
            while not (running.done() or inner.closed):
                with contextlib.suppress(asyncio.CancelledError):
                    await asyncio.wait([running])
            running.cancel()
            return await running

        self._thread.call(lambda: self._inner.handle(name, answer))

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

    def __exit__(self, kind: type[BaseException] | None, *more: object) -> None:
        if self._thread.is_running:
            try:
                self._thread.finish(lambda: self._inner.__aexit__(kind, *more))
            finally:
                self._thread.stop()

    def __repr__(self) -> str:
        return repr(self._inner)
