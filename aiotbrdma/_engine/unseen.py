"""The failures of a program's operations that nobody has looked at. Closing raises them, and those
that are left at the end make the program fail."""

import logging
import os
import sys
from collections.abc import Callable
from typing import Any, Protocol

from aiotbrdma._engine.native import lib
from aiotbrdma._engine.session import Session

logger = logging.getLogger("aiotbrdma")

_MOST_CHANNELS = 1024


class _Channel(Protocol):
    session: Session
    failures: dict[int, Any]


# They are kept here, since the program may have dropped their connections.
_channels: dict[_Channel, None] = {}
_failed_processes: set[int] = set()

os.register_at_fork(after_in_child=_channels.clear)


def add(channel: _Channel) -> None:
    if len(_channels) < _MOST_CHANNELS:
        _channels[channel] = None


def discard(channel: _Channel) -> None:
    _channels.pop(channel, None)


def dismiss(belongs: Callable[[Session], bool]) -> list[_Channel]:
    """Stops tracking these channels, and returns them. `flush` still finds their failures."""
    channels = [channel for channel in list(_channels) if belongs(channel.session)]
    for channel in channels:
        discard(channel)
    return channels


def raise_first(belongs: Callable[[Session], bool]) -> None:
    failures = [
        failed for channel in dismiss(belongs) for failed in channel.failures.copy().values()
    ]
    if errors := [failed.error() for failed in failures]:
        errors[0].add_note(f"{len(errors)} of the operations that nobody awaited failed")
        raise errors[0]


def is_failure(kind: type[BaseException] | None, error: object = None, *_: object) -> bool:
    """Whether the arguments of `__exit__` show a failure. `sys.exit(0)` is none."""
    return kind is not None and not (isinstance(error, SystemExit) and not error.code)


def ends_by_exception() -> bool:
    """Whether the program, or `asyncio.run`, is being left by one. Nothing is waited for then."""
    error = sys.exception() or getattr(sys, "last_value", None)
    return error is not None and is_failure(type(error), error)


def fail_at_exit(error: Exception) -> None:
    logger.error("an operation that nobody awaited has failed: %s", error)
    _failed_processes.add(os.getpid())
    lib.tbr_fail_at_exit()


def end_if_failed() -> None:
    """Exits with 1 after a failure, in a child of multiprocessing, which leaves by `os._exit`."""
    if os.getpid() in _failed_processes:
        sys.stdout.flush()
        os._exit(1)
