"""The unit of a copy: a directory, a link, or a piece of a file."""

import enum
import errno
import os
from collections.abc import Iterator
from typing import NamedTuple

from aiotbrdma._errors import printable

PIECE_BYTES = 1 << 20
BATCH_BYTES = 4 << 20
BATCH_PIECES = 256
STAGING_PREFIX = ".aiotbrdma-partial-"


class Kind(enum.StrEnum):
    DIRECTORY = enum.auto()
    LINK = enum.auto()
    DATA = enum.auto()
    HOLE = enum.auto()
    # The file could not be read after all, and what has come of it is void.
    FAILED = enum.auto()


class Piece(NamedTuple):
    # Within the tree. Empty for the tree, or the lone file, itself.
    parts: tuple[str, ...]
    kind: Kind
    mode: int = 0
    mtime_ns: int = 0
    size: int = 0
    offset: int = 0
    length: int = 0
    # The digest of data, or where a link leads.
    text: str = ""

    @property
    def nbytes(self) -> int:
        """What travels."""
        return self.length if self.kind is Kind.DATA else 0


def signature_of(status: os.stat_result) -> tuple[int, ...]:
    """It changes whenever the file is written or replaced, even if its time is set back."""
    return status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns


def data_extents(fd: int, start: int, end: int) -> Iterator[tuple[int, int]]:
    """What lies between them is holes."""
    while start < end:
        try:
            start = os.lseek(fd, start, os.SEEK_DATA)
        except OSError as error:
            if error.errno != errno.ENXIO:
                raise
            return
        hole = min(os.lseek(fd, start, os.SEEK_HOLE), end)
        if start < hole:
            yield start, hole
        start = max(hole, start + 1)


def stays_inside(link: str, depth: int) -> bool:
    """Whether a link so many directories deep leads into the tree, whatever other links do."""
    parts = [part for part in link.split("/") if part not in ("", ".")]
    ups = parts.count("..")
    is_plain = link and not link.startswith("/") and "\0" not in link
    return bool(is_plain) and ups <= depth and parts[:ups] == [".."] * ups


def checked_batch(entries: object) -> list[Piece]:
    """A peer's pieces, none of which can lead outside the tree."""
    if not isinstance(entries, list) or len(entries) > BATCH_PIECES:
        raise ValueError("the peer's list of files is malformed")
    batch = [_checked_piece(entry) for entry in entries]
    if sum(piece.nbytes for piece in batch) > BATCH_BYTES:
        raise ValueError("the peer's list of files is malformed")
    return batch


def check_name(name: object) -> None:
    if not isinstance(name, str) or name in ("", ".", "..") or {"/", "\0"} & set(name):
        raise ValueError(f"the peer sent the forbidden name {printable(repr(name))}")
    if name.startswith(STAGING_PREFIX):
        raise ValueError(f"names that begin with {STAGING_PREFIX} are kept for half-done copies")


def _checked_piece(entry: object) -> Piece:
    match entry:
        case [
            list(parts),
            str(kind),
            int(mode),
            int(time),
            int(size),
            int(at),
            int(length),
            str(text),
        ] if abs(time) < 2**63 and 0 <= at <= at + length <= size < 2**63:
            for part in parts:
                check_name(part)
            if kind == Kind.LINK and not stays_inside(text, len(parts) - 1):
                raise ValueError(f"the peer sent the forbidden link {printable(repr(text))}")
            return Piece(tuple(parts), Kind(kind), mode, time, size, at, length, text)
    raise ValueError("the peer's list of files is malformed")
