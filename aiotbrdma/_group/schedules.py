"""From a collective's arguments to its schedule. All that depends on their types and sizes is
checked here, once."""

from dataclasses import dataclass
from typing import Any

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
# A barrier that stands for another call, which its detail spells out.
LABEL = Kind("label")

# A dtype, and the name of the type that it stands in for.
ElementType = tuple[np.dtype[Any], str | None]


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


def _is_small(team: Team, kind: Kind, nbytes: int) -> bool:
    if team.size == 2 or (team.layout.is_mesh and kind is ALL_TO_ALL):
        return nbytes <= (_LEAST_SMALL if kind.scatters else _TINY_BYTES)
    return team.size > 1 and nbytes <= max(_SMALL_BYTES // (team.size - 1), _LEAST_SMALL)


def schedule_for(
    team: Team,
    kind: Kind,
    detail: Any,
    dtype: np.dtype[Any],
    foreign: str | None,
    count: int,
    out_dtype: np.dtype[Any],
    out_foreign: str | None,
    out_count: int,
) -> Handle:
    """`detail` is the operator of a reduction, or the root of a broadcast."""
    dtype, foreign = _checked_type(dtype, foreign)
    out_dtype, out_foreign = _checked_type(out_dtype, out_foreign)
    if (out_dtype, out_foreign) != (dtype, foreign):
        raise TypeError(
            f"{kind.name}: out holds {out_foreign or out_dtype} and the array "
            f"{foreign or dtype}; convert one of them"
        )
    _check_out(kind, team.size, count, out_count)
    reduction, averages = reduction_of(detail, dtype, foreign) if kind.reduces else (0, False)
    root = detail if kind is BROADCAST else -1
    arguments = [f"{count} x {foreign or dtype}"] * (kind is not BARRIER)
    arguments += [detail] if kind.reduces else [f"root={root}"] * (kind is BROADCAST)
    call = f"{kind.name}({', '.join(arguments)})"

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
        label=label_of(detail if kind is LABEL else call, team.members),
        reduction=reduction,
        teller=root,
        is_eager=team.layout.is_mesh,
        told_bytes=told_bytes,
        source_bytes=nbytes,
        out_bytes=out_count * dtype.itemsize,
        scratch_bytes=steps.scratch_bytes,
        source_within=0 if is_in_place else team.rank * chunk if kind is ALL_GATHER else -1,
    )


def _piece_of(nbytes: int) -> int:
    return min(max(nbytes // 4 // _LEAST_PIECE, 1) * _LEAST_PIECE, PIECE_BYTES)
