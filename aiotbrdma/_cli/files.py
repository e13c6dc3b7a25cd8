"""`aiotbrdma serve`, `cp` and `ls`."""

import contextlib
import os
import re
import time
from collections.abc import AsyncIterator, Sequence
from contextlib import AbstractAsyncContextManager
from pathlib import Path
from typing import NamedTuple

import click
from rich.console import Group, RenderableType
from rich.progress_bar import ProgressBar

import aiotbrdma as rdma
from aiotbrdma import _settings, files
from aiotbrdma._api.endpoint import parts_of
from aiotbrdma._cli import display
from aiotbrdma._cli.options import encrypt_option
from aiotbrdma._cli.signals import run_until_stopped
from aiotbrdma._errors import printable
from aiotbrdma.files._calls import listing

# As for scp, a colon before any slash names a host.
_REMOTE = re.compile(r"(?P<host>\[[^\]/]+\]|[^/:]+):(?P<path>.*)", re.DOTALL)
_PORT = click.IntRange(0, 65535)


@click.command()
@click.argument(
    "directory", metavar="DIR", type=click.Path(exists=True, file_okay=False, path_type=Path)
)
@click.option(
    "--listen", "urls", metavar="URL", multiple=True, help="A rail. Without any, all are offered."
)
@click.option("--port", type=_PORT, help="Offer all rails at this port, not at 7471.")
@click.option("--writable", is_flag=True, help="Let peers copy into DIR, and replace its files.")
@click.option(
    "--follow-links",
    is_flag=True,
    help="Let peers read what links in DIR lead to, even outside it.",
)
@encrypt_option
def serve(
    directory: Path,
    urls: tuple[str, ...],
    port: int | None,
    writable: bool,
    follow_links: bool,
    encrypt: bool,
) -> None:
    """Let `aiotbrdma cp` reach the files in DIR, on every host that has the secret."""

    async def run() -> None:
        async with rdma.Endpoint(encrypt=encrypt) as endpoint:
            listener = await endpoint.listen(*urls, port=port)
            if _settings.secret() and not all(url.startswith("shm:") for url in listener.urls):
                # Or else a bad one would show only when a client comes.
                parts_of(endpoint)[0].identity.secret.value()
            how = "writable" if writable else "read-only"
            click.echo(
                f"serving {click.format_filename(directory)}, {how}, on {' '.join(listener.urls)}"
            )
            await files.serve(listener, directory, writable=writable, follow_links=follow_links)

    run_until_stopped(run())


_rail_option = click.option(
    "--rail",
    "urls",
    metavar="URL",
    multiple=True,
    help="A rail to the host. Without any, all are found.",
)
_port_option = click.option("--port", type=_PORT, help="Where the host serves, if not at 7471.")


class _Remote(NamedTuple):
    host: str
    path: str

    def rails(self, urls: Sequence[str], port: int | None) -> Sequence[str]:
        return urls or [self.host + (f":{port}" if port else "")]


def _remote(text: str) -> _Remote | None:
    """Forms that scp or rsync know, and that would mean something else here, get the right one."""
    if not (match := _REMOTE.fullmatch(text)):
        return None
    host, path = match["host"], match["path"]
    if path.startswith("//"):
        advice = "write HOST:PATH, such as box2:models/gpt2, and give URLs with --rail"
    elif "@" in host:
        advice = f"the secret stands for a user, so write {host.rpartition('@')[2]}:{path}"
    elif port := re.match(r"([0-9]+):(.*)", path, re.DOTALL):
        advice = f"write --port {port[1]} {host}:{port[2]}; or if that is a name, {host}:./{path}"
    elif path.partition("/")[0] == "~":
        advice = (
            f"PATH is relative to the directory that is served. If that is ~, write "
            f"{host}:{path[2:]}; `aiotbrdma ls {host}:` shows what is there"
        )
    else:
        return _Remote(host, path)
    raise click.UsageError(f"{printable(text)}: {advice}")


@contextlib.asynccontextmanager
async def _connected(
    remote: _Remote, urls: Sequence[str], port: int | None, encrypt: bool
) -> AsyncIterator[rdma.Connection]:
    async with rdma.Endpoint(encrypt=encrypt) as endpoint:
        try:
            connection = await endpoint.connect(*remote.rails(urls, port))
        except rdma.ConnectError as error:
            if port or not (number := re.match("[0-9]{2,5}(?=/|$)", remote.path)):
                raise
            raise rdma.ConnectError(f"{error} For a port, write --port {number[0]}") from None
        yield connection


@click.command()
@click.argument("sources", metavar="SOURCE...", nargs=-1)
@click.argument("destination", metavar="DEST")
@click.option("--links", is_flag=True, help="Links that stay inside a tree arrive as links.")
@click.option("-r", "-R", "--recursive", is_flag=True, expose_value=False, help="Always so.")
@_rail_option
@_port_option
@encrypt_option
def cp(
    sources: tuple[str, ...],
    destination: str,
    links: bool,
    urls: tuple[str, ...],
    port: int | None,
    encrypt: bool,
) -> None:
    """Copy files or trees from or to a host that runs `aiotbrdma serve DIR`.

    Either the sources or DEST are HOST:PATH, with PATH relative to DIR. Paths mean what they do to
    `cp -r`. Only what differs is sent, and the same command resumes a copy that was interrupted.

    \b
    aiotbrdma cp box2:models/gpt2 .
    aiotbrdma cp 'box2:run/*.pt' checkpoints/
    aiotbrdma cp checkpoint.pt config.json box2:
    """
    if not sources:
        raise click.UsageError("a destination is missing; write . for the current directory")
    far, near = [_remote(source) for source in sources], _remote(destination)
    if {end and end.host for end in far} != ({None} if near else {far[0].host if far[0] else ""}):
        raise click.UsageError(
            "exactly one of SOURCE and DEST is HOST:PATH, such as box2:models/gpt2, and all "
            "sources are on one host. Write ./ before a local name that has a colon."
        )
    if near and len(sources) == 1:
        os.stat(sources[0])  # fails now, and not after the wait for the host
    progress = files.Progress()

    async def copy() -> float:
        remote = near or next(filter(None, far))
        async with _connected(remote, urls, port, encrypt) as connection:
            began = time.perf_counter()
            async with _showing(connection, progress):
                if near:
                    await files.push(connection, sources, near.path, links=links, progress=progress)
                else:
                    paths = [end.path for end in far if end]
                    await files.pull(connection, paths, destination, links=links, progress=progress)
            return time.perf_counter() - began

    try:
        seconds = run_until_stopped(copy())
    finally:
        for problem in progress.problems[1:]:  # the error has the first
            click.echo(problem, err=True)
    kept = progress.done_bytes - progress.sent_bytes
    click.echo(
        f"copied and verified {progress.files:,} file{'s' * (progress.files != 1)}, "
        f"{display.size_text(progress.done_bytes)}, in {seconds:.2f} s: "
        f"{display.rate_text(progress.sent_bytes / seconds)}"
        + f"; {display.size_text(kept)} had arrived before, or are holes"
        * bool(kept),
        err=not near and _is_standard_output(destination),
    )


def _is_standard_output(path: str) -> bool:
    with contextlib.suppress(OSError):
        return os.path.samestat(os.stat(path), os.fstat(1))
    return False


def _showing(
    connection: rdma.Connection, progress: files.Progress
) -> AbstractAsyncContextManager[None]:
    def doing() -> str:
        return " of ".join(map(display.size_text, (progress.done_bytes, progress.total_bytes)))

    def bar() -> RenderableType:
        return Group(ProgressBar(progress.total_bytes or None, progress.done_bytes, width=60), "")

    return display.watching_rails(connection, doing, bar)


@click.command()
@click.argument("place", metavar="HOST:[PATH]")
@_rail_option
@_port_option
@encrypt_option
def ls(place: str, urls: tuple[str, ...], port: int | None, encrypt: bool) -> None:
    """List the sizes, times and names of what a host serves. PATH may be a pattern."""
    if not (remote := _remote(place)):
        raise click.UsageError(f"write HOST: or HOST:PATH, such as {printable(place)}:")

    async def show() -> None:
        async with _connected(remote, urls, port, encrypt) as connection:
            async for name, size, mtime, link in listing(connection, remote.path):
                when = time.strftime("%Y-%m-%d %H:%M", time.localtime(mtime))
                shown = display.size_text(size) if size >= 0 else "-"
                click.echo(f"{shown:>10}  {when}  {name}" + f" -> {link}" * bool(link))

    run_until_stopped(show())
