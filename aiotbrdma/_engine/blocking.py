"""A channel for threads but the loop's. Its operations look like futures, but awaiting one blocks
on the engine, so a coroutine that awaits nothing else runs to its end in one step."""

import time
from collections.abc import Callable, Coroutine, Generator
from typing import Any, TypeVar, cast

from aiotbrdma._engine.channel import EngineChannel, Operation
from aiotbrdma._engine.failures import failure
from aiotbrdma._engine.guests import ThreadQueue
from aiotbrdma._engine.native import NULL, PROMPT, Handle, Status, lib, submit
from aiotbrdma._engine.session import Session

_Result = TypeVar("_Result")
_SLEEP = lib.TBR_POLL_LAST | lib.TBR_POLL_SLEEP
_TOO_BIG = int(Status.TOO_BIG)


def run_blocking(coroutine: Coroutine[Any, Any, _Result]) -> _Result:
    try:
        coroutine.send(None)
    except StopIteration as end:
        return cast(_Result, end.value)
    raise AssertionError("it awaited something of an event loop's")


class BlockingOperation:
    __slots__ = (
        "finish",
        "guest",
        "handle",
        "late_value",
        "memory",
        "outcome",
        "region_name",
        "session",
        "status",
    )

    guest: ThreadQueue
    session: Session
    handle: int
    memory: Handle
    finish: Callable[[int], Any] | None
    outcome: Any
    region_name: str | None
    status: int | None
    # As a future's: the value if it has succeeded, and else -1.
    late_value: int

    def complete(self, status: int, value: int) -> None:
        self.memory = None
        self.status = 0 if status == _TOO_BIG else status
        self.late_value = -1 if self.status else value

    def result(self) -> Any:
        """Waits. An exception that interrupts it, such as Ctrl-C's, cancels the operation."""
        guest, session = self.guest, self.session
        try:
            drives = True
            while self.status is None:
                with guest.lock:
                    if not (guest.queue and (native := session.native)):
                        self.complete(session.status, 0)
                    else:
                        drives = guest.reap(native if drives else NULL, _SLEEP)
                if not drives and guest.deadline is not None and time.monotonic() > guest.deadline:
                    raise TimeoutError(f"nothing came from peer {session.peer!r} in time")
        except BaseException:
            self.cancel()
            raise
        if self.status:
            raise failure(self.status, session.peer, self.region_name)
        return self.outcome if self.finish is None else self.finish(self.late_value)

    def __await__(self) -> Generator[None, None, Any]:
        yield from ()
        return self.result()

    def withdraw(self) -> int:
        self.cancel()
        return self.late_value

    def cancel(self) -> bool:
        with self.guest.lock:
            if self.status is None and self.guest.queue and self.handle:
                self.complete(0, lib.tbr_cancel(self.handle))
        return True


class BlockingChannel(EngineChannel):
    __slots__ = ()

    def __init__(self, session: Session, number: int) -> None:
        super().__init__(session, number)
        self.channel_bits |= PROMPT
        session.has_guests = True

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
        operation = BlockingOperation()
        operation.guest = guest = self.engine.guests.current()
        operation.session = session = self.session
        operation.finish = operation.outcome = operation.status = None
        operation.region_name, operation.handle, operation.late_value = region_name, 0, -1
        operation.memory = (memory, more)
        command |= self.channel_bits
        with guest.lock:
            if (queue := guest.queue) and (native := session.native):
                guest.last_token = token = guest.last_token + 1
                guest.pending[token] = operation
                operation.handle = (
                    lib.tbr_post(
                        queue, native, command, memory, nbytes, key, offset, operand, token
                    )
                    if more is None
                    else submit(
                        queue, native, command, memory, nbytes, key, offset, operand, token, more
                    )
                )
                if not operation.handle:
                    guest.pending.pop(token).complete(Status.NO_MEMORY, 0)
            else:
                if self.engine.forked:
                    self.engine.check_caller()
                operation.complete(session.status, 0)
        return operation  # type: ignore[return-value]

    def post_receive(self, command: int, memory: Handle) -> Operation:
        operation = self.post(command, memory, len(memory), 0, 0, 0, None, None)
        operation.finish = int
        return operation
