"""The one import of the compiled module, and its constants under short names."""

import enum
import functools
import os
import weakref
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias

from aiotbrdma import _ffi
from aiotbrdma._ffi import ffi, lib

if TYPE_CHECKING:
    Library: TypeAlias = _ffi._Library
else:
    Library = object

__all__ = ["ffi", "lib"]

# A pointer of the engine's, or a buffer that cannot move or be resized while this object lives.
Handle: TypeAlias = Any

# Where the build has put its other products.
BUILT = Path(_ffi.__file__).parent

pin = ffi.from_buffer
NULL = ffi.NULL
_BYTES = ffi.typeof("char *")

PROTOCOL_VERSION = lib.TBR_PROTOCOL_VERSION
MAX_RAILS = lib.TBR_MAX_RAILS
CHANNELS = lib.TBR_CHANNELS
MAX_STRIPE = lib.TBR_MAX_STRIPE
GIDS, MOST_GIDS, SLOTS = lib.TBR_GIDS, lib.TBR_MOST_GIDS, range(1, lib.TBR_LAST_SLOT + 1)
SHM_BYTES = lib.TBR_SHM_BYTES
VERBS_POOL_BYTES = lib.TBR_VERBS_POOL_BYTES

RIGHTS = {"r": lib.TBR_MAY_READ, "w": lib.TBR_MAY_WRITE, "a": lib.TBR_MAY_MODIFY}

# A command is an opcode, or-ed with flags.
OPCODE = 0xFF
WRITE = lib.TBR_WRITE
READ = lib.TBR_READ
ACCUMULATE = lib.TBR_ACCUMULATE
FETCH_ADD = lib.TBR_FETCH_ADD
COMPARE_SWAP = lib.TBR_COMPARE_SWAP
SEND = lib.TBR_SEND
RECEIVE = lib.TBR_RECEIVE
RECEIVE_NOTIFICATION = lib.TBR_RECEIVE_NOTIFICATION
FENCE = lib.TBR_FENCE << 8
NOTIFY = lib.TBR_NOTIFY << 8
PROMPT = lib.TBR_PROMPT << 8
DELAYED_ACK = lib.TBR_DELAYED_ACK << 8
HALTS = lib.TBR_HALTS << 8
DETACHED = lib.TBR_DETACHED << 8

# The command of an accumulate is one of each.
REDUCTION_SHIFT = 40
ACCUMULATE_BY_OPERATOR = {
    "sum": lib.TBR_ACCUMULATE | lib.TBR_SUM << REDUCTION_SHIFT,
    "min": lib.TBR_ACCUMULATE | lib.TBR_MINIMUM << REDUCTION_SHIFT,
    "max": lib.TBR_ACCUMULATE | lib.TBR_MAXIMUM << REDUCTION_SHIFT,
    "prod": lib.TBR_ACCUMULATE | lib.TBR_PRODUCT << REDUCTION_SHIFT,
}
BITWISE_REDUCTIONS = {"band": lib.TBR_AND, "bor": lib.TBR_OR, "bxor": lib.TBR_XOR}
ELEMENTS: dict[str, int] = {
    name: getattr(lib, f"TBR_{name.upper()}") << REDUCTION_SHIFT
    for name in ["float16", "bfloat16", "float32", "float64"]
    + [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)]
}

SKIPPED_ROW = 2**64 - 1


class Status(enum.IntEnum):
    OK = lib.TBR_OK
    NO_REGION = lib.TBR_NO_REGION
    NO_RIGHT = lib.TBR_NO_RIGHT
    OUT_OF_RANGE = lib.TBR_OUT_OF_RANGE
    MISALIGNED = lib.TBR_MISALIGNED
    UNSUPPORTED = lib.TBR_UNSUPPORTED
    FAULT = lib.TBR_FAULT
    CANCELLED = lib.TBR_CANCELLED
    TOO_BIG = lib.TBR_TOO_BIG
    CLOSED = lib.TBR_CLOSED
    ABORTED = lib.TBR_ABORTED
    PEER_ABORTED = lib.TBR_PEER_ABORTED
    PEER_LOST = lib.TBR_PEER_LOST
    PEER_FAULTY = lib.TBR_PEER_FAULTY
    NO_MEMORY = lib.TBR_NO_MEMORY
    INVALID = lib.TBR_INVALID
    NO_PROGRESS = lib.TBR_NO_PROGRESS
    DEADLOCK = lib.TBR_DEADLOCK


class RailState(enum.IntEnum):
    UP = lib.TBR_RAIL_UP
    SILENT = lib.TBR_RAIL_SILENT
    BROKEN = lib.TBR_RAIL_BROKEN
    REMOVED = lib.TBR_RAIL_REMOVED


pointer_to = functools.partial(ffi.cast, _BYTES)


def memory_at(address: int, nbytes: int) -> Handle:
    """A buffer that keeps nothing alive."""
    return ffi.buffer(pointer_to(address), nbytes)


def shareable_memory(nbytes: int) -> Handle:
    """A buffer that peers on this host can map, or None if there is no more of that."""
    memory = lib.tbr_memory_new(nbytes)
    return ffi.buffer(ffi.gc(memory, lib.tbr_memory_free), nbytes) if memory else None


def memory_file(name: str, nbytes: int) -> int:
    """The descriptor of memory that cannot shrink."""
    return _descriptor(lib.tbr_memory_file(name.encode(), nbytes))


def process_fd(pid: int) -> int:
    return _descriptor(lib.tbr_process_fd(pid))


def _descriptor(fd: int) -> int:
    checked(fd >= 0)
    return fd


def checked(pointer: Handle) -> Handle:
    """Raises the C error number if a constructor returned NULL."""
    if not pointer:
        raise OSError(ffi.errno, os.strerror(ffi.errno))
    return pointer


def at_end(
    owner: object, release: Callable[..., object], *arguments: Any, keep: object
) -> Callable[[], object]:
    """Calls `release` once `owner` is gone, with `keep` still alive. A forked child never does."""
    pid = os.getpid()
    finalizer = weakref.finalize(owner, lambda _: os.getpid() == pid and release(*arguments), keep)
    finalizer.atexit = False
    return finalizer


def owned(pointer: Handle, free: Callable[[Handle], object], *parents: object) -> Handle:
    """Frees it with its last reference, and before its parents. So a thread that has taken the
    pointer can use it, whatever another thread closes meanwhile."""
    at_end(checked(pointer), free, ffi.cast(ffi.typeof(pointer), pointer), keep=parents)
    return pointer
