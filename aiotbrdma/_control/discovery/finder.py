"""The task that adds a connection's rails, at first and whenever this host's links change."""

from __future__ import annotations

import asyncio
import contextlib
import logging
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, NamedTuple

from aiotbrdma import thunderbolt
from aiotbrdma._control.discovery import offers, pairing
from aiotbrdma._control.discovery.interfaces import Interface, read_interfaces
from aiotbrdma._control.discovery.offers import Offer
from aiotbrdma._control.discovery.pairing import Path
from aiotbrdma._engine.native import MAX_RAILS
from aiotbrdma._errors import RdmaError, explain
from aiotbrdma._rails.rail import Rail
from aiotbrdma._rails.url import RailUrl, part_name

if TYPE_CHECKING:
    from aiotbrdma._control.peer import Peer
    from aiotbrdma._control.table import ConnectionTable

logger = logging.getLogger("aiotbrdma")

# How long `connect` waits for the first search, and how long new rails get before a warning.
_FIRST_SECONDS = 1.0
_SETTLING_SECONDS = 3.0
_LOOK_EVERY = 1.0
# With no change here, the peer is asked again after ever more looks.
_MOST_LOOKS = 32


class _Host(NamedTuple):
    interfaces: list[Interface]
    topology: thunderbolt.Topology
    verbs: dict[str, str]


def _look(table: ConnectionTable) -> _Host:
    verbs = offers.usable_verbs_devices(table.engine)
    return _Host(read_interfaces(table.interfaces), thunderbolt.read_topology(), verbs)


async def find_rails(peer: Peer, seeds: Sequence[Rail]) -> None:
    """Relays come first, since they may have the streams, and last, to rank what was found."""
    await peer.router.settle()
    await _Finder(peer, seeds).start()
    await peer.router.settle()


class _Finder:
    """A seed is a rail to an address that the user gave, on which the search begins."""

    def __init__(self, peer: Peer, seeds: Sequence[Rail]) -> None:
        self._peer, self._scheduler = peer, peer.scheduler
        self._given, self._seeds = seeds, list(seeds)
        # A rail that the user has removed stays here, and so is not added again.
        self._found: dict[RailUrl, Rail] = {}
        self._paths: list[Path] = []
        self._offer: Offer | None = None
        self._warned: dict[str, str] = {}
        self._has_searched = False

    async def start(self) -> None:
        task = self._peer.spawn(self._run(), "rail finder")
        task.add_done_callback(lambda _: self._end_first_search())
        self._peer.spawn(self._reach_again(), "search for a lost link")
        await self._scheduler.until(self._has_found_enough, _FIRST_SECONDS)

    def _end_first_search(self) -> None:
        self._has_searched = True
        self._peer.session.on_news()

    def _has_found_enough(self) -> bool:
        """Probes that lead nowhere take long. Relays have made them already."""
        if self._has_searched or (known := self._peer.router.links_to_peer()) is None:
            return self._has_searched
        return known <= {part_name(url) for url, rail in self._found.items() if rail.is_up}

    async def _run(self) -> None:
        before, looks, patience = None, 0, 1
        while not self._peer.session.has_ended():
            try:
                host = await asyncio.to_thread(_look, self._peer.table)
                now = host, self._seeds, self._peer.router.shares_streams
                if (is_same := now == before) and looks < patience:
                    looks += 1
                else:
                    looks, patience = 1, min(2 * patience, _MOST_LOOKS) if is_same else 1
                    self._offer = offers.read(await self._peer.ask(offers.TOPIC))
                    if await self._join_shm(self._offer):
                        return
                    await self._search(host, self._offer)
                before = host, list(self._seeds), now[2]
            except (OSError, ValueError) as error:  # the next look may fare better
                self._warn("other rails", "" if isinstance(error, RdmaError) else explain(error))
                self._end_first_search()
            await asyncio.sleep(_LOOK_EVERY)

    async def _reach_again(self) -> None:
        """With no rail up the peer cannot be asked, and its link may return under another name.
        So the addresses that are known of it become seeds, on the links that there are now."""
        rails = self._peer.rails
        while not self._peer.session.has_ended():
            await self._scheduler.until(lambda: not any(rail.is_up for rail in rails))
            with contextlib.suppress(OSError):
                links = await asyncio.to_thread(read_interfaces, self._peer.table.interfaces)
                paths = pairing.paths(links, self._offer) if self._offer else []
                for url in [seed.url for seed in self._given] + [path.url for path in paths]:
                    is_new = url not in self._found and all(rail.url != url for rail in rails)
                    if is_new and len(rails) < MAX_RAILS:
                        self._seeds += self._scheduler.add([url])
            await asyncio.sleep(_LOOK_EVERY / 4)
            if any(rail.is_up and rail.url.kind == "relay" for rail in rails):
                for seed in [seed for seed in self._seeds if seed.attached_at is None]:
                    self._seeds.remove(seed)
                    self._scheduler.remove(seed)

    async def _join_shm(self, offer: Offer) -> bool:
        """On one host nothing else helps."""
        if not offer.place or offer.place != offers.this_place():
            return False
        self._add(offer.shm)
        await self._settle()
        if any(rail.is_up for rail in self._found.values()):
            for seed in self._seeds:
                self._scheduler.remove(seed)
        return True

    async def _search(self, host: _Host, offer: Offer) -> None:
        cables = [cable for cable in host.topology.cables if cable.peer_id in offer.controllers]
        streams = [url for cable in cables for url in pairing.streams(cable, offer)]
        if is_shared := self._peer.router.shares_streams:
            streams = []
            for url in [url for url in self._found if url.kind == "tb"]:
                self._scheduler.remove(self._found.pop(url))
        self._forget_what_is_gone(host, offer, streams)
        self._add([*streams, *pairing.verbs_on("", "", host.verbs, offer)])
        for cable in cables:
            self._add(pairing.verbs_on_cable(cable, host.verbs, offer))
        for version in (4, 6):
            await self._probe(pairing.paths(host.interfaces, offer, [version]), host, offer)
        await self._settle()
        await self._retire_seeds(host)
        self._end_first_search()
        for cable in () if is_shared else cables:
            self._check_cable(cable, host, offer)
        for url, rail in self._found.items():
            is_unused = rail.attached_at is None and rail in self._scheduler.rails
            self._warn(str(url), rail.stats().detail if is_unused else "")

    def _forget_what_is_gone(self, host: _Host, offer: Offer, streams: list[RailUrl]) -> None:
        """A cable that is plugged in again may come back under other names and addresses."""
        possible = pairing.paths(host.interfaces, offer)
        idle = {interface.name for interface in host.interfaces if not interface.is_up}
        self._paths = [path for path in self._paths if path in possible or path.ours in idle]
        current = {*streams, *(path.url for path in self._paths)}
        for url, rail in list(self._found.items()):
            is_by_link = url.kind == "tb" or url.option("interface")
            if is_by_link and url.without("reserve") not in current and not rail.is_up:
                self._scheduler.remove(self._found.pop(url))

    async def _probe(self, paths: list[Path], host: _Host, offer: Offer) -> None:
        def is_free(path: Path) -> bool:
            return all(
                path.ours != used.ours and path.theirs != used.theirs for used in self._paths
            )

        peer = self._peer
        probes = {peer.spawn(peer.dialler.probe(p.url), "probe"): p for p in paths if is_free(p)}
        try:
            while waiting := [task for task, path in probes.items() if is_free(path)]:
                done, _ = await asyncio.wait(waiting, return_when=asyncio.FIRST_COMPLETED)
                for task in done:
                    if task.result() == (path := probes.pop(task)).theirs and is_free(path):
                        self._paths.append(path)
                        self._add_link(
                            path, pairing.verbs_on(path.ours, path.theirs, host.verbs, offer)
                        )
        finally:
            for task in probes:
                task.cancel()

    def _add_link(self, path: Path, verbs: list[RailUrl]) -> None:
        """Only one rail loads a link: its card's while that works, and else tcp."""
        self._add([*verbs, path.url])
        rails = [self._found[url] for url in verbs if url in self._found]
        card = next((rail for rail in rails if not rail.is_reserve), None)
        if card and path.url in self._found:
            self._found[path.url].stands_in_for = card.id

    def _add(self, urls: Iterable[RailUrl]) -> None:
        rails = self._scheduler.rails
        named = [rail.url for rail in rails if rail not in self._seeds and not rail.opener]
        for url in urls:
            if url not in self._found and url not in named and len(rails) < MAX_RAILS:
                (self._found[url],) = self._scheduler.add([url])

    async def _settle(self) -> None:
        rails = [rail for rail in self._found.values() if rail.attached_at is None]
        await self._scheduler.until(lambda: all(rail.is_up for rail in rails), _SETTLING_SECONDS)

    async def _retire_seeds(self, host: _Host) -> None:
        """A seed's link has its own rail by now, unless it is routed, wireless or excluded."""
        working = {url.option("interface") for url, rail in self._found.items() if rail.is_up}
        for seed in list(self._seeds) if working else ():
            if not seed.is_up and seed in self._given:
                continue
            address = seed.local_host.partition("%")[0]
            links = {i.name for i in host.interfaces for a in i.addresses if str(a.ip) == address}
            if seed.is_up and not links & working:
                self._add([spare := seed.url.given(reserve="1")])
                await self._settle()
                if not (spare in self._found and self._found[spare].is_up):
                    continue
            self._seeds.remove(seed)
            self._scheduler.remove(seed)

    def _check_cable(self, cable: thunderbolt.Cable, host: _Host, offer: Offer) -> None:
        reason = ""
        if not pairing.streams(cable, offer):
            reason = pairing.why_no_stream(host.topology, cable, offer)
        has_ip = any(path.ours in cable.interfaces for path in self._paths)
        self._warn(f"{'the DMA rings of ' * has_ip}cable {cable.name}", reason)

    def _warn(self, subject: str, reason: str) -> None:
        if reason and self._warned.get(subject) != reason:
            logger.warning("not using %s to %r: %s", subject, self._peer.name, reason)
        self._warned[subject] = reason
