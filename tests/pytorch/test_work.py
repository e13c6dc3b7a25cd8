"""Timeouts, callbacks and errors, and the rest of what torch expects of a backend."""

import concurrent.futures
import contextlib
import itertools
import json
import multiprocessing
import os
import pickle
import random
import signal
import sys
import threading
import time
from datetime import timedelta

import pytest

from support.processes import spawn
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
                with pytest.raises(
                    TimeoutError, match=r"Timed out waiting 200ms .* timeout "
                ) as caught:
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
            with pytest.raises(RuntimeError, match=r"Timed out waiting 200ms .* timeout "):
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


@pytest.mark.slow
def test_a_short_wait_gives_up_a_receive_and_not_a_collective():
    on_ranks(wait_briefly, 2)


def post_early(torch, dist, rank):
    group, tensor = dist.new_group(timeout=5 * SHORT), torch.full((LARGE,), float(rank))
    work = dist.irecv(tensor, 1, group) if rank == 0 else None
    time.sleep(6 * SHORT.total_seconds())
    dist.barrier()
    (work or dist.isend(tensor, 0, group)).wait(timedelta(seconds=30))
    assert tensor.all()


@pytest.mark.slow
def test_a_receive_that_nobody_looks_at_outlasts_the_timeout():
    on_ranks(post_early, 2)


def change_timeouts(torch, dist, rank):
    from torch.distributed.distributed_c10d import _set_pg_timeout

    one, two, three = (dist.new_group() for _ in range(3))
    _set_pg_timeout(SHORT, one)
    two.set_timeout(SHORT)
    brief = dist.BarrierOptions()
    brief.timeout = SHORT
    barriers = [one.barrier, two.barrier, lambda: three.barrier(brief)]
    for barrier in barriers if rank else ():
        with pytest.raises(TimeoutError, match="200ms for rank 0 in barrier"):
            barrier().wait()
    options = dist.AllreduceOptions()
    options.timeout, options.asyncOp = SHORT, False
    for group, size in [(dist.new_group(), 4), (dist.new_group(), LARGE)]:
        if rank:
            with pytest.raises(TimeoutError):
                group.allreduce([torch.ones(size)], options).wait()


@pytest.mark.slow
def test_timeouts_can_be_changed():
    on_ranks(change_timeouts, 2)


def leave_work_behind(torch, dist, rank):
    group = dist.new_group(timeout=SHORT)
    if rank == 0:
        for call in calls_with(torch, dist, group, torch.zeros(LARGE)).values():
            call()
        with pytest.raises(TimeoutError, match="Nothing waited"):
            dist.destroy_process_group(group)
        dist.destroy_process_group(group)

    group, tensor = dist.new_group(), torch.full((LARGE,), float(rank))
    dist.irecv(torch.zeros(1), 1 - rank, group, tag=9)  # for which nothing is ever sent
    if rank == 0:
        dist.all_reduce(tensor, group=group, async_op=True)
        dist.isend(torch.ones(LARGE), 1, group)
    else:
        time.sleep(SHORT.total_seconds())
        dist.all_reduce(tensor, group=group)
        time.sleep(SHORT.total_seconds())
        dist.recv(tensor.zero_(), 0, group)
    dist.destroy_process_group(group)
    assert tensor.all()

    group = dist.new_group()
    dist.all_reduce(torch.ones(1 + rank), group=group, async_op=True)
    with pytest.raises(ValueError, match="called all_reduce"):
        dist.destroy_process_group(group)


@pytest.mark.slow
def test_destroying_finishes_what_was_started_or_raises():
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
    words = "Rank 0 timed out in" if rank == 0 else f"Rank {rank} successfully reached"
    for turn in range(3):  # so that no other rank calls meanwhile
        if turn == rank:
            with pytest.raises(RuntimeError, match=f"{words} monitoredBarrier.* timeout "):
                dist.group.WORLD.monitored_barrier(timedelta(0))
        dist.barrier()
    dist.monitored_barrier()


@pytest.mark.slow
def test_a_monitored_barrier_names_who_is_missing():
    on_ranks(monitor, 3)


def differ(torch, dist, rank):
    import aiotbrdma as rdma

    def own(count=2):
        return torch.ones(count, dtype=torch.int32 if rank else torch.float32)

    def turned():
        return torch.ones((3, 2) if rank else (2, 3))

    for call in [
        lambda: dist.all_reduce(turned()),
        lambda: dist.broadcast(turned(), 0),
        lambda: dist.all_gather([turned(), turned()], turned()),
        lambda: dist.reduce_scatter(turned(), [turned(), turned()]),
        lambda: dist.all_to_all([turned(), turned()], [turned(), turned()]),
        lambda: dist.reduce(torch.ones(2), rank),
        lambda: dist.reduce(torch.ones(2), 0) if rank else dist.all_reduce(torch.ones(2)),
        lambda: dist.all_reduce(torch.ones(2), dist.ReduceOp.MAX if rank else dist.ReduceOp.SUM),
        lambda: dist.all_reduce_coalesced([torch.ones(1 + rank), torch.ones(2 - rank)]),
        lambda: dist.group.WORLD.allgather_into_tensor_coalesced(
            [torch.ones(2)] * (1 + 2 * rank), [torch.ones(1)] * (1 + 2 * rank)
        ).wait(),
        lambda: dist.reduce_scatter(torch.ones(1), [torch.ones(1 + rank), torch.ones(2 - rank)]),
        lambda: dist.gather(torch.ones(1 + rank), None if rank else [torch.ones(1)] * 2),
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

    for sent, room, fits in [
        (torch.ones(2), torch.zeros(2, dtype=torch.int32), False),
        (torch.ones(2, 3), torch.zeros(3, 2), False),
        (torch.ones(2, 3), torch.zeros(4, 2), False),
        (torch.ones(2, 3).to(torch.float8_e5m2), torch.zeros(2, 3, dtype=torch.uint8), False),
        (torch.ones(2, 3), torch.zeros(6), True),
        (torch.ones(2, 3), torch.zeros(4, 3), True),
        (torch.ones(2, 3), torch.zeros(24, dtype=torch.uint8), True),
    ]:
        with contextlib.nullcontext() if fits or rank else pytest.raises(rdma.MismatchError):
            dist.send(sent, 0) if rank else dist.recv(room, 1)
        assert rank or room.any() == fits


def fail_before_a_barrier(torch, dist, rank):
    time.sleep(0.2 * rank)
    work = dist.all_to_all([torch.ones(2), torch.ones(2)], [torch.ones(1)] * 2, async_op=True)
    dist.barrier(async_op=True).wait()
    with pytest.raises(ValueError, match="sent 4 bytes"):
        work.wait()


@pytest.mark.slow
def test_a_barrier_waits_for_earlier_work_and_does_not_share_its_error():
    on_ranks(fail_before_a_barrier, 2)


def test_ranks_that_differ_are_all_told():
    on_ranks(differ, 2)


def mix_tags(torch, dist, rank):
    groups, choices = [dist.group.WORLD, dist.new_group()], random.Random(0)
    sizes = {tag: choices.choice([0, 1, 1, 1000, LARGE // 8]) for tag in range(30)}
    topics = list(itertools.product(range(2), sizes))

    def value(sender, at, tag, turn):
        return torch.full((sizes[tag],), 1000 * sender + 100 * (2 * at + turn) + tag)

    if rank:
        for turn, (at, tag) in itertools.product(range(2), topics):
            dist.isend(value(rank, at, tag, turn), 0, groups[at], tag)
    for at, tag in [] if rank else choices.sample(topics, len(topics)):
        turns = {1: 0, 2: 0}
        for source in (2, None, None, None):
            room = torch.full((sizes[tag], 1 + tag % 2), -1)[:, 0]
            sender = dist.recv(room, source, groups[at], tag)
            assert torch.equal(room, value(sender, at, tag, turns[sender]))
            turns[sender] += 1
    dist.barrier()

    for turn in range(2):  # what one group left is not for the next, whatever its name
        group = dist.new_group(use_local_synchronization=True)
        if rank == 1:
            dist.send(torch.tensor([turn]), 0, group)
        elif rank == 0 and turn:
            dist.recv(room := torch.tensor([0]), 1, group)
            assert room == 1
        dist.destroy_process_group(group)


def test_a_tag_never_gets_the_tensor_of_another():
    on_ranks(mix_tags, 3)


def stop_a_rank(torch, dist, rank):
    import aiotbrdma as rdma
    from aiotbrdma._control import shared

    shared._PEER_TIMEOUT = 0.1  # any other endpoint's
    dist.all_gather_object(pids := [None] * 2, os.getpid())

    def signal_the_other(number):
        if rank == 0:
            os.kill(pids[1], number)

    @contextlib.contextmanager
    def stopped_group(timeout):
        group = dist.new_group(timeout=timedelta(seconds=60), backend="aiotbrdma")
        dist.barrier()
        group.set_timeout(timeout)
        signal_the_other(signal.SIGSTOP)
        yield group
        signal_the_other(signal.SIGCONT)
        dist.barrier()

    with stopped_group(timedelta(seconds=60)) as group:
        (timer := threading.Timer(0.6, signal_the_other, [signal.SIGCONT])).start()
        dist.all_reduce(torch.ones(LARGE), group=group)
        timer.join()
        dist.destroy_process_group(group)
    with stopped_group(SHORT) as group:
        if rank == 0:
            with pytest.raises(TimeoutError, match="rank 1"):
                dist.barrier(group)
            dist.destroy_process_group(group)
    os.environ["AIOTBRDMA_PEER_TIMEOUT"] = "2"
    with stopped_group(timedelta(seconds=60)) as group:
        if rank == 0:
            with pytest.raises(rdma.PeerLostError, match=r"rank 1 .*timeout"):
                dist.barrier(group)
    os.environ["AIOTBRDMA_PEER_TIMOUT"] = "1"
    with pytest.raises(ValueError, match="write AIOTBRDMA_PEER_TIMEOUT"):
        dist.new_group(backend="aiotbrdma")


@pytest.mark.slow
def test_a_stopped_rank_is_waited_for_as_long_as_its_group_says():
    on_ranks(stop_a_rank, 2, backend="gloo")


def end_without_waiting(rank, store, ending):
    import torch
    import torch.distributed as dist

    torch.set_num_threads(1)
    dist.init_process_group("aiotbrdma", f"file://{store}", timedelta(seconds=600), 2, rank)
    dist.barrier()
    if rank == 0:
        dist.isend(torch.ones(LARGE), 1)
        assert ending != "exception"
    elif ending == "received":
        time.sleep(SHORT.total_seconds())
        dist.recv(tensor := torch.zeros(LARGE), 0)
        assert tensor.all()
    elif ending == "exception":
        with pytest.raises(RuntimeError, match="rank 0"):
            dist.recv(torch.zeros(1), 0, tag=1)


def exit_statuses(directory):
    """Of forks that exit as programs do, and then of those of multiprocessing, which do not."""
    import torch  # noqa: F401

    statuses = []
    for kind, ending in itertools.product(("exit", "return"), ("received", "lost", "exception")):
        jobs = [(rank, f"{directory}/{kind}-{ending}", ending) for rank in range(2)]
        if kind == "return":
            context = multiprocessing.get_context("fork")
            ranks = [context.Process(target=end_without_waiting, args=job) for job in jobs]
            [rank.start() for rank in ranks]
            statuses.append([rank.join() or rank.exitcode for rank in ranks])
            continue
        pids = [os.fork() or sys.exit(end_without_waiting(*job)) for job in jobs]
        statuses.append([os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]) for pid in pids])
    return statuses


@pytest.mark.slow
def test_exiting_finishes_what_was_started_or_fails(tmp_path):
    with spawn(exit_statuses, str(tmp_path)) as program:
        assert json.loads(program.stdout.read()) == [[0, 0], [1, 0], [1, 0]] * 2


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


@pytest.mark.slow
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


def stream_past_a_standing_receive(torch, dist, rank):
    """More small messages than the credit covers, while another receive keeps the channel read."""
    tensor, count = torch.zeros(8192), 500
    if rank:
        stop = dist.irecv(torch.zeros(1), 0, tag=1)
        time.sleep(SHORT.total_seconds())
        for number in range(count):
            dist.recv(tensor, 0)
            assert tensor.eq(number).all()
        stop.wait()
    else:
        for number in range(count):
            dist.send(tensor.fill_(number), 1)
        dist.send(tensor[:1], 1, tag=1)

    # Receives that nobody waits for let a sender go on.
    tensors = [torch.full((size,), float(rank)) for size in [8192] * 200 + [LARGE]]
    works = [(dist.irecv if rank == 0 else dist.isend)(t, 1 - rank) for t in tensors]
    assert rank == 0 or all(work.wait() for work in works)
    dist.barrier()
    assert all(work.wait() for work in works)
    assert all(t.all() for t in tensors)


@pytest.mark.slow
def test_a_sender_waits_for_credit_and_never_for_a_receivers_wait():
    on_ranks(stream_past_a_standing_receive, 2)


def exchange_on_threads(torch, dist, rank):
    def exchange(tag):
        choices = random.Random(tag)
        for number in range(100):
            size = choices.choice([0, 1, 5000, 100_000])
            room, sent = torch.full((size,), -1), torch.full((size,), 1000 * tag + number)
            works = [dist.isend(sent, 1 - rank, tag=tag), dist.irecv(room, 1 - rank, tag=tag)]
            while number % 3 == 0 and not works[1].is_completed():
                pass
            assert all(work.wait() for work in works)
            assert torch.equal(room, sent)
            dist.all_reduce(sent) if tag == 0 else None

    with concurrent.futures.ThreadPoolExecutor() as pool:
        list(pool.map(exchange, range(4)))


@pytest.mark.slow
def test_threads_send_and_receive_side_by_side():
    on_ranks(exchange_on_threads, 2)


def reduce_eagerly(torch, dist, rank):
    """Each is like an earlier one, and so is begun on the caller's thread."""
    import aiotbrdma as rdma

    def poll(work):
        while not work.is_completed():
            time.sleep(0.001)

    size, group = dist.get_world_size(), dist.new_group()
    for count, (factor, finish) in itertools.product(
        (4, 16000),
        [
            (size, lambda work: work.wait()),
            (size, lambda work: work.wait(timedelta(seconds=30))),
            (size, lambda work: work.wait() and work.get_future().wait()),
            (size, lambda work: work.get_future().wait()),
            (size, poll),
            (size, lambda work: dist.barrier(group)),
            (size**2, lambda work: dist.all_reduce(tensor, group=group)),
            (size**2, lambda work: dist.all_reduce(tensor, group=group, async_op=True).wait()),
        ],
    ):
        dist.all_reduce(torch.ones(count), group=group)
        finish(dist.all_reduce(tensor := torch.ones(count), group=group, async_op=True))
        assert tensor.eq(factor).all()

    def differ():
        return dist.all_reduce(torch.ones(16000 if rank else 4), group=group, async_op=True)

    work = differ()
    for _ in range(2):
        with pytest.raises(rdma.MismatchError):
            work.wait()
    differ()
    with pytest.raises(rdma.MismatchError, match="Nothing waited"):
        dist.destroy_process_group(group)


@pytest.mark.parametrize("size", [2, pytest.param(3, marks=pytest.mark.slow)])
def test_a_repeated_small_all_reduce_ends_however_it_is_waited_for(size):
    on_ranks(reduce_eagerly, size)


def report_and_leave(torch, dist, rank):
    time.sleep((rank != 1) * 2 * SHORT.total_seconds())
    for _ in range(2 * bool(rank)):
        dist.send(torch.tensor([rank]), 0, tag=rank)
    if rank == 0:
        for source in (1, None):
            assert dist.recv(room := torch.tensor([0]), source, tag=1) == room == 1
        for source in (2, None):
            assert dist.recv(room := torch.tensor([0]), source, tag=2) == room == 2
    dist.destroy_process_group()


@pytest.mark.slow
def test_a_rank_that_has_left_does_not_stop_the_others_messages():
    on_ranks(report_and_leave, 3)


def interrupt_a_receive(torch, dist, rank):
    first, second = torch.zeros(3), torch.zeros(3)
    if rank:
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        signal.setitimer(signal.ITIMER_REAL, SHORT.total_seconds())
        with pytest.raises(KeyboardInterrupt):
            dist.recv(first, 0)
    dist.barrier()
    dist.recv(second, 0) if rank else dist.send(torch.ones(3), 1)
    assert (first.any(), second.all()) == (False, bool(rank))


@pytest.mark.slow
def test_an_interrupted_receive_leaves_the_message_to_the_next():
    on_ranks(interrupt_a_receive, 2)


def profile_often(torch, dist, rank):
    tensor, room = torch.zeros(1000), torch.zeros(1000)
    for _ in range(60):
        with torch.profiler.profile() as profile:
            dist.all_reduce(tensor, async_op=True).wait()
            for work in [dist.isend(tensor, 1 - rank), dist.irecv(room, 1 - rank)]:
                work.wait()
        assert "aiotbrdma:recv" in [event.key for event in profile.key_averages()]


@pytest.mark.slow
def test_no_thread_touches_a_profile_that_has_ended():
    on_ranks(profile_often, 2)
