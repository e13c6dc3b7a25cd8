"""The rows that set `sync.Group` beside Open MPI."""

import importlib.util
import shutil
import statistics

from benchmarks import plots
from benchmarks.contenders import ranks
from benchmarks.rig import Entry, Skipped, digits, one_host

from support import KIB, MIB

SIZES = [16 * KIB * 2**doublings for doublings in range(11)]
OTHERS = ["broadcast", "all_gather", "reduce_scatter", "all_to_all"]
TRANSPORTS = {"tcp": "TCP", "shm": "shm"}


def _race(rig, size, cases, more=()):
    """Prints a line for each case, and returns the entries."""
    if not shutil.which("mpirun") or not importlib.util.find_spec("mpi4py"):
        raise Skipped("it needs Open MPI's mpirun, and mpi4py")
    entries = [
        Entry(f"{label}, {kind}", ranks, {"library": library, "transport": transport})
        for transport, kind in TRANSPORTS.items()
        for library, label in (("aiotbrdma", "aiotbrdma"), ("open_mpi", "Open MPI"))
    ]
    with one_host() as stage:
        rig.run(stage, [*entries, *more], ranks=size, cases=cases, seconds=rig.seconds / 8)
    print(f"\nOne call among {size} ranks, in µs\n")
    print("| |" + "".join(f" {kind} | Open MPI | ratio |" for kind in TRANSPORTS.values()))
    print("|---|" + "--:|" * 6)
    for name, nbytes in cases:
        times = [[run["cases"][f"{name} {nbytes}"] * 1e6 for run in e.results] for e in entries]
        cells = []
        for ours, theirs in (times[:2], times[2:]):
            ratios = [a / b for a, b in zip(ours, theirs, strict=True)]
            cells += [digits(statistics.median(column)) for column in (ours, theirs, ratios)]
        label = f"{nbytes // KIB} KiB" if nbytes >= KIB else f"{nbytes} B"
        print(f"| {name}, {label} | {' | '.join(cells)} |", flush=True)
    return entries


def all_reduce_by_size(rig):
    gloo = Entry("gloo", ranks, {"library": "gloo"})
    more = rig.peers(gloo) if importlib.util.find_spec("torch") else ()
    sizes = [16, KIB, *SIZES]
    entries = _race(rig, 2, [("all_reduce", nbytes) for nbytes in sizes], more)
    plots.all_reduce_by_size(rig.plots, sizes, [*entries, *more])


def other_collectives(rig):
    _race(rig, 2, [("barrier", 0), *((name, nbytes) for name in OTHERS for nbytes in SIZES[::2])])


def more_ranks(rig):
    cases = [(name, n) for name in ["all_reduce", *OTHERS] for n in (16 * KIB, MIB, 16 * MIB)]
    for size in (3, 4):
        _race(rig, size, cases)


ROWS = [all_reduce_by_size, other_collectives, more_ranks]
