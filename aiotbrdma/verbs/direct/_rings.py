"""A send queue and its completion queue, as numpy arrays."""

import errno

import numpy as np

from aiotbrdma._api.buffers import Array
from aiotbrdma._engine import device
from aiotbrdma._engine.device import VerbsError
from aiotbrdma.verbs._qp import QP
from aiotbrdma.verbs.direct._write_qp import WriteQP

_REQUEST = np.dtype(device.layout_of("struct tbr_ring_request"))
_WRITE = np.dtype(device.layout_of("struct tbr_ring_write"))
_COMPLETION = np.dtype(device.layout_of("struct tbr_wc"))
_DOORBELL = np.dtype(device.layout_of("struct tbr_doorbell"))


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
        arrays, ends = {"doorbell": self._doorbell, "completions": self._completions}, {}
        arrays["writes" if isinstance(qp, WriteQP) else "requests"] = self._requests
        if isinstance(qp, WriteQP):
            ends = {"addr": qp._mr.buf, "lkey": qp._mr.lkey}
            ends |= {"remote_addr": qp._remote_addr, "rkey": qp._rkey}
        self._rings = device.new_rings(arrays, entries=entries, **ends)
        self._counts = self._rings.doorbell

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
        qp = self._qp._native
        try:
            device.ring(self._rings, qp)
        except VerbsError as refusal:
            if refusal.errno not in (errno.ERANGE, errno.EOVERFLOW):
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
