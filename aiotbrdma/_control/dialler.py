"""Dialling one connection's rails until they are up, and helping the peer to dial its own."""

import asyncio
import contextlib
import random
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from aiotbrdma._control import handshake
from aiotbrdma._control.discovery import offers
from aiotbrdma._control.discovery.interfaces import InterfaceFilter
from aiotbrdma._control.handshake import Agreement, Identity, Request
from aiotbrdma._control.questions import Control
from aiotbrdma._engine.session import Session
from aiotbrdma._errors import AuthenticationError, explain
from aiotbrdma._rails import kinds, tcp
from aiotbrdma._rails.rail import Rail
from aiotbrdma._rails.stream_device import Devices
from aiotbrdma._rails.url import RailUrl
from aiotbrdma._rails.wire import Acceptor, Fields, FinalRefusal, Refusal, Wire

# The refusals that a dialler acts on. Any other is only shown.
UNKNOWN_CONNECTION = "the endpoint there is not this connection's peer"
REMOVED_RAIL = "the peer has removed this rail"
ONLY_A_PROBE = "a probe is no rail"
# Begins a refusal that may pass at any moment.
PEERS_TROUBLE = "at the peer, "

_FIRST_PAUSE = 0.01
_LONGEST_PAUSE = 0.25
_LONGEST_PAUSE_AFTER_FLAPS = 1.0
_PAUSE_AFTER_REFUSAL = 5.0
# A rail that fails sooner than this after it came up is flapping.
_STEADY_SECONDS = 2.0

_jitter = random.Random()


@dataclass(frozen=True)
class Site:
    """What all connections of an endpoint share."""

    identity: Identity
    interfaces: InterfaceFilter
    finds_verbs: bool
    # Who answers further topics, given the connection's id and whether this end founded it.
    topics: dict[str, Callable[[tuple[str, bool], Fields], Fields]] = field(default_factory=dict)
    # Of listeners that offer all rails: each opens those that have appeared, and says what failed.
    refreshers: list[Callable[[], Awaitable[list[str]]]] = field(default_factory=list)
    devices: Devices = field(default_factory=Devices)
    acceptors: list[Acceptor] = field(default_factory=list)


class Dialler:
    def __init__(self, session: Session, site: Site, id: str, *, founder: bool) -> None:
        self.id = id
        self.founder = founder
        self.site = site
        self.rails: list[Rail] = []
        # Learned from the first rail. The others must lead to the same endpoint.
        self.peer_id: str | None = None
        self.on_change: Callable[[], object] = lambda: None
        self._session = session
        self._claims: dict[Rail, str] = {}
        self._control = Control(session, self._answer)
        self._has_a_rail = asyncio.Event()

    # ---- Questions over the rails that are up ----

    async def serve_control(self) -> None:
        self._has_a_rail.set()
        await self._control.serve()

    async def ask(self, topic: str, **fields: Any) -> Fields:
        await self._has_a_rail.wait()
        return await self._control.ask(topic, **fields)

    async def _answer(self, topic: str, fields: Fields) -> Fields:
        if topic in self.site.topics:
            return self.site.topics[topic]((self.id, self.founder), fields)
        if topic == offers.TOPIC:
            troubles = [text for refresh in list(self.site.refreshers) for text in await refresh()]
            return await offers.make(self.site.acceptors, self.site.interfaces, troubles)
        return await kinds.answer(topic, list(self.site.acceptors), fields, self._drop_peers_rail)

    def _drop_peers_rail(self, rail_id: str) -> None:
        for rail in self.rails:
            if rail.id == rail_id and not rail.dialled:
                rail.detach()
                self.on_change()

    # ---- Dialling ----

    def awaits_verdict(self, rail: Rail) -> bool:
        return rail in self._claims

    async def bring_up(self, rail: Rail) -> None:
        if rail.attached_at is not None:
            age = asyncio.get_running_loop().time() - rail.attached_at
            rail.flaps = min(rail.flaps + 1, 16) if age < _STEADY_SECONDS else 0
            if rail.flaps:
                await asyncio.sleep(min(_FIRST_PAUSE * 2**rail.flaps, _LONGEST_PAUSE_AFTER_FLAPS))
        pause = _FIRST_PAUSE
        while not rail.is_up and not isinstance(rail.failure, FinalRefusal):
            try:
                await self._dial(rail)
            except (OSError, AuthenticationError) as error:
                rail.note_failure(error.with_traceback(None), explain(error))
            finally:
                self._claims.pop(rail, None)
            self.on_change()
            if not rail.is_up:
                is_futile = is_refused(rail) or rail.silent_handshakes > 2
                await asyncio.sleep(
                    _PAUSE_AFTER_REFUSAL if is_futile else pause * _jitter.uniform(0.5, 1)
                )
                pause = min(2 * pause, _LONGEST_PAUSE)

    async def _dial(self, rail: Rail) -> None:
        with contextlib.closing(
            await kinds.KINDS[rail.url.kind].dial(_DialAttempt(self, rail))
        ) as wire:
            agreement = await self._introduce(rail, wire)
            if refusal := agreement.verdict.refusal:
                raise (ConnectionError if refusal.startswith(PEERS_TROUBLE) else Refusal)(refusal)
            if self.peer_id is None:
                self.peer_id, self._session.peer = self._claims[rail], agreement.verdict.name
            rail.attach(wire, agreement)

    async def _introduce(self, rail: Rail, wire: Wire) -> Agreement:
        rail.has_spoken = True
        silent_handshakes, rail.silent_handshakes = rail.silent_handshakes, 0
        try:
            async with asyncio.timeout(wire.handshake_seconds):
                return await handshake.introduce(
                    wire, self.site.identity, lambda peer_id: self._request(rail, wire, peer_id)
                )
        except TimeoutError:
            rail.silent_handshakes = silent_handshakes + wire.is_lossy
            raise

    def _request(self, rail: Rail, wire: Wire, peer_id: str) -> Request:
        _check_still_down(rail)
        founding = self.peer_id is None
        if founding and any(claim != peer_id for claim in self._claims.values()):
            raise ConnectionError("it leads to another endpoint than the other rails do")
        self._claims[rail] = peer_id
        return Request(
            name=self.site.identity.name,
            connection=self.id,
            rail=rail.id,
            founder=self.founder,
            founding=founding,
            encrypt=self.site.identity.encrypt,
            checksum=rail.url.switch("checksum", not wire.is_local),
            description=wire.describe(self._session.engine.rails),
            reserve=rail.is_reserve,
        )

    async def probe(self, url: RailUrl) -> str | None:
        """The peer's interface that this tcp:// URL arrives at, if it leads to the peer at all."""

        def request(peer_id: str) -> Request:
            if peer_id != self.peer_id:
                raise ConnectionError("it leads to another endpoint")
            identity = self.site.identity
            return Request(identity.name, self.id, "", self.founder, False, identity.encrypt, False)

        with contextlib.suppress(OSError, AuthenticationError):
            with contextlib.closing(await tcp.open_wire(url)) as wire:
                async with asyncio.timeout(wire.handshake_seconds):
                    verdict = (await handshake.introduce(wire, self.site.identity, request)).verdict
            return verdict.description if verdict.refusal == ONLY_A_PROBE else None
        return None


class _DialAttempt:
    def __init__(self, dialler: Dialler, rail: Rail) -> None:
        self.url = rail.url
        self.rail_id = rail.id
        self.devices = dialler.site.devices
        self.siblings: Sequence[RailUrl] = [other.url for other in dialler.rails if other.dialled]
        self.was_up = rail.attached_at is not None
        self.silent_handshakes = rail.silent_handshakes
        self.has_spoken = rail.has_spoken
        self.trouble = rail.stats().detail
        self.ask = dialler.ask
        self._rail = rail

    def drop_silent_wire(self) -> None:
        _check_still_down(self._rail)
        self._rail.detach()


def _check_still_down(rail: Rail) -> None:
    rail.refresh()
    if rail.is_up:
        raise ConnectionAbortedError("the rail has come back by itself")


def needs_dialling(rail: Rail) -> bool:
    is_idle = not rail.dialling or rail.dialling.done()
    return (
        rail.dialled and not rail.is_up and is_idle and not isinstance(rail.failure, FinalRefusal)
    )


def is_refused(rail: Rail) -> bool:
    return isinstance(rail.failure, Refusal | AuthenticationError)


def was_told(rail: Rail, refusal: str) -> bool:
    return isinstance(rail.failure, Refusal) and str(rail.failure) == refusal
