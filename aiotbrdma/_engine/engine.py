"""One C engine, tied to one event loop: its regions, and the queues of the threads that use it."""

from __future__ import annotations

import asyncio
import atexit
import functools
import os
import threading
import weakref
from collections.abc import Callable
from typing import TYPE_CHECKING

from aiotbrdma._engine.native import NULL, Handle, Library, lib, owned
from aiotbrdma._engine.operation import Operation
from aiotbrdma._engine.queue import LoopQueue, Queue, ThreadQueue
from aiotbrdma._engine.rails import RailMaker
from aiotbrdma._engine.runs import Runs

if TYPE_CHECKING:
    from aiotbrdma._engine.group import EngineGroup
    from aiotbrdma._engine.session import Session

FORKED = "an endpoint does not survive fork; make a new one in the child"

_engines: weakref.WeakSet[Engine] = weakref.WeakSet()


class _Queues(threading.local):
    def __init__(self, engine: weakref.ref[Engine]) -> None:
        self._engine = engine
        # Only this thread holds it, so it goes when the thread ends.
        self._tenancy: set[None] = set()

    @functools.cached_property
    def current(self) -> Queue:
        engine = self._engine()
        assert engine
        return engine.lend_queue(until=self._tenancy)


class Engine:
    """It keeps alive all memory that C may touch. Only the thread of its loop may set it up."""

    loop: asyncio.AbstractEventLoop
    queue: LoopQueue

    def __init__(self, library: Library | None = None) -> None:
        """With another library than ours, the C engine is in another process."""
        self.native: Handle = None
        self.lib = library = library or lib
        self.rails = RailMaker(library)
        # Stops the verbs device, which uses the engine from threads of its own.
        self.close_device: Callable[[], object] = lambda: None
        # Each stops another such user, once the connections have ended.
        self.users: list[Callable[[], object]] = []
        self.thread: threading.Thread | None = None
        # Whether other threads may post.
        self.is_shared = self.forked = False
        self.pending: dict[int, Operation] = {}
        self.sessions: weakref.WeakValueDictionary[int, Session] = weakref.WeakValueDictionary()
        self.groups: set[EngineGroup] = set()
        self.queues = _Queues(weakref.ref(self))
        self._all_queues: list[Queue] = []
        self._vacant_queues: list[Queue] = []
        self._exposed: dict[int, Handle] = {}
        threads = max(2, len(os.sched_getaffinity(0)))
        self.native = owned(library.tbr_engine_new(threads), library.tbr_engine_free)
        _engines.add(self)

    def bind_to_running_loop(self) -> None:
        loop = asyncio.get_running_loop()
        self.check_usable()
        if self.thread is None:
            self.loop = loop
            self.queue = self.queues.current = LoopQueue(self)
            self.thread = threading.current_thread()
            self._all_queues.append(self.queue)
        elif loop is not self.loop:
            raise RuntimeError("this endpoint belongs to another event loop; make one per loop")

    def lend_queue(self, until: object) -> Queue:
        """It may still have operations when its thread ends, so it then goes to the next one."""
        self.check_fork()
        if not self.is_shared:
            self.check_caller()
        try:
            queue = self._vacant_queues.pop()
            queue.thread = threading.get_ident()
        except IndexError:
            self._all_queues.append(queue := ThreadQueue(self))
            queue.native = self.native and queue.native  # it may have closed meanwhile
        weakref.finalize(until, self._vacant_queues.append, queue)
        return queue

    def check_fork(self) -> None:
        if self.forked:
            raise RuntimeError(FORKED)

    def check_caller(self) -> None:
        self.check_fork()
        if self.native and self.thread not in (None, threading.current_thread()):
            raise RuntimeError(
                "an endpoint may be used only on the thread of its event loop; "
                "use asyncio.run_coroutine_threadsafe from others"
            )

    def check_usable(self) -> None:
        self.check_caller()
        if not self.native:
            raise RuntimeError("the endpoint is closed")

    def expose(self, key: int, memory: Handle, rights: int, only: Handle = NULL) -> None:
        if self.lib.tbr_register(self.native, key, memory, len(memory), 0, rights, only):
            raise MemoryError("out of memory for one more region")
        self._exposed[key] = memory

    def expose_runs(self, key: int, runs: Runs, rights: int, only: Handle = NULL) -> None:
        if self.lib.tbr_register_runs(self.native, key, runs.table, len(runs.table), rights, only):
            raise MemoryError("out of memory for one more region")
        self._exposed[key] = runs

    def withdraw(self, key: int) -> None:
        if self.native:
            self.lib.tbr_unregister(self.native, key)
        self._exposed.pop(key, None)

    def close(self) -> None:
        """Aborts the connections and fails what is pending."""
        if self.native:
            self._stop()
            if self.thread:
                self.queue.close()
            self._release()

    def _stop(self) -> None:
        """Afterwards no memory of Python's is touched."""
        self.close_device()
        for session in list(self.sessions.values()):
            session.abort()
        for group in list(self.groups):
            group.stop()
        while self.users:
            self.users.pop()()

    def _release(self) -> None:
        """The C engine is freed at once, or by the last thread that is still in it."""
        for session in list(self.sessions.values()):
            session.release()
        self.native = None
        for queue in self._all_queues:
            queue.native = None
        while self.groups:
            self.groups.pop().native = None
        self._exposed.clear()

    def __del__(self) -> None:
        if self.native:
            self.close_device()


@atexit.register
def _stop_engines() -> None:
    """The engine's threads must not touch the arrays that the interpreter is about to free."""
    # One that is closed, or is the parent's after a fork, has nothing of ours to stop.
    for engine in [engine for engine in _engines if engine.native]:
        thread = engine.thread
        if thread is None or thread is threading.current_thread() or not thread.is_alive():
            for session in list(engine.sessions.values()):
                session.on_news = lambda: None  # the loop may be closed
            engine._stop()
            engine._release()


def _abandon_engines_in_child() -> None:
    for engine in list(_engines):
        engine.forked = True
        engine._release()


os.register_at_fork(after_in_child=_abandon_engines_in_child)
