"""A connection to one peer, over any number of rails."""

import asyncio
import bisect
import functools
import json
import operator
import socket
import weakref
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping, Sequence
from typing import Any, Self, TypeAlias

from aiotbrdma._api.buffers import Buffer
from aiotbrdma._api.calls import ProgramCalls, encode_name
from aiotbrdma._api.channel import Channel
from aiotbrdma._api.region import Registry
from aiotbrdma._control.calls import Failure
from aiotbrdma._control.channels import Service
from aiotbrdma._control.peer import Peer
from aiotbrdma._engine import unseen
from aiotbrdma._errors import CallError, RdmaError
from aiotbrdma._rails import url as rail_url
from aiotbrdma._rails.rail import RailStats
from aiotbrdma._rails.wire import Fields

_PAGE_BYTES, _MOST_PAGES = 48 << 10, 2048

Handler: TypeAlias = Callable[
    ["Connection", bytearray], Awaitable[Buffer | Sequence[Buffer] | None]
]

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

    async def call(self, name: str, request: Buffer | Sequence[Buffer] = b"") -> bytearray:
        """Has the peer's handler of this name answer the request, and returns the reply.

        Any number may be outstanding. Cancelling it cancels the handler. It raises CallError if
        the peer has no such handler, or that fails.
        """
        self._peer.session.engine.check_caller()
        calls = self._peer.calls
        assert calls
        if calls.inbox:
            calls.inbox.expect_traffic()
        try:
            return await calls.call(encode_name(name), request)
        except Failure as failure:
            raise CallError(f"call {name!r} failed at {self.peer!r}: {failure.reason}") from None

    async def open_socket(self) -> socket.socket:
        """Returns one end of a stream of bytes, which all rails carry. It is not blocking.

        The peer gets the other from `accept_socket`. Cancelling it opens nothing.
        """
        self._peer.check_open()
        return await self._peer.tunnels.open()

    async def accept_socket(self) -> socket.socket:
        """Returns the other end of the peer's next `open_socket`. Cancelling it loses nothing."""
        self._peer.session.engine.check_caller()
        return await self._peer.tunnels.accept()

    async def regions(self) -> list[str]:
        """The names of the peer's regions and dicts that this connection may use, sorted."""
        self._peer.session.engine.check_caller()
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
        return self._peer.rail_stats()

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
        self._peer.rail_stats()  # brings their states up to date
        if len(rails) == 1 or [other for other in rails if other.is_up] == [rail]:
            raise ValueError(
                "this is the last rail that works; add another first, or close the connection"
            )
        self._peer.scheduler.remove(rail)

    def rail_events(self) -> AsyncIterator[RailStats]:
        """Yields a rail each time it goes up or down, from this call until the connection ends."""
        self._peer.session.engine.check_caller()
        return self._peer.scheduler.events()

    async def close(self) -> None:
        """Finishes what was posted, for as long as the peer lives. Aborts if cancelled.

        It then raises the first failure that no one has looked at.
        """
        await self._peer.close()
        unseen.raise_first(lambda session: session is self._peer.session)

    def abort(self) -> None:
        """Ends the connection at once. What is pending fails, at both ends."""
        self._peer.abort()

    async def wait_closed(self) -> Exception | None:
        """Waits for the end of the connection. Returns its cause, or None if it was orderly."""
        self._peer.session.engine.check_caller()
        await asyncio.wait([self._peer.task])
        return self._peer.session.ending()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: Any) -> None:
        if not unseen.is_failure(*exception):
            await self.close()
        elif not await self._peer.ends_with_loop():
            self.abort()

    def __repr__(self) -> str:
        return f"<Connection to {self.peer!r}{', ended' if self._peer.session.status else ''}>"


def connection_of(peer: Peer, registry: Registry) -> Connection:
    """The same object, for as long as the program holds it."""
    return _by_peer.get(peer) or _by_peer.setdefault(peer, Connection(peer, registry))


def serve_peer(registry: Registry, handlers: Mapping[str, Handler], peer: Peer) -> None:
    """Lets a new peer call the endpoint's handlers, and list its regions."""

    async def answer(start: int, after: str) -> Fields:
        names, page, room = registry.names_for(peer), list[str](), _PAGE_BYTES
        for name in names[bisect.bisect_right(names, after) if start else 0 :]:
            if (room := room - len(json.dumps(name)) - 2) < 0:
                return {"names": page, "more": True}
            page.append(name)
        return {"names": page}

    peer.serve("regions", answer, start=int, after=str)
    find_connection = functools.partial(connection_of, peer, registry)
    peer.calls = ProgramCalls(peer.channel(Service.CALLS), handlers, find_connection)
