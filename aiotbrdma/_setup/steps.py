"""One change of `aiotbrdma setup`, which a dry run only names."""

import functools
import os
import shutil
import subprocess
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

from aiotbrdma._setup.cables import SYSTEM_PATH
from aiotbrdma._setup.system_files import text_of


class Step(NamedTuple):
    text: str
    # Without one, the text is a remark.
    action: Callable[[], object] | None = None


def has(program: str) -> bool:
    return bool(shutil.which(program, path=SYSTEM_PATH))


def _run(*command: str) -> subprocess.CompletedProcess[str]:
    env = {"PATH": SYSTEM_PATH, "LC_ALL": "C"}
    return subprocess.run(command, env=env, capture_output=True, text=True, errors="replace")


def output_of(*command: str) -> str | None:
    """Runs it, and returns what it prints, or None if it fails or is not installed."""
    result = _run(*command) if has(command[0]) else None
    return result.stdout if result and not result.returncode else None


def call(*command: str) -> None:
    if (result := _run(*command)).returncode:
        raise OSError(" ".join(f"{command[0]}: {result.stderr or result.stdout}".split()))


def calling(text: str, *command: str) -> Step:
    return Step(text, functools.partial(call, *command))


def keeping(path: Path, text: str | None, *after: Step, mode: int = 0o644) -> Iterator[Step]:
    """The file gets this text, or with None is removed. If that is a change, the others follow."""
    if text is None and os.path.lexists(path):
        yield Step(f"remove {path}", path.unlink)
        yield from after
    elif text is not None and (text_of(path) != text or not _is_safe(path)):
        yield Step(f"write {path}", functools.partial(_write, path, text, mode))
        yield from after


def _is_safe(path: Path) -> bool:
    status = path.lstat()
    return status.st_uid in (0, os.geteuid()) and not status.st_mode & 0o022


def _write(path: Path, text: str, mode: int) -> None:
    """As a new file, since the old one may be a link, or belong to the user who saved it."""
    path.parent.mkdir(parents=True, exist_ok=True)
    (draft := path.with_name(f".{path.name}.new")).unlink(missing_ok=True)
    draft.touch(0o600)
    draft.write_text(text)
    draft.chmod(mode)
    draft.replace(path)
