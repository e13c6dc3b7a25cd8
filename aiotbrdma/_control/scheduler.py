"""The rail scheduler: one task for each connection, which owns its rails and their stripe plan.

The engine carries out the last plan, failover included, for as long as the loop is busy.
"""

import asyncio
import contextlib
import errno
import logging
import weakref
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any, Self

from aiotbrdma._control import dialler as _dialler
from aiotbrdma._control.dialler import Dialler
from aiotbrdma._control.handshake import Agreement, Request, new_id
from aiotbrdma._control.policy import DefaultPolicy, Policy, RailStats
from aiotbrdma._engine.native import MAX_RAILS, RailState, Status
from aiotbrdma._engine.session import Session
from aiotbrdma._errors import AuthenticationError, ConnectError
from aiotbrdma._rails.rail import Rail
from aiotbrdma._rails.url import RailUrl
from aiotbrdma._rails.wire import Wire

logger = logging.getLogger("aiotbrdma")

# How long the other rails get, once one is up or has been refused.
_GRACE_SECONDS = 0.25
_QUEUED_EVENTS = 1024


class RailEvents:
    """Changes of state since this was made. A reader that lags loses the oldest."""

    def __init__(self, scheduler: "Scheduler") -> None:
        self._scheduler = scheduler
        self._events: deque[RailStats] = deque(maxlen=_QUEUED_EVENTS)

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> RailStats:
        await self._scheduler.until(lambda: bool(self._events))
        if not self._events:
            raise StopAsyncIteration
        return self._events.popleft()


class Scheduler:
    def __init__(self, session: Session, dialler: Dialler, policy: Policy) -> None:
        self.session = session
        self.dialler = dialler
        self.rails = dialler.rails
        # Tasks that end with the connection.
        self.helpers: list[asyncio.Task[Any]] = []
        self._policy = policy
        self._removed: deque[str] = deque(maxlen=4 * MAX_RAILS)
        self._readers: weakref.WeakSet[RailEvents] = weakref.WeakSet()
        self._news = asyncio.Event()
        self._reviewed = asyncio.Event()
        session.on_news = dialler.on_change = self._news.set
        self.task = asyncio.create_task(self._run(), name="aiotbrdma rail scheduler")
        self.task.add_done_callback(self._finish)

    # ---- The task ----

    async def _run(self) -> None:
        is_serving = False
        while not self.session.has_ended():
            self._news.clear()
            if self.session.native and not is_serving:
                is_serving = True
                self.helpers.append(asyncio.create_task(self.dialler.serve_control()))
            self._review()
            await self._news.wait()
        helpers = self.helpers + [rail.dialling for rail in self.rails if rail.dialling]
        for task in helpers:
            task.cancel()
        await asyncio.gather(*helpers, return_exceptions=True)
        while self.session.is_saying_goodbye():
            self._news.clear()
            await self._news.wait()

    def _finish(self, _: object) -> None:
        self.session.abort()
        for rail in self.rails:
            self._drop_wire(rail)
        self.session.release_if_drained()
        self._wake_waiters()

    def _review(self) -> None:
        for rail in list(self.rails):
            rail.refresh()
            if rail.counters.state == RailState.REMOVED or _dialler.was_told(
                rail, _dialler.REMOVED_RAIL
            ):
                self.remove(rail)
                continue
            if rail.counters.state == RailState.BROKEN:
                rail.detach()
            self._report(rail)
            if _dialler.needs_dialling(rail):
                rail.dialling = asyncio.create_task(self.dialler.bring_up(rail))
        # A peer that admits a redialled rail hangs up the old one.
        settled = [rail for rail in self.rails if not self.dialler.awaits_verdict(rail)]
        if not any(rail.is_up for rail in self.rails) and any(map(_proves_peer_gone, settled)):
            self.session.abort(Status.PEER_LOST)
        self._plan()
        self._wake_waiters()

    def _report(self, rail: Rail) -> None:
        if rail.is_up == rail.reported_up or self.session.has_ended():
            return
        rail.reported_up = rail.is_up
        stats = rail.stats()
        level = logging.INFO if rail.is_up or rail not in self.rails else logging.WARNING
        detail = f": {stats.detail}" if stats.detail else ""
        logger.log(
            level, "rail %s to %r is %s%s", stats.url, self.session.peer, stats.state, detail
        )
        for reader in self._readers:
            reader._events.append(stats)

    def _plan(self) -> None:
        try:
            plans = self._policy.plan([rail.stats() for rail in self.rails])
            for rail, plan in zip(self.rails, plans, strict=True):
                rail.follow(plan)
        except Exception:
            if type(self._policy) is DefaultPolicy:
                raise
            logger.exception("the scheduler's policy failed; this connection now uses the default")
            self._policy = DefaultPolicy()
            self._plan()

    # ---- Waiting on it ----

    def _wake_waiters(self) -> None:
        reviewed, self._reviewed = self._reviewed, asyncio.Event()
        reviewed.set()

    async def until(self, condition: Callable[[], bool], timeout: float | None = None) -> None:
        """Also returns when the time is up, or the connection has ended."""
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(timeout):
                while not condition() and not self.task.done():
                    await self._reviewed.wait()

    def events(self) -> RailEvents:
        for rail in self.rails:
            self._report(rail)
        reader = RailEvents(self)
        self._readers.add(reader)
        return reader

    def stats(self) -> list[RailStats]:
        for rail in self.rails:
            rail.refresh()
        return [rail.stats() for rail in self.rails]

    # ---- Adding and removing rails ----

    def add(self, urls: Sequence[RailUrl]) -> list[Rail]:
        if len(self.rails) + len(urls) > MAX_RAILS:
            raise ValueError(f"a connection has at most {MAX_RAILS} rails")
        rails = [Rail(self.session, url, new_id(), dialled=True) for url in urls]
        self.rails += rails
        self._news.set()
        return rails

    async def dial(self, urls: Sequence[RailUrl], timeout: float | None) -> None:
        """Returns when all are up, or a moment after the first is. Adds none if none comes up."""
        rails = self.add(urls)

        def is_settled(rail: Rail) -> bool:
            return rail.attached_at is not None or _dialler.is_refused(rail)

        try:
            await self.until(lambda: any(map(is_settled, rails)), timeout)
            if any(map(is_settled, rails)):
                await self.until(lambda: all(map(is_settled, rails)), _GRACE_SECONDS)
            if all(rail.attached_at is None for rail in rails):
                raise self._why_none_came_up(rails)
        except BaseException:
            for rail in rails:
                self.remove(rail)
            raise

    def _why_none_came_up(self, rails: Sequence[Rail]) -> Exception:
        if self.session.has_ended():
            return self.session.failure()
        for rail in rails:
            if isinstance(rail.failure, AuthenticationError):
                return AuthenticationError(f"{rail.url}: {rail.failure}")
        causes = "; ".join(f"{rail.url}: {rail.stats().detail}" for rail in rails)
        advice = "" if any(map(_dialler.is_refused, rails)) else ". Is the peer listening there?"
        return ConnectError(f"no rail came up ({causes}){advice}")

    def refusal(self, rail_id: str) -> str:
        """Why the peer's rail cannot join, if it cannot."""
        if rail_id in self._removed:
            return _dialler.REMOVED_RAIL
        kept = [rail for rail in self.rails if rail.id != rail_id and (rail.dialled or rail.is_up)]
        return f"the connection already has {MAX_RAILS} rails" if len(kept) >= MAX_RAILS else ""

    def admit(self, request: Request, wire: Wire, agreement: Agreement) -> None:
        rail = next((rail for rail in self.rails if rail.id == request.rail), None)
        if rail is None:
            if len(self.rails) >= MAX_RAILS:
                self._forget(next(r for r in self.rails if not r.dialled and not r.is_up))
            rail = Rail(self.session, wire.url, request.rail, dialled=False)
            rail.is_reserve = request.reserve
            self.rails.append(rail)
        self._news.set()
        rail.attach(wire, agreement)

    def remove(self, rail: Rail) -> None:
        if rail in self.rails:
            self._removed.append(rail.id)
            self._forget(rail)
            rail.note_failure(ConnectionAbortedError(), "removed")
            self._report(rail)
            self._news.set()

    def _forget(self, rail: Rail) -> None:
        self.rails.remove(rail)
        self._drop_wire(rail)

    def _drop_wire(self, rail: Rail) -> None:
        if rail.dialling:
            rail.dialling.cancel()
        rail.detach(farewell=True)


def _proves_peer_gone(rail: Rail) -> bool:
    """Then there is no reason to wait for `peer_timeout`."""
    if rail.attached_at is None:
        return False
    hung_up = rail.url.kind == "shm" and rail.counters.error == errno.ECONNRESET
    return hung_up or _dialler.was_told(rail, _dialler.UNKNOWN_CONNECTION)
