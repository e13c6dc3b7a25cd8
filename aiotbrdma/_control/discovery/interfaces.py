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
from aiotbrdma._rails import paths

logger = logging.getLogger("aiotbrdma")

Address: TypeAlias = ipaddress.IPv4Interface | ipaddress.IPv6Interface

EXCLUDED = (
    "the address leads over an interface that is excluded at one end, "
    f"by `interfaces` or {_settings.INTERFACES}"
)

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
        # Programs are told tbr0 for NCCL and gloo. Here it stands for all that lie beneath it.
        words = [] if words == [paths.INTERFACE] else words
        # As in NCCL, a caret also excludes all that follow it.
        allowed, _, excluded = " ".join(words).partition("^")
        self._allowed, self._excluded = _patterns(allowed), _patterns(excluded.replace("^", " "))
        names = [name for _, name in socket.if_nameindex()] if words else []
        for word in self._allowed + self._excluded:
            # It is no error, since a cable's interface appears only when it is plugged in.
            if not any(fnmatchcase(name, word) for name in names):
                logger.warning(
                    "%s: %r matches no interface (there is: %s); write patterns such as "
                    "'thunderbolt*,eth0', or '^eth1,eth2' to leave some out",
                    *(origin, word, ", ".join(names)),
                )

    @property
    def allows_cluster(self) -> bool:
        """Whether the cluster's address is allowed, which may be routed over any interface."""
        return not self._allowed and not self._excluded

    def excludes(self, name: str) -> bool:
        is_left_out = bool(self._allowed) and not _matches(name, self._allowed)
        return name not in ("", "lo") and (is_left_out or _matches(name, self._excluded))

    def why_not(self, name: str) -> str:
        if name == "lo":
            return "loopback"
        if name == paths.INTERFACE:
            return "the cluster's address"
        if self.excludes(name):
            return "excluded"
        return "" if self._allowed else _unfit_kind(name)


def _patterns(text: str) -> list[str]:
    """Makes globs. As in NCCL, `docker` matches docker0 unless = is first. eth1 is not eth10."""
    words, is_exact = text.replace("=", " ").split(), "=" in text
    return [word + "*" if word[-1].isalpha() and not is_exact else word for word in words]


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
    """Whether it is up and has a carrier. The flag "running" may come a second later."""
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


def own_addresses(wanted: InterfaceFilter) -> list[Address]:
    """Lists this host's addresses: the cluster's first, and then those that are fit for rails. A
    link-local one of IPv6 is left out, since it would need its interface."""
    interfaces = [i for i in read_interfaces(wanted) if i.is_up]
    interfaces.sort(key=lambda i: (i.name != paths.INTERFACE, not i.is_usable))
    addresses = (address for interface in interfaces for address in interface.addresses)
    return [a for a in addresses if not a.is_loopback and not (a.version == 6 and a.is_link_local)]


def addresses_for_peers(wanted: InterfaceFilter, versions: tuple[int, ...]) -> list[str]:
    """The cluster's address, and one for each interface of the best kind, or else loopback."""
    own = [address] if (address := paths.host_address()) and wanted.allows_cluster else []
    usable = [
        i for i in read_interfaces(wanted) if i.is_up and i.why_not not in ("excluded", "loopback")
    ]
    for interfaces in ([i for i in usable if not i.why_not], usable):
        # A link-local IPv6 address needs the name of the dialler's own interface.
        choices = [
            [
                a
                for v in versions
                for a in i.addresses
                if a.version == v and (v == 4 or not a.is_link_local)
            ]
            for i in interfaces
        ]
        if found := [str(addresses[0].ip) for addresses in choices if addresses]:
            return list(dict.fromkeys(own + found))
    return own or ["127.0.0.1"]


def without_carrier(name: str | None, address: str) -> str:
    """The interface of this name or address, if it is down or gone. Otherwise empty."""
    with contextlib.suppress(OSError):
        for interface in read_interfaces(InterfaceFilter("")):
            if interface.name == name or any(str(a.ip) == address for a in interface.addresses):
                return "" if interface.is_up else interface.name
    return name or ""
