"""What a listener tells an authenticated peer of its rails, and that as the peer has checked it."""

from __future__ import annotations

import asyncio
import contextlib
import ipaddress
import os
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from aiotbrdma import thunderbolt
from aiotbrdma._control.discovery.interfaces import Address, read_interfaces
from aiotbrdma._engine.engine import Engine
from aiotbrdma._engine.rails import verbs_support
from aiotbrdma._errors import printable
from aiotbrdma._rails import tb, verbs_ports
from aiotbrdma._rails import url as rail_url
from aiotbrdma._rails.tcp import TcpAcceptor
from aiotbrdma._rails.url import RailUrl
from aiotbrdma._rails.wire import Fields

if TYPE_CHECKING:
    from aiotbrdma._control.table import ConnectionTable

TOPIC = "rails"
# Of each kind. More would not fit a connection anyway.
_MOST_ENTRIES = 128


class Entrance(NamedTuple):
    interface: str
    address: Address
    port: int


class Offer(NamedTuple):
    place: str
    shm: list[RailUrl]
    entrances: list[Entrance]
    controllers: list[str]
    # The HopIDs and the controllers of each stream, as its own host sees them.
    streams: list[tuple[tuple[int, ...], tuple[str, ...]]]
    # Each device's link.
    verbs: dict[str, str]
    troubles: list[str]


def this_place() -> str:
    """The same for two processes exactly if a shm rail can join them."""
    with contextlib.suppress(OSError):
        boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
        return f"{boot} {os.stat('/proc/self/ns/net').st_ino} {os.geteuid()}"
    return ""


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


async def make(table: ConnectionTable) -> Fields:
    troubles = [text for server in list(table.servers) for text in await server.open_hardware()]
    interfaces = [
        i for i in await asyncio.to_thread(read_interfaces, table.interfaces) if i.is_usable
    ]
    topology = await asyncio.to_thread(thunderbolt.read_topology)
    acceptors, entrances = table.acceptors, []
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
            acceptor.answer_on({name for name, _, _ in served})
            entrances += served
    devices = [
        d.url.option("device") for d in acceptors if d.url.kind == "verbs" and d.url.port is None
    ]
    return {
        "place": this_place(),
        "shm": [str(acceptor.url) for acceptor in acceptors if acceptor.url.kind == "shm"][:1],
        "entrances": entrances[:_MOST_ENTRIES],
        "controllers": [controller.id for controller in topology.controllers],
        "streams": [s.device.place.ends for s in tb.streams_of(acceptors)][:_MOST_ENTRIES],
        "verbs": {device: verbs_ports.link_of(device) for device in devices if device},
        "troubles": troubles[:8],
    }


def read(fields: Fields) -> Offer:
    try:
        offer = Offer(
            str(fields["place"]),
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
    return offer._replace(entrances=[e for e in offer.entrances if not e.address.ip.is_loopback])
