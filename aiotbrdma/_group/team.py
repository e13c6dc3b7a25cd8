"""The traffic of one group: agreeing on each collective, running routes, and failing together.

Every collective begins with each rank sending all others a label of what it was called with, and
either its data or a token. So all ranks see a mismatch alike. A rank that cannot go on tells its
neighbours why in the place of its next message, and they pass that on.
"""

import asyncio
import functools
import zlib
from collections.abc import Mapping

import numpy as np

from aiotbrdma._api.buffers import BYTE, Array, Buffer
from aiotbrdma._api.endpoint import Endpoint, parts_of
from aiotbrdma._api.tokens import decode
from aiotbrdma._engine.native import PATIENT, PROMPT, RECEIVE, Handle, pin
from aiotbrdma._engine.operation import Operation
from aiotbrdma._engine.turn import Line
from aiotbrdma._errors import (
    ConnectionClosedError,
    MismatchError,
    PeerLostError,
    RdmaError,
    printable,
)
from aiotbrdma._group.layout import Layout, relays_at
from aiotbrdma._group.routes import Plan
from aiotbrdma._group.traffic import Channels, Traffic, all_or_none

LABEL_BYTES = 128
# What one rank receives from all others together, if the data travels with the labels.
_SMALL_BYTES = 128 << 10
_LEAST_PAYLOAD = 1024
_LOST, _LEFT, _DONE = b"!", b"-", b"."
_TELL = PROMPT | PATIENT
_GOODBYE_SECONDS = 2.0


@functools.lru_cache(maxsize=1024)
def label_of(call: str, members: tuple[int, ...]) -> bytes:
    """It begins with a letter, unlike the news of a failure."""
    text = call.encode()
    checks = b"%08x%08x" % (zlib.crc32(text), zlib.crc32(repr(members).encode()))
    return text[: LABEL_BYTES - len(checks)].ljust(LABEL_BYTES - len(checks)) + checks


class Team:
    def __init__(
        self,
        endpoint: Endpoint,
        members: tuple[int, ...],
        rank: int,
        layout: Layout,
        channels: Channels,
    ) -> None:
        """`members` are the ranks in the first group. `channels` lead to the neighbours."""
        self.endpoint, self.members, self.rank, self.layout = endpoint, members, rank, layout
        self.size = len(members)
        self.small_bytes = max(_SMALL_BYTES // max(self.size - 1, 1), _LEAST_PAYLOAD)
        self.failure: Exception | None = None
        self.channels, self.line, self.engine = channels, Line(), parts_of(endpoint)[0].engine
        for channel in self.channels.values():
            channel.is_quiet = True
        self._first_hops = [path[1] for path in layout.paths_from(rank)]
        self._relays = relays_at(layout, rank)
        self._slots = [bytearray(LABEL_BYTES + self.small_bytes) for _ in members]
        self._pinned = [pin(slot) for slot in self._slots]
        self._payloads = [pinned + LABEL_BYTES for pinned in self._pinned]
        self._sizes = [0] * self.size
        self._goodbyes: list[Operation] = []
        self._scratch: Array = np.empty(0, BYTE)

    def scratch(self, nbytes: int) -> Array:
        """Kept until the group closes, since fresh pages cost more than the copy into them."""
        if len(self._scratch) < nbytes:
            self._scratch = np.empty(nbytes, BYTE)
        return self._scratch[:nbytes]

    def name(self, rank: int) -> str:
        first = self.members[rank]
        return f"rank {rank}" if first == rank else f"rank {first} (rank {rank} of this subgroup)"

    # ---- Agreeing ----

    async def exchange(self, label: bytes, payload: Buffer) -> list[Handle]:
        """Returns pointers to all ranks' payloads, which hold until the next call."""
        if self.failure:
            raise self.failure.with_traceback(None)
        # A copy, so that nobody need wait until it has arrived.
        self._pinned[self.rank] = message = pin(b"".join((label, payload)))
        self._payloads[self.rank] = message + LABEL_BYTES
        for rank in self._first_hops:
            self.channels[rank].send(message, _TELL)
        agrees = True
        for source, origin, onward in self._relays:
            size = self._sizes[origin] = await self._hear(source, origin)
            agrees &= self._slots[origin].startswith(label)
            if onward is not None:
                self.channels[onward].send(pin(self._slots[origin][:size]), _TELL)
        if not agrees:
            raise self._mismatch(label)
        return self._payloads

    async def _hear(self, source: int, slot: int) -> int:
        try:
            size: int = await self.channels[source].receive(RECEIVE, self._pinned[slot])
        except RdmaError as error:
            raise self._blame(source, error) from None
        if not LABEL_BYTES <= size <= len(self._slots[slot]) or self._slots[slot][0] < ord("a"):
            self._raise_news(source, self._slots[slot][:size])
        return size

    def _raise_news(self, source: int, news: bytearray) -> None:
        if news == _DONE:
            return
        if news[:1] not in (_LOST, _LEFT):
            raise PeerLostError(f"{self.name(source)} broke the group's protocol")
        text = printable(news[1:].decode(errors="replace"), 512)
        raise (PeerLostError if news[:1] == _LOST else ConnectionClosedError)(text)

    def _blame(self, rank: int, error: Exception) -> Exception:
        if isinstance(error, ConnectionClosedError):
            return ConnectionClosedError(f"{self.name(rank)} has left the group: {error}")
        return PeerLostError(f"{self.name(rank)} is gone: {error}")

    def _mismatch(self, label: bytes) -> MismatchError:
        labels = [bytes(slot[:LABEL_BYTES]) for slot in self._slots]
        labels[self.rank] = label
        usual = max(labels, key=labels.count)
        odd = next(rank for rank, other in enumerate(labels) if other != usual)
        calls = [
            printable(text[:-16].decode(errors="replace").rstrip()) for text in (labels[odd], usual)
        ]
        if labels[odd][-8:] != usual[-8:]:
            calls[0] += " on another subgroup"
        return MismatchError(
            f"{self.name(odd)} called {calls[0]}, but {self.name(labels.index(usual))} called "
            f"{calls[1]}; all ranks must make the same calls in the same order"
        )

    # ---- Routes ----

    async def run(
        self, label: bytes, plan: Plan, source: Array, working: Array, adding: int
    ) -> None:
        """Both arrays are flat bytes. `adding` is the command of the hops that accumulate."""
        exposed = working if plan.arrivals else bytearray()
        async with self.endpoint.register(exposed, access="wa") as region:
            await self.exchange(label, region.token)
            traffic = Traffic(
                self.channels, plan, {r: self._key_of(r) for r in plan.partners}, adding
            )
            words = {r: asyncio.create_task(self._hear(r, r)) for r in plan.partners}
            try:
                await all_or_none(
                    [self._do_our_part(traffic, source, working, words), *words.values()]
                )
            finally:
                traffic.cancel()

    async def _do_our_part(
        self,
        traffic: Traffic,
        source: Array,
        working: Array,
        words: Mapping[int, asyncio.Task[int]],
    ) -> None:
        try:
            await traffic.move(source, working)
        except RdmaError:
            for rank in traffic.plan.partners:
                if (session := self.channels[rank].session).has_ended():
                    await words[rank]  # it may have said why
                    raise self._blame(rank, session.failure()) from None
            await asyncio.gather(*words.values())  # one of them has refused us, and says why
            raise
        for rank in traffic.plan.partners:
            self.channels[rank].send(pin(_DONE))

    def _key_of(self, rank: int) -> int:
        return decode(bytes(self._slots[rank][LABEL_BYTES : self._sizes[rank]])).key

    # ---- Failing ----

    def fail(self, cause: BaseException) -> None:
        """No collective works afterwards, here or at any other rank."""
        if self.failure:
            return
        self._scratch = np.empty(0, BYTE)
        if isinstance(cause, PeerLostError | ConnectionClosedError):
            self.failure = cause
        else:
            how = (
                "gave up"
                if isinstance(cause, asyncio.CancelledError | KeyboardInterrupt | TimeoutError)
                else f"failed in ({cause!r})"
            )
            self.failure = ConnectionClosedError(
                f"the group is closed, since {self.name(self.rank)} {how} a collective"
            )
        kind = _LOST if isinstance(self.failure, PeerLostError) else _LEFT
        news = pin(kind + str(self.failure).encode()[:_LEAST_PAYLOAD])
        self._goodbyes = [channel.send(news) for channel in self.channels.values()]

    async def fail_and_say_so(self, cause: BaseException) -> None:
        """If the process exited before the news had left, the others would blame this rank."""
        self.fail(cause)
        if goodbyes := self._goodbyes:
            self._goodbyes = []
            await asyncio.wait(goodbyes, timeout=_GOODBYE_SECONDS)
