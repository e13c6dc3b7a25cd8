"""An event loop on a thread of its own."""

import asyncio
import concurrent.futures
import contextlib
import inspect
import os
import threading
from collections.abc import Awaitable, Callable
from typing import Any, TypeVar, overload

import uvloop

from aiotbrdma._errors import ConnectionClosedError

_Result = TypeVar("_Result")


class LoopFuture(concurrent.futures.Future[_Result]):
    """Done only when the work has let go of its buffers, even if it was interrupted."""

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        super().__init__()
        self.set_running_or_notify_cancel()
        self.task: asyncio.Task[Any] | None = None
        self._loop = loop

    def take_outcome(self, task: asyncio.Task[_Result]) -> None:
        if task.cancelled():
            self.set_exception(
                ConnectionClosedError("the call was cancelled, or its endpoint closed")
            )
        elif error := task.exception():
            self.set_exception(error)
        else:
            self.set_result(task.result())

    def wait(self, timeout: float | None = None) -> _Result:
        """Unlike `result`, it cancels the work if it gives up."""
        try:
            return self.result(timeout)
        except BaseException as error:
            if self.done():
                raise
            with contextlib.suppress(RuntimeError):  # the loop has ended
                self._loop.call_soon_threadsafe(lambda: self.task and self.task.cancel())
            if self.exception() is None and isinstance(error, TimeoutError):
                return self.result()
            raise


class LoopThread:
    def __init__(self) -> None:
        self._loop = uvloop.new_event_loop()
        self._stopping = asyncio.Event()
        self._lock = threading.Lock()
        self._pid = os.getpid()
        self._is_stopped = False
        self._thread = threading.Thread(target=self._run, name="aiotbrdma loop", daemon=True)
        self._thread.start()

    @property
    def is_running(self) -> bool:
        return not self._is_stopped and os.getpid() == self._pid

    def _run(self) -> None:
        with asyncio.Runner(loop_factory=lambda: self._loop) as runner:
            runner.run(self._stopping.wait())

    @overload
    def start(self, work: Callable[[], Awaitable[_Result]]) -> LoopFuture[_Result]: ...

    @overload
    def start(self, work: Callable[[], _Result]) -> LoopFuture[_Result]: ...

    def start(self, work: Callable[[], Any]) -> LoopFuture[Any]:
        """Calls `work` there, in the order of these calls, and awaits what it returns."""
        call: LoopFuture[Any] = LoopFuture(self._loop)

        async def run() -> Any:
            outcome = work()
            return await outcome if inspect.isawaitable(outcome) else outcome

        def begin() -> None:
            call.task = self._loop.create_task(run())
            call.task.add_done_callback(call.take_outcome)

        if os.getpid() != self._pid:
            raise RuntimeError("an endpoint does not survive fork; make a new one in the child")
        with self._lock:
            if self._is_stopped:
                raise RuntimeError("the endpoint is closed")
            self._loop.call_soon_threadsafe(begin)
        return call

    def finish(self, work: Callable[[], Any]) -> None:
        """For what closes something, and is done already if the endpoint is closed."""
        if self.is_running:
            self.start(work).wait()

    def stop(self) -> None:
        with self._lock:
            if not self._is_stopped:
                self._loop.call_soon_threadsafe(self._stopping.set)
            self._is_stopped = True
        self._thread.join()
