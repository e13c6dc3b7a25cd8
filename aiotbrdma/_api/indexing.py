"""numpy's indexing, on memory that is only described: where each axis leads, in bytes."""

import math
import operator
from collections.abc import Sequence
from types import EllipsisType
from typing import NamedTuple, SupportsIndex, TypeAlias

import numpy as np

from aiotbrdma._api.buffers import Array

_Single: TypeAlias = SupportsIndex | slice | Sequence[int] | Array | EllipsisType | None
Index: TypeAlias = _Single | tuple[_Single, ...]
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


def last_positions(offsets: Array) -> Array:
    """Where each distinct offset stands last. Of repeated writes, that one wins."""
    _, first_from_end = np.unique(offsets[::-1], return_index=True)
    return len(offsets) - 1 - first_from_end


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
