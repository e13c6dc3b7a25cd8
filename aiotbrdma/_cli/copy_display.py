"""What `aiotbrdma cp` shows of a copy, meanwhile and at its end."""

import contextlib
from collections.abc import Sequence
from contextlib import AbstractAsyncContextManager

import click
from rich.console import Group, RenderableType
from rich.progress_bar import ProgressBar
from rich.table import Table

import aiotbrdma as rdma
from aiotbrdma._cli import display
from aiotbrdma._errors import describe
from aiotbrdma.files import Progress
from aiotbrdma.files._spreading import Destination


def _amount(progress: Progress) -> str:
    return " of ".join(map(display.size_text, (progress.done_bytes, progress.total_bytes)))


def _bar(progress: Progress, width: int) -> ProgressBar:
    return ProgressBar(progress.total_bytes or None, progress.done_bytes, width=width)


def showing_rails(
    connection: rdma.Connection, progress: Progress
) -> AbstractAsyncContextManager[None]:
    return display.watching_rails(
        connection, lambda: _amount(progress), lambda: Group(_bar(progress, 60), "")
    )


def showing(
    destinations: Sequence[Destination], *, is_list: bool
) -> AbstractAsyncContextManager[None]:
    if not is_list:
        (only,) = destinations
        if only.reaching.exception():
            return contextlib.nullcontext()
        return showing_rails(only.reaching.result()[0], only.progress)

    def state(host: Destination) -> str:
        if host.error or host.outcome is not None:
            return "failed" if host.error else "done"
        return _amount(host.progress) if host.connection else "connecting"

    def picture() -> RenderableType:
        table = Table.grid(padding=(0, 2))
        for host in destinations:
            table.add_row(host.name, _bar(host.progress, 40), state(host))
        return table

    return display.watching(
        lambda: "; ".join(f"{h.name}: {state(h)}" for h in destinations), picture
    )


def _files(count: int) -> str:
    return f"{count:,} {'file' if count == 1 else 'files'}"


def summary(progress: Progress, seconds: float) -> str:
    """Says what was copied. A file that was known by its size and time is not called verified."""
    skipped = f"{_files(progress.unchanged_files)}, {display.size_text(progress.unchanged_bytes)}"
    unchanged = f"{skipped}, unchanged by size and time"
    if progress.unchanged_files and progress.unchanged_files == progress.files:
        return f"nothing to copy: {unchanged}; --checksum compares the contents"
    nbytes = progress.done_bytes - progress.unchanged_bytes
    count, size = _files(progress.files - progress.unchanged_files), display.size_text(nbytes)
    rate = display.rate_text(progress.sent_bytes / seconds)
    text = f"copied and verified {count}, {size}, in {seconds:.2f} s: {rate}"
    if (kept := nbytes - progress.sent_bytes) > 0:
        text += f"; {display.size_text(kept)} had arrived before, or are holes"
    if progress.unchanged_files:
        text += f"; {unchanged}"
    return text


def tell_of_leftovers(progress: Progress) -> None:
    for problem in progress.problems[1:]:  # the error has the first
        click.echo(problem, err=True)
    for place in progress.abandoned:
        click.echo(f"{place} holds another copy, which is half done; repeat or delete it", err=True)


def report(destinations: Sequence[Destination], *, is_list: bool) -> bool:
    """Returns whether all have the whole copy."""
    for host in destinations:
        tell_of_leftovers(host.progress)
        prefix = f"{host.name}: " if is_list else ""
        if host.error:
            text = (
                describe(host.error)
                .removeprefix(prefix)
                .removeprefix(f"at {prefix}" if prefix else "")
            )
            click.echo(f"{prefix or 'Error: '}{text}", err=True)
        else:
            click.echo(prefix + summary(host.progress, host.seconds))
    if (failed := [host.name for host in destinations if host.error]) and is_list:
        click.echo(f"Error: the copy is not whole on {', '.join(failed)}", err=True)
    return not failed
