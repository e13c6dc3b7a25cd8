"""Asking a server for a copy, or for a listing."""

import asyncio
import errno
import fnmatch
import functools
import os
from collections.abc import AsyncIterator, Sequence
from typing import TypeAlias

import aiotbrdma as rdma
from aiotbrdma._errors import printable
from aiotbrdma.files import _talk
from aiotbrdma.files._listing import Listed, read_page
from aiotbrdma.files._paths import Offer, Scope, name_of, select, target_of
from aiotbrdma.files._source import Source
from aiotbrdma.files._talk import VERSION, Progress, hear, on_thread, say, telling_why

StrPath: TypeAlias = str | os.PathLike[str]

_ANSWER_SECONDS = 10.0


async def _ask(connection: rdma.Connection, **request: object) -> None:
    await say(connection, version=VERSION, **request)
    try:
        async with asyncio.timeout(_ANSWER_SECONDS):
            await hear(connection)
    except TimeoutError:
        raise _talk.PeerFileError(
            errno.EPROTO, f"{connection.peer} is not running `aiotbrdma serve`"
        ) from None


def _texts(paths: StrPath | Sequence[StrPath]) -> list[str]:
    return list(map(os.fsdecode, [paths] if isinstance(paths, str | os.PathLike) else paths))


async def pull(
    connection: rdma.Connection,
    path: StrPath | Sequence[StrPath],
    destination: StrPath,
    *,
    links: bool = False,
    progress: Progress | None = None,
) -> Progress:
    """Copies the file or tree at `path`, within what the peer serves, to here.

    `path` may be a pattern, or a list. The copy goes into `destination` if that is a directory,
    and else becomes `destination`. With `links`, those that stay inside the tree arrive as links.
    If some files cannot be read, the others arrive, and then it raises.
    """
    progress = Progress() if progress is None else progress
    async with telling_why(connection, Scope()):
        await _ask(connection, get=_texts(path), links=links)
        offer = await _talk.hear_offer(connection)
        check = functools.partial(_check_asked, _texts(path), offer)
        check(offer.name)
        target = await on_thread(target_of)(os.fsdecode(destination), offer, Scope())
        failure = await _talk.receive(connection, target, offer, progress, links=links, check=check)
    if failure:
        raise failure
    return progress


def _check_asked(asked: list[str], offer: Offer, name: str) -> None:
    """A server must not choose another name than was asked for, and so replace some other file."""
    names = [name_of(text) for text in asked]
    if "" in names or (offer.several and not name):
        return
    if not any(name == wanted or (name and fnmatch.fnmatchcase(name, wanted)) for wanted in names):
        raise ValueError(f"the peer sent the forbidden name {printable(repr(name))}")


async def push(
    connection: rdma.Connection,
    source: StrPath | Sequence[StrPath],
    path: StrPath,
    *,
    links: bool = False,
    progress: Progress | None = None,
) -> Progress:
    """Copies the file or tree `source`, or several, to `path` at the peer, as `pull` does."""
    progress = Progress() if progress is None else progress
    async with telling_why(connection, Scope()):
        selection = await on_thread(select)(_texts(source), Scope())
        await _ask(connection, put=os.fsdecode(path))
        failure = await _talk.send(
            connection, Source(selection, Scope(), keeps_links=links), progress
        )
    if failure:
        raise failure
    return progress


async def listing(connection: rdma.Connection, path: str) -> AsyncIterator[Listed]:
    async with telling_why(connection, Scope()):
        await _ask(connection, list=path)
        while page := await hear(connection):
            for entry in read_page(page.get("entries")):
                yield entry
