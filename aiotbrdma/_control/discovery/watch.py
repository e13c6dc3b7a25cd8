"""An endpoint's one watch on this host's links and on the relay, for all its connections."""

import asyncio
import contextlib
from collections.abc import Callable
from typing import NamedTuple

from aiotbrdma import thunderbolt
from aiotbrdma._control.discovery import cluster
from aiotbrdma._control.discovery.cluster import Cluster
from aiotbrdma._control.discovery.interfaces import Interface, InterfaceFilter, read_interfaces
from aiotbrdma._tasks import start_task

_LOOK_EVERY, _RELAY_EVERY, _RELAY_SECONDS = 1.0, 0.5, 0.5


class Links(NamedTuple):
    interfaces: list[Interface]
    topology: thunderbolt.Topology
    verbs: dict[str, str]


class Watch:
    def __init__(self, wanted: InterfaceFilter, find_verbs: Callable[[], dict[str, str]]) -> None:
        self._wanted, self._find_verbs = wanted, find_verbs
        # The last that a relay has told. It still holds after that relay's end, as the routes do.
        self.cluster: Cluster | None = None
        # Set and replaced whenever the links or the cluster change.
        self.changed = asyncio.Event()
        self.links: Links | None = None
        self._tasks: dict[str, asyncio.Task[None]] = {}
        self._has_asked = asyncio.Event()

    def pause(self) -> list[asyncio.Task[None]]:
        """Stops watching until it is next needed. Returns the tasks that have yet to end."""
        tasks, self._tasks = list(self._tasks.values()), {}
        return [task for task in tasks if not task.get_loop().is_closed() and task.cancel()]

    def _note_change(self) -> None:
        changed, self.changed = self.changed, asyncio.Event()
        changed.set()

    async def look(self) -> Links:
        """Reads the links now, and keeps watching them from now on."""
        if "links" not in self._tasks:
            self._tasks["links"] = start_task(self._follow_links(), "watch on the links")
        links = await asyncio.to_thread(self._read_links)
        if self.links not in (None, links):
            self._note_change()
        self.links = links
        return links

    def _read_links(self) -> Links:
        return Links(read_interfaces(self._wanted), thunderbolt.read_topology(), self._find_verbs())

    async def _follow_links(self) -> None:
        while True:
            await asyncio.sleep(_LOOK_EVERY)
            with contextlib.suppress(OSError, ValueError):
                await self.look()

    async def ask_relay(self) -> Cluster | None:
        """Returns the relay's map, and follows it. A stopped relay delays only the first call."""
        if "relay" not in self._tasks:
            self._has_asked.clear()
            self._tasks["relay"] = start_task(self._follow_relay(), "watch on the relay")
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_RELAY_SECONDS):
                await self._has_asked.wait()
        self._has_asked.set()
        return self.cluster

    async def _follow_relay(self) -> None:
        while True:
            with contextlib.suppress(OSError):
                async with contextlib.aclosing(cluster.reports()) as reports:
                    async for report in reports:
                        before, self.cluster = self.cluster, cluster.read_cluster(report)
                        self._has_asked.set()
                        if self.cluster != before:
                            self._note_change()
            self._has_asked.set()
            await asyncio.sleep(_RELAY_EVERY)
