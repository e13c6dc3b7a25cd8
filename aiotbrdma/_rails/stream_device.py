"""Stream devices, each opened once and kept: closing and reopening is where controllers hang.

The driver's poll is useless with busy_poll, and misses damaged frames, so Python reads by a timer.
"""

import asyncio
import contextlib
import errno
import fcntl
import os
import threading
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from aiotbrdma import thunderbolt
from aiotbrdma._engine.native import Handle
from aiotbrdma._engine.rails import RailMaker
from aiotbrdma._errors import explain, printable

READ_BYTES = 1 << 16
_IDLE_PAUSE = 0.1
_EAGER_PAUSE = 0.002
_EAGER_SECONDS = 2.0
_REOPEN_PAUSE = 0.25
_DRAINING_READS = 512
_ADVICE = {
    errno.ENXIO: "the cable is unplugged, or the peer has not loaded thunderbolt_stream",
    errno.ENOMEM: "the controller has no DMA ring left; close another stream or thunderbolt-net",
    errno.EINVAL: "the stream has no HopIDs; set in_hopid and out_hopid in configfs",
    errno.EACCES: "permission denied; a udev rule can give your user the device",
    errno.EOPNOTSUPP: "this controller allows one tunnel a cable; take thunderbolt-net down",
}


class Place(NamedTuple):
    """Where a stream is now, and what both its ends can recognise it by."""

    path: Path
    hopids: tuple[int, ...] = ()
    controllers: tuple[str, ...] = ()


def locate(name: str) -> Place:
    topology = thunderbolt.read_topology()
    plugged = {stream: cable for cable in topology.cables for stream in cable.streams}
    if name.startswith("/"):
        found = [s for s in topology.streams if s.device.resolve() == Path(name).resolve()]
        if not found:
            return Place(Path(name).resolve())
    else:
        found = [s for s in topology.streams if name in (s.name, f"{s.service}/{s.name}")]
        found = [stream for stream in found if stream in plugged] or found
    if not found:
        known = ", ".join(sorted({stream.name for stream in topology.streams})) or "none"
        raise FileNotFoundError(errno.ENOENT, f"no stream is named {name!r} (there is: {known})")
    if len(found) > 1:
        choices = " or ".join(f"tb://{stream.service}/{stream.name}" for stream in found)
        raise OSError(errno.ENOTUNIQ, f"several cables have such a stream; write {choices}")
    stream, cable = found[0], plugged.get(found[0])
    controllers = (cable.local_id, cable.peer_id) if cable and cable.local_id else ()
    return Place(stream.device.resolve(), (stream.in_hopid, stream.out_hopid), controllers)


def _holder_of_lock(fd: int) -> str:
    status = os.fstat(fd)
    file_id = f"{os.major(status.st_dev):02x}:{os.minor(status.st_dev):02x}:{status.st_ino}"
    with contextlib.suppress(OSError):
        for line in Path("/proc/locks").read_text().splitlines():
            if file_id in (words := line.split()) and words[1] == "FLOCK":
                program = Path(f"/proc/{words[4]}/comm").read_text().strip()
                return f"process {words[4]} ({printable(program)})"
    return "another process"


_descriptors: set[int] = set()


def _close(fd: int) -> None:
    _descriptors.discard(fd)
    with contextlib.suppress(OSError):
        os.close(fd)


def _close_in_child() -> None:
    for fd in list(_descriptors):
        _close(fd)


os.register_at_fork(after_in_child=_close_in_child)


def _open_and_lock(path: Path) -> int:
    if not path.parent.is_dir() or not path.exists():
        raise FileNotFoundError(errno.ENOENT, f"there is no {path}")
    if path.is_block_device() or path.is_fifo() or (path.is_file() and path.stat().st_size):
        raise OSError(errno.ENOTTY, f"{path} is not a stream device")
    try:
        fd = os.open(path, os.O_RDWR | os.O_NONBLOCK | os.O_NOCTTY | os.O_CLOEXEC)
    except OSError as error:
        raise OSError(
            error.errno, f"{path}: {_ADVICE.get(error.errno or 0, explain(error))}"
        ) from None
    _descriptors.add(fd)
    try:
        # The driver lets two processes open one stream, and mixes their bytes.
        fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError:
        holder = _holder_of_lock(fd)
        _close(fd)
        raise OSError(errno.EBUSY, f"{path} is in use by {holder}") from None
    return fd


class Device:
    """One stream. At any time its bytes go to the engine, to one handshake, or to `on_bytes`."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.place = Place(Path(name))
        self.failure: OSError | None = None
        # Set by a listener, which also has the device reopened whenever it closes.
        self.on_bytes: Callable[[bytes], None] | None = None
        self.is_claimed = False
        # How often it was opened, and how often the peer's close was seen.
        self.openings = self.hang_ups = 0
        self._fd = -1
        self._closing: threading.Thread | None = None
        self._returned = asyncio.Event()
        self._returned.set()
        self._report_fd = -1
        self._turn = asyncio.Lock()
        self._eager_until = 0.0
        self._loop = asyncio.get_running_loop()
        self._tending = asyncio.create_task(self._tend(), name="aiotbrdma stream")

    @property
    def is_open(self) -> bool:
        return self._fd >= 0

    @property
    def is_lent(self) -> bool:
        return not self._returned.is_set()

    # ---- Opening and closing. Both may block, so both run on threads. ----

    async def open(self) -> None:
        await asyncio.shield(self._loop.create_task(self._open_once()))
        if self.failure:
            raise OSError(self.failure.errno, self.failure.strerror)

    async def _open_once(self) -> None:
        async with self._turn:
            if self.is_open or self._tending.done():
                return
            await self._until_closed()
            try:
                self.place = await asyncio.to_thread(locate, self.name)
                self._fd = await asyncio.to_thread(_open_and_lock, self.place.path)
            except OSError as error:
                self.failure = error
                return
            self.failure = None
            self.openings += 1
            self.drain()

    def start_closing(self, cause: OSError) -> None:
        self.failure = cause
        if self.is_open:
            self._closing = threading.Thread(target=_close, args=(self._fd,))
            self._fd = -1
            self._closing.start()

    async def _until_closed(self) -> None:
        while self._closing and self._closing.is_alive():
            await asyncio.sleep(0.01)

    async def close(self) -> None:
        self._tending.cancel()
        await asyncio.wait([self._tending])
        async with self._turn:
            self.start_closing(OSError(errno.EBADF, "the endpoint is closed"))
            await self._until_closed()

    # ---- Bytes ----

    def read(self, nbytes: int = READ_BYTES) -> bytes:
        """Empty if nothing has arrived. Raises if the peer has closed, or the cable is gone."""
        if not self.is_open:
            raise self.failure or ConnectionError("the stream is closed")
        try:
            if data := os.read(self._fd, nbytes):
                return data
        except OSError as error:
            if error.errno in (errno.EAGAIN, errno.EIO):  # the second is a damaged frame
                return b""
            self.start_closing(OSError(error.errno, _ADVICE.get(error.errno or 0, explain(error))))
            raise
        self.hang_ups += 1
        hang_up = ConnectionResetError(errno.ECONNRESET, "the peer has closed the stream")
        # Linux 7.2 reports that once and goes on. Later ones repeat it until it is reopened.
        with contextlib.suppress(OSError):
            if not os.read(self._fd, nbytes):
                self.start_closing(hang_up)
        raise hang_up

    def drain(self) -> None:
        """Discards what an earlier run has left, its end-of-file included."""
        for _ in range(_DRAINING_READS):
            try:
                if not self.read():
                    return
            except OSError:
                if not self.is_open:
                    return

    def write(self, data: bytes) -> None:
        """As one frame. What finds no room is lost, as on the cable."""
        if self.is_open:
            with contextlib.suppress(BlockingIOError):
                os.write(self._fd, data)

    def expect_bytes(self) -> None:
        self._eager_until = self._loop.time() + _EAGER_SECONDS

    async def _tend(self) -> None:
        try:
            while True:
                await self._returned.wait()
                if self.is_open and not self.is_claimed:
                    self.pass_bytes_on()
                elif not self.is_open and self.on_bytes:
                    await self._open_once()
                await self._pause()
        finally:
            self._take_back()
            self.start_closing(OSError(errno.EBADF, "the endpoint is closed"))

    async def _pause(self) -> None:
        is_eager = self._loop.time() < self._eager_until
        await asyncio.sleep(
            _REOPEN_PAUSE if not self.is_open else _EAGER_PAUSE if is_eager else _IDLE_PAUSE
        )

    def pass_bytes_on(self) -> None:
        """Reads to the end first, so that nothing is answered whose sender has closed since."""
        data = b""
        try:
            while len(data) < 16 * READ_BYTES and (more := self.read()):
                data += more
        except OSError:
            return
        if data and self.on_bytes:
            self.expect_bytes()
            self.on_bytes(data)

    # ---- Lending it to the engine ----

    def make_rail(self, maker: RailMaker) -> Handle:
        if not self.is_open:
            raise self.failure or ConnectionError("the stream is closed")
        report_fd, engines_end = os.pipe2(os.O_CLOEXEC | os.O_NONBLOCK)
        try:
            rail = maker.stream(self._fd, engines_end)
        except OSError:
            os.close(report_fd)
            raise
        finally:
            os.close(engines_end)
        _descriptors.add(report_fd)
        self._report_fd = report_fd
        self._returned.clear()
        self._loop.add_reader(report_fd, self._take_back)
        return rail

    def _take_back(self) -> None:
        if self._report_fd not in _descriptors:
            return
        self._loop.remove_reader(self._report_fd)
        report = b""
        with contextlib.suppress(BlockingIOError):
            report = os.read(self._report_fd, 1)
        _close(self._report_fd)
        self._report_fd = -1
        self._returned.set()
        error = report[0] if report else 0
        if error == errno.ECONNRESET:
            self.hang_ups += 1
        elif error:  # after an unplug the descriptor carries nothing, even when it looks well again
            self.start_closing(OSError(error, _ADVICE.get(error, os.strerror(error))))

    async def until_returned(self, seconds: float) -> None:
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(self._returned.wait(), seconds)


class Devices:
    """The streams of one endpoint. One connection after another uses them."""

    def __init__(self) -> None:
        self._by_name: dict[str, Device] = {}

    def get(self, name: str) -> Device:
        if name not in self._by_name:
            self._by_name[name] = self._opened_as_another_name(name) or Device(name)
        return self._by_name[name]

    def _opened_as_another_name(self, name: str) -> Device | None:
        with contextlib.suppress(OSError):
            path = locate(name).path
            return next(
                (d for d in self._by_name.values() if d.is_open and d.place.path == path), None
            )
        return None

    async def close(self) -> None:
        await asyncio.gather(*(device.close() for device in set(self._by_name.values())))
