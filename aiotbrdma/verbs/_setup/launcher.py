"""Starting a verbs program on our libibverbs.

The command replaces this process, so its status, signals and streams are simply its own. A helper
stays behind, and sets rails up for each process of the command that opens the device.
"""

import os
import secrets
import shutil
import signal
import socket
import tempfile
import traceback
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NoReturn

from aiotbrdma._control.discovery.interfaces import InterfaceFilter
from aiotbrdma._engine.native import process_fd
from aiotbrdma.verbs._setup import device_files, environment
from aiotbrdma.verbs._setup.helper import Helper
from aiotbrdma.verbs._setup.speed import port_megabits

LIBRARY = environment.LIBRARIES / "libibverbs.so.1"
MANAGER_LIBRARY = environment.LIBRARIES / "librdmacm.so.1"
NO_MANAGER = (
    "programs that use rdma_cm will find no device: this aiotbrdma was built without its headers "
    "(on Debian: apt install librdmacm-dev)"
)
NOT_BUILT = (
    "this aiotbrdma was built without the verbs headers, of rdma-core 36 or newer. Install them "
    "(on Debian: apt install libibverbs-dev librdmacm-dev), then reinstall it with pip's "
    "--force-reinstall --no-cache-dir"
)


def launch(command: Sequence[str], rails: Sequence[str], **options: Any) -> NoReturn:
    """`options` are the endpoints'. Raises OSError if the command cannot be started."""
    name = f"aiotbrdma/launcher/{secrets.token_hex(8)}"
    server = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    server.bind(f"\0{name}")
    server.listen(socket.SOMAXCONN)
    scratch = Path(tempfile.mkdtemp(prefix="aiotbrdma-run-"))
    device_files.write_tree(scratch, port_megabits(rails, InterfaceFilter(None)))
    variables = environment.prepare(scratch, name)
    command_fd = process_fd(os.getpid())
    # Twice, so that the command has no child that it does not know.
    if not (child := os.fork()):
        try:
            os.setsid()
            if not os.fork():
                _keep_only(server.fileno(), command_fd)
                try:
                    (helper := Helper(server, name, rails, options)).serve(command_fd)
                    helper.tell_of_disuse(scratch)
                finally:
                    shutil.rmtree(scratch, ignore_errors=True)
        except BaseException:
            traceback.print_exc()
        finally:
            os._exit(0)
    os.waitpid(child, 0)
    # Python ignores these two, and the command would inherit that.
    for number in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(number, signal.SIG_DFL)
    os.execvpe(command[0], list(command), variables)


def _keep_only(*needed: int) -> None:
    """And standard error. Whoever waits for the end of the command's pipes must not wait for us."""
    nothing = os.open(os.devnull, os.O_RDWR)
    for fd in map(int, os.listdir("/proc/self/fd")):
        if fd not in (2, nothing, *needed):
            os.dup2(nothing, fd)
