"""Collectives against numpy, with all ranks on one loop."""

import asyncio
import contextlib
import functools
import itertools
import os
import re
from concurrent.futures import ThreadPoolExecutor

import ml_dtypes
import numpy as np
import psutil
import pytest

import aiotbrdma as rdma
from aiotbrdma import sync
from aiotbrdma._group.layout import find_layout
from aiotbrdma._group.schedules import ALL_TO_ALL, REDUCE_SCATTER, schedule_for
from aiotbrdma.testing import Cable

from support import MIB, shm_url
from support.collectives import LENGTHS, check_all, numbers
from support.pairs import ANY_PORT

pytestmark = pytest.mark.one_loop


RAILS = {
    "both": lambda shm: [ANY_PORT, shm],
    "one tcp": lambda _: [ANY_PORT],
    "three tcp": lambda _: [f"tcp://127.0.0.{host}:0" for host in (1, 2, 3)],
}


@contextlib.asynccontextmanager
async def joined(size, links=None, rails="both", **options):
    """`links` are the pairs of ranks that reach each other. Without them, all do."""
    urls, meeting = [shm_url() for _ in range(size)], shm_url()

    def join(endpoint, rank):
        if links is None:
            way = {"rendezvous": meeting, "listen": RAILS[rails](urls[0])}
        else:
            near = [sum(link) - rank for link in links if rank in link]
            way = {"peers": {other: [urls[other]] for other in near}, "listen": [urls[rank]]}
        return rdma.Group.join(endpoint, rank=rank, size=size, **way)

    async with contextlib.AsyncExitStack() as stack:
        endpoints = [await stack.enter_async_context(rdma.Endpoint(**options)) for _ in range(size)]
        yield await asyncio.gather(*map(join, endpoints, range(size)))


def line(*ranks):
    return list(itertools.pairwise(ranks))


def failures(*calls):
    return asyncio.gather(*calls, return_exceptions=True)


LAYOUTS = {f"mesh of {size}": (size, None) for size in range(1, 6)} | {
    "line of 3": (3, line(0, 1, 2)),
    "line of 5": (5, line(3, 0, 4, 1, 2)),
    "ring of 4": (4, line(0, 1, 2, 3, 0)),
    "ring of 5": (5, line(0, 2, 4, 1, 3, 0)),
}


@pytest.mark.parametrize("layout", LAYOUTS)
async def test_every_collective_agrees_with_numpy(layout):
    async with joined(*LAYOUTS[layout]) as groups:
        for length in LENGTHS:
            await asyncio.gather(*(check_all(group, length) for group in groups))
        await asyncio.gather(*(group.close() for group in groups))


@pytest.mark.parametrize("size", [2, 3])
@pytest.mark.parametrize("way", [*RAILS, "encrypted"])
@pytest.mark.slow
async def test_sizes_on_both_sides_of_each_change_of_method(size, way):
    options = {"encrypt": True} if way == "encrypted" else {"rails": way}
    async with joined(size, **options) as groups:
        for edge in (32, 64, 2048, 8192, 16384, 32768, 300_000):  # in numbers of 8 bytes
            for length in (edge, edge + 1):
                await asyncio.gather(*(check_all(group, length) for group in groups))


@pytest.mark.parametrize("layout", ["line of 5", "ring of 4"])
@pytest.mark.slow
async def test_what_passes_through_a_rank_needs_little_memory(layout):
    async with joined(*LAYOUTS[layout]) as groups:
        team = groups[0]._team
        for kind, detail, share in [(REDUCE_SCATTER, "sum", team.size), (ALL_TO_ALL, None, 1)]:
            floats, count = np.dtype(np.float32), team.size << 26
            arguments = "", floats, None, (count,), floats, None, (count // share,)
            assert 0 < schedule_for(team, kind, detail, *arguments).scratch_bytes <= 16 * MIB
        await asyncio.gather(*(check_all(group, 1_300_000) for group in groups))


@pytest.mark.parametrize("length", [9, 100_000])
async def test_zeros_of_either_sign_give_the_same_bits_at_both_ranks(length):
    async with joined(2) as groups:
        for op in ("min", "max"):
            arrays = [np.full(length, zero) for zero in (0.0, -0.0)]
            await asyncio.gather(*(g.all_reduce(arrays[g.rank], op) for g in groups))
            assert arrays[0].tobytes() == arrays[1].tobytes()


@pytest.mark.parametrize("layout", ["mesh of 2", "line of 5", "ring of 4"])
@pytest.mark.parametrize("length", [9, 70_000])
async def test_an_average_is_divided_once(layout, length):
    async def check(group):
        array = (numbers(group.rank, length * group.size) % 50).astype(np.float16)
        total = sum(numbers(rank, len(array)) % 50 for rank in range(group.size))
        expected = total.astype(np.float16) / group.size
        await group.reduce_scatter(part := np.empty(length, np.float16), array, "avg")
        assert np.array_equal(part, expected.reshape(group.size, -1)[group.rank])
        await group.all_reduce(array, "avg")
        assert np.array_equal(array, expected)

    async with joined(*LAYOUTS[layout]) as groups:
        await asyncio.gather(*map(check, groups))


def extremes(dtype, size):
    """A row for each rank. The columns are finite, and then each has an infinity or a NaN."""
    info, random = ml_dtypes.finfo(dtype), np.random.default_rng(size)
    most, least = float(info.max), float(info.smallest_subnormal)
    alike = np.tile([most, -most, most / 3, least, -least, 1.0], (size, 1))
    tiny = random.integers(0, 5, (size, 50)) * least
    large = random.uniform([-1] * 300 + [0.5] * 300, 1, (size, 600)) * most
    odd = np.full((size, 2 * size + 1), most)
    odd[:, :size][np.diag_indices(size)] = -np.inf
    odd[:, size:][np.diag_indices(size)] = np.nan
    odd[[0, -1], -1] = np.inf, -np.inf
    rows = np.hstack([alike, tiny, large, odd]).astype(dtype)
    rows.view(f"u{rows.itemsize}")[np.isnan(rows.astype(float))] |= 5  # no usual NaN
    return rows


@pytest.mark.parametrize("layout", ["mesh of 2", "mesh of 3", "line of 5", "ring of 4"])
@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16, np.float32, np.float64])
async def test_the_average_of_finite_numbers_is_finite_and_loses_no_small_ones(layout, dtype):
    async def average(group, row):
        await group.reduce_scatter(part := np.empty_like(row), np.tile(row, group.size), "avg")
        await group.all_reduce(row, "avg")
        return row, part

    async with joined(*LAYOUTS[layout]) as groups:
        rows = extremes(dtype, len(groups))
        with np.errstate(all="ignore"):
            wide = rows.astype(float)
            expected = wide.astype(np.longdouble).mean(0).astype(float).astype(dtype).astype(float)
        largest = np.nan_to_num(abs(wide), posinf=0).max(0)
        leeway = np.where(largest <= 1, 0, 2 * float(ml_dtypes.finfo(dtype).eps) * largest)
        for copies in (1, 100):
            results = await asyncio.gather(
                *(average(group, np.tile(rows[group.rank], copies)) for group in groups)
            )
            assert len({whole.tobytes() for whole, _ in results}) == 1
            for result in itertools.chain(*results):
                found = result.astype(float).reshape(copies, -1)
                assert np.isclose(found, expected, 0, leeway, equal_nan=True).all()


@pytest.mark.parametrize("layout", ["mesh of 3", "line of 5", "ring of 4"])
@pytest.mark.parametrize("length", [100, 400_000])
async def test_sums_of_floats_have_the_same_bits_at_every_rank_and_every_time(layout, length):
    async def sums(group):
        array = np.random.default_rng(group.rank).standard_normal(length * group.size, np.float32)
        part = np.empty(length, np.float32)
        await group.reduce_scatter(part, array)
        await group.all_reduce(array)
        return array.tobytes(), part.tobytes()

    runs = []
    for _ in range(3):
        async with joined(*LAYOUTS[layout]) as groups:
            runs.append(await asyncio.gather(*map(sums, groups)))
    assert runs[0] == runs[1] == runs[2]
    assert len({whole for whole, _ in runs[0]}) == 1


REFERENCES = {"sum": np.add, "min": np.minimum, "max": np.maximum, "prod": np.multiply}
REFERENCES |= {"band": np.bitwise_and, "bor": np.bitwise_or, "bxor": np.bitwise_xor}


@pytest.mark.parametrize("length", [7, 70_000])
async def test_each_operator_on_each_type(length):
    async with joined(3) as groups:
        for dtype, op in itertools.product("?bBhiIlLefd", [*REFERENCES, "avg"]):
            arrays = [(numbers(rank, length) % 4).astype(dtype) for rank in range(3)]
            if op == "avg" and dtype not in "efd":
                with pytest.raises(TypeError, match="op='sum'"):
                    groups[0].all_reduce(arrays[0], op)
                continue
            if op[0] == "b" and dtype in "efd":
                with pytest.raises(TypeError, match="works on integers"):
                    groups[0].all_reduce(arrays[0], op)
                continue
            expected = functools.reduce(REFERENCES.get(op, np.add), arrays)
            await asyncio.gather(*(g.all_reduce(arrays[g.rank], op) for g in groups))
            for array in arrays:
                assert np.array_equal(array, expected / 3 if op == "avg" else expected), (dtype, op)


@pytest.mark.parametrize("length", [6, 90_000])
async def test_arrays_of_any_layout(length):
    async def check(group):
        table = np.stack([numbers(group.rank, length) * (1 + 1j), np.full(length, 9)], axis=1)
        await group.all_reduce(table[:, 0], "avg")
        assert np.array_equal(table[:, 0], (numbers(0, length) + numbers(1, length)) * (0.5 + 0.5j))
        assert (table[:, 1] == 9).all()

        dates = numbers(group.rank, length).astype("M8[s]")
        dates.flags.writeable = group.rank == 0
        await group.broadcast(dates, root=1)
        assert np.array_equal(dates.view(np.int64), numbers(1, length))

        whole = np.zeros((2, length), np.int64)
        whole[group.rank] = numbers(group.rank, length)
        await group.all_gather(whole, whole[group.rank])
        assert np.array_equal(whole, [numbers(0, length), numbers(1, length)])
        await group.all_to_all(whole, whole)
        assert np.array_equal(whole, [numbers(group.rank, length)] * 2)

    async with joined(2) as groups:
        await asyncio.gather(*map(check, groups))


async def test_collectives_start_when_called_and_keep_their_order():
    async with joined(3) as groups:
        arrays = [np.full(100_000, rank + 1) for rank in range(3)]
        for group, array in zip(groups, arrays, strict=True):
            group.all_reduce(array)
            group.all_reduce(array[:5], "prod")
            group.all_reduce(array, "sum")
        await asyncio.gather(*(group.close() for group in groups))
        assert all(list(array[4:6]) == [648, 18] for array in arrays)


async def test_subgroups_work_side_by_side_on_the_same_connections():
    async def check(group):
        subgroups = [group.subgroup(ranks) for ranks in ([2, 0], [1, 2, 3], [0, 1], [3])]
        assert (subgroups[0] is None) == (group.rank in (1, 3))
        await asyncio.gather(*(check_all(sub, 40_000) for sub in [group, *subgroups] if sub))

    async with joined(4) as groups:
        await asyncio.gather(*map(check, groups))
        pair = groups[0].subgroup([2, 0])
        assert (pair.rank, pair.connection(0)) == (1, groups[0].connection(2))


async def test_wrong_arguments_are_refused_at_the_call():
    async with joined(4, line(0, 1, 2, 3)) as (group, *_):
        four = np.zeros(4)
        for error, advice, call in [
            (ValueError, "needs 16 and not 4", lambda: group.all_gather(four, four)),
            (ValueError, "do not divide", lambda: group.reduce_scatter(four[:1], four[:3])),
            (TypeError, "convert one", lambda: group.all_to_all(np.zeros(4, int), four)),
            (ValueError, "op is one of", lambda: group.all_reduce(four, "mean")),
            (ValueError, "read-only", lambda: group.all_reduce(b"1234")),
            (ValueError, "expanded", lambda: group.all_reduce(np.ndarray(4, float, four, 0, [0]))),
            (ValueError, "root is a rank", lambda: group.broadcast(four, 4)),
            (ValueError, "distinct ranks", lambda: group.subgroup([0, 0])),
            (ValueError, "ring or a line", lambda: group.subgroup([0, 2])),
            (ValueError, "no connection", lambda: group.connection(2)),
        ]:
            with pytest.raises(error, match=advice):
                call()


@pytest.mark.parametrize(
    "odd_call",
    [
        lambda group: group.all_reduce(np.zeros(5, np.float32), "max"),
        lambda group: group.all_reduce(np.zeros(500_000, np.float32)),
        lambda group: group.all_reduce(np.zeros(5, np.int32)),
        lambda group: group.broadcast(np.zeros(5, np.float32)),
        lambda group: group.barrier(),
    ],
)
async def test_every_rank_is_told_which_one_disagrees(odd_call):
    async with joined(4, line(0, 1, 2, 3)) as groups:
        calls = [
            odd_call(g) if g.rank == 3 else g.all_reduce(np.ones(5, np.float32)) for g in groups
        ]
        for error in await failures(*calls):
            assert isinstance(error, rdma.MismatchError)
            assert str(error).startswith("rank 3 called")
            assert "all_reduce(5 x float32, sum)" in str(error)
        await asyncio.gather(*(check_all(group, 3) for group in groups))


@pytest.mark.parametrize("dtype", [np.uint8, ml_dtypes.float8_e4m3fn, ml_dtypes.bfloat16, float])
async def test_shapes_must_agree_unless_one_is_flat(dtype):
    def zeros(*shape):
        return np.zeros(shape, dtype)

    async with joined(3, line(0, 1, 2)) as groups:
        for call in [
            lambda group, shape: group.broadcast(zeros(*shape), 1),
            lambda group, shape: group.all_gather(zeros(18), zeros(*shape)),
            lambda group, shape: group.all_gather(zeros(3 * shape[0], *shape[1:]), zeros(6)),
            lambda group, shape: group.all_to_all(zeros(18), zeros(3 * shape[0], *shape[1:])),
        ]:
            await asyncio.gather(*map(call, groups, [(2, 3), (6,), (2, 1, 3)]))
            for error in await failures(*map(call, groups, [(2, 3), (6,), (3, 2)])):
                assert isinstance(error, rdma.MismatchError)
                assert re.match(r"rank 2 .* shape \(3, 2\), but rank 0 .* \(2, 3\);", str(error))
        for whole in [(3, 2, 3), (6, 3)]:
            await asyncio.gather(*(g.all_gather(zeros(*whole), zeros(2, 3)) for g in groups))
        for call in [
            lambda: groups[0].all_gather(zeros(3, 3, 2), zeros(2, 3)),
            lambda: groups[0].all_gather(zeros(2, 9), zeros(2, 3)),
            lambda: groups[0].all_gather(zeros(6, 3), zeros(6, 1)),
            lambda: groups[0].reduce_scatter(zeros(2, 3), zeros(2, 3, 3)),
            lambda: groups[0].all_to_all(zeros(3, 6), zeros(6, 3)),
        ]:
            with pytest.raises(ValueError, match="reshape or flatten"):
                call()


async def test_floats_that_numpy_lacks_are_never_taken_for_integers():
    async with joined(2) as groups:
        arrays = [np.full(4, value, ml_dtypes.bfloat16) for value in (1.5, -4)]
        await asyncio.gather(*(g.all_reduce(arrays[g.rank]) for g in groups))
        assert all((array == -2.5).all() for array in arrays)
        eights = [ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2]
        for dtypes in [(ml_dtypes.bfloat16, np.uint16), (eights[0], np.uint8), eights]:
            arrays = [np.zeros(4, dtype) for dtype in dtypes]
            errors = await failures(*(g.broadcast(arrays[g.rank]) for g in groups))
            assert all(isinstance(error, rdma.MismatchError) for error in errors)
            with pytest.raises(TypeError, match="convert one"):
                groups[0].all_to_all(*arrays)
        for op in ("sum", "max", "avg", "bor"):
            with pytest.raises(TypeError, match="float8_e4m3fn"):
                groups[0].all_reduce(arrays[0], op)


@pytest.mark.parametrize("rails", RAILS)
async def test_pieces_that_left_before_a_mismatch_was_seen_do_no_harm(rails):
    async with joined(2, rails=rails) as groups:
        await asyncio.gather(*(check_all(group, 3) for group in groups))
        for _ in range(6):
            arrays = [np.ones(length) for length in (2_000_000, 300_000)]
            errors = await failures(*(g.all_reduce(arrays[g.rank]) for g in groups))
            assert all(isinstance(error, rdma.MismatchError) for error in errors)
            assert all((array == 1).all() for array in arrays)
        await asyncio.gather(*(check_all(group, 300_000) for group in groups))


async def test_a_subgroup_that_closes_at_once_still_delivers_and_leaves_nothing():
    async def use(group):
        subgroup = group.subgroup([0, 1])
        await subgroup.broadcast(array := np.full(20_000, group.rank + 1))
        await subgroup.close()
        assert (array == 1).all()

    async with joined(2) as groups:
        for turn in range(30):
            await asyncio.gather(*map(use, groups))
            if turn == 9:
                descriptors = psutil.Process().num_fds()
        assert psutil.Process().num_fds() <= descriptors + 16


async def test_a_first_large_collective_outlives_the_change_to_shared_memory():
    async with joined(2) as groups:
        arrays = [np.zeros(1_500_000) for _ in groups]
        for turn in range(60):
            subgroups = [group.subgroup([0, 1]) for group in groups]
            first = subgroups[0].all_reduce(arrays[0])
            await asyncio.sleep(turn % 3 * 0.001)
            async with asyncio.timeout(20):
                await asyncio.gather(first, subgroups[1].all_reduce(arrays[1]))
            await asyncio.gather(*(subgroup.close() for subgroup in subgroups))


@pytest.mark.parametrize("length", [4096, MIB])
@pytest.mark.parametrize("rails", ["both", "one tcp"])
async def test_a_file_that_has_shrunk_fails_the_collective(tmp_path, length, rails):
    mapped = np.memmap(tmp_path / "file", np.uint8, "w+", shape=length)
    os.truncate(tmp_path / "file", 0)
    async with joined(2, rails=rails) as groups:
        for root in (0, 1):
            ours, theirs = (group.subgroup([0, 1]) for group in groups)
            other = theirs.broadcast(np.zeros(length, np.uint8), root)
            with pytest.raises(rdma.AccessError, match="maps a file"):
                await ours.broadcast(mapped, root)
            (error,) = await failures(other)
            assert root == 1 or "rank 0" in str(error)


async def test_closing_raises_a_failure_that_no_one_has_seen():
    async with joined(2) as groups:
        for look in (None, failures, lambda call: asyncio.wait([call])):
            ours, theirs = (group.subgroup([0, 1]) for group in groups)
            call = ours.all_reduce(np.zeros(1))
            await failures(theirs.barrier(), *([look(call)] if look else []))
            (error,) = await failures(ours.close())
            assert error is (None if look is failures else call.exception())
            await asyncio.gather(ours.close(), theirs.close())

        calls = [groups[0].barrier() for _ in range(2)]
        await groups[1].close()
        with pytest.raises(rdma.ConnectionClosedError, match="rank 1"):
            async with groups[0]:
                pass
        await failures(*calls)


async def test_a_failure_of_the_group_is_raised_once():
    async with joined(2) as groups:
        calls = [groups[0].barrier() for _ in range(3)]
        await groups[1].close()
        await failures(calls[0])
        await groups[0].close()
        await failures(*calls)


def test_closing_a_blocking_group_raises_a_failure_that_no_one_has_seen():
    def work(rank, meeting):
        with sync.Endpoint() as endpoint:
            way = {"rendezvous": meeting, "listen": [shm_url()]}
            group = sync.Group.join(endpoint, rank=rank, size=2, **way)
            future = group.all_reduce(np.zeros(1 + rank), wait=False)
            is_seen = rank and future.exception()
            with contextlib.nullcontext() if is_seen else pytest.raises(rdma.MismatchError):
                group.close()

    with ThreadPoolExecutor(2) as pool:
        list(pool.map(work, range(2), [shm_url()] * 2))


async def test_groups_work_whatever_the_task_factory():
    """Before Python 3.12, which has the eager one, this shows only that no collective meets it."""

    def factory(loop, work, **options):
        assert "Collective" not in work.__qualname__
        if eager := getattr(asyncio, "eager_task_factory", None):
            return eager(loop, work, **options)
        return asyncio.Task(work, loop=loop, **options)

    asyncio.get_running_loop().set_task_factory(factory)
    async with joined(3) as groups:
        await asyncio.gather(*(check_all(group, 20_000) for group in groups))
        await asyncio.gather(*(group.close() for group in groups))


def test_another_loop_or_thread_is_refused_before_anything_happens():
    async def intrude(group):
        for call in (group.barrier, group.close, lambda: group.subgroup([0, 1])):
            with pytest.raises(RuntimeError, match="event loop"):
                await call()

    async def go_on(groups):
        await asyncio.to_thread(asyncio.run, intrude(groups[0]))
        await asyncio.gather(*(check_all(group.subgroup([0, 1]), 3) for group in groups))
        await asyncio.gather(*(check_all(group, 3) for group in groups))

    with asyncio.Runner() as runner, asyncio.Runner() as other:
        groups = runner.run((stack := contextlib.AsyncExitStack()).enter_async_context(joined(2)))
        other.run(intrude(groups[0]))
        runner.run(go_on(groups))
        runner.run(stack.aclose())


async def test_closing_the_endpoint_finishes_the_collectives_or_raises():
    async with joined(2) as (group, other):
        group.all_reduce(array := np.ones(1_000_000))
        barrier = group.barrier()
        closing = asyncio.create_task(group._world.endpoint.close())
        await asyncio.sleep(0.01)
        await other.all_reduce(np.ones(1_000_000))
        await failures(other.broadcast(np.ones(1)))
        assert await failures(closing) == [barrier.exception()]
        assert (array == 2).all()


async def test_aborting_the_endpoint_blames_no_other_rank():
    async with joined(2) as (group, _):
        waiting = group.all_reduce(np.ones(1_000_000))
        await asyncio.sleep(0.01)
        await group._world.endpoint.__aexit__(Exception)
        with pytest.raises(rdma.ConnectionClosedError, match="rank 0 has closed its endpoint"):
            await waiting


async def test_aborting_a_connection_ends_a_collective_that_waits():
    async with joined(2) as (group, _):
        waiting = group.all_reduce(np.ones(1_000_000))
        await asyncio.sleep(0.01)
        group.connection(1).abort()
        with pytest.raises(rdma.ConnectionClosedError, match="aborted at this end"):
            await waiting


@pytest.mark.parametrize("turns", [0, 1, 5, 20, 60])
@pytest.mark.parametrize("length", [5, 3_000_000])
async def test_cancelling_closes_the_group_everywhere_and_frees_the_array(turns, length):
    async with joined(4, line(0, 1, 2, 3)) as groups:
        arrays = [np.ones(length) for _ in groups]
        calls = [asyncio.gather(*(g.all_reduce(arrays[g.rank]) for _ in range(40))) for g in groups]
        for _ in range(turns):
            await asyncio.sleep(0)
        calls[3].cancel()
        *errors, _ = await failures(*calls)
        await groups[3].close()
        arrays[3][:] = 7
        assert all(isinstance(e, rdma.ConnectionClosedError) and "rank 3" in str(e) for e in errors)
        await asyncio.gather(*(group.close() for group in groups))
        assert (arrays[3] == 7).all()


async def test_a_cut_rail_changes_nothing():
    async with rdma.Endpoint() as first, rdma.Endpoint() as second:
        with Cable((probe := await first.listen(ANY_PORT)).urls[0]) as cable:
            await probe.close()
            groups = await asyncio.gather(
                rdma.Group.join(first, rank=0, size=2, listen=probe.urls, peers={1: []}),
                rdma.Group.join(second, rank=1, size=2, peers={0: [cable.url, *probe.urls]}),
            )
            cable.slow(20e6)
            is_cut = False
            while not is_cut:  # beside the faster rail, the cable may get little of one round
                checks = asyncio.gather(*(check_all(group, 1_000_000) for group in groups))
                while not is_cut and not checks.done():
                    await asyncio.sleep(0)
                    if is_cut := groups[1].connection(0).rails[0].bytes_sent >= 100_000:
                        cable.cut()
                await checks


async def test_joining_explains_what_is_wrong():
    async with rdma.Endpoint() as endpoint:

        def join(meeting, rank, size, timeout=20):
            return rdma.Group.join(
                endpoint,
                rank=rank,
                size=size,
                rendezvous=meeting,
                listen=[shm_url()],
                timeout=timeout,
            )

        with pytest.raises(rdma.ConnectError, match=r"waited 0\.1 s for rank 1, 2;.* timeout"):
            await join(shm_url(), 0, 3, 0.1)
        for joiners, cause in [([(1, 3)], "with size 3"), ([(1, 4), (1, 4)], "came twice")]:
            meeting = shm_url()
            errors = await failures(join(meeting, 0, 4), *(join(meeting, *who) for who in joiners))
            assert all(isinstance(e, rdma.MismatchError) and cause in str(e) for e in errors)
        with pytest.raises(ValueError, match="either `rendezvous`"):
            await rdma.Group.join(endpoint, rank=0, size=2)


def test_a_ring_is_found_whatever_the_order_and_a_star_is_not_one():
    assert find_layout([{2, 3}, {2, 3}, {0, 1}, {0, 1}]) == ((0, 2, 1, 3), True, False)
    assert find_layout([{1, 2}, {0}, {0}]) == ((1, 0, 2), False, False)
    assert find_layout([{1, 2, 3}, {0}, {0}, {0}]) is None
