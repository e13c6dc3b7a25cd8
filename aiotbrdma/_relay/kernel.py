"""What a relay keeps in the kernel: tbr0, routes, rules and a few settings. All of it outlives the
relay, and the next one takes it over without a gap."""

import contextlib
import errno
import os
import socket
import time
from collections.abc import AsyncIterator, Collection, Mapping
from ipaddress import IPv4Network
from pathlib import Path
from typing import Any, NamedTuple

from pyroute2 import AsyncIPRoute, NetlinkError

from aiotbrdma._control.discovery.cluster import socket_inode
from aiotbrdma._rails.paths import INTERFACE, PREFIX, host_address
from aiotbrdma._relay.addresses import network_of, port_of

# They mark our routes, the rules that let the cluster's packets pass, and those that stop others.
_PROTOCOL, _PASS, _STOP = 171, 1710, 1711
_MAIN_TABLE, _LOCAL_TABLE, _LOCAL, _HOST_SCOPE, _ON_LINK = 254, 255, 2, 254, 4
_PERMANENT = 0x80
# systemd-networkd removes every rule that it has not made, unless that is marked as the kernel's.
_KERNELS = {"protocol": 2}
# Wider routes are defaults, such as a VPN's two halves.
_WIDEST_CLASH = 8
_SETTINGS = Path("/proc/sys/net")


class NextHop(NamedTuple):
    interface_index: int
    # The neighbour's end address.
    gateway: str
    mac: str


@contextlib.asynccontextmanager
async def open_kernel() -> AsyncIterator["Kernel"]:
    async with AsyncIPRoute() as netlink:
        yield Kernel(netlink)


class Kernel:
    def __init__(self, netlink: Any) -> None:
        self._netlink = netlink
        self._installed: dict[str, Collection[NextHop]] = {}
        self._forwards_all = False

    async def _ask(self, kind: str, command: str, /, *harmless: int, **fields: Any) -> list[Any]:
        try:
            answer = await getattr(self._netlink, kind)(command, **fields)
            return [message async for message in answer] if command == "dump" else list(answer)
        except NetlinkError as error:
            if error.code in harmless:
                return []
            raise OSError(error.code, os.strerror(error.code)) from None

    async def _routes(self) -> list[Any]:
        return await self._ask("route", "dump", family=socket.AF_INET)

    # ---- The address ----

    async def foreign_networks(self) -> dict[IPv4Network, str]:
        """Those that the cluster's must keep clear of, each with its interface."""
        routes, names = await self._routes(), dict(socket.if_nameindex())
        return {
            IPv4Network(f"{route.get('dst')}/{route['dst_len']}"): name
            for route in routes
            if route["proto"] != _PROTOCOL and route["dst_len"] >= _WIDEST_CLASH
            if (name := names.get(route.get("oif"), "a route")) != INTERFACE
        }

    async def claim(self, address: str) -> int:
        """Puts it on tbr0. Returns since when it has been there."""
        # A bridge with no ports does as well, where the kernel lacks the first.
        for kind in ("dummy", "bridge"):
            await self._ask(
                "link", "add", errno.EEXIST, errno.EOPNOTSUPP, ifname=INTERFACE, kind=kind
            )
        index, since = socket.if_nametoindex(INTERFACE), time.time_ns()
        if (before := host_address()) and network_of(before) != network_of(address):
            await self._forget_gateways()
        if before == address:
            (link,) = await self._ask("link", "get", index=index)
            with contextlib.suppress(ValueError, LookupError, AttributeError):
                since = int(link.get("ifalias").split()[2])
        for old in await self._ask("addr", "dump", index=index, family=socket.AF_INET):
            if old.get("address") != address:
                gone = {"address": old.get("address"), "prefixlen": old["prefixlen"]}
                await self._ask("addr", "del", errno.EADDRNOTAVAIL, index=index, **gone)
        with contextlib.suppress(FileNotFoundError):
            _set(f"ipv6/conf/{INTERFACE}/disable_ipv6", 1)
        alias = f"aiotbrdma {os.geteuid()} {since} {socket_inode()}"
        await self._ask("link", "set", index=index, state="up", ifalias=alias)
        await self._ask("addr", "replace", index=index, address=address, prefixlen=PREFIX)
        self._installed.clear()
        await self._fence(network_of(address))
        return since

    async def _fence(self, network: IPv4Network) -> None:
        """The cluster's packets take our routes or none, whatever default or VPN there is."""
        for half in network.subnets():
            await self._ask("route", "replace", dst=str(half), type="unreachable", proto=_PROTOCOL)
        first = str(network.network_address)
        await self._remove_rules(_PASS, but_for=first)
        to = {"dst": first, "dst_len": PREFIX, "table": _MAIN_TABLE, "priority": _PASS} | _KERNELS
        await self._ask("rule", "add", errno.EEXIST, src=first, src_len=PREFIX, **to)
        await self._ask("rule", "add", errno.EEXIST, iifname="lo", **to)
        if not _get("ipv4/fib_multipath_hash_policy"):  # else two hosts' flows all take one path
            _set("ipv4/fib_multipath_hash_policy", 1)

    # ---- Routes ----

    async def read_ports(self) -> dict[int, int]:
        """Each port's number, by its interface's index, as an earlier relay has left them."""
        ours = [route for route in await self._routes() if route["proto"] == _PROTOCOL]
        return {r.get("priority"): port_of(r.get("dst")) for r in ours if r["type"] == _LOCAL}

    async def apply(
        self, address: str, ends: Mapping[str, int], table: Mapping[str, Collection[NextHop]]
    ) -> None:
        """`ends` are this host's end addresses, each with its interface's index. A route that is
        not in the table stays, since it may lead to a host whose relay is dead."""
        present, network = set(), network_of(address)
        for route in await self._routes():
            if route["proto"] == _PROTOCOL:
                to, index = route.get("dst"), route.get("priority")
                is_wanted = ends.get(to) == index if route["type"] == _LOCAL else table.get(to, 1)
                if is_wanted and network_of(to) == network:
                    present.add((to, index))
                else:
                    await self._remove_route(route)
        if any((str(half.network_address), None) not in present for half in network.subnets()):
            await self._fence(network)  # a network manager has cleaned up
        # They are no addresses of tbr0, where programs would find them and hand them on.
        own = {"type": "local", "table": _LOCAL_TABLE, "scope": _HOST_SCOPE, "proto": _PROTOCOL}
        for end, index in set(ends.items()) - present:
            tbr0 = socket.if_nametoindex(INTERFACE)
            await self._ask("route", "replace", dst=f"{end}/32", oif=tbr0, priority=index, **own)
        await self._name_gateways({hop for hops in table.values() for hop in hops if hop.mac})
        for to, hops in table.items():
            if hops and ((to, None) not in present or self._installed.get(to) != hops):
                route = {
                    "family": socket.AF_INET,
                    "dst": f"{to}/32",
                    "prefsrc": address,
                    "proto": _PROTOCOL,
                }
                try:
                    await self._ask("route", "replace", multipath=list(map(_hop, hops)), **route)
                    self._installed[to] = hops
                except OSError as error:  # the event that its interface has gone is on its way
                    if error.errno not in (errno.ENETDOWN, errno.ENODEV):
                        raise

    async def _name_gateways(self, hops: set[NextHop]) -> None:
        """A cable that returns then carries at once. Finding them anew would take seconds."""
        for index, gateway, mac in hops:
            entry = {"dst": gateway, "lladdr": mac, "ifindex": index, "state": _PERMANENT}
            await self._ask("neigh", "replace", errno.ENODEV, **entry)

    async def _forget_gateways(self) -> None:
        for entry in await self._ask("neigh", "dump", family=socket.AF_INET):
            if (own := host_address()) and network_of(entry.get("dst")) == network_of(own):
                gone = {"dst": entry.get("dst"), "ifindex": entry["ifindex"]}
                await self._ask("neigh", "del", errno.ENOENT, **gone)

    async def _remove_route(self, route: Any) -> None:
        fields = {name: route.get(name) for name in ("dst", "dst_len", "table", "type", "scope")}
        metric = route.get("priority") or 0
        await self._ask("route", "del", errno.ESRCH, proto=_PROTOCOL, priority=metric, **fields)

    # ---- Forwarding ----

    async def open_ports(self, interfaces: Collection[str], *, forwards: bool) -> None:
        """Where the host did not forward before, it forwards the cluster's packets alone."""
        forwarded_all, self._forwards_all = self._forwards_all, bool(_get("ipv4/ip_forward"))
        if self._forwards_all and not forwarded_all:  # as when Docker starts
            await self._remove_rules(_STOP)
        for name in interfaces:
            with contextlib.suppress(FileNotFoundError):
                # A strict filter drops what comes the other way round.
                if max(_get(f"ipv4/conf/{place}/rp_filter") for place in ("all", name)) == 1:
                    _set(f"ipv4/conf/{name}/rp_filter", 2)
                if forwards and not _get(f"ipv4/conf/{name}/forwarding"):
                    rule = {"iifname": name, "action": "prohibit", "priority": _STOP}
                    await self._ask("rule", "add", errno.EEXIST, **rule, **_KERNELS)
                    _set(f"ipv4/conf/{name}/forwarding", 1)

    async def _remove_rules(self, priority: int, but_for: str = "") -> None:
        for rule in await self._ask("rule", "dump", family=socket.AF_INET):
            if rule.get("priority") == priority and rule.get("dst") != but_for:
                fields = {name: rule.get(name) for name in ("dst", "dst_len", "iifname", "action")}
                await self._ask("rule", "del", priority=priority, **fields)

    async def undo(self) -> None:
        for rule in await self._ask("rule", "dump", family=socket.AF_INET):
            if rule.get("priority") == _STOP:
                with contextlib.suppress(FileNotFoundError):
                    _set(f"ipv4/conf/{rule.get('iifname')}/forwarding", 0)
        for priority in (_STOP, _PASS):
            await self._remove_rules(priority)
        for route in await self._routes():
            if route["proto"] == _PROTOCOL:
                await self._remove_route(route)
        await self._forget_gateways()
        await self._ask("link", "del", errno.ENODEV, ifname=INTERFACE)


def _hop(hop: NextHop) -> dict[str, object]:
    return {"oif": hop.interface_index, "gateway": hop.gateway, "flags": _ON_LINK}


def _get(name: str) -> int:
    return int((_SETTINGS / name).read_text())


def _set(name: str, value: int) -> None:
    (_SETTINGS / name).write_text(str(value))
