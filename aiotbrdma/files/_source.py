"""Listing and reading what is copied. All of this blocks, and so runs on threads."""

import errno
import os
import stat
from array import array
from collections.abc import Iterator, Sequence
from operator import attrgetter
from typing import NamedTuple

from aiotbrdma.files._manifest import (
    PAGE_ENTRIES,
    STAGING_PREFIX,
    Group,
    Manifest,
    Piece,
    Problems,
    Verdict,
    pack,
    read_piece,
    statuses_in,
    stays_inside,
)
from aiotbrdma.files._paths import Scope, Selection, stat_source

# It changes whenever the file is written or replaced, even if its time is set back.
_identity_of = attrgetter("st_dev", "st_ino", "st_size", "st_mtime_ns", "st_ctime_ns")
_LATEST_NS = 2**63 - 1


class _Step(NamedTuple):
    path: str
    # Where it lies on this host.
    place: str
    # The directories above it, and how many of the nearest were reached by no link. That is -1 for
    # what was typed.
    above: frozenset[tuple[int, int]] = frozenset()
    depth: int = -1


class Source:
    """What cannot be read is noted as a problem, and the rest goes on."""

    def __init__(self, selection: Selection, scope: Scope, *, keeps_links: bool) -> None:
        self.header, self._selection = selection.header, selection
        self._scope, self._keeps_links = scope, keeps_links
        roots = [scope.root] if scope.root else selection.roots
        self._roots = {os.path.realpath(root) for root in roots}
        self.entries = Manifest()
        self.problems, self._failed = Problems(), set[int]()
        # Where the directories lie on this host, and the files that were typed or are linked to.
        self._places: dict[str, str] = {}
        # The hash of each entry's identity.
        self._signatures = array("q")
        for failure in selection.failures:
            self._note(failure)

    def _note(self, error: OSError) -> None:
        self.problems.note(error.errno, self._scope.describe(error))

    # ---- Walking ----

    def walk(self) -> Iterator[None]:
        """Fills `entries`, and pauses after each directory."""
        if self.header.several:
            self._add_other("", stat.S_IFDIR)
        steps = [
            _Step(name, place, depth=0 if name in self._selection.contents else -1)
            for name, place in reversed(self._selection.paths.items())
            if not name.startswith(STAGING_PREFIX)
        ]
        while steps:
            try:
                self._visit(steps.pop(), steps)
            except OSError as error:
                if not self.entries:
                    raise
                self._note(error)
            yield

    def _add_other(self, path: str, mode: int, link: str = "") -> None:
        directory, _, name = path.rpartition("/")
        self.entries.add(Group(directory, [name], [mode], link=link))
        self._signatures.append(0)

    def _add_files(self, directory: str, names: list[str], statuses: list[os.stat_result]) -> None:
        modes = array("q", [stat.S_IFREG | status.st_mode & 0o777 for status in statuses])
        sizes = array("q", [status.st_size for status in statuses])
        rooms = array("q", [status.st_blocks * 512 for status in statuses])
        self.entries.add(Group(directory, names, modes, _times_of(statuses), sizes, rooms))
        self._signatures.extend(map(hash, map(_identity_of, statuses)))

    def _visit(self, step: _Step, steps: list[_Step]) -> None:
        path, place, above, depth = step
        if is_link := os.path.islink(place):
            may_stay = stays_inside(text := os.readlink(place), depth)
            if self._keeps_links and may_stay:
                return self._add_other(path, stat.S_IFLNK, text)
            self._check_link(step, "; --links copies it as a link" if may_stay else "")
        status = stat_source(place)
        self._places[path] = place
        if stat.S_ISREG(status.st_mode):
            directory, _, name = path.rpartition("/")
            return self._add_files(directory, [name], [status])
        prefix = f"{path}/" if path else ""
        names = sorted([name for name in os.listdir(place) if not name.startswith(STAGING_PREFIX)])
        if skipped := self._selection.skipped:
            names = [name for name in names if prefix + name not in skipped]
        self._add_other(path, status.st_mode & (stat.S_IFDIR | 0o777))
        inner = above | {(status.st_dev, status.st_ino)}, 0 if is_link else depth + 1
        for name in reversed(self._add_plain_files(path, names)):
            steps.append(_Step(prefix + name, os.path.join(place, name), *inner))
        return None

    def _add_plain_files(self, directory: str, names: list[str]) -> list[str]:
        """Adds the regular files among the names, which need no visit. Returns the others."""
        others = []
        for start in range(0, len(names), PAGE_ENTRIES):
            some, files, statuses = names[start : start + PAGE_ENTRIES], [], []
            for name, status in zip(some, statuses_in(self._places[directory], some), strict=True):
                if status and stat.S_ISREG(status.st_mode):
                    files.append(name)
                    statuses.append(status)
                else:
                    others.append(name)
            if files:
                self._add_files(directory, files, statuses)
        return others

    def _check_link(self, step: _Step, advice: str) -> None:
        self._scope.check(step.place)
        if not os.path.exists(step.place):
            raise OSError(errno.ENOENT, f"it is a broken link{advice}", step.place)
        if step.depth >= 0:
            self._check_is_inside(os.path.realpath(step.place), step.place)
        if ((status := os.stat(step.place)).st_dev, status.st_ino) in step.above:
            raise OSError(errno.ELOOP, f"it is a link to a directory above it{advice}", step.place)

    def _check_is_inside(self, real: str, place: str) -> None:
        while real not in self._roots and not self._scope.follows_links:
            if real == "/":
                cause = (
                    "it is a link that leads out of the folder; --follow-links sends what is there"
                )
                raise PermissionError(errno.EACCES, cause, place)
            real = real.rpartition("/")[0] or "/"

    # ---- Reading ----

    def read(
        self, pieces: Sequence[Piece], known: Sequence[str | None], buffer: memoryview
    ) -> tuple[list[Verdict], int]:
        return pack(pieces, known, buffer, self._read_piece)

    def _read_piece(self, piece: Piece, _theirs: str | None, data: memoryview) -> Verdict:
        """Returns False unless it is still the file that the walk found."""
        index, offset, _ = piece
        entry = self.entries[index]
        directory, _, name = entry.path.rpartition("/")
        place = self._places.get(entry.path) or f"{self._places[directory].rstrip('/')}/{name}"
        try:
            fd = os.open(place, os.O_RDONLY | os.O_NONBLOCK | os.O_NOCTTY)
            try:
                digest = read_piece(fd, offset, data, may_be_hole=entry.room < entry.size)
                if digest is None or hash(_identity_of(os.fstat(fd))) != self._signatures[index]:
                    raise OSError(errno.ESTALE, "it changed while it was copied")
                # A link may have taken the place of a directory above it during the walk.
                self._check_is_inside(os.readlink(f"/proc/self/fd/{fd}"), place)
            finally:
                os.close(fd)
        except OSError as error:
            if index not in self._failed:
                self._failed.add(index)
                self._note(OSError(error.errno, error.strerror, place))
            return False
        return digest


def _times_of(statuses: list[os.stat_result]) -> Sequence[int]:
    times = [status.st_mtime_ns for status in statuses]
    try:
        return array("q", times)
    except OverflowError:  # some file systems keep years beyond 2262
        return [max(-_LATEST_NS, min(time, _LATEST_NS)) for time in times]
