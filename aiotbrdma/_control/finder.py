"""The task that adds a connection's rails, at first and whenever this host's links change."""

import asyncio
import contextlib
import logging
from collections.abc import Iterable, Sequence
from ipaddress import ip_address

from aiotbrdma import thunderbolt
from aiotbrdma._control.discovery import pairing, rail_lists
from aiotbrdma._control.discovery.cluster import KnownHost, this_host
from aiotbrdma._control.discovery.interfaces import EXCLUDED, Interface, read_interfaces
from aiotbrdma._control.discovery.pairing import Candidate
from aiotbrdma._control.discovery.rail_lists import RailList
from aiotbrdma._control.discovery.watch import Links
from aiotbrdma._control.peer import Peer
from aiotbrdma._engine.native import MAX_RAILS
from aiotbrdma._errors import ConnectError, RdmaError, explain
from aiotbrdma._rails.paths import INTERFACE
from aiotbrdma._rails.rail import Purpose, Rail
from aiotbrdma._rails.url import RailUrl
from aiotbrdma._tasks import wait_for_any

logger = logging.getLogger("aiotbrdma")

# How long `connect` waits for the first search, and how long new rails get before a warning.
_FIRST_SECONDS = 1.0
_SETTLING_SECONDS = 3.0
# With no change here, the peer is asked again after ever longer pauses.
_FIRST_PAUSE, _LONGEST_PAUSE = 1.0, 32.0


async def find_rails(peer: Peer, seeds: Sequence[Rail]) -> None:
    await (finder := _Finder(peer, seeds)).start()
    await finder.leave_excluded()


class _Finder:
    """Finds a connection's rails, starting on the seeds: rails to addresses that the user gave."""

    def __init__(self, peer: Peer, seeds: Sequence[Rail]) -> None:
        self._peer, self._scheduler = peer, peer.scheduler
        self._given, self._seeds = seeds, list(seeds)
        # A rail that the user has removed stays here, and so is not added again.
        self._found: dict[RailUrl, Rail] = {}
        # The candidates whose probes have succeeded.
        self._chosen: list[Candidate] = []
        # The interface of each rail that has one, and each interface's tier.
        self._links: dict[RailUrl, str] = {}
        self._tiers: dict[str, int] = {}
        # The tier of each way (a route to the peer that the relay knows), also of one that is cut.
        self._ways: dict[RailUrl, int] = {}
        self._rail_list: RailList | None = None
        self._warned: dict[str, str] = {}
        # The links that should have led to the peer at the last search, and did not.
        self._silent: set[str] = set()
        self._has_searched = False
        self._is_due = asyncio.Event()

    async def start(self) -> None:
        task = self._peer.spawn(self._run(), "rail finder")
        task.add_done_callback(lambda _: self._end_first_search())
        self._peer.spawn(self._reach_again(), "search for a lost link")
        self._peer.spawn(self._follow_map(), "watch on the map")
        await self._peer.until(lambda: self._has_searched, _FIRST_SECONDS)

    async def leave_excluded(self) -> None:
        """Removes the seeds on excluded interfaces, before any payload can move over them."""
        rails = self._peer.rails

        def has_another() -> bool:
            return any(rail.is_up and not rail.is_excluded for rail in rails)

        if any(seed.is_excluded for seed in self._given):
            await self._peer.until(lambda: has_another() or self._has_searched)
            if not has_another():
                raise ConnectError(
                    f"{EXCLUDED}, and no other rail to {self._peer.name!r} was found"
                )
        for seed in self._given:
            seed.purpose = Purpose.PAYLOAD
            if seed.is_excluded:
                self._scheduler.remove(seed)

    def _end_first_search(self) -> None:
        self._has_searched = True
        self._peer.session.on_event()

    async def _run(self) -> None:
        watch, before, pause, is_timed = self._peer.table.watch, None, _FIRST_PAUSE, False
        while not self._peer.session.has_ended():
            changed = watch.changed
            try:
                links = watch.links if is_timed and watch.links else await watch.look()
                self._rail_list = rail_list = rail_lists.read(
                    await self._peer.ask(rail_lists.TOPIC, host=this_host())
                )
                if await self._join_shm(rail_list):
                    return
                self._peer.far_host, cluster = rail_list.host, await watch.ask_relay()
                known = cluster.by_id(rail_list.host) if cluster else None
                is_same = before == (links, rail_list, known, self._state())
                # A probe may fare better by now, as when its address was still tentative.
                has_untaken = any(
                    map(self._is_free, pairing.candidates(links.interfaces, rail_list))
                )
                if not is_same or has_untaken or pause == _LONGEST_PAUSE:
                    await self._search(links, rail_list, known)
                before = links, rail_list, known, self._state()
                pause = min(4 * pause, _LONGEST_PAUSE) if is_same else _FIRST_PAUSE
            except (OSError, ValueError) as error:  # the next look may fare better
                self._warn("other rails", "" if isinstance(error, RdmaError) else explain(error))
                self._end_first_search()
            await wait_for_any([changed, self._is_due], pause)
            is_timed = not changed.is_set()
            self._is_due.clear()

    async def _follow_map(self) -> None:
        """Adds a way as soon as the relay has it again, with no wait for the peer or for probes."""
        watch = self._peer.table.watch
        while await watch.changed.wait():
            if (
                self._rail_list
                and watch.cluster
                and (known := watch.cluster.by_id(self._rail_list.host))
            ):
                self._add_ways(known, self._rail_list.port)

    def _state(self) -> object:
        return list(self._seeds), [rail.is_up for rail in self._found.values()]

    async def _reach_again(self) -> None:
        """While no rail is up, dials the peer's known addresses as seeds, on the present links. The
        peer cannot be asked then, and its link may return under another name."""
        rails = self._peer.rails
        while not self._peer.session.has_ended():
            await self._peer.until(lambda: not any(rail.is_up for rail in rails))
            with contextlib.suppress(OSError):
                links = await asyncio.to_thread(read_interfaces, self._peer.table.interfaces)
                pairs = pairing.candidates(links, self._rail_list) if self._rail_list else []
                for url in [seed.url for seed in self._given] + [pair.url for pair in pairs]:
                    is_new = url not in self._found and all(rail.url != url for rail in rails)
                    if is_new and len(rails) < MAX_RAILS:
                        self._seeds += self._scheduler.add([url])
                        self._seeds[-1].is_seed = any(url == seed.url for seed in self._given)
            self._is_due.set()
            await asyncio.sleep(_FIRST_PAUSE / 4)

    async def _join_shm(self, rail_list: RailList) -> bool:
        """Moves to shm if the peer is on this host, where no other rail helps. Returns if it is."""
        if not rail_list.place or rail_list.place != rail_lists.this_place():
            return False
        self._add(rail_list.shm)
        await self._settle()
        if any(rail.is_up for rail in self._found.values()):
            for seed in self._seeds:
                self._scheduler.remove(seed)
        return True

    async def _search(self, host: Links, rail_list: RailList, known: KnownHost | None) -> None:
        cables = [cable for cable in host.topology.cables if cable.peer_id in rail_list.controllers]
        streams = [url for cable in cables for url in pairing.streams(cable, rail_list)]
        self._forget_what_is_gone(host, rail_list, streams)
        self._tiers = known.links if known else {}
        self._add([*streams, *pairing.verbs_on("", "", host.verbs, rail_list)])
        for cable in cables:
            self._add(pairing.verbs_on_cable(cable, host.verbs, rail_list))
        if known:
            self._add_ways(known, rail_list.port)
        # Probes that lead nowhere take long, and the relay knows which do not.
        likely = [i for i in host.interfaces if not known or i.name in known.links]
        await self._probe_each(likely, host, rail_list)
        await self._settle()
        await self._rank()
        await self._retire_seeds(host)
        self._end_first_search()
        await self._probe_each([i for i in host.interfaces if i not in likely], host, rail_list)
        await self._settle()
        for cable in cables:
            self._check_cable(cable, host, rail_list)
        self._check_links(host, rail_list, cables, known)
        for url, rail in self._found.items():
            self._warn(str(url), rail.stats().detail if self._is_awaited(rail) else "")

    def _add_ways(self, known: KnownHost, port: int) -> None:
        self._ways = tiers = {}
        # When a cable returns, its own addresses take seconds longer to work than the cluster's.
        rails = self._scheduler.rails
        served = {
            u.option("interface") for u, r in self._found.items() if r.is_up or r not in rails
        }
        for way in known.ways if port else ():
            if way.link and (way.link in served or not self._has_searched):
                continue
            tiers[url := RailUrl("tcp", way.address, port).given(source=way.source)] = way.tier
            if way.is_up:
                self._add([url], way.tier)
            if url in self._found:
                self._found[url].path = way.path

    async def _rank(self) -> None:
        """Gives the rails the tiers of the relay's map, where there is one."""
        tiers = {}
        for url, rail in list(self._found.items()):
            if rail.path and url not in self._ways:
                self._scheduler.remove(self._found.pop(url))
                continue
            tier = self._ways.get(url, self._tiers.get(self._links.get(url, ""), rail.tier))
            if tier != rail.tier:
                tiers[rail.id] = tier
        if tiers:
            await self._scheduler.take_tiers(tiers)
            await self._peer.ask("tiers", tiers=tiers)

    def _forget_what_is_gone(
        self, host: Links, rail_list: RailList, streams: list[RailUrl]
    ) -> None:
        """Removes the rails of links that are gone. A cable may return with other names."""
        possible = pairing.candidates(host.interfaces, rail_list)
        idle = {interface.name for interface in host.interfaces if not interface.is_up}
        self._chosen = [pair for pair in self._chosen if pair in possible or pair.ours in idle]
        current = {*streams, *(pair.url for pair in self._chosen)}
        for url, rail in list(self._found.items()):
            is_by_link = url.kind == "tb" or url.option("interface")
            if is_by_link and url.without("reserve") not in current and not rail.is_up:
                self._scheduler.remove(self._found.pop(url))

    async def _probe_each(
        self, interfaces: list[Interface], host: Links, rail_list: RailList
    ) -> None:
        for version in (4, 6):
            pairs = pairing.candidates(host.interfaces, rail_list, [version])
            names = {interface.name for interface in interfaces}
            await self._probe([pair for pair in pairs if pair.ours in names], host, rail_list)

    def _is_free(self, pair: Candidate) -> bool:
        return all(pair.ours != used.ours and pair.theirs != used.theirs for used in self._chosen)

    async def _probe(self, pairs: list[Candidate], host: Links, rail_list: RailList) -> None:
        peer, is_free = self._peer, self._is_free
        probes = {peer.spawn(peer.dialler.probe(p.url), "probe"): p for p in pairs if is_free(p)}
        try:
            while waiting := [task for task, pair in probes.items() if is_free(pair)]:
                done, _ = await asyncio.wait(waiting, return_when=asyncio.FIRST_COMPLETED)
                for task in done:
                    if task.result() == (pair := probes.pop(task)).theirs and is_free(pair):
                        self._chosen.append(pair)
                        self._add_link(
                            pair, pairing.verbs_on(pair.ours, pair.theirs, host.verbs, rail_list)
                        )
        finally:
            for task in probes:
                task.cancel()

    def _add_link(self, pair: Candidate, verbs: list[RailUrl]) -> None:
        """Adds a link's rails. Only one loads it: its card's while that works, and else tcp."""
        self._links |= dict.fromkeys([*verbs, pair.url], pair.ours)
        self._add([*verbs, pair.url], self._tiers.get(pair.ours, 0))
        rails = [self._found[url] for url in verbs if url in self._found]
        card = next((rail for rail in rails if not rail.is_reserve), None)
        if card and pair.url in self._found:
            self._found[pair.url].stands_in_for = card.id

    def _add(self, urls: Iterable[RailUrl], tier: int = 0) -> None:
        rails = self._scheduler.rails
        named = [rail.url for rail in rails if rail not in self._seeds]
        for url in urls:
            if url not in self._found and url not in named and len(rails) < MAX_RAILS:
                (self._found[url],) = self._scheduler.add([url])
                self._found[url].tier = tier

    async def _settle(self) -> None:
        rails = list(self._found.values())
        await self._peer.until(lambda: not any(map(self._is_awaited, rails)), _SETTLING_SECONDS)

    def _is_awaited(self, rail: Rail) -> bool:
        """Whether to wait for the rail. Not for a failed way, which may be cut or excluded."""
        is_excused = rail.is_lent or (rail.path and rail.failure)
        return rail.attached_at is None and rail in self._scheduler.rails and not is_excused

    async def _retire_seeds(self, host: Links) -> None:
        """Removes the seeds, whose links have their own rails by now. A routed or wireless link has
        none, and gets one in reserve unless it is excluded."""
        working = {url.option("interface") for url, rail in self._found.items() if rail.is_up}
        for seed in list(self._seeds) if working else ():
            address = seed.local_host.partition("%")[0]
            links = {i.name for i in host.interfaces for a in i.addresses if str(a.ip) == address}
            if not seed.is_up and seed in self._given and INTERFACE not in links:
                continue
            if seed.is_up and not links & {*working, INTERFACE} and not seed.is_excluded:
                self._add([spare := seed.url.given(reserve="1")])
                await self._settle()
                if not (spare in self._found and self._found[spare].is_up):
                    continue
            self._seeds.remove(seed)
            self._scheduler.remove(seed)

    def _check_cable(self, cable: thunderbolt.Cable, host: Links, rail_list: RailList) -> None:
        reason = ""
        if not pairing.streams(cable, rail_list):
            reason = pairing.why_no_stream(host.topology, cable, rail_list)
        has_ip = any(pair.ours in cable.interfaces for pair in self._chosen)
        subject = f"cable {cable.name}"
        self._warn(f"the DMA rings of {subject}" if has_ip else subject, reason)

    def _check_links(
        self,
        host: Links,
        rail_list: RailList,
        cables: list[thunderbolt.Cable],
        known: KnownHost | None,
    ) -> None:
        """Warns of silent links. Link-local addresses alone suggest no peer: all share a subnet."""
        sure = {name for cable in cables for name in cable.interfaces}
        sure |= set(known.links if known else ())
        silent = {
            pair.ours: pair.url.place
            for pair in reversed(pairing.candidates(host.interfaces, rail_list))
            if self._is_free(pair)
            and (pair.ours in sure or not (known or ip_address(pair.url.place).is_link_local))
        }
        # A link that has only just come up may miss one probe.
        for name in silent.keys() & self._silent:
            remedy = "if a firewall is the cause, run `sudo aiotbrdma setup` there"
            self._warn(name, f"nothing answers at {silent[name]}; {remedy}")
        self._silent = set(silent)

    def _warn(self, subject: str, reason: str) -> None:
        if reason and self._warned.get(subject) != reason:
            logger.warning("not using %s to %r: %s", subject, self._peer.name, reason)
        self._warned[subject] = reason
