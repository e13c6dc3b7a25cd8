"""One rank's part in a collective, as the steps that the engine takes."""

from collections import defaultdict, deque
from collections.abc import Mapping, Sequence

from aiotbrdma._engine.group import OUT, PIECE, PIECE_BYTES, SCRATCH, SOURCE, TOLD, Step
from aiotbrdma._group.routes import Route

# About how many pieces a rank sends on one hop of all routes, before it turns to the next hop. So
# many rest in its scratch buffer, if they only pass through.
_PIECES_IN_A_BAND = 32


def _is_direct(route: Route, hop: int, nbytes: int) -> bool:
    """A direct piece must wait for the labels, which takes longer than copying a small one."""
    return hop >= route.additions and nbytes > PIECE_BYTES // 2


class Steps:
    """All ranks list their steps in one common order, so none ever waits for a later one."""

    def __init__(self, rank: int, size: int, averages: bool, is_in_place: bool) -> None:
        self.sends: list[Step] = []
        self.stores: list[Step] = []
        self.scratch_bytes = 0
        self._rank, self._size, self._averages = rank, size, averages
        self._source = OUT if is_in_place else SOURCE
        # By place: how many sends had been listed when it was last sent, and stores when stored.
        self._sent: dict[int, int] = {}
        self._stored: dict[int, int] = {}
        self._spare: deque[int] = deque()

    def _terms(self, first: int, second: int) -> tuple[int, int]:
        return (first, second) if self._averages else (0, 0)

    # ---- From what came with the labels ----

    def _told_by(self, rank: int, told_bytes: int) -> int:
        return self._source if rank == self._rank else TOLD + rank * told_bytes

    def copy_told(self, ranks: Sequence[int], told_bytes: int, start: int, nbytes: int) -> None:
        for at, rank in enumerate(ranks):
            part = self._told_by(rank, told_bytes) + start
            self.stores.append(Step(part, 0, OUT + at * nbytes, nbytes))

    def reduce_told(self, told_bytes: int, start: int, nbytes: int) -> None:
        """In the order of the ranks."""
        total, *parts = (self._told_by(rank, told_bytes) + start for rank in range(self._size))
        partial = parts[0] if self._rank == 0 else total
        for terms, part in enumerate(parts, 1):
            target = partial if terms < len(parts) else OUT
            self.stores.append(Step(total, part, target, nbytes, 0, -1, *self._terms(terms, 1)))
            total = target

    # ---- Along routes ----

    def follow(self, routes: Sequence[Route], neighbours: Mapping[int, int], piece: int) -> None:
        """Routes are cut into pieces. A band of them takes all its hops before the next starts."""
        leaving, arriving = defaultdict(list), defaultdict(list)
        for number, route in enumerate(routes):
            for stop in (at for at, rank in enumerate(route.ranks) if rank == self._rank):
                if stop + 1 < len(route.ranks):
                    leaving[stop].append((number, route, neighbours[route.ranks[stop + 1]]))
                if stop or len(route.ranks) == 1:
                    origin = neighbours[route.ranks[stop - 1]] if stop else -1
                    arriving[max(stop - 1, 0)].append((number, route, origin))
        longest = max((route.nbytes for route in routes), default=0)
        band = piece * max(_PIECES_IN_A_BAND // max(len(routes) // self._size, 2), 1)
        resting: dict[tuple[int, int], int] = {}
        for band_start in range(0, longest, band):
            for hop in sorted({*leaving, *arriving}):
                for skip in range(band_start, min(band_start + band, longest), piece):
                    vacated = []
                    for number, route, to in leaving[hop]:
                        if (nbytes := min(piece, route.nbytes - skip)) > 0:
                            start = self._source + route.source_start + skip
                            place = resting.pop((number, skip)) if hop else start
                            self._send(place, nbytes, to, _is_direct(route, hop, nbytes))
                            if SCRATCH <= place < TOLD:
                                vacated.append(place)
                    for number, route, origin in arriving[hop]:
                        if (nbytes := min(piece, route.nbytes - skip)) > 0:
                            resting[number, skip] = self._store(route, hop, skip, nbytes, origin)
                    self._spare += vacated

    def _send(self, place: int, nbytes: int, to: int, is_direct: bool) -> None:
        after = self._stored.get(place, 0)
        self.sends.append(Step(place, 0, 0, nbytes, after, to, is_direct=is_direct))
        self._sent[place] = len(self.sends)

    def _store(self, route: Route, hop: int, skip: int, nbytes: int, origin: int) -> int:
        is_last, own = hop + 2 >= len(route.ranks), self._source + route.source_start + skip
        target = OUT + route.out_start + skip if route.stays or is_last else self._scratch()
        terms = 0, 0
        if origin < 0:
            operands = own, 0
        elif hop < route.additions:
            own_terms = 1
            if route.is_second_half and is_last:
                own, own_terms = target, self._size - (hop + 1)
            operands, terms = (own, PIECE), self._terms(own_terms, hop + 1)
            # The lower rank's comes first, so two that exchange get the same bits.
            if self._rank > route.ranks[hop]:
                operands, terms = operands[::-1], terms[::-1]
        else:
            operands = PIECE, 0
        after, is_direct = self._sent.get(target, 0), origin >= 0 and _is_direct(route, hop, nbytes)
        self.stores.append(Step(*operands, target, nbytes, after, origin, *terms, is_direct))
        self._stored[target] = len(self.stores)
        return target

    def _scratch(self) -> int:
        """A place that was vacated only just now would have to wait for its send's answer."""
        if self._spare and self.scratch_bytes >= _PIECES_IN_A_BAND * PIECE_BYTES:
            return self._spare.popleft()
        self.scratch_bytes += PIECE_BYTES
        return SCRATCH + self.scratch_bytes - PIECE_BYTES
