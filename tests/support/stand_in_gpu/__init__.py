"""The device of the GPU's tests: the real one that `make test-gpu` names, or else a stand-in."""

import contextlib
import ctypes
import fcntl
import functools
import hashlib
import importlib.metadata
import importlib.util
import os
import subprocess
import types
from pathlib import Path

from support.native import need
from support.processes import ROOT

REAL = os.environ.get("AIOTBRDMA_TEST_GPU")
_SOURCE = Path(__file__).with_name("device.cpp")


def build():
    """Once for each source and release of torch."""
    need("g++")
    torch = Path(importlib.util.find_spec("torch").origin).parent
    mark = hashlib.sha256(_SOURCE.read_bytes() + bytes(torch)).hexdigest()[:12]
    library = ROOT / "build" / f"stand-in-gpu-{importlib.metadata.version('torch')}-{mark}.so"
    with _SOURCE.open() as turn:
        fcntl.flock(turn, fcntl.LOCK_EX)
        if not library.exists():
            library.parent.mkdir(exist_ok=True)
            places = ["-I", torch / "include", "-L", torch / "lib", "-o", library]
            command = ["g++", "-std=c++20", "-shared", "-fPIC", _SOURCE, *places]
            subprocess.run([*command, "-ltorch_cpu", "-lc10"], check=True)
    return library


@functools.cache
def device():
    """Its name. The stand-in stays in the process, and changes what torch takes for its default."""
    if REAL:
        return REAL
    import torch

    torch.ops.load_library(build())
    torch.utils.rename_privateuse1_backend("toy")
    module = types.ModuleType("toy")
    vars(module).update(
        is_available=lambda: True,
        is_initialized=lambda: True,
        device_count=lambda: 1,
        current_device=lambda: 0,
        set_device=lambda device: None,
        _is_in_bad_fork=lambda: False,
        manual_seed_all=lambda seed: None,
        device=lambda device: contextlib.nullcontext(),
        stream=lambda stream: stream or contextlib.nullcontext(),
        Stream=lambda device=None, priority=0: torch.Stream("toy"),
        Event=lambda **_: torch.Event("toy"),
        current_stream=lambda device=None: torch.accelerator.current_stream(),
        synchronize=lambda device=None: torch.accelerator.synchronize(),
        get_amp_supported_dtype=lambda: [torch.bfloat16],
    )
    torch._register_device_module("toy", module)
    torch.utils.generate_methods_for_privateuse1_backend()
    return "toy"


@functools.cache
def counter(name):
    """One of the stand-in's, which device.cpp lists."""
    return ctypes.c_int64.in_dll(ctypes.CDLL(build()), name)


@contextlib.contextmanager
def busy():
    """Meanwhile the stand-in finishes nothing."""
    counter("is_busy").value = 1
    try:
        yield
    finally:
        counter("is_busy").value = 0


def late(tensor):
    """A copy on the device, which the current stream has yet to make."""
    import torch

    source = tensor.to(device())
    target = torch.full_like(tensor, 77).to(device())
    if REAL:
        torch.cuda._sleep(20_000_000)
    return target.copy_(source)
