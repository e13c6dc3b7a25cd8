"""One copy, as its two ends see it. Channel 0 carries its start and outcome. On each of the next
few, one batch at a time is read, announced with its digest, sent, verified and written."""

import asyncio
import contextlib
import errno
import json
from collections.abc import Awaitable, Callable, Coroutine
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import aiofiles.os
from xxhash import xxh3_128_hexdigest

import aiotbrdma as rdma
from aiotbrdma._errors import printable
from aiotbrdma.files._pieces import BATCH_BYTES, Piece, checked_batch
from aiotbrdma.files._source import Source
from aiotbrdma.files._staging import Staging

_CHANNELS = range(1, 5)
_MAX_TEXT_BYTES = 8 << 20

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
    """Less than `done_bytes` by what an earlier attempt had delivered."""


async def say(channel: rdma.Channel, **message: object) -> None:
    await channel.send(json.dumps(message).encode())


async def hear(channel: rdma.Channel) -> dict[str, Any]:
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


async def _run_channels(
    connection: rdma.Connection,
    worker: Callable[[rdma.Channel], Coroutine[Any, Any, None]],
    then: Callable[[], Awaitable[None]],
) -> None:
    """Meanwhile listens for the peer's outcome, which may be an error at any time."""

    async def our_part() -> None:
        async with asyncio.TaskGroup() as workers:
            for number in _CHANNELS:
                workers.create_task(worker(connection.channel(number)))
        await then()
        await say(connection, done=True)

    outcome, work = asyncio.create_task(hear(connection)), asyncio.create_task(our_part())
    try:
        await asyncio.gather(outcome, work)
    except ExceptionGroup as errors:
        if isinstance(errors.exceptions[0], rdma.ConnectionClosedError):
            await outcome  # the peer has said why it closed
        raise errors.exceptions[0] from None
    finally:
        outcome.cancel()
        work.cancel()
        await asyncio.gather(outcome, work, return_exceptions=True)


async def send(connection: rdma.Connection, source: Source, progress: Progress) -> None:
    progress.files, progress.total_bytes = await on_thread(source.survey)()
    await say(connection, files=progress.files, bytes=progress.total_bytes)
    resumes = (await hear(connection)).get("resumes")
    batches, walking = source.batches(), asyncio.Lock()

    def load(batch: list[Piece], data: memoryview) -> str:
        source.read(batch, data)
        return xxh3_128_hexdigest(data)

    async def worker(channel: rdma.Channel) -> None:
        buffer = memoryview(bytearray(BATCH_BYTES))
        while True:
            async with walking:
                batch = await on_thread(next)(batches, None)
            if batch is None:
                await say(channel)
                return
            data = buffer[: sum(piece.nbytes for piece in batch)]
            await say(channel, pieces=batch, digest=await on_thread(load)(batch, data))
            if not resumes or not (await hear(channel)).get("has"):
                await channel.send(data)
                progress.sent_bytes += len(data)
            progress.done_bytes += len(data)

    await _run_channels(connection, worker, lambda: asyncio.sleep(0))


async def receive(connection: rdma.Connection, target: Path, progress: Progress) -> None:
    match await hear(connection):
        case {"files": int(files), "bytes": int(nbytes)} if (
            0 <= files < 2**63 and 0 <= nbytes < 2**63
        ):
            progress.files, progress.total_bytes = files, nbytes
    with contextlib.closing(await on_thread(Staging)(target)) as staging:
        resumes = await on_thread(staging.open)()
        await say(connection, resumes=resumes)

        def has(batch: list[Piece], data: memoryview, digest: object) -> bool:
            if matches := staging.read_back(batch, data) and xxh3_128_hexdigest(data) == digest:
                staging.write(batch, None)
            return matches

        def store(batch: list[Piece], data: memoryview, digest: object) -> None:
            if xxh3_128_hexdigest(data) != digest:
                raise OSError(errno.EBADMSG, "a part arrived damaged; copy again", str(target))
            staging.write(batch, data)

        async def worker(channel: rdma.Channel) -> None:
            buffer = memoryview(bytearray(BATCH_BYTES))
            while notice := await hear(channel):
                batch, digest = checked_batch(notice.get("pieces")), notice.get("digest")
                data = buffer[: sum(piece.nbytes for piece in batch)]
                is_there = resumes and await on_thread(has)(batch, data, digest)
                if resumes:
                    await say(channel, has=is_there)
                if not is_there:
                    await channel.recv_into(data)
                    progress.sent_bytes += len(data)
                    await on_thread(store)(batch, data, digest)
                progress.done_bytes += len(data)

        await _run_channels(connection, worker, on_thread(staging.publish))
