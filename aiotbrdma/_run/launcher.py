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
from typing import NoReturn

from aiotbrdma._control.discovery.interfaces import InterfaceFilter
from aiotbrdma._control.discovery.speed import port_megabits
from aiotbrdma._engine.native import process_fd
from aiotbrdma._run import device_files, environment
from aiotbrdma._run.helper import Helper

LIBRARY = environment.LIBRARIES / "libibverbs.so.1"
MANAGER_LIBRARY = environment.LIBRARIES / "librdmacm.so.1"
NO_MANAGER = (
    "programs that use rdma_cm will find no device: this aiotbrdma was built without its headers "
    "(on Debian: apt install librdmacm-dev)"
)
HOW_TO_BUILD = (
    "install the headers of rdma-core 36 or newer (on Debian: apt install libibverbs-dev "
    "librdmacm-dev), then reinstall it with pip's --force-reinstall --no-cache-dir"
)
NOT_BUILT = f"this aiotbrdma was built without the verbs headers; {HOW_TO_BUILD}"


def launch(command: Sequence[str], rails: Sequence[str]) -> NoReturn:
    """Raises OSError if the command cannot be started."""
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
                for number in (signal.SIGINT, signal.SIGTERM):  # it ends with the command
                    signal.signal(number, lambda *_: None)
                _keep_only(server.fileno(), command_fd)
                try:
                    (helper := Helper(server, name, rails, scratch)).serve(command_fd)
                    helper.tell_of_disuse()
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
