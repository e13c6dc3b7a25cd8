"""The rail scheduler: one task for each connection, which owns its rails and their stripe plan.

The engine carries out the last plan, failover included, for as long as the loop is busy.
"""

from __future__ import annotations

import asyncio
import contextlib
import errno
import inspect
import logging
import socket
import weakref
from collections import deque
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Self

from aiotbrdma._control.handshake import Agreement, Request, new_id
from aiotbrdma._control.policy import DefaultPolicy
from aiotbrdma._engine.native import MAX_RAILS, RailState, Status
from aiotbrdma._errors import AuthenticationError, ConnectError
from aiotbrdma._rails.rail import Rail, RailStats
from aiotbrdma._rails.url import RailUrl
from aiotbrdma._rails.wire import Code, Refusal, Wire

if TYPE_CHECKING:
    from aiotbrdma._control.peer import Peer

logger = logging.getLogger("aiotbrdma")

# How long the other rails get, once one is up or has been refused.
_GRACE_SECONDS = 0.25
# How long a dialler that gives up still waits for the verdicts on its requests.
_VERDICT_SECONDS = 0.5
_QUEUED_EVENTS = 1024


class RailEvents:
    """Changes of state since this was made. A reader that lags loses the oldest."""

    def __init__(self, scheduler: Scheduler) -> None:
        self._scheduler = scheduler
        self._events: deque[RailStats] = deque(maxlen=_QUEUED_EVENTS)

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> RailStats:
        await self._scheduler.until(lambda: bool(self._events))
        if not self._events:
            raise StopAsyncIteration
        return self._events.popleft()

    def put_back(self, event: RailStats) -> None:
        self._events.appendleft(event)


class Scheduler:
    def __init__(self, peer: Peer) -> None:
        self._peer, self.session, self.rails = peer, peer.session, peer.rails
        self._policy = peer.table.policy
        self._removed: deque[str] = deque(maxlen=4 * MAX_RAILS)
        # The ids of the rails that are in reserve because others are much better.
        self.spares: set[str] = set()
        self._readers: weakref.WeakSet[RailEvents] = weakref.WeakSet()
        self._news, self._reviewed, self._unplanned = (asyncio.Event() for _ in range(3))
        self.session.on_news = self._news.set

    # ---- The task ----

    async def run(self) -> None:
        self._peer.spawn(self._keep_planning(), "stripe planner")
        while not self.session.has_ended():
            self._news.clear()
            self._review()
            await self._news.wait()

    async def say_goodbye(self) -> None:
        while self.session.is_saying_goodbye():
            self._news.clear()
            await self._news.wait()

    def finish(self) -> None:
        self.session.abort()
        for rail in self.rails:
            rail.detach(farewell=True)
        self._peer.streams.release(all=True)
        self.session.release_if_drained()
        self._wake_waiters()

    def _review(self) -> None:
        dialler = self._peer.dialler
        for rail in list(self.rails):
            rail.refresh()
            is_removed = rail.counters.state == RailState.REMOVED or rail.is_recalled
            if is_removed or rail.was_told(Code.REMOVED_RAIL):
                self.remove(rail)
                continue
            if rail.counters.state == RailState.BROKEN:
                rail.detach()
            self._report(rail)
            if rail.needs_dialling and (not rail.dialling or rail.dialling.done()):
                rail.dialling = self._peer.spawn(dialler.bring_up(rail), f"dialler of {rail.url}")
        working = {rail.id for rail in self.rails if rail.is_up}
        for rail in self.rails:
            rail.is_relieved = rail.stands_in_for in working or rail.id in self.spares
        # A peer that admits a redialled rail hangs up the old one.
        settled = [rail for rail in self.rails if rail not in dialler.requests]
        if not any(rail.is_up for rail in self.rails) and any(map(_proves_peer_gone, settled)):
            self.session.abort(Status.PEER_LOST)
        self._unplanned.set()
        self._wake_waiters()

    def _report(self, rail: Rail) -> None:
        if rail.is_up == rail.reported_up or self.session.has_ended():
            return
        rail.reported_up = rail.is_up
        stats = rail.stats()
        is_meant = rail.is_up or rail.is_paused or rail not in self.rails
        is_meant |= rail.url.kind == "relay" and rail.is_reserve
        level = logging.INFO if is_meant else logging.WARNING
        detail = f": {stats.detail}" if stats.detail else ""
        logger.log(
            level, "rail %s to %r is %s%s", stats.url, self.session.peer, stats.state, detail
        )
        for reader in self._readers:
            reader._events.append(stats)

    async def _keep_planning(self) -> None:
        """A task of its own, since a blocking endpoint's policy answers from another thread."""
        while await self._unplanned.wait():
            self._unplanned.clear()
            try:
                rails = list(self.rails)
                plans = self._policy.plan([rail.stats() for rail in rails])
                plans = await plans if inspect.isawaitable(plans) else plans
                for rail, plan in zip(rails, plans, strict=True):
                    rail.follow(plan)
            except Exception:
                if type(self._policy) is DefaultPolicy:
                    raise
                logger.exception(
                    "the scheduler's policy failed; this connection now uses the default"
                )
                self._policy = DefaultPolicy()
                self._unplanned.set()

    # ---- Waiting on it ----

    def _wake_waiters(self) -> None:
        reviewed, self._reviewed = self._reviewed, asyncio.Event()
        reviewed.set()

    async def until(self, condition: Callable[[], bool], timeout: float | None = None) -> None:
        """Also returns when the time is up, or the connection has ended."""
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(timeout):
                while not condition() and not self._peer.task.done():
                    await self._reviewed.wait()

    async def until_changed(
        self, look: Callable[[], object], seen: object, timeout: float | None = None
    ) -> None:
        await self.until(lambda: look() != seen, timeout)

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

    def keep_in_reserve(self, rail_ids: set[str]) -> None:
        if rail_ids != self.spares:
            self.spares = rail_ids
            self._news.set()

    # ---- Adding and removing rails ----

    def add(self, urls: Sequence[RailUrl]) -> list[Rail]:
        if len(self.rails) + len(urls) > MAX_RAILS:
            raise ValueError(f"a connection has at most {MAX_RAILS} rails")
        rails = [Rail(self.session, url, new_id(), dialled=True) for url in urls]
        self.rails += rails
        self._news.set()
        return rails

    async def dial(self, urls: Sequence[RailUrl], timeout: float | None) -> None:
        await self.wait_for(self.add(urls), timeout)

    async def wait_for(self, rails: Sequence[Rail], timeout: float | None) -> None:
        """Returns when all are up, or a moment after the first is. Keeps none if none comes up."""

        def is_settled(rail: Rail) -> bool:
            return rail.attached_at is not None or rail.is_refused

        try:
            await self.until(lambda: any(map(is_settled, rails)), timeout)
            if any(map(is_settled, rails)):
                await self.until(lambda: all(map(is_settled, rails)), _GRACE_SECONDS)
            if all(rail.attached_at is None for rail in rails):
                raise self._why_none_came_up(rails)
        except (Exception, asyncio.CancelledError):
            await self.give_up(list(rails))
            raise

    async def give_up(self, rails: Sequence[Rail]) -> None:
        """The peer may have admitted some already, and can be told of the end only over them."""
        try:
            if all(rail in rails for rail in self.rails):
                await self._peer.streams.settle()
            await self.until(
                lambda: self._peer.dialler.requests.keys().isdisjoint(rails), _VERDICT_SECONDS
            )
        finally:
            if all(rail in rails for rail in self.rails):
                self.session.abort()
            for rail in rails:
                self.remove(rail)

    def _why_none_came_up(self, rails: Sequence[Rail]) -> Exception:
        if self.session.has_ended():
            return self.session.failure()
        for rail in rails:
            if isinstance(rail.failure, AuthenticationError):
                return AuthenticationError(f"{rail.url}: {rail.failure}")
        is_refused, cut = any(rail.is_refused for rail in rails), self._peer.router.why_no_path()
        # Where relays are the way, it is no news that there is no other.
        is_relayed = cut or any(rail.opener for rail in rails)
        telling = [rail for rail in rails if not (is_relayed and _has_no_route(rail))]
        if cut and not is_refused:
            telling = [rail for rail in telling if not rail.opener]
        causes = "; ".join(f"{rail.url}: {rail.stats().detail}" for rail in telling)
        advice = "" if is_refused else f": {cut}" if cut else ". Is the peer listening there?"
        if not is_relayed and any(map(_has_no_route, rails)):
            advice += " A relay's name, or a host with no route, needs `aiotbrdma relay` here too"
        return ConnectError(f"no rail came up{f' ({causes})' * bool(causes)}{advice}")

    def refusal(self, rail_id: str) -> Refusal | None:
        """Why the peer's rail cannot join, if it cannot."""
        if rail_id in self._removed:
            return Refusal("the peer has removed this rail", code=Code.REMOVED_RAIL)
        kept = [rail for rail in self.rails if rail.id != rail_id and (rail.dialled or rail.is_up)]
        is_full = len(kept) >= MAX_RAILS
        return Refusal(f"the connection already has {MAX_RAILS} rails") if is_full else None

    def admit(self, request: Request, wire: Wire, agreement: Agreement) -> None:
        rail = next((rail for rail in self.rails if rail.id == request.rail), None)
        if rail is None:
            if len(self.rails) >= MAX_RAILS:
                self._forget(next(r for r in self.rails if not r.dialled and not r.is_up))
            rail = Rail(self.session, wire.url, request.rail, dialled=False)
            rail.is_reserve, rail.stands_in_for = request.reserve, request.stands_in_for
            self.rails.append(rail)
        self._news.set()
        rail.attach(wire, agreement.options, agreement.keys)

    def free_streams_for(self, rail_id: str) -> None:
        """Drops that rail of the peer's, and the silent ones: it may have removed those unheard."""
        for rail in self.rails:
            if (
                rail.url.kind == "tb"
                and not rail.dialled
                and (rail.id == rail_id or not rail.is_up)
            ):
                rail.detach()
                self._news.set()

    def remove(self, rail: Rail) -> None:
        if rail in self.rails:
            self._removed.append(rail.id)
            self._forget(rail)
            rail.note_failure(ConnectionAbortedError(), "removed")
            self._report(rail)
            self._news.set()

    def _forget(self, rail: Rail) -> None:
        self.rails.remove(rail)
        if rail.dialling:
            rail.dialling.cancel()
        rail.detach(farewell=True)
        self._peer.streams.release()


def _has_no_route(rail: Rail) -> bool:
    number = getattr(rail.failure, "errno", 0)
    return isinstance(rail.failure, socket.gaierror) or number == errno.ENETUNREACH


def _proves_peer_gone(rail: Rail) -> bool:
    """Then there is no reason to wait for `peer_timeout`."""
    if rail.attached_at is None:
        return False
    hung_up = rail.url.kind == "shm" and rail.counters.error == errno.ECONNRESET
    return hung_up or rail.was_told(Code.UNKNOWN_CONNECTION)
