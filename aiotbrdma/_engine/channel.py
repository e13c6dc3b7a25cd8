"""Posting operations, and the futures that stand for them. This is the hot path."""

from __future__ import annotations

import asyncio
from collections.abc import Callable, Generator
from threading import get_ident
from typing import Any

from aiotbrdma._engine.failures import failure
from aiotbrdma._engine.native import SEND, Handle, Status, submit
from aiotbrdma._engine.session import Session

_REMEMBERED_FAILURES = 1024
_LEAST_TOKENS = 64
_TOO_BIG = int(Status.TOO_BIG)

_await_future = asyncio.Future.__await__
_set_result = asyncio.Future.set_result


class Operation(asyncio.Future[Any]):
    """A future whose cancellation takes its buffer back from the engine."""

    __slots__ = ("channel", "finish", "handle", "memory", "outcome", "region_name")

    channel: EngineChannel
    handle: int
    memory: Handle
    # The result is `finish(value)`, or without it, `outcome`.
    finish: Callable[[int], Any] | None
    outcome: Any
    region_name: str | None
    # The value of an operation that had succeeded in the engine when it was cancelled.
    late_value = -1

    def __await__(self) -> Generator[Any, None, Any]:
        channel = self.channel
        engine = channel.engine
        if engine.inline_awaits and not self.done():
            session = channel.session
            if session.owner == get_ident():
                engine.inline_awaits -= 1
                engine.reap(session.native)
        if channel.failures:
            channel.failures.pop(id(self), None)
        return _await_future(self)

    __iter__ = __await__

    def complete(self, status: int, value: int) -> None:
        self.memory = None
        if self.done():
            return
        if status == Status.CANCELLED:  # a signal handler raised halfway through `cancel`
            super().cancel()
        elif status and status != _TOO_BIG:
            self.fail(failure(status, self.channel.session.peer, self.region_name))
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
        if (
            self.channel.failures
            or self.channel.is_quiet
            or self.channel.session.status == Status.ABORTED
        ):
            super().exception()
        if len(self.channel.failures) < _REMEMBERED_FAILURES:
            self.channel.failures[id(self)] = self

    def cancel(self, msg: Any = None) -> bool:
        if not self.done():
            if self.channel.engine.native and self.handle:
                self.channel.engine.check_caller()
                self.late_value = self.channel.engine.lib.tbr_cancel(self.handle)
            self.memory = self.finish = self.outcome = None
        return super().cancel(msg)

    def withdraw(self) -> int:
        """Cancels a receive. Returns its message's size if that had come already, and else -1."""
        self.cancel()
        return self.late_value if self.cancelled() or self.exception() else int(self.result())

    def result(self) -> Any:
        self.channel.failures.pop(id(self), None)
        return super().result()

    def exception(self) -> BaseException | None:
        self.channel.failures.pop(id(self), None)
        return super().exception()


class EngineChannel:
    """One channel of a session."""

    __slots__ = (
        "_most_tokens",
        "_tokens",
        "channel_bits",
        "engine",
        "failures",
        "is_quiet",
        "number",
        "session",
    )

    def __init__(self, session: Session, number: int) -> None:
        self.session = session
        self.engine = session.engine
        self.number = number
        # Whether failures may go unseen, since its user learns of their cause in another way.
        self.is_quiet = False
        self.channel_bits = number << 16
        # What `flush` waits for, among tokens of operations that have ended; and what it raises.
        self._tokens: list[int] = []
        self._most_tokens = _LEAST_TOKENS
        self.failures: dict[int, Operation] = {}

    def post(
        self,
        command: int,
        memory: Handle,
        nbytes: int,
        key: int,
        offset: int,
        operand: int,
        region_name: str | None,
        more: dict[str, Any] | None,
    ) -> Operation:
        """`more` holds any other fields of a request. Defaults would slow the call."""
        engine, session = self.engine, self.session
        operation = Operation(loop=engine.loop)
        operation.channel = self
        operation.handle = 0
        operation.finish = operation.outcome = None
        operation.region_name = region_name
        if session.owner != get_ident():
            engine.check_caller()
            operation.fail(session.failure())
            return operation
        if not engine.turn_is_due:
            engine.schedule_turn()
        tokens = self._tokens
        if len(tokens) > self._most_tokens:
            self._forget_ended()
        engine.last_token = token = engine.last_token + 1
        tokens.append(token)
        engine.last_used = native = session.native
        command |= self.channel_bits
        # Noted first, so that the memory stays even if a signal handler raises in between.
        operation.memory = memory if more is None else (memory, more)
        engine.pending[token] = operation
        if more is None:
            handle = engine.post(
                engine.queue, native, command, memory, nbytes, key, offset, operand, token
            )
        else:
            handle = submit(
                engine.queue, native, command, memory, nbytes, key, offset, operand, token, more
            )
        operation.handle = handle
        if not handle:
            engine.pending.pop(token).complete(Status.NO_MEMORY, 0)
        return operation

    def post_send(self, memory: Handle) -> Operation:
        return self.post(SEND, memory, len(memory), 0, 0, 0, None, None)

    def post_receive(self, command: int, memory: Handle) -> Operation:
        """Resolves to the message's size. If that exceeds the buffer, the message has stayed."""
        operation = self.post(command, memory, len(memory), 0, 0, 0, None, None)
        if not operation.done():
            self._tokens.pop()
            operation.finish = int
        return operation

    def _forget_ended(self) -> None:
        self._tokens[:] = filter(self.engine.pending.__contains__, self._tokens)
        self._most_tokens = 4 * len(self._tokens) + _LEAST_TOKENS

    async def flush(self) -> None:
        self._forget_ended()
        # Operations tend to end in order, so waiting for the last one first wakes us least.
        for token in self._tokens[::-1]:
            if (operation := self.engine.pending.get(token)) and not operation.done():
                await asyncio.wait([operation])
        if self.failures:
            await asyncio.sleep(0)  # lets `gather` and its like claim theirs
        errors = [operation.exception() for operation in list(self.failures.values())]
        if errors and errors[0]:
            raise errors[0]
