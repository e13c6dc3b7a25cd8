"""Seeing a torch tensor as a numpy array. torch is never imported here.

`Tensor.numpy` forbids resizing the storage for good, and yet `share_memory_` frees the memory under
the array. So while arrays of a storage exist, its memory belongs to a keeper, and the storage only
points to it. That cannot be resized, as an exported bytearray cannot; afterwards it can again.
torch has no hooks for the rest, so the methods that would move a kept storage are wrapped.
"""

import functools
import os
import sys
import threading
import weakref
from collections import Counter
from collections.abc import Callable
from typing import Any

import numpy as np

# By torch dtype: the integers that numpy sees in its place, if it lacks it, and its name.
_stand_ins: dict[Any, tuple[Any, str | None]] = {}
# By storage.
_keepers: dict[Any, Any] = {}
_arrays: Counter[Any] = Counter()
# Those that were in use at a fork. No peer reaches the child's copies.
_inherited: set[Any] = set()
_lock = threading.RLock()
_VIEWS = (np.ndarray, memoryview)

os.register_at_fork(
    before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release
)
os.register_at_fork(after_in_child=lambda: _inherited.update(_arrays))


def array_of(tensor: Any, torch: Any) -> tuple[Any, str | None]:
    """Also returns the name of its type, if numpy lacks that."""
    if not tensor.is_cpu:
        raise TypeError(
            f"the tensor is on {tensor.device}, which only write, read, accumulate, send, "
            "recv_into and torch.distributed can reach; move it with .cpu() first"
        )
    if tensor.requires_grad:
        tensor = tensor.detach()
    if (dtype := tensor.dtype) not in _stand_ins:
        _stand_ins[dtype] = _stand_in_for(dtype, torch)
    stand_in, name = _stand_ins[dtype]
    try:
        storage = tensor.untyped_storage()
        holder = _hold(storage, torch)
        array = super(torch.Tensor, tensor.view(stand_in) if stand_in else tensor).numpy()
    except (TypeError, RuntimeError):
        holder = None
        if tensor.is_conj() or tensor.is_neg():
            cause = "the tensor is a lazy view; call .resolve_conj().resolve_neg() first"
        else:
            cause = "a sparse, quantized or sharded tensor has no plain memory; make it dense"
        raise TypeError(cause) from None
    if array.size and _extent(tensor) > storage.nbytes():
        del holder, array
        raise ValueError("the tensor's storage was freed or shrunk; resize it to hold the tensor")
    array.base.aiotbrdma_holder = holder
    return array, name


def _extent(tensor: Any) -> int:
    """How many bytes its storage must have."""
    if tensor.is_contiguous():
        return int(tensor.storage_offset() * tensor.itemsize + tensor.nbytes)
    axes = zip(tensor.shape, tensor.stride(), strict=True)
    last = tensor.storage_offset() + sum((length - 1) * stride for length, stride in axes)
    return int((last + 1) * tensor.itemsize)


def keep_memory_of(array: Any) -> Any:
    """If it is a view of a tensor, keeps that one's memory for it, and returns the storage."""
    if (torch := sys.modules.get("torch")) is None:
        return None
    owner = array.base
    while isinstance(owner, _VIEWS):
        owner = owner.obj if type(owner) is memoryview else owner.base
    if owner is None or not isinstance(owner, torch.Tensor):
        return None
    if not hasattr(owner, "aiotbrdma_holder"):
        owner.aiotbrdma_holder = _hold(owner.untyped_storage(), torch)
    return owner.untyped_storage()


def is_kept(storage: Any) -> bool:
    return storage in _arrays and storage not in _inherited


def storage_of(tensor: Any) -> Any:
    """None for what has no plain memory."""
    try:
        return tensor.untyped_storage()
    except Exception:  # each subclass has its own way to refuse
        return None


def address_of(tensor: Any, torch: Any) -> int:
    """Of a tensor that is one run of plain memory, and else 0. Nothing keeps that memory there, so
    it is for a call that is over before the tensor's owner goes on."""
    if type(tensor) is not torch.Tensor or not tensor.is_cpu or tensor.layout is not torch.strided:
        return 0
    if not tensor.is_contiguous() or tensor.is_conj() or tensor.is_neg() or tensor.is_quantized:
        return 0
    end = tensor.storage_offset() * tensor.itemsize + tensor.nbytes
    return tensor.data_ptr() if end <= tensor.untyped_storage().nbytes() else 0


def _hold(storage: Any, torch: Any) -> object:
    """The memory stays in its place for as long as the result lives."""
    holder: set[None] = set()
    with _lock:
        _guard_storages(torch)
        _inherited.discard(storage)
        _arrays[storage] += 1
        weakref.finalize(holder, _let_go, storage)
        # Other processes must go on finding shared memory to be so. `numpy` forbids resizing it.
        if storage not in _keepers and not storage.is_shared() and _can_swap(storage):
            alias = torch._C._construct_storage_from_data_pointer
            keeper = _keepers[storage] = alias(storage.data_ptr(), storage.device, storage.nbytes())
            storage._swap_data_ptr_(keeper)
    return holder


def _can_swap(storage: Any) -> bool:
    """Before torch 2.12 there is no keeper, and the ban that `numpy` sets is for good."""
    return hasattr(storage, "_swap_data_ptr_")


def resizable_afterwards(tensor: Any, torch: Any) -> Any:
    """The tensor, or where a ban would be for good, an alias that takes the ban in its place.

    FSDP frees what it has gathered by resizing it. While the alias lives, `resize_` is refused.
    """
    if _can_swap(torch.UntypedStorage) or tensor.layout is not torch.strided or not tensor.numel():
        return tensor
    if (storage := storage_of(tensor)) is None or _extent(tensor) > storage.nbytes():
        return tensor  # `array_of` refuses it
    alias = torch._C._construct_storage_from_data_pointer(
        storage.data_ptr(), storage.device, storage.nbytes()
    )
    alias.aiotbrdma_holder = _hold(storage, torch)
    place = tensor.storage_offset(), tensor.shape, tensor.stride()
    return torch.empty(0, dtype=tensor.dtype, device="cpu").set_(alias, *place)


def _let_go(storage: Any) -> None:
    with _lock:
        _arrays[storage] -= 1
        if not _arrays[storage]:
            del _arrays[storage]
            _inherited.discard(storage)
            keeper = _keepers.pop(storage, None)
            # In a forked child, torch may have moved the storage.
            if keeper is not None and storage.data_ptr() == keeper.data_ptr():
                storage._swap_data_ptr_(keeper)


def wrap(owner: Any, name: str, wrapper: Callable[..., Any]) -> None:
    """Calls of one of torch's functions go to `wrapper`, with that function put first."""
    original = getattr(owner, name)

    @functools.wraps(original)
    def call(*arguments: Any, **options: Any) -> Any:
        return wrapper(original, *arguments, **options)

    setattr(owner, name, call)


@functools.cache
def _guard_storages(torch: Any) -> None:
    wrap(torch.Tensor, "numpy", _numpy)
    wrap(torch.UntypedStorage, "_share_fd_cpu_", functools.partial(_share, "descriptor"))
    wrap(torch.UntypedStorage, "_share_filename_cpu_", functools.partial(_share, "name"))
    if not _can_swap(torch.UntypedStorage):
        wrap(torch.UntypedStorage, "resize_", _resize)
        wrap(torch.Tensor, "resize_", _resize)


def _resize(resize: Callable[..., Any], owner: Any, *arguments: Any, **options: Any) -> Any:
    if _arrays and (is_kept(owner) or is_kept(storage_of(owner))):
        raise RuntimeError("the storage is not resizable while an operation of aiotbrdma uses it")
    return resize(owner, *arguments, **options)


def _numpy(numpy: Callable[..., Any], tensor: Any, **options: Any) -> Any:
    """The ban on resizing that `numpy` sets would end with the keeper, so its array holds that."""
    with _lock:
        storage = storage_of(tensor) if _arrays else None
        holder = _hold(storage, sys.modules["torch"]) if storage in _arrays else None
        array = numpy(tensor, **options)
    if holder is not None and array.base is not None:
        array.base.aiotbrdma_holder = holder
    return array


def _share(way: str, share: Callable[..., Any], storage: Any, *arguments: Any) -> Any:
    if is_kept(storage) and way != _way_of_sharing(storage):
        raise RuntimeError(
            "cannot move a tensor to shared memory while a region or an operation of aiotbrdma, or "
            "a numpy array, uses its memory; call share_memory_() before you register or use it"
        )
    return share(storage, *arguments)


def _way_of_sharing(storage: Any) -> str | None:
    try:
        storage._get_shared_fd()
    except RuntimeError:
        return "name" if storage.is_shared() else None
    return "descriptor"


def _stand_in_for(dtype: Any, torch: Any) -> tuple[Any, str | None]:
    name = str(dtype).removeprefix("torch.")
    if name == "bool" or hasattr(np, name) or name.startswith("q"):
        return None, None
    return getattr(torch, f"uint{8 * dtype.itemsize}"), name
