"""One region, whose parts lie in any buffers."""

import bisect
import operator
import threading
from typing import NamedTuple

from aiotbrdma._api.buffers import Buffer
from aiotbrdma._engine import device
from aiotbrdma._engine.native import NULL, Handle
from aiotbrdma.verbs import enums
from aiotbrdma.verbs._memory import PD, Keyed, pin_in_place

_CHANGING = enums.IBV_ACCESS_REMOTE_WRITE | enums.IBV_ACCESS_REMOTE_ATOMIC


class _Part(NamedTuple):
    start: int
    end: int
    memory: Handle


class MappedRegion(Keyed):
    """`length` addresses from 0, for peers, under one `rkey`. At first none is mapped.

    A request may span parts. One that touches an unmapped byte fails with an access error.
    """

    def __init__(self, pd: PD, length: int, access: int) -> None:
        if not 0 <= operator.index(length) < 2**64:
            raise ValueError(f"a region has 0 to 2**64-1 bytes, not {length}")
        self._access = access | enums.IBV_ACCESS_LOCAL_WRITE if access & _CHANGING else access
        # In order. It only keeps the buffers alive.
        self._parts: list[_Part] = []
        self._changing: list[Handle] = []
        self._lock = threading.Lock()
        super().__init__(pd, NULL, length, self._access, (self._parts, self._changing))

    def map(self, offset: int, buffer: Buffer) -> None:
        """Puts a buffer there, such as an array or an `mmap` of a file or device, in place.

        When this returns, no peer touches what was there before.
        """
        memory = pin_in_place(buffer, self._access)
        self._replace(offset, len(memory), memory)

    def unmap(self, offset: int, length: int) -> None:
        """When this returns, no peer touches what was there."""
        self._replace(offset, length, None)

    def _replace(self, start: int, length: int, memory: Handle) -> None:
        start, end = operator.index(start), operator.index(start) + operator.index(length)
        if not 0 <= start <= end <= self.length:
            raise ValueError(f"{length} bytes at {start} lie outside the region's {self.length}")
        with self._lock:
            parts = self._parts
            first = bisect.bisect_right(parts, start, key=lambda part: part.end)
            last = bisect.bisect_left(parts, end, key=lambda part: part.start)
            old = parts[first:last]
            new = [
                *(part._replace(end=start) for part in old[:1] if part.start < start),
                *([] if memory is None else [_Part(start, end, memory)]),
                *(part._replace(start=end) for part in old[-1:] if part.end > end),
            ]
            # If Ctrl-C comes after the call, the buffer must still stay alive.
            self._changing.append(memory)
            device.map_mr(
                self._native, self.rkey, start, length, NULL if memory is None else memory
            )
            if length:
                parts[first:last] = new
            self._changing.pop()

    def _stop(self) -> None:
        with self._lock:
            super()._stop()
            self._parts.clear()
            self._changing.clear()

    def __repr__(self) -> str:
        return f"<MappedRegion of {self.length} bytes in {len(self._parts)} parts>"
