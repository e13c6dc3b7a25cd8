"""A connection to one peer, over any number of rails."""

import asyncio
import operator
from collections.abc import AsyncIterator
from typing import Self

from aiotbrdma._api.channel import Channel
from aiotbrdma._api.region import Registry
from aiotbrdma._control.policy import RailStats
from aiotbrdma._control.scheduler import Scheduler
from aiotbrdma._engine.channel import EngineChannel
from aiotbrdma._rails import url as rail_url

_FIRST_RESERVED_CHANNEL = 32768
_LOOKUP_CHANNEL = 65535


class Connection(Channel):
    """Both ends are equal: either may expose regions and reach the other's. This is channel 0."""

    def __init__(self, scheduler: Scheduler, registry: Registry) -> None:
        self._session = session = scheduler.session
        super().__init__(
            EngineChannel(session, 0), EngineChannel(session, _LOOKUP_CHANNEL), registry
        )
        self._scheduler = scheduler
        self._channels: dict[int, Channel] = {}

    def channel(self, n: int) -> Channel:
        """EngineChannel `n`, with an order of its own. Both ends just use the same number."""
        if not 0 <= operator.index(n) < _FIRST_RESERVED_CHANNEL:
            raise ValueError(f"a channel is 0 to {_FIRST_RESERVED_CHANNEL - 1}, not {n}")
        return self._any_channel(int(n))

    def _any_channel(self, number: int) -> Channel:
        if not number:
            return self
        if number not in self._channels:
            channel = EngineChannel(self._session, number)
            self._channels[number] = Channel(channel, self._lookups, self._registry)
        return self._channels[number]

    @property
    def rails(self) -> list[RailStats]:
        self._session.engine.check_caller()
        return self._scheduler.stats()

    async def add_rail(self, url: str, *, timeout: float | None = 10.0) -> None:
        """Dials one more rail, at which the peer must listen. Returns when it is up."""
        self._check_open()
        await self._scheduler.dial([rail_url.parse(url)], timeout)

    async def remove_rail(self, url: str) -> None:
        """Closes the rail at both ends. What it was carrying moves to the others."""
        self._check_open()
        wanted, rails = rail_url.parse(url), self._scheduler.rails
        rail = next((rail for rail in reversed(rails) if rail.url == wanted), None)
        if rail is None:
            raise ValueError(f"no rail {url}; there is: {', '.join(str(r.url) for r in rails)}")
        if len(rails) == 1:
            raise ValueError("this is the last rail; add another first, or close the connection")
        self._scheduler.remove(rail)

    def rail_events(self) -> AsyncIterator[RailStats]:
        """Yields a rail each time it goes up or down, from this call until the connection ends."""
        return self._scheduler.events()

    def _check_open(self) -> None:
        self._session.engine.check_caller()
        if self._session.has_ended():
            raise self._session.failure()

    async def close(self) -> None:
        """Finishes what was posted. Aborts if cancelled, or stuck for `peer_timeout`."""
        if self._session.engine.forked:
            return
        self._session.engine.check_caller()
        if self._session.native:
            self._session.close()
        else:
            self._session.abort()
        try:
            await self.wait_closed()
        except BaseException:
            self.abort()
            raise

    def abort(self) -> None:
        """Ends the connection at once. What is pending fails, at both ends."""
        if not self._session.engine.forked:
            self._session.engine.check_caller()
            self._session.abort()

    async def wait_closed(self) -> None:
        """Returns when the connection has ended, whichever end or cause ended it."""
        await asyncio.wait([self._scheduler.task])

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if kind is None:
            await self.close()
        else:
            self.abort()

    def __repr__(self) -> str:
        return f"<Connection to {self.peer!r}{', ended' if self._session.status else ''}>"
