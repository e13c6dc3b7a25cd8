"""From a collective's arguments to its schedule. All that depends on their types and sizes is
checked here, once."""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from aiotbrdma._api.buffers import elements_of
from aiotbrdma._engine.group import PIECE_BYTES, schedule_of
from aiotbrdma._engine.native import Handle
from aiotbrdma._group import routes
from aiotbrdma._group.labels import label_of
from aiotbrdma._group.numbers import reduction_of
from aiotbrdma._group.steps import Steps
from aiotbrdma._group.team import Team

# What one rank receives from all others together, if the data travels with the labels.
_SMALL_BYTES = 128 << 10
_LEAST_SMALL = 1024
# The same where pieces need no further round either, and only cost a message more.
_TINY_BYTES = 16 << 10
_LEAST_PIECE = 128 << 10


@dataclass(frozen=True, eq=False)
class Kind:
    name: str
    router: routes.Router | None = None
    # Whether `out` holds a chunk from each rank, and whether `source` holds one for each.
    gathers: bool = False
    scatters: bool = False
    reduces: bool = False


ALL_REDUCE = Kind("all_reduce", routes.all_reduce, reduces=True)
BROADCAST = Kind("broadcast", routes.broadcast)
ALL_GATHER = Kind("all_gather", routes.all_gather, gathers=True)
REDUCE_SCATTER = Kind("reduce_scatter", routes.reduce_scatter, scatters=True, reduces=True)
ALL_TO_ALL = Kind("all_to_all", routes.all_to_all, gathers=True, scatters=True)
BARRIER = Kind("barrier")
# Its detail is an Exchange.
EXCHANGE = Kind("exchange")


class Exchange(NamedTuple):
    """Bytes that go straight from rank to rank. The caller sees that each pair agrees on a size."""

    # What all ranks must agree on. A flat shape agrees with any.
    call: str
    shape: tuple[int, ...]
    # Each has the other rank, a start in `source` or `out`, and a size.
    sends: tuple[tuple[int, int, int], ...]
    receives: tuple[tuple[int, int, int], ...]


# A dtype, and the name of the type that it stands in for.
ElementType = tuple[np.dtype[Any], str | None]
Shape = tuple[int, ...]


def _checked_type(dtype: np.dtype[Any], foreign: str | None) -> ElementType:
    sample, name = elements_of(np.empty(0, dtype))
    return sample.dtype, foreign or name


def _check_out(kind: Kind, size: int, count: int, out_count: int) -> None:
    if kind.scatters and count % size:
        raise ValueError(f"{kind.name}: {count} elements do not divide among {size} ranks")
    wanted = count * (size if kind.gathers else 1) // (size if kind.scatters else 1)
    if out_count != wanted:
        raise ValueError(
            f"{kind.name}: with {size} ranks and {count} elements in the array, "
            f"out needs {wanted} and not {out_count}"
        )


def _part_of(shape: Shape, parts: int) -> str:
    """The shape of each part along the first axis, without the axes of 1. Empty if it is flat."""
    if len(shape) < 2 or not math.prod(shape):
        return ""
    first, *others = [length for length in shape if length != 1] or [1]
    if first % parts:
        return f"{(first, *others)} in {parts} parts"
    return str(tuple(others if first == parts else [first // parts, *others]))


def _checked_shape(kind: Kind, size: int, shape: Shape, out_shape: Shape) -> str:
    """That of what one rank gives another. The same elements in other axes would be scrambled."""
    part = _part_of(shape, size if kind.scatters else 1)
    out_part = _part_of(out_shape, size if kind.gathers else 1)
    if part and out_part and part != out_part:
        raise ValueError(
            f"{kind.name}: with {size} ranks, out of shape {out_shape} does not fit an array of "
            f"shape {shape}; the ranks' parts lie along the first axis, so reshape or flatten one"
        )
    return part or out_part


def _is_small(team: Team, kind: Kind, nbytes: int) -> bool:
    if team.size == 2 or (team.layout.is_mesh and kind is ALL_TO_ALL):
        return nbytes <= (_LEAST_SMALL if kind.scatters else _TINY_BYTES)
    return team.size > 1 and nbytes <= max(_SMALL_BYTES // (team.size - 1), _LEAST_SMALL)


def schedule_for(
    team: Team,
    kind: Kind,
    detail: Any,
    purpose: str,
    dtype: np.dtype[Any],
    foreign: str | None,
    shape: Shape,
    out_dtype: np.dtype[Any],
    out_foreign: str | None,
    out_shape: Shape,
) -> Handle:
    """`detail` is the operator of a reduction, or the root of a broadcast. The ranks must also
    agree on the `purpose`, if the collective stands for another call."""
    count, out_count = math.prod(shape), math.prod(out_shape)
    if kind is EXCHANGE:
        return _exchange(team, detail, count * dtype.itemsize, out_count * out_dtype.itemsize)
    dtype, foreign = _checked_type(dtype, foreign)
    out_dtype, out_foreign = _checked_type(out_dtype, out_foreign)
    if (out_dtype, out_foreign) != (dtype, foreign):
        raise TypeError(
            f"{kind.name}: out holds {out_foreign or out_dtype} and the array "
            f"{foreign or dtype}; convert one of them"
        )
    _check_out(kind, team.size, count, out_count)
    part = _checked_shape(kind, team.size, shape, out_shape)
    reduction, averages = reduction_of(detail, dtype, foreign) if kind.reduces else (0, False)
    root = detail if kind is BROADCAST else -1
    arguments = [] if kind is BARRIER else [f"{count} x {foreign or dtype}"]
    if kind.reduces:
        arguments.append(detail)
    elif kind is BROADCAST:
        arguments.append(f"root={root}")
    call = f"{kind.name}({', '.join(arguments)}){purpose and f' for {purpose}'}"

    nbytes, is_in_place = count * dtype.itemsize, not (kind.gathers or kind.scatters)
    chunk = nbytes // team.size if kind.scatters else nbytes
    start = team.rank * chunk if kind.scatters else 0
    told_bytes = nbytes if _is_small(team, kind, nbytes) else 0
    steps = Steps(team.rank, team.size, averages, is_in_place)
    if told_bytes and kind.reduces:
        steps.reduce_told(told_bytes, start, chunk)
    elif told_bytes:
        steps.copy_told(range(team.size) if root < 0 else [root], told_bytes, start, chunk)
    elif kind.router:
        # Where the data flows one way, smaller pieces let the receiver start sooner.
        piece = _piece_of(nbytes) if kind is BROADCAST else PIECE_BYTES
        steps.follow(list(kind.router(team.layout, chunk, root)), team.positions, piece)
    return schedule_of(
        steps.sends,
        steps.stores,
        label=label_of(call, team.members, part),
        reduction=reduction,
        teller=root,
        is_eager=team.layout.is_mesh,
        told_bytes=told_bytes,
        source_bytes=nbytes,
        out_bytes=out_count * dtype.itemsize,
        scratch_bytes=steps.scratch_bytes,
        source_within=0 if is_in_place else team.rank * chunk if kind is ALL_GATHER else -1,
    )


def _exchange(team: Team, exchange: Exchange, nbytes: int, out_bytes: int) -> Handle:
    """Each rank knows only its own routes. Sorted, they are part of one common order."""
    here, sends, receives = team.rank, exchange.sends, exchange.receives
    for parts, room in ((sends, nbytes), (receives, out_bytes)):
        if any(not 0 <= start <= start + size <= room for _, start, size in parts):
            raise ValueError(f"{exchange.call}: the parts do not lie within the tensor")
    ways = [routes.Route([here, to], size, start, 0) for to, start, size in sends if to != here]
    for origin, start, size in receives:
        own_start = sum(start for to, start, _ in sends if to == origin == here)
        ranks = [here] if origin == here else [origin, here]
        ways.append(routes.Route(ranks, size, own_start, start))
    steps = Steps(here, team.size, averages=False, is_in_place=False)
    steps.follow(sorted(ways), team.positions, PIECE_BYTES)
    return schedule_of(
        steps.sends,
        steps.stores,
        label=label_of(exchange.call, team.members, _part_of(exchange.shape, 1)),
        teller=-1,
        is_eager=team.layout.is_mesh,
        source_bytes=nbytes,
        out_bytes=out_bytes,
        source_within=-1,
    )


def _piece_of(nbytes: int) -> int:
    return min(max(nbytes // 4 // _LEAST_PIECE, 1) * _LEAST_PIECE, PIECE_BYTES)
