"""The all-reduce that a GPU does by itself."""

import ctypes
import os
import runpy
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from aiotbrdma import verbs
from aiotbrdma.verbs import direct

from support.native import need
from support.processes import ROOT, TESTS, run_python

EXAMPLE = ROOT / "examples" / "gpu_all_reduce"
INCLUDES = ["-I", direct.get_include(), "-I", EXAMPLE]

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def example():
    return runpy.run_path(str(EXAMPLE / "main.py"))


@pytest.fixture(scope="module")
def libraries(example, tmp_path_factory):
    """By kind, a function that loads one for a rank."""
    need("g++", "glslangValidator")
    directory = tmp_path_factory.mktemp("kernels")
    source, built = TESTS / "gpu" / "kernel_on_threads.cpp", directory / "threads.so"
    flags = [
        "-std=c++20",
        "-O1",
        "-Wall",
        "-Wextra",
        "-Werror",
        "-shared",
        "-fPIC",
        "-fno-gnu-unique",
    ]
    subprocess.run(["g++", *flags, *INCLUDES, "-o", built, source], check=True)
    shader = example["build"]("vulkan", str(directory))
    return {
        "kernel": lambda rank: ctypes.CDLL(
            shutil.copy(built, directory / f"{os.urandom(8).hex()}.so")
        ),
        "shader": lambda rank: ctypes.CDLL(shader),
    }


@pytest.fixture
def connect(example, libraries):
    contexts = []

    def ranks_of(kinds, counts):
        contexts.extend(verbs.Context(rails=["shm://any"]) for _ in kinds)
        ranks = [
            example["Rank"](libraries[kind](at), contexts[at], at, len(kinds), counts[at])
            for at, kind in enumerate(kinds)
        ]
        for at, rank in enumerate(ranks):
            for peer, mailbox in rank.mailboxes.items():
                mailbox.connect(ranks[peer].mailboxes[at].address)
        return ranks

    yield ranks_of
    for context in contexts:
        context.close()


def all_reduce(ranks):
    with ThreadPoolExecutor(len(ranks)) as threads:
        return list(threads.map(lambda rank: rank.all_reduce(), ranks))


@pytest.mark.parametrize(
    ("kinds", "count"),
    [
        (["kernel", "kernel"], 1),
        (["kernel", "shader"], 50_001),
        (["shader", "kernel", "shader"], 5000),
    ],
)
def test_all_ranks_get_numpys_bits(connect, kinds, count):
    ranks, random = connect(kinds, [count] * len(kinds)), np.random.default_rng(1)
    for _ in range(10):
        arrays = random.standard_normal((len(ranks), count), np.float32)
        for rank, array in zip(ranks, arrays, strict=True):
            rank.data[:] = array
        assert all(all_reduce(ranks))
        assert all(np.array_equal(rank.data, sum(arrays)) for rank in ranks)


def test_ranks_with_other_counts_fail(connect):
    assert all_reduce(connect(["kernel", "shader"], [4096, 8192])) == [False, False]


@pytest.mark.parametrize("kind", ["kernel", "shader"])
def test_a_peer_that_leaves_ends_the_wait(connect, kind):
    stays, leaves = connect([kind, "kernel"], [8, 8])
    assert all(all_reduce([stays, leaves]))
    leaves.mailboxes[0].close()
    assert not stays.all_reduce()


def test_the_example_runs_the_shader():
    need("glslangValidator")
    result = run_python(EXAMPLE / "main.py", "vulkan", "--rounds", "20")
    assert "20 rounds, all verified" in result.stdout, result.stderr


_HALVES = """
#include "kernel.cu"
#ifdef __HIP__
#include <hip/hip_fp16.h>
#else
#include <cuda_bf16.h>
#include <cuda_fp16.h>
template __device__ bool tbr_all_reduce(tbr_mailbox_header *const *, unsigned, unsigned,
    __nv_bfloat16 *, uint64_t);
#endif
template __device__ bool tbr_all_reduce(tbr_mailbox_header *const *, unsigned, unsigned,
    __half *, uint64_t);
"""


@pytest.mark.parametrize("target", ["sm_90", "gfx1151"])
def test_the_kernel_compiles(target, tmp_path):
    (source := tmp_path / "halves.cu").write_text(_HALVES)
    if target == "sm_90":
        command = ["nvcc", "-arch=sm_90", "-Werror=all-warnings", "-c"]
    elif not (libraries := os.environ.get("AIOTBRDMA_TEST_ROCM_DEVICE_LIBS")):
        pytest.skip("needs AIOTBRDMA_TEST_ROCM_DEVICE_LIBS, the directory of ROCm's bitcode")
    else:
        command = ["clang++-19", "-x", "hip", "--offload-arch=gfx1151", "--rocm-path=/usr", "-O2"]
        command += [f"--rocm-device-lib-path={libraries}", "-Wall", "-Werror"]
        # To assembly, since Debian's headers call a fence that this bitcode no longer has.
        command += ["--cuda-device-only", "-S", "-Wno-unused-command-line-argument"]
    need(command[0])
    subprocess.run([*command, *INCLUDES, "-o", tmp_path / "out.o", source], check=True)
    assert target.encode() in (tmp_path / "out.o").read_bytes()
