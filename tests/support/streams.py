"""Streams to test on: the FUSE stand-in, or the kernel's own driver on a simulated cable."""

import collections
import contextlib
import functools
import itertools
import os
import signal
import subprocess
import tempfile
import time
from pathlib import Path
from types import SimpleNamespace

import pytest

from aiotbrdma import thunderbolt
from aiotbrdma._devices import holder_of_lock

from support.native import build

GENERATIONS = {"early 7.2": 720, "7.2": 72, "7.3": 73, "7.4": 74}
SIMULATED_CABLE = Path("/sys/module/tbsim/parameters")


class StandInStream:
    def __init__(self, process, directory, number):
        self._process, self._number = process, number
        self.paths = [directory / f"{end}{number}" for end in "ab"]
        self.client_url, self.server_url = (f"tb://{path}" for path in self.paths)

    def set(self, **settings):
        """`damage` and `loss` hit one frame in that many. See stand_in.c for the others."""
        for name, value in settings.items():
            print(self._number, name, int(value), file=self._process.stdin, flush=True)
            words = self._process.stdout.readline().split()
        return SimpleNamespace(**{w.split("=")[0]: int(w.split("=")[1]) for w in words})

    def counts(self):
        return self.set(count=0)

    def plug(self, plugged):
        self.set(plugged=plugged)


@functools.cache
def _program():
    if not os.access("/dev/fuse", os.W_OK) or not Path("/usr/include/fuse3").is_dir():
        pytest.skip("the stand-in for streams needs /dev/fuse and libfuse3-dev")
    return build("stand_in")


@contextlib.contextmanager
def stand_in(count=1, *, early_data=0, lone_closes=0, **settings):
    """Fails the test if any frame, of data or a CLOSE, went to an end that was not open.

    A test of a case in which that cannot be avoided gives the most `lone_closes` that it can cause.
    """
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with (
        tempfile.TemporaryDirectory() as directory,
        subprocess.Popen([_program(), directory], **pipes) as process,
    ):
        if process.stdout.readline() != "mounted\n":
            pytest.skip("this user may not mount a FUSE file system")
        streams = [StandInStream(process, Path(directory), number) for number in range(count)]
        for stream in streams:
            stream.set(**{"close_ms": 20} | settings)
        yield streams
        counts = [stream.counts() for stream in streams]
        closes = sum(count.lone_closes for count in counts)
        assert sum(count.early_writes for count in counts) - closes == early_data
        assert closes <= lone_closes, f"{closes} CLOSE frames went to an end that was not open"


class DriverStream:
    client_url, server_url = "tb:///dev/tbstream0", "tb://1-1.0/data"
    paths = (Path("/dev/tbstream0"), Path("/dev/tbstream1"))

    def plug(self, plugged):
        (SIMULATED_CABLE / "plugged").write_text(str(int(plugged)))

    def counts(self):
        names = ("starts", "lone_data", "lone_close", "stuck_at_stop")
        return collections.Counter({n: int((SIMULATED_CABLE / n).read_text()) for n in names})

    def damage_next_frame(self):
        (SIMULATED_CABLE / "corrupt").write_text("1")


def close_driver_streams():
    """Ends their keepers, which may be in other network namespaces."""
    paths = sorted(Path("/dev").glob("tbstream*"))
    for pid in filter(None, list(map(holder_of_lock, paths))):
        os.kill(int(pid), signal.SIGTERM)
    for _ in range(200):
        if not any(map(holder_of_lock, paths)):
            return time.sleep(1)  # a close takes half a second more
        time.sleep(0.1)
    return pytest.fail("a stream stays open")


@contextlib.contextmanager
def driver_streams(count):
    """The simulated cable's own, and more. All are closed at first."""
    close_driver_streams()
    streams, services = [DriverStream()], [s.service for s in thunderbolt.read_topology().streams]
    for hopid in range(12, 11 + count):
        ends = [thunderbolt.create_stream(at, f"more{hopid}", hopid=hopid) for at in services]
        streams.append(SimpleNamespace(paths=[end.device for end in ends]))
    try:
        yield streams
    finally:
        close_driver_streams()
        for hopid, service in itertools.product(range(12, 11 + count), services):
            thunderbolt.remove_stream(service, f"more{hopid}")


@contextlib.contextmanager
def joined_stream():
    if SIMULATED_CABLE.exists():
        yield DriverStream()
    else:
        with stand_in() as (stream,):
            yield stream
