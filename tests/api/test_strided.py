"""Buffers whose elements do not lie together."""

import asyncio
import functools
import math
import threading
import time
import tracemalloc

import numpy as np
import pytest
from numpy.lib.stride_tricks import as_strided

from aiotbrdma import sync
from aiotbrdma._api import devices, indexing, staging

from support import KIB, MIB, expose, pattern, shm_url

STRIDED = {
    "column": lambda a: a[:, 0],
    "transposed": lambda a: a.T,
    "reversed": lambda a: a[::-1],
    "every other": lambda a: a[::2, 1::2],
}


@pytest.mark.parametrize("name", STRIDED)
async def test_strided_arrays_move_in_c_order_and_spare_the_gaps(pair, name):
    stride = STRIDED[name]
    source = stride(np.arange(1.0, 49).reshape(6, 8))
    memory, expected = np.zeros(source.shape), np.zeros((6, 8))
    stride(expected)[...] = source
    remote = expose(pair, memory)
    await remote.write(source)
    assert np.array_equal(memory, source)

    whole = np.zeros((6, 8))
    out = stride(whole)
    assert await remote.read(out) is out
    assert np.array_equal(whole, expected)

    whole[:] = 0
    await pair.to_server.send(source)
    await pair.to_client.recv_into(out)
    assert np.array_equal(whole, expected)
    with pytest.raises(ValueError, match="C-contiguous"):
        pair.server.register(out)


def random_view(random, memory):
    """Of any strides: negative, zero, or such that elements overlap."""
    shape = random.choice([0, 1, 2, 3, 5, 8], random.integers(1, 5), p=[0.02, 0.18] + [0.2] * 4)
    if random.random() < 0.3:
        strides = random.integers(-4, 5, len(shape)) * memory.itemsize
        return lambda base: as_strided(base[len(base) // 2 :], shape, strides)
    steps = random.choice([1, 1, 1, -1, 2], len(shape))
    whole = shape * abs(steps) + random.integers(2, size=len(shape))
    order = random.permutation(len(shape)) if random.random() < 0.4 else range(len(shape))
    index = [slice(None, None, step) for step in steps], [slice(length) for length in shape]
    return lambda base: (
        base[: math.prod(whole)].reshape(whole)[*index[0]][*index[1]].transpose(order)
    )


def stored(memory, view_of, rows, data):
    """The memory after the first bytes of those rows have taken `data`, one after another."""
    places = view_of(np.arange(memory.size, dtype=np.int32))[rows].reshape(-1, 1)
    places = (places * memory.itemsize + np.arange(memory.itemsize)).reshape(-1)
    expected = memory.copy()
    expected.view(np.uint8)[places[: len(data)]] = np.frombuffer(data, np.uint8)
    return expected


@pytest.fixture(params=["in place", "staged"])
def either_way(request, monkeypatch):
    """Small arrays take the way of large ones, and are copied in pieces that tear elements."""
    if request.param == "staged":
        for name in ("_FEW_RUNS", "_FEW_RUNS_OF_A_ROW"):
            monkeypatch.setattr(staging, name, 0)
        monkeypatch.setattr(devices, "PIECE_BYTES", 201)


@pytest.mark.one_loop
@pytest.mark.usefixtures("either_way")
async def test_any_view_moves_as_numpy_reads_and_assigns_it(pair):
    random, here, there = np.random.default_rng(0), pair.to_server, pair.to_client
    for turn in range(120):
        memory = pattern(400_000, turn).view(np.int32)
        view = (view_of := random_view(random, memory))(memory)
        rows = random.permutation(len(view))[:4] if turn % 3 == 0 else None
        picked = ... if rows is None else rows
        values = view[picked].copy()
        remote = expose(pair, theirs := np.zeros_like(values, order="C"))
        await remote.write(view, rows=rows)
        await remote.accumulate(view, rows=rows)
        assert np.array_equal(theirs, values * 2)
        if len(theirs):
            await remote[np.arange(len(theirs)) // 2].write(view, rows=rows)
            assert np.array_equal(theirs[0], values[:2][-1])
        await here.send(view)
        await here.send([b"head", view, view[::-1]])
        assert await there.recv() == view.tobytes()
        assert await there.recv() == b"head" + view.tobytes() + view[::-1].tobytes()

        if view.size and any(
            n > 1 and not s for n, s in zip(view.shape, view.strides, strict=True)
        ):
            with pytest.raises(ValueError, match="expanded"):
                remote.read(view) if rows is None else await there.recv_into(view)
            continue
        theirs[...] = pattern(theirs.nbytes, 1).view(np.int32).reshape(theirs.shape)
        expected = stored(memory, view_of, picked, theirs.tobytes())
        assert await remote.read(view, rows=rows) is view
        assert np.array_equal(memory, expected)
        message = pattern(random.integers(view.nbytes + 1), 2).tobytes()
        expected = stored(memory, view_of, ..., message)
        await here.send(message)
        assert await there.recv_into(view) == len(message)
        assert np.array_equal(memory, expected)


@pytest.mark.one_loop
@pytest.mark.usefixtures("either_way")
async def test_views_in_a_dict_end_as_if_stored_one_after_another(pair):
    random = np.random.default_rng(0)
    for turn in range(30):
        memory = pattern(400_000, turn).view(np.int32)
        makers = {name: random_view(random, memory) for name in "abcd"}
        own = {name: view_of(memory) for name, view_of in makers.items()}
        theirs = {name: np.zeros(view.shape, np.int32) for name, view in own.items()}
        pair.server.register_dict(theirs, str(turn), access="rw")
        remote = await pair.to_server.region_dict(str(turn))
        await remote.write(own)
        np.testing.assert_equal(theirs, own)

        own, expected = {name: view for name, view in own.items() if all(view.strides)}, memory
        for name in own:
            theirs[name][...] = random.integers(1 << 30, size=own[name].shape)
            expected = stored(expected, makers[name], ..., theirs[name].tobytes())
        assert await remote.read(own) is own
        assert np.array_equal(memory, expected)


@pytest.mark.one_loop
@pytest.mark.parametrize("width", [100, 700, 300_000])
async def test_a_large_message_lands_in_runs_on_any_rail(any_pair, width):
    count = min(6 * MIB // width, 4000)
    whole, message = np.zeros((count, width + 5), np.uint8), pattern(count * width - 7)
    receive = asyncio.create_task(any_pair.to_client.recv_into(whole[::-1, 5:]))
    await asyncio.sleep(0)
    await any_pair.to_server.send(message)
    assert await receive == len(message)
    assert whole[::-1, 5:].tobytes() == message.tobytes() + bytes(7)
    assert not whole[:, :5].any()


@pytest.mark.parametrize("has_all", [False, True])
async def test_a_cancelled_receive_into_runs_leaves_the_message_whole(cabled, has_all):
    first, second = np.zeros((2, 2 * KIB, 2 * KIB), np.uint8)[:, :, :KIB]
    message = pattern(first.nbytes).reshape(first.shape)
    receive = asyncio.create_task(cabled.to_client.recv_into(first))
    await asyncio.sleep(0)
    for cable in () if has_all else cabled.cables:
        cable.slow(MIB)
    send = cabled.to_server.send(message)
    while not (np.array_equal(first, message) if has_all else first.any()):
        time.sleep(0.001)  # the loop must not see it end
    receive.cancel()
    await asyncio.wait([receive])
    first[...] = 0
    for cable in cabled.cables:
        cable.mend()
    assert await cabled.to_client.recv_into(second) == message.nbytes
    await send
    assert np.array_equal(second, message)
    assert not first.any()


@pytest.mark.one_loop
@pytest.mark.parametrize("is_tensor", [False, True])
@pytest.mark.parametrize("is_narrow", [False, True])
async def test_a_large_view_is_not_copied_on_the_loop(pair, monkeypatch, is_narrow, is_tensor):
    whole = pattern(16 * MIB).view(np.int32).reshape(KIB, 4 * KIB)
    view = whole[:, : 2 * KIB] if not is_narrow else whole.reshape(-1, 8)[:, :4].reshape(KIB, -1, 4)
    own = pytest.importorskip("torch").from_numpy(view) if is_tensor else view
    remote, rows = expose(pair, theirs := np.zeros(view.shape, np.int32)), np.arange(KIB)
    pair.server.register_dict({"w": theirs}, "model", access="rw")
    model, here, there = await pair.to_server.region_dict("model"), pair.to_server, pair.to_client
    threads, copy = set(), indexing.copy_strided
    monkeypatch.setattr(
        indexing, "copy_strided", lambda *a: (threads.add(threading.get_ident()), copy(*a))
    )
    monkeypatch.setattr(staging, "PIECE_BYTES", 256 * KIB)
    monkeypatch.setattr(staging, "_RING_BYTES", MIB)
    calls = [
        *(
            functools.partial(call, own, rows=picked)
            for call in (remote.accumulate, remote.write, remote.read)
            for picked in (None, rows)
        ),
        lambda: model.write({"w": own}),
        lambda: model.read({"w": own}),
        lambda: asyncio.gather(there.recv_into(theirs), here.send(own)),
        lambda: asyncio.gather(there.recv_into(theirs), here.send([b"", own])),
    ]

    def receive():
        return asyncio.gather(there.recv_into(own), here.send(theirs))

    tracemalloc.start()
    try:
        for call in calls if is_narrow else [*calls, receive]:
            await call()
        assert tracemalloc.get_traced_memory()[1] < view.nbytes // 2
    finally:
        tracemalloc.stop()
    await receive()
    assert np.array_equal(theirs, view)
    assert np.array_equal(whole.reshape(-1).view(np.uint8), pattern(16 * MIB))
    assert bool(threads) == is_narrow
    assert threading.get_ident() not in threads


@pytest.mark.usefixtures("either_way")
async def test_a_view_is_let_go_however_its_operation_ends(pair):
    remote, refusing = (expose(pair, bytearray(KIB), access) for access in ("rw", "a"))
    memory, kept = bytearray(2 * KIB), []

    async def receive(view):
        await pair.to_client.send(bytes(KIB))
        await pair.to_server.recv_into(view)

    for call in (remote.write, remote.read, pair.to_server.send, receive, refusing.read):
        for is_cancelled in (False, True):
            with memoryview(memory)[::2] as view:
                kept.append(future := asyncio.ensure_future(call(view)))
                if is_cancelled:
                    future.cancel()
                await asyncio.gather(future, return_exceptions=True)
            memory.append(memory.pop())  # which fails while it is exported


@pytest.mark.usefixtures("either_way")
async def test_another_thread_hands_over_operations_on_views(pair):
    data, out = np.arange(6.0).reshape(2, 3), np.zeros((2, 3))
    remote, loop = expose(pair, np.zeros((3, 2))), asyncio.get_running_loop()

    def work():
        asyncio.run_coroutine_threadsafe(remote.write(data.T), loop).result()
        asyncio.run_coroutine_threadsafe(remote.read(out.T), loop).result()

    await asyncio.to_thread(work)
    assert np.array_equal(out, data)


@pytest.mark.usefixtures("either_way")
def test_blocking_calls_take_views():
    data, theirs = np.arange(600.0).reshape(20, 30).T, np.zeros((30, 20))
    outs = np.zeros((4, 20, 30)).transpose(0, 2, 1)
    with sync.Endpoint() as owner, sync.Endpoint() as other:
        owner.register_dict({"w": theirs}, "model", access="rwa")
        listener = owner.listen(shm_url())
        here, there = other.connect(*listener.urls), listener.accept()
        model = here.region_dict("model")
        model.write({"w": data})
        model.read({"w": outs[0]})
        model["w"][:2].accumulate(data, rows=[3, 3])
        assert np.array_equal(theirs[:2], data[:2] + data[3])
        model["w"].write(data)
        model["w"].read(outs[1])
        here.send(data)
        sent = here.start_send([data])
        there.recv_into(outs[2])
        there.start_recv_into(outs[3]).result()
        sent.result()
    assert (outs == data).all()


async def test_fortran_order_is_not_taken_for_c_order(pair):
    data, memory = np.asfortranarray(np.arange(6).reshape(2, 3)), np.zeros((2, 3), int)
    remote = expose(pair, memory)
    for source in (data, memoryview(data)):
        memory[:] = 0
        await remote.write(source)
        assert np.array_equal(memory, data)
    assert np.array_equal(await remote.read(np.zeros_like(data)), data)


async def test_a_short_message_fills_the_start_of_a_strided_buffer(pair):
    whole = np.full((4, 2), 9, np.int16)
    await pair.to_server.send(np.array([1, 2, 3], np.int16))
    assert await pair.to_client.recv_into(whole[:, 0]) == 6
    assert whole.tolist() == [[1, 9], [2, 9], [3, 9], [9, 9]]
