"""What `run --hosts` starts on each host. It runs the command, and ends all that this has started.

It reads orders, each a line of JSON. Each line that it writes begins with a letter that says what
it is. When its input ends without the order to leave, the job has failed or was stopped.
"""

import contextlib
import ctypes
import json
import os
import random
import re
import shutil
import signal
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Iterator
from typing import IO, Any

import psutil

OUTPUT, ERRORS, REPORT = b"o", b"e", b"n"
MAX_LINE_BYTES = 1 << 16
GRACE_SECONDS = 5.0
# Inside the range that firewalls let through, and below those that the library picks.
_MASTER_PORTS = range(7480, 7520)
_SET_SUBREAPER = 36
# For the last lines, where a daemon keeps the pipe open. And between signs of life, by which a dead
# connection is found.
_DRAIN_SECONDS, _PULSE_SECONDS = 1.0, 5.0

_writing = threading.Lock()


def _write(kind: bytes, *lines: bytes) -> None:
    with _writing, contextlib.suppress(OSError):  # our input then ends too
        data = memoryview(b"".join(kind + line + b"\n" for line in lines))
        while data:
            data = data[os.write(1, data) :]


def _tell(**report: object) -> None:
    _write(REPORT, json.dumps(report).encode())


def _free_port() -> int:
    for port in random.sample(_MASTER_PORTS, len(_MASTER_PORTS)):
        with contextlib.suppress(OSError), socket.create_server(("", port)):
            return port
    return 0


def _bytes_of(text: str) -> bytes:
    """The two hosts may have different encodings."""
    return text.encode("latin-1")


def _prepare(job: dict[str, Any]) -> None:
    """The command then finds what it would have found where it was typed."""
    os.environb.update({_bytes_of(k): _bytes_of(v) for k, v in job["variables"].items()})
    programs, path = os.path.dirname(sys.executable), os.get_exec_path()
    if programs not in path:
        os.environ["PATH"] = os.pathsep.join([programs, *path])
    places = [os.path.expanduser(_bytes_of(place)) for place in job["directories"]]
    if place := next(filter(os.path.isdir, places), None):
        os.chdir(place)
    else:
        _write(ERRORS, b"there is no %s here, so this runs in %s" % (places[0], os.getcwdb()))


def _lines_of(pipe: IO[bytes]) -> Iterator[list[bytes]]:
    """A progress bar's carriage return ends a line too, and an overlong one is cut."""
    rest, was_return = b"", False
    while part := os.read(pipe.fileno(), MAX_LINE_BYTES):
        text = rest + (part.removeprefix(b"\n") if was_return else part)
        *lines, rest = re.split(rb"\r\n?|\n", text)
        if len(rest) >= MAX_LINE_BYTES:
            lines, rest = [*lines, rest], b""
        was_return = part.endswith(b"\r")
        yield lines
    yield [rest] if rest else []


class _Command:
    def __init__(self, words: list[bytes]) -> None:
        # A process whose parent ends then becomes our child, and so stays in sight.
        ctypes.CDLL(None).prctl(_SET_SUBREAPER, 1, 0, 0, 0)
        pipe = subprocess.PIPE
        self._process = subprocess.Popen(
            words, stdin=subprocess.DEVNULL, stdout=pipe, stderr=pipe, start_new_session=True
        )
        self._pumps = [
            threading.Thread(target=self._pump, args=job, daemon=True)
            for job in ((OUTPUT, self._process.stdout), (ERRORS, self._process.stderr))
        ]
        for thread in (*self._pumps, threading.Thread(target=self._reap, daemon=True)):
            thread.start()

    def _pump(self, kind: bytes, pipe: IO[bytes]) -> None:
        for lines in _lines_of(pipe):
            _write(kind, *lines)

    def _reap(self) -> None:
        with contextlib.suppress(ChildProcessError):
            while True:
                pid, status = os.wait()
                if pid == self._process.pid:
                    self._process.returncode = os.waitstatus_to_exitcode(status)
                    _tell(status=self._process.returncode)

    def drain(self) -> None:
        """A slow reader is waited for, and a pipe that a daemon keeps open is not."""
        for pump in self._pumps:
            pump.join(_DRAIN_SECONDS)
            for _ in range(2):  # a full pipe, and what was read before
                with _writing:
                    pass
                pump.join(_DRAIN_SECONDS / 10)

    def end_all(self, number: int) -> None:
        end, told = time.monotonic() + GRACE_SECONDS, set[psutil.Process]()
        while family := psutil.Process().children(recursive=True):
            for process in family:
                with contextlib.suppress(psutil.Error):
                    if time.monotonic() > end:
                        process.kill()
                    elif process not in told:
                        process.send_signal(number)
                        process.resume()
            if time.monotonic() > end + GRACE_SECONDS:  # it is another user's, or hangs in a driver
                return _write(ERRORS, b"process %d cannot be ended" % family[0].pid)
            told.update(family)
            time.sleep(0.02)
        return None


def _pulse() -> None:
    while True:
        time.sleep(_PULSE_SECONDS)
        _tell()


def _order() -> dict[str, Any]:
    order: dict[str, Any] = json.loads(sys.stdin.buffer.readline() or "{}")
    return order


def main() -> None:
    # Handlers, since the command would inherit a signal that is ignored.
    signal.signal(signal.SIGINT, lambda *_: None)
    for number in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, lambda *_: sys.exit(1))
    _tell(port=_free_port())
    if "command" not in (job := _order()):
        return
    _prepare(job)
    words = [_bytes_of(word) for word in job["command"]]
    _tell(has_command=bool(shutil.which(words[0])))
    if not _order().get("start"):
        return
    threading.Thread(target=_pulse, daemon=True).start()
    run = [os.fsencode(word) for word in (sys.executable, "-P", "-m", "aiotbrdma", *job["options"])]
    command, last = _Command([*run, b"--", *words]), {}
    try:
        last = _order()
    finally:
        for number in (signal.SIGTERM, signal.SIGHUP):
            signal.signal(number, signal.SIG_IGN)
        if not last.get("leave"):
            command.end_all(last.get("signal", signal.SIGTERM))
        command.drain()


if __name__ == "__main__":
    main()
