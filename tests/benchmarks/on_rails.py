"""The rows on shaped links between two namespaces."""

import time

import numpy as np

from benchmarks import plots
from benchmarks.contenders import (
    gloo,
    iperf,
    nixl_writes,
    ours,
    sockets,
    ucx_perftest,
    ucxx_asyncio,
)
from benchmarks.on_one_host import writes_and_reads
from benchmarks.rig import GIGABITS, Entry, Figure, shaped_rails, show

from support import KIB, MIB

FOUR = (2000,) * 4
UNEVEN = (4000, 2000, 1000, 500)


def multipath(**more):
    return Entry("kernel MPTCP", sockets, {"multipath": True}, **more)


def rail_peers():
    return [
        Entry("iperf3 on each rail", iperf),
        multipath(),
        Entry("gloo, split in four by the caller", gloo),
        Entry("ucxx", ucxx_asyncio),
        Entry("NIXL", nixl_writes),
        Entry("ucx_perftest (C)", ucx_perftest),
    ]


def even(rig):
    both = Entry("**aiotbrdma** both ways at once, each", ours, {"work": "both_ways"}, "90%")
    entries = [*writes_and_reads("", "97%"), both, *rig.peers(*rail_peers())]
    with shaped_rails(*FOUR) as stage:
        title = "64 MiB on four rails of 2 Gbit/s"
        rig.race(title, stage, entries, GIGABITS, reference=8, nbytes=64 * MIB)


def opposed(rig):
    for gigabits in (2, 8):
        entries = [
            Entry("**aiotbrdma** on one connection", ours, target="90%"),
            Entry("**aiotbrdma** on two connections", ours, {"apart": True}),
        ]
        with shaped_rails(1000 * gigabits) as stage:
            title = f"64 MiB both ways on one rail of {gigabits} Gbit/s: the slower way"
            job = {"work": "both_ways", "nbytes": 64 * MIB, "seconds": 3}
            rig.race(title, stage, entries, GIGABITS, reference=gigabits, **job)


def uneven(rig):
    entries = [*writes_and_reads("", "95%"), *rig.peers(*rail_peers())]
    with shaped_rails(*UNEVEN) as stage:
        title = "64 MiB on rails of 4, 2, 1 and 0.5 Gbit/s"
        rig.race(title, stage, entries, GIGABITS, reference=7.5, nbytes=64 * MIB)


def encrypted(rig):
    for gigabits in (10, 20):
        plain, sealed = writes_and_reads(), writes_and_reads(", encrypted", "0.6", encrypt=True)
        with shaped_rails(1000 * gigabits) as stage:
            title = f"64 MiB on one rail of {gigabits} Gbit/s"
            rig.race(title, stage, plain + sealed, GIGABITS, reference=plain[0], nbytes=64 * MIB)


def fast(rig):
    entries = [limit := Entry("iperf3 on each rail", iperf), *writes_and_reads("", "0.9")]
    with shaped_rails(*(4000,) * 4) as stage:
        title = "64 MiB on four rails of 4 Gbit/s"
        rig.race(title, stage, entries, GIGABITS, reference=limit, nbytes=64 * MIB)
    share = Figure("% of it", lambda r: 100 * max(max(end) / sum(end) for end in r["threads"]))
    for entry in entries:
        entry.target = ""
    show("The busiest thread's part in its process's CPU time there", entries[1:], share)


def short(rig):
    entries = [*writes_and_reads("", "85%"), *rig.peers(multipath())]
    with shaped_rails(*FOUR, burst_ms=0) as stage:
        title = "1 MiB at a time on four rails of 2 Gbit/s, with the smallest burst"
        rig.race(title, stage, entries, GIGABITS, reference=8, nbytes=MIB)


def many_small(rig):
    with shaped_rails(*FOUR) as stage:
        title = "1,024 operations of 16 KiB posted together, on four rails of 2 Gbit/s"
        entries = [*writes_and_reads("", "90%"), *rig.peers(Entry("UCX (C)", ucx_perftest))]
        rig.race(title, stage, entries, GIGABITS, reference=8, nbytes=16 * KIB, depth=1024)


def beside_bulk(rig):
    entries = [Entry("**aiotbrdma** write", ours, {"work": "beside_bulk"}, "3")]
    with shaped_rails(*FOUR) as stage:
        title = "64 bytes beside bulk on another channel, on four rails: the 99th percentile"
        rig.race(
            title, stage, entries, Figure("ms", lambda r: r["p99"] * 1e3), nbytes=64, seconds=3
        )


def found(rig):
    for how, rates, options in [
        ("four rails of 2 Gbit/s", FOUR, {}),
        ("the four in one subnet", FOUR, {"one_subnet": True}),
        ("the four, and a fifth of 20 Mbit/s", (*FOUR, 20), {}),
    ]:
        with shaped_rails(*rates, **options) as stage:
            entries = writes_and_reads("", "90%", finds=True)
            title = f"64 MiB after `connect(HOST)`, on {how}"
            rig.race(title, stage, entries, GIGABITS, reference=8, nbytes=64 * MIB)


def _fault(harm, mend, seconds):
    def meanwhile():
        time.sleep(0.5)
        harm()
        harmed_at = time.monotonic()
        time.sleep(seconds)
        mending_at = time.monotonic()
        mend()
        return {"harmed_at": harmed_at, "mending_at": mending_at}

    return meanwhile


def _gigabits_after_half_a_second(result):
    times = np.array(result["times"])
    times = times[(times > result["harmed_at"] + 0.5) & (times < result["mending_at"])]
    return (len(times) - 1) * result["nbytes"] * 8 / (times[-1] - times[0]) / 1e9


def slowdown(rig):
    with shaped_rails(*FOUR) as stage:
        link = stage.links[2]
        fault = _fault(lambda: link.shape(200), lambda: link.shape(2000), 1.1)
        entries = [Entry("**aiotbrdma** write", ours, {"work": "write"}, "90%", fault)]
        title = "From 0.5 to 1.1 s after one of four rails falls to a tenth"
        figure = Figure("Gbit/s", _gigabits_after_half_a_second)
        job = {"nbytes": 64 * MIB, "seconds": 2, "timeline": True}
        rig.race(title, stage, entries, figure, reference=6.2, **job)


def failover(rig):
    with shaped_rails(*FOUR) as stage:
        link, entries = stage.links[2], []
        for harm, target in ((link.cut, "100"), (link.silence, "250")):
            fault = _fault(harm, link.mend, 2)
            entries += [
                Entry("**aiotbrdma**", ours, {"work": "timeline"}, target, fault),
                multipath(meanwhile=fault),
            ]
            for entry in entries[-2:]:
                entry.label += f", {harm.__name__}"
        stall = Figure("ms", lambda result: np.diff(result["times"]).max() * 1e3)
        title = "The longest gap between transfers of 16 MiB (17 ms each), when a rail is lost"
        rig.race(title, stage, entries, stall, nbytes=16 * MIB, seconds=5.5, timeline=True)
    for entry in entries[::2]:
        entry.target = "2"
    absence = Figure("s", lambda result: result["idle_at"][2] - result["mending_at"])
    show("Until the mended rail carries traffic again", entries[::2], absence)
    plots.throughput_through_a_cut(rig.plots, entries[:2])


ROWS = [even, opposed, uneven, encrypted, fast, short, many_small, beside_bulk]
ROWS += [slowdown, failover, found]
