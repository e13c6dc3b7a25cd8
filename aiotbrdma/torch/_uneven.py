"""Collectives in which each pair of ranks has a size of its own. Their tensors, which are on the
host, are read in their turn, and written before it ends."""

import itertools
import math
import zlib
from collections.abc import Callable, Generator, Iterable, Mapping, Sequence
from typing import TypeAlias

import numpy as np
import torch

from aiotbrdma import MismatchError
from aiotbrdma._group.collectives import NOTHING, Collective, Parts
from aiotbrdma._group.schedules import EXCHANGE, Exchange
from aiotbrdma._group.team import Team
from aiotbrdma.torch._call import Tensors, dtype_of, store, storing_into

ByRank: TypeAlias = Mapping[int, torch.Tensor]
Places: TypeAlias = tuple[tuple[int, int, int], ...]

_UNEVEN = "all_to_all(parts x "
# In the place of a shape's checksum.
_FLAT = -1


def _places(sizes: Iterable[tuple[int, int]]) -> Places:
    """Of ranks' parts that follow each other."""
    ranks, nbytes = zip(*pairs, strict=True) if (pairs := list(sizes)) else ((), ())
    return tuple(zip(ranks, itertools.accumulate(nbytes, initial=0), nbytes, strict=False))


def _places_of(tensors: ByRank) -> Places:
    return _places((rank, tensor.nbytes) for rank, tensor in tensors.items())


def _joined(tensors: Iterable[torch.Tensor]) -> torch.Tensor | np.ndarray:
    flat = [tensor.detach().reshape(-1) for tensor in tensors]
    return torch.cat(flat) if len(flat) > 1 else flat[0] if flat else NOTHING


def exchange(
    team: Team, call: str, outputs: ByRank, inputs: ByRank | torch.Tensor, shape: Sequence[int] = ()
) -> Parts:
    """A single input goes to all."""
    if isinstance(inputs, torch.Tensor):
        source, sends = _joined([inputs]), tuple((to, 0, inputs.nbytes) for to in range(team.size))
    else:
        source, sends = _joined(inputs.values()), _places_of(inputs)
    sizes = [output.numel() for output in outputs.values()]
    dtype = next((output.dtype for output in outputs.values()), None)
    out = torch.empty(sum(sizes), dtype=dtype, device="cpu")
    yield Collective(
        team, EXCHANGE, out, source, Exchange(call, (*shape,), sends, _places_of(outputs))
    )
    for output, part in zip(outputs.values(), out.split(sizes), strict=True) if sizes else ():
        store(output, part)


def _tell_each(team: Team, call: str, rows: np.ndarray) -> Generator[Collective, None, np.ndarray]:
    """Row n goes to rank n, and row n of the result comes from it."""
    places = _places((rank, row.nbytes) for rank, row in enumerate(rows))
    yield Collective(
        team, EXCHANGE, heard := np.empty_like(rows), rows, Exchange(call, (), places, places)
    )
    return heard


# ---- all_to_all ----


def _are_all_to_alls(error: MismatchError) -> bool:
    """Whether the ranks differ only in that some have uneven parts, as torch allows."""
    calls = error.calls
    is_alike = len({(call.partition("(")[0], call.partition(" x ")[2]) for call in calls}) == 1
    return is_alike and any(call.startswith(_UNEVEN) for call in calls)


def _agree(
    team: Team, outputs: Tensors, inputs: Tensors, *, by_shape: bool, is_known_uneven: bool
) -> Generator[Collective, None, tuple[set[int], set[int], MismatchError | None]]:
    """Returns the ranks that can be sent to and received from, and why one of the second cannot."""

    def form_of(tensor: torch.Tensor) -> tuple[int, int]:
        return tensor.nbytes, zlib.crc32(repr(tensor.shape).encode()) if by_shape else _FLAT

    def fits(sent: np.ndarray, room: np.ndarray) -> bool:
        return bool(sent[0] == room[0] and (sent[1] == room[1] or _FLAT in (sent[1], room[1])))

    call = f"{_UNEVEN}{dtype_of(inputs[0])})"
    ours = np.array([[*map(form_of, pair)] for pair in zip(inputs, outputs, strict=True)], np.int64)
    try:
        theirs = yield from _tell_each(team, call, ours)
    except MismatchError as error:
        if is_known_uneven or not _are_all_to_alls(error):
            raise
        theirs = yield from _tell_each(team, call, ours)
    ranks, failure = range(team.size), None
    origins = {rank for rank in ranks if fits(theirs[rank, 0], ours[rank, 1])}
    for rank in set(ranks) - origins:
        failure = MismatchError(
            f"{team.name(rank)} sent {theirs[rank, 0, 0]} bytes, and the tensor here has "
            f"{outputs[rank].nbytes} in the shape {list(outputs[rank].shape)}; give both one shape"
        )
    return {rank for rank in ranks if fits(ours[rank, 0], theirs[rank, 1])}, origins, failure


def all_to_all(team: Team, outputs: Tensors, inputs: Tensors) -> Parts:
    targets, origins, failure = yield from _agree(
        team, outputs, inputs, by_shape=True, is_known_uneven=False
    )
    chosen = {rank: outputs[rank] for rank in origins}, {rank: inputs[rank] for rank in targets}
    yield from exchange(team, "all_to_all(parts)", *chosen)
    if failure:
        raise failure


def all_to_all_single(
    team: Team,
    even: Collective | None,
    out: torch.Tensor,
    source: torch.Tensor,
    split: Callable[[], tuple[Tensors, Tensors]],
) -> Parts:
    """A rank whose own parts are even cannot know that all are, so it tries `even`, and sees."""
    if even:
        try:
            yield even
            return
        except MismatchError as error:
            if not _are_all_to_alls(error):
                raise
    outputs, inputs = split()
    targets, origins, failure = yield from _agree(
        team, outputs, inputs, by_shape=False, is_known_uneven=bool(even)
    )
    sends = tuple(place for place in _places_of(dict(enumerate(inputs))) if place[0] in targets)
    receives = tuple(place for place in _places_of(dict(enumerate(outputs))) if place[0] in origins)
    yield Collective(
        team, EXCHANGE, out, source, Exchange("all_to_all(parts)", (), sends, receives)
    )
    if failure:
        raise failure


# ---- Sparse tensors ----


def sum_sparse(team: Team, tensors: Tensors) -> Parts:
    """Each rank sends its entries to all, and adds them up in the order of the ranks."""
    first, *others = (tensor.detach() for tensor in tensors)
    own, dims = sum(others, first).coalesce(), first.sparse_dim()
    call = f"all_reduce({dims} sparse of {list(own.shape)} x {dtype_of(own)})"
    heard = yield from _tell_each(team, call, np.full((team.size, 1), len(own.values()), np.int64))
    if not all(0 <= count <= math.prod(own.shape[:dims]) for count in heard[:, 0].tolist()):
        raise ValueError(f"{call}: a rank claims more entries than the tensor has")
    indices = [own.indices().new_empty(dims, count) for count in heard[:, 0].tolist()]
    values = [own.values().new_empty(count, *own.shape[dims:]) for count in heard[:, 0].tolist()]
    for gathered, ours in ((indices, own.indices()), (values, own.values())):
        yield from exchange(team, call, dict(enumerate(gathered)), ours)
    total, *parts = (
        torch.sparse_coo_tensor(*entries, own.shape, check_invariants=True)
        for entries in zip(indices, values, strict=True)
    )
    total = sum(parts, total).coalesce()
    for tensor in tensors:
        with storing_into(tensor):
            tensor.copy_(total)
