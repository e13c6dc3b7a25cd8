"""Ranks of torch.distributed. They are forked from one process, which spares each the import."""

import importlib.util
import inspect
import json
import os
import re
import runpy
import tempfile
import traceback
from datetime import timedelta

import pytest

from support.processes import run_python, spawn

needs_torch = pytest.mark.skipif(not importlib.util.find_spec("torch"), reason="needs torch")


_FETCH = """
from transformers import AutoModelForCausalLM, AutoTokenizer
for kind in (AutoModelForCausalLM, AutoTokenizer):
    kind.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
"""


def fetch_model():
    """That of examples/generate_tp.py, for ranks that cannot reach the hub."""
    result = run_python("-c", _FETCH, seconds=300)
    assert not result.returncode, result.stderr


def without_gloos_lines(output):
    """That of torch 2.9 prints one for each group."""
    return re.sub(r"\[Gloo\] .*\n", "", output)


def _as_rank(function, rank, size, backend, scratch, arguments):
    import torch
    import torch.distributed as dist

    torch.set_num_threads(1)
    place, timeout = f"file://{scratch}/store", timedelta(seconds=60)
    dist.init_process_group(backend, place, timeout, size, rank)
    outcome = function(torch, dist, rank, *arguments)
    if dist.is_initialized():
        dist.barrier()
        dist.destroy_process_group()
    with open(f"{scratch}/{rank}", "w") as file:
        json.dump(outcome, file)


def _fork_ranks(path, name, size, backend, arguments):
    import torch  # noqa: F401

    function = runpy.run_path(path)[name]
    with tempfile.TemporaryDirectory() as scratch:
        ranks = []
        for rank in range(size):
            if not (pid := os.fork()):
                try:
                    _as_rank(function, rank, size, backend, scratch, arguments)
                    os._exit(0)
                except BaseException:
                    traceback.print_exc()
                    os._exit(1)
            ranks.append(pid)
        while ranks:
            pid, status = os.wait()
            ranks.remove(pid)
            for other in ranks if status else ():
                os.kill(other, 9)
            assert not status, "a rank has failed"
        return [json.loads(open(f"{scratch}/{rank}").read()) for rank in range(size)]


def on_ranks(function, size, *arguments, backend="aiotbrdma", env=None):
    """What `function(torch, dist, rank, *arguments)` returns at each. Nothing imports us."""
    job = inspect.getfile(function), function.__name__, size, backend, arguments
    with spawn(_fork_ranks, *job, env={"GLOO_SOCKET_IFNAME": "lo"} | (env or {})) as process:
        output = process.stdout.read()
        assert not process.wait(), "a rank has failed"
    return json.loads(output.splitlines()[-1])
