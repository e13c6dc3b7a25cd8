"""Where a copy grows until it is whole. All of this blocks, and so runs on threads.

The staging directory holds a file `version`, which is also the lock, and the tree of each attempt,
named 1, 2 and so on. An attempt takes over the files of earlier ones that it still needs. No record
says what they hold: their bytes are compared by digest. A file `several` marks a copy of several
sources, whose name changes with them, so that another such copy may take its files over too.
"""

import contextlib
import errno
import fcntl
import hashlib
import os
import shutil
from collections.abc import Iterator

from aiotbrdma.files._manifest import COARSEST_TIME_NS, STAGING_PREFIX

_VERSION = b"1\n"
# The steps in which file systems keep times: FAT's, those of old ones, exFAT's, NTFS's and so on.
_TIME_STEPS_NS = COARSEST_TIME_NS, 10**9, 10**7, 10**6, 1000, 100


def blamed(error: OSError, path: str) -> OSError:
    """Errors name the copy, and not the hidden place where it grows."""
    cause = error.strerror
    if error.errno in (errno.ENOSPC, errno.EDQUOT):
        cause = "the disk is full; make room and copy again, which goes on from here"
    return OSError(error.errno, cause, path)


def is_real_directory(path: str) -> bool:
    return os.path.isdir(path) and not os.path.islink(path)


def _lock(directory: str, flags: int = 0) -> int:
    fd = os.open(f"{directory}/version", os.O_RDWR | os.O_NOFOLLOW | flags, 0o600)
    try:
        fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
        if os.read(fd, 64) not in (b"", _VERSION):
            advice = "a newer aiotbrdma began this copy; upgrade, or delete that directory"
            raise OSError(errno.EPROTO, advice, directory)
    except BaseException:
        os.close(fd)
        raise
    return fd


def _attempts(directory: str) -> list[str]:
    """The latest first."""
    numbers = [int(name) for name in os.listdir(directory) if name.isascii() and name.isdigit()]
    return [f"{directory}/{number}" for number in sorted(numbers, reverse=True)]


def _delete(path: str) -> None:
    shutil.rmtree(path) if is_real_directory(path) else os.unlink(path)


def _remove(directory: str, lock: int) -> None:
    """The lock is closed first, since NFS and FUSE keep a file that is deleted while it is open."""
    try:
        for name in set(os.listdir(directory)) - {"version"}:
            _delete(f"{directory}/{name}")
    finally:
        os.close(lock)
    with contextlib.suppress(OSError):  # another copy has begun
        os.unlink(f"{directory}/version")
        os.rmdir(directory)


def _files_in(directory: str) -> Iterator[str]:
    for attempt in _attempts(directory):
        if not is_real_directory(attempt):
            yield attempt
        yield from (f"{at}/{name}" for at, _, names in os.walk(attempt) for name in names)


class Staging:
    def __init__(self, target: str, name: str, *, is_several: bool = False) -> None:
        self.target, self._is_several = target, is_several
        self._name = STAGING_PREFIX + hashlib.sha256(os.fsencode(name)).hexdigest()[:16]
        self.home = target if is_real_directory(target) else os.path.dirname(target)
        self.directory = self.tree = os.path.join(self.home, self._name)
        self._lock_fd = -1
        # The trees of earlier attempts, each with the other staging directory that it lies in.
        self._earlier: list[tuple[str, str | None]] = []
        self._others: dict[str, int] = {}
        self._superseded: set[str] = set()

    @property
    def is_resumed(self) -> bool:
        return bool(self._earlier)

    def open(self) -> None:
        if self._lock_fd >= 0:
            return
        try:
            with contextlib.suppress(FileExistsError):
                os.mkdir(self.directory, 0o700)
            if not is_real_directory(self.directory):
                raise OSError(errno.ELOOP, f"{self._name} is in the way")
            self._lock_fd = _lock(self.directory, os.O_CREAT)
            os.pwrite(self._lock_fd, _VERSION, 0)
            if self._is_several:
                os.close(os.open(f"{self.directory}/several", os.O_CREAT | os.O_NOFOLLOW, 0o600))
        except BlockingIOError:
            raise BlockingIOError(
                errno.EBUSY, "another copy to it is running", self.target
            ) from None
        except OSError as error:
            raise error if error.errno == errno.EPROTO else blamed(error, self.target) from None
        attempts = _attempts(self.directory)
        self.tree = f"{self.directory}/{int(os.path.basename(attempts[0])) + 1 if attempts else 1}"
        self._earlier = [(attempt, None) for attempt in attempts]
        self._find_others()

    def _neighbours(self) -> list[str]:
        with contextlib.suppress(OSError):
            names = (name for name in os.listdir(self.home) if name.startswith(STAGING_PREFIX))
            paths = (os.path.join(self.home, name) for name in names if name != self._name)
            return sorted(filter(is_real_directory, paths))
        return []

    def _find_others(self) -> None:
        """This copy's lies beside the target, if that was made after the copy began."""
        others = [os.path.join(os.path.dirname(self.target), self._name)]
        if self._is_several:
            others = [path for path in self._neighbours() if os.path.exists(f"{path}/several")]
        for other in others:
            if other != self.directory and is_real_directory(other):
                with contextlib.suppress(OSError):  # it runs, or is another user's
                    self._others[other] = _lock(other)
                    self._earlier += [(attempt, other) for attempt in _attempts(other)]

    def take_over(self, staged: str) -> bool:
        """Moves what an earlier attempt has of this file into place, and says if there was any."""
        for tree, other in self._earlier:
            left = tree + staged.removeprefix(self.tree)
            if os.path.isfile(left) and os.path.realpath(left) == left:
                with contextlib.suppress(OSError):  # it is on another file system
                    os.rename(left, staged)
                    self._superseded.update([other] if other else [])
                    return True
        return False

    def drop_earlier(self) -> None:
        """What was not taken over only takes room."""
        for tree, other in self._earlier:
            if not other and os.path.lexists(tree):  # a lone file has been taken over
                _delete(tree)
        while self._others:
            other, lock = self._others.popitem()
            _remove(other, lock) if other in self._superseded else os.close(lock)
        self._earlier = []

    def time_step_ns(self) -> int:
        """How finely the file system keeps times."""
        self.open()
        wanted = 1_500_000_001_999_999_999
        with contextlib.suppress(OSError):
            os.utime(path := f"{self.directory}/version", ns=(wanted, wanted))
            kept = os.stat(path).st_mtime_ns
            os.utime(path)
            return next((s for s in _TIME_STEPS_NS if not kept % s and abs(wanted - kept) < s), 1)
        return 1

    def confuses(self, one: str, other: str) -> bool:
        """Whether the file system takes these two names for one."""
        self.open()
        os.makedirs(probe := f"{self.directory}/probe", exist_ok=True)
        try:
            with contextlib.suppress(OSError):
                os.mkdir(f"{probe}/{one}")
            return os.path.lexists(f"{probe}/{other}")
        finally:
            shutil.rmtree(probe)

    def close(self, *, is_done: bool) -> None:
        """What holds nothing goes in any case."""
        while self._others:
            os.close(self._others.popitem()[1])
        lock, self._lock_fd = self._lock_fd, -1
        if lock >= 0:
            if is_done or not next(_files_in(self.directory), None):
                _remove(self.directory, lock)
            else:
                os.close(lock)

    def abandoned(self) -> Iterator[str]:
        """Other copies' directories beside this one. Only their user knows if they are wanted."""
        for other in self._neighbours():
            with contextlib.suppress(OSError):  # it runs, or is another user's
                lock = _lock(other)
                if next(_files_in(other), None):
                    os.close(lock)
                    yield other
                else:
                    _remove(other, lock)
