"""One iperf3 on each rail: what the kernel can carry. It does not check its data."""

import json
import subprocess
import time

from support.processes import tell

NEEDS_PROGRAM = "iperf3"


def on_each_rail(job, options):
    return [
        subprocess.Popen(
            ["iperf3", "-J", "-p", str(job["port"] + at), *options.split(), host],
            stdout=subprocess.PIPE,
        )
        for at, host in enumerate(job["hosts"])
    ]


def serve(job):
    servers = on_each_rail(job, "-s -1 -B")
    time.sleep(0.3)
    tell(job["port"])
    for server in servers:
        server.communicate()


def run(job, _):
    tell("warm")
    clients = on_each_rail(job, f"-t {max(round(job['seconds']), 2)} -l 1M -c")
    reports = [json.loads(client.communicate()[0]) for client in clients]
    bits = sum(report["end"]["sum_received"]["bits_per_second"] for report in reports)
    tell({"seconds": job["nbytes"] * 8 / bits})
