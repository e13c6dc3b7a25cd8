"""An operation that was posted, as a future, and the account that its channel keeps of those."""

from __future__ import annotations

import asyncio
import threading
from collections.abc import Callable, Generator, Sequence
from typing import Any, Protocol, TypeAlias

from aiotbrdma._engine import unseen
from aiotbrdma._engine.native import (
    ACCUMULATE,
    DETACHED,
    HALTS,
    NOTIFY,
    OPCODE,
    RECEIVE,
    RECEIVE_NOTIFICATION,
    SEND,
    WRITE,
    Handle,
    Status,
)
from aiotbrdma._engine.session import Session
from aiotbrdma._engine.turn import Line
from aiotbrdma._errors import AccessError, RdmaError

# Who posted an operation. None for a callback of the loop.
Owner: TypeAlias = asyncio.Task[Any] | threading.Thread | None

_TOO_BIG = int(Status.TOO_BIG)
_REMEMBERED_FAILURES = 1024
_AFTER_CANCELLATION = (
    "an earlier operation of its channel was cancelled, and so was this one; "
    "it may have arrived all the same if that one had landed whole"
)

_await_future = asyncio.Future.__await__


def has_ended(owner: Owner) -> bool:
    if isinstance(owner, threading.Thread):
        return not owner.is_alive()
    return owner is None or owner.done()


class Waiter(Protocol):
    """The queue in which an operation completes."""

    def wait(self, operation: Operation) -> None: ...

    def cancel(self, operation: Operation) -> None: ...


class Operation(asyncio.Future[Any]):
    """A posted operation. Cancelling it takes its buffer back from the engine. One of a thread's
    queue never touches the loop: it has no callbacks, and awaiting it blocks."""

    __slots__ = (
        "channel",
        "command",
        "finish",
        "handle",
        "is_awaited",
        "memory",
        "outcome",
        "owner",
        "queue",
        "region_name",
    )

    queue: Waiter
    channel: ChannelState
    command: int
    owner: Owner
    # Whether somebody waits for it, and so will learn of a failure at once.
    is_awaited: bool
    # The engine's name for it, until it is reaped.
    handle: int
    memory: Handle
    # The result is `finish(value)`, or without it, `outcome`.
    finish: Callable[[int], Any] | None
    outcome: Any
    region_name: str | None
    # With `finish`: the engine's value if it succeeded there, even if it was then cancelled here.
    value = -1
    # Whether it failed only because an earlier one did.
    is_withheld = False
    # If its buffers are on a GPU: what copies them. It has `stop` and `error`.
    staging: Any = None
    _name = "aiotbrdma operation"

    @property
    def is_receive(self) -> bool:
        return self.command & OPCODE in (RECEIVE, RECEIVE_NOTIFICATION)

    @property
    def tells_peer(self) -> bool:
        """Whether it is a message, or has a notification."""
        return self.command & OPCODE == SEND or bool(self.command & NOTIFY)

    @property
    def ends_on_loop(self) -> bool:
        """Whether it completes on the loop. If not, only its caller's thread may touch it."""
        return self.queue is self.channel.loop_queue or bool(self.command & DETACHED)

    def __await__(self) -> Generator[Any, None, Any]:
        self.is_awaited = True
        self.queue.wait(self)
        if self.channel.failures:
            self.channel.forget(self)
        return _await_future(self)

    __iter__ = __await__

    # These two let it stand for a task.

    def set_name(self, name: object) -> None:
        self._name = str(name)

    def get_name(self) -> str:
        return self._name

    def wait(self) -> Any:
        """The blocking form of `await`."""
        self.is_awaited = True
        self.queue.wait(self)
        return self.result()

    def complete(self, status: int, value: int) -> None:
        self.memory = None
        if self.done():
            return
        if status == Status.CANCELLED:  # a signal handler raised halfway through `cancel`
            super().cancel()
        elif status and self.staging and self.staging.error:
            self.fail(self.staging.error)
        elif status and status != _TOO_BIG:
            self.fail(self.channel.session.failure(status, self.region_name))
        elif self.finish is None:
            self.set_result(self.outcome)
        else:
            finish, self.finish = self.finish, None
            try:
                self.set_result(finish(value))
            except (ValueError, RdmaError) as error:  # the caller's array cannot be stored to
                self.fail(error)

    def fail(self, error: BaseException) -> None:
        channel = self.channel
        self.finish = self.outcome = None
        if self.staging:
            self.staging.stop()
        self.set_exception(error)
        # asyncio logs each failure that no one retrieves. One is enough, and none after `abort`.
        is_aborted = channel.session.status == Status.ABORTED
        if channel.failures or channel.is_quiet or is_aborted:
            super().exception()
        # Whoever receives, or makes a blocking call, waits for the outcome.
        if self.ends_on_loop and not self.is_receive:
            channel.remember(self)
        if is_aborted:
            unseen.discard(channel)

    def withhold(self, cause: BaseException) -> None:
        """Fails a message or notification unsent, since it would tell the peer that all is well."""
        if self.done():
            return
        if self in self.channel.pending:
            if not (self.ends_on_loop and self.handle):
                return
            self.channel.loop_queue.cancel(self)
            if self.value >= 0:
                return
        self.memory, self.is_withheld = None, True
        if isinstance(cause, asyncio.CancelledError):
            self.fail(AccessError(_AFTER_CANCELLATION))
            return
        cause = cause.__cause__ or cause
        error = type(cause)(f"not sent, since an earlier operation of its channel failed: {cause}")
        error.__cause__ = cause
        self.fail(error)

    def cancel(self, msg: Any = None) -> bool:
        if self.is_withheld:
            self.is_withheld = False  # its caller has given up, and so sees no cause
            self.exception()
        elif not self.done():
            stores = self.command & OPCODE in (WRITE, ACCUMULATE) and self in self.channel.pending
            if stores and self.channel.is_programs and self.ends_on_loop:
                cause = asyncio.CancelledError()
                self.channel.withhold_after(self.channel.pending[self], self.owner, cause)
            self.queue.cancel(self)
            if self.staging:
                self.staging.stop()
            self.memory = self.finish = self.outcome = None
        return super().cancel(msg)

    def withdraw(self) -> None:
        """Cancels it, or marks its failure as seen, for a caller that gives up."""
        if not self.cancel() and not self.cancelled():
            self.exception()

    def error(self) -> BaseException:
        """Returns its failure. Unlike `exception`, it leaves that to be reported."""
        error = super().exception()
        assert error
        return error

    def result(self) -> Any:
        if self.channel.failures:
            self.channel.forget(self)
        return super().result()

    def exception(self) -> BaseException | None:
        if self.channel.failures:
            self.channel.forget(self)
        return super().exception()


def withdraw_all(operations: Sequence[Operation]) -> None:
    """Withdraws the latest first, so that no message starts when what it follows is cancelled."""
    for operation in reversed(operations):
        operation.withdraw()


class ReceiveQueue(Line):
    """The calls that wait for a channel's messages, or for its notifications."""

    def __init__(self, command: int) -> None:
        self.command = command
        # A message that arrived just as its receiver gave up.
        self.unclaimed: bytearray | None = None
        self.last_size = 0


class ChannelState:
    """What is pending on a channel, and what has failed there."""

    def __init__(self, session: Session, number: int, loop_queue: Waiter) -> None:
        self.session, self.number, self.bits = session, number, number << 16
        self.loop_queue = loop_queue
        self.messages = ReceiveQueue(RECEIVE)
        self.notifications = ReceiveQueue(RECEIVE_NOTIFICATION)
        # Whether failures may go unseen, since its user learns of their cause in another way.
        self.is_quiet = False
        # Whether the program posts here. Its failures must not go unseen, here or by the peer.
        self.is_programs = False
        # With their serial numbers, which rise.
        self.pending: dict[Operation, int] = {}
        # Those that nobody has looked at, by their ids.
        self.failures: dict[int, Operation] = {}
        # No message of this owner, or with None of any, is pending between these two serials.
        self._withheld: tuple[Owner, int, int] = None, 0, 0

    def give_to_program(self) -> None:
        self.is_programs, self.bits = True, self.bits | HALTS

    def adopt(self, operation: Operation) -> Operation:
        """Takes over, on the loop, an operation that another thread has posted as DETACHED."""
        operation.queue = self.loop_queue
        return operation

    # ---- Failures that nobody has looked at ----

    def remember(self, failed: Operation) -> None:
        failures = self.failures
        is_full = len(failures) >= _REMEMBERED_FAILURES
        if not is_full or next(reversed(failures.values())).owner is not failed.owner:
            failures[id(failed)] = failed
        if self.is_programs:
            unseen.add(self)

    def forget(self, seen: Operation) -> None:
        """Marks a failure as seen. A withheld message's error also tells of what caused it."""
        if self.failures.pop(id(seen), None) and seen.is_withheld:
            self.claim(seen.owner)
        if not self.failures:
            unseen.discard(self)

    def claim(self, owner: Owner) -> list[BaseException]:
        """Takes the failures of this owner, and those of owners that have ended."""
        failures = list(self.failures.values())
        taken = [failed for failed in failures if failed.owner is owner or has_ended(failed.owner)]
        for failed in taken:
            self.failures.pop(id(failed), None)
        if not self.failures:
            unseen.discard(self)
        return [failed.error() for failed in taken]

    def obstacle(self, owner: Owner) -> Operation | None:
        """The failure that a message of this owner would hide from the peer."""
        for failed in list(self.failures.values()) if self.is_programs else ():
            if failed.owner is owner or not failed.is_awaited:
                return None if self.session.has_ended() else failed
        return None

    def resume_after(self, refused: Operation, serial: int, error: Exception) -> None:
        """Withholds the messages and notifications that the engine held back after a refusal, and
        resumes. Other owners' may go if the refusal is awaited, as its owner will learn of it."""
        self.withhold_after(serial, refused.owner if refused.is_awaited else None, error)
        self.session.resume(self.number)

    def withhold_after(self, serial: int, owner: Owner, cause: BaseException) -> None:
        """Fails the later messages and notifications of this owner, or with None of any."""
        scope, low, high = self._withheld
        newest = next(reversed(self.pending.values()), 0)
        if scope in (None, owner) and low <= serial <= high:
            serial = high
        else:
            low = serial
        if newest > serial:
            self._withheld = owner, low, newest
            for operation, its_serial in reversed(self.pending.copy().items()):
                if its_serial <= serial:
                    break
                if operation.tells_peer and owner in (None, operation.owner):
                    operation.withhold(cause)
