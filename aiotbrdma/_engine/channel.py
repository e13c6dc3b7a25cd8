"""One channel of a session, shared by all who use it: tasks and threads, and so with one order."""

from __future__ import annotations

import asyncio
import operator
from typing import TYPE_CHECKING

from aiotbrdma._engine.native import NULL, RECEIVE, RECEIVE_NOTIFICATION, SEND, Handle
from aiotbrdma._engine.operation import Operation
from aiotbrdma._engine.queue import ThreadQueue, other_fields
from aiotbrdma._engine.runs import Runs
from aiotbrdma._engine.turn import Line

if TYPE_CHECKING:
    from aiotbrdma._engine.session import Session

BLOCKS_THE_LOOP = "a finalizer or a log handler cannot make a blocking call on this endpoint"
# A receive's `finish`, by which `flush` knows it.
_size = operator.index


class ReceiveQueue(Line):
    """The calls that wait for a channel's messages, or for its notifications."""

    def __init__(self, command: int) -> None:
        self.command = command
        # A message that arrived just as its receiver gave up.
        self.held: bytearray | None = None
        self.last_size = 0


class EngineChannel:
    def __init__(self, session: Session, number: int) -> None:
        self.session, self.number, self.bits = session, number, number << 16
        self.queues = session.engine.queues
        self.messages = ReceiveQueue(RECEIVE)
        self.notifications = ReceiveQueue(RECEIVE_NOTIFICATION)
        # Whether failures may go unseen, since its user learns of their cause in another way.
        self.is_quiet = False
        # What `flush` waits for, and what it raises.
        self.pending: dict[Operation, Operation] = {}
        self.failures: dict[int, Operation] = {}

    def send(self, memory: Handle, flags: int = 0) -> Operation:
        return self.queues.current.post(self, SEND | flags, memory, len(memory))

    def send_runs(self, runs: Runs, flags: int = 0) -> Operation:
        more = other_fields(runs, runs=runs.table)
        return self.queues.current.post(self, SEND | flags, NULL, runs.nbytes, more=more)

    def receive(self, command: int, memory: Handle) -> Operation:
        """Resolves to the message's size. If that exceeds the buffer, the message has stayed."""
        return self.queues.current.post(self, command, memory, len(memory), finish=_size)

    def adopt(self, operation: Operation) -> Operation:
        """On the loop, for one that another thread has posted as DETACHED."""
        operation.queue = self.session.engine.queue
        return operation

    def for_blocking(self) -> ThreadQueue:
        if not isinstance(queue := self.queues.current, ThreadQueue):
            raise RuntimeError(BLOCKS_THE_LOOP)
        return queue

    async def flush(self) -> None:
        """Other threads wait for their own operations."""
        # Operations tend to end in order, so waiting for the last one first wakes us least.
        for operation in reversed(self.pending.copy()):
            is_ours = operation.queue is self.session.engine.queue and operation.finish is not _size
            if is_ours and not operation.done():
                await asyncio.wait([operation])
        if self.failures:
            await asyncio.sleep(0)  # lets `gather` and its like claim theirs
        errors = [operation.exception() for operation in list(self.failures.values())]
        if errors and errors[0]:
            raise errors[0]
