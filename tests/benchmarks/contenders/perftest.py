"""Debian's perftest under `aiotbrdma run`. It does not check its data."""

import subprocess
import sys
import time

from support.processes import tell

NEEDS_PROGRAM = "ib_write_bw"


def _command(job):
    length = ["-n", "2000"] if job["test"].endswith("lat") else ["-D", "4", "-f", "1"]
    test = [job["test"], "-F", "-s", str(job["nbytes"]), "-p", str(job["port"]), *length]
    test += job.get("options", [])
    return [sys.executable, "-P", "-m", "aiotbrdma", "run", *job.get("rails", ()), "--", *test]


def serve(job):
    with subprocess.Popen(_command(job), stdout=subprocess.DEVNULL):
        time.sleep(1.5)
        tell(job["port"])


def run(job, _):
    with subprocess.Popen(
        [*_command(job), job["hosts"][0]], stdout=subprocess.PIPE, text=True
    ) as client:
        time.sleep(1)
        tell("warm")
        row = client.stdout.read().splitlines()[-2].split()
    # The typical latency in µs, or the average in MiB a second.
    is_latency = job["test"].endswith("lat")
    tell({"seconds": float(row[4]) / 1e6 if is_latency else job["nbytes"] / float(row[3]) / 2**20})
