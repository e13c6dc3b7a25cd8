"""An endpoint's event loop, on a thread of its own."""

import asyncio
import atexit
import contextlib
import inspect
import os
import threading
import weakref
from collections.abc import Awaitable, Callable
from typing import Any, TypeAlias, TypeVar, overload

import uvloop

import aiotbrdma as rdma
from aiotbrdma._engine import unseen
from aiotbrdma._engine.binding import FORKED
from aiotbrdma._engine.channel import BLOCKS_THE_LOOP
from aiotbrdma._errors import ConnectionClosedError
from aiotbrdma.sync import _callbacks
from aiotbrdma.sync._callbacks import LoopFuture

_T = TypeVar("_T")
_Undo: TypeAlias = Callable[[_T], object] | None

# Each loop's thread, and what has it close its endpoint and end.
_running: dict[threading.Thread, Callable[[], None]] = {}
# Set when an exception ends the program. Its endpoints are then aborted.
_is_failing = threading.Event()


class _Job:
    """Calls `work` on the loop, and awaits what it returns."""

    def __init__(self, work: Callable[[], Any], timeout: float | None = None) -> None:
        self._work, self._timeout = work, timeout
        self.task: asyncio.Task[Any] | None = None

    def begin(self, on_end: Callable[[], object]) -> None:
        self.task = asyncio.create_task(self._run())
        self.task.add_done_callback(lambda _: on_end())

    async def _run(self) -> Any:
        async with asyncio.timeout(self._timeout):
            outcome = self._work()
            return await outcome if inspect.isawaitable(outcome) else outcome

    def result(self) -> Any:
        if not self.task or self.task.cancelled():
            raise ConnectionClosedError("the call was cancelled, or its endpoint closed")
        return self.task.result()

    async def recall(self, undo: _Undo[Any]) -> None:
        if task := self.task:
            task.cancel()
            await asyncio.wait([task])
            was_ours, self.task = self.task, None  # it may be recalled twice
            if was_ours and not (task.cancelled() or task.exception()) and undo:
                await _Job(lambda: undo(task.result()))._run()


class LoopThread:
    """All that is made from a blocking endpoint holds this. When it goes, the endpoint closes."""

    def __init__(self, endpoint: rdma.Endpoint) -> None:
        self._loop = loop = uvloop.new_event_loop()
        self._lock, self._pid, self._is_stopped = threading.RLock(), os.getpid(), False
        stopping, pid = asyncio.Event(), self._pid

        def stop() -> None:
            if os.getpid() == pid:
                with contextlib.suppress(RuntimeError):  # the loop has ended
                    loop.call_soon_threadsafe(stopping.set)

        self._thread = threading.Thread(
            target=_serve, args=(loop, endpoint, stopping), name="aiotbrdma loop", daemon=True
        )
        self._stop = stop
        weakref.finalize(self, stop).atexit = False
        self._thread.start()
        _running[self._thread] = stop
        self.call(endpoint.__aenter__)

    @property
    def is_running(self) -> bool:
        return not self._is_stopped and self._thread in _running

    def _submit(self, job: _Job, on_end: Callable[[], object]) -> None:
        if os.getpid() != self._pid:
            raise RuntimeError(FORKED)
        with self._lock:
            if not self.is_running:
                raise RuntimeError("the endpoint is closed")
            self._loop.call_soon_threadsafe(job.begin, on_end)

    def start(self, work: Callable[[], Any]) -> LoopFuture[Any]:
        """Work begins in the order of these calls, and keeps the endpoint open until it ends."""
        future: LoopFuture[Any] = LoopFuture()

        def pass_on(_keeps_open: LoopThread = self) -> None:
            try:
                future.set_result(job.result())
            except Exception as error:
                future.set_exception(error)

        self._submit(job := _Job(work), pass_on)
        return future

    @overload
    def call(
        self,
        work: Callable[[], Awaitable[_T]],
        timeout: float | None = None,
        undo: _Undo[_T] = None,
    ) -> _T: ...

    @overload
    def call(
        self, work: Callable[[], _T], timeout: float | None = None, undo: _Undo[_T] = None
    ) -> _T: ...

    def call(self, work: Any, timeout: float | None = None, undo: _Undo[Any] = None) -> Any:
        """If it gives up, the work is cancelled; or if that is too late, `undo` gets its result."""
        if threading.current_thread() is self._thread:
            raise RuntimeError(BLOCKS_THE_LOOP)
        job = _Job(work, timeout)
        try:
            self._run(job)
            return job.result()
        except BaseException:
            try:
                self._recall(job, undo)
            finally:
                self._recall(job, undo)  # Ctrl-C may have cut the first short
            raise

    def _run(self, job: _Job) -> None:
        # A plain lock, which Ctrl-C cannot leave in a state that would stop the loop.
        (ended := threading.Lock()).acquire()
        self._submit(job, ended.release)
        ended.acquire()

    def _recall(self, job: _Job, undo: _Undo[Any]) -> None:
        with contextlib.suppress(RuntimeError):  # the endpoint has closed
            self._run(_Job(lambda: job.recall(undo)))

    def finish(self, work: Callable[[], Any]) -> None:
        """For what closes something, and is done already if the endpoint is closed."""
        if self.is_running:
            self.call(work)

    def stop(self) -> None:
        with self._lock:
            self._stop()
            self._is_stopped = True
        if threading.current_thread() is not self._thread:
            self._thread.join()


def _serve(loop: asyncio.AbstractEventLoop, endpoint: rdma.Endpoint, stop: asyncio.Event) -> None:
    async def main() -> None:
        await stop.wait()
        try:
            await endpoint.__aexit__(BaseException if _is_failing.is_set() else None)
        except rdma.RdmaError as error:
            unseen.fail_at_exit(error)

    try:
        with asyncio.Runner(loop_factory=lambda: loop) as runner:
            runner.run(main())
        _callbacks.threads.wait_for_others()  # those of the futures that have just failed
    finally:
        _running.pop(threading.current_thread(), None)


@atexit.register
def _close_endpoints() -> None:
    if unseen.ends_by_exception():
        _is_failing.set()
    for thread, stop in list(_running.items()):
        stop()
        thread.join()
    _callbacks.threads.finish()


os.register_at_fork(after_in_child=_running.clear)
