"""The two ends of a handshake on a stream."""

import asyncio
import contextlib
import secrets

from aiotbrdma._engine.native import Handle
from aiotbrdma._engine.rails import RailMaker
from aiotbrdma._rails.streams.borrowing import BorrowedStream
from aiotbrdma._rails.streams.packets import HELLO, HELLO_BACK, REPLY, REQUEST, Packet
from aiotbrdma._rails.url import RailUrl
from aiotbrdma._rails.wire import MessageWire, Refusal

# A stream that stays silent gets these few repeats, and then nothing more.
_REPEAT_AFTER = (0.15, 0.3, 0.6, 1.2, 2.4)
# The engine takes the stream over after the reply, so that one cannot be asked for again.
_REPLY_COPIES = 3
_RING_FRAMES = range(32, 4097)


class _StreamWire(MessageWire):
    is_lossy = True

    @property
    def is_private(self) -> bool:
        return True

    def __init__(self, stream: BorrowedStream, url: RailUrl, attempt: bytes, step: int) -> None:
        self.url, self.attempt, self._stream = url, attempt, stream
        self._ring_frames = stream.place.ring_frames
        self._next_step = step
        self._sent: Packet | None = None

    def send(self, data: bytes) -> None:
        self._sent = Packet(self.attempt, self._next_step, data)
        for _ in range(_REPLY_COPIES if self._next_step == REPLY else 1):
            self._repeat()
        self._next_step += 2

    def _repeat(self) -> None:
        if self._sent:
            self._stream.send(self._sent)

    def describe(self, maker: RailMaker) -> str:
        return f"{self._stream.place.ring_frames} {self._stream.opening}"

    def learn(self, description: str) -> None:
        """Takes the size of the peer's ring, since what is in flight must fit both ends'."""
        frames, _, opening = description.partition(" ")
        if frames not in map(str, _RING_FRAMES):
            raise Refusal("the peer does not offer a tb rail there")
        self._ring_frames = min(self._ring_frames, int(frames))
        self._stream.partner = opening[:32]

    def make_rail(self, maker: RailMaker) -> Handle:
        rail = self._stream.make_rail(maker, self._ring_frames)
        self.lender = self._stream.lender
        return rail

    def close(self) -> None:
        if self.lender:
            self.lender.close()


class DialledWire(_StreamWire):
    """Repeats its message until it is answered."""

    def __init__(self, stream: BorrowedStream, url: RailUrl) -> None:
        super().__init__(stream, url, secrets.token_bytes(8), HELLO)

    async def next_message(self) -> bytes:
        for patience in _REPEAT_AFTER:
            if patience != _REPEAT_AFTER[0]:
                self._repeat()
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(patience):
                    return await self._reply()
        raise TimeoutError("nothing answers on the stream; do both ends have the same HopIDs?")

    async def _reply(self) -> bytes:
        step = self._next_step - 1
        while True:
            for packet in await self._stream.receive(exactly=step == REPLY):
                if packet[:2] == (self.attempt, step):
                    return packet.body

    def close(self) -> None:
        super().close()
        self._stream.close()


class AcceptedWire(_StreamWire):
    """Writes only in answer to a packet."""

    def __init__(self, stream: BorrowedStream, url: RailUrl, attempt: bytes) -> None:
        super().__init__(stream, url, attempt, HELLO_BACK)
        self._messages: asyncio.Queue[bytes] = asyncio.Queue()
        self._awaited_step = HELLO

    def take(self, packet: Packet) -> None:
        if packet.step == self._awaited_step <= REQUEST:
            self._awaited_step += 2
            self._messages.put_nowait(packet.body)
        elif packet.step == self._next_step - 3:
            self._repeat()

    async def next_message(self) -> bytes:
        return await self._messages.get()
