"""Lending the streams of a link to the one connection that uses it.

The relays keep the streams open throughout. Each sets its own rail aside, and gives a program a
duplicate of the descriptor. The rail is dialled again only when both ends have come back.
"""

import asyncio
import contextlib
import math
import os
from collections import Counter
from collections.abc import AsyncIterator, Callable
from typing import NamedTuple

from aiotbrdma._control.peer import Peer
from aiotbrdma._rails.rail import Rail
from aiotbrdma._rails.stream import Stream
from aiotbrdma._rails.wire import Fields

# Connections that come and go in quick turns are served better by sharing.
_ALONE_SECONDS = 1.0
_RETURN_SECONDS = 1.0


class Loan(NamedTuple):
    rail_id: str
    # For the borrower.
    terms: Fields
    descriptors: list[int]


class Loans:
    def __init__(
        self, peer: Peer, is_measured: Callable[[Rail], bool], on_change: Callable[[], object]
    ) -> None:
        self._peer, self._is_measured, self._on_change = peer, is_measured, on_change
        self._loop = asyncio.get_running_loop()
        # The connections that have rails over this link, which are not in reserve.
        self._users: Counter[str] = Counter()
        self._shared_at = -math.inf
        self._timer: asyncio.TimerHandle | None = None
        # Each with its borrower's connection, which is empty once the loan is ending.
        self._lent: dict[Rail, str] = {}
        peer.serve("recall", self._answer_recall, rail=str)

    def __contains__(self, rail: Rail) -> bool:
        return rail in self._lent

    # ---- Who is alone ----

    def enter(self, user: str) -> None:
        is_new, self._users[user] = user not in self._users, self._users[user] + 1
        if len(self._users) > 1:
            self.recall_all()
        if is_new and len(self._users) <= 2:
            self._on_change()

    def leave(self, user: str) -> None:
        was_shared = len(self._users) > 1
        self._users -= Counter([user])
        if was_shared and len(self._users) == 1:
            self._shared_at = self._loop.time()
            if self._timer:
                self._timer.cancel()
            self._timer = self._loop.call_later(1.01 * _ALONE_SECONDS, self._on_change)
        elif not self._users:
            self._shared_at = -math.inf
            self.recall_all()
            self._on_change()

    def _lone_user(self) -> str:
        is_calm = self._loop.time() - self._shared_at >= _ALONE_SECONDS
        return next(iter(self._users)) if len(self._users) == 1 and is_calm else ""

    def _lendable_rails(self) -> list[Rail]:
        """The relays need one other rail, to agree on taking their streams back."""
        rails = [rail for rail in self._peer.rails if rail.is_up]
        if all(rail.url.kind == "tb" for rail in rails) or not all(map(self._is_measured, rails)):
            return []
        return [rail for rail in rails if rail.url.kind == "tb" and rail not in self._lent]

    def offer(self) -> dict[str, list[str]]:
        urls = [str(rail.url) for rail in self._lendable_rails()]
        return {user: urls} if (user := self._lone_user()) and urls else {}

    # ---- A loan ----

    def _stream(self, rail: Rail) -> Stream:
        return self._peer.table.streams.get(rail.url.place)

    @contextlib.asynccontextmanager
    async def lend(self, user: str, url_or_id: str) -> AsyncIterator[Loan]:
        """Unless the descriptors have been passed on meanwhile, the loan ends with the block."""
        rail = next((r for r in self._lendable_rails() if url_or_id in (str(r.url), r.id)), None)
        if not rail or set(self._users) != {user}:
            raise ConnectionError("the stream is shared, or is not up")
        stream, self._lent[rail], rail.is_paused = self._stream(rail), user, True
        try:
            rail.detach()
            rail.note_failure(ConnectionAbortedError(), "lent to a program")
            await stream.returned(_RETURN_SECONDS)
            if self._lent[rail] != user:
                raise ConnectionError("another connection wants the stream too")
            with stream.lend_out() as report, open(os.dup(stream.device.fd), "rb", 0) as device:
                terms = {"stream": rail.url.place, "ring_frames": stream.device.place.ring_frames}
                yield Loan(rail.id, terms, [device.fileno(), report.fileno()])
        finally:
            self._peer.spawn(self._take_back(rail), "return of a stream")

    async def _take_back(self, rail: Rail) -> None:
        await self._stream(rail).returned()
        self._lent[rail] = ""
        while True:
            with contextlib.suppress(OSError):
                await self._peer.ask("recall", rail=rail.id)
                break
            await asyncio.sleep(_RETURN_SECONDS)
        rail.is_paused, rail.flaps = False, 0
        self._peer.session.on_news()
        await self._peer.scheduler.until(lambda: rail.is_up, _RETURN_SECONDS)
        del self._lent[rail]
        self._peer.session.on_news()

    async def _answer_recall(self, rail: str) -> None:
        """Returns once this end is back, which a borrower that is stopped may delay for ever."""
        for lent in [lent for lent in self._lent if lent.id == rail and lent.is_paused]:
            self._recall(lent)
            await self._stream(lent).returned()

    def _recall(self, rail: Rail) -> None:
        if self._lent[rail]:
            self._lent[rail] = ""
            self._stream(rail).recall()

    def recall_all(self) -> None:
        for rail in self._lent:
            self._recall(rail)

    async def end(self, seconds: float) -> None:
        """Before the relay stops, so that it is the one to close its streams."""
        self.recall_all()
        paused = [rail for rail in self._lent if rail.is_paused]
        await asyncio.gather(*(self._stream(rail).returned(seconds) for rail in paused))
