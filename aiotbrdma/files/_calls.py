"""Asking a server for a copy, or for a listing."""

import asyncio
import errno
import fnmatch
import os
from collections.abc import AsyncIterator, Sequence
from typing import TypeAlias

import aiotbrdma as rdma
from aiotbrdma._errors import printable
from aiotbrdma.files import _protocol
from aiotbrdma.files._listing import Listed, read_page
from aiotbrdma.files._manifest import Manifest
from aiotbrdma.files._paths import Header, Scope, name_of, select
from aiotbrdma.files._protocol import (
    VERSION,
    Message,
    Progress,
    beside,
    on_thread,
    receive_json,
    reporting_errors,
    send_json,
)
from aiotbrdma.files._receiving import Receiver
from aiotbrdma.files._sending import Sender, follow

StrPath: TypeAlias = str | os.PathLike[str]

_ANSWER_SECONDS = 10.0


async def ask(connection: rdma.Connection, **request: object) -> Message:
    await send_json(connection, version=VERSION, **request)
    try:
        async with asyncio.timeout(_ANSWER_SECONDS):
            return await receive_json(connection)
    except TimeoutError:
        raise _protocol.PeerFileError(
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
    checksum: bool = False,
    progress: Progress | None = None,
) -> Progress:
    """Copies the file or tree at `path`, within what the peer serves, to here.

    `path` may be a pattern, or a list. The copy goes into `destination` if that is a directory,
    and else becomes `destination`. With `links`, those that stay inside the tree arrive as links.
    A file of the same size and time counts as unchanged, unless `checksum` has contents compared.
    If some files cannot be copied, the others arrive, and then it raises.
    """
    progress = Progress() if progress is None else progress
    async with reporting_errors(connection, Scope()):
        await ask(connection, get=_texts(path), links=links)
        header, entries = await receive_requested(connection, _texts(path), links)
        receiving = Receiver(progress).receive(
            connection, os.fsdecode(destination), header, entries, {"checksum": checksum}, Scope()
        )
        # The sender says nothing more until it is asked, unless it fails.
        ours = await beside(receiving, _protocol.watch_for_failure(connection))
        await send_json(connection)
        theirs = await receive_json(connection)
    if failure := _protocol.conclude(progress, [(connection.peer, theirs), ("", ours)]):
        raise failure
    return progress


async def receive_requested(
    connection: rdma.Connection, asked: list[str], links: bool
) -> tuple[Header, Manifest]:
    header = await _protocol.receive_header(connection)
    _check_asked(asked, header, [header.name])
    entries = await _protocol.receive_entries(connection, header)
    if not links and any(group.link for group in entries.groups):
        raise ValueError("the peer sent a link that was not asked for")
    if header.several:
        sent = [name for group in entries.groups if not group.directory for name in group.names]
        _check_asked(asked, header, sent)
    return header, entries


def _check_asked(asked: list[str], header: Header, sent: list[str]) -> None:
    """A server must not choose another name than was asked for, and so replace some other file."""
    names = {name_of(text) for text in asked}
    for name in () if names & {"", "~"} else sent:
        is_asked = name in names or any(fnmatch.fnmatchcase(name, wanted) for wanted in names)
        if not (is_asked if name else header.several):
            raise ValueError(f"the peer sent the forbidden name {printable(repr(name))}")


async def push(
    connection: rdma.Connection,
    source: StrPath | Sequence[StrPath],
    path: StrPath,
    *,
    links: bool = False,
    follow_links: bool = False,
    checksum: bool = False,
    progress: Progress | None = None,
) -> Progress:
    """Copies the file or tree `source`, or several, to `path` at the peer, as `pull` does.

    What a link leads to outside the sources is sent only with `follow_links`.
    """
    progress, scope = Progress() if progress is None else progress, Scope(None, follow_links)
    async with reporting_errors(connection, scope):
        selection = await on_thread(select)(_texts(source), scope)
        sender = await Sender(selection, scope, keeps_links=links).walk()
        await ask(connection, put=os.fsdecode(path))
        theirs = await beside(
            follow(connection, sender.entries, progress),
            propose_copy(connection, sender.header, sender.entries, checksum=checksum),
            sender.serve_blocks(connection),
        )
    if failure := _protocol.conclude(progress, [("", sender.outcome()), (connection.peer, theirs)]):
        raise failure
    return progress


async def propose_copy(
    connection: rdma.Connection, header: Header, entries: Manifest, **terms: object
) -> None:
    await _protocol.send_manifest(connection, header, entries)
    await send_json(connection, **terms)


async def listing(connection: rdma.Connection, path: str) -> AsyncIterator[Listed]:
    async with reporting_errors(connection, Scope()):
        await ask(connection, list=path)
        while page := await receive_json(connection):
            for entry in read_page(page.get("entries")):
                yield entry
