"""The end of `make test-gpu`: all_reduce between two ranks on one device, checked and timed."""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from datetime import timedelta
from pathlib import Path

SIZES = {"16 KiB": 16 << 10, "1 MiB": 1 << 20, "64 MiB": 64 << 20}
RAIL = "tcp://127.0.0.1:0"
UNDER_RUN = [sys.executable, "-m", "aiotbrdma", "run", "--rail", RAIL, "--"]
# Each one's backend, what starts it, and its variables. All use loopback TCP.
CONTENDERS = {
    "gloo": ("gloo", [], {"GLOO_SOCKET_IFNAME": "lo"}),
    "the aiotbrdma backend": ("aiotbrdma", [], {"AIOTBRDMA_RAILS": RAIL}),
    "NCCL on its sockets": ("nccl", [], {"NCCL_NET": "Socket"}),
    "NCCL under `run`": ("nccl", UNDER_RUN, {"NCCL_NET": "IB"}),
}


def as_rank(device, backend, rank, store):
    import torch
    import torch.distributed as dist

    dist.init_process_group(backend, f"file://{store}", timedelta(seconds=60), 2, rank)
    for nbytes in SIZES.values():
        numbers, times = (torch.arange(nbytes // 4) % 1000).float().to(device), []
        for turn in range(20):
            (tensor := numbers * (rank + 1) + turn)[-1].item()
            began = time.perf_counter()
            dist.all_reduce(tensor)
            tensor[-1].item()  # waits for the device
            times.append(time.perf_counter() - began)
            assert torch.equal(tensor, 3 * numbers + 2 * turn), "the sum is wrong"
        with open(f"{store}.{rank}", "a") as file:
            print(statistics.median(times), file=file)
    dist.destroy_process_group()


def times_of(device, backend, prefix, variables):
    """None if a rank failed."""
    with tempfile.TemporaryDirectory() as scratch:
        ranks = [
            subprocess.Popen(
                ["timeout", "100", *prefix, sys.executable, __file__, device, backend, rank, store],
                # NCCL takes the ranks for two hosts, and so lets them share a GPU.
                env=os.environ | variables | {"NCCL_HOSTID": rank, "NCCL_SOCKET_IFNAME": "lo"},
            )
            for rank, store in zip("01", [f"{scratch}/store"] * 2, strict=True)
        ]
        if [rank.wait() for rank in ranks] != [0, 0]:
            return None
        return list(map(float, Path(scratch, "store.0").read_text().split()))


def main(device):
    print(f"{f'all_reduce on {device}, in µs':28}", *(f"{size:>10}" for size in SIZES), flush=True)
    has_failed = False
    for name, (backend, *rest) in CONTENDERS.items():
        if backend != "nccl" or device == "cuda":
            times = times_of(device, backend, *rest)
            cells = [f"{seconds * 1e6:10.0f}" for seconds in times] if times else ["failed"]
            print(f"{name:28}", *cells, flush=True)
            has_failed |= not times
    return has_failed


if __name__ == "__main__":
    if len(sys.argv) == 2:
        sys.exit(main(sys.argv[1]))
    as_rank(*sys.argv[1:3], int(sys.argv[3]), sys.argv[4])
