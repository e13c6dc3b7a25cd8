"""The processes that a command has left running. They are known by their environment, or by a file
that they map, since the helper is nobody's parent, and programs close the descriptors that they
inherit."""

import contextlib
import os
import time
from collections.abc import Iterator
from pathlib import Path

import psutil

from aiotbrdma import _settings

# A process shows no environment for a moment while it starts a program.
_LOOKS, _LOOK_SECONDS = 3, 0.02


def find(launcher: str, scratch: Path) -> list[int]:
    for look in range(_LOOKS):
        time.sleep(look and _LOOK_SECONDS)
        if found := list(_started_under(launcher, scratch)):
            return found
    return []


def _started_under(launcher: str, scratch: Path) -> Iterator[int]:
    for pid in psutil.pids():
        with contextlib.suppress(psutil.Error, OSError):
            is_named = psutil.Process(pid).environ().get(_settings.LAUNCHER) == launcher
            # A daemon writes its title over its environment.
            if is_named or os.fsencode(scratch.name) in Path(f"/proc/{pid}/maps").read_bytes():
                yield pid


def shares_our_errors(pid: int) -> bool:
    """Whether it has our standard error, as that or as its output."""
    for fd in (1, 2):
        with contextlib.suppress(OSError):
            if os.path.samestat(os.stat(f"/proc/{pid}/fd/{fd}"), os.fstat(2)):
                return True
    return False
