"""gloo's send and recv. One send takes one rail, so the data is split among them, by tag."""

import os

from benchmarks.contenders import Stopwatch, payload, room, verify

from support.processes import tell

NEEDS_MODULE = "torch"


def join(job, rank, array):
    import torch
    import torch.distributed as dist

    os.environ["GLOO_SOCKET_IFNAME"] = ",".join(job["interfaces"])
    rendezvous = f"tcp://{job['hosts'][0]}:{job['port']}"
    dist.init_process_group("gloo", rendezvous, rank=rank, world_size=2)
    parts = torch.from_numpy(array).chunk(max(job["depth"], len(job["interfaces"])))
    return dist, list(enumerate(parts)), torch.ones(1)


def serve(job):
    tell(None)
    dist, parts, goes_on = join(job, 0, target := room(job))
    while goes_on:
        for work in [dist.irecv(part, 1, tag=tag) for tag, part in parts]:
            work.wait()
        dist.send(goes_on, 1)
        dist.recv(goes_on, 1, tag=len(parts))
    verify(target, job)


def run(job, _):
    dist, parts, flag = join(job, 1, payload(job))
    watch = Stopwatch(job)

    def transfer():
        for work in [dist.isend(part, 0, tag=tag) for tag, part in parts]:
            work.wait()
        dist.recv(flag, 0)

    for _ in watch:
        transfer()
        dist.send(flag, 0, tag=len(parts))
    watch.report()
    transfer()
    dist.send(flag.zero_(), 0, tag=len(parts))
