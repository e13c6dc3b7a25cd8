"""The secret that both ends of a rail prove, and the file that keeps the default one."""

import codecs
import contextlib
import logging
import os
import re
import secrets
import tempfile
from pathlib import Path

from aiotbrdma import _settings
from aiotbrdma._errors import AuthenticationError, explain

logger = logging.getLogger("aiotbrdma")

_LEAST_BYTES = 16
_MAX_FILE_BYTES = 65536
# The whole text is the secret. The prefix says which format made it.
_PREFIX = "aiotbrdma-secret-1-"


class Secret:
    """Found at first need, since shm rails have none."""

    def __init__(self, given: bytes | str | None) -> None:
        self._value: bytes | None = None
        self._remedy = "pass the same `secret` to both endpoints"
        if given is not None:
            if not isinstance(given, bytes | bytearray | str):
                raise TypeError(f"secret must be bytes or str, not {type(given).__name__}")
            value = given.encode() if isinstance(given, str) else bytes(given)
            self._value = _long_enough(value, "secret")

    def value(self) -> bytes:
        if self._value is None:
            try:
                self._value = self._find_default()
            except ValueError as error:
                raise AuthenticationError(str(error)) from None
        return self._value

    def _find_default(self) -> bytes:
        if text := _settings.secret():
            self._remedy = f"set {_settings.SECRET} to the same text on both hosts"
            return _long_enough(_trimmed(text), _settings.SECRET)
        path = secret_path()
        self._remedy = f"copy {path} to the same place on the other host"
        return read_or_create(path)

    def mismatch(self) -> AuthenticationError:
        return AuthenticationError(f"the peer has a different secret; {self._remedy}")


def secret_path() -> Path:
    configured = Path(os.environ.get("XDG_CONFIG_HOME", ""))
    directory = configured if configured.is_absolute() else Path("~/.config").expanduser()
    return directory / "aiotbrdma" / "secret"


def read_or_create(path: Path) -> bytes:
    try:
        if not path.exists():
            write_new(path, replace=False)
        with path.open("rb") as file:
            content = file.read(_MAX_FILE_BYTES + 1)
    except OSError as error:
        raise ValueError(
            f"cannot use {path}: {explain(error)}; or set {_settings.SECRET}"
        ) from None
    if len(content) > _MAX_FILE_BYTES:
        raise ValueError(f"{path} exceeds {_MAX_FILE_BYTES} bytes; is it the right file?")
    return _long_enough(_trimmed(content), str(path))


def write_new(path: Path, *, replace: bool) -> None:
    """Others see the file whole or not at all, and of two that race to make it, one wins."""
    path = path.resolve()
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    descriptor, draft = tempfile.mkstemp(dir=path.parent, prefix=".secret-")
    try:
        with os.fdopen(descriptor, "w") as file:
            file.write(f"{_PREFIX}{secrets.token_hex(32)}\n")
            file.flush()
            os.fsync(descriptor)
        with contextlib.suppress(FileExistsError):
            (os.replace if replace else os.link)(draft, path)
    finally:
        Path(draft).unlink(missing_ok=True)


def _trimmed(content: bytes) -> bytes:
    """Undoes what editors and shells do to a line of text."""
    if content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        with contextlib.suppress(UnicodeError):
            content = content.decode("utf-16").encode()
    return re.sub(rb"\r\n?", b"\n", content.removeprefix(codecs.BOM_UTF8)).strip()


def _long_enough(value: bytes, origin: str) -> bytes:
    if len(value) < _LEAST_BYTES:
        raise ValueError(
            f"{origin} has {len(value)} bytes and needs at least {_LEAST_BYTES}; "
            "use a long random one, such as secrets.token_hex(32)"
        )
    if _names_a_file(value):
        logger.warning(
            "%s is the path of a file, and that path itself, which others can guess, now serves as "
            "the secret; give the file's content, or give nothing to use %s",
            *(origin, secret_path()),
        )
    return value


def _names_a_file(value: bytes) -> bool:
    text = os.fsdecode(value)
    return text.endswith("aiotbrdma/secret") or os.path.isfile(text)
