"""Users' code that the blocking API calls back. It runs on threads that nothing of ours waits for.

Callbacks begin in order, and each after the one before it has ended. But that one may be waiting
for a later one, so after a moment the next begins beside it.
"""

import asyncio
import collections
import concurrent.futures
import contextlib
import logging
import operator
import os
import threading
import time
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from aiotbrdma import Policy, RailStats

logger = logging.getLogger("aiotbrdma")

_Result = TypeVar("_Result")

_PATIENCE_SECONDS = 0.05
_IDLE_SECONDS = 0.25


class _Condition(threading.Condition):
    """Entered and left in C. Ctrl-C in Python's own methods can leave the lock taken for ever."""

    __enter__ = property(operator.attrgetter("_lock.__enter__"))
    __exit__ = property(operator.attrgetter("_lock.__exit__"))


class CallbackThreads:
    def __init__(self) -> None:
        self._forget()
        os.register_at_fork(after_in_child=self._forget)

    def _forget(self) -> None:
        self._changed = _Condition()
        self._waiting: collections.deque[Callable[[], object]] = collections.deque()
        self._running: threading.Thread | None = None
        self._free_threads, self._unfinished, self._overdue_at = 0, 0, 0.0

    def wait_for_others(self) -> None:
        """For a moment only, since one of them may be waiting for the caller."""
        if self._unfinished:
            self.submit((reached := threading.Event()).set)
            reached.wait(4 * _PATIENCE_SECONDS)

    def finish(self) -> None:
        """At exit, when Python 3.12 starts no more threads."""
        with self._changed:
            is_needed = bool(self._waiting) and not self._free_threads
            if is_needed:
                self._free_threads += 1
        if is_needed:
            self._work()
        with self._changed:
            self._changed.wait_for(lambda: not self._unfinished)

    def submit(self, callback: Callable[[], object]) -> None:
        with self._changed:
            self._unfinished += 1
            self._waiting.append(callback)
            self._find_thread()

    def _find_thread(self) -> None:
        if not self._free_threads:
            with contextlib.suppress(RuntimeError):  # see `finish`
                threading.Thread(target=self._work, name="aiotbrdma callbacks", daemon=True).start()
                self._free_threads += 1
        self._changed.notify_all()

    def _work(self) -> None:
        while callback := self._take():
            try:
                callback()
            except BaseException:
                logger.exception("a callback failed")
            with self._changed:
                callback = None  # it may hold the last reference to an endpoint
                self._free_threads += 1
                self._unfinished -= 1
                if self._running is threading.current_thread():
                    self._running = None
                if not self._unfinished:
                    self._changed.notify_all()

    def _take(self) -> Callable[[], object] | None:
        with self._changed:
            while self._changed.wait_for(lambda: self._waiting, _IDLE_SECONDS):
                if not self._running or (left := self._overdue_at - time.monotonic()) <= 0:
                    break
                self._changed.wait(left)
            self._free_threads -= 1
            if not self._waiting:
                return None
            self._running = threading.current_thread()
            self._overdue_at = time.monotonic() + _PATIENCE_SECONDS
            if len(self._waiting) > 1:
                self._find_thread()
            return self._waiting.popleft()


threads = CallbackThreads()


class LoopFuture(concurrent.futures.Future[_Result]):
    """Done only when the work has let go of its buffers, so it cannot be cancelled."""

    def __init__(self) -> None:
        super().__init__()
        self._condition = _Condition()
        self.set_running_or_notify_cancel()
        # Called whenever the outcome is looked at.
        self.on_seen: Callable[[], object] = lambda: None

    def exception(self, timeout: float | None = None) -> BaseException | None:
        error = super().exception(timeout)
        self.on_seen()
        return error

    def result(self, timeout: float | None = None) -> _Result:
        self.exception(timeout)
        return super().result()

    @classmethod
    def failed(cls, error: Exception) -> "LoopFuture[Any]":
        (future := cls()).set_exception(error)
        return future

    def add_done_callback(self, fn: Callable[[Any], object]) -> None:
        """As with any future, the caller itself calls it if this is done already."""
        is_done = self.done()
        super().add_done_callback(fn if is_done else lambda _: threads.submit(lambda: fn(self)))


# For the library's own callbacks, which run on the loop's thread and never wait.
when_done = concurrent.futures.Future.add_done_callback


class PolicyOnThread:
    """Its `plan` returns a future, which the scheduler awaits."""

    def __init__(self, policy: Policy) -> None:
        self._policy, self._one_at_a_time = policy, threading.Lock()

    def plan(self, rails: Sequence[RailStats]) -> Any:
        plans: concurrent.futures.Future[Any] = concurrent.futures.Future()
        plans.set_running_or_notify_cancel()

        def ask() -> None:
            try:
                with self._one_at_a_time:
                    plans.set_result(self._policy.plan(rails))
            except Exception as error:
                plans.set_exception(error)

        threads.submit(ask)
        return asyncio.wrap_future(plans)
