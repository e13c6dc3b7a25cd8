"""`aiotbrdma cp` and `ls`."""

import asyncio
import contextlib
import os
import re
import sys
import time
from collections.abc import AsyncIterator, Iterator, Sequence
from typing import NamedTuple

import click

# Before numpy loads. Its threads would spin for a tenth of a second each, and no copy uses them.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")

import aiotbrdma as rdma
from aiotbrdma import files
from aiotbrdma._cli import copy_display, display
from aiotbrdma._cli.copy_hosts import Hosts, Options, Reached
from aiotbrdma._cli.options import encrypt_option
from aiotbrdma._cli.signals import run_until_stopped
from aiotbrdma._errors import printable
from aiotbrdma._run import host_list
from aiotbrdma._tasks import cancel_and_wait
from aiotbrdma.files import _hub
from aiotbrdma.files._calls import listing
from aiotbrdma.files._paths import Scope, Selection, select
from aiotbrdma.files._sending import Sender
from aiotbrdma.files._spreading import Destination, Spread

# As for scp, a colon before any slash names a host.
_REMOTE = re.compile(r"(?P<host>\[[^\]/]+\]|[^/:]+):(?P<path>.*)", re.DOTALL)

_rail_option = click.option(
    "--rail",
    "urls",
    metavar="URL",
    multiple=True,
    help="A rail to a host that serves. Without any, all are found.",
)
_port_option = click.option(
    "--port", type=click.IntRange(0, 65535), help="Where the host serves, if not at 7471."
)
_rsh_option = click.option(
    "--rsh", default="ssh", metavar="COMMAND", help="The remote shell, where nothing serves."
)


class _Remote(NamedTuple):
    host: str
    path: str

    @property
    def is_list(self) -> bool:
        return self.host == "all" or "," in self.host


def _remote(text: str) -> _Remote | None:
    """Forms that scp or rsync know, and that would mean something else here, get the right one."""
    if not (match := _REMOTE.fullmatch(text)):
        return None
    host, path = match["host"], match["path"]
    if path.startswith("//"):
        advice = "write HOST:PATH, such as box2:models/gpt2, and give URLs with --rail"
    elif port := re.match(r"([0-9]+):(.*)", path, re.DOTALL):
        advice = f"write --port {port[1]} {host}:{port[2]}; or if that is a name, {host}:./{path}"
    else:
        return _Remote(host, path)
    raise click.UsageError(f"{printable(text)}: {advice}")


async def _reach(hosts: Hosts, target: host_list.Target, paths: Sequence[str]) -> Reached:
    host = target.name
    try:
        reached = await hosts.reach(target)
    except rdma.ConnectError as error:
        if number := re.match("[0-9]{2,5}(?=/|$)", paths[0]):
            raise rdma.ConnectError(f"{error} For a port, write --port {number[0]}") from None
        raise
    for path in paths if reached.cache is None else ():
        if path.partition("/")[0] == "~":
            raise ValueError(
                f"{host} serves a directory, to which PATH is relative. If that is ~, write "
                f"{host}:{path[2:]}; `aiotbrdma ls {host}:` shows what is there"
            )
    return reached


async def _connect(hosts: Hosts, host: str, paths: Sequence[str]) -> rdma.Connection:
    return (await _reach(hosts, await host_list.find(host), paths)).connection


@click.command()
@click.argument("sources", metavar="SOURCE...", nargs=-1)
@click.argument("destination", metavar="DEST")
@click.option("--links", is_flag=True, help="Links that stay inside a tree arrive as links.")
@click.option("--follow-links", is_flag=True, help="Also send what links lead to outside the tree.")
@click.option("-c", "--checksum", is_flag=True, help="Compare contents, not sizes and times.")
@click.option("-r", "-R", "--recursive", is_flag=True, expose_value=False, help="Always so.")
@_rail_option
@_port_option
@_rsh_option
@encrypt_option
def cp(
    sources: tuple[str, ...],
    destination: str,
    links: bool,
    follow_links: bool,
    checksum: bool,
    urls: tuple[str, ...],
    port: int | None,
    rsh: str,
) -> None:
    """Copy files, trees or a Hugging Face model, from one host to any others.

    PATH in HOST:PATH is relative to the directory that the host serves. Where nothing serves, ssh
    is used, and it is relative to the home. Paths mean what they do to `cp -r`. Only what differs
    is sent, and the same command resumes a copy that was interrupted.

    \b
    aiotbrdma cp models/gpt2 all:models/
    aiotbrdma cp Qwen/Qwen3-8B b,c:          from Hugging Face's cache into theirs
    aiotbrdma cp 'b:run/*.pt' checkpoints/
    aiotbrdma cp b:step-1.pt c:
    """
    if not sources:
        raise click.UsageError("a destination is missing; write . for the current directory")
    far, near = [_remote(source) for source in sources], _remote(destination)
    origin, paths = far[0], [end.path for end in far if end]
    if origin and origin.is_list:
        raise click.UsageError(
            f"{printable(origin.host)}: names several hosts, whose copies would land in one place. "
            "Since all sources are on one host, copy from each in turn, as "
            f"HOST:{printable(origin.path)}"
        )
    if len({end and end.host for end in far}) > 1 or not (origin or near):
        raise click.UsageError(
            "SOURCE or DEST is HOST:PATH, such as box2:models/gpt2, and all sources are on one "
            "host. Write ./ before a local name that has a colon."
        )
    if urls and near and (origin or near.is_list):
        raise click.UsageError("--rail names the way to one host, and this copy has several")
    options = Options(urls, port, rsh, follow_links)
    with _telling_how_to_resume():
        if near:
            spreading = _Spreading(near, options, links, checksum)
            copy = (
                spreading.from_host(origin.host, paths) if origin else spreading.from_here(sources)
            )
            run_until_stopped(copy)
            if not copy_display.report(spreading.destinations, is_list=near.is_list):
                sys.exit(1)
        elif origin:
            _pull(origin.host, paths, destination, options, links, checksum)


@contextlib.contextmanager
def _telling_how_to_resume() -> Iterator[None]:
    try:
        yield
    except KeyboardInterrupt:
        click.echo(
            "\nInterrupted. What has arrived is kept, and the same command resumes.", err=True
        )
        sys.exit(1)


def _pull(
    host: str, paths: list[str], destination: str, options: Options, links: bool, checksum: bool
) -> None:
    progress = files.Progress()

    async def copy() -> float:
        async with Hosts(options) as hosts:
            connection = await _connect(hosts, host, paths)
            began = time.perf_counter()
            async with copy_display.showing_rails(connection, progress):
                await files.pull(
                    connection,
                    paths,
                    destination,
                    links=links,
                    checksum=checksum,
                    progress=progress,
                )
            return time.perf_counter() - began

    try:
        seconds = run_until_stopped(copy())
    finally:
        copy_display.tell_of_leftovers(progress)
    click.echo(copy_display.summary(progress, seconds), err=_is_standard_output(destination))


def _is_standard_output(path: str) -> bool:
    with contextlib.suppress(OSError):
        return os.path.samestat(os.stat(path), os.fstat(1))
    return False


class _Spreading:
    def __init__(self, near: _Remote, options: Options, links: bool, checksum: bool) -> None:
        self._near, self._options, self._links, self._checksum = near, options, links, checksum
        self.destinations: list[Destination] = []

    def _select(self, sources: Sequence[str]) -> Selection:
        if len(sources) > 1 or not (snapshot := _hub.snapshot_of(sources[0])):
            return select(sources, Scope())
        into_cache, self._links = not self._near.path, not self._near.path
        if into_cache and (self._options.rails or self._options.port):
            raise click.UsageError("a server cannot reach Hugging Face's cache; give it a PATH")
        self._options = self._options._replace(follows_links=True, needs_cache=into_cache)
        return _hub.for_cache(snapshot) if into_cache else _hub.for_folder(snapshot)

    async def from_here(self, sources: Sequence[str]) -> None:
        selection = self._select(sources)
        sender = Sender(
            selection, Scope(None, self._options.follows_links), keeps_links=self._links
        )
        await sender.walk()
        async with Hosts(self._options) as hosts, self._spread(hosts, "localhost") as spread:
            await spread.from_here(sender)

    async def from_host(self, host: str, paths: list[str]) -> None:
        async with Hosts(self._options) as hosts:
            connection = await _connect(hosts, host, paths)
            async with self._spread(hosts, host) as spread:
                await spread.from_host(connection, paths, self._links)

    @contextlib.asynccontextmanager
    async def _spread(self, hosts: Hosts, source: str) -> AsyncIterator[Spread]:
        near = self._near
        if near.is_list:
            targets = await host_list.round_the_ring(near.host, source)
        else:
            targets = [await host_list.find(near.host)]

        async def reach(target: host_list.Target) -> tuple[rdma.Connection, str]:
            connection, cache = await _reach(hosts, target, [near.path])
            return connection, (cache or "") if self._options.needs_cache else near.path

        self.destinations = [
            Destination(each.name, asyncio.create_task(reach(each))) for each in targets
        ]
        reaching = [destination.reaching for destination in self.destinations]
        try:
            # A prompt for a password must have the terminal to itself.
            until = asyncio.ALL_COMPLETED if hosts.may_prompt else asyncio.FIRST_COMPLETED
            await asyncio.wait(reaching, return_when=until)
            async with copy_display.showing(self.destinations, is_list=near.is_list):
                yield Spread(self.destinations, checksum=self._checksum)
        finally:
            await cancel_and_wait(reaching)


@click.command()
@click.argument("place", metavar="HOST:[PATH]")
@_rail_option
@_port_option
@_rsh_option
@encrypt_option
def ls(place: str, urls: tuple[str, ...], port: int | None, rsh: str) -> None:
    """List the sizes, times and names of a host's files. PATH may be a pattern."""
    if not (remote := _remote(place)):
        raise click.UsageError(f"write HOST: or HOST:PATH, such as {printable(place)}:")

    async def show() -> None:
        async with Hosts(Options(urls, port, rsh)) as hosts:
            connection = await _connect(hosts, remote.host, [remote.path])
            async for name, size, mtime, link in listing(connection, remote.path):
                when = time.strftime("%Y-%m-%d %H:%M", time.localtime(mtime))
                shown = display.size_text(size) if size >= 0 else "-"
                click.echo(f"{shown:>10}  {when}  {name}" + (f" -> {link}" if link else ""))

    run_until_stopped(show())
