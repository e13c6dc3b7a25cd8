"""NCCL's own IB transport under `aiotbrdma run`, with eight requests of 512 KiB in flight. Its
socket transport cannot be set beside it, since that needs a GPU."""

import os
import statistics
import subprocess
import tempfile
import time

from support.processes import tell
from support.verbs_programs import nccl_command, nccl_libraries, under_run

NEEDS_VARIABLE = "AIOTBRDMA_TEST_NCCL"
_REQUESTS_IN_A_PASS = 512


def _start(job, directory, role, **pipes):
    command = nccl_command(nccl_libraries()[0], "ncclNetIb", directory, role, "stream")
    return subprocess.Popen(
        under_run(*command),
        env=os.environ | {"NCCL_SOCKET_IFNAME": job["interfaces"][0]},
        **pipes,
    )


def serve(job):
    with tempfile.TemporaryDirectory() as directory, _start(job, directory, "receive") as receiver:
        tell(directory)
        assert not receiver.wait()


def run(job, directory):
    with _start(job, directory, "send", stdin=subprocess.PIPE, stdout=subprocess.PIPE) as sender:
        sender.stdout.readline()
        tell("warm")
        time.sleep(job["seconds"])
        passes = sender.communicate()[0].split()
    assert not sender.returncode
    tell({"seconds": statistics.median(map(float, passes)) / _REQUESTS_IN_A_PASS})
