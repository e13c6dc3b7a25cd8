"""One C engine, tied to one event loop: its regions, and the queues of the threads that use it."""

from __future__ import annotations

import asyncio
import atexit
import contextlib
import functools
import itertools
import os
import sys
import threading
import time
import weakref
from collections.abc import Callable
from typing import Any, Protocol, cast

from aiotbrdma._engine import unseen
from aiotbrdma._engine.binding import Binding
from aiotbrdma._engine.coroutines import OperationCoroutine, let_tasks_take_operations
from aiotbrdma._engine.native import NULL, Handle, Library, lib, owned
from aiotbrdma._engine.operation import ChannelState, Operation
from aiotbrdma._engine.queue import LoopQueue, Queue, ThreadQueue
from aiotbrdma._engine.runs import Runs
from aiotbrdma._engine.session import Session

_EXIT_PAUSE = 0.002

_tags = itertools.count(1)
_engines: weakref.WeakSet[Engine] = weakref.WeakSet()


class Stoppable(Protocol):
    """A group, as its engine sees it."""

    native: Handle
    is_released: bool

    def stop(self) -> bool: ...


class _Queues(threading.local):
    def __init__(self, engine: weakref.ref[Engine]) -> None:
        self._engine = engine
        # Only this thread holds it, so it goes when the thread ends.
        self._tenancy: set[None] = set()

    @functools.cached_property
    def current(self) -> Queue:
        engine = self._engine()
        assert engine
        if engine.is_foreign_thread():
            return cast(Queue, _ForeignQueue())
        return engine.lend_queue(until=self._tenancy)


class _ForeignQueue:
    """The queue of a thread that may not post. It returns coroutines, which post on the loop."""

    last = None

    def post(self, channel: ChannelState, *arguments: Any, **more: Any) -> OperationCoroutine:
        engine = channel.session.engine

        def post() -> Operation:
            engine.check_caller()
            return cast(Queue, channel.loop_queue).post(channel, *arguments, **more)

        if asyncio._get_running_loop():
            engine.check_caller()
        engine.check_fork()
        return OperationCoroutine(post)

    def take_message(self, channel: ChannelState, _room: int) -> None:
        channel.session.engine.check_caller()


class Engine(Binding):
    """Owns the C engine, and keeps alive all that C may touch. Its loop's thread sets it up."""

    queue: LoopQueue

    def __init__(self, library: Library | None = None) -> None:
        """Starts the C engine, which is in another process if `library` is not ours."""
        super().__init__(library or lib)
        # Stops the verbs device, which uses the engine from threads of its own.
        self.close_device: Callable[[], object] = lambda: None
        # Each stops another such user, once the connections have ended.
        self.users: list[Callable[[], object]] = []
        self.pending: dict[int, Operation] = {}
        self.sessions: weakref.WeakValueDictionary[int, Session] = weakref.WeakValueDictionary()
        self.groups: set[Stoppable] = set()
        self.queues = _Queues(weakref.ref(self))
        self._all_queues: list[Queue] = []
        self._vacant_queues: list[Queue] = []
        self._exposed: dict[int, Handle] = {}
        threads = max(2, len(os.sched_getaffinity(0)))
        self.native = owned(self.lib.tbr_engine_new(threads), self.lib.tbr_engine_free)
        _engines.add(self)
        _finish_at_end_of_child(os.getpid())

    def bind_to_running_loop(self) -> None:
        loop = asyncio.get_running_loop()
        self.check_usable()
        if self.thread is None:
            self.loop = loop
            let_tasks_take_operations(loop)
            self.queue = self.queues.current = LoopQueue(self, self.pending, self.sessions)
            self.thread = threading.current_thread()
            self._all_queues.append(self.queue)

    def new_session(self, peer_timeout: float) -> Session:
        def connect(session: Session) -> Handle:
            tag, timeout_ns = next(_tags), min(int(peer_timeout * 1e9), 2**61)
            made = self.lib.tbr_connection_new(self.queue.native, tag, timeout_ns)
            native = owned(made, self.lib.tbr_connection_free, self.native)
            self.sessions[tag] = session
            return native

        return Session(self, connect)

    def lend_queue(self, until: object) -> Queue:
        """Gives this thread a queue. It may outlast the thread with operations, so it is reused."""
        self.check_fork()
        try:
            queue = self._vacant_queues.pop()
            queue.thread = threading.get_ident()
        except IndexError:
            self._all_queues.append(queue := ThreadQueue(self, self.pending, self.sessions))
            queue.native = self.native and queue.native  # it may have closed meanwhile
        weakref.finalize(until, self._vacant_queues.append, queue)
        return queue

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

    def _runs_elsewhere(self) -> bool:
        thread = self.thread
        return thread is not None and thread is not threading.current_thread() and thread.is_alive()

    def _finish_what_was_posted(self) -> None:
        """Waits at exit for what was posted. The loop then runs on another thread, if at all."""
        busy = [session for session in list(self.sessions.values()) if session.count_unfinished()]
        for session in busy:
            session.close()
        while busy:
            time.sleep(_EXIT_PAUSE)
            if not self._runs_elsewhere():
                with contextlib.suppress(RuntimeError):  # a closed loop takes no callbacks
                    self.queue.reap()
            busy = [each for each in busy if each.count_unfinished() or not self._is_over(each)]

    def _is_over(self, session: Session) -> bool:
        """Until its close is through, stopping would reach the peer as an abort."""
        # Only the loop's thread may ask the engine, since it releases the session.
        return bool(session.status) if self._runs_elsewhere() else session.has_ended()

    def _stop(self) -> None:
        """Aborts the connections and stops all users, so that no memory of Python's is touched."""
        self.close_device()
        for session in list(self.sessions.values()):
            session.abort()
        for group in list(self.groups):
            group.stop()
        while self.users:
            self.users.pop()()

    def _release(self) -> None:
        """Drops the C engine, which is freed at once, or by the last thread that is still in it."""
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
            while self.users:
                self.users.pop()()


def _finish_and_report(engines: list[Engine]) -> None:
    for engine in [] if unseen.ends_by_exception() else engines:
        engine._finish_what_was_posted()
    try:
        unseen.raise_first(lambda _: True)
    except Exception as error:
        unseen.fail_at_exit(error)


@atexit.register
def _stop_engines() -> None:
    """Stops the engines at exit, before the interpreter frees arrays that their threads touch."""
    # One that is closed, or is the parent's after a fork, has nothing of ours to stop.
    engines = [engine for engine in _engines if engine.native and not engine._runs_elsewhere()]
    for engine in engines:
        for session in list(engine.sessions.values()):
            session.on_event = lambda: None  # the loop may be closed
    try:
        _finish_and_report(engines)
    finally:
        for engine in engines:
            engine._stop()
            engine._release()


@functools.cache
def _finish_at_end_of_child(_pid: int) -> None:
    """Arranges to finish posted work in a child of multiprocessing, which runs no atexit."""

    def finish() -> None:
        _finish_and_report([engine for engine in _engines if engine.native])
        unseen.end_if_failed()

    if (util := sys.modules.get("multiprocessing.util")) and util.process.parent_process():
        util.Finalize(None, finish, exitpriority=-101)


def _abandon_engines_in_child() -> None:
    for engine in list(_engines):
        engine.forked = True
        engine._release()


os.register_at_fork(after_in_child=_abandon_engines_in_child)
