"""Posting operations, and the futures that stand for them. This is the hot path."""

from __future__ import annotations

import asyncio
from collections.abc import Callable, Generator
from threading import get_ident
from typing import Any

from aiotbrdma._engine.failures import failure
from aiotbrdma._engine.native import NULL, Handle, Status, ffi, lib, pin
from aiotbrdma._engine.session import Session

_REMEMBERED_FAILURES = 1024
_TOO_BIG = int(Status.TOO_BIG)
_post = lib.tbr_post
_await_future = asyncio.Future.__await__
_set_result = asyncio.Future.set_result


class Operation(asyncio.Future[Any]):
    """A future whose cancellation takes its buffer back from the engine."""

    # Defaults on the class spare each operation the stores.
    lane: Lane
    handle = 0
    memory: Handle = None
    # The result is `finish(value)`, or without it, `outcome`.
    finish: Callable[[int], Any] | None = None
    outcome: Any = None
    region_name: str | None = None
    awaited = False
    # The value of an operation that had succeeded in the engine when it was cancelled.
    late_value = -1

    def __await__(self) -> Generator[Any, None, Any]:
        self.awaited = True
        lane = self.lane
        if lane.failures:
            lane.failures.pop(id(self), None)
        engine = lane.engine
        if engine.inline_awaits and len(lane.transfers) <= 1 and not self.done():
            session = lane.session
            if session.owner == get_ident():
                engine.inline_awaits -= 1
                engine.reap(session.native)
        return _await_future(self)

    __iter__ = __await__

    def complete(self, status: int, value: int) -> None:
        self.lane.transfers.pop(id(self), None)
        self.handle = 0
        self.memory = None
        if self.done():
            return
        if status and status != _TOO_BIG:
            self.fail(failure(status, self.lane.session.peer, self.region_name))
        elif self.finish is None:
            _set_result(self, self.outcome)
        else:
            finish, self.finish = self.finish, None
            try:
                _set_result(self, finish(value))
            except ValueError as error:  # the caller made its array read-only meanwhile
                self.fail(error)

    def fail(self, error: Exception) -> None:
        self.finish = self.outcome = None
        self.set_exception(error)
        # asyncio logs each failure that no one retrieves. One is enough, and none after `abort`.
        if self.lane.failures or self.lane.session.status == Status.ABORTED:
            super().exception()
        if not self.awaited and len(self.lane.failures) < _REMEMBERED_FAILURES:
            self.lane.failures[id(self)] = self

    def cancel(self, msg: Any = None) -> bool:
        if self.handle and not self.done():
            if self.lane.engine.native:
                self.lane.engine.check_caller()
                self.late_value = lib.tbr_cancel(self.handle)
            self.lane.transfers.pop(id(self), None)
            self.memory = self.finish = self.outcome = None
        return super().cancel(msg)

    def result(self) -> Any:
        self.lane.failures.pop(id(self), None)
        return super().result()

    def exception(self) -> BaseException | None:
        self.lane.failures.pop(id(self), None)
        return super().exception()


class Lane:
    """One channel of a session."""

    __slots__ = ("_channel_bits", "engine", "failures", "number", "session", "transfers")

    def __init__(self, session: Session, number: int) -> None:
        self.session = session
        self.engine = session.engine
        self.number = number
        self._channel_bits = number << 16
        # What `flush` waits for, and what it raises.
        self.transfers: dict[int, Operation] = {}
        self.failures: dict[int, Operation] = {}

    def post(
        self,
        command: int,
        memory: Handle,
        nbytes: int,
        key: int = 0,
        offset: int = 0,
        operand: int = 0,
    ) -> Operation:
        engine, session = self.engine, self.session
        operation = Operation(loop=engine.loop)
        operation.lane = self
        if session.owner != get_ident():
            return self._refuse(operation)
        if not engine.turn_is_due:
            engine.schedule_turn()
        # Noted first, so that the memory stays even if a signal handler raises in between.
        operation.memory = memory
        token = id(operation)
        engine.pending[token] = self.transfers[token] = operation
        engine.last_used = native = session.native
        operation.handle = handle = _post(
            native, command | self._channel_bits, memory, nbytes, key, offset, operand, token
        )
        if not handle:
            engine.pending.pop(token).complete(Status.NO_MEMORY, 0)
        return operation

    def post_request(
        self, command: int, memory: Handle, nbytes: int, rows: Any = None, **fields: int
    ) -> Operation:
        """Like `post`, but slower, with any field of a request. `rows` is an array of uint64."""
        engine, session = self.engine, self.session
        operation = Operation(loop=engine.loop)
        operation.lane = self
        if session.owner != get_ident():
            return self._refuse(operation)
        if not engine.turn_is_due:
            engine.schedule_turn()
        pinned_rows = NULL if rows is None else pin("uint64_t[]", rows)
        operation.memory = (memory, pinned_rows)
        token = id(operation)
        request = ffi.new("struct tbr_request *", fields)
        request.connection = engine.last_used = session.native
        request.opcode, request.flags = command & 0xFF, command >> 8 & 0xFF
        request.channel, request.reduction = self.number, command >> 32
        request.local, request.nbytes, request.rows = memory, nbytes, pinned_rows
        request.user_data = token
        engine.pending[token] = self.transfers[token] = operation
        lib.tbr_next_request(engine.native)[0] = request[0]
        operation.handle = lib.tbr_submit(engine.native)
        if not operation.handle:
            engine.pending.pop(token).complete(Status.NO_MEMORY, 0)
        return operation

    def post_receive(self, command: int, memory: Handle) -> Operation:
        """Resolves to the message's size. If that exceeds the buffer, the message has stayed."""
        operation = self.post(command, memory, len(memory))
        self.transfers.pop(id(operation), None)
        operation.finish = int
        return operation

    def _refuse(self, operation: Operation) -> Operation:
        self.engine.check_caller()
        operation.fail(self.session.failure())
        return operation

    async def flush(self) -> None:
        # Operations tend to end in order, so waiting for the last one first wakes us least.
        for operation in reversed(list(self.transfers.values())):
            if not operation.done():
                await asyncio.wait([operation])
        if self.failures:
            await asyncio.sleep(0)  # lets `gather` and its like claim theirs
        errors = [operation.exception() for operation in list(self.failures.values())]
        if errors and errors[0]:
            raise errors[0]
