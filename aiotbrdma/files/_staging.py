"""Where a copy grows until it is whole. All of this blocks, and so runs on threads.

The staging directory holds a file `version`, which is also the lock, and the tree of each attempt,
named 1, 2 and so on. An attempt takes over the files of earlier ones as the sender names them. No
record says what they hold: their bytes are compared by digest.
"""

import contextlib
import errno
import fcntl
import hashlib
import itertools
import os
import shutil
import stat
import threading
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from aiotbrdma.files._pieces import STAGING_PREFIX, Kind

_VERSION = b"1\n"
# A file system commits the syncs that wait together.
_SYNCS_AT_ONCE = 16


@contextlib.contextmanager
def blaming(path: Path) -> Iterator[None]:
    """Errors name the copy, and not the hidden place where it grows."""
    try:
        yield
    except OSError as error:
        cause = error.strerror
        if error.errno in (errno.ENOSPC, errno.EDQUOT):
            cause = "the disk is full; make room and copy again, which goes on from here"
        raise OSError(error.errno, cause, str(path)) from None


def is_real_directory(path: Path) -> bool:
    return path.is_dir() and not path.is_symlink()


def has_no_links(path: Path) -> bool:
    return os.path.realpath(path) == str(path)


def check_fit(kind: Kind, target: Path) -> None:
    """Only a file or a link is ever replaced, and only by one of those."""
    try:
        mode = target.lstat().st_mode
    except (FileNotFoundError, NotADirectoryError):
        return
    if kind is Kind.DIRECTORY:
        fits = stat.S_ISDIR(mode)
    else:
        fits = stat.S_ISREG(mode) or (
            stat.S_ISLNK(mode) and (kind is Kind.LINK or not target.is_dir())
        )
    if not fits:
        name = {Kind.DIRECTORY: "directory", Kind.LINK: "link"}.get(kind, "file")
        cause = f"it is in the way of a {name} of that name; move it, or copy elsewhere"
        raise FileExistsError(errno.EEXIST, cause, str(target))


class Staging:
    def __init__(self, target: Path, name: str) -> None:
        self.target = target
        name = STAGING_PREFIX + hashlib.sha256(os.fsencode(name)).hexdigest()[:16]
        self.directory = (target if is_real_directory(target) else target.parent) / name
        self.is_resumed = False
        self._opening = threading.Lock()
        self._lock_fd = -1
        self._earlier: list[Path] = []
        self._tree = self.directory

    def open(self) -> None:
        with blaming(self.target):
            self.directory.mkdir(0o700, exist_ok=True)
        if self.directory.is_symlink():
            raise OSError(errno.ELOOP, "a link is in the way", str(self.directory))
        self._lock_fd = os.open(
            self.directory / "version", os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600
        )
        try:
            fcntl.flock(self._lock_fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise BlockingIOError(
                errno.EBUSY, "another copy to it is running", str(self.target)
            ) from None
        if os.read(self._lock_fd, 64) not in (b"", _VERSION):
            advice = "a newer aiotbrdma began this copy; upgrade, or delete that directory"
            raise OSError(errno.EPROTO, advice, str(self.directory))
        with blaming(self.target):
            os.pwrite(self._lock_fd, _VERSION, 0)
        attempts = sorted(
            int(name) for name in os.listdir(self.directory) if name.isascii() and name.isdigit()
        )
        self._earlier = [self.directory / str(number) for number in reversed(attempts)]
        self._tree = self.directory / str(max(attempts, default=0) + 1)
        self.is_resumed = bool(attempts)

    def close(self) -> None:
        if self._lock_fd >= 0:
            os.close(self._lock_fd)
            self._lock_fd = -1

    # ---- The tree of this attempt ----

    def take_over(self, parts: Sequence[str]) -> bool:
        """Returns whether the file is there now."""
        path = self._tree.joinpath(*parts)
        with self._opening:
            for earlier in self._earlier:
                left = earlier.joinpath(*parts)
                if not path.exists() and has_no_links(left) and left.is_file():
                    path.parent.mkdir(0o700, parents=True, exist_ok=True)
                    left.rename(path)
            return path.is_file()

    @contextlib.contextmanager
    def file(self, parts: Sequence[str], mode: int, mtime_ns: int) -> Iterator[int]:
        path = self._tree.joinpath(*parts)
        with self._opening:
            try:
                fd = os.open(path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600)
            except (FileNotFoundError, PermissionError):
                path.parent.mkdir(0o700, parents=True, exist_ok=True)
                with contextlib.suppress(FileNotFoundError):
                    path.chmod(0o600)  # an earlier piece has made it read-only
                fd = os.open(path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600)
        try:
            yield fd
            os.utime(fd, ns=(mtime_ns, mtime_ns))
            with self._opening:
                os.fchmod(fd, mode & 0o777)
        finally:
            os.close(fd)

    def make_directory(self, parts: Sequence[str], mode: int) -> None:
        path = self._tree.joinpath(*parts)
        path.mkdir(parents=True, exist_ok=True)
        path.chmod(mode & 0o777 | stat.S_IRWXU)

    def make_link(self, parts: Sequence[str], text: str) -> None:
        """After all files, so that none is written through one."""
        path = self._tree.joinpath(*parts)
        if not has_no_links(path.parent):
            raise OSError(errno.ELOOP, "the peer has put a link within a link")
        path.symlink_to(text)

    def remove(self, parts: Sequence[str]) -> None:
        if has_no_links(path := self._tree.joinpath(*parts)):
            path.unlink(missing_ok=True)

    # ---- Putting it in its place ----

    def prepare(self) -> None:
        """Afterwards all is on the disk, and nothing stands in its way."""
        if not self._tree.exists():
            return
        for new, target in _pairs(self._tree, self.target):
            kind = Kind.LINK if new.is_symlink() else Kind.DIRECTORY if new.is_dir() else Kind.DATA
            check_fit(kind, target)
        inner = (Path(at, name) for at, a, b in os.walk(self._tree) for name in a + b)
        paths = itertools.chain([self._tree], inner)
        with blaming(self.target), ThreadPoolExecutor(_SYNCS_AT_ONCE) as threads:
            while some := list(itertools.islice(paths, 64 * _SYNCS_AT_ONCE)):
                list(threads.map(_sync, some))

    def publish(self) -> None:
        moves = list(_pairs(self._tree, self.target)) if self._tree.exists() else []
        for new, target in moves:
            with blaming(target):
                _replace(new, target)
        for directory in {target.parent for _, target in moves}:
            with contextlib.suppress(PermissionError):
                _sync_path(directory)
        shutil.rmtree(self.directory)


def _pairs(tree: Path, target: Path) -> Iterator[tuple[Path, Path]]:
    """The renames. Into a directory that exists they go entry by entry, and follow no link."""
    waiting = [(tree, target)]
    while waiting:
        new, old = waiting.pop()
        if is_real_directory(new) and is_real_directory(old):
            waiting += [(entry, old / entry.name) for entry in new.iterdir()]
        else:
            yield new, old


def _replace(new: Path, target: Path) -> None:
    try:
        new.replace(target)
    except OSError as error:
        if error.errno != errno.EBUSY or not new.is_file() or new.is_symlink():
            raise
        # A file that is mounted there, as in a container, can only be written to.
        shutil.copyfile(new, target)
        _sync_path(target)


def _sync(path: Path) -> None:
    if stat.S_ISLNK(mode := path.lstat().st_mode):
        return
    if mode & stat.S_IRUSR:
        _sync_path(path)
        return
    path.chmod(0o600)
    _sync_path(path)
    path.chmod(stat.S_IMODE(mode))


def _sync_path(path: Path) -> None:
    fd = os.open(path, os.O_RDONLY)
    try:
        sync(fd)
    finally:
        os.close(fd)


def sync(fd: int) -> None:
    try:
        os.fsync(fd)
    except OSError as error:
        if error.errno != errno.EINVAL:  # it has nothing that could be synced
            raise
