"""The rows that need no root."""

import contextlib
import os

from benchmarks import plots
from benchmarks.contenders import (
    bare_stream,
    buffered_protocol,
    copies,
    footprint,
    gloo,
    iperf,
    nixl_writes,
    ours,
    starting,
    ucx_perftest,
    ucxx_asyncio,
    zeromq,
)
from benchmarks.rig import (
    GIGABITS,
    GIGABYTES,
    MICROSECONDS,
    THOUSANDS,
    Entry,
    Figure,
    one_host,
    show,
)

from support import GIB, KIB, MIB, shm_url
from support.processes import python
from support.streams import stand_in

SHM = {"listen": [shm_url()]}
UCX_ON_TCP = {"env": {"UCX_TLS": "tcp"}}


def writes_and_reads(how="", target="", **job):
    return [
        Entry(f"**aiotbrdma** {work}{how}", ours, job | {"work": work}, target)
        for work in ("write", "read")
    ]


def uvloop():
    return Entry("uvloop BufferedProtocol", buffered_protocol)


def tcp_peers():
    return [
        Entry("pyzmq", zeromq),
        Entry("gloo", gloo),
        Entry("ucxx", ucxx_asyncio, UCX_ON_TCP),
        Entry("ucx_perftest (C)", ucx_perftest, UCX_ON_TCP),
    ]


def shm_peers():
    return [Entry("NIXL, polling", nixl_writes), Entry("ucx_perftest (C), polling", ucx_perftest)]


def loopback(rig):
    plain, sealed = writes_and_reads("", "1.0"), writes_and_reads(", encrypted", encrypt=True)
    entries = [
        reference := uvloop(),
        *plain,
        *writes_and_reads(", `checksum=off`", "1.0", options="?checksum=off"),
        *sealed,
        *rig.peers(Entry("iperf3", iperf), *tcp_peers()),
    ]
    with one_host() as stage:
        title = "64 MiB on one loopback TCP rail"
        rig.race(title, stage, entries, GIGABYTES, reference=reference, nbytes=64 * MIB)
    for encrypted, unencrypted in zip(sealed, plain, strict=True):
        encrypted.target = "0.6"
        show("What encryption leaves of that", [encrypted], GIGABYTES, unencrypted)


def shm(rig):
    across, memcpy = Entry("process_vm_writev", copies, {"across": True}), Entry("memcpy", copies)
    ordinary = [across, *writes_and_reads("", "1.2", **SHM), *rig.peers(*shm_peers())]
    own = [memcpy, *writes_and_reads(", `ep.empty`", "1.1", own_memory=True, **SHM)]
    with one_host() as stage:
        rig.run(stage, ordinary + own, nbytes=64 * MIB)
    show("64 MiB on shm, beside one thread's system call", ordinary, GIGABYTES, across)
    show("64 MiB on shm, beside one thread's copy", own, GIGABYTES, memcpy)


def latency(rig):
    entries = [
        reference := uvloop(),
        *writes_and_reads(", TCP", "0.6"),
        *rig.peers(*tcp_peers()),
        *writes_and_reads(", shm", "0.15", **SHM),
        *rig.peers(*shm_peers()),
    ]
    with one_host() as stage:
        title = "An awaited operation of 64 bytes, or a peer's round trip"
        rig.race(title, stage, entries, MICROSECONDS, reference=reference, nbytes=64)


def round_trip(rig):
    cores, mean = len(os.sched_getaffinity(0)), Figure("µs", lambda result: result["mean"] * 1e6)
    for how, computing, figure, target in [
        ("", 0, MICROSECONDS, "0.9"),
        (", as a mean, while another process computes", 1, mean, "2"),
        (", as a mean, while other processes keep every core busy", cores, mean, "2"),
    ]:
        entries = [
            reference := uvloop(),
            Entry("**aiotbrdma** `send` and `recv`, TCP", ours, {"work": "round_trip"}, target),
            Entry("**aiotbrdma** `send` and `recv`, shm", ours, {"work": "round_trip"} | SHM),
            Entry("**aiotbrdma** write, TCP", ours, {"work": "write"}),
        ]
        with one_host() as stage, contextlib.ExitStack() as others:
            for _ in range(computing):
                others.enter_context(python("-c", "while True: pass"))
            title = f"64 bytes there and back{how}"
            rig.race(title, stage, entries, figure, reference=reference, nbytes=64)


def start(rig):
    entries = [
        Entry("import numpy, asyncio", starting, {"arguments": ["-c", "import numpy, asyncio"]})
    ]
    for words in ("--help", "run -- true"):
        job = {"arguments": ["-m", "aiotbrdma", *words.split()]}
        entries.append(Entry(f"**aiotbrdma {words}**", starting, job, "1"))
    with one_host() as stage:
        milliseconds = Figure("ms", lambda result: result["seconds"] * 1e3)
        rig.race("Starting", stage, entries, milliseconds, reference=entries[0], nbytes=0)


def one_core(rig):
    entries = [
        reference := uvloop(),
        *writes_and_reads(", TCP", "2"),
        *writes_and_reads(", shm", "2", **SHM),
    ]
    job = {"nbytes": 64, "cores": [min(os.sched_getaffinity(0))]}
    with one_host() as stage:
        title = "The same with both processes on one core"
        rig.race(title, stage, entries, MICROSECONDS, reference=reference, **job)


def rate(rig):
    entries = [
        reference := uvloop(),
        *writes_and_reads(", TCP", "2"),
        *writes_and_reads(", shm", **SHM),
        *rig.peers(*tcp_peers()),
    ]
    with one_host() as stage:
        title = "Operations of 64 bytes, 256 outstanding"
        rig.race(title, stage, entries, THOUSANDS, reference=reference, nbytes=64, depth=256)


def rows(rig):
    for kind, rails in (("TCP", {}), ("shm", SHM)):
        entries = [
            whole := Entry("one contiguous write", ours, {"work": "write"}),
            *(
                Entry(f"rows of {n} B", ours, {"work": "scatter", "rows": 32 * MIB // n}, target)
                for n, target in ((64 * KIB, "0.8"), (4 * KIB, "0.8"), (512, "0.5"))
            ),
        ]
        with one_host() as stage:
            title = f"32 MiB in one call, on {kind}"
            rig.race(title, stage, entries, GIGABYTES, reference=whole, nbytes=32 * MIB, **rails)


def scaling(rig):
    with one_host() as stage:
        for what, few in (("depth", 1000), ("regions", 1000), ("channels", 1000), ("peers", 10)):
            name = "outstanding" if what == "depth" else what
            entries = [
                base := Entry(f"{few:,} {name}", ours, {what: few}),
                Entry(f"{10 * few:,} {name}", ours, {what: 10 * few}, "1.5"),
            ]
            job = {"work": "spread", "nbytes": 64, "depth": 10_000}
            title = f"The cost of a 64-byte write on TCP, with ten times the {name}"
            rig.race(title, stage, entries, MICROSECONDS, reference=base, **job)
        entries = [
            base := Entry("30 channels", ours, {"starved": 30}),
            Entry("30,000 channels", ours, {"starved": 30_000}, "1.5"),
        ]
        title = "A message of 64 bytes and its echo, beside channels that wait for credit"
        job = {"work": "beside_starved", "nbytes": 64}
        rig.race(title, stage, entries, MICROSECONDS, reference=base, **job)


def idle(rig):
    entries = [
        Entry(f"{label}, {kind}", ours, rails | {"pause": pause}, target)
        for label, pause, target in (("idle", 2, "1"), ("100 writes a second", 0.01, "5"))
        for kind, rails in (("TCP", {}), ("shm", SHM))
    ]
    load = Figure("% of a core", lambda r: 100 * max(map(sum, r["threads"])) / r["elapsed"])
    with one_host() as stage:
        rig.race("The busier process", stage, entries, load, work="trickle", nbytes=64, seconds=2)


def memory(rig):
    entries = [Entry("TCP", footprint, {}, "64"), Entry("shm", footprint, SHM, "64")]
    growth = Figure("MiB", lambda result: result["growth"] / MIB)
    with one_host() as stage:
        title = "Peak memory beyond the arrays, for a write of 5 GiB"
        rig.race(title, stage, entries, growth, nbytes=5 * GIB)


def stream(rig):
    _stream(rig, "paced like one DMA ring, at 10 Gbit/s", 1_250_000_000)
    _stream(rig, "as fast as its one thread goes", 0)


def _stream(rig, pace, bytes_per_second):
    # A keeper goes on reading the stream that we have used, so the bare contender has its own.
    with stand_in(2, rate=bytes_per_second) as (device, other), one_host() as stage:

        def entry(label, contender, target="", damage=0):
            def harm():
                device.set(damage=damage)
                return {}

            job = {"work": "write", "options": "?peer_open=1"}
            return Entry(label, contender, job, target, harm)

        bare, clean = entry("bare reads and writes", bare_stream), entry("`tb://`", ours, "0.9")
        damaged = entry("`tb://`, one frame in 10,000 damaged", ours, "0.7", damage=10_000)
        bare.job |= {"listen": [other.server_url], "connect": [other.client_url]}
        job = {"listen": [device.server_url], "connect": [device.client_url], "nbytes": 64 * MIB}
        rig.run(stage, [bare, damaged, clean], **job)
    show(f"64 MiB on the stand-in for a stream, {pace}", [bare, clean], GIGABITS, bare)
    show("The same with damage", [damaged], GIGABITS, clean)


def runs(rig):
    for rail, more in [("loopback TCP", {}), ("shm", SHM)]:
        for work, writes in [("read", False), ("write", True)]:
            whole = Entry(f"one contiguous {work}", ours, {"work": work})
            entries = [
                whole,
                Entry(
                    "a dict of 2,000 tensors of 16 KiB",
                    ours,
                    {"work": "dict_of", "tensors": 2000},
                    "0.7",
                ),
                Entry(
                    "one head of 8, in runs of 4 KiB", ours, {"work": "head_of", "heads": 8}, "0.7"
                ),
            ]
            with one_host() as stage:
                job = {"nbytes": 2000 * 16 * KIB, "writes": writes} | more
                rig.race(
                    f"A {work} of 31 MiB on {rail}",
                    stage,
                    entries,
                    GIGABYTES,
                    reference=whole,
                    **job,
                )


def sizes(rig):
    kinds = {
        "aiotbrdma, shm": (ours, SHM),
        "aiotbrdma, TCP": (ours, {}),
        "uvloop BufferedProtocol": (buffered_protocol, {}),
        "pyzmq": (zeromq, {}),
        "gloo": (gloo, {}),
        "NIXL, shm": (nixl_writes, {}),
    }
    curves = {
        label: [Entry(f"{label}, {n} B", contender, job | {"nbytes": n}) for n in SIZES]
        for label, (contender, job) in kinds.items()
    }
    entries = [entry for same_size in zip(*curves.values(), strict=True) for entry in same_size]
    with one_host() as stage:
        title = "One transfer at a time, by size"
        rig.race(title, stage, entries, GIGABYTES, work="write", seconds=rig.seconds / 4)
    plots.bandwidth_by_size(rig.plots, curves)


SIZES = (64, 4 * KIB, 64 * KIB, MIB, 8 * MIB, 64 * MIB)
ROWS = [
    loopback,
    shm,
    latency,
    round_trip,
    start,
    one_core,
    rate,
    rows,
    scaling,
    idle,
    memory,
    stream,
    runs,
    sizes,
]
