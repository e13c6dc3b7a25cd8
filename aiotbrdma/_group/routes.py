"""Collectives as routes: each part of the data goes from rank to rank, and some add their own to
it. The order of additions depends on the layout alone."""

import itertools
from collections.abc import Callable, Iterator
from typing import NamedTuple, TypeAlias

from aiotbrdma._group.layout import Layout

# Parts begin at multiples of this within their chunk, which every element's size divides.
_GRAIN = 64


class Route(NamedTuple):
    # With only one, it is a copy within that rank.
    ranks: list[int]
    nbytes: int
    # Where the part lies in each rank's source, and where it belongs in `out`.
    source_start: int
    out_start: int
    # Whether it belongs in the `out` of the ranks on the way, and not only in the last one's.
    stays: bool = False
    # How many of the ranks after the first add their own part to it.
    additions: int = 0
    # Of two that bring sums to one place, the second adds to what the first has left there.
    is_second_half: bool = False


# From the layout, the size of the array or of one rank's chunk, and the root.
Router: TypeAlias = Callable[[Layout, int, int], Iterator[Route]]


def _parts(start: int, nbytes: int, count: int) -> list[tuple[int, int]]:
    edges = [nbytes * at // count // _GRAIN * _GRAIN for at in range(count)] + [nbytes]
    return [(start + low, high - low) for low, high in itertools.pairwise(edges)]


def _summing(ranks: list[int], part: tuple[int, int], additions: int) -> Route:
    return Route(ranks, part[1], part[0], part[0], True, additions)


def all_reduce(layout: Layout, nbytes: int, _: int) -> Iterator[Route]:
    """Half of the array goes each way: once round to be summed, and on to be handed out. Two ranks
    would move no fewer bytes that way, so they exchange their arrays."""
    hops = len(layout.order) - 1
    for way, half in zip((1, -1), _parts(0, nbytes, 2), strict=True):
        there = list(layout.order[::way])
        if hops == 1:
            yield _summing(there, (0, nbytes), hops)
        elif layout.is_ring:
            for rank, part in zip(layout.order, _parts(*half, hops + 1), strict=True):
                yield _summing(layout.walk(rank, way, 2 * hops), part, hops)
        elif hops:
            yield _summing(there + there[-2::-1], half, hops)


def _spreading(layout: Layout, nbytes: int, root: int) -> list[tuple[list[int], int, int]]:
    """The ways from the root to all others, each with the start and size of its part."""
    if layout.is_ring:
        halves = zip((1, -1), _parts(0, nbytes, 2), strict=True)
        return [(layout.walk(root, way, len(layout.order) - 1), *half) for way, half in halves]
    return [(path, 0, nbytes) for path in layout.paths_from(root)]


def broadcast(layout: Layout, nbytes: int, root: int) -> Iterator[Route]:
    for ranks, start, length in _spreading(layout, nbytes, root):
        yield Route(ranks, length, start, start, True)


def all_gather(layout: Layout, chunk: int, _: int) -> Iterator[Route]:
    for rank in layout.order:
        yield Route([rank], chunk, 0, rank * chunk)
        for ranks, start, length in _spreading(layout, chunk, rank):
            yield Route(ranks, length, start, rank * chunk + start, True)


def reduce_scatter(layout: Layout, chunk: int, _: int) -> Iterator[Route]:
    """A broadcast, backwards. Within a line a rank gets sums from both sides, the nearer first."""
    for rank in layout.order:
        ways = sorted(_spreading(layout, chunk, rank), key=lambda way: len(way[0]))
        is_between = len(ways) == 2 and not layout.is_ring
        for at, (ranks, start, length) in enumerate(ways or [([rank], 0, chunk)]):
            is_second = is_between and at == 1
            yield Route(
                ranks[::-1], length, rank * chunk + start, start, False, len(ranks) - 1, is_second
            )


def all_to_all(layout: Layout, chunk: int, _: int) -> Iterator[Route]:
    for origin in layout.order:
        yield Route([origin], chunk, origin * chunk, origin * chunk)
        for path in layout.paths_from(origin):
            for end in range(len(path), 1, -1):
                yield Route(path[:end], chunk, path[end - 1] * chunk, origin * chunk)
