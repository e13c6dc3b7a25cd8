"""Reading a file or a tree in batches. All of this blocks, and so runs on threads."""

import errno
import os
import stat
from collections.abc import Iterator
from pathlib import Path

from aiotbrdma.files._pieces import BATCH_BYTES, BATCH_PIECES, STAGING_PREFIX, Piece, confined


class Source:
    """Links are followed, and what they lead to is copied. With a `root`, only within that."""

    def __init__(self, path: Path, root: Path | None) -> None:
        self._path, self._root = path, root

    def _walk(
        self, parts: list[str], above: frozenset[tuple[int, int]]
    ) -> Iterator[tuple[list[str], os.stat_result]]:
        path = self._path.joinpath(*parts)
        status = (confined(self._root, path) if self._root else path).stat()
        identity = status.st_dev, status.st_ino
        if identity in above:
            raise OSError(errno.ELOOP, "it is a link to a directory above it", str(path))
        if not stat.S_ISDIR(status.st_mode) and not stat.S_ISREG(status.st_mode):
            raise OSError(errno.EINVAL, "only files and directories can be copied", str(path))
        yield parts, status
        if stat.S_ISDIR(status.st_mode):
            with os.scandir(path) as entries:
                for entry in entries:
                    if not entry.name.startswith(STAGING_PREFIX):
                        yield from self._walk([*parts, entry.name], above | {identity})

    def survey(self) -> tuple[int, int]:
        """Counts the files and their bytes, and so finds what cannot be copied before any is."""
        files = nbytes = 0
        for _, status in self._walk([], frozenset()):
            files += stat.S_ISREG(status.st_mode)
            nbytes += status.st_size * stat.S_ISREG(status.st_mode)
        return files, nbytes

    def batches(self) -> Iterator[list[Piece]]:
        batch: list[Piece] = []
        room = BATCH_BYTES
        for parts, status in self._walk([], frozenset()):
            is_directory = stat.S_ISDIR(status.st_mode)
            size = 0 if is_directory else status.st_size
            for offset in range(0, max(size, 1), BATCH_BYTES):
                nbytes = min(size - offset, BATCH_BYTES)
                if nbytes > room or len(batch) == BATCH_PIECES:
                    yield batch
                    batch, room = [], BATCH_BYTES
                batch.append(
                    Piece(
                        parts,
                        is_directory,
                        status.st_mode & 0o777,
                        status.st_mtime_ns,
                        size,
                        offset,
                        nbytes,
                    )
                )
                room -= nbytes
        yield batch

    def read(self, batch: list[Piece], buffer: memoryview) -> None:
        for piece in batch:
            if piece.nbytes:
                self._read_piece(piece, buffer[: piece.nbytes])
            buffer = buffer[piece.nbytes :]

    def _read_piece(self, piece: Piece, buffer: memoryview) -> None:
        path = self._path.joinpath(*piece.parts)
        fd = os.open(path, os.O_RDONLY | os.O_NONBLOCK | os.O_NOCTTY)
        try:
            if self._root:  # a link may have been put in its place since the walk
                confined(self._root, Path(f"/proc/self/fd/{fd}"))
            count, status = os.preadv(fd, [buffer], piece.offset), os.fstat(fd)
        finally:
            os.close(fd)
        if (count, status.st_size, status.st_mtime_ns) != (
            piece.nbytes,
            piece.size,
            piece.mtime_ns,
        ):
            raise OSError(errno.ESTALE, "it changed while it was copied; copy again", str(path))
