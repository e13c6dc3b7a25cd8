"""Tensors on a GPU, in torch's collectives and in the API. The CPU's results are the judge."""

import asyncio
import copy
import inspect
import textwrap
import time

import numpy as np
import pytest

import aiotbrdma as rdma
from aiotbrdma import sync
from aiotbrdma.testing import connected_pair

from support import MIB, stand_in_gpu
from support.processes import TESTS, run_python
from support.stand_in_gpu import busy, counter, device, late
from support.torch_ranks import needs_torch, on_ranks, without_gloos_lines

pytestmark = [needs_torch, pytest.mark.slow, pytest.mark.gpu]
needs_stand_in = pytest.mark.skipif(bool(stand_in_gpu.REAL), reason="needs the stand-in's counters")


@pytest.fixture(autouse=True)
def built():
    if not stand_in_gpu.REAL:
        stand_in_gpu.build()


def on_a_side_stream(torch):
    return torch.Stream(device())


# ---- The backend ----


def calls_of(torch, dist, rank):
    """Each with its arguments on the CPU, and the elements that gloo downloads and uploads."""

    def numbers(*shape):
        return torch.arange(float(np.prod(shape))).reshape(shape) * (rank + 2)

    is_root, uneven = rank == 0, [3, 5]
    return {
        "all_reduce": (dist.all_reduce, [numbers(8)], 8, 8),
        "strided": (lambda t, **o: dist.all_reduce(t.t(), **o), [numbers(2, 4)], 8, 8),
        "coalesced": (dist.all_reduce_coalesced, [[numbers(3), numbers(5)]], 8, 8),
        "broadcast": (
            lambda t, **o: dist.broadcast(t, 0, **o),
            [numbers(8)],
            8 * is_root,
            8 * rank,
        ),
        "reduce": (lambda t, **o: dist.reduce(t, 0, **o), [numbers(8)], 8, 8 * is_root),
        "all_gather": (dist.all_gather, [[numbers(8), numbers(8)], numbers(8)], 8, 16),
        "uneven": (
            dist.all_gather,
            [[*map(numbers, uneven)], numbers(uneven[rank])],
            uneven[rank],
            8,
        ),
        "into_tensor": (dist.all_gather_into_tensor, [numbers(16), numbers(8)], 8, 16),
        "reduce_scatter": (
            dist.reduce_scatter,
            [numbers(uneven[rank]), [*map(numbers, uneven)]],
            8,
            uneven[rank],
        ),
        "scatter_tensor": (dist.reduce_scatter_tensor, [numbers(8), numbers(16)], 16, 8),
        "all_to_all": (
            dist.all_to_all,
            [[numbers(4), numbers(4)], [numbers(4), -numbers(4)]],
            8,
            8,
        ),
        "single": (dist.all_to_all_single, [numbers(8), -numbers(8)], 8, 8),
        "gather": (
            lambda t, ts, **o: dist.gather(t, ts or None, 0, **o),
            [numbers(4), [-numbers(4), -numbers(4)] if is_root else []],
            *(4, 8 * is_root),
        ),
        "scatter": (
            lambda t, ts, **o: dist.scatter(t, ts or None, 0, **o),
            [numbers(4), [-numbers(4), numbers(4) + 1] if is_root else []],
            *(8 * is_root, 4),
        ),
        "send": (
            lambda t, **_: dist.isend(t[:3], 1) if is_root else dist.irecv(t, 0),
            [numbers(5, 2)],
            *(6 * is_root, 6 * rank),
        ),
    }


def moved(arguments, move):
    return [moved(each, move) if isinstance(each, list) else move(each) for each in arguments]


def collectives(torch, dist, rank, is_async):
    for name, (call, arguments, downloads, uploads) in calls_of(torch, dist, rank).items():
        with on_a_side_stream(torch):
            on_device, on_cpu = moved(arguments, late), moved(arguments, torch.clone)
            names = () if stand_in_gpu.REAL else ("downloaded", "uploaded", "unpinned")
            before = [counter(f"bytes_{each}").value for each in names]
            for tensors in (on_device, on_cpu):
                if work := call(*tensors, async_op=is_async):
                    work.wait()
            counts = [counter(f"bytes_{each}").value for each in names]
            assert not names or [*np.subtract(counts, before)] == [4 * downloads, 4 * uploads, 0], (
                name
            )
            assert moved(on_device, lambda t: t.cpu().tolist()) == moved(
                on_cpu, torch.Tensor.tolist
            ), name


def blocking(torch, dist, rank):
    collectives(torch, dist, rank, False)


def overlapped(torch, dist, rank):
    collectives(torch, dist, rank, True)


def train(torch, rank, wrap, **tolerances):
    torch.manual_seed(0)
    plain = torch.nn.Sequential(torch.nn.Linear(8, 16), torch.nn.Tanh(), torch.nn.Linear(16, 2))
    with on_a_side_stream(torch):
        model = wrap(copy.deepcopy(plain).to(device()))
        for data in torch.randn(3, 2, 4, 8):
            plain.zero_grad(), model.zero_grad()
            plain(data).square().mean().backward()
            model(late(data[rank])).square().mean().backward()
            for ours, judge in zip(model.parameters(), plain.parameters(), strict=True):
                whole = getattr(ours.grad, "full_tensor", lambda grad=ours.grad: grad)()
                torch.testing.assert_close(whole.cpu(), judge.grad, **tolerances)


def ddp_with_fp16(torch, dist, rank):
    from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import fp16_compress_hook

    def wrap(model):
        model = torch.nn.parallel.DistributedDataParallel(model)
        model.register_comm_hook(None, fp16_compress_hook)
        return model

    train(torch, rank, wrap, atol=1e-3, rtol=1e-2)


def fsdp2(torch, dist, rank):
    from torch.distributed.fsdp import fully_shard

    mesh = dist.device_mesh.init_device_mesh(device(), (2,))
    train(torch, rank, lambda model: fully_shard(model, mesh=mesh))


def while_the_device_is_busy(torch, dist, rank):
    for name, (call, arguments, *_) in calls_of(torch, dist, rank).items():
        # The stand-in concatenates on the CPU, and a send waits.
        if name not in ("coalesced", "reduce_scatter", "send"):
            tensors = moved(arguments, late)
            with busy():
                work = call(*tensors, async_op=True)
                time.sleep(0.02)
                assert not work.is_completed(), name
            work.wait()


def mixed_groups(torch, dist, rank):
    """gloo has the CPU's tensors, and so no collective of ours is started for them."""
    group = dist.new_group(backend=f"cpu:gloo,{device()}:aiotbrdma")
    dist.all_reduce(on_device := late(torch.ones(3)), group=group)
    assert on_device.cpu().tolist() == [2, 2, 2]
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        dist.all_reduce(on_cpu := torch.ones(3), group=group)
    assert on_cpu.tolist() == [2, 2, 2]
    assert [e.name for e in profile.events() if ":all_reduce" in e.name] == ["gloo:all_reduce"]
    dist.all_gather_object(ranks := [None, None], rank, group=group)
    assert ranks == [0, 1]
    dist.barrier(group)
    dist.destroy_process_group(group)


# ---- The API ----


def in_asyncio(scenario):
    def run(torch, *_):
        async def main():
            async with connected_pair(rails=2) as pair:
                with on_a_side_stream(torch):
                    await scenario(torch, pair)

        rdma.run(main())

    return run


@in_asyncio
async def regions(torch, pair):
    for rows in (0, 1, 300, 9 * 1024 + 1):  # the last goes round the ring twice
        data, theirs = torch.randn(rows, 1024), torch.zeros(rows, 1024)
        remote = pair.to_server.attach((region := pair.server.register(theirs, access="rwa")).token)
        written = remote.write(late(data), imm=7)
        # These must keep their places behind it.
        pair.to_server.send(b"after")
        copied = remote.read()
        assert await pair.to_client.recv() == b"after"
        assert torch.equal(theirs, data)
        assert (await pair.to_client.notification()).nbytes == data.nbytes
        assert np.array_equal(await copied, data)
        assert await written is None
        await remote.accumulate(late(data))
        out = late(data)
        assert await remote.read(out) is out
        assert torch.equal(out.cpu(), 2 * data)
        await region.close()


@in_asyncio
async def views(torch, pair):
    data, theirs = torch.randn(700, 3000).bfloat16(), torch.zeros(700, 3000).bfloat16()
    remote = pair.to_server.attach((_region := pair.server.register(theirs, access="rw")).token)
    await remote.write(late(data.t().contiguous()).t())
    assert torch.equal(theirs, data)
    await remote[:, 1:].read((out := late(torch.zeros(2999, 700).bfloat16())).t())
    assert torch.equal(out.cpu().t(), data[:, 1:])
    await remote[[5, 9, 5]].write(late(data), rows=[0, -1, 2])
    assert torch.equal(theirs[[5, 9]], data[[2, -1]])
    await remote[:2].read(out := late(torch.ones(4, 3000).bfloat16()), rows=[3, 1])
    assert torch.equal(out.cpu()[[3, 1]], data[:2])
    assert out.cpu()[::2].eq(1).all()
    for wrong, error in ((data.float(), TypeError), (data[1:], ValueError)):
        with pytest.raises(error):
            remote.write(late(wrong))
    with pytest.raises(ValueError, match="expanded"):
        remote.read(late(data[:1]).expand(700, 3000))
    await _region.close()
    with pytest.raises(rdma.AccessError):
        await remote.read(late(data))


@in_asyncio
async def messages(torch, pair):
    for count in (0, 3, 5 * MIB):
        data, out = torch.randn(count), late(torch.ones(count + 2))
        pair.to_server.send(late(data)), pair.to_server.send([b"head", late(data[:1])])
        assert await pair.to_client.recv_into(out) == data.nbytes
        assert torch.equal(out.cpu(), torch.cat([data, torch.ones(2)]))
        assert await pair.to_client.recv() == b"head" + data[:1].numpy().tobytes()


@in_asyncio
async def a_model(torch, pair):
    sizes = [5 * MIB + 3, 0, *range(1, 300), 3 * MIB]
    theirs = {f"layer {at}": torch.randn(size) for at, size in enumerate(sizes)}
    theirs["head"] = theirs["layer 0"]
    _region = pair.server.register_dict(theirs, "model", access="rw")
    remote = await pair.to_server.region_dict("model")
    ours = {name: late(torch.zeros_like(tensor)) for name, tensor in theirs.items()}
    ours |= {"head": ours["layer 0"], "layer 9": ours["layer 9"].cpu()}
    assert await remote.read(ours) is ours
    assert all(torch.equal(ours[name].cpu(), tensor) for name, tensor in theirs.items())
    changed = {name: -tensor for name, tensor in theirs.items()}
    remote.write({name: late(tensor) for name, tensor in changed.items()}, imm=1)
    await pair.to_client.notification()
    assert all(torch.equal(changed[name], tensor) for name, tensor in theirs.items())


def blocking_api(torch, *_):
    data, theirs = torch.randn(MIB), torch.zeros(MIB)
    with sync.Endpoint() as server, sync.Endpoint() as client, on_a_side_stream(torch):
        listener, region = server.listen("tcp://127.0.0.1:0"), server.register(theirs, access="rw")
        here, there = client.connect(*listener.urls), listener.accept()
        here.attach(region.token).write(late(data))
        assert torch.equal(here.attach(region.token).read(late(-data)).cpu(), data)
        sending = here.start_send(late(data))
        assert there.recv_into(out := late(-data)) == data.nbytes
        assert torch.equal(out.cpu(), data)
        sending.result()


@in_asyncio
async def through_a_cut_in_little_memory(torch, pair):
    theirs = torch.randn(6, 6 * MIB)
    remote = pair.to_server.attach((_region := pair.server.register(theirs, access="r")).token)
    outs, counter("most_bytes_pinned").value = [late(torch.zeros(6 * MIB)) for _ in theirs], 0
    reads = [remote[at].read(out) for at, out in enumerate(outs)]
    await reads[0]
    pair.cables[0].cut()
    await pair.to_server.flush()
    assert all(torch.equal(out.cpu(), row) for out, row in zip(outs, theirs, strict=True))
    assert 0 < counter("most_bytes_pinned").value <= 32 * MIB


@in_asyncio
async def cancelled(torch, pair):
    theirs, out = torch.ones(8), late(torch.zeros(8))
    remote = pair.to_server.attach((_region := pair.server.register(theirs, access="rw")).token)
    await pair.to_server.send(theirs)
    with busy():
        waiting = [
            remote.write(out),
            remote.read(out),
            asyncio.create_task(pair.to_client.recv_into(out)),
        ]
        assert not (await asyncio.wait(waiting, timeout=0.05))[0]
        for operation in waiting:
            operation.cancel()
        await asyncio.wait(waiting)
    assert await pair.to_client.recv() == theirs.numpy().tobytes()
    await asyncio.sleep(0.05)
    assert (await remote.read() == 1).all()
    assert not out.cpu().any()


@in_asyncio
async def a_failed_copy(torch, pair):
    from aiotbrdma._api.devices import Copier

    def fail(*_):
        raise RuntimeError("the GPU fell off the bus")

    theirs, Copier.copy = torch.ones(8), fail
    remote = pair.to_server.attach((_region := pair.server.register(theirs, access="rw")).token)
    for operation in (remote.write, remote.read):
        with pytest.raises(RuntimeError, match="off the bus"):
            await operation(late(torch.zeros(8)))
    assert (await remote.read() == 1).all()


ON_TWO_RANKS = ["blocking", "overlapped", "ddp_with_fp16", "fsdp2", "while_the_device_is_busy"]
ON_TWO_RANKS += ["mixed_groups"]
ANYWHERE = ["blocking", "overlapped", "ddp_with_fp16", "fsdp2", "mixed_groups"]
ANYWHERE += ["regions", "views", "messages", "a_model", "blocking_api"]
ON_THE_STAND_IN = ["while_the_device_is_busy", "through_a_cut_in_little_memory", "cancelled"]
ON_THE_STAND_IN += ["a_failed_copy"]

# Each with the scenario that notices, the function that has the wait, and what takes its place.
WAITS = {
    "for the caller's stream, by the worker": (
        "regions",
        "Copier.is_ready",
        "not event.query()",
        "False",
    ),
    "for the caller's stream, by the caller": (
        "blocking",
        "Copier.run",
        "event.synchronize()",
        "pass",
    ),
    "for the side stream": (
        "overlapped",
        "Copier.copy",
        "_side_stream(device).synchronize()",
        "pass",
    ),
    "for a download": ("overlapped", "Collective._take_turn", "if self.after:", "if False:"),
    "for an upload": (
        "overlapped",
        "Work._end",
        "(upload := call.finish())",
        "(call.finish() and None)",
    ),
    "for a receive's upload": ("messages", "Receive.run", "await asyncio.wrap_future", ""),
    "for room in the ring": (
        "regions",
        "Staging._download",
        "self.pace.moved + self.ring_bytes",
        "end",
    ),
    "for a piece to come": ("regions", "Staging._upload", "<= self.pace.moved", "<= end"),
    "of a future's waiter": ("ddp_with_fp16", "future_for", "devices=devices", ""),
}


def remove_wait(name, right, wrong):
    from aiotbrdma._api import devices, staging
    from aiotbrdma._engine import receive
    from aiotbrdma._group import collectives
    from aiotbrdma.torch import _work

    first, *rest = name.split(".")
    modules = devices, staging, receive, collectives, _work
    function = next(vars(module)[first] for module in modules if first in vars(module))
    function = getattr(function, *rest) if rest else function
    source, made = textwrap.dedent(inspect.getsource(function)), {}
    assert source.count(right) == 1
    exec(source.replace(right, wrong), function.__globals__, made)
    function.__code__ = made[function.__name__].__code__


def delay_copies():
    from aiotbrdma._api.devices import Copier

    prompt = Copier.copy
    Copier.copy = lambda *arguments: (time.sleep(0.05), prompt(*arguments))


def delay_the_engine():
    """It moves nothing until the worker has gone as far as it can, and so repeats itself."""
    from aiotbrdma._engine.pace import Pace

    prompt = Pace.allow

    def allow(pace, nbytes, *, may_end):
        if may_end or vars(pace).get("last") == nbytes:
            prompt(pace, nbytes, may_end=may_end)
        pace.last = nbytes

    Pace.allow = allow


def play(torch, dist, rank, scenario, wait=None, is_removed=True):
    device()
    if wait and is_removed:
        remove_wait(*WAITS[wait][1:])
    if wait:  # what it waits for is late, and so never wins the race
        delay_the_engine() if WAITS[wait][1].startswith("Staging") else delay_copies()
    globals()[scenario](torch, dist, rank)


@pytest.mark.parametrize(
    "scenario", [*ANYWHERE, *(pytest.param(each, marks=needs_stand_in) for each in ON_THE_STAND_IN)]
)
def test_it_gives_what_the_cpu_does(scenario):
    on_ranks(play, 2 if scenario in ON_TWO_RANKS else 1, scenario)


@needs_stand_in
@pytest.mark.parametrize("wait", WAITS)
@pytest.mark.of_tests
def test_each_wait_is_needed(wait, capfd):
    scenario = WAITS[wait][0]
    with pytest.raises(AssertionError, match="a rank has failed"):
        on_ranks(play, 2 if scenario in ON_TWO_RANKS else 1, scenario, wait)
    errors = capfd.readouterr().err
    assert "in remove_wait" not in errors, errors
    assert errors.count("\nAssertionError") > 1, errors


@needs_stand_in
@pytest.mark.parametrize("wait", ["for room in the ring", "for a download"])
@pytest.mark.of_tests
def test_lateness_alone_does_no_harm(wait):
    scenario = WAITS[wait][0]
    on_ranks(play, 2 if scenario in ON_TWO_RANKS else 1, scenario, wait, False)


@needs_stand_in
@pytest.mark.of_tests
def test_the_comparison_runs_on_the_cpu():
    result = run_python(TESTS / "gpu" / "compare.py", "cpu", seconds=120)
    assert not result.returncode, result.stderr
    lines = without_gloos_lines(result.stdout).splitlines()
    assert [line.split()[0] for line in lines] == ["all_reduce", "gloo", "the"]
