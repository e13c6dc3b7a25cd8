"""The rows with a model, or with torch.distributed on two ranks."""

import importlib.util
import os
import shutil
import tempfile

from benchmarks.contenders import bare_exchange, collective, copy_command, generation
from benchmarks.on_rails import FOUR
from benchmarks.rig import (
    GIGABITS,
    GIGABYTES,
    Entry,
    Figure,
    Skipped,
    one_host,
    shaped_rails,
    show,
)

from support import KIB, MIB
from support.torch_ranks import fetch_model


def backend(name, target="", how="", **job):
    label = f"**{name}**" if name == "aiotbrdma" else name
    return Entry(label + how, collective, job | {"backend": name}, target)


def all_reduce(rig):
    entries = [gloo := backend("gloo"), backend("aiotbrdma", "2")]
    with one_host() as stage:
        title = "all_reduce of 64 MiB on one host"
        rig.race(title, stage, entries, GIGABYTES, reference=gloo, nbytes=64 * MIB)
    split = backend("gloo", how=", split in four by the caller", parts=4)
    with shaped_rails(*FOUR) as stage:
        title = "all_reduce of 64 MiB on four rails of 2 Gbit/s, found with no setting"
        entries = [backend("gloo"), split, backend("aiotbrdma", "90%")]
        rig.race(title, stage, entries, GIGABITS, reference=8, nbytes=64 * MIB)


def decoding(rig):
    one_rail = {"AIOTBRDMA_RAILS": "tcp://127.0.0.1:0"}
    for how, computing in (("86 in a row", 0), ("with 300 µs of computing between", 300e-6)):
        entries = [
            bare := Entry("a bare exchange between blocking sockets", bare_exchange),
            backend("aiotbrdma", "2.5", ", TCP", env=one_rail),
            backend("aiotbrdma", "", ", shm"),
            backend("gloo"),
        ]
        with one_host() as stage:
            title = f"The median all_reduce of 16 KiB of bfloat16 through torch, {how}"
            job = {"nbytes": 16 * KIB, "depth": 86, "dtype": "bfloat16", "computing": computing}
            median = Figure("µs", lambda result: result["p50"] * 1e6)
            rig.race(title, stage, entries, median, reference=bare, **job)
        entries[1].target = ""
        show("The 99th percentile", entries, Figure("µs", lambda result: result["p99"] * 1e6))


def torch_cpu(rig):
    one_rail = {"AIOTBRDMA_RAILS": "tcp://127.0.0.1:0"}
    for work, what in (("send", "`send` and `recv`"), ("async", "an async all_reduce")):
        entries = [gloo := backend("gloo"), backend("aiotbrdma", "0.5", ", TCP", env=one_rail)]
        with one_host() as stage:
            title = f"One rank's CPU time for {what} of 16 KiB through torch"
            job = {"nbytes": 16 * KIB, "depth": 86, "dtype": "bfloat16", "work": work}
            figure = Figure("µs", lambda result: result["cpu"] * 1e6)
            rig.race(title, stage, entries, figure, reference=gloo, **job)


def _fetch_model():
    if not importlib.util.find_spec("transformers"):
        raise Skipped("it needs transformers")
    from huggingface_hub import snapshot_download

    return snapshot_download(
        "distilbert/distilgpt2",
        allow_patterns=["*.json", "*.txt", "*.safetensors"],
        ignore_patterns="*/*",
    )


def cp(rig):
    with tempfile.TemporaryDirectory() as scratch, shaped_rails(*FOUR) as stage:
        folder = shutil.copytree(_fetch_model(), f"{scratch}/model")
        entries = [Entry("**aiotbrdma cp**", copy_command, {"folder": folder}, "85%")]
        entries.append(
            Entry("GNU cp within one host", copy_command, {"folder": folder, "local": 1})
        )
        nbytes = sum(entry.stat().st_size for entry in os.scandir(folder))
        title = "distilgpt2's folder into a tmpfs, on four rails of 2 Gbit/s"
        rig.race(title, stage, entries, GIGABITS, reference=8, nbytes=nbytes)


def ddp(rig):
    _fetch_model()
    entries = [gloo := backend("gloo", how=", on all four interfaces"), backend("aiotbrdma")]
    with shaped_rails(*FOUR) as stage:
        title = "A DDP step of distilgpt2, 64 tokens for each rank, on four rails of 2 Gbit/s"
        job = {"model": True, "nbytes": 1, "seconds": 6, "env": {"HF_HUB_OFFLINE": "1"}}
        rig.race(title, stage, entries, Figure("s", lambda r: r["seconds"]), reference=gloo, **job)


def tensor_parallel(rig):
    entries = [gloo := Entry("gloo, on all four interfaces", generation, {"backend": "gloo"})]
    entries.append(Entry("**aiotbrdma**", generation, {"backend": "aiotbrdma"}))
    if not gloo.why_missing():
        fetch_model()
    with shaped_rails(*FOUR) as stage:
        title = "Tensor-parallel generation by SmolLM2-135M, on four rails of 2 Gbit/s"
        rate = Figure("tokens/s", lambda result: 1 / result["seconds"])
        rig.race(title, stage, entries, rate, reference=gloo)


ROWS = [all_reduce, decoding, torch_cpu, ddp, tensor_parallel, cp]
