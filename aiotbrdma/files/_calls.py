"""Asking for a copy, and serving a directory to those who ask."""

import asyncio
import contextlib
import errno
import logging
import os
from collections.abc import AsyncIterator
from pathlib import Path, PurePosixPath
from typing import Any, TypeAlias

import aiotbrdma as rdma
from aiotbrdma._errors import explain, printable
from aiotbrdma.files import _talk
from aiotbrdma.files._pieces import confined
from aiotbrdma.files._source import Source
from aiotbrdma.files._staging import target_of
from aiotbrdma.files._talk import Progress, hear, on_thread, say

logger = logging.getLogger("aiotbrdma")

StrPath: TypeAlias = str | os.PathLike[str]

_VERSION = 1
_MOST_COPIES = 16
_ANSWER_SECONDS = 10.0


@contextlib.asynccontextmanager
async def _telling_why(
    connection: rdma.Connection, root: Path | None = None
) -> AsyncIterator[None]:
    try:
        yield
    except (OSError, ValueError) as error:
        if not isinstance(error, rdma.RdmaError):
            place = getattr(error, "filename", None)
            place = f"{os.path.relpath(place, root) if root else place!r}: " if place else ""
            with contextlib.suppress(rdma.RdmaError):
                await say(
                    connection, error=place + explain(error), errno=getattr(error, "errno", None)
                )
        await connection.close()
        raise
    except BaseException:
        connection.abort()
        raise


async def _ask(connection: rdma.Connection, **request: str) -> None:
    await say(connection, version=_VERSION, **request)
    try:
        await asyncio.wait_for(hear(connection), _ANSWER_SECONDS)
    except TimeoutError:
        raise _talk.PeerFileError(
            errno.EPROTO, f"{connection.peer} is not running `aiotbrdma serve`"
        ) from None


def _name_of(path: StrPath) -> str:
    """Empty for ".", whose content then goes straight into the destination."""
    name = PurePosixPath(path).name
    return "" if name == ".." else name


async def pull(
    connection: rdma.Connection,
    path: StrPath,
    destination: StrPath,
    *,
    progress: Progress | None = None,
) -> Progress:
    """Copies the file or tree at `path`, within what the peer serves, to here.

    The copy goes into `destination` if that is a directory, and else becomes `destination`.
    """
    progress = Progress() if progress is None else progress
    async with _telling_why(connection):
        target = await on_thread(target_of)(Path(destination), _name_of(path), None)
        await _ask(connection, get=os.fspath(path))
        await _talk.receive(connection, target, progress)
    return progress


async def push(
    connection: rdma.Connection, source: StrPath, path: StrPath, *, progress: Progress | None = None
) -> Progress:
    """Copies the file or tree `source` to `path` within what the peer serves, as `pull` does."""
    progress = Progress() if progress is None else progress
    async with _telling_why(connection):
        await _ask(connection, put=os.fspath(path), name=_name_of(source))
        await _talk.send(connection, Source(Path(source), None), progress)
    return progress


async def serve(listener: rdma.Listener, directory: StrPath, *, writable: bool = False) -> None:
    """Answers `pull`, and if `writable` also `push`, until the listener is closed."""
    root = await on_thread(Path(directory).resolve)(strict=True)
    if not await on_thread(root.is_dir)():
        raise NotADirectoryError(errno.ENOTDIR, "only a directory can be served", str(directory))
    server = _Server(root, writable)
    async with asyncio.TaskGroup() as tasks:
        async for connection in listener:
            tasks.create_task(server.attend(connection))


class _Server:
    def __init__(self, root: Path, writable: bool) -> None:
        self._root, self._writable = root, writable
        self._turns = asyncio.Semaphore(_MOST_COPIES)
        self._writers: dict[Path, tuple[rdma.Connection, asyncio.Event]] = {}

    async def attend(self, connection: rdma.Connection) -> None:
        try:
            async with _telling_why(connection, self._root):
                while True:
                    await self._answer(connection, await hear(connection))
        except rdma.ConnectionClosedError:
            pass
        except (rdma.RdmaError, OSError, ValueError, RecursionError) as error:
            logger.warning("a copy for %r failed: %s", connection.peer, printable(error, 2048))

    async def _answer(self, connection: rdma.Connection, request: dict[str, Any]) -> None:
        if request.get("version") != _VERSION:
            raise ValueError("`aiotbrdma serve` has another version here; install the same on both")
        match request:
            case {"get": str(path)}:
                source = Source(await on_thread(self._locate)(path), self._root)
                await say(connection)
                async with self._turns:
                    await _talk.send(connection, source, Progress())
            case {"put": str(path), "name": str(name)} if name == _name_of(name):
                if not self._writable:
                    raise PermissionError(errno.EROFS, "it is read-only; serve it with --writable")
                target = await on_thread(target_of)(
                    await on_thread(self._locate)(path), name, self._root
                )
                await on_thread(confined)(self._root, target)
                await say(connection)
                async with self._sole_writer(target, connection), self._turns:
                    await _talk.receive(connection, target, Progress())
            case _:
                raise ValueError("the request is malformed")

    def _locate(self, path: str) -> Path:
        if path.startswith("/"):
            raise PermissionError(
                errno.EACCES, "a path is relative to the directory that is served"
            )
        return confined(self._root, self._root / path)

    @contextlib.asynccontextmanager
    async def _sole_writer(self, target: Path, connection: rdma.Connection) -> AsyncIterator[None]:
        """A client that was killed would otherwise stand in its own way until `peer_timeout`."""
        if target in self._writers:
            earlier, ended = self._writers[target]
            if any(rail.state == "up" for rail in earlier.rails):
                raise BlockingIOError(errno.EBUSY, "another copy to it is running", str(target))
            earlier.abort()
            await ended.wait()
        self._writers[target] = connection, (ended := asyncio.Event())
        try:
            yield
        finally:
            self._writers.pop(target, None)
            ended.set()
