"""What a collective's operator means for each type of element."""

from typing import Any

import numpy as np

from aiotbrdma._api.remote import accumulate_command
from aiotbrdma._engine.native import BITWISE_REDUCTIONS, REDUCTION_SHIFT

_OPERATORS = ("sum", "avg", "min", "max", "prod", *BITWISE_REDUCTIONS)
_OF_TRUTH_VALUES = {"sum": "max", "max": "max", "prod": "min", "min": "min"}


def reduction_of(op: str, dtype: np.dtype[Any], foreign: str | None) -> tuple[int, bool]:
    """The engine's reduction, and whether its result is then divided by the number of ranks."""
    if op not in _OPERATORS:
        raise ValueError(f"op is one of {', '.join(_OPERATORS)}; not {op!r}")
    if op in BITWISE_REDUCTIONS:
        if dtype.kind not in "biu" or foreign:
            raise TypeError(f"{op} works on integers and bool, not on {foreign or dtype}")
        return BITWISE_REDUCTIONS[op], False
    if dtype.kind == "c" and op in ("sum", "avg") and dtype.isnative:
        dtype = np.dtype(f"f{dtype.itemsize // 2}")
    if op == "avg" and dtype.kind != "f" and not foreign:
        raise TypeError(f"the average of {dtype} is no {dtype}; use op='sum', or floats")
    if dtype.kind == "b":
        op, dtype = _OF_TRUTH_VALUES[op], np.dtype(np.uint8)
    command = accumulate_command("sum" if op == "avg" else op, dtype, foreign)
    return command >> REDUCTION_SHIFT, op == "avg"
