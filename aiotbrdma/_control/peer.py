"""A connection as the library sees it. The public Connection, groups and verbs each hold one."""

from __future__ import annotations

import asyncio
import errno
import logging
from collections.abc import Callable, Coroutine
from typing import TYPE_CHECKING, Any, TypeVar

from aiotbrdma._control.channels import Service
from aiotbrdma._control.dialler import Dialler
from aiotbrdma._control.discovery.interfaces import without_carrier
from aiotbrdma._control.questions import Handler, Questions
from aiotbrdma._control.routing.router import Router
from aiotbrdma._control.scheduler import Scheduler
from aiotbrdma._engine.channel import EngineChannel
from aiotbrdma._engine.session import Session
from aiotbrdma._errors import RdmaError
from aiotbrdma._rails.rail import Rail
from aiotbrdma._rails.stream_pairing import Pairing
from aiotbrdma._rails.wire import Fields

if TYPE_CHECKING:
    from aiotbrdma._control.table import ConnectionTable

logger = logging.getLogger("aiotbrdma")

_Result = TypeVar("_Result")


class Peer:
    """It owns the session, the rails, the questions and the helper tasks, and ends them all."""

    def __init__(self, table: ConnectionTable, id: str, *, founder: bool) -> None:
        self.table, self.id = table, id
        # Whether this is the end that called `connect`.
        self.founder = founder
        # Learned from the first rail. The others must lead to the same endpoint.
        self.endpoint_id: str | None = None
        self.session = Session(table.engine, table.peer_timeout)
        self.rails: list[Rail] = []
        self.streams = Pairing(table.streams, self.rails, self.ask, self.spawn)
        self.dialler, self.scheduler = Dialler(self), Scheduler(self)
        self._questions = Questions(self)
        self.router = Router(self)
        self.session.find_cut = self._find_cut
        self._helpers: set[asyncio.Task[Any]] = set()
        self.task = asyncio.create_task(self._run(), name="aiotbrdma rail scheduler")
        self.task.add_done_callback(self._log_failure)
        self.on_close(self.scheduler.finish)

    @property
    def name(self) -> str:
        return self.session.peer

    def channel(self, service: Service, index: int = 0) -> EngineChannel:
        return self.session.channel(service.value[index])

    async def ask(self, topic: str, **fields: Any) -> Fields:
        """Waits as long as the connection lives. The peer's refusal is a ConnectionError."""
        return await self._questions.ask(topic, fields)

    def serve(self, topic: str, handler: Handler, **kinds: type) -> None:
        """The handler gets these fields, of these types. An OSError from it is a refusal."""
        self._questions.handlers[topic] = handler, kinds

    def spawn(self, work: Coroutine[Any, Any, _Result], name: str) -> asyncio.Task[_Result]:
        """A task that ends with the connection."""
        task = asyncio.create_task(work, name=f"aiotbrdma {name}")
        self._helpers.add(task)
        task.add_done_callback(self._log_failure)
        if self.session.status:
            task.cancel()
        return task

    def on_close(self, callback: Callable[[], object]) -> None:
        self.task.add_done_callback(lambda _: callback())

    def _log_failure(self, task: asyncio.Task[Any]) -> None:
        self._helpers.discard(task)
        error = None if task.cancelled() else task.exception()
        if error and not isinstance(error, RdmaError):  # which says that the connection has ended
            logger.error("%s for %r failed", task.get_name(), self.name, exc_info=error)

    async def _run(self) -> None:
        self.spawn(self._questions.listen(), "listener for questions")
        try:
            await self.scheduler.run()
        finally:
            for task in self._helpers:
                task.cancel()
        if self._helpers:
            await asyncio.wait(self._helpers)
        await self.scheduler.say_goodbye()

    def _find_cut(self) -> str:
        """A peer that has exited resets its sockets, and one beyond a cut falls silent."""
        rails = [rail for rail in list(self.rails) if rail.attached_at is not None]
        direct = [rail for rail in rails if rail.url.kind != "relay"]
        is_reset = any(rail.counters.error == errno.ECONNRESET for rail in direct)
        if is_reset or any(isinstance(rail.failure, ConnectionRefusedError) for rail in rails):
            return ""
        if cut := self.router.why_no_path():
            return cut
        names = {without_carrier(rail.url.option("interface"), rail.local_host) for rail in rails}
        return f"the link {' and '.join(sorted(names))} is down" if names and all(names) else ""

    def check_open(self) -> None:
        self.session.engine.check_caller()
        if self.session.has_ended():
            raise self.session.failure()

    async def close(self) -> None:
        if self.session.engine.forked:
            return
        self.session.engine.check_caller()
        try:
            if not self.session.native:
                await self.scheduler.give_up(list(self.rails))
            await self.streams.settle()
            self.session.close()
            await asyncio.wait([self.task])
        except BaseException:
            self.abort()
            raise

    def abort(self) -> None:
        if not self.session.engine.forked:
            self.session.engine.check_caller()
            self.session.abort()
