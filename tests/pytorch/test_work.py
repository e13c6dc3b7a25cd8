"""Timeouts, callbacks and errors, and the rest of what torch expects of a backend."""

import pickle
import threading
import time
from datetime import timedelta

import pytest

from support.torch_ranks import needs_torch, on_ranks

pytestmark = needs_torch

SHORT = timedelta(seconds=0.2)
LARGE = 4_000_000


def calls_with(torch, dist, group, tensor):
    """Each starts one kind of operation with the other rank, which may store into the tensor."""
    options, other = {"group": group, "async_op": True}, 1 - dist.get_rank()
    return {
        "all_reduce": lambda: dist.all_reduce(tensor, **options),
        "scatter": lambda: dist.scatter(
            tensor, [tensor + 1] * 2 if other == 0 else None, 1, **options
        ),
        "all_to_all": lambda: dist.all_to_all_single(tensor, tensor + 1, **options),
        "sparse": lambda: dist.all_reduce(tensor.to_sparse(), **options),
        "barrier": lambda: dist.barrier(**options),
        "receive": lambda: dist.irecv(tensor, 1, group) if other else dist.isend(tensor, 0, group),
        "send": lambda: dist.isend(tensor, 1, group) if other else dist.irecv(tensor, 0, group),
    }


def time_out(torch, dist, rank):
    import aiotbrdma as rdma

    for name in calls_with(torch, dist, None, None):
        for how in ("wait", "poll", "callback"):
            group, tensor = dist.new_group(timeout=SHORT), torch.full((LARGE,), float(rank))
            call = calls_with(torch, dist, group, tensor)[name]
            if rank == 0:
                work, called_back = call(), threading.Event()
                if how == "callback":
                    work.get_future().add_done_callback(lambda _, event=called_back: event.set())
                    assert called_back.wait(30)
                while how == "poll" and not work.is_completed():
                    time.sleep(0.01)
                with pytest.raises(TimeoutError) as caught:
                    work.wait()
                assert isinstance(caught.value, dist.DistBackendError), name
                assert type(pickle.loads(pickle.dumps(caught.value))) is type(caught.value)
            dist.barrier()
            if rank == 1 and name != "receive":
                with pytest.raises(RuntimeError) as caught:
                    call().wait()
                assert isinstance(caught.value, rdma.ConnectionClosedError | TimeoutError), name
            elif rank == 1:
                dist.isend(torch.ones(10), 0, group).wait()
            dist.barrier()
            assert rank == 1 or not tensor.any(), name
            assert tensor.untyped_storage().resizable(), name
            dist.destroy_process_group(group)


@pytest.mark.slow
def test_every_operation_ends_by_the_timeout_and_leaves_its_tensors_alone():
    on_ranks(time_out, 2)


def wait_briefly(torch, dist, rank):
    total, first, second = torch.ones(1), torch.zeros(9), torch.zeros(9)
    beside = dist.new_group()
    if rank == 0:
        reducing, receiving = dist.all_reduce(total, async_op=True), dist.irecv(first, 1)
        for work in (reducing, receiving):
            with pytest.raises(RuntimeError):
                work.wait(SHORT)
        dist.barrier(beside)
        assert reducing.wait()
        dist.recv(second, 1)
        assert (first.any(), second.all()) == (False, True)
    else:
        dist.barrier(beside)
        dist.all_reduce(total)
        dist.send(torch.ones(9), 0)
    assert total == 2


def test_a_short_wait_gives_up_a_receive_and_not_a_collective():
    on_ranks(wait_briefly, 2)


def post_early(torch, dist, rank):
    group, tensor = dist.new_group(timeout=5 * SHORT), torch.full((LARGE,), float(rank))
    work = dist.irecv(tensor, 1, group) if rank == 0 else None
    time.sleep(6 * SHORT.total_seconds())
    dist.barrier()
    (work or dist.isend(tensor, 0, group)).wait(timedelta(seconds=30))
    assert tensor.all()


def test_a_receive_that_nobody_looks_at_outlasts_the_timeout():
    on_ranks(post_early, 2)


def change_timeouts(torch, dist, rank):
    from torch.distributed.distributed_c10d import _set_pg_timeout

    one, two, three = (dist.new_group() for _ in range(3))
    _set_pg_timeout(SHORT, one)
    two.set_timeout(SHORT)
    for group, options in [(one, {}), (two, {}), (three, {"timeout": SHORT})] if rank else ():
        with pytest.raises(TimeoutError):
            dist.barrier(group, **options)
    options = dist.AllreduceOptions()
    options.timeout, options.asyncOp = SHORT, False
    for group, size in [(dist.new_group(), 4), (dist.new_group(), LARGE)]:
        if rank:
            with pytest.raises(TimeoutError):
                group.allreduce([torch.ones(size)], options).wait()


def test_timeouts_can_be_changed():
    on_ranks(change_timeouts, 2)


def leave_work_behind(torch, dist, rank):
    group = dist.new_group(timeout=SHORT)
    if rank == 0:
        for call in calls_with(torch, dist, group, torch.zeros(LARGE)).values():
            call()
        dist.destroy_process_group(group)


def test_destroying_returns_though_work_cannot_finish():
    on_ranks(leave_work_behind, 2)


def monitor(torch, dist, rank):
    dist.monitored_barrier()
    for names_all, words in [(False, "Rank 1 failed"), (True, "Ranks 1, 2 failed")]:
        if rank:
            dist.barrier()
        with pytest.raises(RuntimeError, match=f"{words} to pass monitoredBarrier in 200 ms"):
            dist.monitored_barrier(timeout=SHORT, wait_all_ranks=names_all)
        if not rank:
            dist.barrier()
    dist.monitored_barrier()


def test_a_monitored_barrier_names_who_is_missing():
    on_ranks(monitor, 3)


def differ(torch, dist, rank):
    import aiotbrdma as rdma

    def own(count=2):
        return torch.ones(count, dtype=torch.int32 if rank else torch.float32)

    for call in [
        lambda: dist.gather(own(), None if rank else [own(), own()]),
        lambda: dist.scatter(own(), None if rank else [own(), own()]),
        lambda: dist.all_gather([own(1), own(2)], own(rank + 1)),
        lambda: dist.all_to_all([own(), own()], [own(), own()]),
        lambda: dist.all_to_all_single(own(), own()),
        lambda: dist.all_to_all_single(own(3), own(3), *[[1, 2] if rank == 0 else [2, 1]] * 2),
        lambda: dist.reduce_scatter(own(rank + 1), [own(1), own(2)]),
        lambda: dist.all_reduce(own().to_sparse()),
        lambda: dist.gather(own(), [own(), own()], 0) if rank == 0 else dist.barrier(),
        lambda: dist.all_to_all_single(torch.ones(2 + 2 * rank), torch.ones(2 + 2 * rank)),
    ]:
        with pytest.raises(rdma.MismatchError) as caught:
            call()
        assert isinstance(caught.value, RuntimeError)


def fail_before_a_barrier(torch, dist, rank):
    time.sleep(0.2 * rank)
    work = dist.all_to_all([torch.ones(2), torch.ones(2)], [torch.ones(1)] * 2, async_op=True)
    dist.barrier(async_op=True).wait()
    with pytest.raises(ValueError, match="sent 4 bytes"):
        work.wait()


def test_a_barrier_waits_for_earlier_work_and_does_not_share_its_error():
    on_ranks(fail_before_a_barrier, 2)


def test_ranks_that_differ_are_all_told():
    on_ranks(differ, 2)


def alias(torch, dist, rank):
    def data(of=rank):
        return torch.arange(LARGE) + LARGE * of

    for cut in (LARGE // 2, 1000):
        splits = [cut, LARGE - cut] if rank == 0 else [LARGE - cut, cut]
        dist.all_to_all_single(tensor := data(), tensor, splits, splits)
        wanted = [data(0)[:cut], data(1)[: LARGE - cut]], [data(0)[cut:], data(1)[LARGE - cut :]]
        assert torch.equal(tensor, torch.cat(wanted[rank]))
    halves = list((tensor := data()).chunk(2))
    dist.all_to_all(halves[::-1], halves)
    assert torch.equal(tensor, torch.cat([data(1).chunk(2)[rank], data(0).chunk(2)[rank]]))
    halves = list((tensor := data()).chunk(2))
    dist.gather(halves[1], halves if rank == 0 else None)
    assert rank or torch.equal(tensor, torch.cat([data(of).chunk(2)[1] for of in (0, 1)]))


def test_an_output_may_be_its_input():
    on_ranks(alias, 2)


def use_torchs_tools(torch, dist, rank, directory):
    import torch.distributed.checkpoint as dcp
    from torch.distributed.algorithms.ddp_comm_hooks import powerSGD_hook as power

    torch.manual_seed(0)
    dense = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(32, 32))
    dense.register_comm_hook(power.PowerSGDState(None, start_powerSGD_iter=2), power.powerSGD_hook)
    sparse = torch.nn.parallel.DistributedDataParallel(torch.nn.Embedding(9, 2, sparse=True))
    with torch.profiler.profile() as profile:
        for _ in range(4):
            dense(torch.full((3, 32), float(rank))).sum().backward()
        sparse(torch.tensor([rank, 5])).sum().backward()
    assert any(event.name.endswith(":all_reduce") for event in profile.events())

    dcp.async_save({"w": torch.arange(3.0)}, checkpoint_id=directory).result()
    dcp.load(state := {"w": torch.zeros(3)}, checkpoint_id=directory)
    group = dist.group.WORLD
    group.allreduce(most := torch.tensor([rank]), dist.ReduceOp.MAX).wait()
    group.broadcast(last := torch.tensor([rank]), 1).wait()
    results = dense.module.weight.grad.sum().round(), sparse.module.weight.grad.to_dense()
    return [t.tolist() for t in (*results, state["w"], most, last)], sorted(
        map(str, group._device_types)
    )


@pytest.mark.slow
def test_hooks_sparse_gradients_checkpoints_and_the_profiler_work_as_on_gloo(tmp_path):
    gloo, ours = (
        on_ranks(use_torchs_tools, 2, f"{tmp_path}/{name}", backend=name)
        for name in ("gloo", "aiotbrdma")
    )
    assert ours == gloo
