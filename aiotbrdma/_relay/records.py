"""What each relay says of its host. The others pass it on, and keep it when that relay is dead."""

import ipaddress
import re
from typing import Any, NamedTuple

from aiotbrdma._errors import printable
from aiotbrdma._relay.addresses import PORT_NUMBERS, is_host_address

MAX_HOSTS, MAX_ADDRESSES, MAX_LINKS, MAX_STRANGERS = 32, 32, 128, 16
NAME = re.compile(r"\w[\w.-]{0,62}", re.ASCII)
MAC = re.compile(r"([0-9a-f]{2}:){5}[0-9a-f]{2}")
_ID = re.compile(r"[0-9a-f]{12}")


class End(NamedTuple):
    """One end of a link."""

    host: str
    port: int


class PortRecord(NamedTuple):
    number: int
    interface: str
    # Empty if it has none.
    mac: str
    is_cable: bool
    # In bytes a second, or 0 until it has been measured.
    rate: float
    mtu: int = 0


class Stranger(NamedTuple):
    """A relay that is heard on a link, and cannot be met."""

    interface: str
    # Its address on that link.
    address: str
    # Whether it has another secret. Otherwise the cause is as the text says, or a firewall.
    has_other_secret: bool
    refusal: str


class LinkRecord(NamedTuple):
    """It is remembered while it is down."""

    port: int
    far: End
    # This end's on the link, by which a neighbour reaches a host that does not route.
    address: str
    # Whether packets pass, and whether the relay there answers.
    is_up: bool
    is_heard: bool


class Record(NamedTuple):
    id: str
    # Of two records of one host, the higher counts.
    version: int
    name: str
    # On tbr0, or empty if the relay does not route; and since when, by the host's own clock.
    address: str
    since: int
    other_addresses: tuple[str, ...] = ()
    ports: tuple[PortRecord, ...] = ()
    links: tuple[LinkRecord, ...] = ()
    strangers: tuple[Stranger, ...] = ()

    def port(self, number: int) -> PortRecord:
        return next(port for port in self.ports if port.number == number)


def read_record(given: Any) -> Record:
    """From the JSON of a Record, which may hold anything."""
    try:
        id, version, name, address, since, others, ports, links, strangers = given
        record = Record(
            id,
            version,
            name,
            address,
            since,
            tuple(map(_address, others[:MAX_ADDRESSES])),
            tuple(_port(*port) for port in ports[: len(PORT_NUMBERS)]),
            tuple(_link(*link) for link in links[:MAX_LINKS]),
            tuple(_stranger(*stranger) for stranger in strangers[:MAX_STRANGERS]),
        )
        numbers = {port.number for port in record.ports}
        is_sound = (
            _ID.fullmatch(id)
            and NAME.fullmatch(name)
            and all(type(number) is int and 0 <= number < 2**63 for number in (version, since))
            and (address == "" or (address == _address(address) and is_host_address(address)))
            and all(link.port in numbers and link.far.host != id for link in record.links)
        )
    except (TypeError, ValueError, LookupError, AttributeError, OverflowError):
        is_sound = False
    if not is_sound:
        raise ConnectionError("a relay's record of a host is malformed")
    return record


def _address(text: str) -> str:
    return str(ipaddress.ip_address(text.partition("%")[0]))


def _number(given: Any) -> int:
    return PORT_NUMBERS[PORT_NUMBERS.index(given)]


def _port(number: Any, interface: Any, mac: Any, is_cable: Any, rate: Any, mtu: Any) -> PortRecord:
    if (rate != 0 and not 1 <= rate < 1e15) or (mac != "" and not MAC.fullmatch(mac)):
        raise ValueError
    name, mtu = printable(interface, 16), range(1 << 20).index(int(mtu))
    return PortRecord(_number(number), name, mac, bool(is_cable), float(rate), mtu)


def _stranger(interface: Any, address: Any, has_other_secret: Any, refusal: Any) -> Stranger:
    return Stranger(
        printable(interface, 16), _address(address), bool(has_other_secret), printable(refusal)
    )


def _link(port: Any, far: Any, address: Any, is_up: Any, is_heard: Any) -> LinkRecord:
    if not _ID.fullmatch(far[0]):
        raise ValueError
    end = End(far[0], _number(far[1]))
    return LinkRecord(_number(port), end, _address(address), bool(is_up), bool(is_heard))
