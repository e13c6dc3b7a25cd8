"""`aiotbrdma cp` of `job["folder"]`, timed as it times itself: from the connection on.

With `job["local"]`, GNU cp copies it within the host, which shows how fast the tmpfs takes pages.
"""

import filecmp
import os
import re
import shutil
import subprocess
import sys
import tempfile
import time

from benchmarks.contenders import wait_for_the_end

from support.processes import tell

COMMAND = (sys.executable, "-P", "-m", "aiotbrdma")


def serve(job):
    with subprocess.Popen([*COMMAND, "serve", job["folder"]], stdout=subprocess.PIPE) as server:
        server.stdout.readline()
        tell(None)
        wait_for_the_end()
        server.kill()


def _seconds_of_a_copy(job, copy):
    if job.get("local"):
        began = time.perf_counter()
        subprocess.run(["cp", "-r", job["folder"], copy], check=True)
        return time.perf_counter() - began
    output = subprocess.check_output([*COMMAND, "cp", f"{job['hosts'][0]}:", copy], text=True)
    nbytes = sum(entry.stat().st_size for entry in os.scandir(copy))
    return nbytes * 8 / 1e9 / float(re.search(r"(\S+) Gbit/s", output)[1])


def run(job, _):
    tell("warm")
    with tempfile.TemporaryDirectory(dir="/dev/shm") as scratch:  # a disk would set the pace
        for _ in range(2):  # a virtual machine's host gives it fresh pages slowly
            shutil.rmtree(copy := f"{scratch}/copy", ignore_errors=True)
            seconds = _seconds_of_a_copy(job, copy)
        names = os.listdir(job["folder"])
        assert filecmp.cmpfiles(job["folder"], copy, names, shallow=False)[0] == names
    tell({"seconds": seconds})
