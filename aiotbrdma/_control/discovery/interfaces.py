"""This host's network interfaces, and which of them are fit for rails."""

import contextlib
import ipaddress
import logging
import socket
from collections.abc import Sequence
from fnmatch import fnmatchcase
from pathlib import Path
from typing import NamedTuple, TypeAlias

import psutil

from aiotbrdma import _settings

logger = logging.getLogger("aiotbrdma")

Address: TypeAlias = ipaddress.IPv4Interface | ipaddress.IPv6Interface

_CONTAINER_BRIDGES = (
    "docker*",
    "br-*",
    "virbr*",
    "lxcbr*",
    "lxdbr*",
    "podman*",
    "cni*",
    "flannel*",
)
_ETHERNET, _INFINIBAND = "1", "32"


class Interface(NamedTuple):
    name: str
    addresses: tuple[Address, ...]
    is_up: bool
    mtu: int
    # Empty if rails may use it.
    why_not: str

    @property
    def is_usable(self) -> bool:
        return self.is_up and bool(self.addresses) and not self.why_not


class InterfaceFilter:
    def __init__(self, patterns: str | Sequence[str] | None) -> None:
        origin = _settings.INTERFACES if patterns is None else "interfaces"
        patterns = _settings.interfaces() if patterns is None else patterns
        text = patterns if isinstance(patterns, str) else ",".join(patterns)
        words = text.replace(",", " ").split()
        self._allowed = [word for word in words if not word.startswith("^")]
        self._excluded = [word[1:] for word in words if word.startswith("^")]
        names = [name for _, name in socket.if_nameindex()] if words else []
        for word in words:
            # It is no error, since a cable's interface appears only when it is plugged in.
            if not any(fnmatchcase(name, word.removeprefix("^")) for name in names):
                logger.warning(
                    "%s: %r matches no interface (there is: %s); write patterns such as "
                    "'thunderbolt*,eth0', or '^eth1' to leave one out",
                    *(origin, word, ", ".join(names)),
                )

    def why_not(self, name: str) -> str:
        if name == "lo":
            return "loopback"
        if _matches(name, self._excluded) or (self._allowed and not _matches(name, self._allowed)):
            return "excluded"
        return "" if self._allowed else _unfit_kind(name)


def _matches(name: str, patterns: Sequence[str]) -> bool:
    return any(fnmatchcase(name, pattern) for pattern in patterns)


def _directory(name: str) -> Path:
    return _settings.directory("SYSFS") / "class" / "net" / name


def sysfs_text(name: str, attribute: str) -> str:
    with contextlib.suppress(OSError):
        return (_directory(name) / attribute).read_text().strip()
    return ""


def _unfit_kind(name: str) -> str:
    if any((_directory(name) / sign).exists() for sign in ("wireless", "phy80211")):
        return "Wi-Fi"
    if sysfs_text(name, "type") not in ("", _ETHERNET, _INFINIBAND) or sysfs_text(
        name, "tun_flags"
    ):
        return "a VPN or tunnel"
    return "a bridge for containers" if _matches(name, _CONTAINER_BRIDGES) else ""


def _is_up(name: str, flags: str) -> bool:
    """Not by the flag "running", which may come a second later than the carrier."""
    return "up" in flags.split(",") and sysfs_text(name, "carrier") != "0"


def read_interfaces(wanted: InterfaceFilter) -> list[Interface]:
    addresses: dict[str, list[Address]] = {}
    for label, entries in psutil.net_if_addrs().items():
        for entry in entries:
            if entry.family in (socket.AF_INET, socket.AF_INET6) and entry.netmask:
                prefix = int(ipaddress.ip_address(entry.netmask)).bit_count()
                address = ipaddress.ip_interface(f"{entry.address.partition('%')[0]}/{prefix}")
                addresses.setdefault(label.partition(":")[0], []).append(address)
    return [
        Interface(
            name,
            tuple(addresses.get(name, ())),
            _is_up(name, stats.flags),
            stats.mtu,
            wanted.why_not(name),
        )
        for name, stats in sorted(psutil.net_if_stats().items())
        if ":" not in name
    ]


def without_carrier(name: str | None, address: str) -> str:
    """The interface of this name or address, if it is down or gone. Otherwise empty."""
    with contextlib.suppress(OSError):
        for interface in read_interfaces(InterfaceFilter("")):
            if interface.name == name or any(str(a.ip) == address for a in interface.addresses):
                return "" if interface.is_up else interface.name
    return name or ""
