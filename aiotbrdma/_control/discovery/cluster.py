"""What the relay tells programs of the hosts that it knows."""

import asyncio
import contextlib
import hashlib
import os
import re
import socket
from collections.abc import AsyncGenerator
from typing import Any, NamedTuple

from aiotbrdma._control.discovery.interfaces import sysfs_text
from aiotbrdma._rails import local_sockets, paths, sockets
from aiotbrdma._rails.url import RailUrl
from aiotbrdma._rails.wire import Fields

# A host has one relay, which serves all its users.
SOCKET = "\0aiotbrdma-relay"
_ANSWER_SECONDS, _MOST_BYTES = 3.0, 16 << 20


def this_host() -> str:
    """Returns this host's id, which lasts until a reboot. A network namespace counts as a host."""
    return hashlib.sha256(paths.this_network().encode()).hexdigest()[:12]


class Way(NamedTuple):
    """A pair of addresses between which other hosts forward along one path."""

    source: str
    address: str
    # The hosts on it, for people.
    path: str
    tier: int
    is_up: bool
    # If it is only one link, this host's interface on that.
    link: str = ""


class KnownHost(NamedTuple):
    id: str
    name: str
    # The one on tbr0. Where relays do not route, the neighbour's on a link, if it is a neighbour.
    address: str
    # The interface that such an address lies on.
    interface: str
    other_addresses: list[str]
    # The tier of each interface that leads straight there.
    links: dict[str, int]
    ways: list[Way]
    # Why it cannot be reached, or empty.
    cut: str

    @property
    def cluster_address(self) -> str:
        """The one on tbr0, which alone is of use to other programs, or empty."""
        return "" if self.interface or self.address == "127.0.0.1" else self.address


class Cluster(NamedTuple):
    # In the order of the cables.
    hosts: list[KnownHost]

    def by_id(self, id: str) -> KnownHost | None:
        return next((host for host in self.hosts if host.id == id), None)

    def find(self, text: str) -> list[KnownHost]:
        """The hosts that have this name or address. Those that can be reached hide the others."""
        found = [host for host in self.hosts if text.lower() in _spellings(host)]
        return [host for host in found if not host.cut] or found

    def url_for(self, url: RailUrl) -> RailUrl | None:
        """Returns the URL with the same port, at the address that leads to that host."""
        if len(found := self.find(url.place)) != 1 or not found[0].address:
            return None
        url = url.at(found[0].address, url.port or 0)
        return url.given(interface=found[0].interface) if found[0].interface else url

    def why_not_reached(self, text: str) -> str:
        if len(found := self.find(text)) == 1:
            return found[0].cut
        if found:
            return f"several hosts answer to {text}; give each relay its own --name"
        known = ", ".join(sorted(host.name for host in self.hosts if not host.cut))
        return f"the relays know no host {text}, only {known}"


def _spellings(host: KnownHost) -> list[str]:
    short = (name := host.name.lower()).partition(".")[0]
    names = [host.id, name, short, f"{short}.local", f"{short}.tb"]
    return [*names, host.address, *host.other_addresses]


def read_cluster(report: Fields) -> Cluster:
    def host_of(fields: Any) -> KnownHost:
        return KnownHost(**fields | {"ways": [Way(*way) for way in fields["ways"]]})

    try:
        return Cluster([host_of(fields) for fields in report["hosts"]])
    except (LookupError, TypeError):
        raise ConnectionError("the relay is of another version; restart it") from None


def socket_inode() -> str:
    """The relay's socket's inode. Empty if there seem to be several: a name can forge a line."""
    listed = sockets.list_unix_sockets()
    found = re.findall(rf" 00010000 0001 01 +(\d+) @{SOCKET[1:]}$", listed, re.MULTILINE)
    return found[0] if len(found) == 1 else ""


def _is_relay(user: int) -> bool:
    """Whether to trust this user as the relay, since anybody can take the socket's name. Only one
    that may route can write tbr0's alias, which names that user. It names the socket too, since a
    rootless container cannot tell users apart."""
    words = sysfs_text(paths.INTERFACE, "ifalias").split()
    is_named = words[:2] == ["aiotbrdma", str(user)]
    return user in (0, os.geteuid()) or is_named or words[3:] == [socket_inode()]


def _connect() -> socket.socket:
    with sockets.closed_on_error(sockets.new(socket.AF_UNIX)) as sock:
        sock.connect(SOCKET)
        if not _is_relay(user := sockets.peer_of(sock)[1]):
            raise PermissionError(
                f"the relay is that of user {user}, and serves others only while it routes, "
                "for which it needs CAP_NET_ADMIN"
            )
    return sock


def relay_pid() -> int | None:
    """Returns the pid of this host's relay, or None if none runs."""
    with contextlib.suppress(OSError), sockets.new(socket.AF_UNIX) as sock:
        sock.connect(SOCKET)
        return sockets.peer_of(sock)[0]
    return None


async def reports() -> AsyncGenerator[Fields, None]:
    """Yields the relay's report at once, and for each change. OSError when there is no relay."""
    with _connect() as sock:
        while True:
            yield await local_sockets.receive(sock, _MOST_BYTES)


async def read_report() -> Fields:
    """Returns the relay's report, or raises an OSError that says why there is none."""
    try:
        with _connect() as sock:
            async with asyncio.timeout(_ANSWER_SECONDS):
                return await local_sockets.receive(sock, _MOST_BYTES)
    except (TimeoutError, BlockingIOError):
        raise TimeoutError(f"this host's relay, process {relay_pid()}, does not answer") from None
    except ConnectionRefusedError:
        raise ConnectionError(
            "no relay runs on this host; `sudo aiotbrdma setup` starts `aiotbrdma relay`"
        ) from None
