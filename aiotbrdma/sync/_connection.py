"""Blocking connections, channels and regions. Their async namesakes describe each call."""

from __future__ import annotations

import asyncio
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from typing import Any, Self, SupportsIndex, TypeVar, cast

import numpy as np
import numpy.typing as npt

import aiotbrdma as rdma
from aiotbrdma._api.buffers import Array, Buffer
from aiotbrdma._api.channel import messenger_of
from aiotbrdma._control.scheduler import RailEvents
from aiotbrdma._engine.native import DETACHED
from aiotbrdma._engine.operation import Operation
from aiotbrdma._engine.receive import Receive
from aiotbrdma.sync._callbacks import LoopFuture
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
    __slots__ = ("_channel", "_inner")

    def __init__(self, inner: rdma.RemoteRegion, channel: Channel) -> None:
        self._inner, self._channel = inner, channel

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
        return RemoteRegion(self._inner[index], self._channel)

    def reshape(self, *shape: int | Sequence[int]) -> RemoteRegion:
        return RemoteRegion(self._inner.reshape(*shape), self._channel)

    def view(self, dtype: npt.DTypeLike) -> RemoteRegion:
        return RemoteRegion(self._inner.view(dtype), self._channel)

    def write(self, source: Buffer, *, imm: int | None = None, fence: bool = False) -> None:
        self._channel._wait_for(lambda: self._inner.write(source, imm=imm, fence=fence))

    def read(self, out: Buffer = None) -> Any:
        return self._channel._wait_for(lambda: self._inner.read(out))

    def accumulate(self, source: Buffer, *, op: str = "sum", imm: int | None = None) -> None:
        self._channel._wait_for(lambda: self._inner.accumulate(source, op=op, imm=imm))

    def fetch_add(self, n: int) -> int:
        return self._channel._wait_for(lambda: self._inner.fetch_add(n))

    def compare_swap(self, expected: int, new: int) -> int:
        return self._channel._wait_for(lambda: self._inner.compare_swap(expected, new))


class Channel:
    def __init__(self, inner: rdma.Channel, thread: LoopThread) -> None:
        self._inner, self._thread, self._messenger = inner, thread, messenger_of(inner)

    @property
    def peer(self) -> str:
        return self._inner.peer

    def region(self, name: str, timeout: float | None = 0) -> RemoteRegion:
        return RemoteRegion(self._thread.call(lambda: self._inner.region(name, timeout)), self)

    def attach(self, token: bytes) -> RemoteRegion:
        return RemoteRegion(self._inner.attach(token), self)

    def _wait_for(
        self, post: Callable[[], asyncio.Future[_Result]], timeout: float | None = None
    ) -> _Result:
        queue = self._messenger.channel.for_blocking()
        return cast(_Result, queue.call(lambda: cast(Operation, post()).wait(), timeout))

    def send(self, buffer: Buffer, *, timeout: float | None = None) -> None:
        self._wait_for(lambda: self._messenger.send(buffer), timeout)

    # Nothing may follow `run_blocking` in these three, or Ctrl-C there would lose the message.

    def recv(self, max_size: int = 2**30, *, timeout: float | None = None) -> bytearray:
        message: bytearray = self._messenger.recv(max_size).run_blocking(timeout)
        return message

    def recv_into(self, buffer: Buffer, *, timeout: float | None = None) -> int:
        size: int = self._messenger.recv_into(buffer).run_blocking(timeout)
        return size

    def notification(self, *, timeout: float | None = None) -> rdma.Notification:
        receive = self._messenger.notification(lambda region: Region(region, self._thread))
        notice: rdma.Notification = receive.run_blocking(timeout)
        return notice

    def start_send(self, buffer: Buffer) -> Future[None]:
        """These three return at once. They keep their order with all other calls of the channel."""
        try:
            send = self._messenger.send(buffer, DETACHED)
        except (TypeError, ValueError) as error:
            return LoopFuture.failed(error)
        return self._thread.start(lambda: self._messenger.channel.adopt(send))

    def start_recv(self, max_size: int = 2**30) -> Future[bytearray]:
        return self._start_receiving(lambda: self._messenger.recv(max_size))

    def start_recv_into(self, buffer: Buffer) -> Future[int]:
        return self._start_receiving(lambda: self._messenger.recv_into(buffer))

    def _start_receiving(self, make: Callable[[], Receive]) -> Future[Any]:
        try:
            receive = make()
        except (TypeError, ValueError) as error:
            return LoopFuture.failed(error)
        future = self._thread.start(receive.run)
        receive.line_up()
        return future

    def flush(self) -> None:
        """Waits for what `start_send` began. Every other transfer has ended when it returns."""
        self._thread.call(self._inner.flush)

    def __repr__(self) -> str:
        return repr(self._inner)


class Connection(Channel):
    _inner: rdma.Connection

    def __init__(self, inner: rdma.Connection, thread: LoopThread) -> None:
        super().__init__(inner, thread)
        self._channels: dict[int, Channel] = {}

    def channel(self, n: int) -> Channel:
        if (inner := self._inner.channel(n)) is self._inner:
            return self
        return self._channels.get(n) or self._channels.setdefault(n, Channel(inner, self._thread))

    @property
    def rails(self) -> list[rdma.RailStats]:
        return self._thread.call(lambda: self._inner.rails)

    def add_rail(self, url: str, *, timeout: float | None = 10.0) -> None:
        self._thread.call(
            lambda: self._inner.add_rail(url, timeout=timeout),
            undo=lambda _: self._inner.remove_rail(url),
        )

    def remove_rail(self, url: str) -> None:
        self._thread.call(lambda: self._inner.remove_rail(url))

    def rail_events(self) -> Iterator[rdma.RailStats]:
        events = self._thread.call(self._inner.rail_events)

        def next_event() -> rdma.RailStats | None:
            is_open = self._thread.is_running
            return self._thread.call(lambda: anext(events, None), None, undo) if is_open else None

        def undo(rail: rdma.RailStats | None) -> None:
            if rail:
                cast(RailEvents, events).put_back(rail)

        return iter(next_event, None)  # unlike a generator, it outlives Ctrl-C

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
