"""Dialling one connection's rails until they are up."""

import asyncio
import contextlib
import functools
import random
import socket
from typing import Any

from aiotbrdma._control import handshake
from aiotbrdma._control.discovery.interfaces import EXCLUDED
from aiotbrdma._control.handshake import Request
from aiotbrdma._control.peer_state import PeerState
from aiotbrdma._control.sharing import Sharing
from aiotbrdma._errors import AuthenticationError, explain
from aiotbrdma._rails import tcp
from aiotbrdma._rails.kinds import KINDS
from aiotbrdma._rails.rail import DialAttempt, Purpose, Rail
from aiotbrdma._rails.url import RailUrl, is_loopback
from aiotbrdma._rails.wire import Code, Refusal, Wire

_FIRST_PAUSE = 0.01
_LONGEST_PAUSE = 0.25
_LONGEST_PAUSE_AFTER_FLAPS = 1.0
_PAUSE_AFTER_REFUSAL = 5.0
# A rail that fails sooner than this after it came up is flapping.
_STEADY_SECONDS = 2.0

_jitter = random.Random()


class Dialler:
    def __init__(self, peer: PeerState, sharing: Sharing) -> None:
        self._peer, self._sharing, self._identity = peer, sharing, peer.table.identity
        # The rails whose request awaits its reply, and the endpoint that each has reached.
        self.requests: dict[Rail, str] = {}
        self._lookups: dict[RailUrl, asyncio.Task[Any]] = {}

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
            self._peer.session.on_event()
            if not rail.is_up:
                is_futile = rail.is_refused or rail.silent_handshakes > 2
                await asyncio.sleep(
                    _PAUSE_AFTER_REFUSAL if is_futile else pause * _jitter.uniform(0.5, 1)
                )
                pause = min(2 * pause, _LONGEST_PAUSE)

    async def _dial(self, rail: Rail) -> None:
        peer = self._peer
        siblings = [other.url for other in peer.rails if other.dialled]
        attempt = DialAttempt(rail, siblings, self._sharing, peer.ask)
        opening = self._open_seed(rail.url) if rail.is_seed else KINDS[rail.url.kind].dial(attempt)
        with contextlib.closing(await opening) as wire:
            rail.has_spoken = True
            silent_handshakes, rail.silent_handshakes = rail.silent_handshakes, 0
            try:
                async with asyncio.timeout(wire.handshake_seconds):
                    request = functools.partial(self._request, rail, wire)
                    agreement = await handshake.introduce(wire, self._identity, request)
            except TimeoutError:
                rail.silent_handshakes = silent_handshakes + (1 if wire.is_lossy else 0)
                raise
            if peer.endpoint_id is None:
                peer.endpoint_id, peer.session.peer = self.requests[rail], agreement.reply.name
            rail.is_excluded = agreement.reply.excluded and rail.purpose != Purpose.MEETING
            if rail.is_excluded and rail.purpose == Purpose.PAYLOAD:  # the search has ended
                raise Refusal(EXCLUDED)
            rail.attach(wire, agreement.options, agreement.keys)
            self._sharing.hold(rail, wire)

    async def _open_seed(self, url: RailUrl) -> Wire:
        """Connects to a seed. The cluster's address comes first, and waits for no name server."""
        watch, failures = self._peer.table.watch, list[OSError]()

        async def try_each(urls: list[RailUrl | None]) -> Wire | None:
            for each in dict.fromkeys(filter(None, urls)):
                try:
                    return await tcp.open_wire(each)
                except OSError as error:
                    failures.append(error)
            return None

        cluster = None if is_loopback(url.place) else await watch.ask_relay()
        first = cluster.url_for(url) if cluster else None
        if wire := await try_each([first]):
            return wire
        try:
            given = [
                url.at(tcp.host_of(address), address[1]) for _, address in await self._resolve(url)
            ]
        except OSError as error:
            failures.append(error)
        else:
            known = [cluster.url_for(each) for each in given] if cluster else []
            if wire := await try_each([each for each in (*known, *given) if each != first]):
                return wire
        raise next((f for f in failures if isinstance(f, ConnectionRefusedError)), failures[0])

    async def _resolve(self, url: RailUrl) -> list[tuple[socket.AddressFamily, Any]]:
        """Looks the host's name up. A slow lookup times out, but goes on for the next attempt."""

        async def look_up() -> list[tuple[socket.AddressFamily, Any]] | OSError:
            try:
                return await tcp.resolve(url)
            except OSError as error:
                return error

        if url not in self._lookups:
            self._lookups[url] = self._peer.spawn(look_up(), "lookup of a name")
        if not (await asyncio.wait([self._lookups[url]], timeout=_LONGEST_PAUSE))[0]:
            raise TimeoutError("no name server has answered")
        if isinstance(found := self._lookups.pop(url).result(), OSError):
            raise found
        return list(found)

    def _request(self, rail: Rail, wire: Wire, reached: str) -> Request:
        rail.check_still_down()
        peer, is_first = self._peer, self._peer.endpoint_id is None
        if is_first and any(other != reached for other in self.requests.values()):
            raise ConnectionError("it leads to another endpoint than the other rails do")
        self.requests[rail] = reached
        return Request(
            name=self._identity.name,
            connection=peer.id,
            rail=rail.id,
            is_initiator=peer.is_initiator,
            is_first=is_first,
            encrypt=self._identity.wants_encrypted(wire),
            checksum=rail.url.switch("checksum", not wire.is_local),
            description=wire.describe(peer.table.engine.rails),
            reserve=rail.is_reserve,
            stands_in_for=rail.stands_in_for,
            tier=rail.tier,
            path=rail.path,
            purpose=rail.purpose,
            excluded=peer.table.interfaces.excludes(wire.interface),
            life_port=peer.table.life_ports.port_for(wire),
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
