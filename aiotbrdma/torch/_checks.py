"""What gloo refuses at the call. The errors begin as its own do."""

import functools
import operator
from collections.abc import Sequence
from typing import TypeVar

import torch

from aiotbrdma.torch._call import Tensors, dtype_of

_Item = TypeVar("_Item")


def counted(items: Sequence[_Item], count: int, what: str) -> list[_Item]:
    if len(items) != count:
        raise ValueError(f"invalid list: it has {len(items)} {what}, and needs {count}")
    return list(items)


def single(tensors: Tensors | torch.Tensor) -> torch.Tensor:
    if isinstance(tensors, torch.Tensor):
        return tensors
    if len(tensors) != 1:
        raise ValueError(f"requires a single-element tensor list, not {len(tensors)} tensors")
    return tensors[0]


def common_dtype(tensors: Tensors, layout: torch.layout = torch.strided) -> str:
    if not tensors:
        raise ValueError("requires non-empty tensor list")
    if odd := [tensor.layout for tensor in tensors if tensor.layout is not layout]:
        raise TypeError(f"invalid tensor layout: {odd[0]}; make the tensors dense")
    if len({tensor.dtype for tensor in tensors}) != 1:
        names = " and ".join(sorted(set(map(dtype_of, tensors))))
        raise TypeError(f"invalid tensor type: the tensors hold {names}; convert them to one dtype")
    return dtype_of(tensors[0])


def have_one_shape(tensors: Tensors) -> bool:
    return len({tensor.shape for tensor in tensors}) == 1


def shapes_of(tensors: Tensors) -> str:
    return ", ".join(str(list(tensor.shape)) for tensor in tensors)


def check_alike(tensors: Tensors, layout: torch.layout = torch.strided) -> None:
    common_dtype(tensors, layout)
    if not have_one_shape(tensors):
        raise ValueError(f"invalid tensor size: the shapes {shapes_of(tensors)} must be the same")


def check_whole(whole: torch.Tensor, part: torch.Tensor, size: int) -> None:
    """It must hold a part for each rank, one after another along the first axis."""
    if not part.dim() or whole.shape != (size * part.shape[0], *part.shape[1:]):
        raise ValueError(
            f"invalid tensor size: {list(whole.shape)} is not {size} times {list(part.shape)} "
            "along the first axis; reshape the tensors, or flatten both"
        )


@functools.cache
def check_sparse_sum(dtype: torch.dtype) -> None:
    """torch raises if it cannot add such tensors. Later that would close the group."""
    one = torch.ones(1, dtype=dtype, device="cpu").to_sparse()
    one.add(one)


def root_tensor(tensors: Tensors, options: object) -> torch.Tensor:
    if not 0 <= (index := getattr(options, "rootTensor", 0)) < len(tensors):
        raise ValueError(f"invalid root tensor: {index}, of {len(tensors)} tensors")
    return tensors[index]


def tag(given: int) -> int:
    if not 0 <= (number := operator.index(given)) < 2**31:
        raise TypeError(f"Tag must be nonnegative and below 2**31; not {given!r}")
    return number
