"""Large collectives as routes: each segment of the data goes from rank to rank, and is written or
accumulated into each one's working array. The order of additions depends on the layout alone."""

import functools
import itertools
from collections import Counter
from collections.abc import Callable, Iterator
from typing import NamedTuple, TypeAlias

from aiotbrdma._group.layout import Layout

_LEAST_SEGMENT = 1 << 20
_MOST_SEGMENTS = 128
# Pieces begin at multiples of this within their chunk, which every element's size divides.
_GRAIN = 64


class Route(NamedTuple):
    nbytes: int
    # Each rank on the way, and where the bytes lie there: at the first, in its source array.
    stops: list[tuple[int, int]]
    # How many of the first hops accumulate.
    additions: int = 0


class Hop(NamedTuple):
    number: int
    to: int
    source_start: int
    target_start: int
    nbytes: int
    adds: bool


class Plan(NamedTuple):
    """One rank's part in all routes."""

    starts: list[Hop]
    # By the number of the hop that arrives.
    onward: dict[int, Hop]
    arrivals: Counter[int]
    # The spans of the working array that are added to, and so must hold this rank's data first.
    summed: list[tuple[int, int]]
    working_bytes: int
    partners: set[int]


# From the layout, the size of the array or of one rank's chunk, and the root.
Router: TypeAlias = Callable[[Layout, int, int], Iterator[Route]]


def _pieces(start: int, nbytes: int, count: int) -> list[tuple[int, int]]:
    edges = [nbytes * at // count // _GRAIN * _GRAIN for at in range(count)] + [nbytes]
    return [(start + low, high - low) for low, high in itertools.pairwise(edges)]


def _along(ranks: list[int], piece: tuple[int, int], additions: int = 0) -> Route:
    return Route(piece[1], [(rank, piece[0]) for rank in ranks], additions)


def all_reduce(layout: Layout, nbytes: int, _: int) -> Iterator[Route]:
    """Half of the array goes each way: once round to be summed, and on to be handed out."""
    hops = len(layout.order) - 1
    for way, half in zip((1, -1), _pieces(0, nbytes, 2), strict=True):
        if layout.is_ring:
            for rank, piece in zip(layout.order, _pieces(*half, hops + 1), strict=True):
                yield _along(layout.walk(rank, way, 2 * hops), piece, hops)
        else:
            there = list(layout.order[::way])
            yield _along(there + there[-2::-1], half, hops)


def broadcast(layout: Layout, nbytes: int, root: int, start: int = 0) -> Iterator[Route]:
    for way, half in zip((1, -1), _pieces(start, nbytes, 2), strict=True):
        if layout.is_ring:
            yield _along(layout.walk(root, way, len(layout.order) - 1), half)
        else:
            yield _along(layout.walk(root, way, layout.reach(root, way)), (start, nbytes))


def all_gather(layout: Layout, chunk: int, _: int) -> Iterator[Route]:
    for rank in layout.order:
        yield from broadcast(layout, chunk, rank, rank * chunk)


def reduce_scatter(layout: Layout, chunk: int, _: int) -> Iterator[Route]:
    """A broadcast, backwards. Within a line a rank gets sums from both sides, in either order, so
    the second lands beyond the chunks, for the rank itself to add."""
    for rank in layout.order:
        is_between = not layout.is_ring and rank in layout.order[1:-1]
        for side, route in enumerate(broadcast(layout, chunk, rank, rank * chunk)):
            stops = route.stops[::-1]
            if is_between and side:
                yield Route(chunk, [*stops[:-1], (rank, len(layout.order) * chunk)], len(stops) - 2)
            else:
                yield Route(route.nbytes, stops, len(stops) - 1)


def all_to_all(layout: Layout, chunk: int, _: int) -> Iterator[Route]:
    """What only passes through a rank rests beyond its chunks."""
    spare = {rank: itertools.count(len(layout.order) * chunk, chunk) for rank in layout.order}
    for origin in layout.order:
        for path in layout.paths_from(origin):
            for end in range(len(path) - 1, 0, -1):
                rests = [(rank, next(spare[rank])) for rank in path[1:end]]
                yield Route(
                    chunk, [(origin, path[end] * chunk), *rests, (path[end], origin * chunk)]
                )


def _segments(routes: list[Route]) -> Iterator[Route]:
    """The routes take turns, so that every link has work from the start."""
    longest = max(route.nbytes for route in routes)
    # The more hops, the more segments it takes to keep all of them busy.
    count = min(max(len(route.stops) - 1 for route in routes) ** 2, _MOST_SEGMENTS)
    size = max(_LEAST_SEGMENT, (longest // count // _GRAIN + 1) * _GRAIN)
    for skip in range(0, longest, size):
        for nbytes, stops, additions in routes:
            if skip < nbytes:
                moved = [(rank, start + skip) for rank, start in stops]
                yield Route(min(size, nbytes - skip), moved, additions)


@functools.lru_cache(maxsize=128)
def plan_for(router: Router, layout: Layout, rank: int, nbytes: int, root: int) -> Plan:
    starts, onward, summed, working_bytes = [], {}, [], 0
    arrivals: Counter[int] = Counter()
    numbers = itertools.count()
    for route in _segments(list(router(layout, nbytes, root))):
        for at, ((source, source_start), (to, start)) in enumerate(itertools.pairwise(route.stops)):
            hop = Hop(next(numbers), to, source_start, start, route.nbytes, at < route.additions)
            if source == rank and at == 0:
                starts.append(hop)
            elif source == rank:
                onward[hop.number - 1] = hop
            elif to == rank:
                arrivals[source] += 1
                summed += [(start, start + route.nbytes)] * hop.adds
                working_bytes = max(working_bytes, start + route.nbytes)
    partners = {*arrivals, *(hop.to for hop in (*starts, *onward.values()))}
    return Plan(starts, onward, arrivals, summed, working_bytes, partners)
