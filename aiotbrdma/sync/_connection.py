"""Blocking connections and channels. Their async namesakes describe each call."""

from __future__ import annotations

import asyncio
import functools
import socket
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from typing import Any, Self, cast

import aiotbrdma as rdma
from aiotbrdma._api.buffers import Buffer, Message
from aiotbrdma._control.scheduler import RailEvents
from aiotbrdma._engine.native import DETACHED
from aiotbrdma._engine.receive import Receive
from aiotbrdma.sync._callbacks import LoopFuture
from aiotbrdma.sync._regions import Region, RemoteDict, RemoteRegion, Waiter
from aiotbrdma.sync._thread import LoopThread


class Channel:
    def __init__(self, inner: rdma.Channel, thread: LoopThread) -> None:
        self._inner, self._thread, self._messenger = inner, thread, inner._messenger
        self._waiter = Waiter(self._messenger.channel, thread)

    @property
    def peer(self) -> str:
        return self._inner.peer

    def region(self, name: str, timeout: float | None = 0) -> RemoteRegion:
        inner = self._thread.call(lambda: self._inner.region(name, timeout))
        return RemoteRegion(inner, self._waiter)

    def region_dict(self, name: str, timeout: float | None = 0) -> RemoteDict:
        inner = self._thread.call(lambda: self._inner.region_dict(name, timeout))
        return RemoteDict(inner, self._waiter)

    def attach(self, token: bytes | bytearray | memoryview) -> RemoteRegion:
        return RemoteRegion(self._inner.attach(token), self._waiter)

    def send(self, buffer: Message, *, timeout: float | None = None) -> None:
        self._waiter.wait_for(lambda: self._messenger.send(buffer), timeout)

    # Nothing may follow `run_blocking` in these three, or Ctrl-C there would lose the message.

    def recv(self, max_size: int = 2**30, *, timeout: float | None = None) -> bytearray:
        message: bytearray = self._messenger.recv(max_size).run_blocking(timeout)
        return message

    def recv_into(self, buffer: Buffer, *, timeout: float | None = None) -> int:
        size: int = self._messenger.recv_into(buffer).run_blocking(timeout)
        return size

    def notification(self, *, timeout: float | None = None) -> rdma.Notification[Region]:
        receive = self._messenger.notification(lambda region: Region(region, self._thread))
        notice: rdma.Notification[Region] = receive.run_blocking(timeout)
        return notice

    def __iter__(self) -> Iterator[bytearray]:
        def next_message() -> bytearray | None:
            try:
                return self.recv()
            except rdma.ConnectionClosedError:
                if not self._messenger.has_closed_in_order():
                    raise
            return None

        return iter(next_message, None)  # unlike a generator, it outlives Ctrl-C

    def start_send(self, buffer: Message) -> Future[None]:
        """These three return at once. They keep their order with all other calls of the channel."""
        send = self._messenger.send(buffer, DETACHED)

        async def wait() -> None:
            await asyncio.wait([self._messenger.channel.adopt(send)])
            asyncio.Future.result(send)  # a failure counts as seen only by way of the future

        try:
            future = self._thread.start(wait)
        except RuntimeError:  # the endpoint is closed
            send.channel.forget(send)
            raise
        future.on_seen = lambda: send.channel.forget(send)
        return future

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
        """Waits for what `start_send` began. Its failures go to the thread that began it."""
        self._thread.call(functools.partial(self._messenger.flush, threading.current_thread()))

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
    def closed(self) -> bool:
        return self._inner.closed

    def call(
        self, name: str, request: Buffer | Sequence[Buffer] = b"", *, timeout: float | None = None
    ) -> bytearray:
        return self._thread.call(lambda: self._inner.call(name, request), timeout)

    def open_socket(self) -> socket.socket:
        sock = self._thread.call(self._inner.open_socket, undo=socket.socket.close)
        sock.setblocking(True)
        return sock

    def accept_socket(self, *, timeout: float | None = None) -> socket.socket:
        put_back = self._inner._peer.tunnels.put_back
        sock = self._thread.call(self._inner.accept_socket, timeout, put_back)
        sock.setblocking(True)
        return sock

    def regions(self) -> list[str]:
        return self._thread.call(self._inner.regions)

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

    def wait_closed(self) -> Exception | None:
        self._thread.finish(self._inner.wait_closed)
        return self._messenger.channel.session.ending()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *more: object) -> None:
        self._thread.finish(lambda: self._inner.__aexit__(kind, *more))


_twins: weakref.WeakValueDictionary[rdma.Connection, Connection] = weakref.WeakValueDictionary()


def twin_of(inner: rdma.Connection, thread: LoopThread) -> Connection:
    """The same object, for as long as the program holds it."""
    return _twins.get(inner) or _twins.setdefault(inner, Connection(inner, thread))
