"""What a collective knows of its elements, and the arithmetic that a rank does by itself."""

import functools
from typing import Any, NamedTuple

import numpy as np

from aiotbrdma._api.buffers import Array
from aiotbrdma._api.remote import accumulate_command

_OPERATORS = ("sum", "avg", "min", "max", "prod")
_OF_TRUTH_VALUES = {"sum": "max", "max": "max", "prod": "min", "min": "min"}


class Reduction(NamedTuple):
    # Of the engine's accumulate.
    command: int
    # If the sum is to be averaged, the dtype that it is divided as; uint16 stands for bfloat16.
    averaged: np.dtype[Any] | None


@functools.cache
def reduction_of(op: str, dtype: np.dtype[Any], foreign: str | None) -> Reduction:
    if op not in _OPERATORS:
        raise ValueError(f"op is one of {', '.join(_OPERATORS)}; not {op!r}")
    if dtype.kind == "c" and op in ("sum", "avg") and dtype.isnative:
        dtype = np.dtype(f"f{dtype.itemsize // 2}")
    if op == "avg" and dtype.kind != "f" and not foreign:
        raise TypeError(f"the average of {dtype} is no {dtype}; use op='sum', or floats")
    if op == "avg":
        return Reduction(accumulate_command("sum", dtype, foreign), dtype)
    if dtype.kind == "b":
        op, dtype = _OF_TRUTH_VALUES[op], np.dtype(np.uint8)
    return Reduction(accumulate_command(op, dtype, foreign), None)


def divide(memory: Array, dtype: np.dtype[Any], divisor: int) -> None:
    numbers = memory.view(dtype)
    with np.errstate(all="ignore"):
        if dtype.kind == "f":
            numbers /= divisor
            return
        bits = numbers.astype(np.uint32) << 16
        wide = bits.view(np.float32)
        wide /= divisor
        numbers[:] = (bits + (0x7FFF + (bits >> 16 & 1))) >> 16  # to the nearest even
