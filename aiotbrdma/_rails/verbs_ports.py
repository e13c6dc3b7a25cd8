"""Choosing a verbs device's port and GID, from sysfs."""

import contextlib
import errno
import ipaddress
from pathlib import Path
from typing import NamedTuple

from aiotbrdma._rails.url import RailUrl

# Our own device. `aiotbrdma run` lists it too, but it runs on rails, and so cannot be one.
OWN_DEVICE = "aiotbrdma0"
_DEVICES = Path("/sys/class/infiniband")
# A table of GIDs may have a thousand entries. The kernel fills it from the start.
_LONGEST_GAP = 16


class Choice(NamedTuple):
    device: str
    port: int
    gid_index: int


class Gid(NamedTuple):
    index_in_table: int
    address: ipaddress.IPv6Address
    is_routable: bool  # RoCE v2


def _text(path: Path) -> str:
    with contextlib.suppress(OSError):  # an empty entry of the table cannot be read
        return path.read_text().strip()
    return ""


def _numbered(directory: Path) -> list[int]:
    return sorted(int(entry.name) for entry in directory.glob("[0-9]*"))


def device_names() -> list[str]:
    return sorted(entry.name for entry in _DEVICES.glob("*") if entry.name != OWN_DEVICE)


def active_ports(device: str) -> list[int]:
    ports = _DEVICES / device / "ports"
    return [port for port in _numbered(ports) if "ACTIVE" in _text(ports / str(port) / "state")]


def gids(device: str, port: int) -> list[Gid]:
    directory = _DEVICES / device / "ports" / str(port)
    found: list[Gid] = []
    for index in range(256):
        if index > (found[-1].index_in_table if found else 0) + _LONGEST_GAP:
            break
        address = ipaddress.IPv6Address(_text(directory / "gids" / str(index)) or "::")
        if int(address) % 2**64:
            found.append(
                Gid(index, address, "v2" in _text(directory / "gid_attrs" / "types" / str(index)))
            )
    return found


def check_device(url: RailUrl) -> str:
    names = device_names()
    device = url.option("device") or (names[0] if len(names) == 1 else None)
    if device is None or device not in names:
        known = f"write ?device= with one of: {', '.join(names)}" if names else "this host has none"
        raise OSError(errno.ENODEV, f"no verbs device {device or 'was named'}; {known}")
    return device


def choose(url: RailUrl, local_host: str | None) -> Choice:
    """Picks a GID: RoCE v2 first, then the address that reached the peer, IPv4, a global one."""
    device = check_device(url)
    ports = [port for port in active_ports(device) if url.option("port") in (None, str(port))]
    if not ports:
        raise OSError(errno.ENETDOWN, f"{device} has no such port that is up; check its link")
    if (index := url.option("gid")) is not None:
        return Choice(device, ports[0], int(index))

    def merit(gid: Gid) -> tuple[bool, ...]:
        plain = gid.address.ipv4_mapped or gid.address
        return (
            gid.is_routable,
            str(plain) == local_host,
            plain.version == 4,
            not plain.is_link_local,
        )

    candidates = [(port, gid) for port in ports for gid in gids(device, port)]
    if not candidates:
        raise OSError(errno.EADDRNOTAVAIL, f"{device} has no GID; give its interface an IP address")
    port, gid = max(candidates, key=lambda candidate: merit(candidate[1]))
    return Choice(device, port, gid.index_in_table)


def _controller_of(device: str) -> str:
    """The controller's id for a thunderbolt-ibverbs device, even a renamed one. Otherwise ""."""
    routers = (_DEVICES / device / "device").glob("domain*/*-0/unique_id")
    return next(filter(None, map(_text, routers)), "")


def window_bytes(device: str) -> int:
    """How much to register at once. thunderbolt-ibverbs walks a registration for each fragment."""
    return 2 << 20 if _controller_of(device) else 16 << 20


def controller_link(controller_id: str) -> str:
    """Names a controller as a link, in a form that no interface's name can have."""
    return f"usb4/{controller_id}"


def link_of(device: str) -> str:
    """The interface that gives the device its addresses, which is empty for InfiniBand.

    All of thunderbolt-ibverbs' devices borrow one interface, so for them it is their controller.
    """
    if controller := _controller_of(device):
        return controller_link(controller)
    ports = [_DEVICES / device / "ports" / str(port) for port in active_ports(device)]
    entries = (port / "gid_attrs" / "ndevs" / str(n) for port in ports for n in range(_LONGEST_GAP))
    return next(filter(None, map(_text, entries)), "")
