"""Seeing a torch tensor as a numpy array. torch is never imported here.

`Tensor.numpy` forbids resizing the storage for good, and yet `share_memory_` frees the memory under
the array. So while arrays of a storage exist, its memory belongs to a keeper, and the storage only
points to it. That cannot be resized, as an exported bytearray cannot; afterwards it can again.
"""

import threading
import weakref
from collections import Counter
from typing import Any

import numpy as np

from aiotbrdma._engine.native import memory_at

# By torch dtype: the integers that numpy sees in its place, if it lacks it, and its name.
_stand_ins: dict[Any, tuple[Any, str | None]] = {}
# By storage.
_keepers: dict[Any, Any] = {}
_arrays: Counter[Any] = Counter()
_lock = threading.RLock()
# By torch dtype, as `array_of` has found them: numpy's dtype, and the name.
_types: dict[Any, tuple[np.dtype[Any], str | None]] = {}
_LARGEST_COPIED = 64 << 10


def array_of(tensor: Any, torch: Any) -> tuple[Any, str | None]:
    """Also returns the name of its type, if numpy lacks that."""
    if not tensor.is_cpu:
        raise TypeError(f"the tensor is on {tensor.device}; move it with .cpu() first")
    if tensor.requires_grad:
        tensor = tensor.detach()
    if (dtype := tensor.dtype) not in _stand_ins:
        _stand_ins[dtype] = _stand_in_for(dtype, torch)
    stand_in, name = _stand_ins[dtype]
    try:
        storage = tensor.untyped_storage()
        # Other processes must go on finding shared memory to be so, and torch moves it no more.
        is_shared, holder = storage.is_shared(), _hold(storage, torch)
        array = (tensor.view(stand_in) if stand_in else tensor).numpy()
    except (TypeError, RuntimeError):
        holder = None
        if tensor.is_conj() or tensor.is_neg():
            cause = "the tensor is a lazy view; call .resolve_conj().resolve_neg() first"
        else:
            cause = "a sparse, quantized or sharded tensor has no plain memory; make it dense"
        raise TypeError(cause) from None
    if not is_shared:
        array.base.aiotbrdma_holder = holder
    if not tensor.is_quantized:
        _types[dtype] = array.dtype, name
    return array, name


def copy_of_small(tensor: Any, torch: Any) -> tuple[Any, str | None] | None:
    """As `array_of`, but flat; if copying there and back costs less than keeping the memory."""
    known = _types.get(tensor.dtype)
    is_plain = known and type(tensor) is torch.Tensor and tensor.layout is torch.strided
    if not (is_plain and tensor.is_cpu and 0 < (nbytes := tensor.nbytes) <= _LARGEST_COPIED):
        return None
    if not tensor.is_contiguous() or tensor.is_conj() or tensor.is_neg():
        return None
    if not (address := tensor.data_ptr()):  # its storage was freed
        return None
    assert known
    return np.frombuffer(bytearray(memory_at(address, nbytes)), known[0]), known[1]


def copy_back(tensor: Any, array: Any) -> None:
    if not (address := tensor.data_ptr()) or not tensor.is_contiguous():
        raise RuntimeError("the tensor was changed while a collective used it")
    memory_at(address, tensor.nbytes)[:] = array.data.cast("B")


def _hold(storage: Any, torch: Any) -> object:
    """The keeper has the memory for as long as the result lives."""
    holder: set[None] = set()
    with _lock:
        _arrays[storage] += 1
        weakref.finalize(holder, _let_go, storage)
        if storage not in _keepers:
            alias = torch._C._construct_storage_from_data_pointer
            keeper = _keepers[storage] = alias(storage.data_ptr(), storage.device, storage.nbytes())
            storage._swap_data_ptr_(keeper)
    return holder


def _let_go(storage: Any) -> None:
    with _lock:
        _arrays[storage] -= 1
        if not _arrays[storage]:
            if storage.data_ptr() == _keepers[storage].data_ptr():  # or else torch has moved it
                storage._swap_data_ptr_(_keepers[storage])
            del _arrays[storage], _keepers[storage]


def _stand_in_for(dtype: Any, torch: Any) -> tuple[Any, str | None]:
    name = str(dtype).removeprefix("torch.")
    if name == "bool" or hasattr(np, name) or name.startswith("q"):
        return None, None
    return getattr(torch, f"uint{8 * dtype.itemsize}"), name
