"""What the parts of a `Peer` share: its session, rails, questions and helper tasks."""

import asyncio
import contextlib
import logging
from collections.abc import Callable, Coroutine
from typing import Any, TypeVar

from aiotbrdma._control.channels import Service
from aiotbrdma._control.discovery.interfaces import without_carrier
from aiotbrdma._control.questions import Handler, Questions
from aiotbrdma._control.shared import Shared
from aiotbrdma._engine.channel import Channels, EngineChannel
from aiotbrdma._errors import RdmaError
from aiotbrdma._rails.rail import Rail, RailStats
from aiotbrdma._rails.url import is_loopback
from aiotbrdma._rails.wire import Fields
from aiotbrdma._tasks import start_task

logger = logging.getLogger("aiotbrdma")

_Result = TypeVar("_Result")


class PeerState:
    # The scheduler's. The connection has ended when this has.
    task: asyncio.Task[None]

    def __init__(self, table: Shared, id: str, *, is_initiator: bool) -> None:
        self.table, self.id = table, id
        # Whether this is the end that called `connect`.
        self.is_initiator = is_initiator
        # Learned from the first rail. The others must lead to the same endpoint.
        self.endpoint_id: str | None = None
        # Its host as the relays know it, once rails have been searched for.
        self.far_host = ""
        self.session = table.engine.new_session(table.peer_timeout)
        self.session.find_cut = self._find_cut
        self.channels = Channels(table.engine, self.session)
        self.rails: list[Rail] = []
        # Set while the dialler seeks rails over an interface that is excluded. The program does not
        # see the connection meanwhile, so that it posts nothing.
        self.after_search: Callable[[], object] | None = None
        self.questions = Questions(self.channel(Service.QUESTIONS))
        self._helpers: set[asyncio.Task[Any]] = set()
        self._reviewed = asyncio.Event()

    @property
    def name(self) -> str:
        return self.session.peer

    def channel(self, service: Service, index: int = 0) -> EngineChannel:
        return self.channels[service.value[index]]

    async def ask(self, topic: str, **fields: Any) -> Fields:
        """Asks the peer, and waits while the connection lives. A refusal is a ConnectionError."""
        await self.until(lambda: bool(self.session.native))
        self.check_open()
        return await self.questions.ask(topic, fields)

    def serve(self, topic: str, handler: Handler, **kinds: type) -> None:
        """Answers a topic. The handler gets these fields and types, and refuses by an OSError."""
        self.questions.handlers[topic] = handler, kinds

    def spawn(self, work: Coroutine[Any, Any, _Result], name: str) -> asyncio.Task[_Result]:
        """Starts a task that ends with the connection."""
        task = start_task(work, name)
        self._helpers.add(task)
        task.add_done_callback(self._log_failure)
        if self.session.status:
            task.cancel()
        return task

    def on_close(self, callback: Callable[[], object]) -> None:
        self.task.add_done_callback(lambda _: callback())

    def end_search(self) -> None:
        callback, self.after_search = self.after_search, None
        if callback:
            callback()

    def _log_failure(self, task: asyncio.Task[Any]) -> None:
        self._helpers.discard(task)
        error = None if task.cancelled() else task.exception()
        if error and not isinstance(error, RdmaError):  # which says that the connection has ended
            logger.error("%s for %r failed", task.get_name(), self.name, exc_info=error)

    def wake_waiters(self) -> None:
        reviewed, self._reviewed = self._reviewed, asyncio.Event()
        reviewed.set()

    async def until(self, condition: Callable[[], bool], timeout: float | None = None) -> None:
        """Waits until the condition holds, the time is up, or the connection has ended."""
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(timeout):
                while not condition() and not self.task.done():
                    await self._reviewed.wait()

    def rail_stats(self) -> list[RailStats]:
        for rail in self.rails:
            rail.refresh()
        return [rail.stats() for rail in self.rails]

    def _find_cut(self) -> str:
        """Names the missing link, or "" after a reset: an exit resets, but a cut is silent."""
        rails = [rail for rail in list(self.rails) if rail.attached_at is not None]
        is_reset = any(rail.was_reset for rail in rails)
        if is_reset or any(isinstance(rail.failure, ConnectionRefusedError) for rail in rails):
            return ""
        if cut := self.why_no_path():
            return cut
        names = {without_carrier(rail.url.option("interface"), rail.local_host) for rail in rails}
        return f"the link {' and '.join(sorted(names))} is down" if names and all(names) else ""

    def why_no_path(self) -> str:
        """Describes the cut that the relay knows on the way to the peer, if any. For any thread."""
        if not (cluster := self.table.watch.cluster):
            return ""
        if host := cluster.by_id(self.far_host):
            return host.cut
        places = [r.url.place for r in list(self.rails) if r.is_seed and not self.endpoint_id]
        return cluster.why_not_reached(places[0]) if places and not is_loopback(places[0]) else ""

    def check_open(self) -> None:
        self.session.engine.check_caller()
        if self.session.has_ended():
            raise self.session.failure()
