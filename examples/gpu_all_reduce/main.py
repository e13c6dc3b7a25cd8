"""Ranks sum an array from inside a GPU's kernel or shader, through mailboxes.

    python examples/gpu_all_reduce/main.py cuda|hip|vulkan [--ranks N] [--count N] [--rounds N]

It needs nvcc, or hipcc, or glslangValidator and Vulkan's headers. Here the ranks share one process
and one GPU. On several hosts, each would open one rank, and send its mailboxes' addresses to the
others.
"""

import argparse
import asyncio
import contextlib
import ctypes
import functools
import itertools
import shutil
import subprocess
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

from aiotbrdma import verbs
from aiotbrdma.verbs import direct

HERE, INCLUDE = Path(__file__).parent, direct.get_include()
SLOTS, SLOT_BYTES = 8, 16384
STRIDE = direct.Mailbox.size(SLOTS, SLOT_BYTES)


def build(kind: str, directory: str) -> str:
    library, shader = f"{directory}/rank.so", f"{INCLUDE}/aiotbrdma_all_reduce.comp"
    shared = ["-O2", "-shared", "-I", INCLUDE, "-I", directory, "-o", library]
    commands = {
        "cuda": [["nvcc", "-arch=native", "-Xcompiler=-fPIC", *shared, f"{HERE}/kernel.cu"]],
        "hip": [["hipcc", "-fPIC", *shared, "-x", "hip", f"{HERE}/kernel.cu"]],
        "vulkan": [
            [
                "glslangValidator",
                "--quiet",
                "-V",
                "--vn",
                "code",
                "-o",
                f"{directory}/shader.h",
                shader,
            ],
            ["cc", "-fPIC", *shared, f"{HERE}/shader.c", "-lvulkan"],
        ],
    }
    for command in commands[kind]:
        if not shutil.which(command[0]):
            raise SystemExit(f"{kind} needs {command[0]}, which is not on the PATH")
        subprocess.run(command, check=True)
    return library


class Rank:
    """`data` is the GPU's array, and `mailboxes` lie in memory that the GPU can reach."""

    def __init__(
        self, gpu: ctypes.CDLL, context: verbs.Context, number: int, ranks: int, count: int
    ) -> None:
        gpu.rank_open.restype, gpu.rank_all_reduce.restype = ctypes.c_void_p, ctypes.c_bool
        boxes, data = ctypes.POINTER(ctypes.c_uint8)(), ctypes.POINTER(ctypes.c_float)()
        made = gpu.rank_open(number, ranks, STRIDE, count, ctypes.byref(boxes), ctypes.byref(data))
        if not made:
            raise SystemExit("no GPU could be opened, or it cannot reach host memory")
        self.all_reduce = functools.partial(gpu.rank_all_reduce, ctypes.c_void_p(made))
        self.data = np.ctypeslib.as_array(data, [count])
        peers = [peer for peer in range(ranks) if peer != number]
        self.mailboxes = {
            peer: direct.Mailbox(context, slots=SLOTS, slot_bytes=SLOT_BYTES, buffer=memory)
            for peer, memory in zip(
                peers, np.ctypeslib.as_array(boxes, [len(peers), STRIDE]), strict=True
            )
        }


def run(library: str, size: int, count: int, rounds: int) -> float:
    """Returns the seconds of one round. Each is checked against numpy, bit for bit."""
    inputs = np.random.default_rng(0).standard_normal((rounds, size, count), np.float32)
    with contextlib.ExitStack() as stack:
        gpu, threads = ctypes.CDLL(library), stack.enter_context(ThreadPoolExecutor(size))
        contexts = [stack.enter_context(verbs.Context(rails=["shm://any"])) for _ in range(size)]
        ranks = [Rank(gpu, context, number, size, count) for number, context in enumerate(contexts)]
        for one, other in itertools.permutations(range(size), 2):
            ranks[one].mailboxes[other].connect(ranks[other].mailboxes[one].address)
        # A kernel that spins meanwhile would only slow the set-up down.
        for mailbox in (mailbox for rank in ranks for mailbox in rank.mailboxes.values()):
            asyncio.run(mailbox.wait_open())

        def take_part(number: int) -> None:
            rank = ranks[number]
            try:
                for arrays in inputs:
                    rank.data[:] = arrays[number]
                    if not rank.all_reduce() or not np.array_equal(rank.data, sum(arrays)):
                        raise SystemExit(f"the all-reduce of rank {number} failed")
            except BaseException:
                for mailbox in rank.mailboxes.values():  # so that the others stop waiting
                    mailbox.close()
                raise

        began = time.perf_counter()
        list(threads.map(take_part, range(size)))
        return (time.perf_counter() - began) / rounds


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("kind", choices=["cuda", "hip", "vulkan"])
    parser.add_argument("--ranks", type=int, choices=range(2, 17), default=2, metavar="N")
    parser.add_argument("--count", type=int, default=4096, metavar="N", help="floats in the array")
    parser.add_argument("--rounds", type=int, default=100, metavar="N")
    given = parser.parse_args()
    if min(given.count, given.rounds) < 1:
        parser.error("--count and --rounds are at least 1")
    with tempfile.TemporaryDirectory() as scratch:
        seconds = run(build(given.kind, scratch), given.ranks, given.count, given.rounds)
    print(f"{given.rounds} rounds, all verified: {seconds * 1e6:.0f} µs each, launches included")
