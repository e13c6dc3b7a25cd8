"""The environment variables. Each is read here alone, and one that is empty counts as not set."""

import difflib
import math
import os
import re
from pathlib import Path

SECRET = "AIOTBRDMA_SECRET"
INTERFACES = "AIOTBRDMA_INTERFACES"
RAILS = "AIOTBRDMA_RAILS"
ENCRYPT = "AIOTBRDMA_ENCRYPT"
PEER_TIMEOUT = "AIOTBRDMA_PEER_TIMEOUT"
REPLACE_GLOO = "AIOTBRDMA_REPLACE_GLOO"
# Set by `aiotbrdma run`, for its libraries.
LAUNCHER = "AIOTBRDMA_LAUNCHER"
DEVICE_FILES = "AIOTBRDMA_DEVICE_FILES"
REPLACEMENT_MARK = "replaced-gloo"

_ON, _OFF = ("1", "on", "true", "yes"), ("0", "off", "false", "no")
_DIRECTORIES = {"SYSFS": "/sys", "CONFIGFS": "/sys/kernel/config", "DEV": "/dev"}
_PREFIX = "AIOTBRDMA_"
_KNOWN = [SECRET, INTERFACES, RAILS, ENCRYPT, PEER_TIMEOUT, REPLACE_GLOO, LAUNCHER, DEVICE_FILES]
_KNOWN += [_PREFIX + name for name in _DIRECTORIES]
_OF_BUILD_AND_TESTS = re.compile(_PREFIX + r"(WERROR|NO_SKIPS|SOAK_SECONDS|TEST_\w+)")


def _text(variable: str) -> str:
    return os.environ.get(variable, "").strip()


def _not_understood(variable: str, forms: str) -> ValueError:
    return ValueError(f"{variable} is {_text(variable)!r}; set it to {forms}")


def check_names() -> None:
    """Raises ValueError for a misspelt variable, which would leave its setting at the default."""
    for name in os.environ:
        if name in _KNOWN or _OF_BUILD_AND_TESTS.fullmatch(name) or not _text(name):
            continue
        spelling = name.upper()
        if not spelling.startswith(("AIO", "TBRDMA")):
            continue
        similar = difflib.get_close_matches(spelling, _KNOWN, 1, cutoff=0.85)
        if similar or spelling.startswith(_PREFIX):
            choices = similar[0] if similar else f"one of {', '.join(_KNOWN[:6])}"
            raise ValueError(f"aiotbrdma has no variable {name}; unset it, or write {choices}")


def secret() -> bytes:
    """As bytes, which are then trimmed as the secret's file is, since the two must read alike."""
    return os.environb.get(SECRET.encode(), b"").strip()


def _switch(variable: str) -> bool | None:
    if (text := _text(variable).lower()) not in ("", *_ON, *_OFF):
        raise _not_understood(variable, f"one of {', '.join(_ON)}, or of {', '.join(_OFF)}")
    return text in _ON if text else None


def encrypt() -> bool | None:
    return _switch(ENCRYPT)


def replaces_gloo() -> bool:
    return bool(_switch(REPLACE_GLOO))


def replacement_mark() -> Path | None:
    """The file by which `aiotbrdma run` learns that gloo was replaced."""
    directory = Path(_text(DEVICE_FILES))
    return directory / REPLACEMENT_MARK if _text(DEVICE_FILES) and directory.is_dir() else None


def peer_timeout() -> float | None:
    if not _text(PEER_TIMEOUT):
        return None
    try:
        seconds = float(_text(PEER_TIMEOUT))
    except ValueError:
        seconds = math.nan
    if not seconds > 0:
        raise _not_understood(PEER_TIMEOUT, "a positive number of seconds, such as 30 or 2.5")
    return seconds


def interfaces() -> str:
    return _text(INTERFACES)


def rails() -> list[str]:
    """A space or semicolon parts two only before a scheme, since a shm name may hold one."""
    urls = re.split(r",|[\s;]+(?=\w+://)", _text(RAILS))
    return [url.strip() for url in urls if url.strip()]


def directory(name: str) -> Path:
    """Where the kernel's SYSFS, CONFIGFS or DEV is."""
    return Path(_text(f"AIOTBRDMA_{name}") or _DIRECTORIES[name]).expanduser()
