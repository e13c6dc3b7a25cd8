"""Finding a stream's device, and saying what is wrong with it."""

import errno
import os
from pathlib import Path
from typing import NamedTuple

from aiotbrdma import thunderbolt
from aiotbrdma._devices import holder_of_lock, name_of_process

# The driver's own default, assumed for a device that configfs does not know.
DEFAULT_RING_FRAMES = 256
_ADVICE = {
    errno.ENXIO: "the cable is unplugged, or the peer has not loaded thunderbolt_stream",
    errno.ENOMEM: (
        "no DMA ring is left, which `aiotbrdma doctor` would show, or the kernel's memory is too "
        "fragmented for one, which `sudo sysctl vm.compact_memory=1` mends"
    ),
    errno.ECONNRESET: "the peer has closed the stream",
    errno.EAGAIN: "the stream has been closed again and again, and rests before it is opened",
    errno.EINVAL: "the stream has no HopIDs; run `sudo aiotbrdma setup`",
    errno.EACCES: "permission denied; `sudo aiotbrdma setup` gives your group the device",
    errno.EOPNOTSUPP: "this controller allows one tunnel a cable, and thunderbolt-net has it",
}


class Ends(NamedTuple):
    """What both ends of a stream can recognise it by. What is not known is empty."""

    hopids: tuple[int, ...] = ()
    controllers: tuple[str, ...] = ()

    def may_lead_to(self, *theirs: list[object]) -> bool:
        pairs = zip(self, theirs, strict=True)
        return all(not near or not far or list(near) == far[::-1] for near, far in pairs)


class Place(NamedTuple):
    """Where a stream is now."""

    path: Path
    ends: Ends = Ends()
    ring_frames: int = DEFAULT_RING_FRAMES


def find(name: str) -> Place:
    """Finds the stream's device. Numbers change with every plug, so each use looks it up anew."""
    path = (place := _locate(name, thunderbolt.read_topology())).path
    if not path.parent.is_dir() or not path.exists():
        raise FileNotFoundError(errno.ENOENT, f"there is no {path}")
    if path.is_block_device() or path.is_fifo() or (path.is_file() and path.stat().st_size):
        raise OSError(errno.ENOTTY, f"{path} is not a stream device")
    if not os.access(path, os.R_OK | os.W_OK):
        raise device_error(errno.EACCES, path)
    return place


def _locate(name: str, topology: thunderbolt.Topology) -> Place:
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


def device_error(number: int, path: Path) -> OSError:
    if number == errno.EBUSY:
        user = name_of_process(holder_of_lock(path))
        return OSError(number, f"{path} is in use by {user}, which does not lend it")
    return OSError(number, f"{path}: {_ADVICE.get(number) or os.strerror(number)}")
