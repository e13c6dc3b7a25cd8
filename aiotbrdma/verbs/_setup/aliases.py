"""GIDs that are IP addresses, as on RoCE.

Such an alias names only a host, and our devices belong to processes. So each device has a slot of
its own on its host, which is part of its queue pair numbers.
"""

import asyncio
import contextlib
import errno
import hashlib
import random
import socket
from collections.abc import Callable
from ipaddress import IPv6Address

from aiotbrdma._control.discovery import beacon
from aiotbrdma._control.discovery.interfaces import InterfaceFilter, own_addresses, read_interfaces
from aiotbrdma._engine.native import MOST_GIDS, SLOTS
from aiotbrdma._rails import paths, sockets
from aiotbrdma._rails.url import RailUrl

# The device's own GID, and where it listens, if that is known.
Found = tuple[bytes, RailUrl | None]

_FIRST_PAUSE, _LONGEST_PAUSE = 0.05, 1.0


def _key(alias: bytes, slot: int) -> bytes:
    return hashlib.sha256(alias + slot.to_bytes(2, "little")).digest()[:16]


def _claim_slot(stack: contextlib.ExitStack) -> int:
    """At random, since two hosts may have the same address, as that of Docker's bridge."""
    sock = stack.enter_context(sockets.new(socket.AF_UNIX))
    for slot in random.SystemRandom().sample(SLOTS, len(SLOTS)):
        with contextlib.suppress(OSError):
            sock.bind(f"\0aiotbrdma-slot/{slot}")
            return slot
    raise OSError(errno.EUSERS, f"{len(SLOTS)} processes of this host have it open; end some")


def _own_aliases(wanted: InterfaceFilter) -> list[bytes]:
    """Programs take the first of IPv4, so that is the one that most peers can reach."""
    everything = [a for i in read_interfaces(wanted) if i.is_up for a in i.addresses]
    addresses = sorted(own_addresses(wanted) + everything, key=lambda address: address.version)
    packed = (
        a.ip.packed if a.version == 6 else bytes(10) + b"\xff\xff" + a.ip.packed for a in addresses
    )
    return list(dict.fromkeys(packed))[: MOST_GIDS - 2]


class Aliases:
    """Answers for this device's, and finds the devices behind those of others."""

    def __init__(
        self, gid: bytes, tcp_port: int, wanted: InterfaceFilter, *, reaches_hosts: bool
    ) -> None:
        self._wanted, self._beacon = wanted, None
        self._askers: dict[bytes, list[Callable[[Found], None]]] = {}
        with contextlib.ExitStack() as stack:
            self.slot, self.own = _claim_slot(stack), _own_aliases(wanted)
            keys = {_key(alias, self.slot) for alias in self.own}
            for key in keys:
                stack.enter_context(beacon.publish(key, gid, tcp_port))
            if reaches_hosts:
                self._beacon = beacon.Beacon(keys, gid, lambda *_: tcp_port, self._hear)
                stack.callback(self._beacon.close)
            self._resources = stack.pop_all()

    def close(self) -> None:
        self._resources.close()

    async def find(self, alias: bytes, slot: int) -> Found:
        """Goes on until it is cancelled."""
        key = _key(alias, slot)
        if any((local := beacon.look_up(key))[0]):
            return local[0], None
        found: asyncio.Queue[Found] = asyncio.Queue()
        self._askers.setdefault(key, []).append(found.put_nowait)
        try:
            async with asyncio.TaskGroup() as tasks:
                askings = [
                    tasks.create_task(ask)
                    for ask in (self._ask_host(alias, key), self._ask_links(key))
                ]
                answer = await found.get()
                for asking in askings:
                    asking.cancel()
        finally:
            self._askers[key].remove(found.put_nowait)
            if not self._askers[key]:
                del self._askers[key]
        return answer

    def _hear(self, key: bytes, gid: bytes, url: RailUrl) -> None:
        for tell in self._askers.get(key, ()):
            tell((gid, url if url.port else None))

    async def _ask_host(self, alias: bytes, key: bytes) -> None:
        address = IPv6Address(alias)
        host = str(address.ipv4_mapped or address)
        if self._beacon and not address.is_unspecified and not paths.is_own(host):
            with contextlib.suppress(OSError):  # a link may still lead there
                gid, port = await beacon.ask_host(host, key, key)
                self._hear(key, gid, RailUrl("tcp", host, port))

    async def _ask_links(self, key: bytes) -> None:
        """The address may be that of another of the peer's links."""
        pause = _FIRST_PAUSE
        while self._beacon:
            interfaces = await asyncio.to_thread(read_interfaces, self._wanted)
            self._beacon.ask(key, [interface for interface in interfaces if interface.is_usable])
            await asyncio.sleep(pause := min(2 * pause, _LONGEST_PAUSE))
