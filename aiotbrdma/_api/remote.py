"""A peer's memory, and the one-sided operations on it."""

from __future__ import annotations

import asyncio
import functools
import math
import operator
import sys
from collections.abc import Coroutine, Sequence
from typing import TYPE_CHECKING, Any, Literal, TypeAlias, TypeVar, overload

import numpy as np
import numpy.typing as npt

from aiotbrdma._api import indexing
from aiotbrdma._api.buffers import (
    BYTE,
    Array,
    Buffer,
    Elements,
    check_writable,
    elements_of,
    refuse_objects,
    true_dtype,
)
from aiotbrdma._api.devices import DeviceBytes, Tensor, elements_like, is_on_device
from aiotbrdma._api.indexing import Index, Layout, Rows, Strided
from aiotbrdma._api.staging import Local, Staging, needs_staging, spans_of
from aiotbrdma._api.tensors import keep_memory_of
from aiotbrdma._api.tokens import Descriptor
from aiotbrdma._engine.channel import EngineChannel
from aiotbrdma._engine.native import (
    ACCUMULATE,
    ACCUMULATE_BY_OPERATOR,
    COMPARE_SWAP,
    ELEMENTS,
    FENCE,
    FETCH_ADD,
    NOTIFY,
    NULL,
    OPCODE,
    READ,
    SKIPPED_ROW,
    WRITE,
    Handle,
    pin,
)
from aiotbrdma._engine.queue import other_fields
from aiotbrdma._engine.runs import Runs
from aiotbrdma._errors import releasing_frames

Operator: TypeAlias = Literal["sum", "min", "max", "prod"]

_Out = TypeVar("_Out", bound=Buffer)
_Result = TypeVar("_Result")
_ndarray, _modules = np.ndarray, sys.modules
_WORD = 2**64

if TYPE_CHECKING:

    class Pending(asyncio.Future[_Result], Coroutine[Any, Any, _Result]):
        """What type checkers see of an operation: a future that `create_task` takes too."""

else:
    Pending = asyncio.Future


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
        self._key, self._name, self._shape, dtype, self._foreign, _ = descriptor
        self._dtype = true_dtype(dtype, self._foreign)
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
        """For bfloat16 and float8, that of ml_dtypes."""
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
        view._dtype, view._foreign = true_dtype(sample.dtype, foreign), foreign
        return view

    # ---- Operations ----

    def _check_fit(self, elements: Elements, shape: tuple[int, ...], subject: str) -> None:
        """Refuses a buffer that would be misread. `shape` is that of its part that moves."""
        array, foreign = elements
        dtype = true_dtype(array.dtype, foreign)
        clashes = dtype != self._dtype or (foreign and foreign != self._foreign)
        if clashes and not (is_raw(dtype, shape) or is_raw(self._dtype, self._shape)):
            raise TypeError(
                f"the buffer holds {foreign or dtype} and the region "
                f"{self._foreign or self._dtype}; convert it, or use .view() to move the bits"
            )
        if (nbytes := math.prod(shape) * dtype.itemsize) != self._nbytes:
            raise ValueError(
                f"{subject} {nbytes} bytes and the region's view {self._nbytes} "
                f"(shape {self._shape}); slice one of them to fit"
            )
        if shape != self._shape and not _are_alike(shape, self._shape):
            raise ValueError(
                f"{subject} shape {shape} and the region's view {self._shape}; "
                "transpose or reshape one of them to fit"
            )

    @releasing_frames
    def _matching(self, buffer: Buffer | Elements, as_target: bool) -> Array:
        array, _ = elements = elements_of(buffer)
        self._check_fit(elements, array.shape, "the buffer has")
        if as_target:
            check_writable(array)
        return array

    def _pin_source(self, source: Any) -> Handle | Strided:
        kind = type(source)
        if (kind is bytes or kind is bytearray) and len(source) == self._nbytes:
            return pin(source)
        array = self._matching(source, False)
        return pin(array) if array.flags.c_contiguous else Strided.of(array, to_store=False)

    @releasing_frames
    def _matching_rows(self, buffer: Buffer, rows: Rows, as_target: bool) -> Strided:
        array, _ = elements = elements_of(buffer)
        if as_target:
            check_writable(array)
        strided = Strided.of(array, rows, to_store=as_target)
        self._check_fit(elements, (len(rows), *array.shape[1:]), "those rows have")
        return strided

    def _post(
        self,
        command: int,
        local: Handle | Strided | Runs,
        operand: int,
        outcome: object = None,
        staging: Staging | None = None,
    ) -> Pending[Any]:
        if type(local) is Strided:
            # The engine adds whole elements, which flat bytes may have torn apart.
            is_torn = command & OPCODE == ACCUMULATE and local.run_bytes % self._dtype.itemsize
            if is_torn or needs_staging([local]):
                return self._post_staged(command, [local], operand, outcome)
            local = local.runs()
        fields: dict[str, object] = {"runs": local.table} if type(local) is Runs else {}
        if staging:
            fields["pace"] = staging.pace.native
        if layout := self._layout:
            rows, row_bytes = self._runs = self._runs or layout.runs(self._dtype.itemsize)
            if command & OPCODE == WRITE and layout.is_picked:
                rows = _last_of_each(rows)
            fields |= {"rows": pin("uint64_t[]", rows), "row_bytes": row_bytes}
        more = other_fields((local, staging), **fields) if fields else NULL
        channel, memory = self._channel, NULL if "runs" in fields else local
        place = self._nbytes, self._key, self._offset
        return channel.queues.current.post(  # type: ignore[return-value]
            channel, command, memory, *place, operand, self._name, outcome, None, more
        )

    def _post_staged(
        self, command: int, parts: Sequence[Local], operand: int, outcome: object
    ) -> Pending[Any]:
        skips = command & OPCODE == WRITE and self._layout is not None and self._layout.is_picked
        staging = Staging(spans_of(parts), to_store=command & OPCODE == READ, is_whole=skips)
        post: Any = functools.partial(self._post, command, staging.runs, operand, outcome, staging)
        return staging.post(self._channel, post)  # type: ignore[return-value]

    def _post_from_device(
        self, command: int, tensor: Tensor, rows: Rows | None, operand: int
    ) -> Pending[Any]:
        to_store, tensors, elements = command & OPCODE == READ, [tensor], elements_like(tensor)
        if rows is None:
            self._check_fit(elements, elements.array.shape, "the buffer has")
        else:
            Strided.of(np.empty(tensor.shape[:1], BYTE), rows, to_store=to_store)  # checks them
            self._check_fit(elements, (len(rows), *tensor.shape[1:]), "those rows have")
            tensors = [tensor.data[row] for row in np.asarray(rows).tolist()]
        parts = [DeviceBytes.of(each, to_store=to_store) for each in tensors]
        return self._post_staged(command, parts, operand, tensor if to_store else None)

    def write(
        self,
        source: Buffer,
        *,
        rows: Rows | None = None,
        imm: int | None = None,
        fence: bool = False,
    ) -> Pending[None]:
        """Stores `source` here. Done when every byte is in the peer's memory.

        With `imm`, the peer gets a notification once all of it has landed. With `fence`, it takes
        effect only after all earlier operations of the channel have ended. With `rows`, only
        those rows of `source` are stored, and are not copied together first.
        """
        command, operand = WRITE | FENCE if fence else WRITE, 0
        if imm is not None:
            command, operand = command | NOTIFY, checked_word(imm, 0, "imm")
        if type(source) is not _ndarray and type(source) is not bytes and is_on_device(source):
            return self._post_from_device(command, source, rows, operand)
        if rows is not None:
            return self._post(command, self._matching_rows(source, rows, False), operand)
        nbytes = self._nbytes
        if (
            type(source) is _ndarray
            and source.dtype is self._dtype
            and source.nbytes == nbytes
            and (source.ndim == 1 or source.shape == self._shape)
        ):
            if "torch" in _modules and source.base is not None:
                keep_memory_of(source)
            try:
                memory = pin(source)
            except ValueError:  # not contiguous
                memory = Strided.of(source, to_store=False)
        else:
            memory = self._pin_source(source)
        if self._layout is not None or type(memory) is Strided:
            return self._post(command, memory, operand)
        channel = self._channel  # as `_post` would, but for the cost of a call
        return channel.queues.current.post(  # type: ignore[return-value]
            channel, command, memory, nbytes, self._key, self._offset, operand, self._name
        )

    @overload
    def read(self, out: None = None) -> Pending[Array]: ...
    @overload
    def read(self, out: _Out, *, rows: Rows | None = None) -> Pending[_Out]: ...
    def read(self, out: Buffer | None = None, *, rows: Rows | None = None) -> Pending[Any]:
        """Fetches this view into `out`, or into a new array, and resolves to that.

        With `rows`, it goes into those rows of `out`, and the others stay as they are.
        """
        if type(out) is not _ndarray and is_on_device(out):
            return self._post_from_device(READ, out, rows, 0)
        if rows is not None:
            if out is None:
                raise TypeError("`rows` are rows of `out`; to pick the peer's, use remote[rows]")
            return self._post(READ, self._matching_rows(out, rows, True), 0, out)
        if out is None:
            array = out = np.empty(self._shape, self._dtype)
        elif (
            type(out) is _ndarray
            and out.dtype is self._dtype
            and out.nbytes == self._nbytes
            and (out.ndim == 1 or out.shape == self._shape)
        ):
            if "torch" in _modules and out.base is not None:
                keep_memory_of(out)
            array = out
        else:
            array = self._matching(out, True)
        flags = array.flags
        if not flags.writeable:
            check_writable(array)
        if not flags.c_contiguous:
            return self._post(READ, Strided.of(array, to_store=True), 0, out)
        return self._post(READ, pin(array), 0, out)

    def accumulate(
        self,
        source: Buffer,
        *,
        rows: Rows | None = None,
        op: Operator = "sum",
        imm: int | None = None,
    ) -> Pending[None]:
        """`remote += source`, by the peer's engine. `op` may also be "min", "max" or "prod".

        Each element changes atomically among peers, but not against the owner's own code. With
        `rows`, only those rows of `source` are used.
        """
        command, operand = accumulate_command(op, self._dtype, self._foreign), 0
        if imm is not None:
            command, operand = command | NOTIFY, checked_word(imm, 0, "imm")
        is_same = type(source) is _ndarray and source.dtype is self._dtype
        is_staged = not is_same and is_on_device(source)
        if not is_same and self._dtype == BYTE:
            _check_holds_bytes(elements_like(source) if is_staged else source)
        if is_staged:
            return self._post_from_device(command, source, rows, operand)
        if rows is not None:
            return self._post(command, self._matching_rows(source, rows, False), operand)
        return self._post(command, self._pin_source(source), operand)

    def fetch_add(self, n: int) -> Pending[int]:
        """Adds to one 64-bit integer, wrapping around, and resolves to its old value."""
        return self._post_atomic(FETCH_ADD, checked_word(n, -_WORD // 2, "n"), NULL)

    def compare_swap(self, expected: int, new: int) -> Pending[int]:
        """Stores `new` if one 64-bit integer equals `expected`, and resolves to its old value."""
        more = other_fields(expected=checked_word(expected, -_WORD // 2, "expected"))
        return self._post_atomic(COMPARE_SWAP, checked_word(new, -_WORD // 2, "new"), more)

    def _post_atomic(self, command: int, operand: int, more: Handle) -> Pending[int]:
        dtype = self._dtype
        if dtype.kind not in "iu" or dtype.itemsize != 8 or not dtype.isnative or self._foreign:
            raise TypeError(f"atomics need int64 or uint64, not {dtype}; .view(np.int64) may help")
        if self._nbytes != 8:
            raise ValueError(f"atomics work on one integer, not shape {self._shape}; use remote[i]")
        offset = int(self._layout.runs(8)[0][0]) if self._layout else self._offset
        channel, finish = self._channel, _signed if dtype.kind == "i" else int
        return channel.queues.current.post(  # type: ignore[return-value]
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


def is_raw(dtype: np.dtype[Any], shape: tuple[int, ...]) -> bool:
    """Whether it is flat bytes, which fit any type and shape."""
    return len(shape) == 1 and dtype == BYTE


def _are_alike(one: tuple[int, ...], other: tuple[int, ...]) -> bool:
    """For shapes of one size: whether one is flat, or numpy would assign one to the other."""
    shorter, longer = sorted((one, other), key=len)
    return len(shorter) <= 1 or longer == (1,) * (len(longer) - len(shorter)) + shorter


@releasing_frames
def _check_holds_bytes(source: Buffer | Elements) -> None:
    """A region of bytes takes any write, but would add up floats byte by byte."""
    array, foreign = elements_of(source)
    if array.dtype != BYTE or foreign:
        raise TypeError(
            f"the region holds bytes and the buffer {foreign or array.dtype}; "
            "use remote.view(dtype) to say what the region's numbers are"
        )


def _last_of_each(rows: Array) -> Array:
    """Skips every row that a later one overwrites, since rails deliver them in any order."""
    if not indexing.has_repeats(rows):
        return rows
    kept, thinned = indexing.last_positions(rows), np.full(len(rows), SKIPPED_ROW, np.uint64)
    thinned[kept] = rows[kept]
    return thinned


def checked_word(number: int, lowest: int, name: str) -> int:
    number = operator.index(number)
    if not lowest <= number < _WORD:
        raise ValueError(f"{name} must lie between {lowest} and 2**64-1, not {number}")
    return number % _WORD


def _signed(word: int) -> int:
    return word - _WORD if word >= _WORD // 2 else word


def matching(remote: RemoteRegion, buffer: Elements, *, as_target: bool) -> Array:
    """The buffer as an array, if it fits the view."""
    return remote._matching(buffer, as_target)
