"""`aiotbrdma cp` of `job["folder"]`, timed as it times itself: from the connection on."""

import filecmp
import os
import re
import shutil
import subprocess
import sys
import tempfile

from benchmarks.contenders import wait_for_the_end

from support.processes import tell

COMMAND = (sys.executable, "-P", "-m", "aiotbrdma")


def serve(job):
    with subprocess.Popen([*COMMAND, "serve", job["folder"]], stdout=subprocess.PIPE) as server:
        server.stdout.readline()
        tell(None)
        wait_for_the_end()
        server.kill()


def run(job, _):
    tell("warm")
    with tempfile.TemporaryDirectory(dir="/dev/shm") as scratch:  # a disk would set the pace
        for _ in range(2):  # a virtual machine's host gives it fresh pages slowly
            shutil.rmtree(copy := f"{scratch}/copy", ignore_errors=True)
            output = subprocess.check_output(
                [*COMMAND, "cp", f"{job['hosts'][0]}:", copy], text=True
            )
        names = os.listdir(job["folder"])
        assert filecmp.cmpfiles(job["folder"], copy, names, shallow=False)[0] == names
    tell({"seconds": job["nbytes"] * 8 / 1e9 / float(re.search(r"(\S+) Gbit/s", output)[1])})
