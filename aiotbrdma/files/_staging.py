"""Where a copy grows until it is whole. All of this blocks, and so runs on threads.

The staging directory holds a file `version`, which is also the lock, and the tree of each attempt,
named 1, 2 and so on. An attempt takes over the files of earlier ones as the sender names them. No
record says what they hold: their bytes are compared by digest.
"""

import contextlib
import errno
import fcntl
import hashlib
import os
import shutil
import stat
import threading
from collections.abc import Iterator
from pathlib import Path

from aiotbrdma.files._pieces import STAGING_PREFIX, Piece, confined

_VERSION = b"1\n"


@contextlib.contextmanager
def _blaming(path: Path) -> Iterator[None]:
    """Errors name the copy, and not the hidden place where it grows."""
    try:
        yield
    except OSError as error:
        cause = error.strerror
        if error.errno in (errno.ENOSPC, errno.EDQUOT):
            cause = "the disk is full; make room and copy again, which goes on from here"
        raise OSError(error.errno, cause, str(path)) from None


class Staging:
    def __init__(self, target: Path) -> None:
        self._target = target
        name = STAGING_PREFIX + hashlib.sha256(os.fsencode(target.name)).hexdigest()[:16]
        self._directory = (target if target.is_dir() else target.parent) / name
        self._opening = threading.Lock()
        self._lock_fd = -1
        self._earlier: list[Path] = []
        self._tree = self._directory

    def open(self) -> bool:
        """Returns whether an earlier attempt has left anything."""
        if not self._directory.parent.is_dir():
            raise FileNotFoundError(errno.ENOENT, "no such directory", str(self._directory.parent))
        with _blaming(self._target):
            self._directory.mkdir(0o700, exist_ok=True)
        if self._directory.is_symlink():
            raise OSError(errno.ELOOP, "a link is in the way", str(self._directory))
        self._lock_fd = os.open(
            self._directory / "version", os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600
        )
        try:
            fcntl.flock(self._lock_fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise BlockingIOError(
                errno.EBUSY, "another copy to it is running", str(self._target)
            ) from None
        if os.read(self._lock_fd, 64) not in (b"", _VERSION):
            advice = "a newer aiotbrdma began this copy; upgrade, or delete that directory"
            raise OSError(errno.EPROTO, advice, str(self._directory))
        with _blaming(self._target):
            os.pwrite(self._lock_fd, _VERSION, 0)
        attempts = sorted(
            int(name) for name in os.listdir(self._directory) if name.isascii() and name.isdigit()
        )
        self._earlier = [self._directory / str(number) for number in reversed(attempts)]
        self._tree = self._directory / str(max(attempts, default=0) + 1)
        return bool(attempts)

    def close(self) -> None:
        if self._lock_fd >= 0:
            os.close(self._lock_fd)
            self._lock_fd = -1

    def _open_file(self, piece: Piece) -> int:
        path = self._tree.joinpath(*piece.parts)
        with self._opening:
            path.parent.mkdir(0o700, parents=True, exist_ok=True)
            for earlier in self._earlier:
                left = earlier.joinpath(*piece.parts)
                if not path.exists() and os.path.realpath(left) == str(left) and left.is_file():
                    left.rename(path)
            with contextlib.suppress(FileNotFoundError):
                path.chmod(0o600)  # an earlier piece may have made it read-only
            return os.open(path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600)

    def read_back(self, batch: list[Piece], buffer: memoryview) -> bool:
        """What earlier attempts left in the place of these pieces. False if that is too short."""
        for piece in batch:
            if piece.nbytes:
                fd = self._open_file(piece)
                try:
                    if os.preadv(fd, [buffer[: piece.nbytes]], piece.offset) < piece.nbytes:
                        return False
                finally:
                    os.close(fd)
            buffer = buffer[piece.nbytes :]
        return True

    def write(self, batch: list[Piece], buffer: memoryview | None) -> None:
        """Without a buffer, the bytes are there already."""
        start = 0
        for piece in batch:
            data = buffer[start : start + piece.nbytes] if buffer else memoryview(b"")
            with _blaming(self._target.joinpath(*piece.parts)):
                self._write_piece(piece, data)
            start += piece.nbytes

    def _write_piece(self, piece: Piece, data: memoryview) -> None:
        if piece.is_directory:
            path = self._tree.joinpath(*piece.parts)
            path.mkdir(parents=True, exist_ok=True)
            path.chmod(piece.mode & 0o777 | stat.S_IRWXU)
            return
        fd = self._open_file(piece)
        try:
            written = 0
            while written < len(data):
                written += os.pwrite(fd, data[written:], piece.offset + written)
            if os.fstat(fd).st_size > piece.size:
                os.ftruncate(fd, piece.size)
            os.utime(fd, ns=(piece.mtime_ns, piece.mtime_ns))
            with self._opening:
                os.fchmod(fd, piece.mode & 0o777)
        finally:
            os.close(fd)

    def publish(self) -> None:
        _check_fit(self._tree, self._target)
        _move(self._tree, self._target)
        shutil.rmtree(self._directory)


def _is_real_directory(path: Path) -> bool:
    return path.is_dir() and not path.is_symlink()


def _check_fit(new: Path, target: Path) -> None:
    if os.path.lexists(target) and new.is_dir() != _is_real_directory(target):
        kind = "directory" if new.is_dir() else "file"
        raise FileExistsError(
            errno.EEXIST, f"it is in the way of a {kind} of that name", str(target)
        )
    if _is_real_directory(target):
        for entry in new.iterdir():
            _check_fit(entry, target / entry.name)


def _move(new: Path, target: Path) -> None:
    """Into a directory that exists, entry by entry. A link there is replaced, not followed."""
    if _is_real_directory(target):
        for entry in new.iterdir():
            _move(entry, target / entry.name)
    else:
        new.replace(target)


def target_of(destination: Path, name: str, root: Path | None) -> Path:
    """As with cp, a copy goes into a directory that exists, and else takes the name given."""
    destination = confined(root, destination) if root else Path(os.path.realpath(destination))
    return destination / name if destination.is_dir() else destination
