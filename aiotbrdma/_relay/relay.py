"""The relay as a whole: an endpoint that is connected to the relay of every neighbour."""

import asyncio
import contextlib
import errno
import functools
import logging
import socket
from collections.abc import Callable

from aiotbrdma._api.connection import connection_of
from aiotbrdma._api.endpoint import Endpoint, parts_of
from aiotbrdma._control.discovery.finder import find_rails
from aiotbrdma._control.discovery.interfaces import Interface
from aiotbrdma._control.peer import Peer
from aiotbrdma._control.routing.map import MAX_ADDRESSES, MAX_HOSTS, is_host_id
from aiotbrdma._errors import AuthenticationError, ConnectError, RdmaError, explain
from aiotbrdma._rails.tcp import TcpAcceptor
from aiotbrdma._rails.url import RailUrl
from aiotbrdma._rails.wire import Fields
from aiotbrdma._relay import announcer, programs, rates
from aiotbrdma._relay.circuits import Circuits
from aiotbrdma._relay.hosts import Hosts
from aiotbrdma._relay.neighbour import Neighbour

logger = logging.getLogger("aiotbrdma")

_MOST_DIALS = 4 * MAX_HOSTS
_DIAL_SECONDS, _GREETING_SECONDS, _PAUSE_AFTER_REFUSAL = 1.0, 5.0, 30.0
# Before it says that it is ready, for the neighbours to answer and then to be measured.
_LISTENING_SECONDS, _SETTLING_SECONDS = 0.15, 2.0
_RETURN_SECONDS = 0.5


async def run(name: str, *, encrypt: bool, on_ready: Callable[[Hosts], object]) -> None:
    """Goes on until it is cancelled."""
    with programs.claim_socket() as sock:
        async with Endpoint(name=name, encrypt=encrypt) as endpoint:
            table, _ = parts_of(endpoint)
            table.identity.secret.value()  # a bad one must not wait for the first neighbour
            server = programs.RelayServer(table)
            try:
                await server.open_all(announcer.PORT)
            except OSError as error:
                if error.errno != errno.EADDRINUSE:
                    raise
                await server.open_all(0)  # another user's relay has it
            await _Relay(endpoint, server, sock).run(on_ready)


class _Relay:
    def __init__(
        self, endpoint: Endpoint, server: programs.RelayServer, sock: socket.socket
    ) -> None:
        self._table, self._registry = table, _ = parts_of(endpoint)
        self._server, self._region = server, rates.offer_region(endpoint)
        port = server.acceptors[0].url.port or 0
        # A TCP connection that stands in for a dead relay would not be encrypted by any.
        self._hosts = hosts = Hosts(endpoint.name, 0 if table.identity.encrypt else port)
        self._neighbours: dict[str, Neighbour] = {}
        self._circuits = Circuits(table, hosts, self._neighbours)
        self._programs = programs.Programs(sock, hosts, self._circuits, self._offers)
        server.on_program = self._programs.greet if hosts.own.port else None
        self._announcer = announcer.Announcer(
            table.interfaces, table.identity.id, port, self._take_interfaces, self._hear_of
        )
        self._dials: dict[RailUrl, asyncio.Task[None]] = {}
        self._founded: set[Peer] = set()
        self._answered_at: dict[str, float] = {}
        table.services.append(self._serve)

    async def run(self, on_ready: Callable[[Hosts], object]) -> None:
        tasks = [asyncio.create_task(work) for work in (self._announcer.run(), self._accept())]
        try:
            await asyncio.sleep(_LISTENING_SECONDS)
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(_SETTLING_SECONDS):
                    while not self._has_settled():
                        await asyncio.sleep(_LISTENING_SECONDS / 8)
            on_ready(self._hosts)
            await asyncio.gather(*tasks)
        finally:
            self._programs.close()
            tasks += [*self._dials.values(), *self._circuits.openings, *self._programs.tasks]
            for task in tasks:
                task.cancel()
            await asyncio.wait(tasks)
            await asyncio.gather(*(n.loans.end(_RETURN_SECONDS) for n in self._neighbours.values()))

    def _has_settled(self) -> bool:
        map = self._hosts.map
        reached = [
            neighbour.peer
            for id, neighbour in self._neighbours.items()
            if map.rate(map.here, id) and neighbour.is_measured
        ]
        return all(peer in reached for peer in self._table.peers.values())

    def _offers(self) -> Fields:
        offers = (neighbour.loans.offer() for neighbour in self._neighbours.values())
        return {user: urls for offer in offers for user, urls in offer.items()}

    def _take_interfaces(self, interfaces: list[Interface]) -> None:
        """Also an address on a cable that is out still names this host."""
        interfaces = sorted(interfaces, key=lambda interface: not interface.is_usable)
        addresses = [a for interface in interfaces for a in interface.addresses]
        addresses.sort(key=lambda address: address.version)
        own = [
            a.ip for a in addresses if not a.is_loopback and (a.version == 4 or not a.is_link_local)
        ]
        self._hosts.publish(addresses=tuple(map(str, own[:MAX_ADDRESSES])))
        for acceptor in self._server.acceptors:
            if isinstance(acceptor, TcpAcceptor):
                acceptor.answer_on(i.name for i in interfaces if i.is_usable)

    # ---- Meeting neighbours. Of two endpoints, the one with the lower id dials. ----

    def _is_connected_to(self, endpoint_id: str | None) -> bool:
        peers = [*self._founded, *(neighbour.peer for neighbour in self._neighbours.values())]
        return any(peer.endpoint_id == endpoint_id and not peer.session.status for peer in peers)

    def _hear_of(self, endpoint_id: str, url: RailUrl) -> None:
        if self._is_connected_to(endpoint_id):
            return
        if endpoint_id < self._table.identity.id:
            # It may not have heard of us. One that never comes must not keep us talking.
            now = asyncio.get_running_loop().time()
            self._answered_at = {id: at for id, at in self._answered_at.items() if now - at < 1}
            if endpoint_id not in self._answered_at and len(self._answered_at) < _MOST_DIALS:
                self._answered_at[endpoint_id] = now
                self._announcer.announce_soon()
        elif url not in self._dials and len(self._dials) < _MOST_DIALS:
            self._dials[url] = task = asyncio.create_task(self._dial(url))
            task.add_done_callback(lambda _: self._dials.pop(url))

    async def _dial(self, url: RailUrl) -> None:
        try:
            with self._table.founding([url]) as peer:
                await peer.scheduler.wait_for(peer.rails, _DIAL_SECONDS)
                if self._is_connected_to(peer.endpoint_id):  # over another link, meanwhile
                    peer.abort()
                    return
                self._founded.add(peer)
                peer.on_close(lambda: self._founded.discard(peer))
                async with asyncio.timeout(_GREETING_SECONDS):
                    answer = await peer.ask("relay", host=self._hosts.here)
                self._welcome(peer, answer.get("host"))
                await find_rails(peer, list(peer.rails))
        except ConnectError as error:
            logger.info("cannot reach the relay at %s: %s", url, explain(error))
        except (OSError, RdmaError) as error:
            logger.warning("not using the relay at %s: %s", url, explain(error))
            if isinstance(error, AuthenticationError):
                await asyncio.sleep(_PAUSE_AFTER_REFUSAL)

    async def _accept(self) -> None:
        loop = asyncio.get_running_loop()
        while True:
            loop.call_later(_GREETING_SECONDS, self._drop_if_stranger, await self._server.accept())

    def _drop_if_stranger(self, peer: Peer) -> None:
        if all(neighbour.peer is not peer for neighbour in self._neighbours.values()):
            peer.abort()

    def _serve(self, peer: Peer) -> None:
        async def answer(host: str) -> Fields:
            self._welcome(peer, host)
            return {"host": self._hosts.here}

        peer.serve("relay", answer, host=str)

    def _welcome(self, peer: Peer, id: object) -> None:
        if not isinstance(id, str) or not is_host_id(id) or id == self._hosts.here:
            raise ConnectionError("that is no other host's id")
        if any(neighbour.peer is peer for neighbour in self._neighbours.values()):
            raise ConnectionError("the relay has said who it is already")
        if earlier := self._neighbours.get(id):  # its relay has restarted
            self._part_from(earlier)
            earlier.peer.abort()
        if len(self._neighbours) >= MAX_HOSTS - 1:
            raise ConnectionError(f"relays know at most {MAX_HOSTS} hosts")
        neighbour = Neighbour(id, peer, connection_of(peer, self._registry), self._hosts)
        self._neighbours[id] = neighbour
        opener = functools.partial(self._circuits.open_for_neighbour, neighbour)
        peer.serve("open", opener, order=dict, channel=int)
        peer.on_close(lambda: self._part_from(neighbour))

    def _part_from(self, neighbour: Neighbour) -> None:
        if self._neighbours.get(neighbour.id) is neighbour:
            del self._neighbours[neighbour.id]
            neighbour.end()
