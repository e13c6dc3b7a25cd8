"""Several buffers that the engine takes as one. No Python runs for each."""

from collections.abc import Sequence
from itertools import repeat
from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt

from aiotbrdma._engine.native import Handle, ffi, pin

_BYTES, _POINTERS, _RUNS = map(ffi.typeof, ("char[]", "char *[]", "struct tbr_run[]"))


class Runs(NamedTuple):
    table: Handle
    nbytes: int
    # What keeps the memory in its place.
    owners: object


def runs_at(addresses: npt.NDArray[Any], sizes: npt.NDArray[Any], owners: object) -> Runs:
    """Those that are empty are left out."""
    table = np.empty((len(addresses), 2), np.uint64)
    table[:, 0], table[:, 1] = addresses, np.cumsum(sizes)
    table = table if sizes.all() else table[sizes > 0]
    return Runs(pin(_RUNS, table), int(table[-1, 1]) if len(table) else 0, owners)


def pin_all(buffers: Sequence[Any], *, to_store: bool = False) -> list[Handle]:
    """Raises ValueError for an array that is not C-contiguous, or cannot be stored to."""
    return list(map(pin, repeat(_BYTES), buffers, repeat(to_store)))


def addresses_of(pinned: list[Handle]) -> npt.NDArray[np.uint64]:
    return np.frombuffer(ffi.buffer(ffi.new(_POINTERS, pinned)), np.uint64)


def runs_of(buffers: Sequence[Any]) -> Runs:
    pinned = pin_all(buffers)
    return runs_at(addresses_of(pinned), np.fromiter(map(len, pinned), np.int64), pinned)
