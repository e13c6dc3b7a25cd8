"""The packets of a handshake on a stream, which may lose or damage them, and may hold old ones."""

import struct
import zlib
from typing import NamedTuple

_MARKER = b"\x89TBRPKT\n"
_HEADER = struct.Struct("<8s8sBHII")  # marker, attempt, step, length, CRC of body, CRC of header
HELLO, HELLO_BACK, REQUEST, REPLY = range(4)


class Packet(NamedTuple):
    # Random, and new for each handshake.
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
                end += length if is_header else 0
            if end > len(data):
                self._bytes, self.shortfall = data[start:], end - len(data)
                return packets
            body = data[start + _HEADER.size : end]
            if is_header and zlib.crc32(body) == body_crc:
                packets.append(Packet(attempt, step, body))
            at = end if is_header else start + 1
        self._bytes, self.shortfall = data[max(at, len(data) - len(_MARKER) + 1) :], _HEADER.size
        return packets
