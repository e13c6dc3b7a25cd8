"""The life of one end of a stream, as a state machine. It does no I/O and reads no clock.

A frame sent to an end that is not open can hang the cable, and closing sends a frame too. So:

- Bytes are written only while CONFIRMED or LENT.
- An end that sees the other close follows at once, while that one still receives.
- Openings that lead to nothing are spaced ever further apart.

docs/architecture.md has the diagram.
"""

import enum
import errno
import math
import secrets
from collections.abc import Hashable

ID_BYTES = 4
# An opening that nobody holds waits this long for the next connection.
LINGER_SECONDS = 1.0
LONGEST_SPACING = 32.0
_FORGIVEN_AFTER = 10 * LONGEST_SPACING
_PAUSE_AFTER_FAILED_OPEN = 0.25
# A loan that ends in an error sooner than this has shown nothing.
_STEADY_SECONDS = 2.0


class State(enum.Enum):
    CLOSED = enum.auto()
    OPENING = enum.auto()
    # Open, but an earlier run's CLOSE has ended the descriptor. Closing now would leave the same
    # trap for the peer, so it waits until the peer has opened.
    SPOILED = enum.auto()
    # Open here, and not known to be open there.
    UNCONFIRMED = enum.auto()
    CONFIRMED = enum.auto()
    # The engine reads and writes it.
    LENT = enum.auto()
    CLOSING = enum.auto()


class Life:
    """Its owner opens the device while it is OPENING, and closes it while it is CLOSING."""

    def __init__(self) -> None:
        self.state = State.CLOSED
        # Why it was last closed, or could not be opened.
        self.failure: OSError = ConnectionError("the stream is closed")
        self.openings = 0
        # A listener for diallers that cannot ask keeps the stream open whenever it can.
        self.opens_first = False
        self.is_shut = False
        self._strikes = 0
        self._opened_at = self._failed_at = self._lent_at = -math.inf
        self._begin_anew()

    def _begin_anew(self) -> None:
        # Names this opening, until the peer closes its own.
        self.id = secrets.token_hex(ID_BYTES)
        self.holder: Hashable | None = None
        self.dials = False
        # At a listener, the dialler's openings that this may be the other end of.
        self.partners: frozenset[str] = frozenset()
        self.has_heard = False
        self.stays_open = False
        self.is_retired = False
        self._is_silent = False
        self._idle_since: float | None = None

    @property
    def is_readable(self) -> bool:
        """Whether the owner reads it, and not the engine."""
        return self.state in (State.UNCONFIRMED, State.CONFIRMED)

    @property
    def is_changing(self) -> bool:
        return self.state in (State.OPENING, State.CLOSING)

    @property
    def opens_at(self) -> float:
        """The earliest time for the next opening."""
        spacing = 2.0 ** (self._strikes - 2) if self._strikes > 1 else 0
        return self._opened_at + min(spacing, LONGEST_SPACING)

    def is_worth_reopening(self, now: float) -> bool:
        """A descriptor that has missed a replug looks well, and carries nothing."""
        return self._is_silent and now >= self.opens_at

    # ---- Opening ----

    def check_may_open(self, now: float) -> None:
        if self.state is not State.CLOSED or self.is_shut:
            raise OSError(errno.EAGAIN, "the stream is being closed, or is in use")
        if now < self.opens_at:
            cause = f"{self.failure.strerror}; the stream rests before it is opened again"
            raise OSError(errno.EAGAIN, cause)

    def open(self, now: float) -> None:
        self.check_may_open(now)
        self.state = State.OPENING

    def open_failed(self, now: float, failure: OSError) -> None:
        assert self.state is State.OPENING
        self.state, self.failure, self._failed_at = State.CLOSED, failure, now
        self._begin_anew()

    def opened(self, now: float, *, is_spoiled: bool) -> None:
        assert self.state is State.OPENING
        self._strikes = 1 if now - self._opened_at > _FORGIVEN_AFTER else min(self._strikes + 1, 16)
        self._opened_at = now
        self.openings += 1
        self.state = State.CONFIRMED if self.partners else State.UNCONFIRMED
        if self.is_retired:
            self.state = State.CLOSING
        elif is_spoiled and self.dials:
            self.state = State.SPOILED
        elif is_spoiled:
            self.retire(_spoiling())

    # ---- Who uses it ----

    def hold_as_dialler(self, holder: Hashable) -> None:
        assert not self.partners
        assert self.state not in (State.CLOSED, State.CLOSING)
        self.holder, self.dials, self._idle_since = holder, True, None

    def hold_as_listener(self, holder: Hashable, partners: frozenset[str]) -> None:
        """The peer has said that these openings of its own exist."""
        if self.dials or self.state in (State.CLOSED, State.CLOSING):
            return
        self.holder, self._idle_since = holder, None
        if not self.has_heard:
            self.partners = partners
        if self.state is State.UNCONFIRMED:
            self.state = State.CONFIRMED

    def release(self) -> None:
        self.holder = None

    def confirm(self) -> None:
        """The listener has said, or the user vouches, that the other end is open."""
        if self.state is State.UNCONFIRMED:
            self.state = State.CONFIRMED
        elif self.state is State.SPOILED:
            self.retire(_spoiling())

    def hear(self, dialler_id: str) -> bool:
        """A packet of that opening has arrived. Returns whether it is of this pair of ends."""
        if self.dials:
            is_ours = dialler_id == self.id
        else:
            is_ours = dialler_id in self.partners or self.opens_first
        if is_ours and self.is_readable:
            self._is_silent, self.has_heard = False, True
            if not self.dials:
                self.state, self.partners = State.CONFIRMED, frozenset([dialler_id])
            if self.opens_first and not self.dials:
                self._strikes = 0  # a dialler that cannot ask would not know of a rest
        return is_ours

    def note_silence(self) -> None:
        self._is_silent = True

    def lend(self, now: float) -> None:
        assert self.state is State.CONFIRMED
        self.state, self._lent_at = State.LENT, now

    def returned(self, now: float, failure: OSError | None) -> None:
        """`failure` is the device's. The peer's close is told by `peer_closed`, after this."""
        assert self.state is State.LENT
        self.state = State.CLOSING if self.is_retired else State.CONFIRMED
        if not failure or now - self._lent_at >= _STEADY_SECONDS:
            self._strikes = 0
        if failure:
            self.fail(failure)

    # ---- Closing ----

    def peer_closed(self, *, is_final: bool) -> None:
        """On Linux 7.2 it is not final: the descriptor serves the peer's next opening too."""
        if self.is_readable and self.opens_first and not is_final:
            self.state = State.UNCONFIRMED
            self._begin_anew()
        else:
            self.retire(ConnectionResetError(errno.ECONNRESET, "the peer has closed the stream"))

    def fail(self, failure: OSError) -> None:
        """After an unplug the descriptor carries nothing, even when it looks well again."""
        if failure.errno == errno.ENXIO:
            self._strikes = max(self._strikes - 1, 0)
        self.retire(failure)

    def retire(self, cause: OSError) -> None:
        """Closes it as soon as it is neither being opened nor lent."""
        if self.state in (State.CLOSED, State.CLOSING) or self.is_retired:
            return
        self.failure, self.is_retired = cause, True
        if self.state not in (State.OPENING, State.LENT):
            self.state = State.CLOSING

    def shut(self) -> None:
        """For good. An engine that has the stream still keeps it open by its own descriptor."""
        self.is_shut, self.opens_first = True, False
        self.retire(OSError(errno.EBADF, "the endpoint is closed"))
        if self.state is State.LENT:
            self.state = State.CLOSING

    def closed(self) -> None:
        assert self.state is State.CLOSING
        self.state = State.CLOSED
        self._begin_anew()

    # ---- Time ----

    def tick(self, now: float) -> float:
        """Call it after every event. Returns when it is next due."""
        if self.state is State.CLOSED and self.opens_first:
            due = max(self.opens_at, self._failed_at + _PAUSE_AFTER_FAILED_OPEN)
            if now < due:
                return due
            self.open(now)
        is_wanted = self.holder or self.stays_open or (self.opens_first and not self.dials)
        if is_wanted or not (self.is_readable or self.state is State.SPOILED):
            self._idle_since = None
            return math.inf
        if self._idle_since is None:
            self._idle_since = now
        if now < self._idle_since + LINGER_SECONDS:
            return self._idle_since + LINGER_SECONDS
        self.retire(OSError(errno.ENOTCONN, "nothing has used the stream"))
        return math.inf


def _spoiling() -> OSError:
    return ConnectionResetError(errno.ECONNRESET, "an earlier run's close was still in the stream")
