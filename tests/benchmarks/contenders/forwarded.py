"""Programs that know only TCP, through `aiotbrdma expose` and `forward`."""

import contextlib
import json
import subprocess
import time

from benchmarks.contenders import wait_for_the_end

from support.processes import python, start, tell

NEEDS_PROGRAM = "iperf3"


@contextlib.contextmanager
def ready(*words):
    with python("-m", "aiotbrdma", *words) as process:
        assert process.stdout.readline()
        yield


def exposed(port):
    return ready("expose", port)


def forwarded(job, port):
    return ready("forward", f"{job['hosts'][0]}:{port}")


def serve(job):
    iperf = "iperf3", "-s", "-B", "127.0.0.1", "-p", job["port"]
    with start(*iperf, stdout=subprocess.DEVNULL), exposed(job["port"]):
        tell(job["port"])
        wait_for_the_end()


def run(job, port):
    """One stream of iperf3, which does not check its data."""
    with forwarded(job, port):
        time.sleep(1)  # for all rails to be found
        tell("warm")
        options = f"-J -c 127.0.0.1 -p {port} -l 1M -O 1 -t {max(round(job['seconds']), 2)}"
        report = json.loads(subprocess.check_output(["iperf3", *options.split()]))
    tell({"seconds": job["nbytes"] * 8 / report["end"]["sum_received"]["bits_per_second"]})
