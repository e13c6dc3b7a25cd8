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
from aiotbrdma.files import _protocol
from aiotbrdma.files._listing import entries_at
from aiotbrdma.files._manifest import PAGE_ENTRIES
from aiotbrdma.files._paths import Scope, select, target_of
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
from aiotbrdma.files._sending import Sender
from aiotbrdma.files._sharing import Terms, sharing

logger = logging.getLogger("aiotbrdma")

_MOST_COPIES = 16
_REPORT_SECONDS = 0.2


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
    await listener.serve(Server(Scope(root, follow_links), writable).attend)


class Server:
    def __init__(self, scope: Scope, writable: bool) -> None:
        self._scope, self._writable = scope, writable
        self._turns = asyncio.Semaphore(_MOST_COPIES)
        self._writers: dict[tuple[Path, str], tuple[rdma.Connection, asyncio.Event]] = {}

    async def attend(self, connection: rdma.Connection) -> None:
        try:
            async with reporting_errors(connection, self._scope):
                while True:
                    await self._answer(connection, await receive_json(connection))
        except rdma.ConnectionClosedError:
            pass
        except (rdma.RdmaError, OSError, ValueError) as error:
            level = logging.WARNING if self._scope.root else logging.INFO  # the client tells it
            logger.log(level, "a copy for %r failed: %s", connection.peer, printable(error, 2048))

    async def _answer(self, connection: rdma.Connection, request: Message) -> None:
        if request.get("version") != VERSION:
            raise ValueError(
                f"`aiotbrdma serve` speaks version {VERSION} here, and was asked in version "
                f"{printable(request.get('version'), 20)}; install the same on both"
            )
        await send_json(connection)
        terms = Terms.read(request.get("share"))
        match request:
            case {"get": list(paths), "links": bool(links)} if all(type(p) is str for p in paths):
                async with self._turns:
                    await self._give(connection, paths, links, terms)
            case {"put": str(path)}:
                await self._take(connection, path, terms)
            case {"list": str(path)}:
                entries = entries_at(path, self._scope)
                while page := await on_thread(
                    lambda: list(itertools.islice(entries, PAGE_ENTRIES))
                )():
                    await send_json(connection, entries=page)
                await send_json(connection)
            case _:
                raise ValueError("the request is malformed")

    async def _give(
        self, connection: rdma.Connection, paths: list[str], links: bool, terms: Terms | None
    ) -> None:
        """With terms, other hosts fetch the blocks."""
        selection = await on_thread(select)(paths, self._scope)
        sender = await Sender(selection, self._scope, keeps_links=links).walk()
        await _protocol.send_manifest(connection, sender.header, sender.entries)
        if terms:
            async with sharing(terms, sender.serve_blocks) as (_, addresses):
                await send_json(connection, addresses=addresses)
                await receive_json(connection)
        else:
            await beside(receive_json(connection), sender.serve_blocks(connection))
        await send_json(connection, **sender.outcome())

    async def _take(self, connection: rdma.Connection, path: str, terms: Terms | None) -> None:
        if not self._writable:
            raise PermissionError(errno.EROFS, "it is read-only; serve it with --writable")
        receiver, endpoint = Receiver(progress := Progress()), None
        async with contextlib.AsyncExitStack() as stack:
            if terms:
                endpoint, addresses = await stack.enter_async_context(
                    sharing(terms, receiver.pass_on)
                )
                await send_json(connection, addresses=addresses)
            header, scope = (
                await _protocol.receive_header(connection),
                self._scope._replace(follows_links=False),
            )
            target = await on_thread(target_of)(path, header, scope)
            async with self._sole_writer((target, header.several), connection), self._turns:
                entries = await _protocol.receive_entries(connection, header)
                receiving = receiver.receive(
                    connection,
                    path,
                    header,
                    entries,
                    await receive_json(connection),
                    scope,
                    endpoint,
                )
                helpers = _protocol.watch_for_failure(connection), _report(connection, progress)
                outcome = await beside(receiving, *helpers)
            await send_json(
                connection, done=progress.done_bytes, sent=progress.sent_bytes, **outcome
            )
            if terms:  # the other hosts may still need this one
                await connection.wait_closed()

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


async def _report(connection: rdma.Connection, progress: Progress) -> None:
    while True:
        await asyncio.sleep(_REPORT_SECONDS)
        # Cancelling a send could fail the later messages.
        await asyncio.shield(
            send_json(connection, done=progress.done_bytes, sent=progress.sent_bytes)
        )
