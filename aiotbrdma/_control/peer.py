"""A connection as the library sees it. The public Connection, groups and verbs each hold one."""

import asyncio
import contextlib
import logging

from aiotbrdma._control.calls import Calls
from aiotbrdma._control.dialler import Dialler
from aiotbrdma._control.peer_state import PeerState
from aiotbrdma._control.scheduler import Scheduler
from aiotbrdma._control.shared import Shared
from aiotbrdma._control.sharing import Sharing
from aiotbrdma._control.tunnels import Tunnels
from aiotbrdma._engine import unseen
from aiotbrdma._tasks import start_task

logger = logging.getLogger("aiotbrdma")

_FIRST_WARNING_SECONDS = 10.0


class Peer(PeerState):
    """It runs the scheduler and the listeners for calls, and ends all its parts together."""

    def __init__(self, table: Shared, id: str, *, is_initiator: bool) -> None:
        super().__init__(table, id, is_initiator=is_initiator)
        sharing = Sharing(self)
        self.dialler = Dialler(self, sharing)
        self.scheduler = Scheduler(self, self.dialler, sharing)
        # The program's. The endpoint sets this before the connection's task begins.
        self.calls: Calls | None = None
        self.tunnels = Tunnels(self.channels, lambda: table.pumps, is_initiator=is_initiator)
        self.serve("tiers", self.scheduler.take_tiers, tiers=dict)
        self.task = start_task(self._run(), "rail scheduler")
        self.task.add_done_callback(self._log_failure)
        self.on_close(self.scheduler.finish)

    async def _run(self) -> None:
        self.spawn(self._listen(), "start of calls")
        try:
            with contextlib.suppress(asyncio.CancelledError):
                await self.scheduler.run()
            if not self.session.has_ended():
                # The loop is being shut down, and the program has not closed the connection.
                has_work = self.session.count_unfinished() or self.tunnels
                if not has_work or unseen.ends_by_exception():
                    raise asyncio.CancelledError
                self.session.is_left_to_finish = True
                await self.tunnels.drain()
                self._begin_closing()
                await self.scheduler.run()
        finally:
            for task in self._helpers:
                task.cancel()
        if self._helpers:
            await asyncio.wait(self._helpers)
        self.questions.end()
        for calls in filter(None, (self.questions, self.calls)):
            await calls.wait_ended()
        await self.scheduler.say_goodbye()

    async def _listen(self) -> None:
        await self.until(lambda: bool(self.session.native))
        for calls in filter(None, (self.questions, self.calls)):
            calls.listen()

    async def close(self) -> None:
        if self.session.engine.forked:
            return
        self.session.engine.check_caller()
        try:
            if not self.session.native:
                await self.scheduler.give_up(list(self.rails))
            await self.tunnels.drain()
            self._begin_closing()
            await asyncio.wait([self.task])
        except BaseException:
            self.abort()
            raise

    async def ends_with_loop(self) -> bool:
        """Whether the loop is being shut down. If so, it waits while `_run` ends this one."""
        if not self.task.cancelling() or self.task.get_loop().is_closed():
            return False
        await asyncio.wait([self.task])
        return True

    def _begin_closing(self) -> None:
        self.session.close()
        if self.session.count_unfinished():
            self.spawn(self._warn_while_closing(), "warning of a slow close")

    async def _warn_while_closing(self) -> None:
        waited = 0.0
        while True:
            await asyncio.sleep(pause := waited or _FIRST_WARNING_SECONDS)
            waited += pause
            logger.warning(
                "closing has waited %.0f s for %r to take %d operations; `abort` would drop them",
                *(waited, self.name, self.session.count_unfinished()),
            )

    def abort(self) -> None:
        if not self.session.engine.forked:
            self.session.engine.check_caller()
            self.session.abort()
            unseen.dismiss(lambda session: session is self.session)
