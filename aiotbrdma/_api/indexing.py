"""numpy's indexing, on memory that is only described: where each axis leads, in bytes."""

import math
import operator
from collections.abc import Iterator, Sequence
from types import EllipsisType
from typing import Any, NamedTuple, Protocol, SupportsIndex, TypeAlias

import numpy as np

from aiotbrdma._api.buffers import BYTE, EXPANDED, Array
from aiotbrdma._engine.runs import Runs, copy_strided, runs_at


class _Positions(Protocol):
    """An array or a tensor."""

    def __array__(self) -> Any: ...

    def __len__(self) -> int: ...


_Single: TypeAlias = SupportsIndex | slice | Sequence[int] | _Positions | EllipsisType | None
Index: TypeAlias = _Single | tuple[_Single, ...]
Rows: TypeAlias = Sequence[int] | _Positions
# A stride, or for an axis that was picked by an array, the offset of each position.
Axis: TypeAlias = int | Array

_HOW = (
    "a region is indexed by integers, slices, ... and None, and by one 1-D array of integers; "
    "for a mask, pass np.flatnonzero(mask)"
)


class Layout(NamedTuple):
    offset: int
    shape: tuple[int, ...]
    axes: tuple[Axis, ...]

    @property
    def is_picked(self) -> bool:
        """Only then can it hold a byte twice."""
        return any(type(axis) is not int for axis in self.axes)

    def inner_run(self, itemsize: int) -> tuple[int, int]:
        """How many axes lie outside the runs of adjacent bytes, and the size of a run."""
        outer, run_bytes = len(self.shape), itemsize
        while outer:
            length, axis = self.shape[outer - 1], self.axes[outer - 1]
            if type(axis) is not int or (axis != run_bytes and length != 1):
                break
            outer, run_bytes = outer - 1, run_bytes * length
        return outer, run_bytes

    def runs(self, itemsize: int) -> tuple[Array, int]:
        """The offset of each run, in C order, and their size."""
        outer, run_bytes = self.inner_run(itemsize)
        if not math.prod(self.shape) * itemsize:
            return np.empty(0, np.uint64), 0
        offsets = np.full(1, self.offset, np.int64)
        for length, axis in zip(self.shape[:outer], self.axes, strict=False):
            steps = np.arange(length, dtype=np.int64) * axis if isinstance(axis, int) else axis
            offsets = np.add.outer(offsets, steps).reshape(-1)
        return offsets.view(np.uint64), run_bytes

    def at(self, index: Index) -> "Layout":
        items = [_normal(item) for item in (index if isinstance(index, tuple) else (index,))]
        arrays = sum(type(item) is np.ndarray for item in items)
        ellipses = sum(item is Ellipsis for item in items)
        spare = len(self.shape) - sum(item is not None for item in items) + ellipses
        if arrays > 1 or ellipses > 1:
            raise IndexError(_HOW)
        if spare < 0:
            raise IndexError(f"too many indices for a region of {len(self.shape)} dimensions")
        # Beside an array, numpy counts integers as arrays too.
        places = [at for at, item in enumerate(items) if isinstance(item, int | np.ndarray)]
        comes_first = arrays and places[-1] - places[0] >= len(places)
        offset, kept = self.offset, list[tuple[int, Axis]]()
        given = zip(self.shape, self.axes, strict=True)
        for item in items if ellipses else [*items, Ellipsis]:
            if item is None:
                kept.append((1, 0))
            elif item is Ellipsis:
                kept += [next(given) for _ in range(spare)]
            elif isinstance(item, slice):
                start, length, axis = _sliced(item, *next(given))
                offset += start
                kept.append((length, axis))
            elif isinstance(item, int):
                length, axis = next(given)
                _check_bounds(item, length)
                offset += item % length * axis if isinstance(axis, int) else int(axis[item])
            else:
                kept.insert(
                    0 if comes_first else len(kept), (len(item), _picked(item, *next(given)))
                )
        return Layout(offset, tuple(length for length, _ in kept), tuple(axis for _, axis in kept))


def contiguous(offset: int, shape: tuple[int, ...], itemsize: int) -> Layout:
    strides = [math.prod(shape[at + 1 :]) * itemsize for at in range(len(shape))]
    return Layout(offset, shape, tuple(strides))


class Strided:
    """The bytes of an array of our own in C order, or those of some of its rows.

    Attributes:
        layout: of addresses. It has a further, last axis for the bytes of an element.
        owner: what keeps the memory. A part has none.
        overlaps: whether it is to be stored to, and two of its elements may share memory.
    """

    __slots__ = ("_start", "layout", "nbytes", "overlaps", "owner")

    def __init__(self, layout: Layout, owner: Array | None, start: int, nbytes: int) -> None:
        self.layout, self.owner, self._start, self.nbytes = layout, owner, start, nbytes
        self.overlaps = False

    @classmethod
    def of(cls, array: Array, rows: Rows | None = None, *, to_store: bool) -> "Strided":
        layout = Layout(array.ctypes.data, array.shape, array.strides)
        if rows is not None and not (layout := layout.at((rows, Ellipsis))).is_picked:
            raise TypeError("rows is a list or a 1-D array of integers")
        layout = Layout(layout.offset, (*layout.shape, array.itemsize), (*layout.axes, 1))
        strided = cls(layout, array, 0, math.prod(layout.shape))
        if to_store and strided.nbytes:
            for length, axis in zip(layout.shape, layout.axes, strict=True):
                if isinstance(axis, int) and length > 1 and not axis:
                    raise ValueError(EXPANDED)
                if not isinstance(axis, int) and has_repeats(axis):
                    raise ValueError(
                        "`rows` names a row twice, and which bytes stayed there would be chance"
                    )
            strided.overlaps = not array.flags.c_contiguous and _may_overlap(array)
        return strided

    def __len__(self) -> int:
        return self.nbytes

    @property
    def run_bytes(self) -> int:
        return self.layout.inner_run(1)[1]

    def list_runs(self) -> tuple[Array, Array]:
        """The address and the size of each run of the whole."""
        addresses, run_bytes = self.layout.runs(1)
        return addresses, np.full(len(addresses), run_bytes)

    def runs(self) -> Runs:
        return runs_at(*self.list_runs(), self.owner)

    def part(self, start: int, nbytes: int) -> "Strided":
        return Strided(self.layout, None, self._start + start, nbytes)

    def load(self, packed: Any) -> None:
        """Fills a contiguous buffer with the first bytes."""
        self._copy(np.frombuffer(packed, BYTE), to_store=False)

    def store(self, packed: Any) -> None:
        """Stores a contiguous buffer into the first bytes, in their order."""
        self._copy(np.frombuffer(packed, BYTE), to_store=True)

    def _copy(self, packed: Array, *, to_store: bool) -> None:
        address = packed.ctypes.data
        for block in _blocks(self.layout, self._start, self._start + len(packed)):
            outer, run_bytes = block.inner_run(1)
            steps = contiguous(0, block.shape, 1).axes
            axes: list[Any] = list(zip(block.shape, block.axes, steps, strict=True))[:outer]
            end, apart, together = address + math.prod(block.shape), [block.offset], [address]
            if block.is_picked:
                _, offsets, step = axes.pop(0)
                apart, together = (offsets + block.offset).tolist(), [*range(address, end, step)]
            if to_store:
                copy_strided(apart, together, axes, run_bytes)
            else:
                axes = [(length, step, stride) for length, stride, step in axes]
                copy_strided(together, apart, axes, run_bytes)
            address = end


def _blocks(layout: Layout, start: int, stop: int) -> Iterator[Layout]:
    """The few views that together hold its elements from `start` to `stop`, in C order."""
    row = math.prod(layout.shape[1:])
    while start < stop:
        at, within = divmod(start, row)
        if within or stop - start < row:
            count = min(row - within, stop - start)
            yield from _blocks(layout.at(at), within, within + count)
        else:
            count = (stop - start) // row * row
            yield layout.at(slice(at, at + count // row))
        start += count


def _may_overlap(array: Array) -> bool:
    """False if each axis steps over all that the finer ones reach, as in any slice or transpose."""
    reach = array.itemsize
    for stride, length in sorted(zip(map(abs, array.strides), array.shape, strict=True)):
        if length > 1 and stride < reach:
            return True
        reach += stride * (length - 1)
    return False


def has_repeats(offsets: Array) -> bool:
    ordered = offsets.astype(np.uint32)  # sorts faster, and at worst sees a repeat that is none
    ordered.sort()
    return not (ordered[1:] != ordered[:-1]).all() and not np.diff(np.sort(offsets)).all()


def last_positions(offsets: Array) -> Array:
    """Where each distinct offset stands last. Of repeated writes, that one wins."""
    _, first_from_end = np.unique(offsets[::-1], return_index=True)
    return len(offsets) - 1 - first_from_end


def uncovered(starts: Array, sizes: Array) -> tuple[Array, Array, Array] | None:
    """The parts of ranges that no later range covers, or None if no two overlap.

    Returns the range that each part is of, its offset in that, and its size.
    """
    ends = starts + sizes.astype(starts.dtype)
    if (np.sort(starts)[1:] >= np.sort(ends)[:-1]).all():
        return None
    edges = np.unique(np.concatenate((starts, ends)))
    firsts, lasts = np.searchsorted(edges, starts), np.searchsorted(edges, ends)
    # For the part between each edge and the next, the last range that holds it.
    owners = np.full(len(edges), -1)
    (whole,) = np.nonzero(lasts - firsts == 1)
    np.maximum.at(owners, firsts[whole], whole)
    for cut in np.flatnonzero(lasts - firsts > 1):
        span = owners[firsts[cut] : lasts[cut]]
        np.maximum(span, cut, out=span)
    parts = np.argsort(owners, kind="stable")[np.count_nonzero(owners < 0) :]
    lengths = (edges[parts + 1] - edges[parts]).astype(sizes.dtype)
    return owners[parts], edges[parts] - starts[owners[parts]], lengths


def _normal(item: object) -> int | slice | Array | EllipsisType | None:
    if item is None or isinstance(item, slice | EllipsisType):
        return item
    if type(item) is int:
        return item
    try:
        indices = np.asarray(item)
        if indices.dtype.hasobject:
            return operator.index(item)  # type: ignore[arg-type]
    except (ValueError, TypeError):
        raise IndexError(_HOW) from None
    if indices.shape == (0,):
        return indices.astype(np.int64)
    if indices.dtype.kind not in "iu" or indices.ndim > 1:
        raise IndexError(_HOW)
    return indices if indices.ndim else int(indices)


def _check_bounds(index: int, length: int) -> None:
    if not -length <= index < length:
        raise IndexError(f"index {index} is out of bounds for an axis of {length}")


def _sliced(item: slice, length: int, axis: Axis) -> tuple[int, int, Axis]:
    """The offset of its start, its length, and its axis."""
    try:
        positions = range(length)[item]
    except TypeError:
        raise IndexError("a slice's bounds must be integers") from None
    if not isinstance(axis, int):
        return 0, len(positions), axis[item]
    stride = axis * positions.step if len(positions) > 1 else axis
    return positions[0] * axis if positions else 0, len(positions), stride


def _picked(indices: Array, length: int, axis: Axis) -> Array:
    lowest = int(indices.min()) if len(indices) else 0
    for extreme in (lowest, int(indices.max())) if len(indices) else ():
        _check_bounds(extreme, length)
    indices = indices.astype(np.int64, copy=False)
    if not isinstance(axis, int):
        return np.asarray(axis[indices])
    return np.asarray((indices % length if lowest < 0 else indices) * axis)
