"""A listener's look at its streams, for one question of a dialler's.

Where configfs tells streams apart, only one can be the other end of the dialler's. Otherwise any
may be, until a packet has come on it. Then all are opened, and none is confirmed unless all are.
"""

import asyncio
import errno
from collections.abc import Hashable, Sequence

from aiotbrdma._errors import explain
from aiotbrdma._rails.stream import Stream
from aiotbrdma._rails.stream_life import Life, State

# A stream that fails so is unplugged, gone or open already: no write of the peer's could harm it.
_NOT_THEIRS = (errno.ENXIO, errno.ENOENT, errno.EBUSY)
_IN_USE = "another connection uses it there; `aiotbrdma relay` on both hosts would share it"


class Survey:
    def __init__(
        self,
        streams: Sequence[Stream],
        holder: Hashable,
        held: frozenset[str],
        their_ends: Sequence[list[object]],
    ) -> None:
        """`held` are the ids of all the openings that the dialler has."""
        self._streams, self._holder, self._held, self._ends = streams, holder, held, their_ends
        self._failures: dict[Stream, OSError] = {}
        # The dialler's openings from which a packet has come, so that their other end is certain.
        self._heard: frozenset[str] = frozenset()
        # The streams that were opened for its other openings, and those openings.
        self._unheard: list[Stream] = []
        self._matched: frozenset[str] = frozenset()
        # Open, and nobody's other end.
        self._spare: list[Stream] = []
        self._closed: list[Stream] = []

    @property
    def is_taken(self) -> bool:
        return any(failure.errno == errno.EBUSY for failure in self._failures.values())

    @property
    def was_spoiled(self) -> bool:
        """Whether an opening has found an earlier run's CLOSE, and so is closing again."""
        return any(failure.errno == errno.ECONNRESET for failure in self._failures.values())

    async def look(self) -> None:
        """Also takes hold of the streams that are the dialler's, and closes those it has left."""
        for stream in self._streams:
            await stream.opened()
            if stream.life.state is State.CLOSED:
                try:
                    await asyncio.to_thread(stream.device.find)
                except OSError as error:
                    self._failures[stream] = error
        self._sort()

    def _sort(self) -> None:
        self._heard = self._matched = frozenset()
        self._unheard, self._spare, self._closed = [], [], []
        for stream in self._streams:
            with stream.changing() as life:
                if life.has_heard and not life.is_retired:
                    self._heard |= life.partners & self._held
        for stream in filter(self._may_be_other_end, self._streams):
            with stream.changing() as life:
                if stream not in self._failures:
                    self._sort_one(stream, life)
        self._failures = {s: f for s, f in self._failures.items() if self._may_be_other_end(s)}

    def _may_be_other_end(self, stream: Stream) -> bool:
        pairs = zip(stream.device.place.ends, self._ends, strict=True)
        return all(not ours or not theirs or list(ours) == theirs[::-1] for ours, theirs in pairs)

    def _sort_one(self, stream: Stream, life: Life) -> None:
        partners = life.partners if life.has_heard else life.partners - self._heard
        is_anothers = life.holder != self._holder and (life.holder or life.state is State.LENT)
        if life.state is State.CLOSED:
            self._closed.append(stream)
        elif life.is_retired:
            self._failures[stream] = _being_closed()
        elif partners and partners <= self._held:
            life.hold_as_listener(self._holder, partners)
            if not life.has_heard:
                self._unheard.append(stream)
                self._matched |= partners
        elif is_anothers:
            self._failures[stream] = OSError(errno.EBUSY, _IN_USE)
        elif partners or life.dials:
            life.peer_closed(is_final=True)
            self._failures[stream] = _being_closed()
        else:
            self._spare.append(stream)

    async def open_for(self, unconfirmed: frozenset[str]) -> None:
        if not unconfirmed - self._heard:
            return
        partners = self._matched | (unconfirmed - self._heard)
        for stream in self._unheard + self._spare + self._closed:
            with stream.changing() as life:
                try:
                    if stream in self._closed:
                        stream.open(life)
                    life.hold_as_listener(self._holder, partners)
                except OSError as error:
                    self._failures[stream] = error
        for stream in self._closed:
            await stream.opened()
            if stream.life.state in (State.CLOSED, State.CLOSING):
                self._failures.setdefault(stream, stream.life.failure)
        self._sort()

    async def check_closed_ones(self) -> None:
        for stream in list(self._closed):
            try:
                stream.life.check_may_open(stream.clock())
                await asyncio.to_thread(stream.device.check_unused)
            except OSError as error:
                self._closed.remove(stream)
                self._failures[stream] = error

    def conclude(self, unconfirmed: frozenset[str], planned: int) -> tuple[frozenset[str], str]:
        """The openings whose other end is open, and what keeps the rest or the planned ones."""
        wanted = len(self._matched | (unconfirmed - self._heard))
        is_in_doubt = any(f.errno not in _NOT_THEIRS for f in self._failures.values())
        is_sure = len(self._unheard) >= wanted and not is_in_doubt
        is_open = self._heard | (self._matched if is_sure else self._matched - unconfirmed)
        ready = len(self._unheard) + (len(self._spare) + len(self._closed) if planned else 0)
        causes = "".join(
            f"; {text}" for text in dict.fromkeys(map(explain, self._failures.values()))
        )
        if ready >= wanted + planned and not is_in_doubt:
            return is_open, ""
        return is_open, (
            f"the peer listens on {ready} of the {max(wanted + planned, ready + 1)} streams that "
            f"may be this one, so nothing was written{causes}"
        )


def _being_closed() -> OSError:
    return OSError(errno.EAGAIN, "it is being closed there")
