"""One copy, as its two ends see it. Channel 0 carries its start and outcome. On each of the next
few, one batch at a time is read, announced with its digests, sent, verified and written."""

import asyncio
import contextlib
import errno
import itertools
import json
import threading
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeAlias

import aiofiles.os
import numpy as np

import aiotbrdma as rdma
from aiotbrdma._errors import explain, printable
from aiotbrdma.files._paths import Offer, Scope
from aiotbrdma.files._pieces import (
    BATCH_BYTES,
    BATCH_PIECES,
    Kind,
    Piece,
    check_name,
    checked_batch,
)
from aiotbrdma.files._sinks import sink_for
from aiotbrdma.files._source import MAX_PROBLEMS, Source

Message: TypeAlias = dict[str, Any]

VERSION = 2
_CHANNELS = range(1, 5)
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


async def say(channel: rdma.Channel, **message: object) -> None:
    await channel.send(json.dumps(message).encode())


async def hear(channel: rdma.Channel) -> Message:
    try:
        message = json.loads(await channel.recv(_MAX_TEXT_BYTES))
    except (ValueError, RecursionError):
        message = None
    if not isinstance(message, dict):
        raise PeerFileError(
            errno.EPROTO, f"{channel.peer} does not speak the protocol of `aiotbrdma serve`"
        )
    if "error" in message:
        number = message.get("errno")
        text = f"at {channel.peer}: {printable(message['error'], 2048)}"
        raise PeerFileError(number if isinstance(number, int) else errno.EIO, text)
    return message


@contextlib.asynccontextmanager
async def telling_why(connection: rdma.Connection, scope: Scope) -> AsyncIterator[None]:
    try:
        yield
    except (OSError, ValueError, MemoryError, RuntimeError) as error:
        if not isinstance(error, rdma.RdmaError):
            text = scope.describe(error) if isinstance(error, OSError) else explain(error)
            with contextlib.suppress(rdma.RdmaError):
                await say(connection, error=text, errno=getattr(error, "errno", None))
        await connection.close()
        raise
    except BaseException:
        connection.abort()
        raise


async def _run_channels(
    connection: rdma.Connection,
    is_in_order: bool,
    worker: Callable[[rdma.Channel], Coroutine[Any, Any, None]],
    conclude: Callable[[], Awaitable[Message]],
) -> Message:
    """Meanwhile listens for the peer's outcome, which may be an error at any time."""

    async def our_part() -> None:
        async with asyncio.TaskGroup() as workers:
            for number in _CHANNELS[:1] if is_in_order else _CHANNELS:
                workers.create_task(worker(connection.channel(number)))
        await say(connection, done=True, **await conclude())

    outcome, work = asyncio.create_task(hear(connection)), asyncio.create_task(our_part())
    try:
        return (await asyncio.gather(outcome, work))[0]
    except ExceptionGroup as errors:
        if isinstance(errors.exceptions[0], rdma.ConnectionClosedError):
            await outcome  # the peer has said why it closed
        raise errors.exceptions[0] from None
    finally:
        outcome.cancel()
        work.cancel()
        await asyncio.gather(outcome, work, return_exceptions=True)


def _take_outcome(progress: Progress, outcome: Message, where: str) -> OSError | None:
    """Returns the error for what the sender could not read."""
    match outcome:
        case {
            "problems": [[int(number), _], *_] as problems,
            "count": int(count),
            "lost": int(lost),
        }:
            texts = [problem[-1] for problem in problems if isinstance(problem, list) and problem]
            progress.problems = [where + printable(text, 2048) for text in texts[:MAX_PROBLEMS]]
            progress.files = max(progress.files - abs(lost), 0)
            more = f", and {printable(count - 1, 20)} more could not be copied" * (count > 1)
            text = progress.problems[0] + more + "; the rest has arrived" * bool(progress.files)
            return (PeerFileError if where else OSError)(number, text)
    return None


async def _survey(
    connection: rdma.Connection, source: Source, progress: Progress, lists: bool
) -> None:
    """Counts the files. The receiver may want them listed, to see that nothing is in their way."""
    entries, progress.files, progress.total_bytes = source.walk(), 0, 0

    def next_pieces() -> list[Piece]:
        return [entry.piece for entry in itertools.islice(entries, BATCH_PIECES)]

    while pieces := await on_thread(next_pieces)():
        progress.files += sum(piece.kind is not Kind.DIRECTORY for piece in pieces)
        progress.total_bytes += sum(piece.size for piece in pieces)
        if lists:
            await say(connection, entries=pieces)
    await say(connection, files=progress.files, bytes=progress.total_bytes)


async def send(connection: rdma.Connection, source: Source, progress: Progress) -> OSError | None:
    """Returns why some of it was left out, if any was."""
    await say(connection, **source.offer._asdict())
    terms = await hear(connection)
    is_in_order = bool(terms.get("in_order"))
    try:
        await _survey(connection, source, progress, bool(terms.get("exists")))
    except rdma.ConnectionClosedError:
        await hear(connection)  # the peer has said why it closed
        raise
    compares = (await hear(connection)).get("compares")
    batches, walking = source.batches(keeps_holes=not is_in_order), threading.Lock()

    def read_next(buffer: memoryview) -> list[Piece] | None:
        with walking:
            batch = next(batches, None)
        return None if batch is None else source.read(batch, buffer)

    async def worker(channel: rdma.Channel) -> None:
        buffer = np.empty(BATCH_BYTES, np.uint8).data
        while (pieces := await on_thread(read_next)(buffer)) is not None:
            announcement = channel.send(json.dumps({"pieces": pieces}).encode())
            has = (await hear(channel)).get("has") if compares else None
            ends = [0, *itertools.accumulate(piece.nbytes for piece in pieces)]
            if isinstance(has, list) and any(has):
                spans = zip(itertools.pairwise(ends), has, strict=True)
                data = [buffer[start:end] for (start, end), is_there in spans if not is_there]
            else:
                data = [buffer[: ends[-1]]]
            await asyncio.gather(announcement, channel.send(data))
            progress.sent_bytes += sum(map(len, data))
            progress.done_bytes += sum(piece.length for piece in pieces)
        await say(channel)

    async def conclude() -> Message:
        return {
            "problems": source.problems,
            "count": source.problem_count,
            "lost": source.lost_files,
        }

    await _run_channels(connection, is_in_order, worker, conclude)
    return _take_outcome(progress, await conclude(), "")


async def hear_offer(connection: rdma.Connection) -> Offer:
    match await hear(connection):
        case {"name": str(name), "is_directory": bool(is_directory), "several": str(several)}:
            if name:
                check_name(name)
            return Offer(name, is_directory, printable(several, 64))
    raise ValueError("the peer's offer of files is malformed")


async def receive(
    connection: rdma.Connection,
    target: Path,
    offer: Offer,
    progress: Progress,
    *,
    links: bool = True,
    check: Callable[[str], object] = str,
) -> OSError | None:
    """Returns why the sender left some out. `check` sees the name of each of several sources."""
    sink = await on_thread(sink_for)(target, offer)

    def checked(entries: object) -> list[Piece]:
        batch = checked_batch(entries)
        if not links and any(piece.kind is Kind.LINK for piece in batch):
            raise ValueError("the peer sent a link that was not asked for")
        for name in {piece.parts[0] for piece in batch if piece.parts} if offer.several else ():
            check(name)
        return batch

    async def worker(channel: rdma.Channel) -> None:
        buffer = np.empty(BATCH_BYTES, np.uint8).data
        while notice := await hear(channel):
            missing = batch = checked(notice.get("pieces"))
            if compares:
                await say(channel, has=(has := await on_thread(sink.has)(batch, buffer)))
                missing = [
                    piece for piece, is_there in zip(batch, has, strict=True) if not is_there
                ]
            data = buffer[: sum(piece.nbytes for piece in missing)]
            nbytes = await channel.recv_into(data)  # others add meanwhile
            progress.sent_bytes += nbytes
            await on_thread(sink.write)(missing, data)
            progress.done_bytes += sum(piece.length for piece in batch)

    async def conclude() -> Message:
        await on_thread(sink.finish)()
        return {}

    with contextlib.closing(sink):
        await say(connection, exists=sink.exists, in_order=sink.is_in_order)
        while "entries" in (totals := await hear(connection)):
            await on_thread(sink.check)(checked(totals["entries"]))
        match totals:
            case {"files": int(files), "bytes": int(nbytes)} if 0 <= files | nbytes < 2**63:
                progress.files, progress.total_bytes = files, nbytes
        await _unless_closed(connection, opening := asyncio.ensure_future(on_thread(sink.open)()))
        await say(connection, compares=(compares := opening.result()))
        outcome = await _run_channels(connection, sink.is_in_order, worker, conclude)
    return _take_outcome(progress, outcome, f"at {connection.peer}: ")


async def _unless_closed(connection: rdma.Connection, work: asyncio.Future[Any]) -> None:
    """A pipe may wait for its reader long after the sender has given up."""
    closing = asyncio.create_task(connection.wait_closed())
    try:
        await asyncio.wait([work, closing], return_when=asyncio.FIRST_COMPLETED)
        if not work.done():
            await hear(connection)
    finally:
        closing.cancel()
        work.cancel()
