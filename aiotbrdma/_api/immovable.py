"""Keeping torch from pointing a tensor away from memory that peers use.

The engine serves a region with no Python, so it cannot follow a tensor that moves. Nor can a move
be seen afterwards: a `state_dict` holds aliases, which stay behind when their model is converted.
So the calls that move a tensor are wrapped, from the first time that one is exposed.
"""

import functools
import sys
import threading
import weakref
from collections import Counter
from collections.abc import Callable
from typing import Any

from aiotbrdma._api.buffers import Array, Buffer
from aiotbrdma._api.tensors import is_kept, keep_memory_of, storage_of, wrap

# The storages that are exposed, and the ids of the tensors that were handed over.
_exposed: Counter[Any] = Counter()
_lock = threading.RLock()


def immovable(array: Array, buffer: Buffer) -> Array:
    """A view of `buffer`'s array. While it lives, no tensor can leave that memory."""
    if (storage := keep_memory_of(array)) is None:
        return array
    view = array.view()
    with _lock:
        _guard_tensors(sys.modules["torch"])
        _exposed.update((storage, id(buffer)))
    weakref.finalize(view, _release, storage, buffer)
    return view


def _release(storage: Any, buffer: Buffer) -> None:
    with _lock:
        for key in (storage, id(buffer)):
            _exposed[key] -= 1
            if not _exposed[key]:
                del _exposed[key]


def _is_exposed(tensor: Any) -> bool:
    if sys.modules["torch"].compiler.is_dynamo_compiling() or not _exposed:
        return False
    return (storage := storage_of(tensor)) in _exposed and is_kept(storage)


def _check_move(tensor: Any, place: Any) -> Any:
    """Returns `place`, if it may take the place of `tensor`."""
    if not _is_exposed(tensor):
        return place
    # A model may switch between copies that are all exposed, since those stay where they are.
    if _is_exposed(place) and (id(tensor) not in _exposed or place.data_ptr() == tensor.data_ptr()):
        return place
    raise RuntimeError(
        "cannot move a tensor that is registered with aiotbrdma, since peers would go on using its "
        "old memory; change it in place with copy_(), or close the region first and register again"
    )


@functools.cache
def _guard_tensors(torch: Any) -> None:
    wrap(torch.Tensor, "__setattr__", _set_attribute)
    wrap(torch.Tensor, "set_", _rehearse)
    wrap(torch.Tensor, "resize_", _rehearse)
    wrap(torch.utils, "swap_tensors", _swap)
    wrap(torch.nn.Module, "_apply", _convert)
    torch.nn.modules.module.register_module_parameter_registration_hook(_replace)
    torch.nn.modules.module.register_module_buffer_registration_hook(_replace)


def _set_attribute(store: Callable[..., None], tensor: Any, name: str, value: Any) -> None:
    store(tensor, name, _check_move(tensor, value) if name == "data" else value)


def _rehearse(method: Callable[..., Any], tensor: Any, /, *arguments: Any, **options: Any) -> Any:
    """On an alias, also since torch changes the shape before it finds that it cannot resize."""
    if _is_exposed(tensor):
        _check_move(tensor, method(tensor.data, *arguments, **options))
    return method(tensor, *arguments, **options)


def _swap(swap: Callable[..., None], t1: Any, t2: Any) -> None:
    swap(_check_move(t2, t1), _check_move(t1, t2))


def _convert(apply: Any, module: Any, fn: Any, *arguments: Any, **options: Any) -> Any:
    """`Module.to` and its like, which put new tensors in the place of some."""
    return apply(module, lambda tensor: _check_move(tensor, fn(tensor)), *arguments, **options)


def _replace(module: Any, name: str, tensor: Any) -> None:
    if tensor is not None:
        _check_move(getattr(module, name, None), tensor)
