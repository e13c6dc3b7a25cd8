"""Send and receive by tag. A note announces each tensor, and names the channel that it comes on."""

import functools
import struct
import threading
from collections.abc import Sequence
from concurrent.futures import Future
from typing import NamedTuple

import torch

import aiotbrdma as rdma
from aiotbrdma import sync
from aiotbrdma.sync._callbacks import when_done

_NOTE = struct.Struct("<QqHQ")
_CHANNELS = 32767
_MOST_UNCLAIMED = 65536


class Topic(NamedTuple):
    group: int
    tag: int


class _Note(NamedTuple):
    source: int
    topic: Topic
    channel: int
    nbytes: int


class _Claim(NamedTuple):
    sources: Sequence[int]
    topic: Topic
    tensor: torch.Tensor
    # Resolves to the position of the sender among `sources`.
    outcome: Future[int]


class PointToPoint:
    """Ranks are those of the whole world."""

    def __init__(self, group: sync.Group) -> None:
        self._group = group
        self._lock = threading.RLock()
        self._channels: dict[Topic, int] = {}
        self._topics_seen = 0
        self._notes: list[_Note] = []
        self._claims: list[_Claim] = []
        self._reading: set[int] = set()

    def send(self, tensor: torch.Tensor, rank: int, topic: Topic) -> Future[None]:
        connection = self._group.connection(rank)
        with self._lock:
            if topic not in self._channels:
                if len(self._channels) == _CHANNELS:
                    del self._channels[next(iter(self._channels))]
                self._channels[topic] = 1 + self._topics_seen % _CHANNELS
                self._topics_seen += 1
            connection.start_send(_NOTE.pack(*topic, self._channels[topic], tensor.nbytes))
            return connection.channel(self._channels[topic]).start_send(tensor)

    def receive(self, tensor: torch.Tensor, sources: Sequence[int], topic: Topic) -> Future[int]:
        claim = _Claim(sources, topic, tensor, Future())
        with self._lock:
            note = next((note for note in self._notes if _fits(note, claim)), None)
            if note:
                self._notes.remove(note)
                self._collect(note, claim)
            else:
                self._claims.append(claim)
                for source in set(sources) - {self._group.rank}:
                    self._read_on(source)
        return claim.outcome

    def _read_on(self, source: int) -> None:
        if source not in self._reading:
            reading = self._group.connection(source).start_recv(_NOTE.size)
            self._reading.add(source)
            when_done(reading, functools.partial(self._take_note, source))

    def _take_note(self, source: int, reading: Future[bytearray]) -> None:
        with self._lock:
            self._reading.remove(source)
            try:
                group, tag, channel, nbytes = _NOTE.unpack(reading.result())
                self._match(_Note(source, Topic(group, tag), channel, nbytes))
                if any(source in claim.sources for claim in self._claims):
                    self._read_on(source)
            except (rdma.RdmaError, ValueError, RuntimeError, struct.error) as error:
                self._give_up_on(source, error)

    def _match(self, note: _Note) -> None:
        at = next((at for at, claim in enumerate(self._claims) if _fits(note, claim)), None)
        if at is not None:
            self._collect(note, self._claims[at])
            del self._claims[at]
            return
        self._notes.append(note)
        if len(self._notes) > _MOST_UNCLAIMED:
            raise RuntimeError(
                f"over {_MOST_UNCLAIMED} tensors came before the one that is awaited"
            )

    def _give_up_on(self, source: int, error: Exception) -> None:
        """A rank that has merely left does not fail a receive that another may still satisfy."""
        has_left = isinstance(error, rdma.ConnectionClosedError)
        claims, self._claims = self._claims, []
        for claim in claims:
            if source not in claim.sources or (has_left and self._reading & set(claim.sources)):
                self._claims.append(claim)
            else:
                claim.outcome.set_exception(
                    rdma.PeerLostError(f"cannot receive from rank {source}: {error}")
                )

    def _collect(self, note: _Note, claim: _Claim) -> None:
        channel = self._group.connection(note.source).channel(note.channel)

        def end(receiving: Future[int] | Future[bytearray]) -> None:
            if note.nbytes != claim.tensor.nbytes:
                sizes = f"{note.nbytes} bytes, and the tensor here has {claim.tensor.nbytes}"
                claim.outcome.set_exception(rdma.MismatchError(f"rank {note.source} sent {sizes}"))
            elif error := receiving.exception():
                claim.outcome.set_exception(error)
            else:
                claim.outcome.set_result(claim.sources.index(note.source))

        if note.nbytes == claim.tensor.nbytes:
            when_done(channel.start_recv_into(claim.tensor), end)
        else:
            when_done(channel.start_recv(min(note.nbytes, 2**32)), end)  # clears the way


def _fits(note: _Note, claim: _Claim) -> bool:
    return note.topic == claim.topic and note.source in claim.sources
