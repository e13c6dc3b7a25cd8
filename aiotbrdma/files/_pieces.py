"""The unit of a copy: a piece of a file, or a directory."""

import os
from pathlib import Path
from typing import NamedTuple

from aiotbrdma._errors import printable

BATCH_BYTES = 4 << 20
BATCH_PIECES = 256
STAGING_PREFIX = ".aiotbrdma-partial-"


class Piece(NamedTuple):
    # Within the tree. Empty for the tree, or the lone file, itself.
    parts: list[str]
    is_directory: bool
    mode: int
    mtime_ns: int
    size: int
    offset: int
    nbytes: int


def checked_batch(entries: object) -> list[Piece]:
    """A peer's pieces, none of which can lead outside the tree."""
    if not isinstance(entries, list) or len(entries) > BATCH_PIECES:
        raise ValueError("the peer's list of files is malformed")
    batch = [_checked_piece(entry) for entry in entries]
    if sum(piece.nbytes for piece in batch) > BATCH_BYTES:
        raise ValueError("the peer's list of files is malformed")
    return batch


def _checked_piece(entry: object) -> Piece:
    match entry:
        case [list(parts), bool(), int(), int(mtime), int(size), int(offset), int(nbytes)] if (
            abs(mtime) < 2**63 and 0 <= offset <= offset + nbytes <= size < 2**63
        ):
            for part in parts:
                if not isinstance(part, str) or part in ("", ".", "..") or {"/", "\0"} & set(part):
                    raise ValueError(f"the peer sent the forbidden name {printable(repr(part))}")
            return Piece._make(entry)
    raise ValueError("the peer's list of files is malformed")


def confined(root: Path, path: Path) -> Path:
    """The path with its links resolved. `root` has none."""
    resolved = Path(os.path.realpath(path))
    if not resolved.is_relative_to(root):
        shown = os.path.relpath(path, root)
        raise PermissionError(f"{shown!r} leads outside the directory that is served")
    return resolved
