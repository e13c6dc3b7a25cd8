"""The rows with `aiotbrdma relay` on every host."""

import asyncio
import contextlib
import itertools
import os
import subprocess
import tempfile
import time
from datetime import timedelta
from pathlib import Path

import numpy as np
import psutil

import aiotbrdma as rdma
import aiotbrdma.sync
from benchmarks.contenders import ours
from benchmarks.on_one_host import writes_and_reads
from benchmarks.rig import GIGABITS, MICROSECONDS, Entry, Figure, Stage, show

from support import KIB, MIB, SECRET, pattern
from support.processes import tell
from support.relays import ask, connected, harm_each_in_turn, hosts_in_line, hosts_on_streams

RING_RATE = 1_250_000_000


@contextlib.contextmanager
def with_relays(hosts_manager, *, runs=True):
    os.environ["AIOTBRDMA_SECRET"] = SECRET
    with hosts_manager as hosts:
        if runs:
            asyncio.run(hosts.start_relays(stderr=subprocess.DEVNULL))
            time.sleep(2)
        yield hosts


@contextlib.contextmanager
def on_streams(*, runs=True):
    with tempfile.TemporaryDirectory() as directory:
        streams = hosts_on_streams(Path(directory), rate=RING_RATE // 4, lone_closes=1000)
        with with_relays(streams, runs=runs) as hosts:
            yield hosts


def stage_of(hosts, to, place=None):
    job = {"hosts": [place or f"box{to}"], "finds": True}
    ends = (0, to)
    return Stage(
        [hosts.net.hosts[at] for at in ends], job, {}, [], [hosts.environments[at] for at in ends]
    )


def report(title, rows):
    print(f"\n{title}\n\n| | | target |\n|---|--:|--:|")
    for row in rows:
        print(f"| {' | '.join(row)} |", flush=True)


def ring(rig):
    with with_relays(hosts_in_line(4, ring=True)) as hosts:
        title = "16 MiB to the opposite host of a ring of four, with cables of 500 Mbit/s"
        entries = writes_and_reads("", "85%")
        rig.race(title, stage_of(hosts, 2), entries, GIGABITS, reference=1, nbytes=16 * MIB)


def alone(rig):
    """The same two hosts twice, with relays and without."""
    for where, make in [
        ("two stand-in streams", on_streams),
        ("a link of a ring", lambda runs: with_relays(hosts_in_line(3, 0, ring=True), runs=runs)),
    ]:
        with make(runs=False) as without, make(runs=True) as hosts:
            for what, figure, nbytes, target in [
                ("64 MiB", GIGABITS, 64 * MIB, "0.9"),
                ("64 bytes", MICROSECONDS, 64, "1.1"),
            ]:
                plain, relayed = (
                    Entry(label, ours, {"work": "write"}, goal, stage=stage_of(h, 1, "10.77.0.2"))
                    for label, goal, h in [("no relay", "", without), ("relays", target, hosts)]
                )
                title = f"A write of {what}, alone on {where}"
                rig.race(title, None, [plain, relayed], figure, reference=plain, nbytes=nbytes)


def _busy_cores():
    """Of the whole machine, since the kernel forwards on no process's account."""
    return {"cores": psutil.cpu_percent(0.8) / 100 * psutil.cpu_count()}


def hops(rig):
    def entry(label, hosts, to, place=None):
        return Entry(label, ours, {"work": "write"}, "", _busy_cores, stage_of(hosts, to, place))

    for megabits, what, nbytes in [
        (0, "64 bytes", 64),
        (2000, "16 MiB", 16 * MIB),
        (0, "16 MiB", 16 * MIB),
    ]:
        with (
            with_relays(hosts_in_line(4, megabits), runs=False) as routed,
            with_relays(hosts_in_line(4, megabits)) as relayed,
        ):
            routed.net.forward_along_line()
            entries = [
                entry("a neighbour", routed, 1, "10.77.0.2"),
                entry("IP forwarding, one host between", routed, 2, "10.77.1.2"),
                entry("IP forwarding, two between", routed, 3, "10.77.2.2"),
                entry("relays, one host between", relayed, 2),
                entry("relays, two between", relayed, 3),
            ]
            rig.run(None, entries, nbytes=nbytes)
        title = f"A write of {what} along a line of {f'{megabits} Mbit/s' if megabits else 'veth'}"
        show(title, entries, GIGABITS if nbytes > KIB else MICROSECONDS)
        if megabits:
            cost = Figure("s/GB", lambda r: r["cores"] * r["seconds"] / r["nbytes"] * 1e9)
            show("The whole machine's CPU time there", entries, cost)


async def _small_writes():
    async with rdma.Endpoint() as endpoint:
        connection = await endpoint.connect("box1:7002")
        remote, waits = connection.attach(await connection.recv())[:64], []
        for _ in range(500):
            await asyncio.sleep(0.002)
            began = time.monotonic()
            await remote.write(pattern(64))
            waits.append(time.monotonic() - began)
        return np.quantile(waits, [0.5, 0.99]).tolist()


async def _share(hosts):
    loads = [await connected(hosts, 0, 1, port=port) for port in (7000, 7001)]
    await connected(hosts, 0, 1, port=7002)
    counts = await asyncio.gather(*(ask(load, "load", 4) for load in loads))
    going_on = asyncio.gather(*(ask(load, "load", 4) for load in loads))
    median, worst = await hosts.spawn(0, _small_writes).hear()
    await going_on
    return [
        ("The smaller share of two equal loads", f"{min(counts) / sum(counts):.1%}", "40%"),
        ("Both together", f"{sum(counts) * 8 / 4e9:.2f} of 5 Gbit/s", ""),
        ("64 bytes beside them", f"{median * 1e3:.1f} ms, at most {worst * 1e3:.1f} in 99%", ""),
    ]


def sharing(rig):
    with on_streams() as hosts:
        report("Programs that share two stand-in streams", asyncio.run(_share(hosts)))


async def _load_many(count):
    async with rdma.Endpoint(peer_timeout=60) as endpoint:
        connections = [await endpoint.connect("box2") for _ in range(count)]
        remotes, data = [c.attach(await c.recv()) for c in connections], pattern(4 * MIB)
        tell(sum(len(connection.rails) for connection in connections))
        for _ in range(3):
            await asyncio.gather(*(work for r in remotes for work in (r.write(data), r.read())))
        return all([np.array_equal(await remote.read(), data) for remote in remotes])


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
    load = hosts.spawn(0, _load_many, 100)
    rails = await load.hear()
    assert await load.hear()
    peak = max(_status_number(pid, "VmHWM") for pid in pids)
    return [
        ("CPU when idle", f"{idle:.2%} of a core", "1%"),
        ("Memory when idle", f"{resting / KIB:.0f} MiB", ""),
        (f"The most memory, with {rails} busy rails", f"{peak / KIB:.0f} MiB", "256 MiB"),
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
        with with_relays(hosts_in_line(4, ring=True)) as hosts:
            rows.append(asyncio.run(_survive(hosts, backend)))
    report("The longest all-reduce of 1 MiB, as each cable is cut and each relay killed", rows)


ROWS = [ring, alone, hops, sharing, relay_footprint, ring_failover]
