"""Views of remote regions, and the argument errors that they raise at the call."""

import numpy as np
import pytest

import aiotbrdma as rdma

from support import expose

INDICES = [
    0,
    -1,
    np.int16(2),
    np.array(3),
    slice(None),
    slice(1, 4),
    slice(4, 1),
    slice(-2, 99),
    slice(None, None, -2),
    [],
    [3, 0, 3],
    np.array([-6, 5]),
    np.array([1], np.uint64),
]


async def test_indexing_agrees_with_numpy(pair):
    memory = np.arange(6 * 7 * 2).reshape(6, 7, 2)
    remote = expose(pair, memory)
    for first in INDICES:
        for second in [slice(None), *INDICES]:
            try:
                expected = memory[first][second]
            except IndexError:
                with pytest.raises(IndexError):
                    remote[first][second]
                continue
            view = remote[first][second]
            assert (view.shape, view.nbytes) == (expected.shape, expected.nbytes)
            assert np.array_equal(await view.read(), expected)


async def test_other_indices_are_refused(pair):
    remote = expose(pair, np.zeros((6, 2)))
    for index in (
        6,
        -7,
        2**70,
        (0, 1, 0),
        ([0], [0]),
        (..., ...),
        1.0,
        "0",
        True,
        [True] * 6,
        [[0]],
        [0.5],
        [6],
        [[0], 1],
        slice(0.5, 2),
    ):
        with pytest.raises(IndexError):
            remote[index]
    with pytest.raises(IndexError):
        remote[0][0][0]


async def test_reshape_and_view_agree_with_numpy(pair):
    memory = np.arange(24, dtype=np.int32).reshape(4, 6)
    remote = expose(pair, memory)
    for change in (
        lambda a: a.reshape(-1)[5:9],
        lambda a: a[1:3].reshape((3, 2, 2))[2],
        lambda a: a.view(np.uint8)[1][3:7],
        lambda a: a[2].view(np.int64),
        lambda a: a[1][1].view(np.float32),
    ):
        fetched = await change(remote).read()
        assert (fetched.dtype, fetched.shape) == (change(memory).dtype, change(memory).shape)
        assert fetched.tobytes() == change(memory).tobytes()
    for impossible in (
        lambda: remote.reshape(5, -1),
        lambda: remote[0][:3].view(np.int64),
        lambda: remote[0][0].view(np.uint8),
        lambda: remote[[0, 2]].reshape(-1),
        lambda: remote[::2].view(np.uint8),
    ):
        with pytest.raises(ValueError, match=r"reshape|whole number"):
            impossible()


async def test_argument_errors_are_raised_at_the_call(pair):
    words = expose(pair, np.zeros(2, np.int64))
    for error, call in [
        (ValueError, lambda: words[:0].write(b"", imm=-1)),
        (ValueError, lambda: words[:0].write(b"", imm=2**64)),
        (TypeError, lambda: words[:0].write(b"", imm=1.0)),
        (ValueError, lambda: words.fetch_add(1)),
        (ValueError, lambda: words[0].fetch_add(2**64)),
        (TypeError, lambda: words[0].compare_swap(0, "1")),
        (TypeError, lambda: words.view(np.float64)[0].fetch_add(1)),
        (TypeError, lambda: words.view(">i8")[0].fetch_add(1)),
        (ValueError, lambda: pair.to_server.channel(-1)),
        (ValueError, lambda: pair.to_server.channel(32768)),
    ]:
        with pytest.raises(error):
            call()


async def test_a_misaligned_atomic_is_refused_by_the_target(pair):
    remote = expose(pair, np.zeros(2, np.int64).view(np.uint8))
    with pytest.raises(rdma.AccessError, match="aligned"):
        await remote[1:9].view(np.int64)[0].fetch_add(1)
