"""tb:// rails, on USB4STREAM devices.

Writing to a stream that the peer has not opened can hang the cable. So a dialler first asks over
another rail, unless the user vouches with ?peer_open=1; and a listener only ever answers.
"""

import asyncio
import errno
import logging
from collections.abc import Sequence

from aiotbrdma._errors import explain
from aiotbrdma._rails.packets import HELLO, Packet
from aiotbrdma._rails.rail import DialAttempt
from aiotbrdma._rails.stream import Stream
from aiotbrdma._rails.stream_life import State
from aiotbrdma._rails.stream_wires import AcceptedWire, DialledWire
from aiotbrdma._rails.url import RailUrl
from aiotbrdma._rails.wire import Acceptor, AcceptorOwner, FinalRefusal, Refusal, Wire

logger = logging.getLogger("aiotbrdma")

# How long a rail that is vouched for waits for one that could ask.
_ASKING_SECONDS = 1.0
_REOPENING_SECONDS = 5.0


def stands_alone(url: RailUrl) -> bool:
    return url.switch("peer_open", False)


async def dial(attempt: DialAttempt) -> Wire:
    rail, was_up = attempt.rail, attempt.rail.attached_at is not None
    if stands_alone(rail.url):
        has_company = any(url.kind != "tb" for url in attempt.siblings)
        if not was_up and not rail.has_spoken and not (has_company and await _can_ask(attempt)):
            return DialledWire(await attempt.streams.open_on_trust(rail), rail.url)
        if not has_company:
            raise FinalRefusal(
                "a rail with ?peer_open=1 is not redialled" if was_up else rail.stats().detail
            )
    await attempt.ask("ping")  # nothing is opened before there is a peer
    if was_up:
        rail.check_still_down()
        rail.detach()
    return DialledWire(await attempt.streams.open_and_confirm(rail), rail.url)


async def _can_ask(attempt: DialAttempt) -> bool:
    try:
        async with asyncio.timeout(_ASKING_SECONDS):
            await attempt.ask("ping")
    except TimeoutError:
        return False
    return True


class _StreamAcceptor:
    def __init__(self, url: RailUrl, stream: Stream, owner: AcceptorOwner) -> None:
        self.url = url
        self.stream = stream
        self._owner = owner
        self._wire: AcceptedWire | None = None
        stream.on_packet = self._take

    def _take(self, packet: Packet) -> None:
        if packet.step == HELLO and (not self._wire or self._wire.attempt != packet.attempt):
            if self._wire:
                self._wire.supersede()
            self._wire = AcceptedWire(self.stream, self.url, packet.attempt)
            self._owner.greet(self._wire)
        if self._wire and self._wire.attempt == packet.attempt and not self._wire.is_closed:
            self._wire.take(packet)

    async def open_first(self) -> None:
        stream = self.stream
        await stream.settled()
        if stream.life.state is State.CLOSED:
            await asyncio.sleep(max(stream.life.opens_at - stream.clock(), 0))
            await asyncio.to_thread(stream.device.check_unused)
        with stream.changing() as life:
            if life.state is State.CLOSED:
                stream.open(life)
            life.opens_first = True
        await stream.opened()
        if life.is_readable or life.state is State.LENT:
            return
        if life.failure.errno == errno.ECONNRESET:  # an earlier run's CLOSE was in it
            await stream.until(lambda: life.is_readable, _REOPENING_SECONDS)
        elif life.failure.errno == errno.ENXIO:
            logger.warning("%s is not open yet: %s", self.url, explain(life.failure))
        else:
            raise OSError(life.failure.errno, life.failure.strerror)

    def close(self) -> None:
        if self.stream.on_packet == self._take:
            self.stream.on_packet = None
            with self.stream.changing() as life:
                life.opens_first = False


def _of_streams(acceptors: Sequence[Acceptor]) -> list[_StreamAcceptor]:
    return [acceptor for acceptor in acceptors if isinstance(acceptor, _StreamAcceptor)]


def streams_of(acceptors: Sequence[Acceptor]) -> list[Stream]:
    return [acceptor.stream for acceptor in _of_streams(acceptors)]


def unpairable(acceptors: Sequence[Acceptor]) -> list[RailUrl]:
    """The streams that configfs does not know, so that no search finds them."""
    return [a.url for a in _of_streams(acceptors) if not a.stream.device.place.ends.controllers]


async def listen(url: RailUrl, owner: AcceptorOwner) -> Acceptor:
    """Opens nothing until a peer asks, unless none could."""
    stream = owner.streams.get(url.place)
    if stream.life.state is State.CLOSED:
        await asyncio.to_thread(stream.device.find)
    if stream.on_packet:
        raise Refusal(errno.EBUSY, "this endpoint already uses the stream")
    acceptor = _StreamAcceptor(url, stream, owner)
    try:
        if url.switch("peer_open", not owner.can_be_asked):
            await acceptor.open_first()
    except BaseException:
        acceptor.close()
        raise
    return acceptor
