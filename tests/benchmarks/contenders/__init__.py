"""What every contender uses: the data, the stopwatch, and the signal that a run is over."""

import asyncio
import sys
import time

import numpy as np

from support import pattern
from support.processes import tell

WARM_UP_SECONDS = 0.3


def payload(job):
    return pattern(job["nbytes"] * job["depth"]).copy()


def room(job):
    return np.full(job["nbytes"] * job["depth"], 0xFF, np.uint8)


def verify(array, job):
    assert np.array_equal(array, payload(job)), "the data arrived wrong"


def compute(job):
    """Keeps this thread busy for `job["computing"]` seconds."""
    end = time.perf_counter() + job.get("computing", 0)
    while time.perf_counter() < end:
        pass


def wait_for_the_end():
    sys.stdin.read()


def until_the_end():
    return asyncio.to_thread(wait_for_the_end)


class Stopwatch:
    """Iterate over it, and do one step in each turn."""

    def __init__(self, job):
        self._job = job
        self.times = []

    def __iter__(self):
        clock, times = time.monotonic, self.times
        end = clock() + WARM_UP_SECONDS
        yield
        while clock() < end:
            yield
        tell("warm")
        times.append(clock())
        end = times[0] + self._job["seconds"]
        while times[-1] < end or len(times) < 4:
            yield
            times.append(clock())

    def report(self, **more):
        steps = np.diff(self.times) / self._job["depth"]
        tell(
            {
                "seconds": np.median(steps),
                "mean": np.mean(steps),
                "p99": np.quantile(steps, 0.99),
                "operations": len(steps) * self._job["depth"],
                "times": self.times if self._job.get("timeline") else [],
            }
            | more
        )
        sys.stdin.readline()  # the rig reads our CPU time meanwhile
