"""The rows of `aiotbrdma cp` to many hosts, and of many small files beside rsync."""

import filecmp
import os
import re
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil

from benchmarks.relays import report, with_relays

from support import MIB, SECRET, network, pattern
from support.processes import start
from support.relays import hosts_in_line

MODEL_BYTES, SMALL_FILES = 256 * MIB, 100_000


def _spread(hosts, scratch, shell, destination):
    """The seconds of the slowest host, by its own word, and of the whole command."""
    words, began = ("cp", "--rsh", shell, "model", f"{destination}:"), time.perf_counter()
    said = hosts.command(0, *words, cwd=scratch / "box0", stderr=subprocess.DEVNULL).stdout.read()
    whole, names = time.perf_counter() - began, os.listdir(scratch / "box0/model")
    copies = list(scratch.glob("box[1-9]/model"))
    assert len(copies) == (len(hosts.links) - 1 if destination == "all" else 1)
    for copy in copies:
        assert filecmp.cmpfiles(scratch / "box0/model", copy, names, shallow=False)[0] == names
        shutil.rmtree(copy)
    return max(map(float, re.findall(r" in (\S+) s", said))), whole


def cp_to_all(rig):
    rows = []
    for size, megabits in ((4, 200), (5, 200), (4, 500)):
        wire = MODEL_BYTES * 8 / (2 * megabits * 1e6)
        ring = hosts_in_line(size, megabits, ring=True, bare=True)
        with with_relays(ring) as hosts, tempfile.TemporaryDirectory(dir="/dev/shm") as name:
            shell = f"sh {hosts.remote_shell(scratch := Path(name))}"
            (scratch / "box0/model").mkdir()
            for shard in range(4):
                (scratch / f"box0/model/{shard}").write_bytes(pattern(MODEL_BYTES // 4, shard))
            for to, target in (("box2", ""), ("all", "1.4")):
                times = [_spread(hosts, scratch, shell, to) for _ in range(rig.rounds)]
                copying, whole = map(statistics.median, zip(*times, strict=True))
                figure = f"{copying / wire:.2f}: {copying:.2f} s, or {whole:.2f} s with its start"
                rows.append((f"A ring of {size} at {megabits} Mbit/s, to {to}", figure, target))
    report("A copy of 256 MiB, as a multiple of the time that two cables need", rows)


def _cpu_seconds(host, *command):
    """Of the whole machine, which has both ends."""

    def busy():
        times = psutil.cpu_times()
        return times.user + times.system + times.irq + times.softirq

    before = busy()
    subprocess.run(["ip", "netns", "exec", host, *command], check=True, capture_output=True)
    return busy() - before


def cp_small_files(rig):
    os.environ["AIOTBRDMA_SECRET"] = SECRET
    with network.Network() as net, tempfile.TemporaryDirectory(dir="/dev/shm") as scratch:
        net.join(2000)
        source, copy = Path(scratch, "source"), Path(scratch, "copy")
        for number in range(SMALL_FILES):
            (folder := source / str(number // 500)).mkdir(parents=True, exist_ok=True)
            (folder / f"{number}.json").write_bytes(os.urandom(100 + number % 4000))
        settings = Path(scratch, "rsyncd.conf")
        settings.write_text(f"[m]\npath = {source}\nuid = 0\nreverse lookup = no\n")
        tool, there = (sys.executable, "-P", "-m", "aiotbrdma"), {"namespace": net.hosts[1]}
        commands = {
            "rsync": ("rsync", "-a", "10.77.0.2::m/", copy),
            "ours": (*tool, "cp", "10.77.0.2:.", copy),
        }
        daemon = "rsync", "--daemon", "--no-detach", f"--config={settings}"
        with (
            start(*daemon, stdin=subprocess.DEVNULL, **there),
            start(*tool, "serve", source, **there) as server,
        ):
            server.stdout.readline()
            costs = {name: [] for name in commands}
            for name in [*commands] * rig.rounds:
                shutil.rmtree(copy, ignore_errors=True)
                costs[name].append([_cpu_seconds(net.hosts[0], *commands[name]) for _ in range(2)])
                subprocess.run(["diff", "-rq", source, copy], check=True)
    rows = []
    for at, what in enumerate(("The first copy", "Again, with nothing changed")):
        ours, theirs = (statistics.median(c[at] for c in costs[n]) for n in ("ours", "rsync"))
        rows.append((what, f"{ours / theirs:.1f}: {ours:.2f} s beside {theirs:.2f} s", "3"))
    report("The CPU time of 100,000 small files, as a multiple of rsync's", rows)


ROWS = [cp_to_all, cp_small_files]
