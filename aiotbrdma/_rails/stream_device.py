"""A stream's device: finding it, and the system calls on it. Opening and closing may block."""

import contextlib
import errno
import fcntl
import os
import socket
from pathlib import Path
from typing import NamedTuple

from aiotbrdma import thunderbolt
from aiotbrdma._engine.native import Handle
from aiotbrdma._engine.rails import RailMaker
from aiotbrdma._errors import printable

# The driver's own default, assumed for a device that configfs does not know.
DEFAULT_RING_FRAMES = 256
_ADVICE = {
    errno.ENXIO: "the cable is unplugged, or the peer has not loaded thunderbolt_stream",
    errno.ENOMEM: "the controller has no DMA ring left; run `aiotbrdma doctor`",
    errno.EINVAL: "the stream has no HopIDs; run `sudo aiotbrdma setup`",
    errno.EACCES: "permission denied; `sudo aiotbrdma setup` gives your group the device",
    errno.EOPNOTSUPP: "this controller allows one tunnel a cable, and thunderbolt-net has it",
}


class Ends(NamedTuple):
    """What both ends of a stream can recognise it by. What is not known is empty."""

    hopids: tuple[int, ...] = ()
    controllers: tuple[str, ...] = ()


class Place(NamedTuple):
    """Where a stream is now."""

    path: Path
    ends: Ends = Ends()
    ring_frames: int = DEFAULT_RING_FRAMES


def locate(name: str, topology: thunderbolt.Topology) -> Place:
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
    ends = Ends((stream.in_hopid, stream.out_hopid), controllers)
    return Place(stream.device.resolve(), ends, stream.ring_size or DEFAULT_RING_FRAMES)


def device_error(number: int, path: Path | None = None) -> OSError:
    cause = _ADVICE.get(number) or os.strerror(number)
    return OSError(number, f"{path}: {cause}" if path else cause)


def _holder_of_lock(path: Path) -> str | None:
    """None also if the holder is in another container."""
    status = path.stat()
    file_id = f"{os.major(status.st_dev):02x}:{os.minor(status.st_dev):02x}:{status.st_ino}"
    with contextlib.suppress(OSError):
        for line in Path("/proc/locks").read_text().splitlines():
            if file_id in (words := line.split()) and words[1] == "FLOCK":
                program = Path(f"/proc/{words[4]}/comm").read_text().strip()
                return f"process {words[4]} ({printable(program)})"
    return None


def _in_use(path: Path, holder: str | None) -> OSError:
    remedy = "programs share streams while `aiotbrdma relay` runs on both hosts"
    return OSError(errno.EBUSY, f"{path} is in use by {holder or 'another process'}; {remedy}")


def check_unused(path: Path) -> None:
    """Without opening it, which would have to be undone by a close."""
    if holder := _holder_of_lock(path):
        raise _in_use(path, holder)


_descriptors: set[int] = set()


def _close(fd: int) -> None:
    _descriptors.discard(fd)
    with contextlib.suppress(OSError):
        os.close(fd)


def _close_in_child() -> None:
    for fd in list(_descriptors):
        _close(fd)


os.register_at_fork(after_in_child=_close_in_child)


class Device:
    def __init__(self, name: str) -> None:
        self.name = name
        self.place = Place(Path(name))
        self.fd = -1
        # While the engine has the device, this becomes readable when it gives it back.
        self.report_fd = -1

    def find(self) -> None:
        """Numbers change with every plug, so it is looked up anew for each opening."""
        self.place = locate(self.name, thunderbolt.read_topology())
        path = self.place.path
        if not path.parent.is_dir() or not path.exists():
            raise FileNotFoundError(errno.ENOENT, f"there is no {path}")
        if path.is_block_device() or path.is_fifo() or (path.is_file() and path.stat().st_size):
            raise OSError(errno.ENOTTY, f"{path} is not a stream device")
        if not os.access(path, os.R_OK | os.W_OK):
            raise device_error(errno.EACCES, path)

    def check_unused(self) -> None:
        check_unused(self.place.path)

    def open(self) -> None:
        self.find()
        path = self.place.path
        try:
            fd = os.open(path, os.O_RDWR | os.O_NONBLOCK | os.O_NOCTTY | os.O_CLOEXEC)
        except OSError as error:
            raise device_error(error.errno or errno.EIO, path) from None
        _descriptors.add(fd)
        try:
            # The driver lets two processes open one stream, and mixes their bytes.
            fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError:
            _close(fd)
            raise _in_use(path, _holder_of_lock(path)) from None
        self.fd = fd

    def close(self) -> None:
        for fd in (self.report_fd, self.fd):
            if fd >= 0:
                _close(fd)
        self.fd = self.report_fd = -1

    def read(self, nbytes: int) -> bytes | None:
        """None if nothing has arrived, and empty for the peer's close."""
        try:
            return os.read(self.fd, nbytes)
        except OSError as error:
            if error.errno in (errno.EAGAIN, errno.EIO):  # the second is a damaged frame
                return None
            raise device_error(error.errno or errno.EIO) from None

    def write(self, data: bytes) -> None:
        """As one frame. What finds no room is lost, as on the cable."""
        with contextlib.suppress(BlockingIOError):
            os.write(self.fd, data)

    def lend(self, maker: RailMaker, ring_frames: int) -> Handle:
        with self.lend_out() as borrowers_end:
            try:
                return maker.stream(self.fd, borrowers_end.fileno(), ring_frames)
            except OSError:
                _close(self.report_fd)
                self.report_fd = -1
                raise

    def lend_out(self) -> socket.socket:
        """The borrower reports on this socket, or closes it, when it has let go of the device."""
        ours, borrowers_end = socket.socketpair(type=socket.SOCK_STREAM | socket.SOCK_NONBLOCK)
        self.report_fd = ours.detach()
        _descriptors.add(self.report_fd)
        return borrowers_end

    def recall(self) -> None:
        ours = socket.socket(fileno=self.report_fd)
        with contextlib.suppress(OSError):
            ours.shutdown(socket.SHUT_WR)
        ours.detach()

    def take_back(self) -> int | None:
        """None while the engine has it. Then the error number that it met, or 0."""
        try:
            report = os.read(self.report_fd, 1)
        except BlockingIOError:
            return None
        except ConnectionResetError:  # a borrower has died
            report = b""
        _close(self.report_fd)
        self.report_fd = -1
        return report[0] if report else 0
