"""UCX's own benchmark, in C, with tagged messages. It does not check its data."""

import subprocess
import time

from support.processes import tell

NEEDS_PROGRAM = "ucx_perftest"


def serve(job):
    with subprocess.Popen([NEEDS_PROGRAM, "-p", str(job["port"])], stdout=subprocess.DEVNULL):
        time.sleep(0.5)
        tell(job["port"])


def run(job, port):
    is_ping_pong = job["nbytes"] <= 4096 and job["depth"] == 1
    count = min(max(2**30 // job["nbytes"], 16), 30_000 if is_ping_pong else 300_000)
    test = f"-t tag_{'lat' if is_ping_pong else 'bw'} -s {job['nbytes']} -n {count} -w {count // 8}"
    tell("warm")
    output = subprocess.check_output(
        [NEEDS_PROGRAM, job["hosts"][0], "-p", str(port), "-f", *test.split()], text=True
    )
    microseconds = float(output.splitlines()[-1].split()[3])
    tell({"seconds": microseconds / 1e6 * (2 if is_ping_pong else 1)})
