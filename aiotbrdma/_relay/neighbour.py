"""The connection to one neighbour's relay: its rails as a link, its channels, and the map."""

import asyncio
import contextlib
import math
from collections import deque
from typing import Any

from aiotbrdma._api.connection import Connection
from aiotbrdma._control.channels import Service
from aiotbrdma._control.peer import Peer
from aiotbrdma._control.routing.map import MAX_PARTS, MUCH_SLOWER, Link, Part, read_host
from aiotbrdma._rails.rail import Rail
from aiotbrdma._rails.url import part_name
from aiotbrdma._rails.wire import Fields
from aiotbrdma._relay import rates
from aiotbrdma._relay.hosts import Hosts
from aiotbrdma._relay.loans import Loans

_SECONDS_BETWEEN_MEASUREMENTS = 30.0
# The engine keeps a little for each channel that was ever used, so not all are.
_CHANNELS = slice(2, 4098)
# Rails tend to come together, and are measured best so.
_GATHERING_SECONDS = 0.05


class Neighbour:
    """The founder of the connection measures its rails, and tells the other end."""

    def __init__(self, id: str, peer: Peer, connection: Connection, hosts: Hosts) -> None:
        self.id, self.peer, self._connection, self._hosts = id, peer, connection, hosts
        self.loans = Loans(peer, self._is_known, hosts.note_change)
        # Each end numbers the circuits that it opens. One that is free rests before its next use.
        channels = Service.USER.value[_CHANNELS]
        self._free_channels = deque(channels[peer.founder :: 2])
        self._their_channels, self._taken_channels = channels[not peer.founder :: 2], set[int]()
        # What an earlier connection measured serves until this one has.
        self._parts = {part.name: part for part in hosts.own.links.get(id, Link()).parts}
        self._measured: dict[Rail, tuple[float | None, float]] = {}
        self._is_measuring, self._is_heard = False, asyncio.Event()
        peer.serve("record", self._take_record, host=list)
        peer.serve("rates", self._take_rates, rates=dict)
        peer.spawn(self._pass_records_on(), "sender of the map")
        peer.spawn(self._follow_rails(), "watch on a link")

    def end(self) -> None:
        self.loans.recall_all()
        parts = tuple(part._replace(is_up=False) for part in self._parts.values())
        self._hosts.publish_link(self.id, Link(parts))

    @property
    def is_up(self) -> bool:
        return any(rail.is_up for rail in self.peer.rails)

    @property
    def is_measured(self) -> bool:
        return all(self._is_known(rail) for rail in self.peer.rails if rail.is_up)

    def _is_known(self, rail: Rail) -> bool:
        return part_name(rail.url) in self._parts and rail not in self._unmeasured()

    # ---- Channels ----

    def take_channel(self, theirs: int | None = None) -> int:
        if theirs is None:
            if not self._free_channels:
                raise ConnectionError("a link between two relays has no channel left")
            return self._free_channels.popleft()
        if theirs not in self._their_channels or theirs in self._taken_channels:
            raise ConnectionError("that channel is not free")
        self._taken_channels.add(theirs)
        return theirs

    def free_channel(self, number: int) -> None:
        if number in self._their_channels:
            self._taken_channels.remove(number)
        else:
            self._free_channels.append(number)

    # ---- The map ----

    async def _take_record(self, host: list[Any]) -> None:
        self._hosts.take(read_host(host))
        self._is_heard.set()

    async def _pass_records_on(self) -> None:
        """Only the latest of each waits, however slow the neighbour is."""
        if not self.peer.founder:
            await self._is_heard.wait()  # until then it may not know who we are
        sent: dict[str, int] = {}
        while True:
            records = dict(self._hosts.records)
            due = [host for id, host in records.items() if sent.get(id) != host.version]
            sent = {id: host.version for id, host in records.items()}
            asking = (self.peer.ask("record", host=host) for host in due)
            for host, outcome in zip(
                due, await asyncio.gather(*asking, return_exceptions=True), strict=True
            ):
                if isinstance(outcome, Exception):
                    del sent[host.id]
                    await asyncio.sleep(0.1)
            if not due:
                await self._hosts.next_change()

    # ---- The link ----

    def _state(self) -> list[tuple[Rail, bool, bool]]:
        return [(rail, rail.is_up, rail in self.loans) for rail in self.peer.rails]

    async def _follow_rails(self) -> None:
        while not self.peer.session.has_ended():
            state = self._state()
            self._publish()
            if self.peer.founder and not self._is_measuring and self._unmeasured():
                self._is_measuring = True
                self.peer.spawn(self._measure(), "measurement")
            await self.peer.scheduler.until_changed(self._state, state)

    def _publish(self) -> None:
        rails = [rail for rail in self.peer.rails if rail.is_up or rail in self.loans]
        working = {part_name(rail.url): rail for rail in rails}
        for name, part in self._parts.items():
            address = working[name].local_host.partition("%")[0] if name in working else ""
            self._parts[name] = part._replace(
                is_up=name in working, address=address or part.address
            )
        kept = sorted(self._parts.values(), key=lambda part: (not part.is_up, -part.rate))
        self._parts = {part.name: part for part in kept[:MAX_PARTS]}
        self._hosts.publish_link(self.id, Link(tuple(self._parts.values())))
        self._hosts.note_change()  # what can be lent may have changed too
        known = {r: self._parts[n].rate for n, r in working.items() if n in self._parts and r.is_up}
        slow = [rail for rail, rate in known.items() if rate * MUCH_SLOWER < max(known.values())]
        self.peer.scheduler.keep_in_reserve(
            {rail.id for rail in slow if rail.url.kind != "tb" and self._is_known(rail)}
        )

    def _unmeasured(self) -> list[Rail]:
        """A rail that has been redialled may lead through another switch or port."""
        if not self.peer.founder:
            return []
        now, due = asyncio.get_running_loop().time(), []
        for rail in self.peer.rails:
            attached_at, when = self._measured.get(rail, (None, -math.inf))
            is_new = attached_at is None or (
                rail.url.kind != "tb" and attached_at != rail.attached_at
            )
            if rail.is_up and is_new and now - when > _SECONDS_BETWEEN_MEASUREMENTS:
                due.append(rail)
        return due

    async def _measure(self) -> None:
        try:
            await asyncio.sleep(_GATHERING_SECONDS)
            while self._unmeasured():
                by_id = await rates.measure(self._connection, self.peer)
                now = asyncio.get_running_loop().time()
                self._measured = {
                    rail: (rail.attached_at, now) if rail.id in by_id else self._measured[rail]
                    for rail in self.peer.rails
                    if rail.id in by_id or rail in self._measured
                }
                await self._take_rates(by_id)
                with contextlib.suppress(OSError):
                    await self.peer.ask("rates", rates=by_id)
        finally:
            self._is_measuring = False

    async def _take_rates(self, rates: Fields) -> None:
        """Other work only ever makes a rail look slower, so an earlier figure fades slowly."""
        measured: dict[str, float] = {}
        for rail in self.peer.rails:
            if type(rate := rates.get(rail.id)) is float and 1 <= rate < 1e13:
                name = part_name(rail.url)
                measured[name] = measured.get(name, 0) + rate
        for name, rate in measured.items():
            part = self._parts.get(name, Part(name, False, 0, ""))
            self._parts[name] = part._replace(rate=max(rate, 0.8 * part.rate))
        self._publish()
