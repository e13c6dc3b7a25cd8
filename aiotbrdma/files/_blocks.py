"""Asking for a block, and answering. Each of a few channels has one request at a time."""

import asyncio
import contextlib
import json
from collections.abc import Awaitable, Callable
from concurrent.futures import Executor
from typing import Any, TypeAlias, TypeVar

import numpy as np

import aiotbrdma as rdma
from aiotbrdma.files._manifest import BUFFER_BYTES, Manifest, Piece, Verdict, read_request
from aiotbrdma.files._protocol import beside, receive_json, send_json
from aiotbrdma.files._sinks import Arrival, Known

_Result = TypeVar("_Result")
# Given the pieces, the asker's digests and a buffer. Returns the verdicts and how much of the
# buffer is to be sent, or None if this host lacks some of the block.
Supply: TypeAlias = Callable[
    [list[Piece], list[str | None], memoryview], Awaitable[tuple[list[Verdict], int] | None]
]

# For each way round a ring.
CHANNELS = range(1, 5), range(5, 9)
_FEW_PIECES = 16


def new_buffer() -> memoryview:
    """It takes memory only once it is used."""
    return np.empty(BUFFER_BYTES, np.uint8).data


class Disk:
    """Runs a copy's work on its files, on these threads or else on the loop's."""

    def __init__(self, threads: Executor | None = None) -> None:
        self._threads = threads
        # Threads that each make many short calls would spend their time on passing the GIL.
        self._turn = asyncio.Lock()

    async def work(self, pieces: int, call: Callable[..., _Result], *arguments: Any) -> _Result:
        async with self._turn if pieces > _FEW_PIECES else contextlib.nullcontext():
            return await asyncio.get_running_loop().run_in_executor(self._threads, call, *arguments)


async def serve(connection: rdma.Connection, entries: Manifest, supply: Supply) -> None:
    """Answers requests for blocks until it is cancelled, or the connection ends."""

    async def attend(channel: rdma.Channel) -> None:
        buffer = new_buffer()
        while True:
            if supplied := await supply(
                *read_request(await receive_json(channel), entries), buffer
            ):
                verdicts = json.dumps({"verdicts": supplied[0]}).encode()
                await asyncio.gather(channel.send(verdicts), channel.send(buffer[: supplied[1]]))
            else:
                await send_json(channel)

    await beside(*(attend(connection.channel(number)) for way in CHANNELS for number in way))


async def ask(
    channel: rdma.Channel, pieces: list[Piece], known: list[Known] | None, buffer: memoryview
) -> list[Arrival] | None:
    await send_json(channel, pieces=pieces, known=known and [each.digest for each in known])
    if not (reply := await receive_json(channel)):
        return None
    verdicts, arrivals, end = reply.get("verdicts"), [], 0
    if not isinstance(verdicts, list) or len(verdicts) != len(pieces):
        raise ValueError("the peer's answer is malformed")
    for piece, ours, verdict in zip(
        pieces, known or [Known()] * len(pieces), verdicts, strict=True
    ):
        if type(verdict) not in (str, bool) or (verdict is True and ours.digest is None):
            raise ValueError("the peer's answer is malformed")
        start, end = end, end + (piece[2] if verdict and verdict is not True else 0)
        arrivals.append(Arrival(piece, ours, verdict, buffer[start:end]))
    if await channel.recv_into(buffer[:end]) != end:
        raise ValueError("the peer's answer is malformed")
    return arrivals
