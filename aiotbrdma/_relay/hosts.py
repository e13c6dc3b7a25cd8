"""A relay's records of all hosts. Each relay writes its own, and passes the others on."""

import asyncio
import logging
import time
from typing import Any

from aiotbrdma._control.routing.map import MAX_HOSTS, Host, Link, Map, this_host

logger = logging.getLogger("aiotbrdma")


class Hosts:
    def __init__(self, name: str, port: int) -> None:
        self.here = this_host()
        self.records = {self.here: Host(self.here, _new_version(0), name, port, (), {})}
        self.map = Map(self.here, self.records.values())
        self._changed, self._has_warned = asyncio.Event(), False
        self._name_was_taken = False

    @property
    def own(self) -> Host:
        return self.records[self.here]

    def note_change(self) -> None:
        """Wakes all who wait."""
        changed, self._changed = self._changed, asyncio.Event()
        changed.set()

    async def next_change(self) -> None:
        await self._changed.wait()

    def publish(self, **changes: Any) -> None:
        if (own := self.own._replace(**changes)) != self.own:
            self._store(own._replace(version=_new_version(own.version)))

    def publish_link(self, to: str, link: Link) -> None:
        links = {id: old for id, old in self.own.links.items() if old.rate or id in self.map.hosts}
        links[to] = link
        if len(links) >= MAX_HOSTS:
            del links[min(links, key=lambda id: links[id].rate)]
        self.publish(links=links)

    def take(self, host: Host) -> None:
        known = self.records.get(host.id)
        if host.id == self.here or (known and host.version <= known.version):
            return
        if not known and len(self.records) >= MAX_HOSTS and not self._make_room():
            if not self._has_warned:
                logger.warning("leaving %s out: relays know at most %d hosts", host.name, MAX_HOSTS)
            self._has_warned = True
            return
        self._store(host)

    def _make_room(self) -> bool:
        oldest = next((id for id in self.records if id not in self.map.reached), None)
        return bool(oldest and self.records.pop(oldest))

    def _store(self, host: Host) -> None:
        self.records.pop(host.id, None)
        self.records[host.id] = host
        self.map = Map(self.here, self.records.values())
        self.note_change()
        name = self.own.name
        if (is_taken := len(self.map.find(name)) > 1) and not self._name_was_taken:
            logger.warning("another host is named %s too; give each relay its own --name", name)
        self._name_was_taken = is_taken


def _new_version(last: int) -> int:
    """A host's id lasts as long as this clock, so a relay that restarts outranks its old record."""
    return max(time.clock_gettime_ns(time.CLOCK_BOOTTIME), last + 1)
