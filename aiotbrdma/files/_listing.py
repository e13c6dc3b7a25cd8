"""Names, sizes and times of what is served."""

import contextlib
import os
import stat
from collections.abc import Iterator
from typing import NamedTuple

from aiotbrdma._errors import printable
from aiotbrdma.files._manifest import STAGING_PREFIX
from aiotbrdma.files._paths import Scope


class Listed(NamedTuple):
    # A directory's ends with a slash.
    name: str
    # Of what a link leads to. -1 for all but a file that can be copied.
    size: int
    mtime: int
    link: str


def entries_at(text: str, scope: Scope) -> Iterator[Listed]:
    """A directory's content, or else what is named. It blocks."""
    matches = scope.expand(text)
    if matches == [text] and stat.S_ISDIR(os.stat(path := scope.locate(text)).st_mode):
        names = sorted(name for name in os.listdir(path) if not name.startswith(STAGING_PREFIX))
        places = [(name, os.path.join(path, name)) for name in names]
    else:
        places = [(match.rstrip("/"), os.path.join(scope.locate(""), match)) for match in matches]
    for name, place in places:
        with contextlib.suppress(FileNotFoundError):
            yield _entry(name, place, scope)


def _entry(name: str, path: str, scope: Scope) -> Listed:
    status, link = os.lstat(path), ""
    if stat.S_ISLNK(status.st_mode):
        link = os.readlink(path)
        with contextlib.suppress(OSError):
            scope.check(path)
            status = os.stat(path)
    size = status.st_size if stat.S_ISREG(status.st_mode) else -1
    if stat.S_ISDIR(status.st_mode):
        name += "/"
    return Listed(name, size, int(status.st_mtime), link)


def read_page(entries: object) -> Iterator[Listed]:
    """A peer's."""
    for entry in entries if isinstance(entries, list) else [None]:
        match entry:
            case [str(name), int(size), int(mtime), str(link)] if abs(size) < 2**63:
                yield Listed(
                    printable(name, 4096), size, min(max(mtime, 0), 2**36), printable(link, 4096)
                )
            case _:
                raise ValueError("the peer's list of files is malformed")
