"""The rail scheduler: one task for each connection, which owns its rails and their stripe plan.

The engine carries out the last plan, failover included, for as long as the loop is busy.
"""

import asyncio
import errno
import inspect
import logging
import socket
import weakref
from collections import deque
from collections.abc import Container, Sequence
from typing import Self

from aiotbrdma._control.dialler import Dialler
from aiotbrdma._control.handshake import Agreement, Request, new_id
from aiotbrdma._control.life_signs import knock, wait_for_refusal
from aiotbrdma._control.peer_state import PeerState
from aiotbrdma._control.policy import DefaultPolicy
from aiotbrdma._control.sharing import Sharing
from aiotbrdma._engine.native import MAX_RAILS, RailState, Status
from aiotbrdma._errors import AuthenticationError, ConnectError, explain
from aiotbrdma._rails.rail import Purpose, Rail, RailStats
from aiotbrdma._rails.tcp import TcpWire
from aiotbrdma._rails.url import RailUrl
from aiotbrdma._rails.wire import Code, Fields, Refusal, Wire

logger = logging.getLogger("aiotbrdma")

# How long the other rails get, once one is up or has been refused.
_GRACE_SECONDS = 0.25
# How long a dialler that gives up still waits for the replies to its requests.
_REPLY_SECONDS = 0.5
_DOUBT_SECONDS = 0.4
_QUEUED_EVENTS = 1024
_FIRST_WARNING_SECONDS = 5.0


class RailEvents:
    """Changes of state since this was made. A reader that lags loses the oldest."""

    def __init__(self, peer: PeerState) -> None:
        self._peer = peer
        self._events: deque[RailStats] = deque(maxlen=_QUEUED_EVENTS)

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> RailStats:
        await self._peer.until(lambda: bool(self._events))
        if not self._events:
            raise StopAsyncIteration
        return self._events.popleft()

    def put_back(self, event: RailStats) -> None:
        self._events.appendleft(event)


class Scheduler:
    def __init__(self, peer: PeerState, dialler: Dialler, sharing: Sharing) -> None:
        self._dialler, self._sharing = dialler, sharing
        self._peer, self.session, self.rails = peer, peer.session, peer.rails
        self._policy = peer.table.policy
        self._removed: deque[str] = deque(maxlen=4 * MAX_RAILS)
        self._readers: weakref.WeakSet[RailEvents] = weakref.WeakSet()
        self._changed, self._unplanned = asyncio.Event(), asyncio.Event()
        self.session.on_event = self._changed.set
        self._outage: asyncio.Task[None] | None = None
        self._doubt: asyncio.Task[None] | None = None

    # ---- The task ----

    async def run(self) -> None:
        self._peer.spawn(self._keep_planning(), "stripe planner")
        while not self.session.has_ended():
            self._changed.clear()
            self._review()
            await self._changed.wait()

    async def say_goodbye(self) -> None:
        while self.session.is_saying_goodbye():
            self._changed.clear()
            await self._changed.wait()

    def finish(self) -> None:
        self.session.abort()
        for rail in self.rails:
            rail.detach(farewell=True)
        self.session.release_if_drained()
        self._peer.wake_waiters()

    def _review(self) -> None:
        dialler = self._dialler
        for rail in list(self.rails):
            rail.refresh()
            if rail.counters.state == RailState.REMOVED or rail.was_told(Code.REMOVED_RAIL):
                self.remove(rail)
                continue
            if rail.counters.state == RailState.BROKEN:
                rail.detach()
            self._report(rail)
            if rail.needs_dialling and (not rail.dialling or rail.dialling.done()):
                rail.dialling = self._peer.spawn(dialler.bring_up(rail), f"dialler of {rail.url}")
        working = {rail.id for rail in self.rails if rail.is_up}
        tiers = [rail.tier for rail in self.rails if rail.is_up and not rail.is_reserve]
        for rail in self.rails:
            is_outranked = rail.tier > min(tiers, default=rail.tier)
            rail.is_relieved = rail.stands_in_for in working or is_outranked
        if not working and _prove_peer_gone(self.rails, dialler.requests):
            self.session.abort(Status.PEER_LOST)
        elif not working and self.session.native and not self._outage:
            self._outage = self._peer.spawn(self._warn_of_outage(), "warning of an outage")
        elif working and not self._doubt and self._has_only_streams_to_the_dead():
            self._doubt = self._peer.spawn(self._doubt_streams(), "doubt of the streams")
        if working and not any(rail.is_excluded for rail in self.rails if rail.is_up):
            self._peer.end_search()
        self._unplanned.set()
        self._peer.wake_waiters()

    def _has_only_streams_to_the_dead(self) -> bool:
        others = [rail for rail in self.rails if rail.url.kind != "tb"]
        is_down = not any(rail.is_up for rail in others)
        return is_down and _prove_peer_gone(others, self._dialler.requests)

    async def _doubt_streams(self) -> None:
        """Drops a peer that answers no probe. Its keeper would keep a dead one's stream open."""
        try:
            async with asyncio.timeout(_DOUBT_SECONDS):
                await self._peer.questions.probe()
        except TimeoutError:
            if self._has_only_streams_to_the_dead():
                self.session.abort(Status.PEER_LOST)
        await self._peer.until(lambda: not self._has_only_streams_to_the_dead())
        self._doubt = None

    async def _warn_of_outage(self) -> None:
        waited, pause = 0.0, _FIRST_WARNING_SECONDS
        while not self.session.has_ended():
            await self._peer.until(lambda: any(rail.is_up for rail in self.rails), pause)
            if any(rail.is_up for rail in self.rails) or self.session.has_ended():
                break
            waited = pause = waited + pause
            logger.warning(
                "no rail has reached %r for %.0f s; it counts as lost after %g s",
                *(self.session.peer, waited, self._peer.table.peer_timeout),
            )
        self._outage = None

    def _report(self, rail: Rail) -> None:
        if rail.is_up == rail.reported_up or self.session.has_ended():
            return
        rail.reported_up = rail.is_up
        stats = rail.stats()
        is_meant = rail.is_up or rail.is_lent or rail not in self.rails
        is_meant |= bool(rail.path) and rail.is_in_reserve
        level = logging.INFO if is_meant else logging.WARNING
        detail = f": {stats.detail}" if stats.detail else ""
        logger.log(
            level, "rail %s to %r is %s%s", stats.url, self.session.peer, stats.state, detail
        )
        for reader in self._readers:
            reader._events.append(stats)

    async def _keep_planning(self) -> None:
        """Asks the policy for plans. It is a task, since a blocking endpoint's runs on a thread."""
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

    # ---- Telling of the rails ----

    def events(self) -> RailEvents:
        for rail in self.rails:
            self._report(rail)
        reader = RailEvents(self._peer)
        self._readers.add(reader)
        return reader

    async def take_tiers(self, tiers: Fields) -> None:
        for rail in self.rails:
            if type(tier := tiers.get(rail.id)) is int:
                rail.tier = tier
        self._changed.set()

    # ---- Adding and removing rails ----

    def add(self, urls: Sequence[RailUrl]) -> list[Rail]:
        if len(self.rails) + len(urls) > MAX_RAILS:
            raise ValueError(f"a connection has at most {MAX_RAILS} rails")
        rails = [Rail(self.session, url, new_id(), dialled=True) for url in urls]
        self.rails += rails
        self._changed.set()
        return rails

    async def dial(self, urls: Sequence[RailUrl], timeout: float | None) -> None:
        await self.wait_for(self.add(urls), timeout)

    async def wait_for(self, rails: Sequence[Rail], timeout: float | None) -> None:
        """Returns when all are up, or a moment after the first is. Keeps none if none comes up."""

        def is_settled(rail: Rail) -> bool:
            return rail.attached_at is not None or rail.is_refused

        try:
            await self._peer.until(lambda: any(map(is_settled, rails)), timeout)
            if any(map(is_settled, rails)):
                await self._peer.until(lambda: all(map(is_settled, rails)), _GRACE_SECONDS)
            if all(rail.attached_at is None for rail in rails):
                raise self._why_none_came_up(rails)
        except (Exception, asyncio.CancelledError):
            await self.give_up(list(rails))
            raise

    async def give_up(self, rails: Sequence[Rail]) -> None:
        """Awaits replies, then removes the rails. Only an admitted one can tell the peer so."""
        try:
            await self._peer.until(
                lambda: self._dialler.requests.keys().isdisjoint(rails), _REPLY_SECONDS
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
        is_refused, cut = any(rail.is_refused for rail in rails), self._peer.why_no_path()
        causes = "; ".join(f"{rail.url}: {rail.stats().detail}" for rail in rails)
        has_answered = is_refused or any(type(rail.failure) is ConnectionError for rail in rails)
        advice = "" if has_answered else ". Is the peer listening there?"
        # A host that the relay does not know may yet have refused.
        if cut and not has_answered and not any(map(_was_turned_away, rails)):
            advice = f": {cut}"
        elif any(map(_has_no_route, rails)):
            advice += " A relay's name, or a host with no route, needs `aiotbrdma relay` here too"
        when = "" if is_refused else " before the timeout"
        return ConnectError(f"no rail came up{when} ({causes}){advice}")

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
            rail.tier, rail.path = request.tier, request.path
            self.rails.append(rail)
        self._changed.set()
        rail.is_excluded = agreement.reply.excluded and request.purpose == Purpose.SEARCH
        rail.attach(wire, agreement.options, agreement.keys)
        self._sharing.hold(rail, wire)
        if rail.dialling:
            rail.dialling.cancel()
        if isinstance(wire, TcpWire) and 0 < request.life_port < 65536:
            watch = self._watch_dialler(rail, wire.url_at_peer(request.life_port))
            rail.dialling = self._peer.spawn(watch, "watch on the dialler")

    async def _watch_dialler(self, rail: Rail, life_port: RailUrl) -> None:
        """Notes a refusal at that port as the rail's failure, once the rail has been reset."""
        # Behind a firewall or NAT it is never reached, and a refusal would mean nothing.
        if not await knock(life_port):
            await self._peer.until(lambda: rail.was_reset)
            error = await wait_for_refusal(life_port)
            rail.note_failure(error, explain(error))
            self._changed.set()

    def remove(self, rail: Rail) -> None:
        if rail in self.rails:
            self._removed.append(rail.id)
            self._forget(rail)
            rail.note_failure(ConnectionAbortedError(), "removed")
            self._report(rail)
            self._changed.set()

    def _forget(self, rail: Rail) -> None:
        self.rails.remove(rail)
        if rail.dialling:
            rail.dialling.cancel()
        rail.detach(farewell=True)


def _was_turned_away(rail: Rail) -> bool:
    return isinstance(rail.failure, ConnectionRefusedError)


def _has_no_route(rail: Rail) -> bool:
    number = getattr(rail.failure, "errno", 0)
    return isinstance(rail.failure, socket.gaierror) or number == errno.ENETUNREACH


def _prove_peer_gone(rails: Sequence[Rail], redialling: Container[Rail]) -> bool:
    """Whether these rails, all down, prove the peer gone. Silence or a reset alone does not."""
    used = [rail for rail in rails if rail.attached_at is not None]
    # A peer that admits a redialled rail hangs up the old one.
    for rail in (rail for rail in used if rail not in redialling):
        if (rail.url.kind == "shm" and rail.was_reset) or rail.was_told(Code.UNKNOWN_CONNECTION):
            return True
    tcp = [rail for rail in used if rail.url.kind == "tcp"]
    return bool(tcp) and all(
        rail.was_reset and isinstance(rail.failure, ConnectionRefusedError | AuthenticationError)
        for rail in tcp
    )
