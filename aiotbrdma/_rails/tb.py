"""tb:// rails, on USB4STREAM devices.

Writing to a stream that the peer has not opened can hang the cable. So a dialler first asks over
another rail, unless the user vouches with ?peer_open=1; and a listener only ever answers.
"""

import asyncio
import contextlib
import errno
import logging
from collections.abc import Callable, Sequence
from typing import Any

from aiotbrdma._errors import explain
from aiotbrdma._rails.packets import HELLO, AcceptedWire, DialledWire, Scanner
from aiotbrdma._rails.rail import DialAttempt
from aiotbrdma._rails.stream_device import Device, Place
from aiotbrdma._rails.url import RailUrl
from aiotbrdma._rails.wire import Acceptor, AcceptorOwner, FinalRefusal, Refusal, Wire

logger = logging.getLogger("aiotbrdma")

QUESTION = {"rail": str, "hopids": list, "controllers": list, "count": int, "reopen": bool}
# The engine gives a stream back within its half second of goodbyes.
_RETURN_SECONDS = 1.0
# Our close makes the peer close and reopen too.
_PEERS_REOPENING_SECONDS = 1.5


def stands_alone(url: RailUrl) -> bool:
    return url.switch("peer_open", False)


async def dial(attempt: DialAttempt) -> Wire:
    rail, was_up = attempt.rail, attempt.rail.attached_at is not None
    device = attempt.devices.get(rail.url.place)
    if stands_alone(rail.url) and (was_up or rail.has_spoken):
        raise FinalRefusal(
            "a rail with ?peer_open=1 is not redialled" if was_up else rail.stats().detail
        )
    if was_up:
        await attempt.ask("ping")
        rail.check_still_down()
        rail.detach()
    await device.until_returned(_RETURN_SECONDS)
    if device.is_lent or device.is_claimed or (device.on_bytes and stands_alone(rail.url)):
        raise ConnectionError("this endpoint already uses the stream")
    device.is_claimed = True
    try:
        await (
            _open_on_trust(device) if stands_alone(rail.url) else _open_and_confirm(device, attempt)
        )
    except BaseException:
        device.is_claimed = False
        raise
    return DialledWire(device, rail.url)


async def _open_on_trust(device: Device) -> None:
    await device.open()
    device.drain()
    if not device.is_open:  # an earlier run's end-of-file has spoiled the descriptor
        await device.open()
    if device.openings > 1:
        await asyncio.sleep(_PEERS_REOPENING_SECONDS)
        device.drain()


async def _open_and_confirm(device: Device, attempt: DialAttempt) -> None:
    # Confirmed, and yet silent: the cable was replugged unnoticed, and both descriptors are dead.
    reopen = attempt.rail.silent_handshakes == 1
    if reopen:
        device.start_closing(OSError(errno.ETIMEDOUT, "nothing answers on the stream"))
    await attempt.ask("ping")  # opens nothing before there is a peer
    await device.open()
    device.drain()
    epoch = (device.openings, device.hang_ups)
    siblings = {attempt.devices.get(url.place) for url in attempt.siblings if url.kind == "tb"}
    await asyncio.gather(*(sibling.open() for sibling in siblings), return_exceptions=True)
    alike = sum(d.is_open and d.place[1:] == device.place[1:] for d in siblings)
    hopids, controllers = device.place[1:]
    await attempt.ask(
        "tb",
        rail=attempt.rail.id,
        hopids=hopids,
        controllers=controllers,
        count=alike,
        reopen=reopen,
    )
    device.drain()
    if not device.is_open or epoch != (device.openings, device.hang_ups):
        raise ConnectionResetError("the peer has closed the stream")


def _are_ends(ours: Sequence[object], theirs: list[object]) -> bool:
    return not ours or not theirs or list(ours) == theirs[::-1]


async def answer(
    acceptors: Sequence[Acceptor], drop_rail: Callable[[str], None], **asked: Any
) -> None:
    """Raises unless the other end of the peer's stream is open here.

    Where configfs cannot tell streams apart, at least as many must be open here as there.
    """

    def may_be_other_end(device: Device) -> bool:
        _, hopids, controllers = device.place
        return _are_ends(hopids, asked["hopids"]) and _are_ends(controllers, asked["controllers"])

    drop_rail(asked["rail"])
    devices = [acceptor.device for acceptor in _of_streams(acceptors)]
    for device in devices:
        if (
            not (device.is_lent or device.is_claimed)
            and device.is_open
            and may_be_other_end(device)
        ):
            device.pass_bytes_on()  # which notices a hang-up or an unplug
            if asked["reopen"]:
                device.start_closing(OSError(errno.ETIMEDOUT, "nothing answers on the stream"))
        with contextlib.suppress(OSError):
            await device.open()
    ready = [d for d in devices if d.is_open and may_be_other_end(d)]
    if len(ready) < max(asked["count"], 1):
        failures = "".join(f"; {explain(d.failure)}" for d in devices if d.failure)
        raise ConnectionError(
            f"the peer listens on {len(ready)} of the {asked['count']} streams that may be this "
            f"one, so nothing was written{failures}"
        )
    for device in ready:
        device.expect_bytes()


class _StreamAcceptor:
    def __init__(self, url: RailUrl, device: Device, owner: AcceptorOwner) -> None:
        self.url = url
        self.device = device
        self._owner = owner
        self._scanner = Scanner()
        self._wire: AcceptedWire | None = None
        device.on_bytes = self._take

    def _take(self, data: bytes) -> None:
        for packet in self._scanner.feed(data)[-1:]:
            if packet.step == HELLO and (not self._wire or self._wire.attempt != packet.attempt):
                if self._wire:
                    self._wire.is_superseded = True
                self._wire = AcceptedWire(self.device, self.url, packet.attempt)
                self._owner.greet(self._wire)
            if self._wire and self._wire.attempt == packet.attempt and not self._wire.is_closed:
                self._wire.take(packet)

    def close(self) -> None:
        if self.device.on_bytes == self._take:
            self.device.on_bytes = None


def _of_streams(acceptors: Sequence[Acceptor]) -> list[_StreamAcceptor]:
    return [acceptor for acceptor in acceptors if isinstance(acceptor, _StreamAcceptor)]


def places_of(acceptors: Sequence[Acceptor]) -> list[Place]:
    return [acceptor.device.place for acceptor in _of_streams(acceptors)]


def unpairable(acceptors: Sequence[Acceptor]) -> list[RailUrl]:
    """The streams that configfs does not know, so that no search finds them."""
    return [each.url for each in _of_streams(acceptors) if not each.device.place.controllers]


async def listen(url: RailUrl, owner: AcceptorOwner) -> Acceptor:
    device = owner.devices.get(url.place)
    if device.on_bytes:
        raise Refusal(errno.EBUSY, "this endpoint already uses the stream")
    try:
        await device.open()
    except OSError as error:
        if error.errno != errno.ENXIO:
            raise
        logger.warning("%s is not open yet: %s", url, explain(error))
    return _StreamAcceptor(url, device, owner)
