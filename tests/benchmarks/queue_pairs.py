"""The rows of the verbs model."""

import threading

from benchmarks.contenders import (
    iperf,
    llama_load,
    mailbox,
    mpi_send,
    nccl,
    ours,
    perftest,
    rings,
    ucx_perftest,
)
from benchmarks.on_one_host import SHM
from benchmarks.on_rails import FOUR, UNEVEN
from benchmarks.rig import (
    GIGABITS,
    MICROSECONDS,
    SECONDS,
    THOUSANDS,
    Entry,
    Figure,
    one_host,
    shaped_rails,
)

from support import KIB, MIB


def ring_rate(rig):
    entries = [
        reference := Entry("ucx_perftest (C), tagged messages", ucx_perftest),
        Entry("**aiotbrdma** rings", rings, SHM, "0.5"),
    ]
    with one_host() as stage:
        title = "Writes of 64 bytes on shm, in batches of 4,096"
        rig.race(title, stage, entries, THOUSANDS, reference=reference, nbytes=64, depth=4096)


def mailboxes(rig):
    entries = [Entry("**aiotbrdma** mailboxes", mailbox, SHM)]
    with one_host() as stage:
        rig.race("A round trip of 64 bytes on shm", stage, entries, MICROSECONDS, nbytes=64)


def programs(rig):
    with shaped_rails(*FOUR) as stage:
        entries = [
            Entry(f"`ib_{kind}_bw`", perftest, {"test": f"ib_{kind}_bw"}, "90%" * (kind == "write"))
            for kind in ("write", "read", "send")
        ]
        title = "1 MiB at a time on one queue pair, on four rails of 2 Gbit/s"
        rig.race(title, stage, entries, GIGABITS, reference=8, nbytes=MIB)

        def cut():
            stage.links[2].cut()
            threading.Timer(3.5, stage.links[2].mend).start()
            return {}

        entries = [Entry("`ib_write_bw`", perftest, entries[0].job, "", cut)]
        rig.race(
            "The same, once one rail is cut", stage, entries, GIGABITS, reference=6, nbytes=MIB
        )
    with shaped_rails(0) as stage:
        entries = [
            Entry(f"`ib_{kind}_lat`", perftest, {"test": f"ib_{kind}_lat"})
            for kind in ("send", "write", "read", "atomic")
        ]
        rig.race("8 bytes on one unshaped TCP rail", stage, entries, MICROSECONDS, nbytes=8)


def one_at_a_time(rig):
    entries = [
        reference := Entry("On UCX's own TCP", ucx_perftest, {"device": "tcp"}),
        Entry(
            "On the device, under **aiotbrdma run**", ucx_perftest, {"device": "aiotbrdma"}, "1.3"
        ),
    ]
    with shaped_rails(0) as stage:
        title = "`ucx_perftest -t tag_lat`, there and back on one unshaped link"
        rig.race(title, stage, entries, MICROSECONDS, reference=reference, nbytes=8)
    job = {"test": "ib_send_bw", "options": ["-t", "1"]}
    with shaped_rails(*FOUR, burst_ms=0) as stage:
        title = "One SEND of 256 KiB at a time on four rails of 2 Gbit/s, with the smallest burst"
        entries = [Entry("`ib_send_bw -t 1`", perftest, job, "85%")]
        rig.race(title, stage, entries, GIGABITS, reference=8, nbytes=256 * KIB)


def ordered(rig):
    for rates, target in ((FOUR, "90%"), (UNEVEN, "85%")):
        entries = [
            Entry(f"`{test}`, {kib} KiB", perftest, {"test": test, "nbytes": kib * KIB}, target)
            for test, kib in [
                ("ib_write_bw", 32),
                ("ib_write_bw", 64),
                ("ib_read_bw", 64),
                ("ib_send_bw", 64),
            ]
        ]
        job = {"work": "fenced", "nbytes": 64 * KIB, "depth": 1024}
        entries.append(Entry("1,024 writes of 64 KiB with `fence=True`", ours, job, target))
        with shaped_rails(*rates) as stage:
            title = f"Requests in one order, on rails of {', '.join(map(str, rates))} Mbit/s"
            rig.race(title, stage, entries, GIGABITS, reference=sum(rates) / 1000)


def frameworks(rig):
    with shaped_rails(*FOUR) as stage:
        entries = [
            Entry("Its own TCP, on one rail", mpi_send, {"links": 1}),
            *rig.peers(Entry("Its own TCP, told of all four", mpi_send, {"links": 4})),
            Entry("Under **aiotbrdma run**, with no settings", mpi_send, {}, "85%"),
        ]
        title = "Open MPI sends 64 MiB, on four rails of 2 Gbit/s"
        rig.race(title, stage, entries, GIGABITS, reference=8, nbytes=64 * MIB)
        entries = [
            Entry("iperf3, on one rail", iperf, {"hosts": stage.job["hosts"][:1]}),
            Entry("Under **aiotbrdma run**", nccl, {}, "85%"),
        ]
        title = "NCCL's IB transport, with requests of 512 KiB, on those rails"
        rig.race(title, stage, entries, GIGABITS, reference=8, nbytes=512 * KIB)


def llama_cpp(rig):
    for megabits, kind in (
        (500, "of 0.5 Gbit/s"),
        (2000, "of 2 Gbit/s"),
        (0, "that are not shaped"),
    ):
        entries = [
            reference := Entry("Its own TCP, on one rail", llama_load, {"under_run": False}),
            Entry("Under **aiotbrdma run**", llama_load, {"under_run": True}),
            Entry("Through **aiotbrdma forward**", llama_load, {"forwarded": True}),
        ]
        with shaped_rails(*[megabits] * 4) as stage:
            title = f"llama.cpp loads a model onto its RPC server, on four rails {kind}"
            rig.race(title, stage, entries, SECONDS, reference=reference)
    entries = [Entry(entry.label, llama_load, entry.job) for entry in entries]
    with shaped_rails(0) as stage:
        rate = Figure("tokens a second", lambda result: result["tokens_a_second"])
        title = "It generates 64 tokens there, on one rail that is not shaped"
        rig.race(title, stage, entries, rate, reference=entries[0], tokens=64)


ROWS = [ring_rate, mailboxes, programs, one_at_a_time, ordered, frameworks, llama_cpp]
