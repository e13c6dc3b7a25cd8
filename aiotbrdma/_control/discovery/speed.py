"""The verbs port's speed. Programs ask before there is a peer, so it is that of the links."""

import contextlib
import ipaddress
import socket
from collections.abc import Sequence

from aiotbrdma import thunderbolt
from aiotbrdma._control.discovery.interfaces import (
    Interface,
    InterfaceFilter,
    read_interfaces,
    sysfs_text,
)
from aiotbrdma._rails import url as rail_url
from aiotbrdma._rails.url import RailUrl

# In Mbit/s: with no link, which leaves this host; and of a link that does not tell its own.
_ONE_HOST, _UNKNOWN = 100_000, 10_000


def port_megabits(rails: Sequence[str], wanted: InterfaceFilter) -> int:
    """The sum over the links that are up, and that the rails may use. A cable counts once."""
    urls = [rail_url.parse_either(rail) for rail in rails]
    uses_all = any(map(rail_url.is_address, rails)) or not urls
    speeds = {
        interface.name: _speed_of(interface)
        for interface in read_interfaces(wanted)
        if interface.is_usable and (uses_all or any(_carries(interface, url) for url in urls))
    }
    streams = {url.place for url in urls if url.kind == "tb"}
    for cable in thunderbolt.read_topology().cables:
        names = [(s.name, f"{s.service}/{s.name}", str(s.device)) for s in cable.streams]
        has_stream = any(uses_all or streams.intersection(spellings) for spellings in names)
        if has_stream or speeds.keys() & cable.interfaces:
            speeds = {name: speed for name, speed in speeds.items() if name not in cable.interfaces}
            speeds[f"cable {cable.name}"] = round(1000 * cable.tx_gbps)
    return sum(speeds.values()) or (_UNKNOWN * len(streams)) or _ONE_HOST


def _speed_of(interface: Interface) -> int:
    text = sysfs_text(interface.name, "speed")
    return int(text) if text.isdigit() and int(text) else _UNKNOWN


def _carries(interface: Interface, url: RailUrl) -> bool:
    if url.kind != "tcp" or url.option("interface"):
        return url.option("interface") == interface.name
    with contextlib.suppress(OSError):
        host = socket.getaddrinfo(url.place, None)[0][4][0]
        address = ipaddress.ip_address(str(host).partition("%")[0])
        return url.is_wildcard or any(address in own.network for own in interface.addresses)
    return False
