"""One C engine, tied to one event loop: its regions, and the reaping of its completions."""

from __future__ import annotations

import asyncio
import atexit
import contextlib
import os
import threading
import weakref
from collections.abc import Callable
from typing import TYPE_CHECKING

from aiotbrdma._engine.guests import ThreadQueues
from aiotbrdma._engine.native import NULL, RING_MASK, Handle, Library, checked, completion_ring, lib
from aiotbrdma._engine.rails import RailMaker

if TYPE_CHECKING:
    from aiotbrdma._engine.channel import Operation
    from aiotbrdma._engine.session import Session

# How many awaits in a row may finish without a turn of the loop.
_INLINE_AWAITS = 64
_NEWS = lib.TBR_NEWS
_LAST = lib.TBR_POLL_LAST
_WOKEN = lib.TBR_POLL_WOKEN
_set_result = asyncio.Future.set_result

_engines: weakref.WeakSet[Engine] = weakref.WeakSet()


def _nothing() -> None:
    pass


class Engine:
    """Only the thread of its loop may use it. It keeps alive all memory that C may touch."""

    loop: asyncio.AbstractEventLoop

    def __init__(self, library: Library = lib) -> None:
        """With another library than ours, the C engine is in another process."""
        self.native: Handle = None
        self.lib = library
        self.post, self._poll = library.tbr_post, library.tbr_poll
        self.rails = RailMaker(library)
        # Stops the verbs device, which uses the engine from threads of its own.
        self.close_device: Callable[[], object] = _nothing
        self.thread: threading.Thread | None = None
        self.forked = False
        self.pending: dict[int, Operation] = {}
        self.last_token = 0
        self.sessions: weakref.WeakValueDictionary[int, Session] = weakref.WeakValueDictionary()
        # Pending operations whose answer is not worth spinning for.
        self.standing_receives = 0
        self.inline_awaits = _INLINE_AWAITS
        self.turn_is_due = False
        self.last_used: Handle = NULL
        self.guests = ThreadQueues()
        self._exposed: dict[int, Handle] = {}
        self._head = 0
        self.native = checked(self.lib.tbr_engine_new(max(2, len(os.sched_getaffinity(0)))))
        self.queue = checked(self.lib.tbr_queue_new(self.native))
        self._ring = completion_ring(self.queue, library)
        self.guests.open(self.native)
        _engines.add(self)

    def bind_to_running_loop(self) -> None:
        loop = asyncio.get_running_loop()
        self.check_usable()
        if self.thread is None:
            self.loop, self.thread = loop, threading.current_thread()
            loop.add_reader(self.lib.tbr_queue_fd(self.queue), self._take_turn, _WOKEN)
        elif loop is not self.loop:
            raise RuntimeError("this endpoint belongs to another event loop; make one per loop")

    def check_caller(self) -> None:
        if self.forked:
            raise RuntimeError("an endpoint does not survive fork; make a new one in the child")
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

    def withdraw(self, key: int) -> None:
        if self.native:
            self.lib.tbr_unregister(self.native, key)
        self._exposed.pop(key, None)

    def reap(self, drive: Handle = NULL, flags: int = 0) -> int:
        """Resolves what has completed, and returns how many that were."""
        first = self._head
        tail = self._poll(self.queue, first, drive, flags)
        ring, take = self._ring, self.pending.pop
        while (head := self._head) != tail:
            entry = (head & RING_MASK) * 4
            self._head = head + 1
            if not (status := ring[entry + 1]):
                operation = take(ring[entry + 3])
                if operation.finish is None and not operation.done():
                    operation.memory = None
                    _set_result(operation, operation.outcome)
                else:
                    operation.complete(status, ring[entry + 2])
            elif status != _NEWS:
                take(ring[entry + 3]).complete(status, ring[entry + 2])
            elif session := self.sessions.get(ring[entry + 3]):
                session.on_news()
        return tail - first

    def schedule_turn(self) -> None:
        self.turn_is_due = True
        self.loop.call_soon(self._take_scheduled_turn)

    def _take_scheduled_turn(self) -> None:
        self.turn_is_due = False
        self._take_turn(0)

    def _take_turn(self, flags: int) -> None:
        """Sends what was gathered and reaps, until a turn finds nothing and the loop may sleep."""
        if not self.native:
            return
        if self.turn_is_due:
            completed = self.reap(NULL, flags)
        else:
            drive, self.last_used = self.last_used, NULL
            is_waiting = len(self.pending) > self.standing_receives
            completed = self.reap(drive if is_waiting else NULL, flags | _LAST)
        # Where several tasks take turns, each would spin for an answer while the others wait.
        self.inline_awaits = _INLINE_AWAITS if completed < 2 else 0
        if completed and not self.turn_is_due:
            self.schedule_turn()

    def free_connection(self, connection: Handle) -> None:
        if self.native:
            self.last_used = NULL
            self.lib.tbr_connection_free(connection)

    def free_connection_soon(self, connection: Handle) -> None:
        """For finalizers, which run on any thread and in the middle of anything."""
        if self.native:
            with contextlib.suppress(RuntimeError):  # the loop is closed; `free` will do it
                self.loop.call_soon_threadsafe(self.free_connection, connection)

    def close(self) -> None:
        """Aborts the connections and fails what is pending."""
        if not self.native:
            return
        self.close_device()
        sessions = list(self.sessions.values())
        for session in sessions:
            session.abort()
        self.guests.evict()
        for session in sessions:
            session.release()
        if self.thread and not self.loop.is_closed():
            while self.reap():
                pass
            self.loop.remove_reader(self.lib.tbr_queue_fd(self.queue))
        self._free()

    def _free(self) -> None:
        native = self._disown()
        if native:
            self.close_device()
            self.guests.evict()
            self.lib.tbr_engine_free(native)
        self._exposed.clear()
        self.pending.clear()

    def _disown(self) -> Handle:
        native, self.native = self.native, None
        for session in list(self.sessions.values()):
            session.disown()
        return native

    def __del__(self) -> None:
        self._free()


@atexit.register
def _stop_engines() -> None:
    """The engine's threads must not outlive the arrays that the interpreter is about to free."""
    for engine in list(_engines):
        thread = engine.thread
        if thread is None or thread is threading.current_thread() or not thread.is_alive():
            engine._free()


def _abandon_engines_in_child() -> None:
    for engine in list(_engines):
        engine.forked = True
        engine.guests.forget()
        engine._disown()


os.register_at_fork(after_in_child=_abandon_engines_in_child)
