"""Collectives of float32 in a row, on `job["ranks"]` processes of one host.

One run times each of `job["cases"]`: a collective, and the bytes of the larger of its arrays.
"""

import contextlib
import json
import os
import statistics
import subprocess
import sys
import time

import numpy as np

from support.processes import tell

BATCHES = 9


def serve(job):
    tell(None)


def run(job, _):
    program = [sys.executable, "-P", __file__, json.dumps(job)]
    if job["library"] == "open_mpi":
        transport = {"tcp": "tcp", "shm": "vader"}[job["transport"]]
        settings = {"pml": "ob1", "btl": f"{transport},self", "mpi_yield_when_idle": 0}
        settings["btl_tcp_if_include"] = settings["oob_tcp_if_include"] = "lo"
        if job["ranks"] > len(os.sched_getaffinity(0)):
            settings["mpi_yield_when_idle"] = 1  # or else each call takes a time slice
        options = [word for pair in settings.items() for word in ("--mca", *map(str, pair))]
        options += ["--allow-run-as-root", "--oversubscribe", "--bind-to", "none"]
        commands = [["mpirun", *options, "-n", str(job["ranks"]), *program, "0"]]
    else:
        commands = [[*program, str(rank)] for rank in range(job["ranks"])]
    tell("warm")
    ranks = [
        subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE)
        for command in commands
    ]
    outputs = [rank.communicate()[0] for rank in ranks]
    assert not any(rank.returncode for rank in ranks)
    tell({"cases": json.loads(outputs[0])})


@contextlib.contextmanager
def aiotbrdma(job, rank):
    from aiotbrdma import sync

    listen = {"tcp": "tcp://127.0.0.1:0", "shm": f"shm://ranks-{os.getpid()}"}[job["transport"]]
    way = {"rendezvous": f"tcp://127.0.0.1:{job['port']}", "listen": [listen]}
    with sync.Endpoint() as ep, sync.Group.join(ep, rank=rank, size=job["ranks"], **way) as group:
        yield (
            rank,
            {
                "all_reduce": lambda out, _: group.all_reduce(out),
                "broadcast": lambda out, _: group.broadcast(out),
                "all_gather": lambda out, array: group.all_gather(out, array),
                "reduce_scatter": lambda out, array: group.reduce_scatter(out, array),
                "all_to_all": lambda out, array: group.all_to_all(out, array),
                "barrier": lambda *_: group.barrier(),
            },
        )


@contextlib.contextmanager
def open_mpi(job, _):
    from mpi4py import MPI

    world = MPI.COMM_WORLD
    yield (
        world.rank,
        {
            "all_reduce": lambda out, _: world.Allreduce(MPI.IN_PLACE, out),
            "broadcast": lambda out, _: world.Bcast(out),
            "all_gather": lambda out, array: world.Allgather(array, out),
            "reduce_scatter": lambda out, array: world.Reduce_scatter_block(array, out),
            "all_to_all": lambda out, array: world.Alltoall(array, out),
            "barrier": lambda *_: world.Barrier(),
        },
    )


@contextlib.contextmanager
def gloo(job, rank):
    import torch
    import torch.distributed as dist

    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    rendezvous = f"tcp://127.0.0.1:{job['port']}"
    dist.init_process_group("gloo", rendezvous, rank=rank, world_size=job["ranks"])
    yield (
        rank,
        {
            "all_reduce": lambda out, _: dist.all_reduce(torch.from_numpy(out)),
            "barrier": lambda *_: dist.barrier(),
        },
    )
    dist.destroy_process_group()


def _arrays(name, nbytes, rank, size):
    """Returns what the call stores into, what it reads, and what numpy says that it gives."""
    tables = [
        (np.arange(nbytes // 4 // size * size) % 61 + other).astype(np.float32).reshape(size, -1)
        for other in range(size)
    ]
    ours = tables[rank]
    if name == "all_gather":
        return ours * 0, ours[0], np.stack([table[0] for table in tables])
    if name == "reduce_scatter":
        return ours[0] * 0, ours, sum(tables)[rank]
    if name == "all_to_all":
        return ours * 0, ours, np.stack([table[rank] for table in tables])
    return ours, None, {"all_reduce": sum(tables), "broadcast": tables[0], "barrier": ours}[name]


def _time_case(calls, name, arrays, seconds):
    call, (out, array, expected) = calls[name], arrays
    call(out, array)
    assert np.array_equal(out, expected), f"{name} is wrong"
    out[:] = 0  # so that sums stay finite

    def batch(count):
        calls["barrier"]()
        began = time.perf_counter()
        for _ in range(count):
            call(out, array)
        calls["barrier"]()
        return (time.perf_counter() - began) / count

    count = 1
    for _ in range(3):  # all ranks must agree on the count, so they add up their guesses
        guesses = np.array([batch(count), 1], np.float32)
        calls["all_reduce"](guesses, None)
        count = int(np.clip(seconds / BATCHES * guesses[1] / guesses[0], 2, 30 * count))
    return statistics.median(batch(count) for _ in range(BATCHES))


def main(job, rank):
    with globals()[job["library"]](job, rank) as (rank, calls):
        times = {
            f"{name} {nbytes}": _time_case(
                calls, name, _arrays(name, nbytes, rank, job["ranks"]), job["seconds"]
            )
            for name, nbytes in job["cases"]
        }
    if rank == 0:
        print(json.dumps(times))


if __name__ == "__main__":
    main(json.loads(sys.argv[1]), int(sys.argv[2]))
