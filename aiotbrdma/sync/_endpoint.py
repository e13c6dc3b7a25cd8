"""The blocking endpoint and listener. Their async namesakes describe each call."""

import atexit
import contextlib
from collections.abc import Iterator, Sequence
from typing import Any, Self

import numpy.typing as npt

import aiotbrdma as rdma
from aiotbrdma._api.buffers import Array, Buffer
from aiotbrdma.sync._connection import Connection, Region
from aiotbrdma.sync._thread import LoopThread


class Listener:
    def __init__(self, inner: rdma.Listener, thread: LoopThread) -> None:
        self._inner, self._thread = inner, thread

    @property
    def urls(self) -> list[str]:
        return self._inner.urls

    def accept(self, *, timeout: float | None = None) -> Connection:
        return Connection(self._thread.start(self._inner.accept).wait(timeout), self._thread)

    def __iter__(self) -> Iterator[Connection]:
        with contextlib.suppress(rdma.ConnectionClosedError):
            while self._thread.is_running:
                yield self.accept()

    def close(self) -> None:
        self._thread.finish(self._inner.close)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return repr(self._inner)


class Endpoint:
    """One that is left open is closed when the interpreter exits."""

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
        self._thread = LoopThread()
        self._thread.start(self._inner.__aenter__).wait()
        atexit.register(self.close)

    @property
    def name(self) -> str:
        return self._inner.name

    def register(
        self,
        buffer: Buffer,
        name: str | None = None,
        *,
        access: str = "r",
        peer: Connection | None = None,
    ) -> Region:
        only: Any = getattr(peer, "_inner", peer)
        call = self._thread.start(
            lambda: self._inner.register(buffer, name, access=access, peer=only)
        )
        return Region(call.wait(), self._thread)

    def empty(self, shape: int | Sequence[int], dtype: npt.DTypeLike = float) -> Array:
        return self._inner.empty(shape, dtype)

    def listen(self, *urls: str, port: int | None = None) -> Listener:
        call = self._thread.start(lambda: self._inner.listen(*urls, port=port))
        return Listener(call.wait(), self._thread)

    def connect(self, *urls: str, timeout: float | None = 10.0) -> Connection:
        call = self._thread.start(lambda: self._inner.connect(*urls, timeout=timeout))
        return Connection(call.wait(), self._thread)

    def close(self) -> None:
        self.__exit__(None)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if self._thread.is_running:
            atexit.unregister(self.close)
            try:
                self._thread.finish(lambda: self._inner.__aexit__(kind))
            finally:
                self._thread.stop()

    def __repr__(self) -> str:
        return repr(self._inner)
