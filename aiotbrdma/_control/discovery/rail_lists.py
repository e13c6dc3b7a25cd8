"""Making and reading the list of rails that a listener gives to an authenticated peer."""

import asyncio
import ipaddress
import os
from collections.abc import Sequence
from typing import NamedTuple

from aiotbrdma import thunderbolt
from aiotbrdma._control.discovery.cluster import this_host
from aiotbrdma._control.discovery.interfaces import Address, InterfaceFilter, read_interfaces
from aiotbrdma._engine.engine import Engine
from aiotbrdma._engine.rails import verbs_support
from aiotbrdma._errors import printable
from aiotbrdma._rails import paths, tb, verbs_ports
from aiotbrdma._rails import url as rail_url
from aiotbrdma._rails.tcp import TcpAcceptor
from aiotbrdma._rails.url import RailUrl
from aiotbrdma._rails.wire import Acceptor, Fields

TOPIC = "rails"
# Of each kind. More would not fit a connection anyway.
_MOST_ENTRIES = 128


class Entrance(NamedTuple):
    interface: str
    address: Address
    port: int


class RailList(NamedTuple):
    place: str
    # As the relays know it, and a TCP port that is open on all its addresses, or 0.
    host: str
    port: int
    shm: list[RailUrl]
    entrances: list[Entrance]
    controllers: list[str]
    # The HopIDs and the controllers of each stream, as its own host sees them.
    streams: list[tuple[tuple[int, ...], tuple[str, ...]]]
    # Each device's link.
    verbs: dict[str, str]
    troubles: list[str]


def this_place() -> str:
    """Returns a text that is the same for two processes exactly if a shm rail can join them."""
    return f"{network} {os.geteuid()}" if (network := paths.this_network()) else ""


def usable_verbs_devices(engine: Engine) -> dict[str, str]:
    if engine.rails.pid is not None:  # under `aiotbrdma run`, our libibverbs hides the system's
        return {}
    names = [name for name in verbs_ports.device_names() if verbs_ports.active_ports(name)]
    return {name: verbs_ports.link_of(name) for name in names if not verbs_support()}


def stream_url(stream: thunderbolt.Stream) -> RailUrl:
    return RailUrl("tb", f"{stream.service}/{stream.name}")


def verbs_url(device: str) -> RailUrl:
    return RailUrl("verbs", "").given(device=device)


def hardware_urls(engine: Engine) -> list[RailUrl]:
    streams = [stream for cable in thunderbolt.read_topology().cables for stream in cable.streams]
    return [*map(stream_url, streams), *map(verbs_url, usable_verbs_devices(engine))]


async def make(
    acceptors: Sequence[Acceptor], allowed: InterfaceFilter, troubles: list[str]
) -> Fields:
    interfaces = [i for i in await asyncio.to_thread(read_interfaces, allowed) if i.is_usable]
    topology = await asyncio.to_thread(thunderbolt.read_topology)
    entrances = []
    for acceptor in acceptors:
        if isinstance(acceptor, TcpAcceptor):
            served = [
                (interface.name, str(address), acceptor.url.port)
                for interface in interfaces
                for address in interface.addresses
                if acceptor.url.option("interface") in (None, interface.name)
                and acceptor.host
                in ("::", str(address.ip), "0.0.0.0" if address.version == 4 else "")
            ]
            acceptor.bind_to_each((name, address.partition("/")[0]) for name, address, _ in served)
            entrances += served
    everywhere = [a.url for a in acceptors if isinstance(a, TcpAcceptor) and a.url.is_wildcard]
    devices = [
        d.url.option("device") for d in acceptors if d.url.kind == "verbs" and d.url.port is None
    ]
    return {
        "place": this_place(),
        "host": this_host(),
        "port": next((url.port for url in everywhere if not url.option("interface")), 0),
        "shm": [str(acceptor.url) for acceptor in acceptors if acceptor.url.kind == "shm"][:1],
        "entrances": entrances[:_MOST_ENTRIES],
        "controllers": [controller.id for controller in topology.controllers],
        "streams": [s.place.ends for s in tb.streams_of(acceptors)][:_MOST_ENTRIES],
        "verbs": {device: verbs_ports.link_of(device) for device in devices if device},
        "troubles": troubles[:8],
    }


def read(fields: Fields) -> RailList:
    try:
        rail_list = RailList(
            str(fields["place"]),
            str(fields["host"]),
            int(fields["port"]) & 0xFFFF,
            [url for url in rail_url.parse_all(fields["shm"][:1]) if url.kind == "shm"],
            [
                Entrance(
                    printable(name),
                    ipaddress.ip_interface(str(address).replace("%", "")),
                    int(port) & 0xFFFF,
                )
                for name, address, port in fields["entrances"][:_MOST_ENTRIES]
            ],
            [str(id) for id in fields["controllers"]],
            [(tuple(map(int, hops)), tuple(map(str, ids))) for hops, ids in fields["streams"]],
            {
                printable(device): printable(name)
                for device, name in fields["verbs"].items()
                if device
            },
            [printable(trouble) for trouble in fields["troubles"][:8]],
        )
    except (LookupError, TypeError, ValueError, AttributeError, OverflowError):
        raise ConnectionError("the peer's list of rails is malformed") from None
    return rail_list._replace(
        entrances=[e for e in rail_list.entrances if not e.address.ip.is_loopback]
    )
