"""A peer that has the secret, and writes frames by hand. It follows docs/protocol.md."""

import asyncio
import contextlib
import hashlib
import hmac
import json
import secrets
import struct
from urllib.parse import urlsplit

from support import SECRET

MAGIC = b"\x89TBRDMA\n"
ACK, ROWS, WRITE, READ, FETCH_ADD, MESSAGE, CREDIT = 1, 6, 16, 17, 18, 20, 24
CHARGED, HAS_ROWS = 8, 32
HELD = 67
_FRAME = struct.Struct("<HBBBBHIIQQQQI")


def _table_entry(byte):
    for _ in range(8):
        byte = byte >> 1 ^ (0x82F63B78 if byte & 1 else 0)
    return byte


_TABLE = [_table_entry(byte) for byte in range(256)]


def crc32c(data, crc=0):
    crc ^= 0xFFFFFFFF
    for byte in data:
        crc = _TABLE[(crc ^ byte) & 0xFF] ^ crc >> 8
    return crc ^ 0xFFFFFFFF


def message(body, version=3):
    return MAGIC + struct.pack("<HH", version, len(body)) + body


def key_of(region):
    return int.from_bytes(region.token[10:18], "little")


@contextlib.asynccontextmanager
async def intrude(url):
    address = urlsplit(url)
    reader, writer = await asyncio.open_connection(address.hostname, address.port)
    try:
        yield Intruder(reader, writer)
    finally:
        writer.transport.abort()
        with contextlib.suppress(OSError):
            await writer.wait_closed()


class Intruder:
    def __init__(self, reader, writer):
        self.reader, self.writer = reader, writer
        self.sequence = 0
        self._transcript = message(b"")

    def _derive(self, label, secret):
        key = hmac.digest(hashlib.sha256(self._transcript).digest(), secret.encode(), "sha256")
        return hmac.digest(key, b"aiotbrdma " + label + b"\1", "sha256")

    def _note(self, body):
        self._transcript += struct.pack("<H", len(body)) + body
        return body

    async def _receive(self):
        header = await self.reader.readexactly(12)
        return await self.reader.readexactly(int.from_bytes(header[10:], "little"))

    async def shake_hands(self, secret=SECRET, **fields):
        """Returns the reply, or None if the proof was refused."""
        self.writer.write(message(self._note(secrets.token_bytes(48))))
        self._note(await self._receive())
        request = {
            "name": "intruder",
            "connection": secrets.token_hex(16),
            "rail": secrets.token_hex(16),
            "is_initiator": True,
            "is_first": True,
            "encrypt": False,
            "checksum": False,
        }
        text = self._note(json.dumps(request | fields).encode())
        self.writer.write(message(self._derive(b"dialler proof", secret) + text))
        if not (answer := await self._receive()):
            return None
        self._note(answer[32:])
        assert answer[:32] == self._derive(b"listener proof", secret)
        self._salt = int.from_bytes(self._derive(b"dialler salt", secret)[:4], "little")
        return json.loads(answer[32:])

    def send(
        self,
        kind,
        payload=b"",
        *,
        key=0,
        offset=0,
        size=0,
        lane=0,
        flags=0,
        after=0,
        skip=0,
        length=None,
    ):
        self.sequence += 1 + skip
        length = len(payload) if length is None else length
        fields = (kind, flags, 0, 0, after, length, lane, self.sequence, key, offset, size, 0)
        header = _FRAME.pack(0xA7B5, *fields)
        self.writer.write(header + struct.pack("<I", crc32c(header, self._salt)) + payload)

    async def status_of(self, *frame, **fields):
        self.send(*frame, **fields)
        while True:
            header = _FRAME.unpack_from(await self.reader.readexactly(_FRAME.size + 4))
            payload = await self.reader.readexactly(header[6])
            if header[1] == ACK:
                return payload[18]

    async def is_dropped(self):
        with contextlib.suppress(ConnectionError):
            while await asyncio.wait_for(self.reader.read(1 << 20), 20):
                pass
        return True
