"""The plots of docs/performance.md."""

import contextlib

import numpy as np

from benchmarks.rig import GIGABYTES, median_of


@contextlib.contextmanager
def _axes(path, **labels):
    from matplotlib import figure, rc_context

    drawing = figure.Figure(figsize=(7.5, 3.6), layout="constrained")
    axes = drawing.subplots()
    yield axes
    axes.set(**labels)
    if axes.get_yscale() == "linear":
        axes.set_ylim(bottom=0)
    axes.grid(alpha=0.3)
    axes.legend()
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": ""}):
        drawing.savefig(path, metadata={"Date": None, "Creator": None})


def bandwidth_by_size(directory, curves):
    if not directory:
        return
    with _axes(directory / "bandwidth.svg", xlabel="bytes in one transfer", ylabel="GB/s") as axes:
        axes.set_xscale("log", base=2)
        for label, entries in curves.items():
            if entries[0].results:
                sizes = [entry.job["nbytes"] for entry in entries]
                rates = [median_of(entry, GIGABYTES) for entry in entries]
                axes.plot(sizes, rates, "o-" if "aiotbrdma" in label else ".--", label=label)


def all_reduce_by_size(directory, sizes, entries):
    if not directory:
        return
    labels = {"xlabel": "bytes of float32, on two ranks", "ylabel": "µs for one all_reduce"}
    with _axes(directory / "all-reduce.svg", **labels) as axes:
        axes.set_xscale("log", base=2)
        axes.set_yscale("log")
        for entry in entries:
            runs = [[run["cases"][f"all_reduce {n}"] for n in sizes] for run in entry.results]
            style = "o-" if "aiotbrdma" in entry.label else ".--"
            axes.plot(sizes, np.median(runs, axis=0) * 1e6, style, label=entry.label)


def throughput_through_a_cut(directory, entries):
    if not directory:
        return
    labels = {"xlabel": "seconds since one of four rails was cut; mended at 2", "ylabel": "Gbit/s"}
    with _axes(directory / "rail-cut.svg", **labels) as axes:
        for entry in entries:
            by_stall = sorted(entry.results, key=lambda result: np.diff(result["times"]).max())
            result = by_stall[len(by_stall) // 2]
            times = np.array(result["times"][::3]) - result["harmed_at"]
            rates = 3 * result["nbytes"] * 8 / np.diff(times) / 1e9
            axes.stairs(rates, times, baseline=None, label=entry.label.split(",")[0].strip("*"))
