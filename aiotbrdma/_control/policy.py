"""From what is measured on the rails to how they are loaded."""

from collections.abc import Sequence
from typing import Protocol

from aiotbrdma._rails.rail import RailPlan, RailStats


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
