"""all_reduce through torch.distributed, with `job["backend"]`. One step is `depth` in a row."""

import os
import time

import numpy as np

from benchmarks.contenders import Stopwatch, compute

from support.processes import tell

NEEDS_MODULE = "torch"


def join(job, rank):
    import torch
    import torch.distributed as dist

    import aiotbrdma.torch  # noqa: F401

    os.environ["GLOO_SOCKET_IFNAME"] = ",".join(job["interfaces"])
    dist.init_process_group(
        job["backend"], f"tcp://{job['hosts'][0]}:{job['port']}", rank=rank, world_size=2
    )
    return torch, dist


def stepper(job, torch, dist, waits):
    dtype = getattr(torch, job.get("dtype", "float32"))
    numbers = (torch.arange(job["nbytes"] // dtype.itemsize) % 61).to(dtype)
    dist.all_reduce(checked := numbers * (dist.get_rank() + 1))
    assert torch.equal(checked, numbers * 3), "the sum is wrong"
    tensor, clock, rank = numbers * 0, time.perf_counter, dist.get_rank()
    dist.recv(checked.zero_(), 0) if rank else dist.send(numbers, 1)
    assert not rank or torch.equal(checked, numbers), "the message is wrong"
    parts = tensor.chunk(job.get("parts", 1))

    def step():
        for _ in range(job["depth"]):
            compute(job)
            began = clock()
            if job.get("work") == "send":
                for sender in (0, 1):
                    (dist.send if sender == rank else dist.recv)(tensor, 1 - rank)
            elif len(parts) == 1 and job.get("work") != "async":
                dist.all_reduce(tensor)
            else:
                for work in [dist.all_reduce(part, async_op=True) for part in parts]:
                    work.wait()
            waits.append(clock() - began)

    return step


def model_stepper(job, torch, dist, waits):
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")
    model = torch.nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view=True)
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    batch = torch.randint(50_000, (1, 64))

    def step():
        began = time.perf_counter()
        model(batch, labels=batch).loss.backward()
        optimizer.step()
        optimizer.zero_grad(set_to_none=False)
        waits.append(time.perf_counter() - began)

    return step


def serve(job):
    tell(None)
    torch, dist = join(job, 0)
    step = (model_stepper if job.get("model") else stepper)(job, torch, dist, [])
    goes_on = torch.ones(1)
    while dist.broadcast(goes_on, 1) or goes_on:
        step()
    dist.destroy_process_group()


def run(job, _):
    torch, dist = join(job, 1)
    waits, watch, goes_on = [], Stopwatch(job), torch.ones(1)
    step = (model_stepper if job.get("model") else stepper)(job, torch, dist, waits)
    cpu = []
    for _ in watch:
        dist.broadcast(goes_on, 1)
        began = time.process_time()
        step()
        cpu.append((time.process_time() - began) / job["depth"])
    waits = waits[-(len(watch.times) - 1) * job["depth"] :]
    watch.report(p50=np.median(waits), p99=np.quantile(waits, 0.99), cpu=np.median(cpu))
    dist.broadcast(goes_on.zero_(), 1)
    dist.destroy_process_group()
