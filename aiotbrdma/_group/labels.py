"""The text by which ranks see that they have made the same call, on the same group."""

import zlib

from aiotbrdma._engine.group import LABEL_BYTES
from aiotbrdma._errors import printable

# A label ends with two checksums in hex: of the call, which may be cut short, and of the members.
_CHECK_BYTES = 8
_TEXT_BYTES = LABEL_BYTES - 2 * _CHECK_BYTES


def label_of(call: str, members: tuple[int, ...]) -> bytes:
    text = call.encode()
    checks = b"%08x%08x" % (zlib.crc32(text), zlib.crc32(repr(members).encode()))
    return text[:_TEXT_BYTES].ljust(_TEXT_BYTES) + checks


def call_of(label: bytes) -> str:
    return printable(label[: -2 * _CHECK_BYTES].decode(errors="replace").rstrip())


def are_of_one_group(label: bytes, other: bytes) -> bool:
    return label[-_CHECK_BYTES:] == other[-_CHECK_BYTES:]
