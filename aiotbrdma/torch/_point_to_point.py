"""Send and receive by tag, on the endpoint's loop. A note announces each message, and names the
channel that it comes on. Once a call here has ended, however, it leaves its tensor alone."""

import asyncio
import struct
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import aiotbrdma as rdma
from aiotbrdma._api.buffers import Buffer

_NOTE = struct.Struct("<QqHQ")
_CHANNELS = 32767
_MOST_UNCLAIMED = 65536
_MOST_DISCARDED = 2**32


class Topic(NamedTuple):
    group: int
    tag: int


class _Note(NamedTuple):
    source: int
    topic: Topic
    channel: int
    nbytes: int


class _Way(NamedTuple):
    """Messages in one order."""

    rank: int
    topic: Topic
    is_outward: bool


class Received(NamedTuple):
    source: int
    nbytes: int
    # If there was no buffer to receive into.
    data: bytearray


@dataclass(eq=False)
class _Claim:
    sources: Sequence[int]
    topic: Topic
    buffer: Buffer | None
    room: int
    match: asyncio.Future[tuple[_Note, asyncio.Future[Any]]] = field(default_factory=asyncio.Future)

    def takes(self, note: _Note) -> bool:
        return note.topic == self.topic and note.source in self.sources


class PointToPoint:
    """Ranks are those of the whole world."""

    def __init__(self, group: rdma.Group) -> None:
        self._group = group
        self._channels: dict[Topic, int] = {}
        self._topics_seen = 0
        self._notes: list[_Note] = []
        self._claims: list[_Claim] = []
        self._readers: dict[int, asyncio.Task[None]] = {}
        self._transfers: dict[_Way, list[asyncio.Future[Any]]] = {}
        self._broken: set[_Way] = set()

    async def send(self, buffer: Buffer, nbytes: int, rank: int, topic: Topic) -> None:
        connection, way = self._group.connection(rank), _Way(rank, topic, is_outward=True)
        if way in self._broken:
            raise _broken_off(way)
        number = self._channel_of(topic) if nbytes else 0
        data = connection.channel(number).send(buffer) if nbytes else None
        note = connection.send(_NOTE.pack(*topic, number, nbytes))
        note.add_done_callback(lambda _: note.cancelled() or note.exception())
        self._track(way, transfer := note if data is None else data)
        await self._see_through(way, transfer)

    async def receive(
        self, buffer: Buffer | None, room: int, sources: Sequence[int], topic: Topic
    ) -> Received:
        """A message of up to `room` bytes."""
        claim = _Claim(sources, topic, buffer, room)
        if note := next(filter(claim.takes, self._notes), None):
            self._notes.remove(note)
            self._collect(note, claim)
        else:
            self._claims.append(claim)
            for source in set(sources) - {self._group.rank} - self._readers.keys():
                self._readers[source] = asyncio.create_task(self._read_notes(source))
            try:
                await asyncio.wait([claim.match])
            except asyncio.CancelledError:
                if not claim.match.done():
                    self._claims.remove(claim)
                    raise
                if task := asyncio.current_task():
                    task.cancel()  # again, for the transfer that has just begun
        claim.buffer = None
        note, transfer = claim.match.result()
        data = await self._see_through(_Way(note.source, topic, is_outward=False), transfer)
        if note.nbytes > room:
            raise size_mismatch(note.source, note.nbytes, room)
        return Received(note.source, note.nbytes, data if buffer is None else bytearray())

    def _channel_of(self, topic: Topic) -> int:
        if topic not in self._channels:
            if len(self._channels) == _CHANNELS:
                del self._channels[next(iter(self._channels))]
            self._channels[topic] = 1 + self._topics_seen % _CHANNELS
            self._topics_seen += 1
        return self._channels[topic]

    # ---- Transfers ----

    def _track(self, way: _Way, transfer: asyncio.Future[Any]) -> None:
        self._transfers.setdefault(way, []).append(transfer)

    async def _see_through(self, way: _Way, transfer: asyncio.Future[Any]) -> Any:
        try:
            await asyncio.wait([transfer])
        except asyncio.CancelledError:
            if not transfer.done():
                # Each later message would be taken for the one before it.
                self._broken.add(way)
                for other in reversed(self._transfers[way]):
                    other.cancel()
                await asyncio.wait([transfer])
                raise
        finally:
            self._transfers[way].remove(transfer)
            if not self._transfers[way]:
                del self._transfers[way]
        if transfer.cancelled():
            raise _broken_off(way)
        return transfer.result()

    def _collect(self, note: _Note, claim: _Claim) -> None:
        channel = self._group.connection(note.source).channel(note.channel)
        transfer: asyncio.Future[Any] = asyncio.Future()
        if (way := _Way(note.source, note.topic, is_outward=False)) in self._broken:
            transfer.cancel()
        elif not note.nbytes:
            transfer.set_result(bytearray())
        elif claim.buffer is None or note.nbytes > claim.room:  # the second only clears the way
            most = min(note.nbytes, max(claim.room, _MOST_DISCARDED))
            transfer = asyncio.create_task(channel.recv(most))
        else:
            transfer = asyncio.create_task(channel.recv_into(claim.buffer))
        self._track(way, transfer)
        claim.match.set_result((note, transfer))

    # ---- Notes ----

    async def _read_notes(self, source: int) -> None:
        try:
            while any(source in claim.sources for claim in self._claims):
                data = await self._group.connection(source).recv(_NOTE.size)
                group, tag, channel, nbytes = _NOTE.unpack(data)
                self._match(_Note(source, Topic(group, tag), channel, nbytes))
        except (rdma.RdmaError, ValueError, RuntimeError, struct.error) as error:
            self._give_up_on(source, error)
        finally:
            del self._readers[source]

    def _match(self, note: _Note) -> None:
        if claim := next((claim for claim in self._claims if claim.takes(note)), None):
            self._collect(note, claim)
            self._claims.remove(claim)
            return
        self._notes.append(note)
        if len(self._notes) > _MOST_UNCLAIMED:
            raise RuntimeError(
                f"over {_MOST_UNCLAIMED} tensors came before the one that is awaited"
            )

    def _give_up_on(self, source: int, error: Exception) -> None:
        """A rank that has merely left does not fail a receive that another may still satisfy."""
        has_left = isinstance(error, rdma.ConnectionClosedError)
        others = self._readers.keys() - {source}
        for claim in [claim for claim in self._claims if source in claim.sources]:
            if not (has_left and others.intersection(claim.sources)):
                self._claims.remove(claim)
                claim.match.set_exception(
                    rdma.PeerLostError(f"cannot receive from rank {source}: {error}")
                )


def size_mismatch(source: int, nbytes: int, room: int) -> Exception:
    return rdma.MismatchError(f"rank {source} sent {nbytes} bytes, and the tensor here has {room}")


def _broken_off(way: _Way) -> Exception:
    return rdma.ConnectionClosedError(
        f"a message {'to' if way.is_outward else 'from'} rank {way.rank} with this tag has timed "
        "out halfway, so no later one can follow it; use another tag or group"
    )
