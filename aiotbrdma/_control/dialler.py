"""Dialling one connection's rails until they are up."""

from __future__ import annotations

import asyncio
import contextlib
import functools
import random
from typing import TYPE_CHECKING

from aiotbrdma._control import handshake
from aiotbrdma._control.handshake import Request
from aiotbrdma._errors import AuthenticationError, explain
from aiotbrdma._rails import tcp
from aiotbrdma._rails.kinds import KINDS
from aiotbrdma._rails.rail import DialAttempt, Rail
from aiotbrdma._rails.url import RailUrl
from aiotbrdma._rails.wire import Code, Refusal, Wire

if TYPE_CHECKING:
    from aiotbrdma._control.peer import Peer

_FIRST_PAUSE = 0.01
_LONGEST_PAUSE = 0.25
_LONGEST_PAUSE_AFTER_FLAPS = 1.0
_PAUSE_AFTER_REFUSAL = 5.0
# A rail that fails sooner than this after it came up is flapping.
_STEADY_SECONDS = 2.0

_jitter = random.Random()


class Dialler:
    def __init__(self, peer: Peer) -> None:
        self._peer, self._identity = peer, peer.table.identity
        # The rails whose request awaits its verdict, and the endpoint that each has reached.
        self.requests: dict[Rail, str] = {}

    async def bring_up(self, rail: Rail) -> None:
        if rail.attached_at is not None:
            age = asyncio.get_running_loop().time() - rail.attached_at
            rail.flaps = min(rail.flaps + 1, 16) if age < _STEADY_SECONDS else 0
            if rail.flaps:
                await asyncio.sleep(min(_FIRST_PAUSE * 2**rail.flaps, _LONGEST_PAUSE_AFTER_FLAPS))
        pause = _FIRST_PAUSE
        while rail.needs_dialling:
            try:
                await self._dial(rail)
            except (OSError, AuthenticationError) as error:
                rail.note_failure(error.with_traceback(None), explain(error))
            finally:
                self.requests.pop(rail, None)
            self._peer.session.on_news()
            if not rail.is_up:
                is_futile = rail.is_refused or rail.silent_handshakes > 2
                await asyncio.sleep(
                    _PAUSE_AFTER_REFUSAL if is_futile else pause * _jitter.uniform(0.5, 1)
                )
                pause = min(2 * pause, _LONGEST_PAUSE)

    async def _dial(self, rail: Rail) -> None:
        peer = self._peer
        siblings = [other.url for other in peer.rails if other.dialled]
        attempt = DialAttempt(rail, siblings, peer.streams, peer.ask)
        opening = rail.opener(rail) if rail.opener else KINDS[rail.url.kind].dial(attempt)
        with contextlib.closing(await opening) as wire:
            rail.has_spoken = True
            silent_handshakes, rail.silent_handshakes = rail.silent_handshakes, 0
            try:
                async with asyncio.timeout(wire.handshake_seconds):
                    request = functools.partial(self._request, rail, wire)
                    agreement = await handshake.introduce(wire, self._identity, request)
            except TimeoutError:
                rail.silent_handshakes = silent_handshakes + wire.is_lossy
                raise
            if peer.endpoint_id is None:
                peer.endpoint_id, peer.session.peer = self.requests[rail], agreement.verdict.name
            rail.attach(wire, agreement.options, agreement.keys)

    def _request(self, rail: Rail, wire: Wire, reached: str) -> Request:
        rail.check_still_down()
        peer, founding = self._peer, self._peer.endpoint_id is None
        if founding and any(other != reached for other in self.requests.values()):
            raise ConnectionError("it leads to another endpoint than the other rails do")
        self.requests[rail] = reached
        return Request(
            name=self._identity.name,
            connection=peer.id,
            rail=rail.id,
            founder=peer.founder,
            founding=founding,
            encrypt=self._identity.encrypt,
            checksum=rail.url.switch("checksum", not wire.is_local),
            description=wire.describe(peer.session.engine.rails),
            reserve=rail.is_reserve,
            stands_in_for=rail.stands_in_for,
            path=wire.path,
        )

    async def probe(self, url: RailUrl) -> str | None:
        """The peer's interface that this tcp:// URL arrives at, if it leads to the peer at all."""

        def request(reached: str) -> Request:
            if reached != self._peer.endpoint_id:
                raise ConnectionError("it leads to another endpoint")
            return Request(self._identity.name, self._peer.id, "", False, False, False, False)

        try:
            with contextlib.closing(await tcp.open_wire(url)) as wire:
                async with asyncio.timeout(wire.handshake_seconds):
                    await handshake.introduce(wire, self._identity, request)
        except (OSError, AuthenticationError) as error:
            if isinstance(error, Refusal) and error.code == Code.PROBE:
                return str(error)
        return None
