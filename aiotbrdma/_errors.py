"""The exceptions. All that a peer or a rail causes derive from RdmaError.

RdmaError
├── AccessError
├── AuthenticationError
├── CallError
├── TokenError             also a ValueError
├── MismatchError          also a ValueError
├── ConnectError           also a ConnectionError
├── ConnectionClosedError  also a ConnectionError
└── PeerLostError          also a ConnectionError
"""

import errno
import functools
import traceback
from collections.abc import Callable, Sequence
from typing import Any, TypeVar, cast

_Function = TypeVar("_Function", bound=Callable[..., Any])


class RdmaError(Exception):
    """The root of all errors that a peer or a rail causes."""


class AccessError(RdmaError):
    """The peer refused one operation. The connection stays usable."""


class AuthenticationError(RdmaError):
    """The two ends could not prove the same secret."""


class CallError(RdmaError):
    """The peer has no handler of that name, or its handler failed. The connection stays usable."""


class TokenError(RdmaError, ValueError):
    """A region's token or description is damaged, or describes something unsafe."""


class MismatchError(RdmaError, ValueError):
    """The ranks of a group called different collectives, or joined it with different sizes."""

    # What each rank called, if it was a collective.
    calls: Sequence[str] = ()


class ConnectError(RdmaError, ConnectionError):
    """No rail came up."""


class ConnectionClosedError(RdmaError, ConnectionError):
    """One of the two ends closed or aborted the connection."""


class PeerLostError(RdmaError, ConnectionError):
    """The peer died, broke the protocol, or was unreachable for `peer_timeout`."""


def printable(text: object, limit: int = 255) -> str:
    """A peer's text, made safe for terminals and logs."""
    return "".join(letter if letter.isprintable() else "?" for letter in str(text)[:limit])


def explain(error: BaseException) -> str:
    """An error's cause in a few words, without the number that OSError puts first."""
    if isinstance(error, OSError) and error.errno == errno.EMFILE:
        return "Too many open files; raise the limit of descriptors with `ulimit -n`"
    if isinstance(error, OSError) and error.strerror:
        return error.strerror
    return str(error) or (
        "no answer before the timeout" if isinstance(error, TimeoutError) else repr(error)
    )


def describe(error: BaseException) -> str:
    """For a terminal: the same, after the file that it concerns."""
    place = f"{error.filename}: " if isinstance(error, OSError) and error.filename else ""
    return printable(place + explain(error), 4096)


def release_frames(error: BaseException) -> None:
    """Drops the variables of the calls that it has just ended. A view of the caller's buffer among
    them would keep that from being closed or resized while the error is handled."""
    traceback.clear_frames(error.__traceback__)
    if isinstance(error, TimeoutError) and error.__cause__:  # the cancellation behind it
        traceback.clear_frames(error.__cause__.__traceback__)


def releasing_frames(function: _Function) -> _Function:
    @functools.wraps(function)
    def call(*arguments: Any) -> Any:
        try:
            return function(*arguments)
        except BaseException as error:
            release_frames(error)
            raise

    return cast(_Function, call)
