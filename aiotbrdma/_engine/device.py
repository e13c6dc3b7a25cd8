"""The engine's verbs device, and the ownership of its objects."""

import os
import weakref
from collections.abc import Callable
from typing import Any

from aiotbrdma._engine.engine import Engine
from aiotbrdma._engine.native import Handle, Library, ffi, lib
from aiotbrdma._engine.session import Session


class VerbsError(OSError):
    """The device refused a call. `errno` is what libibverbs would return."""

    bad_wr: object = None
    """If it refused a request of a chain, that one. Those before it were posted."""

    @property
    def error_code(self) -> int | None:
        """`errno`, under its name in pyverbs."""
        return self.errno


def check(error: int) -> None:
    if error:
        raise VerbsError(error, ffi.string(lib.tbr_why()).decode())


def at_end(
    owner: object, release: Callable[..., object], *arguments: Any, keep: object
) -> Callable[[], object]:
    """Calls `release` once `owner` is gone, with `keep` still alive. A forked child never does."""
    pid = os.getpid()
    finalizer = weakref.finalize(owner, lambda _: os.getpid() == pid and release(*arguments), keep)
    finalizer.atexit = False
    return finalizer


def owned(pointer: Handle, free: Callable[[Handle], object], *parents: object) -> Handle:
    """Frees it only when no call can be using it, and before its parents."""
    check(0 if pointer else ffi.errno)
    at_end(pointer, free, ffi.cast(ffi.typeof(pointer), pointer), keep=parents)
    return pointer


def address_of(memory: Handle) -> int:
    return int(ffi.cast("uintptr_t", memory))


def pointer_to(address: int) -> Handle:
    return ffi.cast("void *", address)


class Device:
    """An engine has one at most, which stops with it."""

    def __init__(self, engine: Engine) -> None:
        engine.check_usable()
        self._lib: Library = engine.lib
        native = self._lib.tbr_device_new(engine.native)
        self.native = owned(native, lib.tbr_device_free) if self._lib is lib else native

    def attach(self, gid: bytes, outgoing: Session, incoming: Session) -> None:
        """The sessions must be kept until the GID is detached."""
        outgoing.has_guests = incoming.has_guests = True
        if error := self._lib.tbr_device_attach(self.native, gid, outgoing.native, incoming.native):
            raise OSError(error, os.strerror(error))

    def detach(self, gid: bytes) -> None:
        self._lib.tbr_device_detach(self.native, gid)

    def close(self) -> None:
        self._lib.tbr_device_close(self.native)
