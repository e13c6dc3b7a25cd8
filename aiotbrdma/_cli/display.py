"""Showing rails and progress: live on a terminal, and as plain lines into a pipe."""

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator, Callable, Iterable, Sequence

from rich import box
from rich.console import Console, Group, RenderableType
from rich.live import Live
from rich.table import Table

from aiotbrdma import Connection, RailStats

_REFRESH_SECONDS = 0.25
_LINE_SECONDS = 2.0


def make_console(*, stderr: bool = False) -> Console:
    """Peers choose some of what is printed, so none of it is read as markup."""
    console = Console(stderr=stderr, markup=False, highlight=False, emoji=False, soft_wrap=True)
    if not console.is_terminal:
        console.width = 200
    return console


def table(
    headings: Sequence[str], rows: Iterable[Sequence[str]], *, text: Sequence[int] = (0,)
) -> Table:
    """The columns named in `text` hold words, and the others figures."""
    result = Table(box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False)
    for column, heading in enumerate(headings):
        result.add_column(heading, justify="left" if column in text else "right", overflow="fold")
    for row in rows:
        result.add_row(*row)
    return result


def size_text(nbytes: float) -> str:
    for unit in ("B", "KiB", "MiB", "GiB"):
        if nbytes < 1024 or unit == "GiB":
            break
        nbytes /= 1024
    return f"{nbytes:.1f}".removesuffix(".0") + f" {unit}"


def rate_text(bytes_per_second: float) -> str:
    return f"{bytes_per_second * 8 / 1e9:.2f} Gbit/s"


def bytes_moved(rail: RailStats) -> int:
    return rail.bytes_sent + rail.bytes_received


@contextlib.asynccontextmanager
async def watching(
    line: Callable[[], str], picture: Callable[[], RenderableType]
) -> AsyncIterator[None]:
    """On standard error, so that it never mixes with a command's result."""
    console = make_console(stderr=True)

    async def show() -> None:
        while not console.is_terminal:
            await asyncio.sleep(_LINE_SECONDS)
            console.print(line())
        with Live(console=console, transient=True, auto_refresh=False) as live:
            while True:
                await asyncio.sleep(_REFRESH_SECONDS)
                live.update(picture(), refresh=True)

    task = asyncio.create_task(show())
    try:
        yield
    finally:
        task.cancel()
        await asyncio.wait([task])


def watching_rails(
    connection: Connection, doing: Callable[[], str], bar: Callable[[], RenderableType] = Group
) -> contextlib.AbstractAsyncContextManager[None]:
    def count() -> dict[tuple[int, str], int]:
        return {(at, rail.url): bytes_moved(rail) for at, rail in enumerate(connection.rails)}

    before, then = count(), time.monotonic()

    def rates() -> list[tuple[str, str, str]]:
        """Since the last call."""
        nonlocal before, then
        rows: list[tuple[str, str, str]] = []
        for at, rail in enumerate(connection.rails):
            moved = bytes_moved(rail) - before.get((at, rail.url), bytes_moved(rail))
            rows.append(
                (rail.url, rail.state, rate_text(max(moved, 0) / (time.monotonic() - then)))
            )
        before, then = count(), time.monotonic()
        return rows

    return watching(
        lambda: "; ".join([doing(), *(" ".join(row) for row in rates())]),
        lambda: Group(doing(), bar(), table(("rail", "state", "rate"), rates())),
    )
