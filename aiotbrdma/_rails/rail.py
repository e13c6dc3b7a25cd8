"""One rail of a connection, through all its losses and returns."""

import asyncio
import enum
import errno
import os
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple, Protocol

from aiotbrdma._engine.native import MAX_STRIPE, RailState
from aiotbrdma._engine.session import Counters, RailOptions, Session
from aiotbrdma._errors import AuthenticationError
from aiotbrdma._rails.url import RailUrl
from aiotbrdma._rails.wire import Code, Fields, FinalRefusal, Lent, Refusal, Wire

_CAUSES = {
    0: "closed",
    errno.ECONNRESET: "the peer's end was closed or reset",
    errno.ENXIO: "the cable was unplugged",
    errno.EBADMSG: "damaged bytes arrived",
}


@dataclass(frozen=True, slots=True)
class RailStats:
    """One rail at one moment. The counters cover payload, and go on across redials."""

    url: str
    kind: str
    state: Literal["up", "down"]
    bytes_sent: int
    bytes_received: int
    rate: float
    """Bytes a second while the rail had work. 0 until this end has moved bulk on it."""
    rtt: float
    """Seconds."""
    retransmits: int
    detail: str = ""
    """For people: how a rail that is up moves its bytes, or why it is down."""


@dataclass(frozen=True, slots=True)
class RailPlan:
    stripe_bytes: int
    """The largest stripe. The engine keeps it between 4 KiB and 1 MiB."""
    window_bytes: int
    """How much may be in flight. With 0 the rail is used only when no other works."""


class Purpose(enum.StrEnum):
    """What a rail is for. Only one for payload is refused on an interface that is excluded."""

    PAYLOAD = ""
    SEARCH = "search"  # it is removed once other rails are found
    MEETING = "meeting"  # its connection only tells the ranks of a group where the others listen


class Rail:
    def __init__(self, session: Session, url: RailUrl, id: str, *, dialled: bool) -> None:
        self.url = url
        self.id = id
        # Whether this end dialled the rail, and so must redial it.
        self.dialled = dialled
        self.is_reserve = url.switch("reserve", False)
        # The id of a better rail on the same link. While that is up, this is relieved: in reserve.
        self.stands_in_for = ""
        # It is also relieved while a rail of a lower tier is up.
        self.tier = 0
        self.is_relieved = False
        # The hosts that it passes, if they forward it.
        self.path = ""
        # Whether its URL stands for a host, which the relay may know by another address.
        self.is_seed = False
        self.local_host = ""
        self.purpose = Purpose.PAYLOAD
        # Whether either end has excluded its interface.
        self.is_excluded = False
        self.dialling: asyncio.Task[None] | None = None
        self.failure: Exception | None = None
        self.attached_at: float | None = None
        self.flaps = self.silent_handshakes = 0
        self.has_spoken = False
        self.reported_up = False
        self.counters = Counters()
        self._session = session
        self._slot: int | None = None
        self._earlier = Counters()
        self._plan: RailPlan | None = None
        self._mode, self._is_encrypted = "", False
        self._trouble = "not connected yet"

    @property
    def is_up(self) -> bool:
        return self.counters.state == RailState.UP

    @property
    def is_in_reserve(self) -> bool:
        return self.is_reserve or self.is_relieved

    @property
    def needs_dialling(self) -> bool:
        return self.dialled and not self.is_up and not isinstance(self.failure, FinalRefusal)

    @property
    def is_lent(self) -> bool:
        return isinstance(self.failure, Lent)

    @property
    def is_refused(self) -> bool:
        return isinstance(self.failure, Refusal | AuthenticationError)

    @property
    def was_reset(self) -> bool:
        return self.counters.error in (errno.ECONNRESET, errno.EPIPE)

    def was_told(self, code: Code) -> bool:
        return isinstance(self.failure, Refusal) and self.failure.code == code

    def check_still_down(self) -> None:
        self.refresh()
        if self.is_up:
            raise ConnectionAbortedError("the rail has come back by itself")

    def attach(self, wire: Wire, options: RailOptions, keys: tuple[bytes, bytes] | None) -> None:
        """Puts the wire in the place of whatever carried this rail before. Keys encrypt it."""
        self._session.open()
        maker = self._session.engine.rails
        native = wire.make_rail(maker)
        self.local_host = wire.local_host()
        if keys:
            native = maker.sealed(native, *keys)
        self.detach()
        self._slot = self._session.attach(native, options)
        self._mode, self._is_encrypted = wire.detail, bool(keys)
        self._plan = self.failure = None
        self.attached_at = asyncio.get_running_loop().time()
        self.refresh()

    def detach(self, *, farewell: bool = False) -> None:
        if self._slot is None:
            return
        self.refresh()
        self._session.detach(self._slot, farewell=farewell)
        self._slot = None
        self._earlier = self._totals()
        state = RailState.BROKEN if self.counters.state < RailState.BROKEN else self.counters.state
        self.counters = self.counters._replace(
            state=state, bytes_sent=0, bytes_received=0, retransmits=0
        )

    def refresh(self) -> None:
        if self._slot is None:
            return
        if self._session.native:
            self.counters = self._session.counters(self._slot)
        else:
            self.counters = self.counters._replace(state=RailState.BROKEN)
        error = self.counters.error
        silent = self.counters.state == RailState.SILENT
        self._trouble = "silent" if silent else _CAUSES.get(error) or os.strerror(error)

    def note_failure(self, failure: Exception, explanation: str) -> None:
        self.failure, self._trouble = failure, explanation

    def follow(self, plan: RailPlan) -> None:
        if self._slot is None:
            return
        stripe, window = int(plan.stripe_bytes), int(plan.window_bytes)
        if stripe < 0 or window < 0:
            raise ValueError(f"{plan} has a negative size")
        plan = RailPlan(min(stripe, MAX_STRIPE), 0 if self.is_in_reserve else min(window, 2**40))
        if plan != self._plan:
            self._session.plan(self._slot, plan.stripe_bytes, plan.window_bytes)
            self._plan = plan

    def _totals(self) -> Counters:
        now, earlier = self.counters, self._earlier
        return now._replace(
            bytes_sent=now.bytes_sent + earlier.bytes_sent,
            bytes_received=now.bytes_received + earlier.bytes_received,
            retransmits=now.retransmits + earlier.retransmits,
        )

    def stats(self) -> RailStats:
        totals = self._totals()
        modes = [
            self.path or self._mode,
            "in reserve" if self.is_in_reserve else "",
            "encrypted" if self._is_encrypted else "",
        ]
        return RailStats(
            url=str(self.url),
            kind=self.url.kind,
            state="up" if self.is_up else "down",
            bytes_sent=totals.bytes_sent,
            bytes_received=totals.bytes_received,
            rate=float(totals.rate),
            rtt=totals.rtt_ns / 1e9,
            retransmits=totals.retransmits,
            detail=", ".join(filter(None, modes)) if self.is_up else self._trouble,
        )


class Wisher(Protocol):
    async def wish_for(self, rail: Rail) -> Fields:
        """Returns a wish: the request for this rail's stream, to the connection that has it."""

    def note_lent(self, rail: Rail, lent: Lent) -> None: ...


class DialAttempt(NamedTuple):
    rail: Rail
    # The URLs of the connection's rails that this end dials, this one's included.
    siblings: Sequence[RailUrl]
    sharing: Wisher
    # Asks the peer, once another rail is up. The topic "ping" has no effect there.
    ask: Callable[..., Awaitable[Fields]]
