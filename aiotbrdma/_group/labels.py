"""The text by which ranks see that they have made the same call, on the same group."""

import zlib
from typing import NamedTuple

from aiotbrdma._engine.group import LABEL_BYTES, SHAPE_BYTES
from aiotbrdma._errors import printable

# A label holds the call, the members and the shape. Each may be cut short, and has a checksum.
_CHECK_BYTES = 8
_SHAPE_START = LABEL_BYTES - SHAPE_BYTES
_MEMBERS_START = _SHAPE_START - _CHECK_BYTES


def _field(text: str, nbytes: int) -> bytes:
    data, room = text.encode(), nbytes - _CHECK_BYTES
    return data[:room].ljust(room) + b"%08x" % zlib.crc32(data)


def _text_of(field: bytes) -> str:
    return printable(field[:-_CHECK_BYTES].decode(errors="replace").rstrip(" \0"))


def label_of(call: str, members: tuple[int, ...], shape: str) -> bytes:
    """No shape, as of a flat array, agrees with any."""
    end = _field(shape, SHAPE_BYTES) if shape else bytes(SHAPE_BYTES)
    return _field(call, _MEMBERS_START) + _field(repr(members), _CHECK_BYTES) + end


class Label(NamedTuple):
    call: str
    members: bytes
    shape: str


def read(label: bytes) -> Label:
    call, members = label[:_MEMBERS_START], label[_MEMBERS_START:_SHAPE_START]
    return Label(_text_of(call), members, _text_of(label[_SHAPE_START:]))


def odd_and_usual(labels: list[bytes]) -> tuple[int, int]:
    """Of labels that disagree: a rank that differs from most, and one of those."""
    parts = [label[:_SHAPE_START] for label in labels]
    if len(set(parts)) == 1:
        parts = [label[_SHAPE_START:] for label in labels]
    told = [part for part in parts if any(part)]
    usual = max(told, key=told.count)
    return parts.index(next(part for part in told if part != usual)), parts.index(usual)
