"""A relay's records of all hosts. It writes its own, and passes the others on."""

import asyncio
import logging
import time
from typing import Any

from aiotbrdma._control.peer import Peer
from aiotbrdma._relay.map import Map
from aiotbrdma._relay.records import MAX_HOSTS, Record

logger = logging.getLogger("aiotbrdma")

_PAUSE_AFTER_REFUSAL = 0.1


class Hosts:
    def __init__(self, own: Record) -> None:
        self._here, self._records = own.id, {own.id: own}
        self._map: Map | None = None
        # Until then the others go by an earlier relay's record, and keep their routes.
        self.is_published = self._has_warned = False
        # Set and replaced at each change.
        self.changed = asyncio.Event()

    @property
    def own(self) -> Record:
        return self._records[self._here]

    @property
    def map(self) -> Map:
        self._map = self._map or Map(self._here, self._records.values())
        return self._map

    def note_change(self) -> None:
        changed, self.changed = self.changed, asyncio.Event()
        changed.set()

    def update(self, **changes: Any) -> None:
        if (own := self.own._replace(**changes)) != self.own:
            # A host's id lasts as long as this clock, so a new relay outranks an earlier one.
            now = time.clock_gettime_ns(time.CLOCK_BOOTTIME)
            self._store(own._replace(version=max(now, own.version + 1)))

    def take(self, host: Record) -> bool:
        """Returns whether it was new."""
        known = self._records.get(host.id)
        if host.id == self._here or (known and host.version <= known.version):
            return False
        if known or len(self._records) < MAX_HOSTS or self._make_room():
            self._store(host)
            return True
        if not self._has_warned:
            logger.warning("leaving %s out: relays know at most %d hosts", host.name, MAX_HOSTS)
        self._has_warned = True
        return False

    def _make_room(self) -> bool:
        unreached = [id for id in self._records if id not in self.map.reached]
        return bool(unreached and self._records.pop([*self.map.ghosts, *unreached][0]))

    def _store(self, host: Record) -> None:
        self._records.pop(host.id, None)
        self._records[host.id], self._map = host, None
        self.note_change()

    async def pass_on(self, peer: Peer) -> None:
        """Only the latest of each record waits, however slow the neighbour is."""
        sent: dict[str, int] = {}
        while True:
            hosts = [h for h in self._records.values() if self.is_published or h.id != self._here]
            due = [host for host in hosts if sent.get(host.id) != host.version]
            sent = {host.id: host.version for host in hosts}
            if not due:
                await self.changed.wait()
            asking = (peer.ask("record", host=host) for host in due)
            outcomes = await asyncio.gather(*asking, return_exceptions=True)
            if any(isinstance(outcome, Exception) for outcome in outcomes):
                sent.clear()
                await asyncio.sleep(_PAUSE_AFTER_REFUSAL)
