"""Keeping the kernel's routes in step with the map."""

import asyncio
import contextlib
import logging
import socket
from ipaddress import IPv4Network

from aiotbrdma._errors import explain
from aiotbrdma._rails.paths import host_address
from aiotbrdma._relay import addresses
from aiotbrdma._relay.addresses import end_address, network_of
from aiotbrdma._relay.hosts import Hosts
from aiotbrdma._relay.kernel import Kernel, NextHop
from aiotbrdma._relay.links import Link, Port
from aiotbrdma._relay.neighbours import Neighbours
from aiotbrdma._relay.routes import Routes

logger = logging.getLogger("aiotbrdma")

_WITHOUT_RIGHTS = (
    "without CAP_NET_ADMIN this relay keeps the streams, but gives the host no address and "
    "forwards nothing; for that, end it and run `sudo aiotbrdma setup`"
)


class Router:
    def __init__(
        self, kernel: Kernel, network: IPv4Network, hosts: Hosts, neighbours: Neighbours
    ) -> None:
        self._kernel, self._network = kernel, network
        self._hosts, self._neighbours = hosts, neighbours
        # What keeps it from routing, or may disturb that, with the remedy.
        self.trouble = ""
        self._turn = asyncio.Lock()

    def ends_of(self, link: Link) -> tuple[str, str] | None:
        """The end addresses of a link whose two hosts route together."""
        ours, theirs = self._hosts.own.address, link.far_address
        if not ours or not theirs or ours == theirs or network_of(theirs) != self._network:
            return None
        return end_address(ours, link.port.number), end_address(theirs, link.far.port)

    async def take_over(self) -> None:
        """An earlier relay's ports keep their numbers, and so their end addresses."""
        for index, number in (await self._kernel.read_ports()).items():
            with contextlib.suppress(OSError):
                self._neighbours.ports[number] = Port(number, socket.if_indextoname(index))

    async def review(self) -> None:
        try:
            async with self._turn:
                trouble = await self._find_clash()
                if self._hosts.own.address or not trouble:
                    await self._keep_address()
                    await self._keep_routes()
        except PermissionError:
            trouble = _WITHOUT_RIGHTS
        except OSError as error:
            trouble = f"the kernel refuses the relay's routes: {explain(error)}"
        if trouble != self.trouble:
            self.trouble = trouble
            self._hosts.note_change()
            if trouble:
                logger.warning("%s", trouble)

    async def _find_clash(self) -> str:
        used = await self._kernel.foreign_networks()
        if not (other := next(filter(self._network.overlaps, used), None)):
            return ""
        example = f", such as --network {free}" if (free := addresses.free_network(used)) else ""
        return (
            f"the cluster's addresses, {self._network}, clash with {other} on {used[other]}; "
            f"start every relay with another range{example}"
        )

    async def _keep_address(self) -> None:
        own, map, present = self._hosts.own, self._hosts.map, host_address()
        if own.address and own.id not in map.addresses:
            taken = {host.address for host in map.hosts.values()}
            address = addresses.choose(self._network, own.name, taken)
            logger.warning("another host had %s first, so this one takes %s", own.address, address)
        elif own.address and present == own.address:
            return
        elif (
            present and network_of(present) == self._network and addresses.is_host_address(present)
        ):
            address = present
        else:
            address = own.address or addresses.choose(self._network, own.name)
        since = await self._kernel.claim(address)
        addresses.remember(address, own.name)
        if address != own.address:
            self._neighbours.drop(lambda link: True)  # they were told of the old one
        self._hosts.update(address=address, since=since)

    async def _keep_routes(self) -> None:
        own, ports = self._hosts.own, self._neighbours.ports
        links = [link for link in self._neighbours.links.values() if self.ends_of(link)]
        next_hops = {
            (link.port.number, link.far): NextHop(
                link.port.index, end_address(link.far_address, link.far.port), link.far_mac
            )
            for link in links
            if link.port.is_up
        }
        table = {}
        for to, hops in (
            Routes(self._hosts.map).table() if self._hosts.is_published else {}
        ).items():
            table[to] = {next_hops[key] for h in hops if (key := (h.near.port, h.far)) in next_hops}
        # The probes need these while the link is down.
        table |= {hop.gateway: {hop} for hop in next_hops.values()}
        ends = {
            end_address(own.address, port.number, cables_only=cables_only): port.index
            for port in ports.values()
            for cables_only in {False, port.is_cable}
            if port.index
        }
        names, forwards = (
            {link.port.interface for link in links},
            len({link.far.host for link in links}) > 1,
        )
        await self._kernel.open_ports(names, forwards=forwards)
        await self._kernel.apply(own.address, ends, table)
