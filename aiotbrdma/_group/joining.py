"""Connecting the ranks of a new group. Of any two, the higher rank dials the lower."""

import asyncio
import contextlib
import errno
import ipaddress
import json
import secrets
from collections.abc import Awaitable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from aiotbrdma._api.connection import Connection, connection_of
from aiotbrdma._api.endpoint import Endpoint
from aiotbrdma._api.listener import Listener
from aiotbrdma._control.channels import Service
from aiotbrdma._control.discovery.cluster import this_host
from aiotbrdma._control.discovery.interfaces import Address, own_addresses
from aiotbrdma._control.server import Server
from aiotbrdma._engine.native import pin
from aiotbrdma._engine.receive import Receive
from aiotbrdma._errors import ConnectError, MismatchError, RdmaError, printable
from aiotbrdma._group.layout import Cabling
from aiotbrdma._rails import paths
from aiotbrdma._rails import url as rail_url
from aiotbrdma._rails.rail import Purpose, Rail
from aiotbrdma._rails.tcp import any_address
from aiotbrdma._rails.url import RailUrl
from aiotbrdma._tasks import cancel_and_wait

MAX_RANKS = 1024
_VERSION = 4
_MAX_MESSAGE_BYTES = 4 << 20
_MOST_ADDRESSES = 16
# For a link to come up.
_ROUTE_SECONDS = 2.0


async def _say(connection: Connection, message: object) -> None:
    await connection._peer.channel(Service.JOINING).send(pin(json.dumps(message).encode()))


async def _hear(connection: Connection) -> Any:
    channel = connection._peer.channel(Service.JOINING)
    message = json.loads(await Receive(channel, channel.messages, _MAX_MESSAGE_BYTES).run())
    if "refusal" in message:
        raise MismatchError(printable(message["refusal"], 1024))
    return message


async def _all_or_none(steps: Iterable[Awaitable[object]]) -> None:
    """The first failure cancels the other steps, and is raised when they have ended."""
    tasks = [asyncio.ensure_future(step) for step in steps]
    try:
        await asyncio.gather(*tasks)
    except BaseException:
        await cancel_and_wait(tasks)
        raise


class Joining:
    def __init__(self, endpoint: Endpoint, rank: int, size: int) -> None:
        self.connections: dict[int, Connection] = {}
        self.listeners: list[Listener] = []
        # Known if every rank is connected to every other.
        self.cabling: Cabling | None = None
        # For the message, should the time run out.
        self.awaited = "the other ranks"
        self._endpoint, self._rank, self._size = endpoint, rank, size
        self._strays: list[Connection] = []

    async def join(
        self,
        rendezvous: str | None,
        listen: Sequence[str] | None,
        peers: Mapping[int, Sequence[str]] | None,
    ) -> list[set[int]]:
        """Returns every rank's neighbours."""
        try:
            if peers is not None:
                await self._connect(await self._listen_for_peers(listen, peers), peers)
                return await self._learn_neighbours()
            if rendezvous is not None and self._size > 1:
                await self._connect(*await self._meet(rendezvous, listen))
                self.cabling = await self._learn_cabling() if self._size > 2 else None
            return [set(range(self._size)) - {rank} for rank in range(self._size)]
        except (LookupError, TypeError, AttributeError, RecursionError, json.JSONDecodeError):
            raise ConnectError("a peer that joins the group does not speak its protocol") from None

    async def close(self, *, abort: bool) -> None:
        connections = [*self.connections.values(), *self._strays]
        if abort:
            for connection in connections:
                connection.abort()
        try:
            # One that fails must not keep the others from finishing.
            closings = (connection.close() for connection in connections)
            errors = await asyncio.gather(*closings, return_exceptions=True)
        finally:
            for listener in self.listeners:
                await listener.close()
        if not abort and (error := next(filter(None, errors), None)):
            raise error

    async def _listen(self, *urls: str) -> Listener:
        self.listeners.append(await self._endpoint.listen(*urls))
        return self.listeners[-1]

    async def _listen_for_peers(
        self, listen: Sequence[str] | None, peers: Mapping[int, Sequence[str]]
    ) -> Listener | None:
        callers = [
            map(rail_url.parse_either, urls) for rank, urls in peers.items() if rank > self._rank
        ]
        if not callers:
            return None
        ours = [str(url) for urls in callers for url in urls if _names_our_end(url)]
        return await self._listen(*(() if listen is None else (*listen, *ours)))

    # ---- Meeting ----

    async def _listen_anywhere(self, listen: Sequence[str] | None) -> Listener:
        """The others are told where we listen, so a place that is taken need not stop us."""
        if listen is None:
            self.listeners.append(await self._endpoint.listen(port=0))
            return self.listeners[-1]
        table, registry = self._endpoint._table, self._endpoint._registry
        self.listeners.append(listener := Listener(server := Server(table), registry))
        for url in rail_url.parse_all(listen):
            try:
                await server.open([url])
            except OSError as error:
                if error.errno != errno.EADDRINUSE:
                    raise
                elsewhere = replace(url, place=f"{url.place[:16]}-{secrets.token_hex(6)}")
                await server.open([elsewhere if url.port is None else replace(url, port=0)])
        return listener

    async def _meet(
        self, rendezvous: str, listen: Sequence[str] | None
    ) -> tuple[Listener, dict[int, list[str]]]:
        place = rail_url.parse_either(rendezvous)
        own_place = _for_listening(place, is_anywhere=listen is None) if self._rank == 0 else None
        meeting = await self._listen(str(own_place)) if own_place else None
        listener = await self._listen_anywhere(listen)
        ours = [acceptor.url for acceptor in listener._server.acceptors]
        own = await asyncio.to_thread(own_addresses, self._endpoint._table.interfaces)
        card: dict[str, Any] = {"urls": list(map(str, ours)), "finds": listen is None, "host": ""}
        card["addresses"] = [str(address.ip) for address in own[:_MOST_ADDRESSES]]
        if meeting:
            guests = await self._accept(meeting, set(range(1, self._size)), card)
            await meeting.close()
            cards = [card, *(guests[rank][1] for rank in range(1, self._size))]
            await asyncio.gather(
                *(_say(connection, {"cards": cards}) for connection, _ in guests.values())
            )
        else:
            self.awaited = f"rank 0 at {rendezvous.strip()}"
            table, registry = self._endpoint._table, self._endpoint._registry
            await self._check_route(place, 0)
            try:
                connection = connection_of(
                    await table.reach([place], None, Purpose.MEETING), registry
                )
            except asyncio.CancelledError:
                is_far = place.kind == "tcp" and not rail_url.is_loopback(place.place)
                if (
                    cut := is_far
                    and (known := table.watch.cluster)
                    and known.why_not_reached(place.place)
                ):
                    self.awaited += f" ({cut})"
                raise
            await self._introduce(connection, card)
            self.awaited = "the ranks that have not come to rank 0"
            cards = (await _hear(connection))["cards"]
        await asyncio.gather(*(connection.close() for connection in self._strays))
        self._strays.clear()
        first_host = place.place if place.kind == "tcp" else "127.0.0.1"
        others = (rank for rank in range(self._size) if rank != self._rank)
        hosts = {rank: _address_of(cards[rank], own) or first_host for rank in others}
        for rank in range(1, self._rank):
            if cards[rank]["finds"]:
                await self._check_route(RailUrl("tcp", hosts[rank]), rank)
        return listener, {rank: self._urls_to(cards[rank], hosts[rank], ours) for rank in hosts}

    async def _check_route(self, place: RailUrl, rank: int) -> None:
        """Or else the ranks would wait until their timeout for what cannot happen."""
        watch = self._endpoint._table.watch
        for _ in range(10):
            if place.kind != "tcp" or not paths.lacks_route(place.place) or await watch.ask_relay():
                return
            await asyncio.sleep(_ROUTE_SECONDS / 10)
        raise ConnectError(
            f"rank {self._rank} has no route to rank {rank} at {place.place}; run "
            "`aiotbrdma relay` on every host, or name an address on a link that they share"
        )

    def _urls_to(self, card: Any, host: str, ours: Sequence[RailUrl]) -> list[str]:
        theirs = [
            url.at(host, url.port or 0) if url.is_wildcard else url
            for url in rail_url.parse_all(card["urls"])
        ]
        by_address = next((url for url in theirs if url.kind == "tcp"), None)
        # Only trying can tell which of our interfaces, or among several ranks streams, lead there.
        is_unclear = any(
            url.option("interface") or (self._size > 2 and _names_our_end(url)) for url in theirs
        )
        if by_address and (card["finds"] or is_unclear):
            return [by_address.address]
        return [
            str(url)
            for url in [
                url.without("interface", "source") for url in theirs if not _names_our_end(url)
            ]
            + [
                url
                for url in ours
                if _names_our_end(url) and any(url.kind == t.kind for t in theirs)
            ]
        ]

    # ---- Connecting ----

    async def _connect(self, listener: Listener | None, peers: Mapping[int, Sequence[str]]) -> None:
        async def dial(rank: int) -> None:
            connection = await self._endpoint.connect(*peers[rank], timeout=None)
            await self._introduce(connection, {})
            self.connections[rank] = connection
            if (await _hear(connection))["rank"] != rank:
                raise MismatchError(
                    f"rank {rank} is not the one that listens at {', '.join(peers[rank])}"
                )

        async def accept(listener: Listener) -> None:
            callers = {rank for rank in peers if rank > self._rank}
            for rank, (connection, _) in (await self._accept(listener, callers, None)).items():
                self.connections[rank] = connection

        lower = [rank for rank in peers if rank < self._rank]
        self.awaited = f"rank {', '.join(map(str, lower))}"
        await _all_or_none([*map(dial, lower), *([accept(listener)] if listener else [])])

    async def _introduce(self, connection: Connection, card: dict[str, Any]) -> None:
        self._strays.append(connection)
        host = next(filter(None, (rail.local_host for rail in connection._peer.rails)), "")
        await _say(
            connection,
            {"version": _VERSION, "rank": self._rank, "size": self._size} | card | {"host": host},
        )

    async def _accept(
        self, listener: Listener, ranks: set[int], card: object
    ) -> dict[int, tuple[Connection, Any]]:
        """At the meeting, where we have a `card`, the answer comes when all are there."""
        arrived: dict[int, tuple[Connection, Any]] = {}
        while missing := ranks - arrived.keys():
            self.awaited = f"rank {', '.join(map(str, sorted(missing)))}"
            self._strays.append(connection := await listener.accept())
            try:
                hello = await _hear(connection)
            except RdmaError:
                continue
            if refusal := self._objection(hello, missing):
                told = [connection, *(earlier for earlier, _ in arrived.values())]
                await asyncio.gather(
                    *(_say(to, {"refusal": refusal}) for to in told), return_exceptions=True
                )
                raise MismatchError(refusal)
            arrived[hello["rank"]] = connection, hello
            if card is None:
                await _say(connection, {"rank": self._rank})
        return arrived

    def _objection(self, hello: Any, missing: set[int]) -> str:
        who = f"rank {printable(hello['rank'], 8)}"
        if hello["version"] != _VERSION:
            return f"{who} has another aiotbrdma than rank {self._rank}; install the same on all"
        if hello["size"] != self._size:
            size = printable(hello["size"], 8)
            return f"{who} joined with size {size}, and rank {self._rank} with {self._size}"
        if hello["rank"] not in missing:
            return f"rank {self._rank} does not expect {who}: it came twice, or is not in `peers`"
        return ""

    async def _learn_cabling(self) -> Cabling:
        """Rank 0 gathers it, so that all ranks have the same."""
        self.awaited = "the other ranks to connect"
        dialled = [self.connections[rank]._peer for rank in range(self._rank)]
        ours: Any = {"at": this_host(), "links": [_count_links(peer.rails) for peer in dialled]}
        if self._rank:
            await _say(self.connections[0], ours)
            return Cabling(**await _hear(self.connections[0]))
        told = [ours, *[await _hear(self.connections[rank]) for rank in range(1, self._size)]]
        ids = list(dict.fromkeys(report["at"] for report in told))
        cabling = Cabling(
            [ids.index(report["at"]) for report in told], [[0] * len(ids) for _ in ids]
        )
        for near, report in zip(cabling.hosts, told, strict=True):
            for far, count in zip(cabling.hosts, report["links"], strict=False):
                most = max(int(count), cabling.links[near][far])
                cabling.links[near][far] = cabling.links[far][near] = most
        await asyncio.gather(*(_say(to, cabling._asdict()) for to in self.connections.values()))
        return cabling

    async def _learn_neighbours(self) -> list[set[int]]:
        self.awaited = "the ranks beyond its neighbours"
        known = {str(self._rank): list(self.connections)}
        for _ in range(self._size - 1):
            await asyncio.gather(*(_say(to, {"known": known}) for to in self.connections.values()))
            for connection in self.connections.values():
                known |= (await _hear(connection))["known"]
        return [
            set(known.get(str(rank), ())) & set(range(self._size)) for rank in range(self._size)
        ]


def _names_our_end(url: RailUrl) -> bool:
    return url.kind in ("tb", "verbs") and url.port is None


def _count_links(rails: Sequence[Rail]) -> int:
    """Streams do not count, since they come and go."""
    carrying = [rail for rail in rails if rail.is_up and not rail.is_in_reserve]
    return sum(r.url.kind in ("tcp", "verbs") and not r.path and not r.is_seed for r in carrying)


def _address_of(card: Any, own: Sequence[Address]) -> str:
    """Best one on a link that we share. Empty for a rank on the first rank's host."""
    if not card["host"] or rail_url.is_loopback(card["host"]):
        return ""
    ours = [str(address.ip) for address in own]
    for text in (card["host"], *(text for text in card["addresses"] if text not in ours)):
        if any(ipaddress.ip_address(text) in address.network for address in own):
            return str(text)
    return str(card["host"])


def _for_listening(place: RailUrl, *, is_anywhere: bool) -> RailUrl:
    """The others may know this host by another address, and its own name may mean 127.0.1.1."""
    if place.kind != "tcp" or rail_url.is_loopback(place.place):
        return place
    with contextlib.suppress(ValueError):
        ipaddress.ip_address(place.place)
        if not is_anywhere or not paths.is_own(place.place):  # then listening says what is wrong
            return place
    return place.at(any_address(), place.port or 0)
