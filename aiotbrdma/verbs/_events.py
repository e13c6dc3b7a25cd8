"""Queues of events, and the tags by which events name their subjects."""

import asyncio
import contextlib
import itertools
import os
import select
import weakref
from typing import Any

from aiotbrdma._engine import device
from aiotbrdma._engine.native import Handle
from aiotbrdma.verbs._resource import Resource

# A blocked thread notices this soon that another has closed the queue.
_LOOK_MILLISECONDS = 200

_tags = itertools.count(1)
_tagged: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()


def new_tag(subject: object) -> int:
    _tagged[tag := next(_tags)] = subject
    return tag


class Events(Resource):
    """A queue of events, which a thread can block on and a task can await."""

    def __init__(self, owner: Handle, *parents: Resource) -> None:
        super().__init__(device.new_events(owner), *parents)
        self._fd = device.events_fd(self._handle)
        os.set_blocking(self._fd, False)
        self._turn = asyncio.Lock()
        self._waiter: asyncio.Future[None] | None = None

    def _take(self) -> tuple[int, Any] | None:
        while event := device.take_event(self._native):
            if (subject := _tagged.get(event[1])) is not None:
                return event[0], subject
        return None

    def _block(self) -> tuple[int, Any]:
        watch = select.poll()
        watch.register(self._fd, select.POLLIN)
        while not (event := self._take()):
            watch.poll(_LOOK_MILLISECONDS)
        return event

    async def _next(self) -> tuple[int, Any]:
        async with self._turn:
            while not (event := self._take()):
                await self._until_readable()
            return event

    async def _until_readable(self) -> None:
        loop, _keeps_descriptor = asyncio.get_running_loop(), self._native
        self._waiter = waiter = loop.create_future()
        loop.add_reader(self._fd, _wake, waiter)
        try:
            await waiter
        finally:
            self._waiter = None
            loop.remove_reader(self._fd)

    def close(self) -> None:
        super().close()
        if waiter := self._waiter:
            with contextlib.suppress(RuntimeError):  # its loop is closed
                waiter.get_loop().call_soon_threadsafe(_wake, waiter)


def _wake(waiter: asyncio.Future[None]) -> None:
    if not waiter.done():
        waiter.set_result(None)
