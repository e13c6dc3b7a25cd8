"""What all objects of a device share: closing one closes those that depend on it."""

import errno
import os
import weakref
from typing import Self

from aiotbrdma._engine.device import VerbsError
from aiotbrdma._engine.native import Handle

_resources: weakref.WeakSet["Resource"] = weakref.WeakSet()


class Resource:
    # Queue pairs stop before their regions go.
    _closes_late = False

    def __init__(self, handle: Handle, *parents: "Resource") -> None:
        self._handle = handle
        self._parents = parents
        self._children: weakref.WeakSet[Resource] = weakref.WeakSet()
        for parent in parents:
            parent._children.add(self)
        _resources.add(self)

    @property
    def _native(self) -> Handle:
        if (handle := self._handle) is None:
            cause = f"the {type(self).__name__} is closed, or was made before this process forked"
            raise VerbsError(errno.EBADF, cause)
        return handle

    def _stop(self) -> None:
        """Ends what it does. Its memory goes when the last call has returned."""

    def close(self) -> None:
        if self._handle is not None:
            for child in sorted(self._children, key=lambda child: child._closes_late):
                child.close()
        if self._handle is not None:  # a child may have closed it
            self._stop()
            self._handle = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


def _disown_in_child() -> None:
    for resource in list(_resources):
        resource._handle = None


os.register_at_fork(after_in_child=_disown_in_child)
