"""How the two ends of a connection agree, over another rail, to have a stream open.

The dialler asks twice. First it asks whether the listener could open, so that it opens nothing in
vain. Then it opens, and asks the listener to do so. Each opening of a dialler's has a random id,
by which both ends notice that the other has closed meanwhile. docs/protocol.md has the fields.
"""

from __future__ import annotations

import asyncio
import contextlib
import errno
from collections.abc import Awaitable, Callable, Coroutine, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from aiotbrdma._engine.native import MAX_RAILS
from aiotbrdma._errors import RdmaError, printable
from aiotbrdma._rails.stream import Stream, Streams
from aiotbrdma._rails.stream_life import State
from aiotbrdma._rails.stream_survey import Survey
from aiotbrdma._rails.wire import Fields

if TYPE_CHECKING:
    from aiotbrdma._rails.rail import Rail

TOPIC = "tb"
QUESTION = {
    "rail": str,
    "hopids": list,
    "controllers": list,
    "held": list,
    "unconfirmed": list,
    "planned": int,
}
# The engine gives a stream back within its half second of goodbyes.
_RETURN_SECONDS = 1.0
_SETTLING_SECONDS = 1.0
# For a listener that opens first: it reopens after the last client's close, or after our own.
_TRUSTING_PAUSES = (0.1, 1.5)


class _Holder(NamedTuple):
    pairing: Pairing
    # Empty at the listener.
    rail: str


class Pairing:
    """One connection's use of its endpoint's streams, as dialler and as listener."""

    def __init__(
        self,
        streams: Streams,
        rails: Sequence[Rail],
        ask: Callable[..., Awaitable[Fields]],
        spawn: Callable[[Coroutine[Any, Any, Any], str], asyncio.Task[Any]],
    ) -> None:
        self._streams, self._rails, self._ask, self._spawn = streams, rails, ask, spawn
        self._asking, self._answering = asyncio.Lock(), asyncio.Lock()
        # Clear while the peer is opening a stream, and will ask again.
        self._peer_is_done = asyncio.Event()
        self._peer_is_done.set()
        self._is_ending = False

    def _held(self) -> list[tuple[Stream, str]]:
        holders = [(stream, stream.life.holder) for stream in self._streams]
        return [(s, h.rail) for s, h in holders if isinstance(h, _Holder) and h.pairing is self]

    def release(self, *, all: bool = False) -> None:
        """Lets go of the streams whose rails have been removed, or of all."""
        if self._asking.locked() and not all:
            return  # an opening that has begun is finished first
        kept = set() if all else {"", *(rail.id for rail in self._rails)}
        for stream, rail in self._held():
            if rail not in kept:
                with stream.changing() as life:
                    life.release()

    async def settle(self) -> None:
        """Before the connection ends. A stream that one end has opened alone closes badly."""
        self._is_ending = True
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_SETTLING_SECONDS):
                await self._peer_is_done.wait()
                async with self._asking:
                    pass

    # ---- Dialling ----

    async def _prepare(self, rail: Rail) -> Stream:
        """Raises unless the stream is this rail's now, or is closed and looks fit to be opened."""
        stream, holder = self._streams.get(rail.url.place), _Holder(self, rail.id)
        if stream.life.holder in (None, holder):
            await stream.returned(_RETURN_SECONDS)
        await stream.settled()
        with stream.changing() as life:
            if life.holder not in (None, holder) or life.state is State.LENT:
                raise ConnectionError("this endpoint already uses the stream")
            if life.partners:
                life.retire(OSError(errno.EBUSY, "the stream is wanted for another connection"))
            elif life.state not in (State.CLOSED, State.CLOSING):
                life.hold_as_dialler(holder)
        await stream.settled()
        if stream.life.holder != holder:
            stream.life.check_may_open(stream.clock())
            await asyncio.to_thread(stream.device.find)
            await asyncio.to_thread(stream.device.check_unused)
        return stream

    async def _open(self, stream: Stream, rail: Rail) -> None:
        with stream.changing() as life:
            stream.open(life)
            life.hold_as_dialler(_Holder(self, rail.id))
        await stream.opened()

    async def open_on_trust(self, rail: Rail) -> Stream:
        """The user vouches that the listener has opened."""
        if self._streams.get(rail.url.place).on_packet:
            raise ConnectionError("this endpoint already uses the stream")
        stream = await self._prepare(rail)
        if stream.life.state is State.CLOSED:
            await self._open(stream, rail)
        id = stream.life.id
        if stream.life.state is State.UNCONFIRMED:
            await asyncio.sleep(_TRUSTING_PAUSES[stream.life.openings > 1])
        with stream.changing() as life:
            if life.is_worth_reopening(stream.clock()):
                life.retire(_silence())
            elif life.id == id and life.dials:
                life.stays_open = True  # nobody could tell the listener of another opening
                life.confirm()
        stream.check_confirmed(id)
        return stream

    async def open_and_confirm(self, rail: Rail) -> Stream:
        """Another rail must be up. If this is cancelled, what has begun goes on without it."""
        outcome: Stream | Exception = await asyncio.shield(
            self._spawn(self._take_turn(rail), "opening of a stream")
        )
        if isinstance(outcome, Exception):
            raise outcome
        return outcome

    async def _take_turn(self, rail: Rail) -> Stream | Exception:
        try:
            await self._prepare(rail)  # its waits and its failures hold up no other rail
            async with self._asking:
                return await self._negotiate(rail)
        except (OSError, RdmaError) as error:
            return error
        finally:
            self.release()

    async def _negotiate(self, rail: Rail) -> Stream:
        stream = self._streams.get(rail.url.place)
        alike = {stream: rail} | await self._alike(stream)
        if self._is_ending or rail not in self._rails:
            raise ConnectionAbortedError("the rail is no longer wanted")
        closed = [each for each in alike if each.life.state is State.CLOSED]
        trouble = await self._question(rail, stream, list(alike), len(closed))
        if closed and not trouble:
            openings = [self._open(each, alike[each]) for each in closed]
            await asyncio.gather(*openings, return_exceptions=True)
            trouble = await self._question(rail, stream, list(alike), 0)
        if stream.life.holder != _Holder(self, rail.id) or stream.life.state is not State.CONFIRMED:
            has_failed = stream.life.state in (State.CLOSED, State.CLOSING)
            raise ConnectionError(trouble) if trouble or not has_failed else stream.why_unusable()
        return stream

    async def _alike(self, stream: Stream) -> dict[Stream, Rail]:
        """The streams that the listener could not tell from this one. They are opened together."""
        alike: dict[Stream, Rail] = {}
        for rail in list(self._rails):
            if rail.url.kind != "tb" or rail.opener or not rail.needs_dialling:
                continue
            other = self._streams.get(rail.url.place)
            if other is stream or other in alike or other.life.state is State.LENT:
                continue
            with contextlib.suppress(OSError):
                if other.life.state is State.CLOSED:
                    await asyncio.to_thread(other.device.find)
                if other.device.place.ends == stream.device.place.ends:
                    alike[await self._prepare(rail)] = rail
        return alike

    async def _question(self, rail: Rail, stream: Stream, alike: list[Stream], planned: int) -> str:
        """Acts on the answer. Returns why the listener cannot match the streams, if it cannot."""
        held = {each: each.life.id for each, holder in self._held() if holder}
        # The listener closes what is not named, and then so do we.
        silent = [each for each in alike if each.life.is_worth_reopening(each.clock())]
        waiting = [
            each
            for each in alike
            if each in held and each.life.state in (State.UNCONFIRMED, State.SPOILED)
        ]
        hopids, controllers = stream.device.place.ends
        answer = await self._ask(
            TOPIC,
            rail=rail.id,
            hopids=hopids,
            controllers=controllers,
            held=[id for each, id in held.items() if each not in silent],
            unconfirmed=[held[each] for each in waiting],
            planned=planned,
        )
        is_open, trouble = _ids(answer.get("open")), printable(str(answer.get("trouble")), 1024)
        for each in alike:
            with each.changing() as life:
                if life.id != held.get(each):
                    continue
                if life.id in is_open:
                    life.confirm()
                elif each in silent:
                    life.retire(_silence())
                elif each not in waiting:
                    life.peer_closed(is_final=True)
                elif answer.get("spoiled") and life.state is State.SPOILED:
                    life.peer_closed(is_final=True)  # it cannot read that CLOSE
                elif answer.get("taken"):
                    # Whoever has the other end may be waiting for ours.
                    life.retire(OSError(errno.EBUSY, trouble))
        return trouble

    # ---- Listening ----

    async def answer(self, streams: Sequence[Stream], **asked: Any) -> Fields:
        """Says which of the peer's openings have their other end open here, and opens those that
        are asked for."""
        held = _ids(asked["held"])
        unconfirmed = _ids(asked["unconfirmed"]) & held
        planned = min(max(asked["planned"], 0), MAX_RAILS)
        survey = Survey(streams, _Holder(self, ""), held, (asked["hopids"], asked["controllers"]))
        async with self._answering:
            try:
                await survey.look()
                await survey.open_for(unconfirmed)
                if planned:
                    await survey.check_closed_ones()
            finally:
                self._peer_is_done.set()
            is_open, trouble = survey.conclude(unconfirmed, planned)
            if planned and self._is_ending:
                trouble = "the peer is closing the connection"
            elif planned and not trouble:
                self._peer_is_done.clear()
            signs = {"taken": survey.is_taken, "spoiled": survey.was_spoiled}
            return {"open": sorted(is_open), "trouble": trouble, **signs}


def _ids(given: object) -> frozenset[str]:
    texts = given[:MAX_RAILS] if isinstance(given, list) else []
    return frozenset(text[:64] for text in texts if isinstance(text, str))


def _silence() -> OSError:
    return OSError(errno.ETIMEDOUT, "nothing answers on the stream")
