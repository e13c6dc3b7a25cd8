"""Seeing what users hand us (arrays, tensors, bytes) as numpy arrays, without a copy."""

import contextlib
import math
import mmap
import sys
from collections.abc import Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import numpy.typing as npt

from aiotbrdma._api import tensors
from aiotbrdma._engine.native import Handle, pin, shareable_memory

Array: TypeAlias = npt.NDArray[Any]
# Anything with the buffer protocol, or with DLPack on the CPU.
Buffer: TypeAlias = Any

BYTE = np.dtype(np.uint8)
_NUMPY_TYPES = (np.ndarray, np.generic)
_VIEWS = (np.ndarray, memoryview)
_HUGE_PAGE = 2 << 20


class Elements(NamedTuple):
    array: Array
    # The name of a type that numpy lacks. The array then holds unsigned integers of its size.
    foreign: str | None = None


def elements_of(buffer: Buffer) -> Elements:
    if isinstance(buffer, _NUMPY_TYPES):
        return _from_numpy(buffer)
    if type(buffer) is Elements:
        return buffer
    torch = sys.modules.get("torch")
    if torch and isinstance(buffer, torch.Tensor):
        return Elements(*tensors.array_of(buffer, torch))
    try:
        view = memoryview(buffer)
    except TypeError:
        return _from_dlpack(buffer)
    if view.format == "c" and view.c_contiguous:
        view = view.cast("B")
    return _from_numpy(np.asarray(view))


def _from_numpy(buffer: Array | np.generic) -> Elements:
    array = np.asarray(buffer)
    if isinstance(buffer, np.generic):
        array.flags.writeable = False  # a copy: what is stored there would be lost
    refuse_objects(array.dtype)
    if array.dtype.isbuiltin == 2 and array.itemsize in (1, 2, 4, 8):  # ml_dtypes and its like
        return Elements(array.view(f"u{array.itemsize}"), array.dtype.name)
    return Elements(array)


def _from_dlpack(buffer: Buffer) -> Elements:
    if not hasattr(buffer, "__dlpack__"):
        raise TypeError(
            f"expected a buffer (a numpy array, bytes, a memoryview, a tensor), "
            f"not {type(buffer).__name__}"
        )
    try:
        return Elements(np.from_dlpack(buffer))
    except (BufferError, RuntimeError) as error:
        raise TypeError(f"cannot use this {type(buffer).__name__} in place: {error}") from None


def refuse_objects(dtype: np.dtype[Any]) -> None:
    if dtype.hasobject:
        raise TypeError(
            f"dtype {dtype} holds pointers, which mean nothing to a peer; "
            "convert it to numbers or bytes"
        )


def check_writable(array: Array) -> None:
    if not array.flags.writeable:
        raise ValueError("the buffer is read-only; use a bytearray or a writable array")


def in_c_order(array: Array) -> Array:
    return array if array.flags.c_contiguous else array.copy(order="C")


def bytes_of(array: Array) -> Array:
    """A C-contiguous array's memory."""
    return array.reshape(-1).view(BYTE) if array.nbytes else np.empty(0, BYTE)


def pin_source(buffer: Buffer) -> Handle:
    return pin(in_c_order(elements_of(buffer).array))


def maps_a_file(array: Array) -> bool:
    """Whether it lies in an mmap or a shared tensor, whose file may have no room for a store."""
    owner: Any = array.base
    while isinstance(owner, _VIEWS):
        owner = owner.obj if type(owner) is memoryview else owner.base
    if isinstance(owner, mmap.mmap):
        return type(owner) is not _PrivateMemory
    return owner is not None and hasattr(owner, "is_shared") and bool(owner.is_shared())


class _PrivateMemory(mmap.mmap):
    pass


def allocate(shape: int | Sequence[int], dtype: npt.DTypeLike) -> Array:
    """An array that shm peers can map; or else on huge pages, which the kernel pins faster."""
    layout = np.broadcast_to(np.empty((), BYTE), shape)
    dtype = np.dtype(dtype)
    refuse_objects(dtype)
    nbytes = math.prod(layout.shape) * dtype.itemsize
    if nbytes < _HUGE_PAGE:
        return np.empty(layout.shape, dtype)
    if (shareable := shareable_memory(nbytes)) is not None:
        return np.ndarray(layout.shape, dtype, shareable)
    try:
        memory = _PrivateMemory(-1, nbytes + 2 * _HUGE_PAGE, flags=mmap.MAP_PRIVATE)
    except OSError:
        raise MemoryError(f"cannot allocate {nbytes} bytes") from None
    with contextlib.suppress(OSError):  # a kernel without huge pages
        memory.madvise(mmap.MADV_HUGEPAGE)
    start = -np.frombuffer(memory, BYTE, 1).ctypes.data % _HUGE_PAGE
    return np.ndarray(layout.shape, dtype, memory, start)
