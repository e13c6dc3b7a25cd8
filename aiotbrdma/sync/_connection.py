"""Blocking connections, channels and regions. Their async namesakes describe each call."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Coroutine, Iterator, Sequence
from concurrent.futures import Future
from dataclasses import replace
from typing import Any, Self, SupportsIndex, TypeVar

import numpy as np
import numpy.typing as npt

import aiotbrdma as rdma
from aiotbrdma._api.buffers import Array, Buffer
from aiotbrdma._engine.blocking import BlockingChannel, run_blocking
from aiotbrdma.sync._thread import LoopThread

_Result = TypeVar("_Result")


class Region:
    def __init__(self, inner: rdma.Region, thread: LoopThread) -> None:
        self._inner, self._thread = inner, thread
        self.token, self.name, self.nbytes = inner.token, inner.name, inner.nbytes

    @property
    def array(self) -> Array:
        return self._inner.array

    def close(self) -> None:
        self._thread.finish(self._inner.close)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Region) and other._inner is self._inner

    def __hash__(self) -> int:
        return hash(self._inner)

    def __repr__(self) -> str:
        return repr(self._inner)


class RemoteRegion:
    __slots__ = ("_inner",)

    def __init__(self, inner: rdma.RemoteRegion) -> None:
        self._inner = inner

    @property
    def shape(self) -> tuple[int, ...]:
        return self._inner.shape

    @property
    def dtype(self) -> np.dtype[Any]:
        return self._inner.dtype

    @property
    def dtype_name(self) -> str:
        return self._inner.dtype_name

    @property
    def nbytes(self) -> int:
        return self._inner.nbytes

    def __len__(self) -> int:
        return len(self._inner)

    def __bool__(self) -> bool:
        return True

    def __repr__(self) -> str:
        return repr(self._inner)

    def __getitem__(self, index: SupportsIndex | slice | Sequence[int] | Array) -> RemoteRegion:
        return RemoteRegion(self._inner[index])

    def reshape(self, *shape: int | Sequence[int]) -> RemoteRegion:
        return RemoteRegion(self._inner.reshape(*shape))

    def view(self, dtype: npt.DTypeLike) -> RemoteRegion:
        return RemoteRegion(self._inner.view(dtype))

    def write(self, source: Buffer, *, imm: int | None = None, fence: bool = False) -> None:
        self._inner.write(source, imm=imm, fence=fence).result()

    def read(self, out: Buffer = None) -> Any:
        return self._inner.read(out).result()

    def accumulate(self, source: Buffer, *, op: str = "sum", imm: int | None = None) -> None:
        self._inner.accumulate(source, op=op, imm=imm).result()

    def fetch_add(self, n: int) -> int:
        return self._inner.fetch_add(n).result()

    def compare_swap(self, expected: int, new: int) -> int:
        return self._inner.compare_swap(expected, new).result()


class Channel:
    def __init__(self, on_loop: rdma.Channel, thread: LoopThread) -> None:
        self._on_loop, self._thread = on_loop, thread
        self._channel = BlockingChannel(on_loop._channel.session, on_loop._channel.number)
        self._direct = rdma.Channel(self._channel, self._channel, on_loop._registry)
        self._message_turn, self._notification_turn = threading.Lock(), threading.Lock()

    @property
    def peer(self) -> str:
        return self._on_loop.peer

    def region(self, name: str, timeout: float | None = 0) -> RemoteRegion:
        remote = self._thread.start(lambda: self._on_loop.region(name, timeout)).wait()
        remote._channel = self._channel
        return RemoteRegion(remote)

    def attach(self, token: bytes) -> RemoteRegion:
        return RemoteRegion(self._direct.attach(token))

    def send(self, buffer: Buffer, *, timeout: float | None = None) -> None:
        with self._channel.engine.guests.current().within(timeout):
            self._direct.send(buffer).result()

    def _receive(
        self, turn: threading.Lock, call: Coroutine[Any, Any, _Result], timeout: float | None
    ) -> _Result:
        with contextlib.closing(call), self._channel.engine.guests.current().within(timeout):
            if not turn.acquire(timeout=-1 if timeout is None else max(timeout, 0)):
                raise TimeoutError("another thread was receiving all the while")
            try:
                return run_blocking(call)
            finally:
                turn.release()

    def recv(self, max_size: int = 2**30, *, timeout: float | None = None) -> bytearray:
        return self._receive(self._message_turn, self._direct.recv(max_size), timeout)

    def recv_into(self, buffer: Buffer, *, timeout: float | None = None) -> int:
        return self._receive(self._message_turn, self._direct.recv_into(buffer), timeout)

    def notification(self, *, timeout: float | None = None) -> rdma.Notification:
        notice = self._receive(self._notification_turn, self._direct.notification(), timeout)
        return replace(notice, region=Region(notice.region, self._thread))  # type: ignore[arg-type]

    def start_send(self, buffer: Buffer) -> Future[None]:
        """These three return at once, and keep their order among themselves."""
        return self._thread.start(lambda: self._on_loop.send(buffer))

    def start_recv(self, max_size: int = 2**30) -> Future[bytearray]:
        return self._thread.start(lambda: self._on_loop.recv(max_size))

    def start_recv_into(self, buffer: Buffer) -> Future[int]:
        return self._thread.start(lambda: self._on_loop.recv_into(buffer))

    def flush(self) -> None:
        """Waits for what `start_send` began. Every other transfer has ended when it returns."""
        self._thread.start(self._on_loop.flush).wait()

    def __repr__(self) -> str:
        return repr(self._on_loop)


class Connection(Channel):
    def __init__(self, inner: rdma.Connection, thread: LoopThread) -> None:
        super().__init__(inner, thread)
        self._inner = inner
        self._channels: dict[int, Channel] = {}

    def channel(self, n: int) -> Channel:
        if (on_loop := self._inner.channel(n)) is self._inner:
            return self
        return self._channels.get(n) or self._channels.setdefault(n, Channel(on_loop, self._thread))

    @property
    def rails(self) -> list[rdma.RailStats]:
        return self._thread.start(lambda: self._inner.rails).wait()

    def add_rail(self, url: str, *, timeout: float | None = 10.0) -> None:
        self._thread.start(lambda: self._inner.add_rail(url, timeout=timeout)).wait()

    def remove_rail(self, url: str) -> None:
        self._thread.start(lambda: self._inner.remove_rail(url)).wait()

    def rail_events(self) -> Iterator[rdma.RailStats]:
        events = self._thread.start(self._inner.rail_events).wait()

        def each() -> Iterator[rdma.RailStats]:
            while self._thread.is_running and (
                rail := self._thread.start(lambda: anext(events, None)).wait()
            ):
                yield rail

        return each()

    def close(self) -> None:
        self._thread.finish(self._inner.close)

    def abort(self) -> None:
        self._thread.finish(self._inner.abort)

    def wait_closed(self) -> None:
        self._thread.finish(self._inner.wait_closed)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        self._thread.finish(lambda: self._inner.__aexit__(kind))
