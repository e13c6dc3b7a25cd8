"""The blocking group. Its async namesake describes each call."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Mapping, Sequence
from concurrent.futures import Future
from threading import get_ident
from typing import Self

import aiotbrdma as rdma
from aiotbrdma._api.buffers import Buffer
from aiotbrdma._engine.channel import BLOCKS_THE_LOOP
from aiotbrdma._group.collectives import NOTHING, Collective, checked_root
from aiotbrdma._group.schedules import (
    ALL_GATHER,
    ALL_REDUCE,
    ALL_TO_ALL,
    BARRIER,
    BROADCAST,
    REDUCE_SCATTER,
)
from aiotbrdma.sync._callbacks import LoopFuture
from aiotbrdma.sync._connection import Connection, twin_of
from aiotbrdma.sync._endpoint import Endpoint
from aiotbrdma.sync._thread import LoopThread


class Group:
    """With `wait=False` a collective returns a `concurrent.futures.Future`, and goes on meanwhile.

    Attributes:
        timeout: after how many seconds a call that waits gives up, and so closes the group.
    """

    def __init__(self, inner: rdma.Group, thread: LoopThread) -> None:
        self.timeout: float | None = None
        self.rank, self.size = inner.rank, inner.size
        self._inner, self._team, self._thread = inner, inner._team, thread
        self._loop_thread = self._team.engine.queue.thread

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
        async def join() -> Self:
            inner = await rdma.Group.join(
                endpoint._inner,
                rank=rank,
                size=size,
                rendezvous=rendezvous,
                listen=listen,
                peers=peers,
                timeout=timeout,
            )
            return cls(inner, endpoint._thread)

        return endpoint._thread.call(join, undo=lambda group: group._inner.close())

    def connection(self, rank: int) -> Connection:
        return twin_of(self._inner.connection(rank), self._thread)

    def subgroup(self, ranks: Iterable[int]) -> Group | None:
        inner = self._thread.call(lambda: self._inner.subgroup(ranks))
        return Group(inner, self._thread) if inner else None

    def all_reduce(
        self, array: Buffer, op: str = "sum", *, wait: bool = True
    ) -> Future[None] | None:
        return self._run(Collective(self._team, ALL_REDUCE, array, array, op), wait)

    def broadcast(self, array: Buffer, root: int = 0, *, wait: bool = True) -> Future[None] | None:
        root = checked_root(self._team, root)
        return self._run(Collective(self._team, BROADCAST, array, array, root), wait)

    def all_gather(self, out: Buffer, array: Buffer, *, wait: bool = True) -> Future[None] | None:
        return self._run(Collective(self._team, ALL_GATHER, out, array, None), wait)

    def reduce_scatter(
        self, out: Buffer, array: Buffer, op: str = "sum", *, wait: bool = True
    ) -> Future[None] | None:
        return self._run(Collective(self._team, REDUCE_SCATTER, out, array, op), wait)

    def all_to_all(self, out: Buffer, array: Buffer, *, wait: bool = True) -> Future[None] | None:
        return self._run(Collective(self._team, ALL_TO_ALL, out, array, None), wait)

    def barrier(self, *, wait: bool = True) -> Future[None] | None:
        return self._run(Collective(self._team, BARRIER, NOTHING, NOTHING, None), wait)

    def _run(self, collective: Collective, wait: bool) -> Future[None] | None:
        if wait:
            return run_collective(self, collective, True, self.timeout)
        self._team.ledger.enter(collective)
        try:
            future = _start(self, collective, None)
        except RuntimeError:  # the endpoint is closed
            self._team.ledger.strike(collective)
            raise
        future.on_seen = functools.partial(self._team.note_seen, collective)
        return future

    def close(self) -> None:
        self._thread.finish(self._inner.close)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *more: object) -> None:
        self._thread.finish(lambda: self._inner.__aexit__(kind, *more))

    def __repr__(self) -> str:
        return repr(self._inner)


def _start(group: Group, collective: Collective, timeout: float | None) -> LoopFuture[None]:
    future = group._thread.start(functools.partial(collective.start, timeout))
    collective.enter(group._team.line)
    return future


def run_collective(
    group: Group, collective: Collective, wait: bool, timeout: float | None
) -> Future[None] | None:
    if not wait:
        return _start(group, collective, timeout)
    if get_ident() == group._loop_thread and group._thread.is_running:
        raise RuntimeError(BLOCKS_THE_LOOP)
    try:
        collective.run_blocking(timeout)
    except rdma.MismatchError:
        raise
    except BaseException as error:
        collective.end()
        group._thread.finish(functools.partial(group._team.fail_and_say_so, error))
        raise
    return None
