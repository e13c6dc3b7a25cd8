"""A send queue and its completion queue, as numpy arrays."""

import errno
from typing import Any

import numpy as np

from aiotbrdma._api.buffers import Array
from aiotbrdma._engine.device import VerbsError, check, pointer_to
from aiotbrdma._engine.native import ffi, lib
from aiotbrdma.verbs._qp import QP
from aiotbrdma.verbs.direct._write_qp import WriteQP


def _dtype_of(struct: str) -> np.dtype[Any]:
    fields = {name: field for name, field in ffi.typeof(struct).fields if name != "unused"}
    return np.dtype(
        {
            "names": list(fields),
            "formats": [f"u{ffi.sizeof(field.type)}" for field in fields.values()],
            "offsets": [field.offset for field in fields.values()],
            "itemsize": ffi.sizeof(struct),
        }
    )


_REQUEST = _dtype_of("struct tbr_ring_request")
_WRITE = _dtype_of("struct tbr_ring_write")
_COMPLETION = _dtype_of("struct tbr_wc")
_DOORBELL = _dtype_of("struct tbr_doorbell")


class Rings:
    """Fill `requests`, raise the doorbell's `submitted`, and `ring`. One thread at a time may.

    Each count of the doorbell only grows, and names entry `count % entries` of its ring. The rings
    take all completions of the queue pair's `scq`.
    """

    def __init__(self, qp: QP | WriteQP) -> None:
        self._qp = qp
        self._entries = entries = 1 << max(qp.query()[1].cap.max_send_wr - 1, 0).bit_length()
        self._requests = np.zeros(entries, _WRITE if isinstance(qp, WriteQP) else _REQUEST)
        self._completions = np.zeros(entries, _COMPLETION)
        self._doorbell = np.zeros((), _DOORBELL)
        self._rings = rings = ffi.new("struct tbr_rings *", {"entries": entries})
        rings.doorbell = pointer_to(self._doorbell.ctypes.data)
        rings.completions = pointer_to(self._completions.ctypes.data)
        if isinstance(qp, WriteQP):
            rings.writes = pointer_to(self._requests.ctypes.data)
            rings.addr, rings.lkey = qp._mr.buf, qp._mr.lkey
            rings.remote_addr, rings.rkey = qp._remote_addr, qp._rkey
        else:
            rings.requests = pointer_to(self._requests.ctypes.data)
        self._counts = rings.doorbell

    @property
    def entries(self) -> int:
        return self._entries

    @property
    def requests(self) -> Array:
        return self._requests[:]

    @property
    def completions(self) -> Array:
        return self._completions[:]

    @property
    def doorbell(self) -> Array:
        """The caller moves `submitted` and `reaped`, and `ring` moves `taken` and `completed`."""
        return self._doorbell[...]

    def ring(self) -> None:
        """Posts as many requests as the send queue has room for, and fetches completions.

        A bad request raises, and it and all later ones are withdrawn.
        """
        self._rings.qp = _keeps_alive = self._qp._native
        if error := lib.tbr_rings_ring(self._rings):
            try:
                check(error)
            except VerbsError as refusal:
                if error not in (errno.ERANGE, errno.EOVERFLOW):
                    refusal.bad_wr = self._requests[self._counts.taken % self._entries].copy()
                    self._counts.submitted = self._counts.taken
                raise

    def reserve(self, count: int) -> Array:
        """The next free entries, as they were left. Fewer where the ring is full or wraps."""
        counts = self._counts
        first, free = (
            counts.submitted % self._entries,
            self._entries - (counts.submitted - counts.taken),
        )
        return self._requests[first : first + max(min(count, free), 0)]

    def submit(self, count: int) -> None:
        """Hands over that many of the reserved entries, and rings."""
        counts = self._counts
        if not 0 <= count <= self._entries - (counts.submitted - counts.taken):
            raise ValueError(f"there are not {count} free entries; submit only what `reserve` gave")
        counts.submitted += count
        self.ring()

    def reap(self) -> Array:
        """Rings, and returns the new completions, which stay valid until it is next rung."""
        self.ring()
        counts = self._counts
        first = counts.reaped % self._entries
        fresh = self._completions[first : first + counts.completed - counts.reaped]
        counts.reaped += len(fresh)
        return fresh
