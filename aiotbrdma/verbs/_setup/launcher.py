"""Starting a verbs program on our libibverbs.

The command replaces this process, so its status, signals and streams are simply its own. A helper
stays behind, and sets rails up for each process of the command that opens the device.
"""

import os
import secrets
import signal
import socket
import traceback
from collections.abc import Sequence
from typing import Any, NoReturn

from aiotbrdma import _settings
from aiotbrdma._engine.native import BUILT
from aiotbrdma.verbs._setup import helper

LIBRARY = BUILT / "libibverbs" / "libibverbs.so.1"
NOT_BUILT = (
    "this aiotbrdma was built without the verbs headers, of rdma-core 36 or newer. Install them "
    "(on Debian: apt install libibverbs-dev), then reinstall it with pip's --force-reinstall "
    "--no-cache-dir"
)


def launch(command: Sequence[str], rails: Sequence[str], **options: Any) -> NoReturn:
    """`options` are the endpoints'. Raises OSError if the command cannot be started."""
    name = f"aiotbrdma/launcher/{secrets.token_hex(8)}"
    server = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    server.bind(f"\0{name}")
    server.listen(socket.SOMAXCONN)
    command_fd = os.pidfd_open(os.getpid())
    # Twice, so that the command has no child that it does not know.
    if not (child := os.fork()):
        try:
            os.setsid()
            if not os.fork():
                _keep_only(server.fileno(), command_fd)
                helper.serve(server, command_fd, rails, options)
        except BaseException:
            traceback.print_exc()
        finally:
            os._exit(0)
    os.waitpid(child, 0)
    # Python ignores these two, and the command would inherit that.
    for number in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(number, signal.SIG_DFL)
    paths = filter(None, [str(LIBRARY.parent), os.environ.get("LD_LIBRARY_PATH")])
    settings = {"LD_LIBRARY_PATH": ":".join(paths), _settings.LAUNCHER: name}
    os.execvpe(command[0], list(command), os.environ | settings)


def _keep_only(*needed: int) -> None:
    """And standard error. Whoever waits for the end of the command's pipes must not wait for us."""
    nothing = os.open(os.devnull, os.O_RDWR)
    for fd in map(int, os.listdir("/proc/self/fd")):
        if fd not in (2, nothing, *needed):
            os.dup2(nothing, fd)
