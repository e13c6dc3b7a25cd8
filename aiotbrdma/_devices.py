"""Who has a stream's device open, and having its keeper close it."""

import contextlib
import errno
import hashlib
import json
import os
import socket
from pathlib import Path

from aiotbrdma._errors import printable

_CLOSING_SECONDS = 3.0


def keeper_address(path: Path) -> str:
    """A container may have a node of its own for the same device."""
    device = path.stat().st_rdev or hashlib.sha256(bytes(path.resolve())).hexdigest()[:32]
    return f"\0aiotbrdma-keeper/{device}"


def name_of_process(pid: object) -> str:
    with contextlib.suppress(OSError):
        return f"process {pid} ({printable(Path(f'/proc/{pid}/comm').read_text().strip())})"
    return "another process"  # as in another container


def holder_of_lock(path: Path) -> str | None:
    status = path.stat()
    file_id = f"{os.major(status.st_dev):02x}:{os.minor(status.st_dev):02x}:{status.st_ino}"
    locks = (line.split() for line in Path("/proc/locks").read_text().splitlines())
    return next((words[4] for words in locks if file_id in words and words[1] == "FLOCK"), None)


def close_stream(path: Path) -> None:
    """Raises OSError if a program is using it."""
    if not path.exists():
        return
    user = None
    with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as sock:
        sock.settimeout(_CLOSING_SECONDS)
        with contextlib.suppress(ConnectionError):
            sock.connect(keeper_address(path))
            sock.send(b'{"closes": true}')
            user = json.loads(sock.recv(4096) or "{}").get("borrower")
    if user := user or holder_of_lock(path):
        raise OSError(errno.EBUSY, f"{path} is in use by {name_of_process(user)}; stop that first")
