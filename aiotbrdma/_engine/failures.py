"""The one place where the engine's statuses become exceptions."""

from aiotbrdma._engine.native import Status
from aiotbrdma._errors import AccessError, ConnectionClosedError, PeerLostError, RdmaError

MAPPED_FILE = "if it maps a file, see that the disk has room and that the file is long enough"

_FAILURES: dict[int, tuple[type[Exception], str]] = {
    Status.NO_REGION: (
        AccessError,
        "{peer} has closed {subject}, or never granted it to this connection",
    ),
    Status.NO_RIGHT: (
        AccessError,
        "{peer} does not allow this on {subject}; it must register the buffer with 'r' in `access` "
        "for reads, 'w' for writes and 'a' for atomics and accumulate",
    ),
    Status.OUT_OF_RANGE: (AccessError, "the range lies outside {subject} of {peer}"),
    Status.MISALIGNED: (
        AccessError,
        "the element is not aligned to its size in {subject} of {peer}",
    ),
    Status.UNSUPPORTED: (RdmaError, "{peer} does not know this operation; upgrade aiotbrdma there"),
    Status.FAULT: (AccessError, "memory here or at {peer} refused the operation; " + MAPPED_FILE),
    Status.CLOSED: (ConnectionClosedError, "the connection to {peer} is closed"),
    Status.ABORTED: (ConnectionClosedError, "the connection to {peer} was aborted at this end"),
    Status.PEER_ABORTED: (ConnectionClosedError, "{peer} aborted the connection"),
    Status.PEER_LOST: (
        PeerLostError,
        "lost {peer}: it has exited, or no rail reached it within peer_timeout",
    ),
    Status.NO_PROGRESS: (
        PeerLostError,
        "timeout: a rail to {peer} connects but carries no data; see that both ends, and every "
        "switch or bridge between them, have the same MTU",
    ),
    Status.DEADLOCK: (
        ConnectionClosedError,
        "timeout: this end and {peer} both closed, each with messages that the other did not "
        "receive; receive before you close, or abort",
    ),
    Status.PEER_FAULTY: (PeerLostError, "dropped {peer}, which broke the protocol"),
    Status.NO_MEMORY: (MemoryError, "out of memory on the connection to {peer}"),
    Status.INVALID: (ValueError, "the range does not fit into 64 bits"),
}


def failure(status: int, peer: str, region_name: str | None = None) -> Exception:
    kind, text = _FAILURES.get(status, (RdmaError, "{peer} refused the operation"))
    subject = "the region" if region_name is None else f"region {region_name!r}"
    return kind(text.format(peer=f"peer {peer!r}", subject=subject))
