"""Several buffers that the engine takes as one. No Python runs for each."""

from collections.abc import Iterable, Sequence
from itertools import repeat
from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt

from aiotbrdma._engine.failures import MAPPED_FILE
from aiotbrdma._engine.native import Handle, ffi, lib, pin
from aiotbrdma._errors import AccessError

_BYTES, _POINTERS, _RUNS = map(ffi.typeof, ("char[]", "char *[]", "struct tbr_run[]"))
_AXES = ffi.typeof("struct tbr_axis[]")


class Runs(NamedTuple):
    table: Handle
    nbytes: int
    # What keeps the memory in its place.
    owners: object

    def place(self, run: int, address: int) -> None:
        """Sets a run's address, which must happen before the engine may move that run."""
        self.table[run].memory = ffi.cast("void *", address)


def runs_at(addresses: npt.NDArray[Any], sizes: npt.NDArray[Any], owners: object) -> Runs:
    """Builds a table of runs, and leaves the empty ones out."""
    table = np.empty((len(addresses), 2), np.uint64)
    table[:, 0], table[:, 1] = addresses, np.cumsum(sizes)
    table = table if sizes.all() else table[sizes > 0]
    return Runs(pin(_RUNS, table), int(table[-1, 1]) if len(table) else 0, owners)


def pin_all(buffers: Sequence[Any], *, to_store: bool = False) -> list[Handle]:
    """Pins the buffers. One that is not C-contiguous, or cannot be stored to, is a ValueError."""
    return list(map(pin, repeat(_BYTES), buffers, repeat(to_store)))


def addresses_of(pinned: list[Handle]) -> npt.NDArray[np.uint64]:
    return np.frombuffer(ffi.buffer(ffi.new(_POINTERS, pinned)), np.uint64)


def copy_strided(
    targets: Iterable[int],
    sources: Iterable[int],
    axes: Sequence[tuple[int, int, int]],
    item_bytes: int,
) -> None:
    """Copies a block from each address to another, where either may map a file.

    Each of the blocks' axes is a length, the target's stride and the source's.
    """
    table = ffi.new(_AXES, axes or [(1, 0, 0)])
    rest = repeat(table), repeat(len(table)), repeat(item_bytes)
    if not all(map(lib.tbr_copy_strided, targets, sources, *rest)):
        raise AccessError(f"the buffer's memory refused the operation; {MAPPED_FILE}")


def copy_array(target: npt.NDArray[Any], source: npt.NDArray[Any]) -> None:
    """`target[...] = source` for one shape and type, where either may map a file."""
    if not target.flags.writeable:
        raise ValueError("the buffer has become read-only")
    axes = list(zip(target.shape, target.strides, source.strides, strict=True))
    copy_strided([target.ctypes.data], [source.ctypes.data], axes, target.itemsize)
