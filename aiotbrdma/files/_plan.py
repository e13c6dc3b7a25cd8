"""What a copy must change at its destination, and whether it can. It blocks."""

import contextlib
import errno
import os
import stat
import unicodedata
from dataclasses import dataclass, field

import psutil

from aiotbrdma.files import _attributes
from aiotbrdma.files._manifest import (
    COARSEST_TIME_NS,
    Entry,
    Group,
    Manifest,
    Problems,
    statuses_in,
)
from aiotbrdma.files._paths import Header, Scope
from aiotbrdma.files._staging import Staging, blamed

# The whole copy ends with these. Any other error costs one file.
FATAL = errno.ENOSPC, errno.EDQUOT, errno.EIO, errno.EROFS, errno.ENOTCONN, errno.EMFILE


@dataclass(slots=True)
class Folder:
    target: str
    mode: int
    exists: bool
    staging: Staging
    # None if it is the top of its staging directory.
    parent: "Folder | None"
    inheritance: object = None
    staged: str = ""


@dataclass(slots=True)
class File:
    """One that is wanted."""

    entry: Entry
    target: str
    folder: Folder | None
    # Of the regular file that it replaces.
    old: os.stat_result | None
    staged: str = ""
    is_resumed: bool = False
    is_made: bool = False
    has_failed: bool = False
    # Whether the old file must be overwritten, since a new one cannot have its owner.
    is_written_in_place: bool = False
    arrived_bytes: int = 0
    # The offsets of the pieces that the old file has right.
    kept: list[int] = field(default_factory=list)


class Plan:
    """Making it raises if the copy cannot end well. Only staging directories are touched."""

    def __init__(self, target: str, header: Header, scope: Scope) -> None:
        self.target, self._scope = target, scope
        top = Staging(
            target, header.several or os.path.basename(target), is_several=bool(header.several)
        )
        self.stagings, self.problems = [top], Problems()
        self.files: dict[int, File] = {}
        self.links: list[File] = []
        self.folders: dict[str, Folder] = {}
        self.unchanged_files = self.unchanged_bytes = 0
        # Whether there is room only if each file replaces its old one as soon as it is whole.
        self.is_tight = False
        self._mounts = {mount.mountpoint for mount in psutil.disk_partitions(all=True)}
        self._time_steps: dict[Staging, int] = {}
        # By the plain spellings of its directory and its name, the first entry that has them.
        self._spellings: dict[tuple[str, ...], dict[str, int]] = {}

    def note(self, error: OSError, target: str) -> None:
        if error.errno in FATAL:
            raise blamed(error, target) from None
        self.problems.note(error.errno, self._scope.describe(blamed(error, target)))

    def make(self, entries: Manifest, *, compares_contents: bool) -> None:
        for start, group in zip(entries.starts, entries.groups, strict=True):
            folder = self.folders.get(group.directory)
            if start and not folder:
                continue  # that has been refused
            refused = self._refuse_confused(entries, start, group, folder)
            wanted = [at for at in range(len(group.names)) if at not in refused]
            may_exist = not folder or folder.exists
            if stat.S_ISREG(group.modes[0]) and may_exist and not compares_contents:
                wanted = self._changed(group, wanted, folder)
            for at in wanted:
                self._add(start + at, group.entry(at), folder)
        self._spellings.clear()
        self._stage_all()
        self._check_room()

    def _target_of(self, path: str, folder: Folder | None) -> str:
        return f"{folder.target.rstrip('/')}/{path.rpartition('/')[2]}" if folder else self.target

    def _staging_of(self, folder: Folder | None) -> Staging:
        return folder.staging if folder else self.stagings[0]

    def _add(self, index: int, entry: Entry, folder: Folder | None) -> None:
        target = self._target_of(entry.path, folder)
        try:
            old = _status_of(target) if not folder or folder.exists else None
        except OSError as error:
            self.note(error, target)
            return
        if old and stat.S_IFMT(old.st_mode) != stat.S_IFMT(entry.mode):
            _check_fit(entry, old, target)
            old = None
        if stat.S_ISDIR(entry.mode):
            self.folders[entry.path] = self._folder(entry, target, folder, bool(old))
        elif stat.S_ISREG(entry.mode):
            self.files[index] = File(entry, target, folder, old)
        elif old and os.readlink(target) == entry.link:
            self.unchanged_files += 1
        else:
            self.links.append(File(entry, target, folder, None))

    def _refuse_confused(
        self, entries: Manifest, start: int, group: Group, folder: Folder | None
    ) -> set[int]:
        """Reports the entries that the drive takes for earlier ones, and returns their positions.

        Two directories that it takes for one simply merge, so whole paths count.
        """
        if not folder:
            return set()
        key = tuple(_plain_names(group.directory)) if group.directory else ()
        seen = self._spellings.setdefault(key, {})
        refused = set()
        for index, name in enumerate(_plain_names("/".join(group.names)), start):
            if (first := seen.setdefault(name, index)) == index:
                continue
            entry, other = entries[index], entries[first].path
            if stat.S_ISDIR(entry.mode) and other in self.folders:
                continue
            try:
                _check_told_apart(entry.path, other, folder.staging)
            except OSError as error:
                self.note(error, self._target_of(entry.path, folder))
                refused.add(index - start)
        return refused

    def _changed(self, group: Group, wanted: list[int], folder: Folder | None) -> list[int]:
        """Counts the files that have the same size and time here, and returns the others."""
        if folder:
            statuses = statuses_in(folder.target, group.names)
        else:
            statuses = statuses_in(os.path.dirname(self.target), [os.path.basename(self.target)])
        changed, sizes, mtimes_ns = [], group.sizes, group.mtimes_ns
        for at in wanted:
            old, size = statuses[at], sizes[at]
            if old and old.st_size == size and stat.S_ISREG(old.st_mode):
                gap_ns = old.st_mtime_ns - mtimes_ns[at]
                if not gap_ns or self._is_rounding(abs(gap_ns), self._staging_of(folder)):
                    self.unchanged_bytes += size
                    continue
            changed.append(at)
        self.unchanged_files += len(wanted) - len(changed)
        return changed

    def _is_rounding(self, gap_ns: int, staging: Staging) -> bool:
        """Whether the drive keeps times too coarsely to tell such a gap."""
        if gap_ns >= COARSEST_TIME_NS:
            return False
        if staging not in self._time_steps:
            self._time_steps[staging] = staging.time_step_ns()
        return gap_ns < self._time_steps[staging]

    def _folder(self, entry: Entry, target: str, parent: Folder | None, exists: bool) -> Folder:
        """A rename cannot cross a mount point, and gives a file nothing that a directory hands
        down. So where those differ, a directory has a staging directory of its own."""
        staging, inheritance = self._staging_of(parent), None
        if exists:
            inheritance = _attributes.inheritance_of(target), os.access(target, os.W_OK)
            if parent and (inheritance != parent.inheritance or target in self._mounts):
                self.stagings.append(staging := Staging(target, os.path.basename(target)))
                parent = None
        return Folder(target, entry.mode & 0o777, exists, staging, parent, inheritance)

    # ---- The staged tree ----

    def _stage_all(self) -> None:
        for staging in self.stagings:
            if os.path.lexists(staging.directory):
                staging.open()
        for path, folder in list(self.folders.items()):
            if not folder.exists and not self._try_to_stage(folder):
                del self.folders[path]
        self.links = [link for link in self.links if self._try_to_stage(link)]
        self.files = {index: file for index, file in self.files.items() if self._try_to_stage(file)}
        for staging in self.stagings:
            staging.drop_earlier()

    def _try_to_stage(self, item: Folder | File) -> bool:
        staging = item.staging if isinstance(item, Folder) else self._staging_of(item.folder)
        try:
            staging.open()
        except PermissionError as error:
            if len(self.stagings) == 1:
                raise
            self.note(error, item.target)
            return False
        try:
            if isinstance(item, Folder):
                self._stage_folder(item)
            else:
                self._stage_file(item, staging)
        except OSError as error:
            self.note(error, item.target)
            return False
        return True

    def _stage_folder(self, folder: Folder) -> str:
        if not folder.staged:
            name = os.path.basename(folder.target)
            path = (
                f"{self._stage_folder(folder.parent)}/{name}"
                if folder.parent
                else folder.staging.tree
            )
            with contextlib.suppress(FileExistsError):
                os.mkdir(path, folder.mode | stat.S_IRWXU)
            folder.staged = path
        return folder.staged

    def _stage_file(self, file: File, staging: Staging) -> None:
        name = file.entry.path.rpartition("/")[2]
        file.staged = f"{self._stage_folder(file.folder)}/{name}" if file.folder else staging.tree
        if staging.is_resumed and not file.entry.link and staging.take_over(file.staged):
            file.is_resumed = file.is_made = True
            _attributes.set_mode(file.staged, file.entry.mode & ~_attributes.umask() | 0o600)

    # ---- Room ----

    def _check_room(self) -> None:
        by_drive: dict[int, list[File]] = {}
        drives = {staging: os.stat(staging.home).st_dev for staging in self.stagings}
        for file in self.files.values():
            by_drive.setdefault(drives[self._staging_of(file.folder)], []).append(file)
        for files in by_drive.values():
            home = self._staging_of(files[0].folder).home
            drive = os.statvfs(home)
            free = drive.f_frsize * (drive.f_bavail if os.geteuid() else drive.f_bfree)
            at_once, in_turn = _room_for(files)
            if drive.f_blocks and in_turn > free:  # some shares tell nothing of their size
                amounts = f"it needs {-(-in_turn >> 20):,} MiB, and {free >> 20:,} MiB are free"
                cause = f"the disk is too full for this copy: {amounts}; make room and copy again"
                raise OSError(errno.ENOSPC, cause, self.target)
            self.is_tight |= bool(drive.f_blocks) and in_turn < at_once > 0.9 * free


def _room_for(files: list[File]) -> tuple[int, int]:
    """If all replace their old ones at the end, and if each does once it is whole."""
    at_once = used = most = 0
    for file in files:
        needed = file.entry.room
        if file.is_resumed:
            needed = max(needed - os.lstat(file.staged).st_blocks * 512, 0)
        at_once, used = at_once + needed, used + needed
        most = max(most, used)
        if file.old and file.old.st_nlink == 1:
            used -= file.old.st_blocks * 512
    return at_once, most


def _plain_names(path: str) -> list[str]:
    """Splits it into names, less all that some drive ignores in them."""
    plain = path.lower() if path.isascii() else unicodedata.normalize("NFD", path).casefold()
    return [name.rstrip(". ") for name in plain.split("/")]


def _check_told_apart(path: str, other: str, staging: Staging) -> None:
    pairs = zip(path.split("/"), other.split("/"), strict=True)
    if all(a == b or staging.confuses(a, b) for a, b in pairs):
        cause = f"this drive takes it for {other!r}; rename one of the two, or copy elsewhere"
        raise FileExistsError(errno.EEXIST, cause)


def _status_of(path: str) -> os.stat_result | None:
    try:
        return os.lstat(path)
    except (FileNotFoundError, NotADirectoryError):
        return None


def _check_fit(entry: Entry, old: os.stat_result, target: str) -> None:
    """Only a file or a link is ever replaced, and only by one of those."""
    is_replaceable = stat.S_ISREG(old.st_mode) or (
        stat.S_ISLNK(old.st_mode) and not os.path.isdir(target)
    )
    if stat.S_ISDIR(entry.mode) or not is_replaceable:
        kind = "directory" if stat.S_ISDIR(entry.mode) else "link" if entry.link else "file"
        cause = f"it is in the way of a {kind} of that name; move it, or copy elsewhere"
        raise FileExistsError(errno.EEXIST, cause, target)
