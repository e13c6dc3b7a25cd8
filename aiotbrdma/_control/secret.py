"""The secret that both ends of a rail prove, and the file that keeps the default one."""

import codecs
import contextlib
import hashlib
import logging
import os
import re
import secrets
import stat
import tempfile
from pathlib import Path

from aiotbrdma import _settings
from aiotbrdma._errors import AuthenticationError, explain

logger = logging.getLogger("aiotbrdma")

_LEAST_BYTES = 16
_MAX_FILE_BYTES = 65536
# The whole text is the secret. The prefix says which format made it.
_PREFIX = "aiotbrdma-secret-1-"

_QUOTES = "\"'\u2018\u2019\u201c\u201d"
_PLACEHOLDING = "placeholder|password|changeme|example|default|replace|change|insert|dummy|paste"
_PLACEHOLDING += "|your|here|todo"
_FILLING = "aiotbrdma|production|something|please|random|secret|secure|shared|string|strong|super"
_FILLING += "|token|value|goes|long|this|with|key|own|put|the|it|in|me|my|to|a"
# Each matches a whole text, and so closely that a random one has no real chance to.
_SLIPS = {
    "a variable or a command that no shell has expanded": (
        r"\$([A-Z_][A-Z0-9_]*|[a-z_]+|env:\w+)(/[\w./-]*)?|\$\{\w+(:?[-=?].*)?\}[\w./-]*"
        r"|%[A-Z0-9_]+%|\$?\{\{\s*[\w.]+(\s.*)?\}\}|(\$\(|`)(<?[a-z/~$._-]+|.* .*)[)`]"
        r"|(cat [~/$.]|openssl rand |secrets\.token_|os\.urandom\().*"
    ),
    "a file's path, or a text about the secret": (
        r"(~|\.\.?|file:/)/(?=.*[a-z]{4})[\w./ -]+|/(etc|home|mnt|opt|root|run|srv|tmp|usr|var)/.*"
        rf"|.*(aiotbrdma/secret|{_settings.SECRET}|No such file or directory).*"
        r"|/[A-Za-z][a-z]{2,}(/[a-z0-9._-]{2,})+|[\w.:/\\-]+[/\\][\w.-]+\.(key|secret|txt|pem|env)"
        r"|Fingerprint: \w{8}"
    ),
    "a placeholder": (
        rf"<([a-z0-9_-]+|[A-Z0-9_-]+|[\w.,'-]+ .*)>|{_PREFIX}.{{0,15}}"
        rf"|(?i:(?=.*({_PLACEHOLDING}))({_PLACEHOLDING}|{_FILLING}|[\W\d_])++)"
    ),
    "one short text, repeated": r"(.{0,4}?)\1+",
}


class Secret:
    """An endpoint's secret. The default is found at first need, since shm rails have none."""

    def __init__(self, given: bytes | str | None) -> None:
        self._value: bytes | None = None
        self._remedy = "pass the same `secret` to both endpoints"
        if given is not None:
            if not isinstance(given, bytes | bytearray | str):
                raise TypeError(f"secret must be bytes or str, not {type(given).__name__}")
            value = given.encode() if isinstance(given, str) else bytes(given)
            self._value = checked(value, "secret")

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
            return checked(_trimmed(text), _settings.SECRET)
        path = secret_path()
        self._remedy = f"run `aiotbrdma pair`, or copy {path} to the same place on the other host"
        return read_or_create(path)

    def mismatch(self) -> AuthenticationError:
        return AuthenticationError(f"the peer has a different secret; {self._remedy}")


def secret_path() -> Path:
    configured = Path(os.environ.get("XDG_CONFIG_HOME", ""))
    directory = configured if configured.is_absolute() else Path("~/.config").expanduser()
    return directory / "aiotbrdma" / "secret"


def default_source() -> str:
    return _settings.SECRET if _settings.secret() else str(secret_path())


def read_or_create(path: Path) -> bytes:
    try:
        if not path.exists():
            write_new(path, replace=False)
        with path.open("rb") as file:
            _make_private(file.fileno(), path)
            content = file.read(_MAX_FILE_BYTES + 1)
    except OSError as error:
        raise ValueError(
            f"cannot use {path}: {explain(error)}; or set {_settings.SECRET}"
        ) from None
    if len(content) > _MAX_FILE_BYTES:
        raise ValueError(f"{path} exceeds {_MAX_FILE_BYTES} bytes; is it the right file?")
    return checked(_trimmed(content), str(path))


def _make_private(descriptor: int, path: Path) -> None:
    status = os.fstat(descriptor)
    if not status.st_mode & 0o077:
        return
    if status.st_uid == os.geteuid() and stat.S_ISREG(status.st_mode):
        with contextlib.suppress(OSError):
            os.fchmod(descriptor, status.st_mode & 0o700)
    if os.fstat(descriptor).st_mode & 0o077:  # some file systems ignore modes
        raise ValueError(
            f"other users have access to {path}, and its mode cannot be changed; "
            f"put a copy of your own there, with mode 600, or set {_settings.SECRET}"
        )
    logger.warning(
        "other users had access to %s, and now have none; if you do not trust them, "
        "run `aiotbrdma secret --replace`",
        path,
    )


def write_new(path: Path, *, replace: bool) -> None:
    value = f"{_PREFIX}{secrets.token_hex(32)}".encode()
    if write(path, value, replace=replace):
        _unshared_mark(path).write_text(_identity(path, value))


def write(path: Path, value: bytes, *, replace: bool) -> bool:
    """Writes the file atomically. Of two that race to make it, only one gets True."""
    path = path.resolve()
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    descriptor, draft = tempfile.mkstemp(dir=path.parent, prefix=".secret-")
    try:
        with os.fdopen(descriptor, "wb") as file:
            file.write(value + b"\n")
            file.flush()
            os.fsync(descriptor)
        (os.replace if replace else os.link)(draft, path)
    except FileExistsError:
        return False
    finally:
        Path(draft).unlink(missing_ok=True)
    return True


def fingerprint(value: bytes) -> str:
    return hashlib.sha256(b"aiotbrdma fingerprint " + value).hexdigest()[:8]


def _unshared_mark(path: Path) -> Path:
    return path.resolve().with_name(".unshared")


def _identity(path: Path, value: bytes) -> str:
    """Identifies this very file, so that a copy of the whole folder differs."""
    return f"{fingerprint(value)} {path.stat().st_ino}\n"


def may_be_shared(path: Path) -> bool:
    """False only if it was made here, and no other host is known to have it."""
    with contextlib.suppress(OSError, ValueError):
        return _unshared_mark(path).read_text() != _identity(path, read_or_create(path))
    return True


def note_as_shared() -> None:
    """Notes that another host has the default secret."""
    if not _settings.secret():
        with contextlib.suppress(OSError):
            _unshared_mark(secret_path()).unlink()


def _trimmed(content: bytes) -> bytes:
    """Undoes what editors and shells do to a line of text."""
    if content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        with contextlib.suppress(UnicodeError):
            content = content.decode("utf-16").encode()
    return re.sub(rb"\r\n?", b"\n", content.removeprefix(codecs.BOM_UTF8)).strip()


def checked(value: bytes, origin: str) -> bytes:
    """Returns the value if it can be a secret. Errors never show it: it may be close to one."""
    if len(value) < _LEAST_BYTES:
        raise ValueError(
            f"{origin} has {len(value)} bytes and needs at least {_LEAST_BYTES}; "
            "use a long random one, such as secrets.token_hex(32)"
        )
    if slip := _slip_in(os.fsdecode(value).strip()):
        raise ValueError(
            f"{origin} looks like {slip}; give the secret itself, such as the content of the "
            "file that `aiotbrdma secret` makes"
        )
    return value


def _slip_in(text: str) -> str | None:
    bare = text.strip(_QUOTES)
    for slip, pattern in _SLIPS.items():
        if re.fullmatch(pattern, bare, re.DOTALL):
            return slip
    if re.fullmatch(rf"[{_QUOTES}][\w +/=.-]{{16,}}[{_QUOTES}]", text):
        return "a text in quotes that no shell has removed"
    return "a file's path" if os.path.isfile(text) else None
