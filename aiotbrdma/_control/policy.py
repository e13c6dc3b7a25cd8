"""From what is measured on the rails to how they are loaded."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, Protocol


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


class Policy(Protocol):
    """What `Endpoint(scheduler=...)` takes."""

    def plan(self, rails: Sequence[RailStats]) -> Sequence[RailPlan]:
        """One plan for each rail, in order. Called on the loop when rails change state or rate."""


class DefaultPolicy:
    """Sizes stripes and windows by time, so that all rails queue equally long."""

    _UNMEASURED_RATE = 5e8
    _STRIPE_SECONDS = 0.0004
    _QUEUE_SECONDS = 0.0012

    def plan(self, rails: Sequence[RailStats]) -> Sequence[RailPlan]:
        return [self._plan_one(rail) for rail in rails]

    def _plan_one(self, rail: RailStats) -> RailPlan:
        rate = rail.rate or self._UNMEASURED_RATE
        # Only a stripe of some size is worth an RDMA READ of its own.
        least = 128 << 10 if rail.kind == "verbs" else 16 << 10
        stripe = min(max(int(rate * self._STRIPE_SECONDS), least), 1 << 20)
        window = int(rate * (rail.rtt + max(rail.rtt, self._QUEUE_SECONDS)))
        return RailPlan(stripe, min(max(window, 3 * stripe), 64 << 20))
