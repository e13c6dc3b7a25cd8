"""One rank's place in a group, and failing together.

Every collective begins with each rank telling all others a label of what it was called with. So all
ranks see a mismatch alike. A rank that cannot go on tells its neighbours why, and they pass it on.
"""

import asyncio
import weakref
from collections.abc import Mapping
from typing import Any

from aiotbrdma._api.endpoint import Endpoint, parts_of
from aiotbrdma._engine.group import EngineGroup, Neighbour, Outcome, news_of
from aiotbrdma._engine.native import Handle, pin
from aiotbrdma._engine.operation import Operation
from aiotbrdma._engine.turn import Line
from aiotbrdma._errors import ConnectionClosedError, MismatchError, PeerLostError, printable
from aiotbrdma._group.labels import are_of_one_group, call_of
from aiotbrdma._group.layout import Layout, relays_at

_LOST, _LEFT = b"!", b"-"
_GOODBYE_SECONDS = 2.0


class Team:
    def __init__(
        self,
        endpoint: Endpoint,
        members: tuple[int, ...],
        rank: int,
        layout: Layout,
        neighbours: Mapping[int, Neighbour],
    ) -> None:
        """`members` are the ranks in the first group."""
        self.members, self.rank, self.layout, self.neighbours = members, rank, layout, neighbours
        self.size = len(members)
        self.positions = {rank: at for at, rank in enumerate(neighbours)}
        self._table = parts_of(endpoint)[0]
        self.line, self.engine = Line(), self._table.engine
        self.schedules: dict[tuple[Any, ...], Handle] = {}
        self.group: EngineGroup | None = None
        self.failure: Exception | None = None
        self._goodbyes: list[Operation] | None = None
        for neighbour in neighbours.values():
            neighbour.news_channel.is_quiet = True

    def name(self, rank: int) -> str:
        first = self.members[rank]
        return f"rank {rank}" if first == rank else f"rank {first} (rank {rank} of this subgroup)"

    def open(self) -> EngineGroup:
        """For the collective whose turn it is. A group that runs none costs the engine nothing."""
        if not self.group and not self.failure:
            self.engine.check_fork()
            at, told = self.positions, {path[1] for path in self.layout.paths_from(self.rank)}
            relays = [
                (at[source], origin, -1 if onward is None else at[onward])
                for source, origin, onward in relays_at(self.layout, self.rank)
            ]
            neighbours = [(neighbour, rank in told) for rank, neighbour in self.neighbours.items()]
            try:
                group = EngineGroup(self.engine, self.rank, self.size, neighbours, relays)
            except LookupError as gone:
                raise self._blame(gone.args[0], 0) from None
            weakref.finalize(self, group.release).atexit = False
            self.group = group
        if self.failure:
            raise self.failure.with_traceback(None)
        assert self.group
        return self.group

    # ---- Why a collective did not finish ----

    def error_of(self, outcome: int) -> Exception:
        self.engine.check_fork()
        report = self.group.report() if self.group else None
        if report and outcome == Outcome.MISMATCHED:
            return self._mismatch(report.labels)
        if self.failure:
            return self.failure.with_traceback(None)
        if not report or outcome == Outcome.STOPPED or self._table.is_closing:
            return ConnectionClosedError(f"{self.name(self.rank)} has closed its endpoint")
        if outcome == Outcome.HEARD_NEWS:
            text = printable(report.news[1:].decode(errors="replace"), 512)
            return (PeerLostError if report.news[:1] == _LOST else ConnectionClosedError)(text)
        if report.neighbour < 0:
            return MemoryError("out of memory for a collective")
        return self._blame(report.neighbour, report.status)

    def _blame(self, position: int, status: int) -> Exception:
        rank, neighbour = list(self.neighbours.items())[position]
        session = neighbour.channel.session
        error = session.failure(status)
        if isinstance(error, ConnectionClosedError):
            return ConnectionClosedError(f"{self.name(rank)} has left the group: {error}")
        if isinstance(error, PeerLostError):
            fate = "cannot be reached" if session.cut else "is gone"
            return PeerLostError(f"{self.name(rank)} {fate}: {error}")
        return error

    def _mismatch(self, labels: list[bytes]) -> MismatchError:
        usual = max(labels, key=labels.count)
        odd = next(rank for rank, other in enumerate(labels) if other != usual)
        calls = [call_of(label) for label in labels]
        where = " on another subgroup" * (not are_of_one_group(labels[odd], usual))
        error = MismatchError(
            f"{self.name(odd)} called {calls[odd]}{where}, but {self.name(labels.index(usual))} "
            f"called {calls[labels.index(usual)]}; all ranks must make the same calls in the same "
            "order"
        )
        error.calls = calls
        return error

    # ---- Failing ----

    def stop(self, cause: BaseException) -> None:
        """On any thread. No collective works here afterwards, and none touches its arrays."""
        if not self.failure and isinstance(cause, PeerLostError | ConnectionClosedError):
            self.failure = cause
        elif not self.failure:
            gave_up = isinstance(cause, asyncio.CancelledError | KeyboardInterrupt | TimeoutError)
            how = "gave up" if gave_up else f"failed in ({cause!r})"
            self.failure = ConnectionClosedError(
                f"the group is closed, since {self.name(self.rank)} {how} a collective"
            )
        if self.group:
            self.group.stop()

    def fail(self, cause: BaseException) -> None:
        """On the loop. No collective works at any other rank either."""
        self.stop(cause)
        if self._goodbyes is None:
            kind = _LOST if isinstance(self.failure, PeerLostError) else _LEFT
            finished = self.group.finished if self.group else 0
            news = pin(news_of(finished, kind + str(self.failure).encode()))
            self._goodbyes = [to.news_channel.send(news) for to in self.neighbours.values()]

    async def fail_and_say_so(self, cause: BaseException) -> None:
        """If the process exited before the news had left, the others would blame this rank."""
        self.fail(cause)
        if goodbyes := self._goodbyes:
            self._goodbyes = []
            await asyncio.wait(goodbyes, timeout=_GOODBYE_SECONDS)
        if self.group:
            self.group.release()
