"""Which connection gets a stream that several want. One that has it hears the others' wishes
through the keeper, and compares their loads with its own."""

import asyncio
import contextlib
import socket
import time
from typing import Any

from aiotbrdma._control.peer_state import PeerState
from aiotbrdma._rails import tb
from aiotbrdma._rails.rail import Rail
from aiotbrdma._rails.streams.borrowing import hear
from aiotbrdma._rails.wire import Fields, Lent, Wire

_WISHERS_SAMPLE, _BORROWERS_SAMPLE = 0.15, 0.25
# An older wish has waited while this process was stopped, and its maker may have gone.
_STALE_SECONDS = 2.0
# In one sample. The library's own questions stay below it.
_LEAST_BYTES = 4096
# In bytes a second.
_BULK = 250_000


class Sharing:
    def __init__(self, peer: PeerState) -> None:
        self._peer = peer
        peer.serve(tb.TOPIC, self._answer_for_stream, **tb.QUESTION)
        peer.serve("tb-return", self._answer_return, rail=str)

    def _streams(self) -> int:
        return sum(rail.url.kind == "tb" and rail.is_up for rail in self._peer.rails)

    async def _load(self, seconds: float) -> float:
        """In bytes a second."""

        def moved() -> int:
            return sum(s.bytes_sent + s.bytes_received for s in self._peer.rail_stats())

        before = moved()
        await asyncio.sleep(seconds)
        return nbytes / seconds if (nbytes := moved() - before) >= _LEAST_BYTES else 0.0

    # ---- Wishing ----

    async def wish_for(self, rail: Rail) -> Fields:
        """Returns a wish for the stream. If that is lent, it first waits for something to move."""
        load = 0.0
        while rail.is_lent and self._peer.session.native and not load:
            load = await self._load(_WISHERS_SAMPLE)
        rate = sum(r.counters.rate for r in self._peer.rails if r.is_up and not r.is_in_reserve)
        return {"load": load, "is_busy": load >= max(_BULK, rate / 10), "streams": self._streams()}

    def note_lent(self, rail: Rail, lent: Lent) -> None:
        rail.note_failure(lent, str(lent))
        self._peer.session.on_event()

    # ---- Giving way ----

    def hold(self, rail: Rail, wire: Wire) -> None:
        """Hears the wishes for the stream of a rail that was just attached, if it has one."""
        if lender := wire.lender:
            wire.lender = None
            task = self._peer.spawn(self._hear_wishes(rail, lender), "borrower of a stream")
            task.add_done_callback(lambda _: lender.close())

    async def _hear_wishes(self, rail: Rail, lender: socket.socket) -> None:
        """Weighs each wish, until the engine has given the stream back and the keeper hangs up."""
        since = rail.attached_at
        with contextlib.suppress(OSError):
            while True:
                wish = (await hear(lender))[0].get("wish")
                if await self._gives_way(rail, wish) and rail.attached_at == since:
                    self._give_back(rail)
                    await self._peer.ask("tb-return", rail=rail.id)

    async def _gives_way(self, rail: Rail, wish: object) -> bool:
        match wish:
            case {
                "load": float(theirs),
                "is_busy": is_busy,
                "streams": int(their_streams),
                "made_at": float(at),
            }:
                if time.monotonic() - at > _STALE_SECONDS:
                    return False
            case _:
                return False
        ours = await self._load(_BORROWERS_SAMPLE)
        if not any(other.is_up for other in self._peer.rails if other is not rail):
            return False
        if not ours or not rail.is_up or (is_busy and self._streams() > their_streams + 1):
            return True
        # Taking a busy connection's fair share would only make it wish in turn.
        is_fair_share = ours >= _BULK and self._streams() <= their_streams
        return not is_fair_share and theirs * self._streams() > 2 * ours * (their_streams + 1)

    def _give_back(self, rail: Rail) -> None:
        rail.detach()
        self.note_lent(rail, Lent("lent to another connection"))

    async def _answer_return(self, rail: str) -> None:
        for ours in self._peer.rails:
            if ours.id == rail and ours.url.kind == "tb":
                self._give_back(ours)

    async def _answer_for_stream(self, rail: str, **asked: Any) -> Fields:
        # The peer may also have removed a silent rail unheard.
        for ours in self._peer.rails:
            if ours.url.kind == "tb" and not ours.dialled and (ours.id == rail or not ours.is_up):
                ours.detach()
                self._peer.session.on_event()
        # The peer has its end, so a borrower of ours has only a rail that is dead.
        wish = {"load": 0.0, "is_busy": False, "streams": 0}
        return await tb.answer(self._peer.table.acceptors, wish=wish, **asked)
