"""The blocking group. Its async namesake describes each call."""

from __future__ import annotations

import threading
import time
from collections.abc import Iterable, Mapping, Sequence
from concurrent.futures import Future
from typing import Any, Self

import aiotbrdma as rdma
from aiotbrdma._api.buffers import Buffer
from aiotbrdma._engine.blocking import run_blocking
from aiotbrdma._group import collectives
from aiotbrdma._group.collectives import Collective
from aiotbrdma.sync._connection import Connection
from aiotbrdma.sync._endpoint import Endpoint
from aiotbrdma.sync._thread import LoopFuture, LoopThread


class Group:
    """With `wait=False` a collective returns a `concurrent.futures.Future`, and goes on meanwhile.

    Attributes:
        timeout: after how many seconds a call that waits gives up, and so closes the group.
    """

    def __init__(
        self, inner: rdma.Group, thread: LoopThread, shared: dict[rdma.Connection, Connection]
    ) -> None:
        self.timeout: float | None = None
        self.rank, self.size = inner.rank, inner.size
        self._inner, self._team, self._thread = inner, inner._team, thread
        self._connections = shared
        self._channels = self._team.blocking_channels()
        self._guests = self._team.endpoint._engine.guests
        self._turn = threading.Lock()
        self._last_on_loop: LoopFuture[None] | None = None

    @classmethod
    def join(
        cls,
        endpoint: Endpoint,
        *,
        rank: int,
        size: int,
        rendezvous: str | None = None,
        listen: Sequence[str] | None = None,
        peers: Mapping[int, Sequence[str]] | None = None,
        timeout: float | None = 300.0,
    ) -> Self:
        options: dict[str, Any] = {
            "rendezvous": rendezvous,
            "listen": listen,
            "peers": peers,
            "timeout": timeout,
        }
        call = endpoint._thread.start(
            lambda: rdma.Group.join(endpoint._inner, rank=rank, size=size, **options)
        )
        return cls(call.wait(), endpoint._thread, {})

    def connection(self, rank: int) -> Connection:
        inner = self._inner.connection(rank)
        return self._connections.get(inner) or self._connections.setdefault(
            inner, Connection(inner, self._thread)
        )

    def subgroup(self, ranks: Iterable[int]) -> Group | None:
        inner = self._thread.start(lambda: self._inner.subgroup(ranks)).wait()
        return Group(inner, self._thread, self._connections) if inner else None

    def all_reduce(
        self, array: Buffer, op: str = "sum", *, wait: bool = True
    ) -> Future[None] | None:
        return self._run(collectives.AllReduce(self._team, array, array, op), wait)

    def broadcast(self, array: Buffer, root: int = 0, *, wait: bool = True) -> Future[None] | None:
        return self._run(collectives.Broadcast(self._team, array, root), wait)

    def all_gather(self, out: Buffer, array: Buffer, *, wait: bool = True) -> Future[None] | None:
        return self._run(collectives.AllGather(self._team, out, array), wait)

    def reduce_scatter(
        self, out: Buffer, array: Buffer, op: str = "sum", *, wait: bool = True
    ) -> Future[None] | None:
        return self._run(collectives.ReduceScatter(self._team, out, array, op), wait)

    def all_to_all(self, out: Buffer, array: Buffer, *, wait: bool = True) -> Future[None] | None:
        return self._run(collectives.AllToAll(self._team, out, array), wait)

    def barrier(self, *, wait: bool = True) -> Future[None] | None:
        return self._run(collectives.Barrier(self._team), wait)

    def _run(self, collective: Collective, wait: bool) -> Future[None] | None:
        with self._turn:
            last = self._last_on_loop
            if wait and collective.is_small and (last is None or last.done()):
                self._last_on_loop = None
                self._run_here(collective)
                return None
            self._last_on_loop = call = self._thread.start(lambda: self._inner._start(collective))
        return call.wait(self.timeout) if wait else call

    def _run_here(self, collective: Collective) -> None:
        guest = self._guests.current()
        try:
            guest.deadline = self.timeout and time.monotonic() + self.timeout
            run_blocking(collective.run(self._channels))
        except rdma.MismatchError:
            raise
        except BaseException as error:
            cause = error
            self._thread.finish(lambda: self._team.fail_and_say_so(cause))
            raise
        finally:
            guest.deadline = None

    def close(self) -> None:
        self._thread.finish(self._inner.close)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        self._thread.finish(lambda: self._inner.__aexit__(kind))

    def __repr__(self) -> str:
        return repr(self._inner)
