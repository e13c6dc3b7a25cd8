"""Dialling one connection's rails until they are up."""

import asyncio
import contextlib
import random
from collections.abc import Callable

from aiotbrdma import _handshake
from aiotbrdma._engine.session import Session
from aiotbrdma._errors import AuthenticationError, explain
from aiotbrdma._handshake import Identity, Request
from aiotbrdma._rail import Rail
from aiotbrdma._rails import KINDS
from aiotbrdma._rails.wire import Refusal, Wire

# The refusals that a dialler acts on. Any other is only shown.
UNKNOWN_CONNECTION = "the endpoint there is not this connection's peer"
REMOVED_RAIL = "the peer has removed this rail"

_HANDSHAKE_SECONDS = 3.0
_FIRST_PAUSE = 0.01
_LONGEST_PAUSE = 0.25
_LONGEST_PAUSE_AFTER_FLAPS = 1.0
_PAUSE_AFTER_REFUSAL = 5.0
# A rail that fails sooner than this after it came up is flapping.
_STEADY_SECONDS = 2.0

_jitter = random.Random()


class Dialler:
    def __init__(self, session: Session, identity: Identity, id: str, *, founder: bool) -> None:
        self.id = id
        self.founder = founder
        # Learned from the first rail. The others must lead to the same endpoint.
        self.peer_id: str | None = None
        self.on_change: Callable[[], object] = lambda: None
        self._session = session
        self._identity = identity
        self._claims: dict[Rail, str] = {}

    async def bring_up(self, rail: Rail) -> None:
        if rail.attached_at is not None:
            age = asyncio.get_running_loop().time() - rail.attached_at
            rail.flaps = min(rail.flaps + 1, 16) if age < _STEADY_SECONDS else 0
            if rail.flaps:
                await asyncio.sleep(min(_FIRST_PAUSE * 2**rail.flaps, _LONGEST_PAUSE_AFTER_FLAPS))
        pause = _FIRST_PAUSE
        while not rail.is_up:
            try:
                await self._dial(rail)
            except (OSError, AuthenticationError) as error:
                rail.note_failure(error.with_traceback(None), explain(error))
            finally:
                self._claims.pop(rail, None)
            self.on_change()
            if not rail.is_up:
                await asyncio.sleep(
                    _PAUSE_AFTER_REFUSAL if is_refused(rail) else pause * _jitter.uniform(0.5, 1)
                )
                pause = min(2 * pause, _LONGEST_PAUSE)

    async def _dial(self, rail: Rail) -> None:
        with contextlib.closing(await KINDS[rail.url.kind].dial(rail.url)) as wire:
            async with asyncio.timeout(_HANDSHAKE_SECONDS):
                agreement = await _handshake.introduce(
                    wire, self._identity, lambda peer_id: self._request(rail, wire, peer_id)
                )
            if agreement.verdict.refusal:
                raise Refusal(agreement.verdict.refusal)
            if self.peer_id is None:
                self.peer_id, self._session.peer = self._claims[rail], agreement.verdict.name
            rail.attach(wire, agreement)

    def _request(self, rail: Rail, wire: Wire, peer_id: str) -> Request:
        rail.refresh()
        if rail.is_up:
            raise ConnectionAbortedError("the rail has come back by itself")
        founding = self.peer_id is None
        if founding and any(claim != peer_id for claim in self._claims.values()):
            raise ConnectionError("it leads to another endpoint than the other rails do")
        self._claims[rail] = peer_id
        return Request(
            name=self._identity.name,
            connection=self.id,
            rail=rail.id,
            founder=self.founder,
            founding=founding,
            encrypt=self._identity.encrypt,
            checksum=rail.url.switch("checksum", not wire.is_local),
        )


def is_refused(rail: Rail) -> bool:
    return isinstance(rail.failure, Refusal | AuthenticationError)


def was_told(rail: Rail, refusal: str) -> bool:
    return isinstance(rail.failure, Refusal) and str(rail.failure) == refusal
