"""A group of ranks, and its collectives as awaitables."""

from __future__ import annotations

import asyncio
import operator
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Self

from aiotbrdma._api.buffers import Buffer
from aiotbrdma._api.connection import Connection
from aiotbrdma._api.endpoint import Endpoint
from aiotbrdma._control.channels import Service
from aiotbrdma._engine import unseen
from aiotbrdma._engine.group import Neighbour
from aiotbrdma._errors import ConnectError
from aiotbrdma._group.collectives import NOTHING, Collective, checked_root
from aiotbrdma._group.joining import MAX_RANKS, Joining
from aiotbrdma._group.layout import find_layout
from aiotbrdma._group.schedules import (
    ALL_GATHER,
    ALL_REDUCE,
    ALL_TO_ALL,
    BARRIER,
    BROADCAST,
    REDUCE_SCATTER,
)
from aiotbrdma._group.team import Team

_MAX_SUBGROUPS = len(Service.GROUPS.value)


@dataclass
class _World:
    """What a group and its subgroups share. Ranks here are those of the first group."""

    endpoint: Endpoint
    joining: Joining
    neighbours: list[set[int]]
    rank: int
    # How many groups each neighbour shares with us. Both count alike, and so agree on channels.
    shared: Counter[int] = field(default_factory=Counter)

    def team_of(self, members: tuple[int, ...]) -> Team:
        graph = [
            {at for at, other in enumerate(members) if other in self.neighbours[m]} for m in members
        ]
        cabling = self.joining.cabling
        if (layout := cabling.layout_of(members) if cabling else find_layout(graph)) is None:
            raise ValueError(
                f"no line of direct connections runs through ranks {list(members)}; "
                "a group's ranks must lie in a ring or a line"
            )
        rank, neighbours = members.index(self.rank), {}
        if any(self.shared[members[at]] >= _MAX_SUBGROUPS for at in graph[rank]):
            raise ValueError(f"two ranks can share at most {_MAX_SUBGROUPS} groups; reuse some")
        for at in graph[rank]:
            peer = self.joining.connections[members[at]]._peer
            neighbours[at] = Neighbour(
                peer.channel(Service.GROUPS, self.shared[members[at]]),
                peer.channel(Service.GROUP_NOTICE, self.shared[members[at]]),
                peer.channel(Service.GROUP_PIECES, self.shared[members[at]]),
            )
            self.shared[members[at]] += 1
        return Team(self.endpoint, members, rank, layout, neighbours)


class Group:
    """Ranks that make the same collective calls in the same order. `Group.join` makes it.

    A collective starts when called, raises argument errors at the call, and returns a future. Its
    arrays are the group's until that is done. Cancelling one closes the group, at every rank.
    """

    def __init__(self, world: _World, members: tuple[int, ...], *, is_first: bool) -> None:
        self._world = world
        self._team = world.team_of(members)
        self._is_first = is_first

    @classmethod
    async def join(
        cls,
        endpoint: Endpoint,
        *,
        rank: int,
        size: int,
        rendezvous: str | None = None,
        listen: Sequence[str] | None = None,
        peers: Mapping[int, Sequence[str]] | None = None,
        timeout: float | None = 300.0,
    ) -> Self:
        """Returns when this rank is connected to all others, or to its `peers`.

        Args:
            rendezvous: where rank 0 listens for the others, such as "tcp://10.0.0.1:7470".
            listen: this rank's rails. Without it, all are found.
            peers: in the place of `rendezvous`, the rails to each neighbour.
        """
        rank, size = operator.index(rank), operator.index(size)
        if not 0 <= rank < size <= MAX_RANKS:
            raise ValueError(f"need 0 <= rank < size <= {MAX_RANKS}, not rank {rank} of {size}")
        if (rendezvous is None) == (peers is None) and (size > 1 or peers is not None):
            raise ValueError("give either `rendezvous`, which every rank reaches, or `peers`")
        if peers is not None:
            peers = {operator.index(other): _listed(urls) for other, urls in peers.items()}
            if not peers.keys() <= set(range(size)) - {rank}:
                raise ValueError(f"`peers` holds other ranks below {size}, not {sorted(peers)}")
        endpoint._table.enter_loop()
        joining = Joining(endpoint, rank, size)
        try:
            try:
                async with asyncio.timeout(timeout):
                    neighbours = await joining.join(
                        rendezvous, _listed(listen) if listen else None, peers
                    )
            except TimeoutError:
                raise ConnectError(
                    f"rank {rank} waited {timeout} s for {joining.awaited}; that is the timeout "
                    "for joining. Has every rank started, with the same rendezvous and secret?"
                ) from None
            return cls(
                _World(endpoint, joining, neighbours, rank), tuple(range(size)), is_first=True
            )
        except BaseException as error:
            await joining.close(abort=not isinstance(error, ValueError))
            raise

    @property
    def rank(self) -> int:
        return self._team.rank

    @property
    def size(self) -> int:
        return self._team.size

    def connection(self, rank: int) -> Connection:
        """The connection to a neighbour. Its channels below 32768 are free for any use."""
        if rank not in self._team.neighbours:
            raise ValueError(
                f"rank {self.rank} has no connection to rank {rank}, "
                f"only to {sorted(self._team.neighbours)}"
            )
        return self._world.joining.connections[self._team.members[rank]]

    def subgroup(self, ranks: Iterable[int]) -> Group | None:
        """These ranks, numbered in this order, on the same connections. None if we are not one.

        Only members need call it. Any two must make the subgroups that they share in one order.
        """
        self._team.engine.check_caller()
        ranks = [operator.index(rank) for rank in ranks]
        if len(set(ranks) & set(range(self.size))) != len(ranks) or not ranks:
            raise ValueError(f"a subgroup has distinct ranks below {self.size}, not {ranks}")
        if self.rank not in ranks:
            return None
        return Group(self._world, tuple(self._team.members[rank] for rank in ranks), is_first=False)

    # ---- Collectives ----

    def all_reduce(self, array: Buffer, op: str = "sum") -> asyncio.Future[None]:
        """In place. All ranks get the same bits.

        `op` may also be "avg", "min", "max", "prod", "band", "bor" or "bxor".
        """
        return Collective(self._team, ALL_REDUCE, array, array, op).start_for_program()

    def broadcast(self, array: Buffer, root: int = 0) -> asyncio.Future[None]:
        root = checked_root(self._team, root)
        return Collective(self._team, BROADCAST, array, array, root).start_for_program()

    def all_gather(self, out: Buffer, array: Buffer) -> asyncio.Future[None]:
        """`out` gets every rank's array, one after another."""
        return Collective(self._team, ALL_GATHER, out, array, None).start_for_program()

    def reduce_scatter(self, out: Buffer, array: Buffer, op: str = "sum") -> asyncio.Future[None]:
        """`out` gets this rank's part of what `all_reduce` would give. `array` stays as it is."""
        return Collective(self._team, REDUCE_SCATTER, out, array, op).start_for_program()

    def all_to_all(self, out: Buffer, array: Buffer) -> asyncio.Future[None]:
        """Part n of `array` goes to rank n, and part n of `out` comes from it."""
        return Collective(self._team, ALL_TO_ALL, out, array, None).start_for_program()

    def barrier(self) -> asyncio.Future[None]:
        return Collective(self._team, BARRIER, NOTHING, NOTHING, None).start_for_program()

    async def close(self) -> None:
        """Finishes the collectives that were started, and raises a failure that no one awaited.

        A subgroup leaves the connections open.
        """
        await self._shut(abort=False)

    async def _shut(self, *, abort: bool) -> None:
        self._team.engine.check_caller()
        try:
            await self._team.finish(abort=abort)
        except BaseException:
            abort = True
            raise
        finally:
            if abort:
                self._team.ledger.clear()
            if self._is_first:
                await self._world.joining.close(abort=abort)
        self._team.ledger.raise_first()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: Any) -> None:
        await self._shut(abort=unseen.is_failure(*exception))

    def __repr__(self) -> str:
        return f"<Group, rank {self.rank} of {self.size}>"


def _listed(urls: Sequence[str]) -> list[str]:
    return [urls] if isinstance(urls, str) else list(urls)
