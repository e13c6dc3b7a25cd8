"""Where the pieces of a copy go: a file or tree, or a device. All of this runs on threads."""

import contextlib
import errno
import itertools
import os
import select
import threading
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from xxhash import xxh3_128_hexdigest

from aiotbrdma.files import _attributes, _publishing
from aiotbrdma.files._manifest import (
    HOLE,
    PIECE_BYTES,
    Manifest,
    Piece,
    Problems,
    Verdict,
    read_piece,
)
from aiotbrdma.files._paths import Header, Scope
from aiotbrdma.files._plan import File, Plan
from aiotbrdma.files._staging import blamed

_PAUSE = 0.05
_PAGE_BYTES = 4096
_PROTECTED = "it is write-protected; remove it, or make it writable"


class Known(NamedTuple):
    """What the destination has in a piece's place."""

    digest: str | None = None
    # Otherwise it is in the file that is being replaced.
    is_staged: bool = False


class Arrival(NamedTuple):
    piece: Piece
    known: Known
    verdict: Verdict
    # Empty unless the verdict is a digest.
    data: memoryview


def sink_for(target: Path, header: Header, scope: Scope) -> "TreeSink | DeviceSink":
    is_device = target.is_char_device() or target.is_block_device() or target.is_fifo()
    if is_device and not header.is_directory:
        return DeviceSink(target)
    return TreeSink(Plan(str(target), header, scope))


def _verify(arrival: Arrival) -> None:
    if arrival.data and xxh3_128_hexdigest(arrival.data) != arrival.verdict:
        raise OSError(errno.EIO, "a part arrived damaged; copy again")


def _write(fd: int, data: bytes | memoryview, offset: int) -> None:
    while data:
        count = os.pwrite(fd, data, offset)
        data, offset = data[count:], offset + count


def _write_sparsely(fd: int, data: memoryview, offset: int) -> None:
    """Pages of zeros stay holes."""
    starts = np.arange(0, len(data), _PAGE_BYTES)
    is_used = np.maximum.reduceat(np.frombuffer(data, np.uint8), starts) > 0
    edges = np.flatnonzero(np.diff(is_used, prepend=False, append=False)) * _PAGE_BYTES
    for start, end in edges.reshape(-1, 2).tolist():
        _write(fd, data[start:end], offset + start)


class TreeSink:
    """Nothing at the target changes until `finish`, unless room is tight."""

    def __init__(self, plan: Plan) -> None:
        self._plan, self.problems, self._is_done = plan, plan.problems, False
        self.wanted: Sequence[int] = ()
        self.is_in_order = self.is_new_folder = False
        self.whole_files = self.unchanged_files = self.unchanged_bytes = 0
        self._whole: list[File] = []
        # The kernel lets one thread at a time write to a file, and the others would spin there.
        self._locks = [threading.Lock() for _ in range(64)]

    def open(self, entries: Manifest, *, compares_contents: bool) -> None:
        (plan := self._plan).make(entries, compares_contents=compares_contents)
        self.wanted, self.is_in_order = list(plan.files), plan.is_tight
        self.whole_files, self.unchanged_bytes = plan.unchanged_files, plan.unchanged_bytes
        self.unchanged_files = 0 if compares_contents else plan.unchanged_files
        self.is_new_folder = "" in plan.folders and not plan.folders[""].exists

    def interrupt(self) -> None:
        """Nothing here waits for long."""

    def close(self) -> None:
        for staging in self._plan.stagings:
            with contextlib.suppress(OSError):
                staging.close(is_done=self._is_done)

    def abandoned(self) -> list[str]:
        return list(self._plan.stagings[0].abandoned())

    def has_any_of(self, pieces: Sequence[Piece]) -> bool:
        files = self._plan.files
        return any(files[index].old or files[index].is_resumed for index, _, _ in pieces)

    def look_up(self, pieces: Sequence[Piece], buffer: memoryview) -> list[Known]:
        found = []
        for index, offset, length in pieces:
            file, known = self._plan.files[index], Known()
            if file.is_resumed:
                known = Known(_digest_at(file.staged, offset, buffer[:length], True), True)
            if file.old and not known.digest:
                is_sparse = file.entry.room < file.entry.size
                known = Known(_digest_at(file.target, offset, buffer[:length], is_sparse))
            found.append(known)
        return found

    def read_back(self, piece: Piece, digest: str, place: memoryview) -> bool:
        """For another host. The file may be in either of its places."""
        file = self._plan.files[piece[0]]
        paths = file.staged, file.target
        return any(_digest_at(path, piece[1], place, False) == digest for path in paths)

    def write(self, arrivals: Sequence[Arrival]) -> None:
        for index, group in itertools.groupby(arrivals, lambda arrival: arrival.piece[0]):
            file, some = self._plan.files[index], list(group)
            try:
                for arrival in some:
                    _verify(arrival)
                with self._locks[index % len(self._locks)]:
                    if any(arrival.verdict is False for arrival in some):
                        file.has_failed = True  # the sender will say why
                    if not file.has_failed:
                        self._write_file(file, some)
            except OSError as error:
                if not file.has_failed:
                    file.has_failed = True
                    self._plan.note(error, file.target)

    def _write_file(self, file: File, arrivals: list[Arrival]) -> None:
        size, changes = file.entry.size, []
        for arrival in arrivals:
            file.arrived_bytes += arrival.piece[2]
            if arrival.verdict is True and not arrival.known.is_staged:
                file.kept.append(arrival.piece[1])
            else:
                changes.append(arrival)
        is_whole = file.arrived_bytes == size
        if is_whole and not changes and self._may_stay(file):
            return
        if file.old and (changes or is_whole) and not os.access(file.target, os.W_OK):
            raise PermissionError(errno.EACCES, _PROTECTED)
        if changes or is_whole:
            # The kernel applies the umask, and all that the directory hands down.
            flags = os.O_RDWR | os.O_NOFOLLOW | (0 if file.is_made else os.O_CREAT | os.O_EXCL)
            fd = os.open(file.staged, flags, file.entry.mode & 0o777 | 0o600)
            try:
                file.is_made = True
                for (_, offset, length), _, verdict, data in changes:
                    if verdict is not True:
                        self._store(file, fd, offset, length, data)
                is_owned = not is_whole or self._complete(file, fd)
            finally:
                os.close(fd)
            if is_whole:
                self._set_aside(file, is_owned)

    def _store(self, file: File, fd: int, offset: int, length: int, data: memoryview) -> None:
        """Without data it is a hole. An earlier attempt may have left anything there."""
        if data and file.entry.room == file.entry.size:
            return _write(fd, data, offset)
        if file.is_resumed and os.pread(fd, length, offset).strip(b"\0"):
            return _write(fd, data or bytes(length), offset)
        return _write_sparsely(fd, data, offset) if data else None

    def _may_stay(self, file: File) -> bool:
        """The old file, if all its pieces are right, and its time concerns no other name."""
        entry, old = file.entry, file.old
        if not old or old.st_size != entry.size or len(file.kept) * PIECE_BYTES < entry.size:
            return False
        _check_is_as_planned(file)
        if old.st_mtime_ns != entry.mtime_ns:
            if old.st_nlink > 1 and os.access(file.target, os.W_OK):
                return False
            _attributes.set_time(file.target, entry.mtime_ns)
        if file.is_made:
            os.unlink(file.staged)
        file.staged = ""
        self._whole.append(file)
        return True

    def _complete(self, file: File, fd: int) -> bool:
        """Returns whether it can be renamed into place, and needs not be written there."""
        entry = file.entry
        if file.kept:
            with open(file.target, "rb", 0) as old:
                for offset in file.kept:
                    place = memoryview(bytearray(min(PIECE_BYTES, entry.size - offset)))
                    is_data = read_piece(old.fileno(), offset, place, may_be_hole=True) != HOLE
                    self._store(file, fd, offset, len(place), place if is_data else place[:0])
            _check_is_as_planned(file)
        if file.is_resumed or file.kept or entry.room < entry.size:
            os.ftruncate(fd, entry.size)
        _attributes.set_time(fd, entry.mtime_ns)
        if file.old:
            return _attributes.take_place_of(fd, file.target, file.old)
        if missing := ~entry.mode & 0o600:
            _attributes.set_mode(fd, os.fstat(fd).st_mode & ~missing)
        return True

    def _set_aside(self, file: File, is_owned: bool) -> None:
        file.is_written_in_place = not is_owned
        if self._plan.is_tight and file.old:
            _publishing.publish_one(file)
            file.staged = ""
        self._whole.append(file)

    def finish(self) -> None:
        plan = self._plan
        for file in plan.files.values():
            if file.has_failed and file.is_made:
                with contextlib.suppress(FileNotFoundError):
                    os.unlink(file.staged)
        for link in plan.links:  # after all files, so that none is written through one
            try:
                os.symlink(link.entry.link, link.staged)
                self._whole.append(link)
            except OSError as error:
                if error.errno in (errno.EPERM, errno.ENOSYS, errno.EOPNOTSUPP):
                    error = OSError(error.errno, "this drive has no links; copy without --links")
                plan.note(error, link.target)
        self.whole_files += len(self._whole)
        self.whole_files -= _publishing.publish(plan, [file for file in self._whole if file.staged])
        self._is_done = True


def _digest_at(path: str, offset: int, place: memoryview, may_be_hole: bool) -> str | None:
    try:
        fd = os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)
    except OSError:
        return None
    try:
        return read_piece(fd, offset, place, may_be_hole=may_be_hole)
    except OSError:
        return None
    finally:
        os.close(fd)


def _check_is_as_planned(file: File) -> None:
    """Not by ctime, which also moves when another name of the file is replaced."""
    now, then = os.lstat(file.target), file.old
    if not then or (now.st_size, now.st_mtime_ns) != (then.st_size, then.st_mtime_ns):
        raise OSError(errno.ESTALE, "something else has changed it during the copy")


class DeviceSink:
    """A device or a pipe takes one file's bytes in order, as they come."""

    is_in_order, is_new_folder, wanted = True, False, (0,)
    whole_files = unchanged_files = unchanged_bytes = 0

    def __init__(self, target: Path) -> None:
        self._target, self._fd, self.problems = target, -1, Problems()
        self._is_closed = self._has_failed = False

    def open(self, entries: Manifest, *, compares_contents: bool) -> None:
        """Waits for a pipe's reader."""
        with self._blamed():
            while self._fd < 0 and not self._is_closed:
                try:
                    self._fd = os.open(self._target, os.O_WRONLY | os.O_NONBLOCK | os.O_NOCTTY)
                except OSError as error:
                    if error.errno != errno.ENXIO or not self._target.is_fifo():
                        raise
                    time.sleep(_PAUSE)

    def abandoned(self) -> list[str]:
        return []

    def has_any_of(self, pieces: Sequence[Piece]) -> bool:
        return False

    def look_up(self, pieces: Sequence[Piece], buffer: memoryview) -> list[Known]:
        return [Known()] * len(pieces)

    def read_back(self, piece: Piece, digest: str, place: memoryview) -> bool:
        return False

    def write(self, arrivals: Sequence[Arrival]) -> None:
        with self._blamed():
            for arrival in arrivals:
                _verify(arrival)
                self._has_failed |= arrival.verdict is False  # the sender will say why
                data = arrival.data or memoryview(bytes(arrival.piece[2]))
                while data and not self._is_closed and not self._has_failed:
                    try:
                        data = data[os.write(self._fd, data) :]
                    except BlockingIOError:
                        (poller := select.poll()).register(self._fd, select.POLLOUT)
                        poller.poll(_PAUSE * 1000)

    @contextlib.contextmanager
    def _blamed(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise blamed(error, str(self._target)) from None

    def finish(self) -> None:
        with self._blamed():
            _publishing.sync(self._fd)
        self.whole_files = int(not self._has_failed)

    def interrupt(self) -> None:
        self._is_closed = True

    def close(self) -> None:
        if self._fd >= 0:
            os.close(self._fd)
