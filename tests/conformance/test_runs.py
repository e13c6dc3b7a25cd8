"""Operations whose bytes do not lie together, on every kind of rail. numpy is the judge."""

import asyncio
import random

import numpy as np
import pytest

from support import KIB, MIB, expose, pattern

pytestmark = pytest.mark.one_loop

# The runs are of 4 bytes up to 160 KiB.
SHAPES = [(6,), (5, 4, 3), (3, 2, 4, 5, 2), (9, 5, 600), (7, 2, 20 * KIB), (4, 0, 3), ()]


def random_index(chance, shape):
    def bound(length):
        return chance.choice([None, chance.randint(-length - 1, length + 1)])

    def item(length):
        kind = chance.choice(["all", "all", "slice", "int", "array"] if length else ["slice"])
        if kind == "array" and not arrays:
            arrays.append([chance.randrange(-length, length) for _ in range(chance.randint(0, 6))])
            return chance.choice([list, np.int32])(arrays[0])
        if kind == "int":
            return chance.choice([int, np.int64])(chance.randrange(-length, length))
        step = chance.choice([None, 1, 2, -1, -3])
        return slice(bound(length), bound(length), step) if kind == "slice" else slice(None)

    arrays, head = [], chance.randint(0, len(shape))
    items = [item(length) for length in shape[:head]]
    if chance.random() < 0.4:
        items += [..., *map(item, shape[chance.randint(head, len(shape)) :])]
    if chance.random() < 0.2:
        items.insert(chance.randint(0, len(items)), None)
    return items[0] if len(items) == 1 and chance.random() < 0.5 else tuple(items)


def local_rows(chance, values):
    """A larger array with gaps in it, and its rows that have these values."""
    pool = np.full((2 * len(values) + 1, 2, *values.shape[1:]), -1, values.dtype)[:, 0]
    rows = chance.sample(range(len(pool)), len(values))
    pool[rows] = values
    return pool, rows


async def test_random_views_read_write_and_accumulate_as_numpy_does(any_pair):
    chance, numbers = random.Random(1), np.random.default_rng(1)
    for shape in SHAPES:
        memory = numbers.integers(1000, size=shape, dtype=np.int32)
        whole, model = expose(any_pair, memory), memory.copy().reshape(-1)
        for _ in range(25):
            # numpy indexes the numbers of the elements, which also serves a view of a view.
            view, places = whole, np.arange(memory.size).reshape(shape)
            for _ in range(chance.randint(1, 3)):
                index = random_index(chance, places.shape)
                view, places = view[index], np.asarray(places[index])
            assert view.shape == places.shape
            assert np.array_equal(await view.read(), model[places])
            values = numbers.integers(1000, size=places.shape, dtype=np.int32)
            work = chance.choice(["write", "accumulate", "rows"])
            if work == "rows" and places.ndim:
                pool, rows = local_rows(chance, values)
                expected = pool.copy()
                expected[rows], kept = model[places], pool.copy()
                assert np.array_equal(await view.read(pool, rows=rows), expected)
                pool[:] = kept
                await view.write(pool, rows=rows)
            elif work == "accumulate":
                await view.accumulate(values)
                np.add.at(model, places, values)
            else:
                await view.write(values)
            if work != "accumulate":
                model[places] = values
            assert np.array_equal(memory.reshape(-1), model)


def random_tensors(seed):
    sizes = [0, 1, 100, 4 * KIB, 16 * KIB, 70 * KIB, MIB + 8] + [3000] * 200
    random.Random(0).shuffle(sizes)
    tensors = {f"t{at}": pattern(size, seed + at).copy() for at, size in enumerate(sizes)}
    return tensors | {"scalar": np.array(float(seed)), "grid": np.full((3, 5), seed, np.int16)}


def are_equal(first, second):
    return list(first) == list(second) and all(
        np.array_equal(first[name], second[name]) and first[name].dtype == second[name].dtype
        for name in first
    )


async def test_a_dict_moves_whole_or_in_part_and_in_order_with_its_tensors(any_pair):
    memory, chance = random_tensors(0), random.Random(2)
    region = any_pair.server.register_dict(memory, "model", access="rw")
    remote = await any_pair.to_server.region_dict("model")
    assert are_equal(await remote.read(), memory)
    for seed in (1000, 2000, 3000):
        names = list(memory) if seed == 1000 else chance.sample(list(memory), 60)
        fresh, model = random_tensors(seed), {name: array.copy() for name, array in memory.items()}
        some, out = (
            {name: fresh[name] for name in names},
            {n: np.empty_like(fresh[n]) for n in names},
        )
        last = remote[names[-1]]
        posted = [remote.write(some, imm=seed), last.read(), remote.read(out)]
        notice = await any_pair.to_client.notification()
        assert (notice.imm, notice.region) == (seed, region)
        assert are_equal(memory, model | some)
        _, one, result = await asyncio.gather(*posted)
        assert np.array_equal(one, fresh[names[-1]])
        assert result is out
        assert are_equal(out, some)


async def test_a_list_of_buffers_is_one_message(any_pair):
    for sizes in [(), (0,), (3, 0, 5), (8, 5 * MIB, 8), (7,) * 3000, (20 * KIB,) * 40]:
        parts = [pattern(size, at) for at, size in enumerate(sizes)]
        _, message = await asyncio.gather(any_pair.to_server.send(parts), any_pair.to_client.recv())
        assert message == b"".join(parts)
