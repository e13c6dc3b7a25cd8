"""Posting operations and reaping them. This is the hot path.

A signal handler can raise at any call or loop, but not between plain assignments. So what must not
be lost to Ctrl-C is noted before the next call, and cleaning up can be repeated.
"""

import asyncio
import itertools
import math
import time
from collections.abc import Callable, Mapping
from functools import partial
from threading import current_thread, get_ident
from typing import Any, TypeVar

from aiotbrdma._engine.binding import Binding
from aiotbrdma._engine.native import (
    DETACHED,
    HALTS,
    NULL,
    PROMPT,
    Handle,
    Status,
    checked,
    ffi,
    lib,
    pin,
)
from aiotbrdma._engine.operation import ChannelState, Operation, Owner
from aiotbrdma._engine.session import Session
from aiotbrdma._errors import RdmaError, release_frames

_Result = TypeVar("_Result")

# How many awaits in a row may finish without a turn of the loop.
_INLINE_AWAITS = 64
_SMALL_MESSAGE = 16384
_RING_MASK = lib.TBR_RING_ENTRIES - 1
_EVENT = lib.TBR_EVENT
_CANCELLED = lib.TBR_CANCELLED
_LAST = lib.TBR_POLL_LAST
_SLEEP = lib.TBR_POLL_LAST | lib.TBR_POLL_SLEEP
_set_result = asyncio.Future.set_result
_current_task = asyncio.current_task
_serials = itertools.count(1)

# For each task that is inside a batch, what takes the operations that it posts.
batches: dict[Owner, Callable[[Operation], None]] = {}


def deadline_after(timeout: float | None) -> float:
    return math.inf if timeout is None else time.monotonic() + timeout


class Queue:
    """Where one thread meets the engine. Its two kinds differ only in how they wait."""

    _find_owner: Callable[[asyncio.AbstractEventLoop], Owner]

    def __init__(
        self,
        engine: Binding,
        pending: dict[int, Operation],
        sessions: Mapping[int, Session],
        flags: int,
    ) -> None:
        self.loop, self.thread, self._lib = engine.loop, get_ident(), engine.lib
        self._pending, self._sessions = pending, sessions
        self._post, self._poll = engine.lib.tbr_post, engine.lib.tbr_poll
        self._flags, self._head, self._turn_is_due = flags, 0, True
        # The last operation that was posted, for a caller that is interrupted before it has it.
        self.last: Operation | None = None
        self._last_session: Session | None = None
        # None once the engine is closed. A thread that holds it keeps the engine from being freed.
        self.native: Handle = None
        if parent := engine.native:
            self.native = ffi.gc(checked(self._lib.tbr_queue_new(parent)), lambda _: parent)
            # Four words an entry: the operation, its status, its value and its serial.
            entries = self._lib.tbr_completions(self.native)
            ring = memoryview(ffi.buffer(entries, 32 * lib.TBR_RING_ENTRIES)).cast("Q")
            self._columns = ring[1::4], ring[2::4], ring[3::4]

    def post(
        self,
        channel: ChannelState,
        command: int,
        memory: Handle,
        nbytes: int,
        key: int = 0,
        offset: int = 0,
        operand: int = 0,
        region_name: str | None = None,
        outcome: Any = None,
        finish: Callable[[int], Any] | None = None,
        more: Handle = NULL,
    ) -> Operation:
        """Starts an operation, whose result is `finish(value)` or `outcome`. See `other_fields`."""
        session, owner = channel.session, self._find_owner(self.loop)
        if owner is None:
            session.engine.check_caller()
        operation = Operation(loop=self.loop)
        operation.command, operation.owner, operation.is_awaited = command, owner, False
        operation.queue, operation.channel, operation.handle = self, channel, 0
        operation.outcome, operation.finish, operation.region_name = outcome, finish, region_name
        if batches and owner in batches:
            batches[owner](operation)
        self._last_session = session
        connection, native = session.native, self.native
        if connection is None or native is None:
            session.engine.check_fork()
            operation.fail(session.failure())
            return operation
        if channel.failures and operation.tells_peer and (failed := channel.obstacle(owner)):
            operation.withhold(failed.error())
            return operation
        if not self._turn_is_due:
            self._schedule_turn()
        if more is NULL:
            post, operation.memory = self._post, memory
        else:
            post, operation.memory = partial(self._lib.tbr_post_more, more), (memory, more)
        serial, command = next(_serials), command + channel.bits
        if self._flags:
            # A blocking call that is refused has no later messages of its own to hold back.
            command = (command if command & DETACHED else command & ~HALTS) | self._flags
        self._pending[serial] = self.last = operation
        channel.pending[operation] = serial
        try:
            operation.handle = handle = post(
                native, connection, command, memory, nbytes, key, offset, operand, serial
            )
        except BaseException:
            operation.handle = self._lib.tbr_last_posted(native, serial)
            raise
        if not handle:
            del self._pending[serial], channel.pending[operation]
            operation.complete(Status.NO_MEMORY, 0)
        return operation

    def reap(self, drive: Handle = NULL, flags: int = 0) -> int:
        """Resolves what has completed, and returns how many that were."""
        if (native := self.native) is None:
            return 0
        statuses, values, serials = self._columns
        pending, first, poll = self._pending, self._head, self._poll
        tail = poll(native, first, drive, flags)
        while (head := self._head) < tail:
            self._head = head + 1
            entry = head & _RING_MASK
            status, serial = statuses[entry], serials[entry]
            if status == _EVENT:
                if session := self._sessions.get(serial):
                    session.on_event()
                continue
            operation = pending[serial]
            del pending[serial], operation.channel.pending[operation]
            operation.handle = 0
            if status or operation.finish is not None:
                value, channel = values[entry], operation.channel
                operation.value = -1 if status else value
                # A task that awaits it, as `gather` does, has given it a callback.
                operation.is_awaited |= bool(operation._callbacks)
                operation.complete(status, value)
                if value and 0 < status < _CANCELLED and channel.is_programs:
                    error = channel.session.failure(status, operation.region_name)
                    channel.resume_after(operation, serial, error)
                continue
            operation.memory = None
            try:  # noqa: SIM105, since this is faster
                _set_result(operation, operation.outcome)
            except asyncio.InvalidStateError:  # it was cancelled
                pass
        return tail - first

    def cancel(self, operation: Operation) -> None:
        if (_keeps_engine := self.native) is not None and operation.handle:
            if self.thread != get_ident():
                operation.channel.session.engine.check_caller()
            operation.value = self._lib.tbr_cancel(operation.handle)

    def wait(self, operation: Operation) -> None:
        raise NotImplementedError

    def take_message(self, channel: ChannelState, room: int) -> bytearray | None:
        """A small message that is there already, if it can be had without an operation."""
        return None

    def _schedule_turn(self) -> None:
        raise NotImplementedError


class LoopQueue(Queue):
    """The event loop's queue. It reaps in the loop's turns, and gets the sessions' events."""

    def __init__(
        self, engine: Binding, pending: dict[int, Operation], sessions: Mapping[int, Session]
    ) -> None:
        super().__init__(engine, pending, sessions, 0)
        self._find_owner = _current_task
        # Pending operations whose answer is not worth spinning for.
        self.standing_receives = 0
        self._inline_awaits, self._turn_is_due = _INLINE_AWAITS, False
        self._landing, self._take = bytearray(_SMALL_MESSAGE), lib.tbr_take_message
        self._pinned = pin(self._landing)
        self._fd = self._lib.tbr_queue_fd(self.native)
        self.loop.add_reader(self._fd, self._take_turn, lib.TBR_POLL_WOKEN)

    def wait(self, operation: Operation) -> None:
        """Spins for the operation for a moment. The loop then waits, with the task suspended."""
        if self._inline_awaits and not operation.done() and self.thread == get_ident():
            self._inline_awaits -= 1
            self.reap(operation.channel.session.native or NULL)

    def take_message(self, channel: ChannelState, room: int) -> bytearray | None:
        line, connection = channel.messages, channel.session.native
        is_free = (line.last is None or line.is_empty()) and line.unclaimed is None
        is_free = is_free and _current_task(self.loop) is not None  # or else it is another loop's
        if not (is_free and connection and self._inline_awaits and type(room) is int and room >= 0):
            return None
        size = self._take(connection, channel.number, self._pinned, min(room, _SMALL_MESSAGE))
        if size < 0:
            return None
        self._inline_awaits -= 1
        return self._landing[:size]

    def _schedule_turn(self) -> None:
        self._turn_is_due = True
        self.loop.call_soon(self._take_scheduled_turn)

    def _take_scheduled_turn(self) -> None:
        self._turn_is_due = False
        self._take_turn(0)

    def _take_turn(self, flags: int) -> None:
        """Sends what was gathered and reaps, until a turn finds nothing and the loop may sleep."""
        if self._turn_is_due:
            completed = self.reap(NULL, flags)
        else:
            session, self._last_session, self.last = self._last_session, None, None
            is_waiting = len(self._pending) > self.standing_receives
            completed = self.reap(
                (is_waiting and session and session.native) or NULL, flags | _LAST
            )
        # Where several tasks take turns, each would spin for an answer while the others wait.
        self._inline_awaits = _INLINE_AWAITS if completed < 2 else 0
        if completed and not self._turn_is_due:
            self._schedule_turn()

    def close(self) -> None:
        if not self.loop.is_closed():
            while self.reap():
                pass
            self.loop.remove_reader(self._fd)


class ThreadQueue(Queue):
    """The queue of any other thread. It reaps only while that thread waits."""

    def __init__(
        self, engine: Binding, pending: dict[int, Operation], sessions: Mapping[int, Session]
    ) -> None:
        super().__init__(engine, pending, sessions, PROMPT)
        self.deadline, self._find_owner = math.inf, lambda _: current_thread()

    def wait(self, operation: Operation) -> None:
        session, drives = operation.channel.session, True
        while not operation.done():
            if self.native is None:
                operation.complete(session.status, 0)
                return
            drives = bool(self.reap((drives and session.native) or NULL, _SLEEP))
            if not drives and time.monotonic() > self.deadline:
                raise TimeoutError(
                    f"timeout: the call to peer {session.peer!r} did not end in time"
                )

    def call(self, work: Callable[[], _Result], timeout: float | None = None) -> _Result:
        """Runs a blocking call. However it ends, the engine is done with its last buffer."""
        outer = self.last, self.deadline  # a signal handler's call may come within another
        try:
            self.last, self.deadline = None, deadline_after(timeout)
            return work()
        except BaseException as error:
            try:
                self._withdraw(error)
            finally:
                self._withdraw(error)  # Ctrl-C may have cut the first short
            raise
        finally:
            self.last, self.deadline = outer

    def _withdraw(self, error: BaseException) -> None:
        if self.last and not isinstance(error, RdmaError):
            self.last.withdraw()
        release_frames(error)


def other_fields(owner: object = None, **fields: object) -> Handle:
    """Makes `post`'s `more`: a request's rare fields. It keeps them and `owner` alive."""
    return ffi.gc(ffi.new("struct tbr_request *", fields), lambda _: (owner, fields))
