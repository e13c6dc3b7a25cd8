"""Buffers that do not lie together on the host, for a write, a read or a send.

The engine moves a strided array by a table of its runs. It cannot reach a GPU, and a table of very
narrow runs would cost more than a copy, so those two kinds are staged.

That is still one operation of the engine's, posted at the call, and so keeps its place in the
channel's order. Its bytes pass through a ring of pieces. The engine moves some pieces while the
worker copies others, and goes only as far as the worker allows.
"""

import asyncio
import collections
import os
import sys
import threading
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias, cast

import numpy as np

from aiotbrdma._api.buffers import BYTE, Array, Buffer, elements_of
from aiotbrdma._api.devices import (
    PIECE_BYTES,
    Copier,
    DeviceBytes,
    Pairs,
    Tensor,
    host_tensor,
    is_on_device,
    worker,
)
from aiotbrdma._api.indexing import Strided
from aiotbrdma._engine.channel import EngineChannel
from aiotbrdma._engine.coroutines import OperationCoroutine
from aiotbrdma._engine.native import memory_at
from aiotbrdma._engine.operation import Operation
from aiotbrdma._engine.pace import Pace
from aiotbrdma._engine.runs import Runs, addresses_of, pin_all, runs_at

# A buffer's bytes. The array is C-contiguous.
Local: TypeAlias = Array | Strided | DeviceBytes

_RING_BYTES = 4 * PIECE_BYTES
# Of the rings of one channel's messages, and of its other operations.
_MOST_BYTES_OF_A_LINE = 2 * _RING_BYTES
# The caller makes the table, of 16 bytes a run. For a few runs that is quicker than a thread.
_WIDE_RUN, _FEW_RUNS = 512, 4096
# The worker makes a call for each picked row, which costs as much as listing this many runs.
_FEW_RUNS_OF_A_ROW = 64


def local_of(buffer: Buffer, *, to_store: bool) -> Local:
    if is_on_device(buffer):
        return DeviceBytes.of(buffer, to_store=to_store)
    array = elements_of(buffer).array
    return array if array.flags.c_contiguous else Strided.of(array, to_store=to_store)


def needs_staging(parts: Sequence[Local]) -> bool:
    """Whether the engine cannot move them in place, or should not."""
    narrow_runs = 0
    for part in parts:
        if isinstance(part, np.ndarray):
            continue
        # Rails deliver in any order, and the worker stores in C order.
        if isinstance(part, DeviceBytes) or part.overlaps:
            return True
        if part.nbytes and (run_bytes := part.run_bytes) < _WIDE_RUN:
            count, layout = part.nbytes // run_bytes, part.layout
            if not layout.is_picked or count > _FEW_RUNS_OF_A_ROW * layout.shape[0]:
                narrow_runs += count
    return narrow_runs > _FEW_RUNS


class Listed(NamedTuple):
    """The runs of several buffers on the host."""

    addresses: Array
    sizes: Array
    # How many each buffer has.
    counts: list[int] | int
    owners: object

    @classmethod
    def of(cls, parts: Sequence[Any]) -> "Listed":
        if Strided not in map(type, parts):
            pinned = pin_all(parts)
            return cls(addresses_of(pinned), np.fromiter(map(len, pinned), np.int64), 1, pinned)
        tables = [
            part.list_runs()
            if isinstance(part, Strided)
            else (np.array([part.ctypes.data], np.uint64), np.array([part.nbytes]))
            for part in parts
        ]
        addresses, sizes = map(np.concatenate, zip(*tables, strict=True))
        return cls(addresses, sizes, [len(table[0]) for table in tables], parts)


def runs_of(parts: Sequence[Local]) -> Runs:
    addresses, sizes, _, owners = Listed.of(parts)
    return runs_at(addresses, sizes, owners)


class Span(NamedTuple):
    """Some of a buffer's bytes."""

    owner: Local
    start: int
    nbytes: int


def spans_of(parts: Sequence[Local]) -> list[Span]:
    return [Span(part, 0, part.nbytes) for part in parts]


class Staging:
    """The function that is given to `post` passes `runs`, and the pace's `native`, to the engine,
    and has the operation keep `runs`.

    Attributes:
        origins: for each run, the number of its span and its distance from the start of that.
    """

    def __init__(self, spans: Sequence[Span], *, to_store: bool, is_whole: bool = False) -> None:
        """With `is_whole` it is a single piece, for an operation that skips some of its bytes."""
        self._nbytes = sum(span.nbytes for span in spans)
        self._piece_bytes = max(self._nbytes, 1) if is_whole else PIECE_BYTES
        self.ring_bytes = self._nbytes if is_whole else min(self._nbytes, _RING_BYTES)
        self._to_store = to_store
        # For each piece, its runs in the ring: each with its number and its place in the operation.
        self._pieces: dict[int, list[tuple[int, int, Tensor | Strided]]] = collections.defaultdict(
            list
        )
        self.origins, self.runs = self._cut(spans)
        on_device = {id(s.owner): s.owner for s in spans if isinstance(s.owner, DeviceBytes)}
        self._scatter = [pair for owner in on_device.values() for pair in owner.scatter]
        strided = [span.owner for span in spans if isinstance(span.owner, Strided)]
        self._copier = Copier((owner.flat for owner in on_device.values()), strided)
        self._ring: Any = None
        self._ring_address = 0
        self._copied, self.pace = 0, Pace(self._nbytes)
        self.error: Exception | None = None

    def _cut(self, spans: Sequence[Span]) -> tuple[Array, Runs]:
        listed: list[tuple[int, int, int, int]] = []
        position = 0
        for number, (owner, start, nbytes) in enumerate(spans):
            done = 0
            while done < nbytes:
                piece, within = divmod(position, self._piece_bytes)
                size, address = min(nbytes - done, self._piece_bytes - within), 0
                if isinstance(owner, np.ndarray):
                    address = owner.ctypes.data + start + done
                else:
                    part = owner.part(start + done, size)
                    self._pieces[piece].append((len(listed), position, part))
                listed.append((number, done, address, size))
                done, position = done + size, position + size
        table = np.array(listed, np.int64).reshape(-1, 4)
        in_place = [span.owner for span in spans if isinstance(span.owner, np.ndarray)]
        return table[:, :2], runs_at(table[:, 2], table[:, 3], in_place)

    def post(
        self, channel: EngineChannel, post: Callable[[], Operation], *, is_message: bool = False
    ) -> Operation:
        engine = channel.session.engine
        if engine.is_foreign_thread():

            def post_on_loop() -> Operation:
                engine.check_caller()
                return self.post(channel, post, is_message=is_message)

            if asyncio._get_running_loop():
                engine.check_caller()
            engine.check_fork()
            return cast(Operation, OperationCoroutine(post_on_loop))
        self.pace.connection = channel.session.native
        try:
            (operation := post()).staging = self
            self.runs = self.runs._replace(owners=None)  # the program may keep the future
            if operation.done():
                self.stop()
            _line_up(self, (channel, is_message))
        except BaseException:
            self.pace.fail()
            raise
        return operation

    def stop(self) -> None:
        self._copier.stop()

    # ---- On the worker's thread ----

    def advance(self) -> bool:
        """Returns whether anything was copied, or the operation is over."""
        moved = False
        try:
            if self.pace.look() and self._copier.is_ready():
                if self._ring is None:
                    self._make_ring()
                moved = self._upload() if self._to_store else self._download()
        except Exception as error:
            self.error = error
            self.pace.fail()
        if self.pace.is_over:  # the program may keep the future
            self._ring, self._scatter = None, []
            self._pieces.clear()
        return moved or self.pace.is_over

    def _make_ring(self) -> None:
        if self._copier.devices:
            self._ring = host_tensor([self.ring_bytes], sys.modules["torch"].uint8)
            self._ring_address = self._ring.data_ptr()
        else:
            self._ring = np.empty(self.ring_bytes, BYTE)
            self._ring_address = self._ring.ctypes.data
        for runs in self._pieces.values():
            for run, position, _ in runs:
                self.runs.place(run, self._ring_address + position % self.ring_bytes)

    def _next_piece(self) -> Pairs:
        """Each part that is staged, with its place in the ring."""
        runs = self._pieces.pop(self._copied // self._piece_bytes, ())
        self._copied = min(self._copied + self._piece_bytes, self._nbytes)
        return [(part, self._place_of(part, at % self.ring_bytes)) for _, at, part in runs]

    def _place_of(self, part: Tensor | Strided, start: int) -> Any:
        if isinstance(part, Strided):
            return memory_at(self._ring_address + start, len(part))
        return self._ring.narrow(0, start, len(part))

    def _allow(self, nbytes: int) -> None:
        if may_end := self._copied == self._nbytes:
            self.stop()  # which lets go of the arrays, before the caller has them back
        self.pace.allow(nbytes, may_end=may_end)

    def _download(self) -> bool:
        end = min(self._copied + self._piece_bytes, self._nbytes)
        has_room = self._copied < self._nbytes and end <= self.pace.moved + self.ring_bytes
        if has_room:
            self._copier.copy([(place, part) for part, place in self._next_piece()])
        self._allow(self._copied)
        return has_room

    def _upload(self) -> bool:
        end = min(self._copied + self._piece_bytes, self._nbytes)
        has_come = self._copied < self._nbytes and end <= self.pace.moved
        if has_come:
            self._copier.copy(
                [*self._next_piece(), *(self._scatter if end == self._nbytes else ())]
            )
        self._allow(self._copied + self.ring_bytes)
        return has_come


class _Line:
    """Operations that take their rings in turn, so that many at once need no more memory."""

    is_over = False

    def __init__(self, key: object) -> None:
        self._key, self.waiting = key, collections.deque[Staging]()
        self._running: list[Staging] = []

    def advance(self) -> bool:
        with _lock:
            taken = sum(staging.ring_bytes for staging in self._running)
            while self.waiting and (
                not taken or taken + self.waiting[0].ring_bytes <= _MOST_BYTES_OF_A_LINE
            ):
                self._running.append(self.waiting.popleft())
                taken += self._running[-1].ring_bytes
            if not self._running:
                del _lines[self._key]
                self.is_over = True
        moved = sum(staging.advance() for staging in self._running)
        self._running = [staging for staging in self._running if not staging.pace.is_over]
        return bool(moved)


_lines: dict[object, _Line] = {}
_lock = threading.Lock()
os.register_at_fork(
    before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release
)


def _line_up(staging: Staging, key: object) -> None:
    with _lock:
        is_new = key not in _lines
        line = _lines.setdefault(key, _Line(key))
        line.waiting.append(staging)
    worker.submit(*[line] if is_new else [])
