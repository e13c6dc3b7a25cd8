"""One channel of a session, shared by all who use it: tasks and threads, and so with one order."""

import itertools
import operator

from aiotbrdma._engine.engine import Engine
from aiotbrdma._engine.native import NULL, SEND, Handle
from aiotbrdma._engine.operation import ChannelState, Operation
from aiotbrdma._engine.queue import ThreadQueue, other_fields
from aiotbrdma._engine.runs import Runs
from aiotbrdma._engine.session import Session

BLOCKS_THE_LOOP = "a finalizer or a log handler cannot make a blocking call on this endpoint"


class EngineChannel(ChannelState):
    def __init__(self, engine: Engine, session: Session, number: int) -> None:
        super().__init__(session, number, engine.queue)
        self.engine, self.queues = engine, engine.queues

    def send(self, memory: Handle, flags: int = 0) -> Operation:
        return self.queues.current.post(self, SEND | flags, memory, len(memory))

    def send_runs(self, runs: Runs, flags: int = 0, pace: Handle = NULL) -> Operation:
        more = other_fields(runs, runs=runs.table, pace=pace)
        return self.queues.current.post(self, SEND | flags, NULL, runs.nbytes, more=more)

    def receive(self, command: int, memory: Handle) -> Operation:
        """Posts a receive, which resolves to the message's size. One that is too large stays."""
        return self.queues.current.post(self, command, memory, len(memory), finish=operator.index)

    def for_blocking(self) -> ThreadQueue:
        if not isinstance(queue := self.queues.current, ThreadQueue):
            raise RuntimeError(BLOCKS_THE_LOOP)
        return queue


class Channels:
    """A session's channels, each of which is made at its first use."""

    def __init__(self, engine: Engine, session: Session) -> None:
        self.session, self._engine = session, engine
        self._made: dict[int, EngineChannel] = {}
        session.count_unfinished = self._count_unfinished

    def __getitem__(self, number: int) -> EngineChannel:
        return self._made.get(number) or self._made.setdefault(
            number, EngineChannel(self._engine, self.session, number)
        )

    def of_program(self) -> list[EngineChannel]:
        return [channel for channel in list(self._made.values()) if channel.is_programs]

    def _count_unfinished(self) -> int:
        pending = [list(channel.pending) for channel in self.of_program()]
        return sum(not (each.done() or each.is_receive) for each in itertools.chain(*pending))
