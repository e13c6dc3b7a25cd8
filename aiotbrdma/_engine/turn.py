"""Taking turns in the order of the calls, among tasks and threads alike.

It is no lock, since Ctrl-C can come between taking a lock and the `try` that would release it. A
turn ends by one assignment, which a caller can make together with others.
"""

from __future__ import annotations

import asyncio
import contextlib
import functools
import queue
import threading
import time
from collections.abc import Callable


class Line:
    last: Turn | None = None

    def is_empty(self) -> bool:
        last = self.last
        if last is not None and (not last.is_over or last.waits_for()):
            return False
        if self.last is last:
            self.last = None
        return True


class Turn:
    is_over = _is_ending = _has_entered = False
    _ahead: Turn | None = None
    # Set by the turn behind this one.
    _wake: Callable[[], object] | None = None

    def enter(self, line: Line) -> None:
        """Joins the line. Only the first call counts, so a caller and its task may both make it."""
        if not self._has_entered:
            self._has_entered, self._ahead, line.last = True, line.last, self

    def waits_for(self) -> Turn | None:
        while (ahead := self._ahead) and ahead.is_over:
            self._ahead = ahead._ahead  # it may have given up before its turn came
        return ahead

    def hurry(self) -> None:
        """A hook that is called when a later turn is about to wait for this one."""

    async def wait(self) -> None:
        while ahead := self.waits_for():
            ahead.hurry()
            woken = asyncio.Event()
            ahead._wake = functools.partial(_set_on, asyncio.get_running_loop(), woken)
            await (asyncio.sleep(0) if ahead._is_ending else woken.wait())

    def block(self, deadline: float) -> None:
        while ahead := self.waits_for():
            ahead.hurry()
            woken: queue.SimpleQueue[None] = queue.SimpleQueue()
            ahead._wake = functools.partial(woken.put, None)
            if (left := min(deadline - time.monotonic(), threading.TIMEOUT_MAX / 2)) <= 0:
                raise TimeoutError("timeout: an earlier call was still waiting all the while")
            with contextlib.suppress(queue.Empty):
                time.sleep(0) if ahead._is_ending else woken.get(timeout=left)

    def take(self, line: Line, deadline: float) -> None:
        """Does `enter` and `block` in one call, which is faster."""
        ahead = line.last
        self._has_entered, self._ahead, line.last = True, ahead, self
        if ahead is not None and (not ahead.is_over or ahead._ahead):
            self.block(deadline)
        self._ahead = None

    def announce_end(self) -> None:
        """Wakes the next in line, which then yields until `is_over` is set."""
        self._is_ending = True
        if self._wake:
            self._wake()

    def end(self) -> None:
        self.announce_end()
        self.is_over = True


def _set_on(loop: asyncio.AbstractEventLoop, event: asyncio.Event) -> None:
    with contextlib.suppress(RuntimeError):  # the loop is closed
        loop.call_soon_threadsafe(event.set)
