"""A peer's memory, and the one-sided operations on it."""

from __future__ import annotations

import asyncio
import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias, TypeVar, cast, overload

import numpy as np
import numpy.typing as npt

from aiotbrdma._api import indexing
from aiotbrdma._api.buffers import (
    BYTE,
    Array,
    Buffer,
    check_writable,
    elements_of,
    in_c_order,
    maps_a_file,
    refuse_objects,
)
from aiotbrdma._api.indexing import Index, Layout
from aiotbrdma._api.tokens import Descriptor
from aiotbrdma._engine.channel import EngineChannel
from aiotbrdma._engine.native import (
    ACCUMULATE_BY_OPERATOR,
    COMPARE_SWAP,
    ELEMENTS,
    FENCE,
    FETCH_ADD,
    INTO_A_FILE,
    NOTIFY,
    NULL,
    OPCODE,
    READ,
    SKIPPED_ROW,
    WRITE,
    Handle,
    pin,
)
from aiotbrdma._engine.operation import Operation
from aiotbrdma._engine.queue import other_fields
from aiotbrdma._engine.runs import Runs, runs_at
from aiotbrdma._errors import releasing_frames

Rows: TypeAlias = Sequence[int] | Array

_Out = TypeVar("_Out")
_ndarray = np.ndarray
_WORD = 2**64


class RemoteRegion:
    """A region of the peer's, or a view of one. It holds no data.

    Operations start when called, raise argument errors at the call, and return a future. Once that
    has any outcome, cancellation included, the local buffer is the caller's again.
    """

    __slots__ = (
        "_channel",
        "_dtype",
        "_foreign",
        "_key",
        "_layout",
        "_name",
        "_nbytes",
        "_offset",
        "_runs",
        "_shape",
    )

    def __init__(self, channel: EngineChannel, descriptor: Descriptor, offset: int = 0) -> None:
        self._channel = channel
        self._key, self._name, self._shape, self._dtype, self._foreign, _ = descriptor
        self._nbytes = math.prod(self._shape) * self._dtype.itemsize
        self._offset = offset
        # Of a view whose bytes do not lie together. Its runs are listed when it is first used.
        self._layout: Layout | None = None
        self._runs: tuple[Array, int] | None = None

    @property
    def shape(self) -> tuple[int, ...]:
        return self._shape

    @property
    def dtype(self) -> np.dtype[Any]:
        """Unsigned integers stand in for types that numpy lacks."""
        return self._dtype

    @property
    def dtype_name(self) -> str:
        """The type's own name, such as "float32" or "bfloat16"."""
        return self._foreign or self._dtype.name

    @property
    def nbytes(self) -> int:
        return self._nbytes

    def __len__(self) -> int:
        if not self._shape:
            raise TypeError("a 0-d region has no length")
        return self._shape[0]

    def __bool__(self) -> bool:
        return True

    def __repr__(self) -> str:
        peer = self._channel.session.peer
        return f"<RemoteRegion {self._name!r} {self.dtype_name}{list(self._shape)} of {peer!r}>"

    # ---- Views ----

    def _derive(
        self, shape: tuple[int, ...], nbytes: int, offset: int, layout: Layout | None = None
    ) -> RemoteRegion:
        view = object.__new__(RemoteRegion)
        view._channel, view._key, view._name = self._channel, self._key, self._name
        view._dtype, view._foreign = self._dtype, self._foreign
        view._shape, view._nbytes, view._offset = shape, nbytes, offset
        view._layout, view._runs = layout, None
        return view

    def __getitem__(self, index: Index) -> RemoteRegion:
        """A view, as numpy would shape it. One axis may be picked by a 1-D array of integers."""
        shape, itemsize = self._shape, self._dtype.itemsize
        # Rows that lie together are by far the most usual, and need no layout.
        if self._layout is None and shape and (count := shape[0]):
            row_bytes = self._nbytes // count
            if type(index) is int and -count <= index < count:
                return self._derive(shape[1:], row_bytes, self._offset + index % count * row_bytes)
            if type(index) is slice and index.step is None:
                try:
                    start, stop, _ = index.indices(count)
                except TypeError:
                    raise IndexError("a slice's bounds must be integers") from None
                length, offset = max(stop - start, 0), self._offset + start * row_bytes
                return self._derive((length, *shape[1:]), length * row_bytes, offset)
        layout = (self._layout or indexing.contiguous(self._offset, shape, itemsize)).at(index)
        nbytes, is_scattered = math.prod(layout.shape) * itemsize, layout.inner_run(itemsize)[0]
        return self._derive(layout.shape, nbytes, layout.offset, layout if is_scattered else None)

    def _stand_in(self) -> Array:
        """An array of our shape that takes no memory, for numpy to apply its rules to."""
        if self._layout is not None:
            raise ValueError("this view is not contiguous; reshape or view before indexing")
        return np.broadcast_to(np.empty((), BYTE), self._shape)

    def reshape(self, *shape: int | Sequence[int]) -> RemoteRegion:
        reshaped = self._stand_in().reshape(*shape)  # type: ignore[arg-type]
        return self._derive(reshaped.shape, self._nbytes, self._offset)

    def view(self, dtype: npt.DTypeLike) -> RemoteRegion:
        """The same bytes as another type. As in numpy, the last axis changes its length."""
        self._stand_in()
        refuse_objects(np.dtype(dtype))
        sample, foreign = elements_of(np.empty(0, dtype))
        shape, size = self._shape, np.dtype(dtype).itemsize
        if size != self._dtype.itemsize:
            if not shape or not size or shape[-1] * self._dtype.itemsize % size:
                raise ValueError(f"the last axis of {self!r} is no whole number of {sample.dtype}")
            shape = (*shape[:-1], shape[-1] * self._dtype.itemsize // size)
        view = self._derive(shape + sample.shape[1:], self._nbytes, self._offset)
        view._dtype, view._foreign = sample.dtype, foreign
        return view

    # ---- Operations ----

    def _of_same_type(self, buffer: Buffer) -> Array:
        array, foreign = elements_of(buffer)
        is_plain = (array.dtype == BYTE and not foreign) or (
            self._dtype == BYTE and not self._foreign
        )
        clashes = foreign and self._foreign and foreign != self._foreign
        if not is_plain and (array.dtype != self._dtype or clashes):
            raise TypeError(
                f"the buffer holds {foreign or array.dtype} and the region "
                f"{self._foreign or self._dtype}; convert it, or use .view() to move the bits"
            )
        return array

    def _check_size(self, nbytes: int, subject: str) -> None:
        if nbytes != self._nbytes:
            raise ValueError(
                f"{subject} {nbytes} bytes and the region's view {self._nbytes} "
                f"(shape {self._shape}); slice one of them to fit"
            )

    @releasing_frames
    def _matching(self, buffer: Buffer, as_target: bool) -> Array:
        array = self._of_same_type(buffer)
        self._check_size(array.nbytes, "the buffer has")
        if as_target:
            check_writable(array)
        return array

    def _pin_source(self, source: Buffer) -> Handle:
        kind = type(source)
        if (kind is bytes or kind is bytearray) and len(source) == self._nbytes:
            return pin(source)
        return pin(in_c_order(self._matching(source, False)))

    def _post(
        self,
        command: int,
        local: Handle | Runs,
        operand: int,
        outcome: object = None,
        finish: Callable[[int], Any] | None = None,
    ) -> Operation:
        fields: dict[str, object] = {"runs": local.table} if type(local) is Runs else {}
        if layout := self._layout:
            rows, row_bytes = self._runs = self._runs or layout.runs(self._dtype.itemsize)
            if command & OPCODE == WRITE and layout.is_picked:
                rows = _last_of_each(rows)
            fields |= {"rows": pin("uint64_t[]", rows), "row_bytes": row_bytes}
        more = other_fields(local, **fields) if fields else NULL
        channel, memory = self._channel, NULL if "runs" in fields else local
        place = self._nbytes, self._key, self._offset
        return channel.queues.current.post(
            channel, command, memory, *place, operand, self._name, outcome, finish, more
        )

    @releasing_frames
    def _matching_rows(self, buffer: Buffer, rows: Rows, as_target: bool) -> Runs:
        array = self._of_same_type(buffer)
        if as_target:
            check_writable(array)
        runs = _rows_of(array, rows, to_store=as_target)
        self._check_size(runs.nbytes, "those rows have")
        shape = (len(rows), *array.shape[1:])
        # With axes in another order, pages or heads would be mixed up silently.
        is_alike = array.dtype == self._dtype != BYTE and len(shape) == len(self._shape)
        if is_alike and shape != self._shape:
            raise ValueError(
                f"those rows have shape {shape} and the region's view {self._shape}; "
                "`rows` picks along the first axis, so index both down to that axis"
            )
        return runs

    def write(
        self,
        source: Buffer,
        *,
        rows: Rows | None = None,
        imm: int | None = None,
        fence: bool = False,
    ) -> asyncio.Future[None]:
        """Stores `source` here. Done when every byte is in the peer's memory.

        With `imm`, the peer gets a notification once all of it has landed. With `fence`, it takes
        effect only after all earlier operations of the channel have ended. With `rows`, only
        those rows of `source` are stored, and are not copied together first.
        """
        command, operand = WRITE | FENCE if fence else WRITE, 0
        if imm is not None:
            command, operand = command | NOTIFY, checked_word(imm, 0, "imm")
        if rows is not None:
            return self._post(command, self._matching_rows(source, rows, False), operand)
        nbytes = self._nbytes
        if type(source) is _ndarray and source.dtype is self._dtype and source.nbytes == nbytes:
            try:
                memory = pin(source)
            except ValueError:  # not contiguous
                memory = pin(in_c_order(source))
        else:
            memory = self._pin_source(source)
        if self._layout is not None:
            return self._post(command, memory, operand)
        channel = self._channel  # as `_post` would, but for the cost of a call
        return channel.queues.current.post(
            channel, command, memory, nbytes, self._key, self._offset, operand, self._name
        )

    @overload
    def read(self, out: None = None) -> asyncio.Future[Array]: ...
    @overload
    def read(self, out: _Out, *, rows: Rows | None = None) -> asyncio.Future[_Out]: ...
    def read(self, out: Buffer = None, *, rows: Rows | None = None) -> asyncio.Future[Any]:
        """Fetches this view into `out`, or into a new array, and resolves to that.

        With `rows`, it goes into those rows of `out`, and the others stay as they are.
        """
        if rows is not None:
            if out is None:
                raise TypeError("`rows` are rows of `out`; to pick the peer's, use remote[rows]")
            runs = self._matching_rows(out, rows, True)
            return self._post(
                READ | INTO_A_FILE * maps_a_file(cast(Array, runs.owners)), runs, 0, out
            )
        if out is None:
            array = out = np.empty(self._shape, self._dtype)
        elif type(out) is _ndarray and out.dtype is self._dtype and out.nbytes == self._nbytes:
            array = out
        else:
            array = self._matching(out, True)
        flags = array.flags
        if not flags.writeable:
            check_writable(array)
        if not flags.c_contiguous:
            staged = np.empty(array.shape, array.dtype)
            return self._post(READ, pin(staged), 0, None, _scatterer(staged, array, out))
        command = READ if flags.owndata or not maps_a_file(array) else READ | INTO_A_FILE
        return self._post(command, pin(array), 0, out)

    def accumulate(
        self, source: Buffer, *, op: str = "sum", imm: int | None = None
    ) -> asyncio.Future[None]:
        """`remote += source`, by the peer's engine. `op` may also be "min", "max" or "prod".

        Each element changes atomically among peers, but not against the owner's own code.
        """
        command, operand = accumulate_command(op, self._dtype, self._foreign), 0
        if imm is not None:
            command, operand = command | NOTIFY, checked_word(imm, 0, "imm")
        if type(source) is not _ndarray or source.dtype is not self._dtype:
            self._check_same_numbers(source)
        return self._post(command, self._pin_source(source), operand)

    @releasing_frames
    def _check_same_numbers(self, source: Buffer) -> None:
        """A region of bytes takes any write, but would add up floats byte by byte."""
        array, foreign = elements_of(source)
        if self._dtype == BYTE and (array.dtype != BYTE or foreign):
            raise TypeError(
                f"the region holds bytes and the buffer {foreign or array.dtype}; "
                "use remote.view(dtype) to say what the region's numbers are"
            )
        if foreign and not self._foreign:
            raise TypeError(f"the buffer holds {foreign} and the region {self._dtype}")

    def fetch_add(self, n: int) -> asyncio.Future[int]:
        """Adds to one 64-bit integer, wrapping around, and resolves to its old value."""
        return self._post_atomic(FETCH_ADD, checked_word(n, -_WORD // 2, "n"), NULL)

    def compare_swap(self, expected: int, new: int) -> asyncio.Future[int]:
        """Stores `new` if one 64-bit integer equals `expected`, and resolves to its old value."""
        more = other_fields(expected=checked_word(expected, -_WORD // 2, "expected"))
        return self._post_atomic(COMPARE_SWAP, checked_word(new, -_WORD // 2, "new"), more)

    def _post_atomic(self, command: int, operand: int, more: Handle) -> Operation:
        dtype = self._dtype
        if dtype.kind not in "iu" or dtype.itemsize != 8 or not dtype.isnative or self._foreign:
            raise TypeError(f"atomics need int64 or uint64, not {dtype}; .view(np.int64) may help")
        if self._nbytes != 8:
            raise ValueError(f"atomics work on one integer, not shape {self._shape}; use remote[i]")
        offset = int(self._layout.runs(8)[0][0]) if self._layout else self._offset
        channel, finish = self._channel, _signed if dtype.kind == "i" else int
        return channel.queues.current.post(
            channel, command, NULL, 0, self._key, offset, operand, self._name, None, finish, more
        )


@functools.cache
def accumulate_command(op: str, dtype: np.dtype[Any], foreign: str | None) -> int:
    if op not in ACCUMULATE_BY_OPERATOR:
        raise ValueError(f"op is one of {', '.join(ACCUMULATE_BY_OPERATOR)}; not {op!r}")
    if (foreign or dtype.name) not in ELEMENTS or not dtype.isnative:
        raise TypeError(
            f"cannot accumulate or reduce {foreign or dtype}; that works on integers, float16, "
            "bfloat16, float32 and float64, in this machine's byte order"
        )
    return ACCUMULATE_BY_OPERATOR[op] | ELEMENTS[foreign or dtype.name]


def _rows_of(array: Array, rows: Rows, *, to_store: bool) -> Runs:
    """Those rows of an array, in place."""
    whole = indexing.Layout(array.ctypes.data, array.shape, array.strides)
    picked = whole.at((rows, Ellipsis))
    if not picked.is_picked:
        raise TypeError("rows is a list or a 1-D array of integers")
    addresses, run_bytes = picked.runs(array.itemsize)
    if to_store and _last_of_each(addresses) is not addresses:
        raise ValueError("`rows` names a row twice, and which bytes stayed there would be chance")
    return runs_at(addresses, np.full(len(addresses), run_bytes), array)


def _last_of_each(rows: Array) -> Array:
    """Skips every row that a later one overwrites, since rails deliver them in any order."""
    ordered = rows.astype(np.uint32)  # sorts faster, and at worst sees a repeat that is none
    ordered.sort()
    if (ordered[1:] != ordered[:-1]).all():
        return rows
    if len(kept := indexing.last_positions(rows)) == len(rows):
        return rows
    thinned = np.full(len(rows), SKIPPED_ROW, np.uint64)
    thinned[kept] = rows[kept]
    return thinned


def checked_word(number: int, lowest: int, name: str) -> int:
    number = operator.index(number)
    if not lowest <= number < _WORD:
        raise ValueError(f"{name} must lie between {lowest} and 2**64-1, not {number}")
    return number % _WORD


def _signed(word: int) -> int:
    return word - _WORD if word >= _WORD // 2 else word


def _scatterer(staged: Array, target: Array, outcome: Buffer) -> Callable[[int], Buffer]:
    def scatter(_: int) -> Buffer:
        target[...] = staged
        return outcome

    return scatter


def matching(remote: RemoteRegion, buffer: Buffer, *, as_target: bool) -> Array:
    """The buffer as an array, if it has the view's type and size."""
    return remote._matching(buffer, as_target)
