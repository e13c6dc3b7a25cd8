"""This host's ports, and the links that lead from them to other relays."""

import asyncio
import contextlib
import errno
import math
import socket
import time
from collections import deque

from aiotbrdma._api.connection import Connection
from aiotbrdma._control.discovery.interfaces import sysfs_text
from aiotbrdma._control.peer import Peer
from aiotbrdma._rails import paths, sockets
from aiotbrdma._rails.url import PROBE_PORT
from aiotbrdma._relay.map import Map
from aiotbrdma._relay.rates import Meter
from aiotbrdma._relay.records import MAC, End, LinkRecord, PortRecord, Record
from aiotbrdma._relay.routes import MUCH_SLOWER

# A link is down when so many probes in a row have had no answer.
_MOST_MISSES = 5
_IS_UP = 1
# A port that seems slower than the others is loaded again, ever more rarely. A busy CPU may have
# been the cause, unless it is much slower than they are, and below this many bytes a second.
_SURELY_SLOW, _PAUSE_SECONDS, _PAUSE_IF_SURELY_SLOW = 1e8, 3.0, 120.0


class Port:
    """An interface that leads to other relays. It is remembered while it is unplugged."""

    def __init__(self, number: int, interface: str) -> None:
        self.number, self.interface, self.meter = number, interface, Meter()
        # 0 while it is gone.
        self.index, self.mac, self.mtu = 0, "", 0
        self.is_up = self.is_cable = False
        self._identity: tuple[int, str] | None = None
        self._loads, self._loaded_at = 0, -math.inf
        self._loading: asyncio.Task[None] | None = None
        self.look()

    @property
    def record(self) -> PortRecord:
        rate = self.meter.rate
        return PortRecord(self.number, self.interface, self.mac, self.is_cable, rate, self.mtu)

    def look(self) -> None:
        self.index = 0
        with contextlib.suppress(OSError):
            self.index = socket.if_nametoindex(self.interface)
        flags, carrier, speed, mac = (
            sysfs_text(self.interface, name) for name in ("flags", "carrier", "speed", "address")
        )
        self.mtu = int(sysfs_text(self.interface, "mtu") or self.mtu)
        self.is_up = bool(self.index and int(flags or "1", 16) & _IS_UP) and carrier != "0"
        self.mac, identity = mac if MAC.fullmatch(mac) else self.mac, (self.index, speed)
        if self.is_up and identity != self._identity:  # it may be another cable
            self._identity, self.is_cable = identity, paths.is_thunderbolt(self.interface)
            self._loads = 0
            self.meter.forget()

    def measure_if_due(self, link: "Link", map: Map) -> None:
        rate = self.meter.rate
        seems_slow = map.cost(rate) > 1
        is_surely_slow = not self.is_cable and rate < min(_SURELY_SLOW, map.fastest / MUCH_SLOWER)
        pause = (_PAUSE_IF_SURELY_SLOW if is_surely_slow else _PAUSE_SECONDS) * 4**self._loads / 4
        is_due = not self._loads or (seems_slow and time.monotonic() - self._loaded_at > pause)
        if is_due and link.peer and link.connection and (not self._loading or self._loading.done()):
            self._loading = link.peer.spawn(self._measure(link.connection), "measurement")

    async def _measure(self, connection: Connection) -> None:
        if await self.meter.load(connection):
            self._loads, self._loaded_at = min(self._loads + 1, 8), time.monotonic()


class Link:
    """The neighbour's kernel answers the probes, so the link outlives the neighbour's relay."""

    def __init__(self, port: Port, far: End, host: Record, address: str = "0.0.0.0") -> None:
        """`address` is this end's on the link."""
        self.port, self.far, self.address = port, far, address
        self.learn(host)
        self.peer: Peer | None = None
        self.connection: Connection | None = None
        self._probes: deque[socket.socket] = deque()
        # None if it cannot be probed, since an end does not route.
        self._misses: int | None = _MOST_MISSES

    def learn(self, host: Record) -> None:
        """From the neighbour's record."""
        self.far_address = host.address
        self.far_mac = next((port.mac for port in host.ports if port.number == self.far.port), "")

    @property
    def is_heard(self) -> bool:
        peer = self.peer
        return bool(peer and not peer.session.status and any(rail.is_up for rail in peer.rails))

    @property
    def is_up(self) -> bool:
        passes = self.is_heard if self._misses is None else self._misses < _MOST_MISSES
        return passes and self.port.is_up

    @property
    def record(self) -> LinkRecord:
        return LinkRecord(self.port.number, self.far, self.address, self.is_up, self.is_heard)

    def probe(self, ends: tuple[str, str] | None) -> bool:
        """By TCP, since the kernel limits its other answers. Between the two end addresses, so that
        an answer also shows the neighbour to have its routes. Returns whether one has come."""
        if not ends:
            self._misses = None
            return False
        target = ends[1], PROBE_PORT
        answers = [probe.connect_ex(target) for probe in self._probes]
        with contextlib.suppress(OSError):
            self._probes.append(probe := sockets.new())
            probe.bind((ends[0], 0))
            answers.append(probe.connect_ex(target))
        is_answered = not {0, errno.ECONNREFUSED, errno.EISCONN}.isdisjoint(answers)
        misses = _MOST_MISSES if self._misses is None or not self.port.is_up else self._misses
        self._misses = 0 if is_answered else misses + 1
        self._keep_probes(0 if is_answered else _MOST_MISSES)
        return is_answered

    def _keep_probes(self, count: int) -> None:
        while len(self._probes) > count:
            self._probes.popleft().close()

    def close(self) -> None:
        self._keep_probes(0)
        if self.peer:
            self.peer.abort()
