"""Where the pieces of a copy go: a file or tree, or a device. All of this runs on threads."""

import array
import contextlib
import errno
import itertools
import json
import os
import select
import stat
import tempfile
import threading
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO

import psutil
from xxhash import xxh3_128_hexdigest

from aiotbrdma.files._paths import Offer
from aiotbrdma.files._pieces import PIECE_BYTES, Kind, Piece, data_extents, signature_of
from aiotbrdma.files._staging import (
    Staging,
    blaming,
    check_fit,
    has_no_links,
    is_real_directory,
    sync,
)

_PAUSE = 0.05


def sink_for(target: Path, offer: Offer) -> "TreeSink | DeviceSink":
    is_device = target.is_char_device() or target.is_block_device() or target.is_fifo()
    return DeviceSink(target) if is_device and not offer.is_directory else TreeSink(target, offer)


def _files_of(batch: Sequence[Piece]) -> Iterator[list[Piece]]:
    return (list(group) for _, group in itertools.groupby(batch, key=lambda piece: piece.parts))


def _verified(piece: Piece, data: memoryview) -> memoryview:
    if data and xxh3_128_hexdigest(data) != piece.text:
        raise OSError(errno.EBADMSG, "a part arrived damaged; copy again")
    return data


def _write(fd: int, data: bytes | memoryview, offset: int) -> None:
    while data:
        count = os.pwrite(fd, data, offset)
        data, offset = data[count:], offset + count


def _slices(start: int, end: int) -> Iterator[tuple[int, int]]:
    return ((at, min(end - at, PIECE_BYTES)) for at in range(start, end, PIECE_BYTES))


def _holds(fd: int, piece: Piece, buffer: memoryview) -> bool:
    end = piece.offset + piece.length
    if piece.kind is Kind.HOLE:
        return os.fstat(fd).st_size >= end and not any(
            os.pread(fd, length, at).strip(b"\0")
            for extent in data_extents(fd, piece.offset, end)
            for at, length in _slices(*extent)
        )
    data = buffer[: piece.length]
    return os.preadv(fd, [data], piece.offset) == len(data) and (
        not data or xxh3_128_hexdigest(data) == piece.text
    )


@dataclass
class _Kept:
    """What the file that is being replaced has right already."""

    piece: Piece
    status: os.stat_result
    nbytes: int = 0
    # Starts and ends, in turn.
    data: "array.array[int]" = field(default_factory=lambda: array.array("Q"))


class TreeSink:
    """Nothing at the target changes until `finish`."""

    is_in_order = False

    def __init__(self, target: Path, offer: Offer) -> None:
        self._target = target
        self.exists = os.path.lexists(target)
        # A rename cannot cross a mount point, so each has a staging directory of its own.
        self._stagings: dict[tuple[str, ...], Staging] = {
            (): Staging(target, offer.several or target.name)
        }
        self._mounts = {mount.mountpoint for mount in psutil.disk_partitions(all=True)}
        self._kept: dict[tuple[str, ...], _Kept] = {}
        self._lock = threading.Lock()
        # The kernel lets one thread at a time write to a file, and the others would spin there.
        self._writing = [threading.Lock() for _ in range(64)]
        # Links and failures, which take effect last.
        self._later: IO[str] | None = None

    def check(self, batch: Sequence[Piece]) -> None:
        """Gets every entry before anything is written."""
        for piece in batch:
            check_fit(piece.kind, path := self._target.joinpath(*piece.parts))
            if piece.parts and piece.kind is Kind.DIRECTORY and self._is_mount(path):
                self._stagings[piece.parts] = Staging(path, path.name)

    def _is_mount(self, path: Path) -> bool:
        is_there = is_real_directory(path) and has_no_links(path)
        return is_there and (str(path) in self._mounts or os.path.ismount(path))

    def open(self) -> bool:
        """Returns whether anything may be there already."""
        for staging in self._stagings.values():
            staging.open()
        self._later = tempfile.TemporaryFile("w+", dir=self._stagings[()].directory)  # noqa: SIM115
        return self.exists or self._stagings[()].is_resumed

    def close(self) -> None:
        for staging in self._stagings.values():
            staging.close()
        if self._later:
            with contextlib.suppress(OSError):  # the disk is full
                self._later.close()

    def _place(self, parts: tuple[str, ...]) -> tuple[Staging, tuple[str, ...]]:
        depth = next(at for at in range(len(parts), -1, -1) if parts[:at] in self._stagings)
        return self._stagings[parts[:depth]], parts[depth:]

    @contextlib.contextmanager
    def _staged(self, piece: Piece) -> Iterator[int]:
        staging, parts = self._place(piece.parts)
        with (
            blaming(self._target.joinpath(*piece.parts)),
            staging.file(parts, piece.mode, piece.mtime_ns) as fd,
        ):
            if os.fstat(fd).st_size != piece.size:
                os.ftruncate(fd, piece.size)
            yield fd

    # ---- What is there already ----

    def has(self, batch: Sequence[Piece], buffer: memoryview) -> list[bool]:
        """Takes the pieces that an earlier attempt or the target has, and says which they are."""
        found = []
        for pieces in _files_of(batch):
            has = [False] * len(pieces)
            if all(piece.kind in (Kind.DATA, Kind.HOLE) for piece in pieces):
                staging, parts = self._place(pieces[0].parts)
                if staging.is_resumed and staging.take_over(parts):
                    with self._staged(pieces[0]) as fd:
                        has = [_holds(fd, piece, buffer) for piece in pieces]
                if self.exists and not any(has):
                    with contextlib.suppress(OSError):
                        has = self._keep(pieces, buffer)
            found += has
        return found

    def _keep(self, pieces: list[Piece], buffer: memoryview) -> list[bool]:
        first = pieces[0]
        path = self._target.joinpath(*first.parts)
        if not stat.S_ISREG((status := path.lstat()).st_mode) or not has_no_links(path):
            return [False] * len(pieces)
        with open(path, "rb", 0) as old:
            has = [_holds(old.fileno(), piece, buffer) for piece in pieces]
        with self._lock:
            for piece in itertools.compress(pieces, has):
                kept = self._kept.setdefault(first.parts, _Kept(first, status))
                kept.nbytes += piece.length
                kept.data.extend((piece.offset, piece.offset + piece.length))
        return has

    def _complete(self, kept: _Kept) -> bool:
        """Returns True if the old file can simply stay."""
        piece, path = kept.piece, self._target.joinpath(*kept.piece.parts)
        with open(path, "rb", 0) as old:
            status = os.fstat(old.fileno())
            if signature_of(status)[:-1] != signature_of(kept.status)[:-1]:
                raise OSError(errno.ESTALE, "it changed during the copy; copy again", str(path))
            is_same = (stat.S_IMODE(status.st_mode), status.st_mtime_ns) == (
                piece.mode,
                piece.mtime_ns,
            )
            may_change = status.st_nlink == 1 and status.st_uid == os.geteuid()
            if kept.nbytes == piece.size == status.st_size and (is_same or may_change):
                return True
            with self._staged(piece) as fd:
                for start, end in zip(kept.data[::2], kept.data[1::2], strict=True):
                    _clear(fd, start, end)
                    for extent in data_extents(old.fileno(), start, end):
                        for at, length in _slices(*extent):
                            _write(fd, os.pread(old.fileno(), length, at), at)
        return False

    # ---- What arrives ----

    def write(self, batch: Sequence[Piece], buffer: memoryview) -> None:
        """Their data lies end to end in the buffer."""
        for pieces in _files_of(batch):
            stored = [piece for piece in pieces if piece.kind in (Kind.DATA, Kind.HOLE)]
            with self._staged(stored[0]) if stored else contextlib.nullcontext(-1) as fd:
                for piece in stored:
                    if piece.kind is Kind.HOLE:
                        _clear(fd, piece.offset, piece.offset + piece.length)
                    data, buffer = _verified(piece, buffer[: piece.nbytes]), buffer[piece.nbytes :]
                    with self._writing[hash(piece.parts) % len(self._writing)]:
                        _write(fd, data, piece.offset)
            for piece in pieces:
                with blaming(self._target.joinpath(*piece.parts)):
                    self._write_other(piece)

    def _write_other(self, piece: Piece) -> None:
        if piece.kind is Kind.DIRECTORY:
            staging, parts = self._place(piece.parts)
            staging.make_directory(parts, piece.mode)
        elif piece.kind in (Kind.LINK, Kind.FAILED) and self._later:
            with self._lock:
                self._later.write(
                    json.dumps([piece.parts, piece.text * (piece.kind is Kind.LINK)]) + "\n"
                )

    def _noted(self) -> Iterator[tuple[tuple[str, ...], str]]:
        assert self._later
        self._later.seek(0)
        return ((tuple(parts), link) for parts, link in map(json.loads, self._later))

    def finish(self) -> None:
        for parts in (parts for parts, link in self._noted() if not link):
            self._kept.pop(parts, None)
            Staging.remove(*self._place(parts))
        staying = [kept.piece for kept in self._kept.values() if self._complete(kept)]
        for piece in staying:
            Staging.remove(*self._place(piece.parts))
        for parts, link in self._noted():
            if link:
                with blaming(self._target.joinpath(*parts)):
                    Staging.make_link(*self._place(parts), link)
        for staging in self._stagings.values():
            staging.prepare()
        for piece in staying:
            _set_attributes(self._target.joinpath(*piece.parts), piece)
        for staging in self._stagings.values():
            staging.publish()


def _clear(fd: int, start: int, end: int) -> None:
    """An earlier attempt may have left data where the source has none."""
    for extent in data_extents(fd, start, end):
        for at, length in _slices(*extent):
            if os.pread(fd, length, at).strip(b"\0"):
                _write(fd, bytes(length), at)


def _set_attributes(path: Path, piece: Piece) -> None:
    status = path.lstat()
    if stat.S_IMODE(status.st_mode) != piece.mode & 0o777:
        path.chmod(piece.mode & 0o777)
    if status.st_mtime_ns != piece.mtime_ns:
        os.utime(path, ns=(piece.mtime_ns, piece.mtime_ns))


class DeviceSink:
    """A device or a pipe takes one file's bytes in order, as they come."""

    is_in_order, exists = True, False

    def __init__(self, target: Path) -> None:
        self._target, self._fd, self._offset = target, -1, 0
        self._is_closed, self._using = False, threading.Lock()

    def check(self, batch: Sequence[Piece]) -> None:
        pass

    def has(self, batch: Sequence[Piece], buffer: memoryview) -> list[bool]:
        return [False] * len(batch)

    def open(self) -> bool:
        """Waits for a pipe's reader."""
        with self._using:
            while self._fd < 0 and not self._is_closed:
                try:
                    self._fd = os.open(self._target, os.O_WRONLY | os.O_NONBLOCK | os.O_NOCTTY)
                except OSError as error:
                    if error.errno != errno.ENXIO or not self._target.is_fifo():
                        raise
                    time.sleep(_PAUSE)
        return False

    def write(self, batch: Sequence[Piece], buffer: memoryview) -> None:
        with self._using, blaming(self._target):
            for piece in [piece for piece in batch if piece.nbytes and not self._is_closed]:
                if piece.parts or piece.offset != self._offset:
                    return  # the file has failed, and the sender will say why
                data, buffer = _verified(piece, buffer[: piece.nbytes]), buffer[piece.nbytes :]
                self._offset += len(data)
                while data and not self._is_closed:
                    try:
                        data = data[os.write(self._fd, data) :]
                    except BlockingIOError:
                        (poller := select.poll()).register(self._fd, select.POLLOUT)
                        poller.poll(_PAUSE * 1000)

    def finish(self) -> None:
        with self._using, blaming(self._target):
            sync(self._fd)

    def close(self) -> None:
        self._is_closed = True
        with self._using:
            if self._fd >= 0:
                os.close(self._fd)
            self._fd = -1
