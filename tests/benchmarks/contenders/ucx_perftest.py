"""UCX's own benchmark, in C, with tagged messages. It does not check its data."""

import subprocess
import time

from support.processes import tell
from support.verbs_programs import under_run

NEEDS_PROGRAM = "ucx_perftest"


def _command(job, *words):
    """With `job["device"]` it runs on that device: ours, or "tcp" for UCX's own."""
    if job.get("device") == "aiotbrdma":
        return under_run("env", "UCX_TLS=rc", "UCX_NET_DEVICES=all", NEEDS_PROGRAM, *words)
    return [*(["env", "UCX_TLS=tcp"] if job.get("device") else []), NEEDS_PROGRAM, *words]


def serve(job):
    with subprocess.Popen(_command(job, "-p", str(job["port"])), stdout=subprocess.DEVNULL):
        time.sleep(1)
        tell(job["port"])


def run(job, port):
    is_ping_pong = job["nbytes"] <= 4096 and job["depth"] == 1
    count = min(max(2**30 // job["nbytes"], 16), 30_000 if is_ping_pong else 300_000)
    test = f"-t tag_{'lat' if is_ping_pong else 'bw'} -s {job['nbytes']} -n {count} -w {count // 8}"
    tell("warm")
    output = subprocess.check_output(
        _command(job, job["hosts"][0], "-p", str(port), "-f", *test.split()), text=True
    )
    microseconds = float(output.splitlines()[-1].split()[3])
    tell({"seconds": microseconds / 1e6 * (2 if is_ping_pong else 1)})
