"""Python with `job["arguments"]`, from its start to its exit."""

import subprocess
import sys

from benchmarks.contenders import Stopwatch, wait_for_the_end

from support.processes import tell


def serve(_):
    tell(None)
    wait_for_the_end()


def run(job, _):
    for _ in (watch := Stopwatch(job)):
        subprocess.run(
            [sys.executable, "-P", *job["arguments"]], stdout=subprocess.DEVNULL, check=True
        )
    watch.report()
