"""tb:// rails, on USB4STREAM devices.

Writing to a stream that the peer has not opened can hang the cable. So a dialler first asks over
another rail, unless the user vouches with ?peer_open=1; and a listener only ever answers.
"""

import asyncio
import contextlib
import errno
from collections.abc import Sequence

from aiotbrdma._errors import explain
from aiotbrdma._rails.rail import DialAttempt
from aiotbrdma._rails.streams import places
from aiotbrdma._rails.streams.acceptor import StreamAcceptor
from aiotbrdma._rails.streams.borrowing import BorrowedStream, borrow
from aiotbrdma._rails.streams.wires import DialledWire
from aiotbrdma._rails.url import RailUrl
from aiotbrdma._rails.wire import Acceptor, AcceptorOwner, Fields, FinalRefusal, Lent, Wire

TOPIC = "tb"
QUESTION = {"rail": str, "hopids": list, "controllers": list, "alike": int, "opening": str}
# How long a wish for a stream that is lent holds.
_WISH_SECONDS = 0.4
# How long a rail that is vouched for waits for one that could ask.
_ASKING_SECONDS = 1.0
# A listener that was not asked needs this long to follow our close, and to open again.
_REOPENING_SECONDS = 1.5


def stands_alone(url: RailUrl) -> bool:
    return url.switch("peer_open", False)


async def dial(attempt: DialAttempt) -> Wire:
    rail, was_up = attempt.rail, attempt.rail.attached_at is not None
    is_trusted = False
    if stands_alone(rail.url):
        has_company = any(url.kind != "tb" for url in attempt.siblings)
        is_first = not was_up and not rail.has_spoken
        is_trusted = is_first and not (has_company and await _can_ask(attempt))
        if not is_trusted and not has_company:
            raise FinalRefusal(
                "a rail with ?peer_open=1 is not redialled" if was_up else rail.stats().detail
            )
    if not is_trusted:
        await attempt.ask("ping")  # nothing is opened before there is a peer
    if was_up:
        rail.check_still_down()
        rail.detach()
    with contextlib.ExitStack() as undo:
        stream = await _borrow(attempt)
        stream.is_alone = is_trusted
        undo.callback(stream.close)
        if not is_trusted:
            await _have_peer_listen(attempt, stream)
        elif stream.is_reopened:
            await asyncio.sleep(_REOPENING_SECONDS)
        stream.poll()  # it raises if the peer has closed
        undo.pop_all()
    return DialledWire(stream, rail.url)


async def _can_ask(attempt: DialAttempt) -> bool:
    try:
        async with asyncio.timeout(_ASKING_SECONDS):
            await attempt.ask("ping")
    except TimeoutError:
        return False
    return True


async def _borrow(attempt: DialAttempt) -> BorrowedStream:
    """Borrows the stream from its keeper, and asks again and again while it is lent."""

    def note_lent(lent: Lent) -> None:
        attempt.sharing.note_lent(attempt.rail, lent)
        patience.reschedule(asyncio.get_running_loop().time() + _WISH_SECONDS)

    while True:
        wish = await attempt.sharing.wish_for(attempt.rail)
        place = await asyncio.to_thread(places.find, attempt.rail.url.place)
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(None) as patience:
                return await borrow(place, wish, note_lent)


async def _have_peer_listen(attempt: DialAttempt, stream: BorrowedStream) -> None:
    """Has the peer open its end. It cannot tell alike streams apart, so it must open as many."""
    alike, ends = set(), stream.place.ends
    for url in attempt.siblings:
        with contextlib.suppress(OSError):
            if url.kind == "tb":
                place = await asyncio.to_thread(places.find, url.place)
                alike |= {place.path} if place.ends == ends else set()
    fields = {"rail": attempt.rail.id, "alike": len(alike), **ends._asdict()}
    reply = await attempt.ask(TOPIC, opening=stream.opening, **fields)
    if reply.get("is_lent"):
        raise Lent("lent to another connection at the peer")
    if isinstance(openings := reply.get("openings"), list):
        for opening in openings:
            stream.meet(str(opening), is_certain=len(openings) == 1)


async def answer(
    acceptors: Sequence[Acceptor],
    hopids: list[object],
    controllers: list[object],
    alike: int,
    opening: str,
    wish: Fields,
) -> Fields:
    """Returns once the other end of the peer's stream is open."""
    for acceptor in streams_of(acceptors):
        with contextlib.suppress(OSError):
            acceptor.place = await asyncio.to_thread(places.find, acceptor.url.place)
    matches = [a for a in streams_of(acceptors) if a.place.ends.may_lead_to(hopids, controllers)]
    is_certain = len(matches) == 1
    troubles = await asyncio.gather(
        *(a.expect(wish if is_certain else None, is_certain=is_certain) for a in matches)
    )
    failures = [trouble for trouble in troubles if trouble and not isinstance(trouble, Lent)]
    # No write of the peer's can harm a stream that is unplugged or gone.
    is_in_doubt = any(failure.errno not in (errno.ENXIO, errno.ENOENT) for failure in failures)
    if (opened := len(matches) - len(failures)) < max(alike, 1) or is_in_doubt:
        causes = "".join(f"; {text}" for text in dict.fromkeys(map(explain, failures)))
        raise ConnectionError(
            f"the peer listens on {opened} of the {max(alike, opened + 1)} streams that may be "
            f"this one, so nothing was written{causes}"
        )
    openings = [acceptor.meet(opening, is_certain=is_certain) for acceptor in matches]
    return {"is_lent": is_certain and bool(troubles[0]), "openings": openings}


def streams_of(acceptors: Sequence[Acceptor]) -> list[StreamAcceptor]:
    return [acceptor for acceptor in acceptors if isinstance(acceptor, StreamAcceptor)]


def unpairable(acceptors: Sequence[Acceptor]) -> list[RailUrl]:
    """The streams that configfs does not know, so that no search finds them."""
    return [a.url for a in streams_of(acceptors) if not a.place.ends.controllers]


async def listen(url: RailUrl, owner: AcceptorOwner) -> Acceptor:
    """Returns an acceptor that opens its stream when a peer asks, or at once if none could ask."""
    acceptor = StreamAcceptor(url, await asyncio.to_thread(places.find, url.place), owner)
    try:
        if url.switch("peer_open", not owner.can_be_asked):
            await acceptor.stay()
    except BaseException:
        acceptor.close()
        raise
    return acceptor
