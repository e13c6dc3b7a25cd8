"""Serving a directory to those who ask."""

import asyncio
import contextlib
import errno
import itertools
import logging
import os
from collections.abc import AsyncIterator
from pathlib import Path

import aiotbrdma as rdma
from aiotbrdma._errors import printable
from aiotbrdma.files import _talk
from aiotbrdma.files._listing import entries_at
from aiotbrdma.files._paths import Scope, select, target_of
from aiotbrdma.files._pieces import BATCH_PIECES
from aiotbrdma.files._source import Source
from aiotbrdma.files._talk import VERSION, Message, Progress, hear, on_thread, say, telling_why

logger = logging.getLogger("aiotbrdma")

_MOST_COPIES = 16


async def serve(
    listener: rdma.Listener,
    directory: str | os.PathLike[str],
    *,
    writable: bool = False,
    follow_links: bool = False,
) -> None:
    """Answers `pull`, and if `writable` also `push`, until the listener is closed.

    With `follow_links`, peers may read what the directory's links lead to, even outside it.
    """
    root = await on_thread(Path(directory).resolve)(strict=True)
    if not await on_thread(root.is_dir)():
        raise NotADirectoryError(errno.ENOTDIR, "only a directory can be served", str(directory))
    await listener.serve(_Server(Scope(root, follow_links), writable).attend)


class _Server:
    def __init__(self, scope: Scope, writable: bool) -> None:
        self._scope, self._writable = scope, writable
        self._turns = asyncio.Semaphore(_MOST_COPIES)
        self._writers: dict[tuple[Path, str], tuple[rdma.Connection, asyncio.Event]] = {}

    async def attend(self, connection: rdma.Connection) -> None:
        try:
            async with telling_why(connection, self._scope):
                while True:
                    await self._answer(connection, await hear(connection))
        except rdma.ConnectionClosedError:
            pass
        except (rdma.RdmaError, OSError, ValueError) as error:
            logger.warning("a copy for %r failed: %s", connection.peer, printable(error, 2048))

    async def _answer(self, connection: rdma.Connection, request: Message) -> None:
        if request.get("version") != VERSION:
            raise ValueError(
                f"`aiotbrdma serve` speaks version {VERSION} here, and was asked in version "
                f"{printable(request.get('version'), 20)}; install the same on both"
            )
        await say(connection)
        match request:
            case {"get": list(paths), "links": bool(links)} if all(type(p) is str for p in paths):
                async with self._turns:
                    selection = await on_thread(select)(paths, self._scope)
                    source = Source(selection, self._scope, keeps_links=links)
                    await _talk.send(connection, source, Progress())
            case {"put": str(path)}:
                await self._take(connection, path)
            case {"list": str(path)}:
                entries = entries_at(path, self._scope)
                while page := await on_thread(
                    lambda: list(itertools.islice(entries, BATCH_PIECES))
                )():
                    await say(connection, entries=page)
                await say(connection)
            case _:
                raise ValueError("the request is malformed")

    async def _take(self, connection: rdma.Connection, path: str) -> None:
        offer = await _talk.hear_offer(connection)
        if not self._writable:
            raise PermissionError(errno.EROFS, "it is read-only; serve it with --writable")
        target = await on_thread(target_of)(path, offer, Scope(self._scope.root))
        async with self._sole_writer((target, offer.several), connection), self._turns:
            await _talk.receive(connection, target, offer, Progress())

    @contextlib.asynccontextmanager
    async def _sole_writer(
        self, copy: tuple[Path, str], connection: rdma.Connection
    ) -> AsyncIterator[None]:
        """A client that was killed would otherwise stand in its own way until `peer_timeout`."""
        while copy in self._writers:
            earlier, ended = self._writers[copy]
            if any(rail.state == "up" for rail in earlier.rails):
                raise BlockingIOError(errno.EBUSY, "another copy to it is running", str(copy[0]))
            earlier.abort()
            await ended.wait()
        self._writers[copy] = connection, (ended := asyncio.Event())
        try:
            yield
        finally:
            self._writers.pop(copy, None)
            ended.set()
