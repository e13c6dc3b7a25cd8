"""A connection to one peer, over any number of rails."""

import asyncio
import bisect
import json
import operator
import weakref
from collections.abc import AsyncIterator
from typing import Self

from aiotbrdma._api.channel import Channel
from aiotbrdma._api.region import Registry
from aiotbrdma._control.channels import Service
from aiotbrdma._control.peer import Peer
from aiotbrdma._errors import RdmaError
from aiotbrdma._rails import url as rail_url
from aiotbrdma._rails.rail import RailStats
from aiotbrdma._rails.wire import Fields

_PAGE_BYTES, _MOST_PAGES = 48 << 10, 2048

_by_peer: weakref.WeakValueDictionary[Peer, "Connection"] = weakref.WeakValueDictionary()


class Connection(Channel):
    """Both ends are equal: either may expose regions and reach the other's. This is channel 0."""

    def __init__(self, peer: Peer, registry: Registry) -> None:
        super().__init__(peer, 0, registry)
        self._channels: dict[int, Channel] = {}

    def channel(self, n: int) -> Channel:
        """Channel `n`, with an order of its own. Both ends just use the same number."""
        if (number := operator.index(n)) not in Service.USER.value:
            raise ValueError(f"a channel is 0 to {Service.USER.value[-1]}, not {n}")
        if number and number not in self._channels:
            self._channels.setdefault(number, Channel(self._peer, number, self._messenger.registry))
        return self._channels.get(number, self)

    @property
    def closed(self) -> bool:
        """Whether it has ended, whichever end or cause ended it."""
        return self._peer.session.has_ended()

    async def regions(self) -> list[str]:
        """The names of the peer's regions and dicts that this connection may use, sorted."""
        names: list[str] = []
        for _ in range(_MOST_PAGES):
            answer = await self._peer.ask("regions", start=len(names), after="".join(names[-1:]))
            page = answer.get("names")
            if not isinstance(page, list) or not all(isinstance(name, str) for name in page):
                break
            names += page
            if not answer.get("more"):
                return names
        raise RdmaError(f"peer {self.peer!r} sent a list of regions that is malformed or endless")

    @property
    def rails(self) -> list[RailStats]:
        self._peer.session.engine.check_caller()
        return self._peer.scheduler.stats()

    async def add_rail(self, url: str, *, timeout: float | None = 10.0) -> None:
        """Dials one more rail, at which the peer must listen. Returns when it is up."""
        self._peer.check_open()
        await self._peer.scheduler.dial([rail_url.parse(url)], timeout)

    async def remove_rail(self, url: str) -> None:
        """Closes the rail at both ends. What it was carrying moves to the others."""
        self._peer.check_open()
        wanted, rails = rail_url.parse(url), self._peer.rails
        rail = next((rail for rail in reversed(rails) if rail.url == wanted), None)
        if rail is None:
            raise ValueError(f"no rail {url}; there is: {', '.join(str(r.url) for r in rails)}")
        if len(rails) == 1:
            raise ValueError("this is the last rail; add another first, or close the connection")
        self._peer.scheduler.remove(rail)

    def rail_events(self) -> AsyncIterator[RailStats]:
        """Yields a rail each time it goes up or down, from this call until the connection ends."""
        return self._peer.scheduler.events()

    async def close(self) -> None:
        """Finishes what was posted. Aborts if cancelled, or stuck for `peer_timeout`."""
        await self._peer.close()

    def abort(self) -> None:
        """Ends the connection at once. What is pending fails, at both ends."""
        self._peer.abort()

    async def wait_closed(self) -> None:
        """Returns when the connection has ended, whichever end or cause ended it."""
        await asyncio.wait([self._peer.task])

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if kind is None:
            await self.close()
        else:
            self.abort()

    def __repr__(self) -> str:
        return f"<Connection to {self.peer!r}{', ended' if self._peer.session.status else ''}>"


def connection_of(peer: Peer, registry: Registry) -> Connection:
    """The same object, for as long as the program holds it."""
    return _by_peer.get(peer) or _by_peer.setdefault(peer, Connection(peer, registry))


def serve_names(registry: Registry, peer: Peer) -> None:
    async def answer(start: int, after: str) -> Fields:
        names, page, room = registry.names_for(peer), list[str](), _PAGE_BYTES
        for name in names[bisect.bisect_right(names, after) if start else 0 :]:
            if (room := room - len(json.dumps(name)) - 2) < 0:
                return {"names": page, "more": True}
            page.append(name)
        return {"names": page}

    peer.serve("regions", answer, start=int, after=str)
