"""Seeing what users hand us (arrays, tensors, bytes) as numpy arrays, without a copy."""

import contextlib
import ctypes
import functools
import math
import mmap
import sys
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol, TypeAlias

import numpy as np
import numpy.typing as npt

from aiotbrdma._api import tensors
from aiotbrdma._engine.native import shareable_memory
from aiotbrdma._engine.runs import copy_array


class SupportsBuffer(Protocol):
    def __buffer__(self, flags: int, /) -> memoryview: ...


class SupportsDLPack(Protocol):
    @property
    def __dlpack__(self) -> Callable[..., object]: ...


Array: TypeAlias = npt.NDArray[Any]
# Anything with the buffer protocol, or with DLPack on the CPU.
Buffer: TypeAlias = SupportsBuffer | SupportsDLPack | np.generic
# One buffer, or a list or tuple of them that goes as one.
Message: TypeAlias = Buffer | Sequence[Buffer]

BYTE = np.dtype(np.uint8)
_NUMPY_TYPES = (np.ndarray, np.generic)
_HUGE_PAGE = 2 << 20
EXPANDED = "the buffer is expanded, so its elements share memory; use a copy of it"

# From dlpack.h: by their codes and bits, the types that numpy lacks and ml_dtypes has.
_FLOAT8S = "e3m4", "e4m3", "e4m3b11fnuz", "e4m3fn", "e4m3fnuz", "e5m2", "e5m2fnuz", "e8m0fnu"
_DLPACK_TYPES = {(4, 16): "bfloat16"} | {
    (code, 8): f"float8_{name}" for code, name in enumerate(_FLOAT8S, 7)
}
_DLPACK_UNSIGNED = 1
# Where each kind of capsule has its tensor's code and bits.
_DLPACK_TYPE_OFFSETS = {b"dltensor": 20, b"dltensor_versioned": 52}
_capsule_name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(
    ("PyCapsule_GetName", ctypes.pythonapi)
)
_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class Elements(NamedTuple):
    array: Array
    # The name of a type that numpy lacks. The array then holds unsigned integers of its size.
    foreign: str | None = None


def elements_of(buffer: Any) -> Elements:
    if isinstance(buffer, _NUMPY_TYPES):
        return _from_numpy(buffer)
    if type(buffer) is Elements:
        return buffer
    torch = sys.modules.get("torch")
    if torch and isinstance(buffer, torch.Tensor):
        return Elements(*tensors.array_of(buffer, torch))
    try:
        view = memoryview(buffer)
    except (TypeError, ValueError, BufferError) as error:
        # The buffer protocol has no letter for bfloat16, so one that has both may refuse it.
        if not isinstance(error, TypeError) and not hasattr(buffer, "__dlpack__"):
            raise
        return _from_dlpack(buffer)
    if view.format == "c" and view.c_contiguous:
        view = view.cast("B")
    return _from_numpy(np.asarray(view))


def _from_numpy(buffer: Array | np.generic) -> Elements:
    array = np.asarray(buffer)
    if isinstance(buffer, np.generic):
        array.flags.writeable = False  # a copy: what is stored there would be lost
    refuse_objects(array.dtype)
    if array.base is not None:
        tensors.keep_memory_of(array)
    if array.dtype.isbuiltin == 2 and array.itemsize in (1, 2, 4, 8):  # ml_dtypes and its like
        return Elements(array.view(f"u{array.itemsize}"), array.dtype.name)
    return Elements(array)


@functools.lru_cache
def _foreign_dtype(name: str, stand_in: np.dtype[Any]) -> np.dtype[Any]:
    import ml_dtypes  # only now, since few programs need it

    kind = getattr(ml_dtypes, name, None)
    if isinstance(kind, type) and issubclass(kind, np.generic):
        dtype = np.dtype(kind)
        if dtype.itemsize == stand_in.itemsize and stand_in.isnative:
            return dtype
    return np.dtype((np.void, stand_in.itemsize))


def true_dtype(dtype: np.dtype[Any], foreign: str | None) -> np.dtype[Any]:
    """What users see in place of a stand-in: the type of ml_dtypes, or else opaque bytes."""
    return _foreign_dtype(foreign, dtype) if foreign else dtype


def as_numbers(elements: Elements) -> Array:
    array, foreign = elements
    return array.view(true_dtype(array.dtype, foreign)) if foreign else array


class _Relabelled:
    """Passes a DLPack export on to numpy, as unsigned integers if numpy lacks its type."""

    foreign: str | None = None

    def __init__(self, exporter: Any) -> None:
        self._exporter = exporter

    def __dlpack__(self, **options: Any) -> Any:
        capsule = self._exporter.__dlpack__(**options)
        if offset := _DLPACK_TYPE_OFFSETS.get(name := _capsule_name(capsule)):
            # What a capsule describes is its consumer's alone, so it may be changed.
            label = (ctypes.c_uint8 * 2).from_address(_capsule_pointer(capsule, name) + offset)
            self.foreign = _DLPACK_TYPES.get((label[0], label[1]))
            if self.foreign:
                label[0] = _DLPACK_UNSIGNED
        return capsule


def _from_dlpack(buffer: object) -> Elements:
    if not hasattr(buffer, "__dlpack__"):
        raise TypeError(
            f"expected a buffer (a numpy array, bytes, a memoryview, a tensor), "
            f"not {type(buffer).__name__}"
        )
    try:
        return Elements(np.from_dlpack(export := _Relabelled(buffer)), export.foreign)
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
    if array.flags.c_contiguous:
        return array
    copy_array(packed := np.empty(array.shape, array.dtype), array)
    return packed


def stage_for(target: Array) -> Array:
    """A new array that takes a read in place of `target`, and is then copied there."""
    axes = zip(target.shape, target.strides, strict=True)
    if target.size and any(length > 1 and not stride for length, stride in axes):
        raise ValueError(EXPANDED)
    return np.empty(target.shape, target.dtype)


def bytes_of(array: Array) -> Array:
    """A C-contiguous array's memory."""
    return array.reshape(-1).view(BYTE) if array.nbytes else np.empty(0, BYTE)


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
        memory = mmap.mmap(-1, nbytes + 2 * _HUGE_PAGE, flags=mmap.MAP_PRIVATE)
    except OSError:
        raise MemoryError(f"cannot allocate {nbytes} bytes") from None
    with contextlib.suppress(OSError):  # a kernel without huge pages
        memory.madvise(mmap.MADV_HUGEPAGE)
    start = -np.frombuffer(memory, BYTE, 1).ctypes.data % _HUGE_PAGE
    return np.ndarray(layout.shape, dtype, memory, start)
