"""Reading files and trees in batches. All of this blocks, and so runs on threads."""

import contextlib
import errno
import itertools
import os
import stat
import threading
from collections.abc import Iterator
from typing import NamedTuple, TypeAlias

from xxhash import xxh3_128_hexdigest

from aiotbrdma.files._paths import Scope, Selection, stat_source
from aiotbrdma.files._pieces import (
    BATCH_BYTES,
    BATCH_PIECES,
    PIECE_BYTES,
    STAGING_PREFIX,
    Kind,
    Piece,
    data_extents,
    signature_of,
    stays_inside,
)

MAX_PROBLEMS = 1000


class Entry(NamedTuple):
    """A directory, a link, or a whole file, as the walk found it."""

    piece: Piece
    path: str = ""
    status: os.stat_result | None = None


class _Step(NamedTuple):
    parts: tuple[str, ...]
    path: str
    # The directories above it, and how many of the nearest were reached by no link.
    above: frozenset[tuple[int, int]] = frozenset()
    depth: int = -1


Batch: TypeAlias = list[tuple[Piece, Entry]]


class Source:
    """What cannot be read is noted as a problem, and the rest goes on."""

    def __init__(self, selection: Selection, scope: Scope, *, keeps_links: bool) -> None:
        self.offer, self._paths, self._contents = (
            selection.offer,
            selection.paths,
            selection.contents,
        )
        self._scope, self._keeps_links = scope, keeps_links
        # Each is an errno and a text, as it is sent.
        self.problems: list[list[int | str]] = []
        self.problem_count = self.lost_files = 0
        self._failed: set[tuple[str, ...]] = set()
        self._lock = threading.Lock()
        for failure in selection.failures:
            self._note(failure)

    def _note(self, error: OSError) -> None:
        self.problem_count += 1
        if len(self.problems) < MAX_PROBLEMS:
            self.problems.append([error.errno or errno.EIO, self._scope.describe(error)])

    def _fail(self, entry: Entry, error: OSError) -> Piece:
        with self._lock:
            if entry.piece.parts not in self._failed:
                self._failed.add(entry.piece.parts)
                self.lost_files += 1
                self._note(OSError(error.errno, error.strerror, entry.path))
        return Piece(entry.piece.parts, Kind.FAILED)

    # ---- Walking ----

    def walk(self, *, notes_problems: bool = False) -> Iterator[Entry]:
        if self.offer.several:
            yield Entry(Piece((), Kind.DIRECTORY))
        steps = [
            _Step((name,) if name else (), path, depth=0 if name in self._contents else -1)
            for name, path in reversed(self._paths.items())
        ]
        while steps:
            step = steps.pop()
            if step.parts and step.parts[-1].startswith(STAGING_PREFIX):
                continue
            try:
                entry = self._visit(step, steps)
            except OSError as error:
                if notes_problems:
                    with self._lock:
                        self._note(error)
            else:
                yield entry

    def _visit(self, step: _Step, steps: list[_Step]) -> Entry:
        parts, path, above, depth = step
        if is_link := os.path.islink(path):
            if self._keeps_links and stays_inside(text := os.readlink(path), depth):
                return Entry(Piece(parts, Kind.LINK, text=text))
            self._scope.check(path)
        status = stat_source(path)
        mode, identity = status.st_mode & 0o777, (status.st_dev, status.st_ino)
        if stat.S_ISREG(status.st_mode):
            piece = Piece(parts, Kind.DATA, mode, status.st_mtime_ns, status.st_size)
            return Entry(piece, path, status)
        if identity in above:
            advice = "; --links copies it as a link" * (not self._keeps_links)
            raise OSError(errno.ELOOP, f"it is a link to a directory above it{advice}", path)
        inner = above | {identity}, 0 if is_link else depth + 1
        names = sorted(os.listdir(path), reverse=True)
        steps += [_Step((*parts, name), os.path.join(path, name), *inner) for name in names]
        return Entry(Piece(parts, Kind.DIRECTORY, mode))

    # ---- Batches ----

    def batches(self, *, keeps_holes: bool) -> Iterator[Batch]:
        batch: Batch = []
        room = BATCH_BYTES
        for entry in self.walk(notes_problems=True):
            for piece in self._pieces(entry, keeps_holes):
                if piece.nbytes > room or len(batch) == BATCH_PIECES:
                    yield batch
                    batch, room = [], BATCH_BYTES
                batch.append((piece, entry))
                room -= piece.nbytes
        yield batch

    def _pieces(self, entry: Entry, keeps_holes: bool) -> Iterator[Piece]:
        whole, reached = entry.piece, 0
        if not entry.status or not whole.size:
            yield whole
            return
        extents = [(0, whole.size)]
        if keeps_holes and entry.status.st_blocks * 512 < whole.size:
            try:
                with self._opened(entry) as fd:
                    extents = list(data_extents(fd, 0, whole.size))
            except OSError as error:
                yield self._fail(entry, error)
                return
        for start, end in [*extents, (whole.size, whole.size)]:
            if reached < start:
                yield whole._replace(kind=Kind.HOLE, offset=reached, length=start - reached)
            for offset in range(start, end, PIECE_BYTES):
                if whole.parts in self._failed:
                    return
                yield whole._replace(offset=offset, length=min(end - offset, PIECE_BYTES))
            reached = end

    @contextlib.contextmanager
    def _opened(self, entry: Entry) -> Iterator[int]:
        """Raises afterwards unless it is still the file that the walk found."""
        assert entry.status
        fd = os.open(entry.path, os.O_RDONLY | os.O_NONBLOCK | os.O_NOCTTY)
        try:
            # A link may have been put in its place since the walk.
            self._scope.check(f"/proc/self/fd/{fd}", entry.path)
            yield fd
            if signature_of(os.fstat(fd)) != signature_of(entry.status):
                raise _changed()
        finally:
            os.close(fd)

    def read(self, batch: Batch, buffer: memoryview) -> list[Piece]:
        """Their data lies end to end in the buffer. Returns them with their digests."""
        pieces: list[Piece] = []
        for entry, group in itertools.groupby(batch, key=lambda pair: pair[1]):
            some = [piece for piece, _ in group]
            if any(piece.nbytes for piece in some):
                try:
                    some = self._read_file(entry, some, buffer)
                except OSError as error:
                    some = [self._fail(entry, error)]
            buffer = buffer[sum(piece.nbytes for piece in some) :]
            pieces += some
        return pieces

    def _read_file(self, entry: Entry, pieces: list[Piece], buffer: memoryview) -> list[Piece]:
        read = []
        with self._opened(entry) as fd:
            for piece in pieces:
                data, buffer = buffer[: piece.nbytes], buffer[piece.nbytes :]
                if data and os.preadv(fd, [data], piece.offset) < len(data):
                    raise _changed()
                read.append(piece._replace(text=xxh3_128_hexdigest(data)))
        return read


def _changed() -> OSError:
    return OSError(errno.ESTALE, "it changed while it was copied; copy again")
