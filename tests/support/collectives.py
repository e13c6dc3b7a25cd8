"""Every collective, checked at one rank against what numpy makes of all ranks' data."""

import numpy as np

# Empty, shorter than the ranks, small, large, and of several segments.
LENGTHS = (0, 1, 3, 1001, 20_011, 700_001)


def numbers(rank, length):
    return (np.arange(length) * (2 * rank + 3) + rank) % 1009


async def check_all(group, length):
    rank, size = group.rank, group.size
    everyones = np.array([numbers(other, length * size) for other in range(size)])
    chunks = everyones.reshape(size, size, length)
    one, many = np.full(length, -1), np.full(length * size, -1)

    await group.all_reduce(array := chunks[rank, 0].copy())
    assert np.array_equal(array, chunks[:, 0].sum(axis=0))
    await group.broadcast(array := chunks[rank, 0].copy(), root=size // 2)
    assert np.array_equal(array, chunks[size // 2, 0])
    await group.all_gather(many, chunks[rank, 0])
    assert np.array_equal(many, chunks[:, 0].reshape(-1))
    await group.reduce_scatter(one, everyones[rank])
    assert np.array_equal(one, chunks[:, rank].sum(axis=0))
    await group.all_to_all(many, everyones[rank])
    assert np.array_equal(many, chunks[:, rank].reshape(-1))
    assert np.array_equal(everyones[rank], numbers(rank, length * size))
    await group.barrier()
