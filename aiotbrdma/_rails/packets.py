"""The handshake on a stream, which may lose or damage a message, and may hold an earlier run's."""

import asyncio
import secrets
import struct
import zlib
from typing import NamedTuple

from aiotbrdma._engine.native import Handle
from aiotbrdma._engine.rails import RailMaker
from aiotbrdma._rails.stream_device import READ_BYTES, Device
from aiotbrdma._rails.url import RailUrl
from aiotbrdma._rails.wire import MessageWire

_MARKER = b"\x89TBRPKT\n"
_HEADER = struct.Struct("<8s8sBHII")  # marker, attempt, step, length, CRC of body, CRC of header
HELLO, HELLO_BACK, REQUEST, VERDICT = range(4)
# A stream that stays silent gets these few repeats, and then nothing more.
_REPEAT_AFTER = (0.15, 0.3, 0.6, 1.2, 2.4)
_POLL_PAUSE = 0.001
# The engine takes the stream over after the verdict, so that one cannot be asked for again.
_VERDICT_COPIES = 3


class Packet(NamedTuple):
    attempt: bytes
    step: int
    body: bytes

    def encode(self) -> bytes:
        fields = (_MARKER, self.attempt, self.step, len(self.body), zlib.crc32(self.body))
        header = _HEADER.pack(*fields, 0)[:-4]
        return header + zlib.crc32(header).to_bytes(4, "little") + self.body


class Scanner:
    """Finds the intact packets in any bytes. It keeps at most one packet's worth."""

    def __init__(self) -> None:
        self._bytes = b""
        self.shortfall = _HEADER.size

    def feed(self, data: bytes) -> list[Packet]:
        packets: list[Packet] = []
        data, at = self._bytes + data, 0
        while (start := data.find(_MARKER, at)) >= 0:
            end = start + _HEADER.size
            if end <= len(data):
                _, attempt, step, length, body_crc, crc = _HEADER.unpack_from(data, start)
                is_header = crc == zlib.crc32(data[start : end - 4])
                end += length * is_header
            if end > len(data):
                self._bytes, self.shortfall = data[start:], end - len(data)
                return packets
            body = data[start + _HEADER.size : end]
            is_intact = is_header and zlib.crc32(body) == body_crc
            packets += [Packet(attempt, step, body)] * is_intact
            at = end if is_header else start + 1
        self._bytes, self.shortfall = data[max(at, len(data) - len(_MARKER) + 1) :], _HEADER.size
        return packets


class _StreamWire(MessageWire):
    is_lossy = True

    def __init__(self, device: Device, url: RailUrl, attempt: bytes, step: int) -> None:
        self.url = url
        self.attempt = attempt
        self.is_closed = False
        self._device = device
        self._next_step = step
        self._sent = b""

    def send(self, data: bytes) -> None:
        self._sent = Packet(self.attempt, self._next_step, data).encode()
        for _ in range(_VERDICT_COPIES if self._next_step == VERDICT else 1):
            self._device.write(self._sent)
        self._next_step += 2

    def make_rail(self, maker: RailMaker) -> Handle:
        return self._device.make_rail(maker)

    def close(self) -> None:
        self.is_closed = True


class DialledWire(_StreamWire):
    """Repeats its message until it is answered. The device must be claimed for it."""

    def __init__(self, device: Device, url: RailUrl) -> None:
        super().__init__(device, url, secrets.token_bytes(8), HELLO)
        self._scanner = Scanner()

    async def next_message(self) -> bytes:
        clock, step = asyncio.get_running_loop().time, self._next_step - 1
        for patience in _REPEAT_AFTER:
            deadline = clock() + patience
            if patience != _REPEAT_AFTER[0]:
                self._device.write(self._sent)
            while clock() < deadline:
                # What follows the verdict is the engine's.
                data = self._device.read(self._scanner.shortfall if step == VERDICT else READ_BYTES)
                for packet in self._scanner.feed(data):
                    if (packet.attempt, packet.step) == (self.attempt, step):
                        return packet.body
                await asyncio.sleep(0 if data else _POLL_PAUSE)
        raise TimeoutError("nothing answers on the stream; do both ends have the same HopIDs?")

    def close(self) -> None:
        self._device.is_claimed = False


class AcceptedWire(_StreamWire):
    """Writes only in answer to a packet, which shows that the peer has the stream open."""

    def __init__(self, device: Device, url: RailUrl, attempt: bytes) -> None:
        super().__init__(device, url, attempt, HELLO_BACK)
        self._messages: asyncio.Queue[bytes] = asyncio.Queue()
        self._awaited_step = HELLO
        self._epoch = (device.openings, device.hang_ups)
        self.is_superseded = False

    def take(self, packet: Packet) -> None:
        if packet.step == self._awaited_step <= REQUEST:
            self._awaited_step += 2
            self._messages.put_nowait(packet.body)
        elif packet.step == self._next_step - 3 and not self._device.is_lent:
            self._device.write(self._sent)

    async def next_message(self) -> bytes:
        return await self._messages.get()

    def send(self, data: bytes) -> None:
        device = self._device
        if self.is_superseded or self._epoch != (device.openings, device.hang_ups):
            raise ConnectionResetError("the peer has given this handshake up")
        super().send(data)
