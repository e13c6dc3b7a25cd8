"""The two ends of a handshake on a stream."""

import asyncio
import contextlib
import secrets

from aiotbrdma._engine.native import Handle
from aiotbrdma._engine.rails import RailMaker
from aiotbrdma._rails.packets import HELLO, HELLO_BACK, REQUEST, VERDICT, Packet
from aiotbrdma._rails.stream import Stream
from aiotbrdma._rails.stream_life import ID_BYTES, State
from aiotbrdma._rails.url import RailUrl
from aiotbrdma._rails.wire import MessageWire, Refusal

# A stream that stays silent gets these few repeats, and then nothing more.
_REPEAT_AFTER = (0.15, 0.3, 0.6, 1.2, 2.4)
# The engine takes the stream over after the verdict, so that one cannot be asked for again.
_VERDICT_COPIES = 3
_RING_FRAMES = range(32, 4097)


def smaller_ring(ours: int, description: str) -> int:
    """What is in flight must fit the rings of both ends."""
    if description not in map(str, _RING_FRAMES):
        raise Refusal("the peer does not offer a tb rail there")
    return min(ours, int(description))


class _StreamWire(MessageWire):
    is_lossy = True

    def __init__(self, stream: Stream, url: RailUrl, attempt: bytes, step: int) -> None:
        self.url = url
        self.attempt = attempt
        self.is_closed = False
        self._stream, self._opening = stream, stream.life.id
        self._ring_frames = stream.device.place.ring_frames
        self._next_step = step
        self._sent: Packet | None = None

    def send(self, data: bytes) -> None:
        self._sent = Packet(self.attempt, self._next_step, data)
        copies = _VERDICT_COPIES if self._next_step == VERDICT else 1
        self._stream.send(self._sent, self._opening, copies)
        self._next_step += 2

    def _repeat(self) -> None:
        if self._sent:
            self._stream.send(self._sent, self._opening)

    def describe(self, maker: RailMaker) -> str:
        return str(self._stream.device.place.ring_frames)

    def learn(self, description: str) -> None:
        self._ring_frames = smaller_ring(self._ring_frames, description)

    def make_rail(self, maker: RailMaker) -> Handle:
        return self._stream.lend(maker, self._opening, self._ring_frames)

    def close(self) -> None:
        self.is_closed = True


class DialledWire(_StreamWire):
    """Repeats its message until it is answered."""

    def __init__(self, stream: Stream, url: RailUrl) -> None:
        attempt = bytes.fromhex(stream.life.id) + secrets.token_bytes(ID_BYTES)
        super().__init__(stream, url, attempt, HELLO)

    def _reply(self) -> Packet | None:
        reply = self._stream.reply
        return reply if reply and reply[:2] == (self.attempt, self._next_step - 1) else None

    async def next_message(self) -> bytes:
        stream = self._stream
        for patience in _REPEAT_AFTER:
            if patience != _REPEAT_AFTER[0]:
                self._repeat()
            await stream.until(
                lambda: self._reply() or stream.life.state is not State.CONFIRMED, patience
            )
            stream.check_confirmed(self._opening)
            if reply := self._reply():
                return reply.body
        with stream.changing() as life:
            stream.check_confirmed(self._opening)
            life.note_silence()
        raise TimeoutError("nothing answers on the stream; do both ends have the same HopIDs?")


class AcceptedWire(_StreamWire):
    """Writes only in answer to a packet."""

    def __init__(self, stream: Stream, url: RailUrl, attempt: bytes) -> None:
        super().__init__(stream, url, attempt, HELLO_BACK)
        self._messages: asyncio.Queue[bytes] = asyncio.Queue()
        self._awaited_step = HELLO

    def supersede(self) -> None:
        self._opening = ""

    def take(self, packet: Packet) -> None:
        if packet.step == self._awaited_step <= REQUEST:
            self._awaited_step += 2
            self._messages.put_nowait(packet.body)
        elif packet.step == self._next_step - 3:
            with contextlib.suppress(OSError):
                self._repeat()

    async def next_message(self) -> bytes:
        return await self._messages.get()
