"""Running contenders in turn, and printing their medians beside a reference."""

import contextlib
import importlib.util
import itertools
import json
import os
import shutil
import statistics
import subprocess
import tempfile
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from types import ModuleType

import psutil

from support import SECRET, network
from support.processes import spawn

PATIENCE_SECONDS = 120
# Some peers cannot listen on a port that was used a moment ago.
_ports = itertools.count(7600, 4)


class Skipped(Exception):
    pass


@dataclass
class Entry:
    label: str
    contender: ModuleType
    job: dict = field(default_factory=dict)
    target: str = ""
    # Called once the contender is warm. What it returns joins the result.
    meanwhile: Callable[[], dict] = dict
    # If it has one of its own.
    stage: "Stage | None" = None
    results: list[dict] = field(default_factory=list)

    def why_missing(self):
        module = getattr(self.contender, "NEEDS_MODULE", None)
        program = getattr(self.contender, "NEEDS_PROGRAM", None)
        variable = getattr(self.contender, "NEEDS_VARIABLE", None)
        if variable and not os.environ.get(variable):
            return f"skipped: no {variable}"
        if module and not importlib.util.find_spec(module):
            return f"skipped: no module {module}"
        return f"skipped: no {program}" if program and not shutil.which(program) else None


@dataclass
class Figure:
    unit: str
    of: Callable[[dict], float]


GIGABITS = Figure("Gbit/s", lambda result: result["nbytes"] * 8 / result["seconds"] / 1e9)
GIGABYTES = Figure("GB/s", lambda result: result["nbytes"] / result["seconds"] / 1e9)
MICROSECONDS = Figure("µs", lambda result: result["seconds"] * 1e6)
SECONDS = Figure("s", lambda result: result["seconds"])
THOUSANDS = Figure("k/s", lambda result: 1e-3 / result["seconds"])


@dataclass
class Stage:
    """Where the two processes run, and what every job there has in common."""

    namespaces: tuple = (None, None)
    job: dict = field(default_factory=lambda: {"hosts": ["127.0.0.1"], "interfaces": ["lo"]})
    env: dict = field(default_factory=lambda: {"UCX_NET_DEVICES": "lo"})
    links: list = field(default_factory=list)
    # More for each end.
    environments: tuple = ({}, {})


@contextlib.contextmanager
def one_host():
    """In a namespace where that is possible, since some peers listen on every address."""
    if network.why_unavailable():
        yield Stage()
    else:
        with network.Network(1) as hosts:
            yield Stage((hosts.hosts[0],) * 2)


@contextlib.contextmanager
def shaped_rails(*megabits, **options):
    if reason := network.why_unavailable():
        raise Skipped(reason)
    with network.Network() as hosts:
        hosts.join(*megabits, **options)
        names, addresses = zip(*((k.name, k.addresses[1]) for k in hosts.links), strict=True)
        multipath = [(host, "limits set subflows 8 add_addr_accepted 8") for host in hosts.hosts]
        multipath += [(hosts.hosts[1], f"endpoint add {at} signal") for at in addresses[1:]]
        for host, command in multipath:
            subprocess.run(["ip", "-n", host, "mptcp", *command.split()], check=False)
        env = {"UCX_TLS": "tcp", "UCX_NET_DEVICES": ",".join(names)}
        env |= {f"UCX_MAX_{kind}_RAILS": str(len(names)) for kind in ("RNDV", "RMA")}
        job = {"hosts": addresses, "interfaces": names, "namespaces": hosts.hosts}
        yield Stage(hosts.hosts, job, env, hosts.links)


def _hear(process):
    """Some peers print their own lines."""
    for line in process.stdout:
        with contextlib.suppress(ValueError):
            return json.loads(line)
    raise RuntimeError(f"a contender exited with status {process.wait()}")


def _thread_seconds(process):
    """By the scheduler's own count, which is finer than the ticks in /proc/PID/stat."""
    seconds = {}
    with contextlib.suppress(psutil.Error, OSError):
        for thread in psutil.Process(process.pid).threads():
            with open(f"/proc/{process.pid}/task/{thread.id}/schedstat") as file:
                seconds[thread.id] = int(file.read().split()[0]) / 1e9
    return seconds


@contextlib.contextmanager
def _start(function, arguments, namespace, env):
    env = env | {"AIOTBRDMA_SECRET": SECRET, "OPENBLAS_NUM_THREADS": "1", "OMP_NUM_THREADS": "1"}
    cores = arguments[0].get("cores") or os.sched_getaffinity(0)
    with (
        tempfile.TemporaryFile("w+") as errors,
        spawn(
            function,
            *arguments,
            namespace=namespace,
            env=env,
            stdin=subprocess.PIPE,
            stderr=errors,
            preexec_fn=lambda: os.sched_setaffinity(0, cores),
        ) as process,
    ):
        watchdog = threading.Timer(PATIENCE_SECONDS, process.kill)
        watchdog.start()
        try:
            yield process
        except RuntimeError as error:
            errors.seek(0)
            error.add_note(errors.read())
            raise
        finally:
            watchdog.cancel()


def run_once(entry, stage, job):
    contender, env = entry.contender, stage.env | job.get("env", {})
    ends = [(stage.namespaces[end], env | stage.environments[end]) for end in (0, 1)]
    with (
        _start(contender.serve, [job], *ends[1]) as server,
        _start(contender.run, [job, _hear(server)], *ends[0]) as client,
    ):
        _hear(client)
        began, before = time.monotonic(), [_thread_seconds(end) for end in (client, server)]
        result = job | entry.meanwhile() | _hear(client)
        result["elapsed"] = time.monotonic() - began
        result["threads"] = [
            [seconds - earlier.get(thread, 0) for thread, seconds in _thread_seconds(end).items()]
            for end, earlier in zip((client, server), before, strict=True)
        ]
        for end in (client, server):
            end.stdin.close()
            if end.wait():
                raise RuntimeError(f"{entry.label} failed, or its data arrived wrong")
    return result


@dataclass
class Rig:
    rounds: int
    seconds: float
    with_peers: bool
    plots: object

    def run(self, stage, entries, **job):
        for _ in range(self.rounds):
            for entry in entries:
                place = entry.stage or stage
                whole = {"depth": 1, "seconds": self.seconds} | place.job | job | entry.job
                if not entry.why_missing():
                    entry.results.append(run_once(entry, place, whole | {"port": next(_ports)}))

    def peers(self, *entries):
        return entries if self.with_peers else ()

    def race(self, title, stage, entries, figure, *, reference=None, **job):
        self.run(stage, entries, **job)
        show(title, entries, figure, reference)


def median_of(entry, figure):
    return statistics.median(map(figure.of, entry.results))


def cpu_per_gigabyte(result):
    return sum(map(sum, result["threads"])) / (result["operations"] * result["nbytes"] / 1e9)


def show(title, entries, figure, reference=None):
    """As Markdown. The reference is a number, or an entry whose ratio is taken round by round."""
    print(f"\n{title}\n\n| | {figure.unit} | range | ratio | target | CPU s/GB |")
    print("|---|--:|--:|--:|--:|--:|")
    for entry in entries:
        if not entry.results:
            print(f"| {entry.label} | {entry.why_missing()} | | | | |")
            continue
        figures, ratio, cpu = [figure.of(result) for result in entry.results], "", ""
        if isinstance(reference, Entry) and reference.results:
            pairs = zip(figures, map(figure.of, reference.results), strict=True)
            ratio = f"{statistics.median(ours / theirs for ours, theirs in pairs):.2f}"
        elif isinstance(reference, int | float):
            ratio = f"{statistics.median(figures) / reference:.1%}"
        if figure in (GIGABITS, GIGABYTES) and "operations" in entry.results[0]:
            cpu = f"{statistics.median(map(cpu_per_gigabyte, entry.results)):.2f}"
        low, middle, high = map(digits, (min(figures), statistics.median(figures), max(figures)))
        print(f"| {entry.label} | {middle} | {low}-{high} | {ratio} | {entry.target} | {cpu} |")
    print(end="", flush=True)


def digits(number):
    return f"{number:.{2 if number < 10 else 1 if number < 100 else 0}f}"
