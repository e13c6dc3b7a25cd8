"""Directing a copy to several hosts, or from one host to others. No host waits for another."""

import asyncio
import contextlib
import time
from collections.abc import Sequence
from dataclasses import dataclass, field

import aiotbrdma as rdma
from aiotbrdma.files import _protocol
from aiotbrdma.files._calls import ask, propose_copy, receive_requested
from aiotbrdma.files._manifest import Manifest
from aiotbrdma.files._paths import Header
from aiotbrdma.files._protocol import Message, Progress, beside, receive_json, send_json
from aiotbrdma.files._sending import Sender, follow
from aiotbrdma.files._sharing import Terms, read_addresses

# How long the first host that is ready waits for the others. A later one passes nothing on.
_MUSTER_SECONDS = 3.0


@dataclass(eq=False)
class Destination:
    name: str
    # Gives the connection, and the path there.
    reaching: asyncio.Task[tuple[rdma.Connection, str]]
    progress: Progress = field(default_factory=Progress)
    connection: rdma.Connection | None = None
    # Once it has ended, one of these is set. Files may have been left out all the same.
    outcome: Message | None = None
    error: Exception | None = None
    addresses: list[str] | None = None
    # From its first entry until its end.
    seconds: float = 0


class Spread:
    def __init__(self, destinations: Sequence[Destination], *, checksum: bool) -> None:
        """The destinations are in the order of the ring, from the source on."""
        self._destinations, self._checksum, self._terms = destinations, checksum, Terms.new()
        self._mustered: list[Destination] | None = None
        self._changed, self._muster_ends = asyncio.Condition(), float("inf")

    async def from_here(self, sender: Sender) -> None:
        await self._run(sender.header, sender.entries, sender, [])
        self._conclude("", sender.outcome())

    async def from_host(self, connection: rdma.Connection, paths: list[str], links: bool) -> None:
        await ask(connection, get=paths, links=links, share=self._terms)
        header, entries = await receive_requested(connection, paths, links)
        addresses = read_addresses((await receive_json(connection)).get("addresses"))
        await beside(
            self._run(header, entries, None, addresses), _protocol.watch_for_failure(connection)
        )
        await send_json(connection)
        self._conclude(connection.peer, await receive_json(connection))

    def _conclude(self, peer: str, outcome: Message) -> None:
        for each in self._destinations:
            if each.outcome is not None:
                outcomes = [(peer, outcome), (each.name, each.outcome)]
                each.error = _protocol.conclude(each.progress, outcomes)

    async def _run(
        self, header: Header, entries: Manifest, sender: Sender | None, source: list[str]
    ) -> None:
        async def attend(destination: Destination) -> None:
            try:
                destination.outcome = await self._copy(destination, header, entries, sender, source)
            except (rdma.RdmaError, OSError, ValueError) as error:
                destination.error = error
                if destination.connection:
                    destination.connection.abort()
            async with self._changed:
                self._changed.notify_all()

        await asyncio.gather(*map(attend, self._destinations))

    async def _copy(
        self,
        destination: Destination,
        header: Header,
        entries: Manifest,
        sender: Sender | None,
        source: list[str],
    ) -> Message:
        connection, path = await destination.reaching
        destination.connection, suppliers = connection, None
        if len(self._destinations) > 1 or not sender:
            await ask(connection, put=path, share=self._terms)
            destination.addresses = read_addresses(
                (await receive_json(connection)).get("addresses")
            )
            suppliers = [[*way, source] for way in await self._hosts_before(destination)]
        else:
            await ask(connection, put=path)
        began = time.perf_counter()
        outcome = await beside(
            follow(connection, entries, destination.progress),
            propose_copy(connection, header, entries, checksum=self._checksum, suppliers=suppliers),
            *([sender.serve_blocks(connection)] if sender else []),
        )
        destination.seconds = time.perf_counter() - began
        return outcome

    async def _hosts_before(self, destination: Destination) -> list[list[list[str]]]:
        """Their addresses, for each way round, the nearest first."""
        if len(all := self._destinations) == 1:
            return [[]]
        self._muster_ends = min(
            self._muster_ends, asyncio.get_running_loop().time() + _MUSTER_SECONDS
        )
        async with self._changed:
            self._changed.notify_all()
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout_at(self._muster_ends):
                    await self._changed.wait_for(lambda: not any(map(_is_awaited, all)))
        if self._mustered is None:
            self._mustered = [each for each in all if each.addresses and not each.error]
        at = all.index(destination)
        return [
            [each.addresses or [] for each in way if each in self._mustered]
            for way in (all[:at][::-1], all[at + 1 :])
        ]


def _is_awaited(destination: Destination) -> bool:
    return destination.addresses is None and not destination.error
