"""The rows with `aiotbrdma relay` on every host."""

import asyncio
import contextlib
import itertools
import os
import select
import socket
import subprocess
import sys
import tempfile
import time
from datetime import timedelta
from pathlib import Path

import numpy as np
import psutil

import aiotbrdma as rdma
import aiotbrdma.sync
from benchmarks.contenders import iperf, ours
from benchmarks.on_one_host import writes_and_reads
from benchmarks.rig import GIGABITS, MICROSECONDS, Entry, Figure, Stage, show

from support import KIB, MIB, SECRET
from support.processes import tell
from support.relays import (
    ask,
    connected,
    harm_each_in_turn,
    hosts_in_line,
    hosts_on_streams,
    until,
    working,
)

RING_RATE = 1_250_000_000


@contextlib.contextmanager
def with_relays(hosts_manager):
    os.environ["AIOTBRDMA_SECRET"] = SECRET
    with hosts_manager as hosts:
        asyncio.run(hosts.start_relays(stderr=subprocess.DEVNULL))
        time.sleep(5)  # until links that seemed slow have been measured again
        yield hosts


@contextlib.contextmanager
def on_streams():
    with tempfile.TemporaryDirectory() as directory:
        streams = hosts_on_streams(Path(directory), rate=RING_RATE // 4)
        with with_relays(streams) as hosts:
            hosts.links[0].shape(200)
            yield hosts


def stage_of(hosts, to):
    job = {"hosts": [f"box{to}"], "finds": True}
    ends = (0, to)
    return Stage(
        [hosts.net.hosts[at] for at in ends], job, {}, [], [hosts.environments[at] for at in ends]
    )


def report(title, rows):
    print(f"\n{title}\n\n| | | target |\n|---|--:|--:|")
    for row in rows:
        print(f"| {' | '.join(row)} |", flush=True)


def ring(rig):
    with with_relays(hosts_in_line(4, ring=True, bare=True)) as hosts:
        title = "16 MiB to the opposite host of a ring of four, with cables of 500 Mbit/s"
        plain = Entry("iperf3 to that host's address", iperf, {"hosts": [hosts.addresses[2]]})
        entries = [*writes_and_reads("", "90%"), *rig.peers(plain)]
        rig.race(title, stage_of(hosts, 2), entries, GIGABITS, reference=1, nbytes=16 * MIB)


def _busy_cores():
    """Of the whole machine, since the kernel forwards on no process's account."""
    return {"cores": psutil.cpu_percent(0.8) / 100 * psutil.cpu_count()}


def hops(rig):
    for megabits, what, nbytes in [
        (0, "64 bytes", 64),
        (2000, "16 MiB", 16 * MIB),
        (0, "16 MiB", 16 * MIB),
    ]:
        with with_relays(hosts_in_line(4, megabits, ring=True, bare=True)) as hosts:
            entries = [
                Entry(label, ours, {"work": "write"}, goal, _busy_cores, stage_of(hosts, to))
                for label, goal, to in [
                    ("a neighbour", "", 1),
                    ("the opposite host", "2" * (nbytes < KIB), 2),
                ]
            ]
            cables = f"{megabits} Mbit/s" if megabits else "veth"
            figure = GIGABITS if nbytes > KIB else MICROSECONDS
            title = f"A write of {what} on a ring of {cables}"
            rig.race(title, None, entries, figure, reference=entries[0], nbytes=nbytes)
        if megabits:
            cost = Figure("s/GB", lambda r: r["cores"] * r["seconds"] / r["nbytes"] * 1e9)
            show("The whole machine's CPU time there", entries, cost)


def _echo():
    with socket.create_server(("", 9000)) as listener:
        tell("listening")
        with listener.accept()[0] as sock:
            while data := sock.recv(1 << 16):
                sock.sendall(data)


def _longest_pauses(address):
    """For each line of input, the longest wait for an echo since the last."""
    longest, sock = 0, socket.create_connection((address, 9000))
    tell("connected")
    while True:
        if select.select([sys.stdin], [], [], 0.005)[0] and sys.stdin.readline():
            longest = tell(longest) or 0
        began = time.monotonic()
        sock.sendall(data := os.urandom(64))
        assert sock.recv(64, socket.MSG_WAITALL) == data
        longest = max(longest, time.monotonic() - began)


async def _pauses(hosts):
    await hosts.spawn(2, _echo).hear()
    await (talker := hosts.spawn(0, _longest_pauses, hosts.addresses[2])).hear()
    rows = []
    for harm, target in [("cut", "1.5 s"), ("silence", "3 s")]:
        for link in hosts.links:
            getattr(link, harm)()
            await asyncio.sleep(3.5)
            link.mend()
            await asyncio.sleep(1)
        rows.append((harm, f"{await ask(talker):.2f} s", target))
    return rows


def plain_tcp(rig):
    with with_relays(hosts_in_line(4, ring=True, bare=True)) as hosts:
        title = "The longest pause of plain TCP to the opposite host, as each cable fails in turn"
        report(title, asyncio.run(_pauses(hosts)))


async def _share(hosts):
    loads = [await connected(hosts, 0, 1, port=port) for port in (7000, 7001)]
    await asyncio.gather(*(ask(load, "load", 1) for load in loads))
    counts = await asyncio.gather(*(ask(load, "load", 10) for load in loads))
    began = time.monotonic()
    await ask(loads[0], "start")
    await until(loads[0], lambda rails: working(rails).count("tb") == 2)
    return [
        ("The smaller share of two equal loads", f"{min(counts) / sum(counts):.1%}", "40%"),
        ("Both together", f"{sum(counts) * 8 / 1e10:.2f} of 5 Gbit/s", ""),
        ("Until one that has gone idle gives way", f"{time.monotonic() - began:.2f} s", "1 s"),
    ]


def sharing(rig):
    with on_streams() as hosts:
        report("Programs that share two stand-in streams", asyncio.run(_share(hosts)))


def _status_number(pid, name):
    lines = Path(f"/proc/{pid}/status").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith(name))


def _cpu_seconds(pid):
    threads = Path(f"/proc/{pid}/task").glob("*/schedstat")
    return sum(int(path.read_text().split()[0]) for path in threads) / 1e9


async def _footprint(hosts):
    await connected(hosts, 0, 2)
    pids = [relay.pid for relay in hosts.relays.values()]
    await asyncio.sleep(5)
    before = list(map(_cpu_seconds, pids))
    await asyncio.sleep(10)
    idle = max(_cpu_seconds(pid) - earlier for pid, earlier in zip(pids, before, strict=True)) / 10
    resting = max(_status_number(pid, "VmRSS") for pid in pids)
    return [
        ("CPU when idle", f"{idle:.2%} of a core", "1%"),
        ("Memory when idle", f"{resting / KIB:.0f} MiB", ""),
    ]


def relay_footprint(rig):
    with with_relays(hosts_in_line(4, 2000, ring=True)) as hosts:
        report("The costliest relay of a ring of four", asyncio.run(_footprint(hosts)))


def _longest_step(backend, rank, directory):
    if backend == "torch":
        import torch
        import torch.distributed as dist

        torch.set_num_threads(1)
        dist.init_process_group(
            "aiotbrdma", f"file://{directory}/store", timedelta(seconds=99), 4, rank
        )

        def all_reduce(array):
            dist.all_reduce(torch.from_numpy(array))
    else:
        endpoint = rdma.sync.Endpoint()
        all_reduce = rdma.sync.Group.join(
            endpoint, rank=rank, size=4, rendezvous="box0:7470"
        ).all_reduce
    times = []
    for step in itertools.count():
        numbers = np.full(MIB // 8, float(rank + step))
        numbers[0] = os.path.exists(f"{directory}/stop")
        all_reduce(numbers)
        assert (numbers[1:] == 6 + 4 * step).all()
        times.append(time.monotonic())
        if not step:
            tell("running")
        if numbers[0]:
            break
    tell(np.quantile(np.diff(times), [0.5, 1]).tolist())
    input()


async def _survive(hosts, backend):
    with tempfile.TemporaryDirectory() as directory:
        quiet = {"stderr": subprocess.DEVNULL}
        ranks = [hosts.spawn(at, _longest_step, backend, at, directory, **quiet) for at in range(4)]
        assert [await rank.hear() for rank in ranks] == ["running"] * 4
        await harm_each_in_turn(hosts, **quiet)
        Path(directory, "stop").touch()
        median, longest = np.max([await rank.hear() for rank in ranks], axis=0)
    return backend, f"{longest * 1e3:.0f} ms; the median is {median * 1e3:.0f}", "1000 ms"


def ring_failover(rig):
    rows = []
    for backend in ("Group", "torch"):
        with with_relays(hosts_in_line(4, ring=True, bare=True)) as hosts:
            rows.append(asyncio.run(_survive(hosts, backend)))
    report("The longest all-reduce of 1 MiB, as each cable is cut and each relay killed", rows)


ROWS = [ring, hops, plain_tcp, sharing, relay_footprint, ring_failover]
