"""What the paths of a copy mean: as they do to GNU cp, and within the directory that is served."""

import errno
import glob
import hashlib
import itertools
import os
import stat
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from aiotbrdma.files._manifest import COARSEST_TIME_NS, STAGING_PREFIX, Manifest

MAX_SOURCES = 100_000


class Scope(NamedTuple):
    """Where paths begin, and may lead. Without a root, they are the user's own."""

    root: Path | None = None
    follows_links: bool = False
    # Whether they come from another host, and so through no shell.
    is_remote: bool = False

    def locate(self, text: str) -> str:
        """It keeps a slash at the end, which asks for a directory."""
        if not self.root:
            return os.path.expanduser(text or ".") if self.is_remote else text
        if text.startswith("/"):
            raise PermissionError(
                errno.EACCES, "a path is relative to the directory that is served"
            )
        if self.follows_links and ".." in text.split("/"):
            raise PermissionError(errno.EACCES, "where links are followed, a path may not have ..")
        self.check(path := os.path.join(self.root, text))
        return path

    def check(self, path: str | Path, shown: str | Path = "") -> None:
        root = self.root
        if (
            root
            and not self.follows_links
            and not Path(os.path.realpath(path)).is_relative_to(root)
        ):
            cause = "it leads outside the directory that is served"
            if Path(os.path.normpath(shown or path)).is_relative_to(root):
                cause += "; --follow-links lets peers read through such links, but never write"
            raise PermissionError(errno.EACCES, cause, str(shown or path))

    def describe(self, error: OSError) -> str:
        """With no word of where the served directory lies."""
        cause, place = error.strerror or str(error), error.filename
        if not isinstance(place, str | Path):
            return cause
        return f"{self.shown(place)!r}: {cause}"

    def shown(self, path: str | Path) -> str:
        return os.path.relpath(path, self.root) if self.root else str(path)

    def expand(self, text: str) -> list[str]:
        """A pattern, as a shell would have done at this end. A name that exists is no pattern."""
        is_literal = os.path.lexists(self.locate(text)) or not set("*?[") & set(text)
        may_expand = ".." not in text.split("/") if self.root else self.is_remote
        if is_literal or not may_expand:
            return [text]
        pattern = text if self.root else self.locate(text)
        found = itertools.islice(glob.iglob(pattern, root_dir=self.root), MAX_SOURCES + 1)
        return sorted(filter(self._may_name, found)) or [text]

    def _may_name(self, match: str) -> bool:
        try:
            self.locate(os.path.dirname(match.rstrip("/")))
        except PermissionError:
            return False
        return STAGING_PREFIX not in match


class Header(NamedTuple):
    """What comes before a manifest's entries. The destination's meaning depends on it."""

    # Empty for a directory's content, and for several sources.
    name: str
    is_directory: bool
    # Tells one set of several sources from another.
    several: str = ""


def name_of(text: str) -> str:
    name = text.rstrip("/").rpartition("/")[2]
    return "" if name in (".", "..") else name


def stat_source(path: str) -> os.stat_result:
    """Of what a link leads to."""
    try:
        status = os.stat(path)
    except OSError as error:
        if error.errno not in (errno.ENOENT, errno.ELOOP) or not os.path.islink(path):
            raise
        cause = "it is a broken link"
        raise OSError(error.errno, cause, path) from None
    if not stat.S_ISDIR(status.st_mode) and not stat.S_ISREG(status.st_mode):
        raise OSError(errno.EINVAL, "only files and directories can be copied", path)
    if not os.access(path, os.R_OK):
        raise PermissionError(errno.EACCES, os.strerror(errno.EACCES), path)
    return status


class Selection(NamedTuple):
    header: Header
    # By their names in the tree. A lone source is the tree, and has the empty name.
    paths: dict[str, str]
    failures: list[OSError]
    # The names that a source such as `dir/.` has brought, and that nobody has typed.
    contents: frozenset[str] = frozenset()
    # What was typed. Where nothing is served, no link may lead out of these.
    roots: tuple[str, ...] = ()
    # Paths within the tree that are left out.
    skipped: frozenset[str] = frozenset()


def select(texts: Sequence[str], scope: Scope) -> Selection:
    """Raises if nothing can be copied, or if two sources would land in one place."""
    texts = [match for text in texts for match in scope.expand(text)]
    if not 0 < len(texts) <= MAX_SOURCES:
        raise ValueError(f"a copy has 1 to {MAX_SOURCES} sources; name their directory")
    if len(texts) == 1:
        status = stat_source(path := scope.locate(texts[0]))
        header = Header(name_of(texts[0]), stat.S_ISDIR(status.st_mode))
        return Selection(header, {"": path}, [], roots=(path,))
    paths: dict[str, str] = {}
    failures, roots, contents = [], [], set[str]()
    for text in texts:
        try:
            stat_source(path := scope.locate(text))
            named = _by_name(text, path)
        except OSError as error:
            failures.append(error)
            continue
        roots.append(path)
        contents.update(() if name_of(text) else named)
        for name, path in named.items():
            if os.path.realpath(paths.setdefault(name, path)) != os.path.realpath(path):
                raise FileExistsError(
                    errno.EEXIST, f"two sources are named {name!r}; copy them apart"
                )
    if len(failures) == len(texts):
        raise failures[0]
    several = hashlib.sha256(os.fsencode("/".join(sorted(paths)))).hexdigest()
    return Selection(Header("", True, several), paths, failures, frozenset(contents), tuple(roots))


def _by_name(text: str, path: str) -> dict[str, str]:
    if name := name_of(text):
        return {name: path}
    return {name: os.path.join(path, name) for name in os.listdir(path)}


def target_of(destination: str, header: Header, scope: Scope) -> Path:
    """A copy goes into a directory that exists, and else takes the name given."""
    path = scope.locate(destination)
    try:
        mode = os.stat(path).st_mode
    except FileNotFoundError:
        _check_new(path, header)
        return Path(os.path.realpath(path))
    if stat.S_ISDIR(mode):
        scope.check(target := Path(os.path.realpath(path), header.name))
        return target
    if header.several:
        raise NotADirectoryError(errno.ENOTDIR, "several sources go only into a directory", path)
    # What /dev/stdout leads to may have no name.
    return Path(os.path.realpath(path) if stat.S_ISREG(mode) else path)


def is_whole_copy(target: Path, entries: Manifest) -> bool:
    """Whether the directory in which the target would be made has this tree's files already."""
    if not stat.S_ISDIR(entries[0].mode) or os.path.lexists(target):
        return False
    has_files = False
    for entry in entries:
        if not stat.S_ISREG(entry.mode):
            continue
        has_files = True
        try:
            status = os.lstat(target.parent / entry.path)
        except OSError:
            return False
        if (
            status.st_size != entry.size
            or abs(status.st_mtime_ns - entry.mtime_ns) >= COARSEST_TIME_NS
        ):
            return False
    return has_files


def _check_new(path: str, header: Header) -> None:
    bare = path.rstrip("/")
    if os.path.islink(bare):
        raise FileNotFoundError(errno.ENOENT, "it is a broken link; remove it first", path)
    if not name_of(path) or not os.path.isdir(os.path.dirname(bare) or "."):
        raise FileNotFoundError(
            errno.ENOENT, "no such directory; make it first", os.path.dirname(bare)
        )
    if header.several or (bare != path and not header.is_directory):
        advice = "make it first, or copy a whole directory to that name"
        raise FileNotFoundError(errno.ENOENT, f"no such directory; {advice}", path)
