"""A connection's streams where relays run: it leaves its own to them, and borrows theirs."""

from __future__ import annotations

import asyncio
import math
from collections.abc import Callable
from typing import TYPE_CHECKING

from aiotbrdma._control.routing.map import Map
from aiotbrdma._control.routing.routes import Route
from aiotbrdma._engine.native import MAX_RAILS
from aiotbrdma._rails import url as rail_url
from aiotbrdma._rails.rail import Rail
from aiotbrdma._rails.url import RailUrl

if TYPE_CHECKING:
    from aiotbrdma._control.peer import Peer

_PAUSE_BETWEEN_LOANS = 0.5
# A relay that restarts finds its streams free.
_RESTART_SECONDS = 3.0


class SharedStreams:
    def __init__(self, peer: Peer, add: Callable[[RailUrl, Route, str], Rail]) -> None:
        """`add` makes a rail that is dialled by asking the relay for a stream."""
        self._peer, self._scheduler, self._client = peer, peer.scheduler, peer.table.relays
        self._add = add
        self.borrowed: dict[str, Rail] = {}
        self._borrowed_at: dict[str, float] = {}
        # The tb:// rails that the user named, and those of them that have made way for the relay.
        self.named: list[Rail] = []
        self._yielded: list[RailUrl] = []
        self._shared_until = -math.inf

    @property
    def are_shared(self) -> bool:
        return asyncio.get_running_loop().time() < self._shared_until

    @property
    def pause(self) -> float | None:
        """After how long a review is due even with no news, if it ever is."""
        is_timed = self._client.lendable.get(self._peer.id) or self._yielded
        return _PAUSE_BETWEEN_LOANS if is_timed else None

    def review(self, map: Map, far: str) -> None:
        now, rails = asyncio.get_running_loop().time(), self._peer.rails
        is_shared = map.is_live and bool(map.rate(map.here, far))
        self._shared_until = (
            math.inf if is_shared else min(self._shared_until, now + _RESTART_SECONDS)
        )
        if is_shared and any(rail.is_up for rail in rails if rail not in self.named):
            self._yielded += [rail.url for rail in self.named if rail in rails]
            while self.named:
                self._scheduler.remove(self.named.pop())
        elif not self.are_shared and self._yielded:
            self.named = self._scheduler.add(self._yielded[: MAX_RAILS - len(rails)])
            self._yielded = []
        for url, rail in list(self.borrowed.items()):
            if rail not in rails or rail.failure or (rail.attached_at and not rail.is_up):
                self._scheduler.remove(self.borrowed.pop(url))
        for url in self._client.lendable.get(self._peer.id, ()) if is_shared else ():
            is_due = now - self._borrowed_at.get(url, -math.inf) >= _PAUSE_BETWEEN_LOANS
            if url not in self.borrowed and is_due and len(rails) < MAX_RAILS:
                route = Route((map.here, far), (map.here, far), is_reserve=False)
                self.borrowed[url] = self._add(rail_url.parse(url), route, url)
                self._borrowed_at[url] = now
