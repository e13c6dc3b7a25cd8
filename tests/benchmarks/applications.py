"""The rows on calls, and on other programs' sockets."""

import dataclasses
import time

from benchmarks.contenders import forwarded, iperf, ours
from benchmarks.on_rails import FOUR
from benchmarks.rig import GIGABITS, MICROSECONDS, Entry, shaped_rails, show

from support import MIB


def calls(rig):
    entries = [
        reference := Entry("`send` and `recv`", ours, {"work": "round_trip"}),
        Entry("`call`", ours, {"work": "call"}, "1.5"),
    ]
    with shaped_rails(*FOUR) as stage:
        title = "64 bytes there and back, on four rails of 2 Gbit/s"
        rig.race(title, stage, entries, MICROSECONDS, reference=reference, nbytes=64)


def forward(rig):
    def cut_one():
        time.sleep(0.5)
        stage.links[1].cut()
        return {}

    entries = [
        Entry("iperf3 on each rail", iperf),
        Entry("Through `forward`", forwarded, {}, "85%"),
    ]
    with shaped_rails(*FOUR) as stage:
        title = "iperf3 on four rails of 2 Gbit/s"
        rig.race(title, stage, entries, GIGABITS, reference=8, nbytes=MIB)
    with shaped_rails(*FOUR) as stage:
        entries = [Entry("Through `forward`", forwarded, {}, "85%", meanwhile=cut_one)]
        for _ in range(rig.rounds):
            stage.links[1].mend()
            dataclasses.replace(rig, rounds=1).run(stage, entries, nbytes=MIB)
        show("The same after one is cut in mid-stream, of the other three", entries, GIGABITS, 6)


ROWS = [calls, forward]
