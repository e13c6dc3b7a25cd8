"""An operation that was posted, as a future."""

from __future__ import annotations

import asyncio
from collections.abc import Callable, Generator
from typing import TYPE_CHECKING, Any

from aiotbrdma._engine.native import Handle, Status

if TYPE_CHECKING:
    from aiotbrdma._engine.channel import EngineChannel
    from aiotbrdma._engine.queue import Queue

_REMEMBERED_FAILURES = 1024
_TOO_BIG = int(Status.TOO_BIG)

_await_future = asyncio.Future.__await__


class Operation(asyncio.Future[Any]):
    """Cancelling it takes its buffer back from the engine. One of a thread's queue never touches
    the loop: it has no callbacks, and awaiting it blocks."""

    __slots__ = ("channel", "finish", "handle", "memory", "outcome", "queue", "region_name")

    queue: Queue
    channel: EngineChannel
    # The engine's name for it, until it is reaped.
    handle: int
    memory: Handle
    # The result is `finish(value)`, or without it, `outcome`.
    finish: Callable[[int], Any] | None
    outcome: Any
    region_name: str | None
    # With `finish`: the engine's value if it succeeded there, even if it was then cancelled here.
    value = -1

    def __await__(self) -> Generator[Any, None, Any]:
        self.queue.wait(self)
        if self.channel.failures:
            self.channel.failures.pop(id(self), None)
        return _await_future(self)

    __iter__ = __await__

    def wait(self) -> Any:
        """The blocking form of `await`."""
        self.queue.wait(self)
        return self.result()

    def complete(self, status: int, value: int) -> None:
        self.memory = None
        if self.done():
            return
        if status == Status.CANCELLED:  # a signal handler raised halfway through `cancel`
            super().cancel()
        elif status and status != _TOO_BIG:
            self.fail(self.channel.session.failure(status, self.region_name))
        elif self.finish is None:
            self.set_result(self.outcome)
        else:
            finish, self.finish = self.finish, None
            try:
                self.set_result(finish(value))
            except ValueError as error:  # the caller made its array read-only meanwhile
                self.fail(error)

    def fail(self, error: Exception) -> None:
        channel = self.channel
        self.finish = self.outcome = None
        self.set_exception(error)
        # asyncio logs each failure that no one retrieves. One is enough, and none after `abort`.
        if channel.failures or channel.is_quiet or channel.session.status == Status.ABORTED:
            super().exception()
        if len(channel.failures) < _REMEMBERED_FAILURES:
            channel.failures[id(self)] = self

    def cancel(self, msg: Any = None) -> bool:
        if not self.done():
            self.queue.cancel(self)
            self.memory = self.finish = self.outcome = None
        return super().cancel(msg)

    def withdraw(self) -> None:
        """For a caller that gives up, and will not look at the outcome."""
        if not self.cancel() and not self.cancelled():
            self.exception()

    def result(self) -> Any:
        self.channel.failures.pop(id(self), None)
        return super().result()

    def exception(self) -> BaseException | None:
        self.channel.failures.pop(id(self), None)
        return super().exception()
