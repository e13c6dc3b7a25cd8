"""Posting operations and reaping them. This is the hot path.

A signal handler can raise at any call or loop, but not between plain assignments. So what must not
be lost to Ctrl-C is noted before the next call, and cleaning up can be repeated.
"""

from __future__ import annotations

import asyncio
import itertools
import math
import time
from collections.abc import Callable
from functools import partial
from threading import get_ident
from typing import TYPE_CHECKING, Any, TypeVar

from aiotbrdma._engine.native import NULL, PROMPT, Handle, Status, checked, ffi, lib, pin
from aiotbrdma._engine.operation import Operation
from aiotbrdma._errors import RdmaError, release_frames

if TYPE_CHECKING:
    from aiotbrdma._engine.channel import EngineChannel
    from aiotbrdma._engine.engine import Engine
    from aiotbrdma._engine.session import Session

_Result = TypeVar("_Result")

# How many awaits in a row may finish without a turn of the loop.
_INLINE_AWAITS = 64
_SMALL_MESSAGE = 16384
_RING_MASK = lib.TBR_RING_ENTRIES - 1
_NEWS = lib.TBR_NEWS
_LAST = lib.TBR_POLL_LAST
_SLEEP = lib.TBR_POLL_LAST | lib.TBR_POLL_SLEEP
_set_result = asyncio.Future.set_result
_tokens = itertools.count(1)


def deadline_after(timeout: float | None) -> float:
    return math.inf if timeout is None else time.monotonic() + timeout


class Queue:
    """Where one thread meets the engine. Its two kinds differ only in how they wait."""

    def __init__(self, engine: Engine, flags: int) -> None:
        self.loop, self.thread, self._lib = engine.loop, get_ident(), engine.lib
        self._pending, self._sessions = engine.pending, engine.sessions
        self._post, self._poll = engine.lib.tbr_post, engine.lib.tbr_poll
        self._flags, self._head, self._turn_is_due = flags, 0, True
        # The last operation that was posted, for a caller that is interrupted before it has it.
        self.last: Operation | None = None
        self._last_session: Session | None = None
        # None once the engine is closed. A thread that holds it keeps the engine from being freed.
        self.native: Handle = None
        if parent := engine.native:
            self.native = ffi.gc(checked(self._lib.tbr_queue_new(parent)), lambda _: parent)
            # Four words an entry: the operation, its status, its value and its token.
            entries = self._lib.tbr_completions(self.native)
            ring = memoryview(ffi.buffer(entries, 32 * lib.TBR_RING_ENTRIES)).cast("Q")
            self._columns = ring[1::4], ring[2::4], ring[3::4]

    def post(
        self,
        channel: EngineChannel,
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
        """`more` is from `other_fields`. The result is `finish(value)`, or else `outcome`."""
        operation = Operation(loop=self.loop)
        operation.queue, operation.channel, operation.handle = self, channel, 0
        operation.outcome, operation.finish, operation.region_name = outcome, finish, region_name
        self._last_session = session = channel.session
        connection, native = session.native, self.native
        if connection is None or native is None:
            session.engine.check_fork()
            operation.fail(session.failure())
            return operation
        if not self._turn_is_due:
            self._schedule_turn()
        if more is NULL:
            post, operation.memory = self._post, memory
        else:
            post, operation.memory = partial(self._lib.tbr_post_more, more), (memory, more)
        token, command = next(_tokens), command + channel.bits
        if self._flags:
            command |= self._flags
        self._pending[token] = channel.pending[operation] = self.last = operation
        try:
            operation.handle = handle = post(
                native, connection, command, memory, nbytes, key, offset, operand, token
            )
        except BaseException:
            operation.handle = self._lib.tbr_last_posted(native, token)
            raise
        if not handle:
            del self._pending[token], channel.pending[operation]
            operation.complete(Status.NO_MEMORY, 0)
        return operation

    def reap(self, drive: Handle = NULL, flags: int = 0) -> int:
        """Resolves what has completed, and returns how many that were."""
        if (native := self.native) is None:
            return 0
        statuses, values, tokens = self._columns
        pending, first, poll = self._pending, self._head, self._poll
        tail = poll(native, first, drive, flags)
        while (head := self._head) < tail:
            self._head = head + 1
            entry = head & _RING_MASK
            status, token = statuses[entry], tokens[entry]
            if status == _NEWS:
                if session := self._sessions.get(token):
                    session.on_news()
                continue
            operation = pending[token]
            del pending[token], operation.channel.pending[operation]
            operation.handle = 0
            if status or operation.finish is not None:
                operation.value = -1 if status else values[entry]
                operation.complete(status, values[entry])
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

    def take_message(self, channel: EngineChannel, room: int) -> bytearray | None:
        """A small message that is there already, if it can be had without an operation."""
        return None

    def _schedule_turn(self) -> None:
        raise NotImplementedError


class LoopQueue(Queue):
    """The event loop's. It reaps in the loop's turns, and gets the news of the sessions."""

    def __init__(self, engine: Engine) -> None:
        super().__init__(engine, 0)
        # Pending operations whose answer is not worth spinning for.
        self.standing_receives = 0
        self._inline_awaits, self._turn_is_due = _INLINE_AWAITS, False
        self._landing, self._take = bytearray(_SMALL_MESSAGE), lib.tbr_take_message
        self._pinned = pin(self._landing)
        self._fd = self._lib.tbr_queue_fd(self.native)
        self.loop.add_reader(self._fd, self._take_turn, lib.TBR_POLL_WOKEN)

    def wait(self, operation: Operation) -> None:
        """Only for a moment. The loop then waits, with the task suspended."""
        if self._inline_awaits and not operation.done() and self.thread == get_ident():
            self._inline_awaits -= 1
            self.reap(operation.channel.session.native or NULL)

    def take_message(self, channel: EngineChannel, room: int) -> bytearray | None:
        line, connection = channel.messages, channel.session.native
        is_free = (line.last is None or line.is_empty()) and line.held is None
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
    """Any other thread's. It reaps only while that thread waits."""

    def __init__(self, engine: Engine) -> None:
        super().__init__(engine, PROMPT)
        self.deadline = math.inf

    def wait(self, operation: Operation) -> None:
        session, drives = operation.channel.session, True
        while not operation.done():
            if self.native is None:
                operation.complete(session.status, 0)
                return
            drives = bool(self.reap((drives and session.native) or NULL, _SLEEP))
            if not drives and time.monotonic() > self.deadline:
                raise TimeoutError(f"nothing came from peer {session.peer!r} in time")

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
    """For `post`: the fields of a request that few operations have. It keeps them and `owner`."""
    return ffi.gc(ffi.new("struct tbr_request *", fields), lambda _: (owner, fields))
