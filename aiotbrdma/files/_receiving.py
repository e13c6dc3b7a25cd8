"""The end of a copy that stores it. It asks for the blocks that it lacks, and passes them on.

In a copy to several hosts, the even blocks go one way round the ring and the odd ones the other.
For each way, a host has a list of suppliers: its neighbour first, and the source last. It asks the
next when one lacks a block, and for good when one has failed or is slow. The asker sees that by
the other way, which gets ahead. A host whose own disk keeps an asker waiting also hangs up on it,
since both ways may be slow.
"""

import asyncio
import errno
import functools
import os
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor

import aiotbrdma as rdma
from aiotbrdma.files import _blocks
from aiotbrdma.files._manifest import (
    BLOCK_BYTES,
    HOLE,
    PIECE_BYTES,
    Block,
    Manifest,
    Piece,
    Verdict,
    blocks_of,
    pack,
)
from aiotbrdma.files._paths import Header, Scope, is_whole_copy, name_of, target_of
from aiotbrdma.files._protocol import (
    Message,
    PeerFileError,
    Progress,
    beside,
    note_totals,
    on_thread,
)
from aiotbrdma.files._sharing import read_addresses
from aiotbrdma.files._sinks import Arrival, Known, sink_for

_CONNECT_SECONDS, _LOOK_SECONDS = 3.0, 0.1
# How far one way may fall behind the other, for each host on it; and how long it may bring nothing.
_LAG_SECONDS, _SILENCE_SECONDS = 2.0, 5.0
# Small blocks pass along a chain sooner, which counts in a copy below this size.
_SMALL_COPY_BYTES = 4 << 30
_MOST_SUPPLIERS = 64


class _Supplier:
    def __init__(self, addresses: list[str], connection: rdma.Connection | None = None) -> None:
        self._addresses, self._connection = addresses, connection
        self._connecting: asyncio.Future[rdma.Connection] | None = None
        self.is_dropped = False

    async def connection(self, endpoint: rdma.Endpoint | None, seconds: float) -> rdma.Connection:
        if not self._connection:
            assert endpoint
            self._connecting = self._connecting or asyncio.ensure_future(
                endpoint.connect(*self._addresses, timeout=seconds)
            )
            self._connection = await asyncio.shield(self._connecting)
        return self._connection

    def drop(self) -> None:
        self.is_dropped = True
        if self._connection and self._addresses:
            self._connection.abort()

    def close(self) -> None:
        self.drop()
        if self._connecting and not self._connecting.cancel() and not self._connecting.cancelled():
            self._connecting.exception()


class _Way:
    def __init__(self, suppliers: list[_Supplier], blocks: Iterator[Block]) -> None:
        self.suppliers, self.blocks = suppliers, blocks
        # The blocks that are asked for, by their numbers.
        self.asked: dict[int, list[Piece]] = {}
        # When it last brought a block, how long that took, and its number.
        self.moved_at, self.seconds, self.reached = time.monotonic(), 0.0, -1
        self.is_over = False
        # A block that the other way has reached and this one has not, and since when.
        self.mark: tuple[float, float] | None = None


class Receiver:
    def __init__(self, progress: Progress) -> None:
        # On a slow disk, writes would fill the loop's pool, and hold up the blocks to pass on.
        self._writers = ThreadPoolExecutor(sum(map(len, _blocks.CHANNELS)), "aiotbrdma disk")
        self._progress, self._disk = progress, _blocks.Disk(self._writers)
        self._entries = Manifest()
        self._is_planned, self._written = asyncio.Event(), asyncio.Condition()
        self._last_written = -1
        self._ways: list[_Way] = []
        # For other hosts: the files that are wanted, and the digest of each piece that is here.
        self._coming: set[int] = set()
        self._digests: dict[tuple[int, int], Verdict] = {}

    async def receive(
        self,
        connection: rdma.Connection,
        destination: str,
        header: Header,
        entries: Manifest,
        terms: Message,
        scope: Scope,
        endpoint: rdma.Endpoint | None = None,
    ) -> Message:
        """Returns the outcome. `terms` may name suppliers, which the endpoint then dials."""
        progress, self._entries = self._progress, entries
        note_totals(entries, progress)
        suppliers = _read_suppliers(terms, connection, bool(endpoint))
        target = await on_thread(target_of)(destination, header, scope)
        is_new = not await on_thread(os.path.lexists)(scope.locate(destination))
        # A repeated copy to several hosts must not go into the folder that it has made on some.
        may_be_made = len(suppliers) > 1 and header.name and name_of(destination) and not is_new
        if may_be_made and await on_thread(is_whole_copy)(target, entries):
            target = target.parent
        self._sink = sink = await on_thread(sink_for)(target, header, scope)
        try:
            compares = bool(terms.get("checksum"))
            await self._disk.work(0, lambda: sink.open(entries, compares_contents=compares))
            progress.done_bytes = sink.unchanged_bytes
            if endpoint:
                self._coming = set(sink.wanted)
            self._is_planned.set()
            await self._fetch_all(suppliers, endpoint)
            await self._disk.work(0, sink.finish)
        finally:
            for supplier in (supplier for way in suppliers for supplier in way):
                supplier.close()
            await asyncio.shield(on_thread(self._close)())
        abandoned = [scope.shown(path) for path in await on_thread(sink.abandoned)()]
        unchanged = [sink.unchanged_files, sink.unchanged_bytes]
        outcome = {"files": sink.whole_files, "unchanged": unchanged, "abandoned": abandoned}
        made = sink.is_new_folder and bool(header.name) and is_new
        return outcome | sink.problems.fields() | {"has_made_destination": made}

    def _close(self) -> None:
        self._sink.interrupt()
        self._writers.shutdown(cancel_futures=True)
        self._sink.close()

    async def _fetch_all(
        self, suppliers: list[list[_Supplier]], endpoint: rdma.Endpoint | None
    ) -> None:
        is_small = len(suppliers) > 1 and self._progress.total_bytes < _SMALL_COPY_BYTES
        nbytes = PIECE_BYTES if is_small else BLOCK_BYTES

        def blocks(way: int) -> Iterator[Block]:
            all = blocks_of(self._entries.sizes, self._sink.wanted, nbytes)
            return (block for block in all if block.number % len(suppliers) == way)

        self._ways = ways = [_Way(chain, blocks(number)) for number, chain in enumerate(suppliers)]
        workers = [
            self._work(way, channel, endpoint)
            for way, channels in zip(ways, _blocks.CHANNELS, strict=False)
            for channel in channels
        ]

        async def work() -> None:
            try:
                async with asyncio.TaskGroup() as tasks:
                    for worker in workers:
                        tasks.create_task(worker)
            except ExceptionGroup as errors:
                raise errors.exceptions[0] from None

        await beside(work(), *([_watch(*ways)] if len(ways) > 1 else []))

    async def _work(self, way: _Way, channel: int, endpoint: rdma.Endpoint | None) -> None:
        buffer, sink = _blocks.new_buffer(), self._sink
        for number, pieces, previous in way.blocks:
            known = None
            if sink.has_any_of(pieces):
                known = await self._disk.work(len(pieces), sink.look_up, pieces, buffer)
            began = time.monotonic()
            way.moved_at = way.moved_at if way.asked else began
            way.asked[number] = pieces
            arrivals = await self._fetch(way, channel, endpoint, pieces, known, buffer)
            del way.asked[number]
            way.moved_at, way.reached = time.monotonic(), max(way.reached, number)
            way.seconds = way.moved_at - began
            if sink.is_in_order:
                await self._until(lambda previous=previous: self._last_written == previous)
            await self._disk.work(len(pieces), sink.write, arrivals)
            await self._note(number, arrivals)
        way.is_over = True

    async def _fetch(
        self,
        way: _Way,
        channel: int,
        endpoint: rdma.Endpoint | None,
        pieces: list[Piece],
        known: list[Known] | None,
        buffer: memoryview,
    ) -> list[Arrival]:
        *hosts, source = way.suppliers
        for host in hosts:
            try:
                if not host.is_dropped:
                    connection = await host.connection(endpoint, _CONNECT_SECONDS)
                    asking = _blocks.ask(connection.channel(channel), pieces, known, buffer)
                    if arrivals := await asking:
                        return arrivals
            except (rdma.RdmaError, ValueError):
                host.drop()
        connection = await source.connection(endpoint, 3 * _CONNECT_SECONDS)
        if arrivals := await _blocks.ask(connection.channel(channel), pieces, known, buffer):
            return arrivals
        raise PeerFileError(errno.EPROTO, f"{connection.peer} withholds a part of the copy")

    async def _until(self, condition: Callable[..., bool]) -> None:
        async with self._written:
            await self._written.wait_for(condition)

    async def _note(self, number: int, arrivals: list[Arrival]) -> None:
        self._progress.done_bytes += sum(arrival.piece[2] for arrival in arrivals)
        self._progress.sent_bytes += sum(len(arrival.data) for arrival in arrivals)
        if self._coming:
            for (index, offset, _), known, verdict, _ in arrivals:
                digest = known.digest if verdict is True else verdict
                self._digests[index, offset] = False if digest is None else digest
        async with self._written:
            self._last_written = number
            self._written.notify_all()

    # ---- For the next host ----

    async def pass_on(self, connection: rdma.Connection) -> None:
        """Answers another host. It returns if that host would be faster without this one."""
        awaited: list[list[Piece]] = []
        await self._is_planned.wait()
        supply = functools.partial(self._supply, awaited)
        await beside(
            self._until_in_the_way(awaited), _blocks.serve(connection, self._entries, supply)
        )

    async def _until_in_the_way(self, awaited: list[list[Piece]]) -> None:
        """Returns once the asker has mostly been idle for what this host was not even fetching."""
        excess_seconds = 0.0
        while excess_seconds < _LAG_SECONDS:
            await asyncio.sleep(_LOOK_SECONDS)
            fetching = {
                piece for way in self._ways for block in way.asked.values() for piece in block
            }
            if sum(map(fetching.isdisjoint, awaited)) >= len(_blocks.CHANNELS[0]):
                excess_seconds += _LOOK_SECONDS
            else:
                excess_seconds = max(excess_seconds - _LOOK_SECONDS, 0)

    async def _supply(
        self,
        awaited: list[list[Piece]],
        pieces: list[Piece],
        known: list[str | None],
        buffer: memoryview,
    ) -> tuple[list[Verdict], int] | None:
        """Reads a block from the disk's cache, so that a slow asker holds nothing up here."""
        if not self._coming.issuperset(index for index, _, _ in pieces):
            return None
        awaited.append(pieces)
        await self._until(lambda: all(piece[:2] in self._digests for piece in reversed(pieces)))
        awaited.remove(pieces)
        verdicts, end = await on_thread(pack)(pieces, known, buffer, self._read_back)
        return None if False in verdicts else (verdicts, end)

    def _read_back(self, piece: Piece, theirs: str | None, place: memoryview) -> Verdict:
        if not isinstance(digest := self._digests[piece[:2]], str):
            return False
        if digest in (theirs, HOLE) or self._sink.read_back(piece, digest, place):
            return digest
        return False


def _read_suppliers(
    terms: Message, connection: rdma.Connection, may_dial: bool
) -> list[list[_Supplier]]:
    """No addresses stand for the connection's own peer."""
    ways = terms.get("suppliers") or [[[]]]
    is_sound = isinstance(ways, list) and len(ways) <= 2 and (may_dial or ways == [[[]]])
    if not is_sound or not all(isinstance(w, list) and 0 < len(w) <= _MOST_SUPPLIERS for w in ways):
        raise ValueError("the peer's list of hosts is malformed")
    found = [map(read_addresses, way) for way in ways]
    return [[_Supplier(each, None if each else connection) for each in way] for way in found]


async def _watch(*ways: _Way) -> None:
    """All hosts behind a slow one see the same lag. The nearest acts first, for them all."""
    while True:
        await asyncio.sleep(_LOOK_SECONDS)
        now = time.monotonic()
        for way, other in (ways, ways[::-1]):
            hosts = [supplier for supplier in way.suppliers[:-1] if not supplier.is_dropped]
            oldest = min(way.asked, default=None)
            if oldest is None or (way.mark and oldest > way.mark[0]):
                way.mark = None
            if oldest is None or not hosts:
                continue
            is_idle = other.is_over and not other.asked
            if not way.mark and (is_idle or other.reached > oldest):
                way.mark = float("inf") if is_idle else other.reached, now
            lag = now - way.mark[1] if way.mark else 0
            is_slow = lag > len(hosts) * (_LAG_SECONDS + 2 * other.seconds)
            if is_slow or now - way.moved_at > len(hosts) * _SILENCE_SECONDS:
                hosts[0].drop()
                way.mark, way.moved_at = None, now
