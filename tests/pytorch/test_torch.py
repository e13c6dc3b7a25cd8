"""The torch.distributed backend. Each rank is a process."""

import contextlib
import json
import os
import signal
import sys
from datetime import timedelta

import pytest

from support.processes import spawn, tell
from support.torch_ranks import needs_torch, without_gloos_lines

pytestmark = needs_torch


def start(backend, rank, size, place):
    import torch
    import torch.distributed as dist

    import aiotbrdma.torch  # noqa: F401

    torch.set_num_threads(1)
    dist.init_process_group(backend, place, rank=rank, world_size=size)
    return torch, dist


def outcomes(function, size, tmp_path, *arguments):
    env = {"GLOO_SOCKET_IFNAME": "lo", "MASTER_ADDR": "127.0.0.1"}
    place = f"file://{tmp_path}/store-{os.urandom(4).hex()}"
    with contextlib.ExitStack() as stack:
        ranks = [
            stack.enter_context(spawn(function, rank, size, place, *arguments, env=env))
            for rank in range(size)
        ]
        return [
            (json.loads(without_gloos_lines(rank.stdout.read()) or "null"), rank.wait())
            for rank in ranks
        ]


def call_everything(rank, size, place):
    torch, dist = start("aiotbrdma", rank, size, place)
    everyone, Op = range(size), dist.ReduceOp

    def equal(tensors, expected):
        torch.testing.assert_close(tensors, expected, rtol=0, atol=0)

    for length in (6, 120_000):
        for dtype in (
            torch.float32,
            torch.float16,
            torch.bfloat16,
            torch.int16,
            torch.int64,
            torch.uint8,
            torch.bool,
        ):
            data = [(torch.arange(length) * (other + 1) % 5 * 3).to(dtype) for other in everyone]
            own, total = data[rank], data[0] + data[1] + data[2]
            dist.all_reduce(tensor := own.clone())
            equal(tensor, total)
            dist.all_reduce(tensor := own.clone(), Op.MIN, async_op=True).wait()
            equal(tensor, torch.stack(data).amin(0))
            dist.broadcast(tensor := own.clone(), 1)
            equal(tensor, data[1])
            dist.reduce(tensor := own.clone(), 2)
            equal(tensor, total if rank == 2 else own)
            dist.all_gather(tensors := [own.clone() for _ in everyone], own)
            equal(tensors, data)
            dist.reduce_scatter(tensor := own.chunk(3)[0].clone(), list(own.chunk(3)))
            equal(tensor, total.chunk(3)[rank])
            dist.all_to_all_single(tensor := own.clone(), own)
            equal(tensor, torch.cat([other.chunk(3)[rank] for other in data]))
            if dtype.is_floating_point:
                dist.all_reduce(tensor := own + rank % 2, Op.AVG)
                equal(tensor, (total + 1) / 3)

    ragged = [torch.full((other + 1,), other) for other in everyone]
    dist.all_gather(tensors := [tensor * 0 for tensor in ragged], ragged[rank])
    equal(tensors, ragged)
    dist.reduce_scatter(tensor := ragged[rank] * 0, ragged)
    equal(tensor, ragged[rank] * 3)
    dist.all_to_all_single(
        tensor := torch.cat(ragged) * 0, ragged[rank].repeat(3), [1, 2, 3], [rank + 1] * 3
    )
    equal(tensor, torch.cat(ragged))

    dist.all_gather_object(objects := [None] * 3, {"rank": "x" * rank})
    assert objects == [{"rank": "x" * other} for other in everyone]
    dist.gather_object(rank, (objects := [None] * 3) if rank == 1 else None, dst=1)
    assert rank != 1 or objects == [0, 1, 2]
    dist.scatter_object_list(objects := [None], ["a", "bb", "ccc"], src=2)
    assert objects == [["a", "bb", "ccc"][rank]]

    after, before = (rank + 1) % 3, (rank - 1) % 3
    sends = [dist.isend(torch.full((2_000_000,), tag + rank), after, tag=tag) for tag in (10, 20)]
    for tag in (20, 10):
        dist.recv(tensor := torch.zeros(2_000_000, dtype=torch.int64), before, tag=tag)
        assert (tensor == tag + before).all()
    assert all(send.wait() and send.is_completed() for send in sends)
    ops = [
        dist.P2POp(dist.irecv, tensor := torch.zeros(1), before),
        dist.P2POp(dist.isend, torch.ones(1), after),
    ]
    assert all(work.wait() for work in dist.batch_isend_irecv(ops))
    assert tensor == 1

    pair = dist.new_group([0, 2])
    if rank != 1:
        dist.all_reduce(tensor := torch.tensor([rank + 1.0]), group=pair)
        assert tensor == 4
    if rank == 2:
        for count in (3, 1):
            dist.send(torch.ones(count), 0, group=pair)
    elif rank == 0:
        with pytest.raises(ValueError, match="rank 2 sent 12 bytes, and the tensor here has 4"):
            dist.recv(torch.zeros(1), 2, group=pair)
        assert dist.recv(torch.zeros(1), group=pair) == 2

    with pytest.raises(ValueError, match="works on integers"):
        dist.all_reduce(torch.ones(1), Op.BXOR)
    with pytest.raises(ValueError, match=r"rank 1 called all_reduce\(2 x float32"):
        dist.all_reduce(torch.ones(1 + rank % 2))
    hasty = dist.new_group([0, 1], timeout=timedelta(seconds=0.1))
    if rank == 0:
        with pytest.raises(TimeoutError):
            dist.barrier(hasty)
    dist.barrier()
    dist.destroy_process_group()
    return "done"


@pytest.mark.slow
def test_every_call_of_torch_distributed(tmp_path):
    assert outcomes(call_everything, 3, tmp_path) == [("done", 0)] * 3


def train(rank, size, place, backend, wrapper, mishap=None):
    torch, dist = start(backend, rank, size, place)
    torch.manual_seed(0)
    layers = [torch.nn.Linear(*shape) for shape in ((64, 512), (512, 512), (512, 1))]
    model = torch.nn.Sequential(layers[0], torch.nn.Tanh(), layers[1], torch.nn.Tanh(), layers[2])
    if wrapper == "ddp":
        model = torch.nn.parallel.DistributedDataParallel(model, bucket_cap_mb=0.1)
    else:
        from torch.distributed.fsdp import fully_shard

        mesh = dist.device_mesh.init_device_mesh("cpu", (size,))
        for module in (*layers, model):
            fully_shard(module, mesh=mesh)
    optimizer, losses = torch.optim.SGD(model.parameters(), 0.03), []
    torch.manual_seed(rank + 1)
    for step in range(20):
        inputs = torch.randn(32, 64)
        loss = (model(inputs) - inputs[:, :1] * 3).square().mean()
        if step == 10 and mishap == "death" and rank == 1:
            os.kill(os.getpid(), signal.SIGKILL)
        if step == 5 and mishap == "cut":
            tell("halfway")
            while sys.stdin.readline():
                dist.all_reduce(torch.ones(1 << 20))
                tell("reduced")
        try:
            loss.backward()
        except (RuntimeError, ConnectionError) as error:
            return str(error)
        torch.nn.utils.clip_grad_norm_(model.parameters(), 5)
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    dist.destroy_process_group()
    return losses


@pytest.mark.slow
@pytest.mark.parametrize("wrapper", ["ddp", "fsdp2"])
def test_twenty_steps_give_the_losses_that_gloo_does_through_a_cut(wrapper, tmp_path, hosts):
    """Nothing is set: the backend finds the four rails by itself."""
    expected = [losses for losses, _ in outcomes(train, 2, tmp_path, "gloo", wrapper)]
    assert expected[0][-1] < expected[0][0] / 2
    hosts.join(500, 500, 500, 500)
    with contextlib.ExitStack() as stack:
        job = ("tcp://10.77.0.1:29500", "aiotbrdma", wrapper, "cut")
        ranks = [
            stack.enter_context(spawn(train, rank, 2, *job, namespace=host, stdin=-1))
            for rank, host in enumerate(hosts.hosts)
        ]
        assert [rank.stdout.readline() for rank in ranks] == ['"halfway"\n'] * 2
        # Five steps are soon over, and a rail that met a stall in them may have had little.
        more_rounds = iter(range(200))
        while min(sent := [link.bytes_sent() for link in hosts.links]) <= 300_000:
            assert next(more_rounds, None) is not None, sent
            for rank in ranks:
                print(file=rank.stdin, flush=True)
            assert [rank.stdout.readline() for rank in ranks] == ['"reduced"\n'] * 2
        hosts.links[2].cut()
        for rank in ranks:
            rank.stdin.close()
        for rank, losses in zip(ranks, expected, strict=True):
            assert json.loads(rank.stdout.read()) == pytest.approx(losses, abs=1e-5, rel=0)


@pytest.mark.slow
@pytest.mark.parametrize("wrapper", ["ddp", "fsdp2"])
def test_a_lost_peer_is_an_exception_and_no_crash(wrapper, tmp_path):
    (error, status), _ = outcomes(train, 2, tmp_path, "aiotbrdma", wrapper, "death")
    assert ("rank 1 is gone" in error, status) == (True, 0)
