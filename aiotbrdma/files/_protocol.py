"""The messages of a copy. Channel 0 carries its start, its progress and its outcome."""

import asyncio
import contextlib
import errno
import json
import stat
from collections.abc import AsyncIterator, Coroutine, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias, TypeVar

import aiofiles.os

import aiotbrdma as rdma
from aiotbrdma._errors import explain, printable
from aiotbrdma._rails.wire import parse_fields
from aiotbrdma._tasks import cancel_and_wait
from aiotbrdma.files._manifest import (
    MALFORMED,
    MAX_PROBLEMS,
    PAGE_ENTRIES,
    Manifest,
    ManifestReader,
    check_names,
)
from aiotbrdma.files._paths import Header, Scope

_Result = TypeVar("_Result")
Message: TypeAlias = dict[str, Any]

VERSION = 4
_MAX_TEXT_BYTES = 32 << 20

on_thread = aiofiles.os.wrap


class PeerFileError(rdma.RdmaError, OSError):
    """The other end of a copy refused it, or could not read or write. `errno` is that end's."""


@dataclass
class Progress:
    """A copy keeps this up to date."""

    files: int = 0
    total_bytes: int = 0
    done_bytes: int = 0
    sent_bytes: int = 0
    """Less than `done_bytes` by holes, and by what the destination or an earlier attempt had."""
    problems: list[str] = field(default_factory=list)
    """Once it has ended: what could not be copied, and why. The first thousand are kept."""
    abandoned: list[str] = field(default_factory=list)
    """Once it has ended: the hidden directories of other half-done copies at the destination."""
    unchanged_files: int = 0
    """Once it has ended: how many of `files` were known by size and time, and so were not read."""
    unchanged_bytes: int = 0
    """Once it has ended: their part of `done_bytes`."""


def note_totals(entries: Manifest, progress: Progress) -> None:
    progress.files, progress.total_bytes = entries.files, sum(entries.sizes)


async def send_json(channel: rdma.Channel, **message: object) -> None:
    await channel.send(json.dumps(message).encode())


async def receive_json(channel: rdma.Channel) -> Message:
    try:
        message = parse_fields(await channel.recv(_MAX_TEXT_BYTES))
    except ValueError:  # it is too large
        message = None
    if message is None:
        raise PeerFileError(
            errno.EPROTO, f"{channel.peer} does not speak the protocol of `aiotbrdma serve`"
        )
    if "error" in message:
        number = message.get("errno")
        text = f"at {channel.peer}: {printable(message['error'], 2048)}"
        raise PeerFileError(number if isinstance(number, int) else errno.EIO, text)
    return message


async def watch_for_failure(connection: rdma.Connection) -> None:
    """Raises the peer's error when it comes. Any other message is out of turn."""
    await receive_json(connection)
    raise ValueError("the peer has spoken out of turn")


@contextlib.asynccontextmanager
async def reporting_errors(connection: rdma.Connection, scope: Scope) -> AsyncIterator[None]:
    """Ends the connection if the block raises. An error of this end is first sent to the peer."""
    try:
        yield
    except (OSError, ValueError, MemoryError, RuntimeError) as error:
        if not isinstance(error, rdma.RdmaError):
            text = scope.describe(error) if isinstance(error, OSError) else explain(error)
            with contextlib.suppress(rdma.RdmaError):
                await send_json(connection, error=text, errno=getattr(error, "errno", None))
        await connection.close()
        raise
    except BaseException:
        connection.abort()
        raise


async def beside(
    main: Coroutine[Any, Any, _Result], *helpers: Coroutine[Any, Any, object]
) -> _Result:
    """Runs the helpers for as long as the main work runs. A failure of any ends all.

    If that is the connection's end, the main work may yet hear why.
    """
    tasks: list[asyncio.Task[Any]] = [asyncio.create_task(work) for work in (main, *helpers)]
    try:
        waiting = set(tasks)
        while not tasks[0].done():
            done, waiting = await asyncio.wait(waiting, return_when=asyncio.FIRST_COMPLETED)
            for error in (task.exception() for task in done if not tasks[0].done()):
                if isinstance(error, rdma.ConnectionClosedError):
                    await asyncio.wait(tasks[:1], timeout=1)
                if error and not tasks[0].done():
                    raise error
        result: _Result = tasks[0].result()
        return result
    finally:
        await cancel_and_wait(tasks)


async def send_manifest(connection: rdma.Connection, header: Header, entries: Manifest) -> None:
    await send_json(connection, **header._asdict())
    page, count = [], 0
    for group in entries.groups:
        page.append(group.fields())
        count += len(group.names)
        if count >= PAGE_ENTRIES or group is entries.groups[-1]:
            await send_json(connection, entries=page)
            page, count = [], 0
    await send_json(connection)


async def receive_header(connection: rdma.Connection) -> Header:
    match await receive_json(connection):
        case {"name": str(name), "is_directory": bool(is_directory), "several": str(several)}:
            if name:
                check_names([name])
            return Header(name, is_directory, printable(several, 64))
    raise ValueError("the peer's header of the copy is malformed")


async def receive_entries(connection: rdma.Connection, header: Header) -> Manifest:
    reader = ManifestReader()
    while page := await receive_json(connection):
        reader.extend(page.get("entries"))
    entries = reader.manifest
    if not entries or stat.S_ISDIR(entries[0].mode) != header.is_directory:
        raise ValueError(MALFORMED)
    return entries


def conclude(progress: Progress, outcomes: Sequence[tuple[str, Message]]) -> OSError | None:
    """Returns the error for what was left out. Each outcome comes with who has told it."""
    found, count = [], 0
    for peer, outcome in outcomes:
        where = f"at {peer}: " if peer else ""
        match outcome:
            case {"problems": list(problems), "count": int(more)}:
                count += abs(more)
                for problem in problems[:MAX_PROBLEMS]:
                    match problem:
                        case [int(number), text]:
                            found.append((peer, number, where + printable(text, 2048)))
        match outcome:
            case {"files": int(files), "abandoned": list(paths)} if 0 <= files < 2**63:
                progress.files = files
                progress.abandoned = [where + printable(path, 4096) for path in paths[:10]]
        match outcome:
            case {"unchanged": [int(files), int(nbytes)]} if (
                0 <= files <= progress.files and 0 <= nbytes <= progress.done_bytes
            ):
                progress.unchanged_files, progress.unchanged_bytes = files, nbytes
    progress.problems = [text for *_, text in found[:MAX_PROBLEMS]]
    if not found:
        return None
    peer, number, text = found[0]
    if count > 1:
        text += f", and {printable(count - 1, 20)} more could not be copied"
    if progress.files:
        text += "; the rest has arrived"
    if any(outcome.get("has_made_destination") for _, outcome in outcomes):
        text += ". The destination exists now, so to complete it, put /. after the source"
    return (PeerFileError if peer else OSError)(number, text)
