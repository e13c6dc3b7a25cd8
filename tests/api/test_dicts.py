"""Dicts of tensors, and local rows: what is refused, and the odd cases."""

import mmap

import ml_dtypes
import numpy as np
import pytest

import aiotbrdma as rdma

from support import MIB, expose, pattern

pytestmark = pytest.mark.one_loop


async def exposed(pair, tensors, access="rwa"):
    pair.server.register_dict(tensors, "model", access=access)
    return await pair.to_server.region_dict("model")


async def test_a_state_dict_with_tied_weights_moves_into_another_model(pair):
    torch = pytest.importorskip("torch")

    def model():
        layers = torch.nn.Embedding(50, 8), torch.nn.BatchNorm1d(8), torch.nn.Linear(8, 50)
        layers[2].weight = layers[0].weight
        return torch.nn.Sequential(*layers).to(torch.bfloat16)

    served, fetched, pushed = model(), model(), model()
    remote = await exposed(pair, served.state_dict())
    assert (list(remote), remote["0.weight"].dtype_name) == (list(served.state_dict()), "bfloat16")
    await remote.read(fetched.state_dict())
    torch.testing.assert_close(fetched.state_dict(), served.state_dict(), rtol=0, atol=0)
    await remote.write(pushed.state_dict())
    torch.testing.assert_close(pushed.state_dict(), served.state_dict(), rtol=0, atol=0)
    with pytest.raises(TypeError, match=r"tensor '0\.weight'.*float32"):
        remote.read(model().float().state_dict())


async def test_of_two_names_for_one_tensor_the_later_write_stays(pair):
    tied = np.zeros(MIB, np.uint8)
    remote = await exposed(pair, {"a": tied, "b": tied})
    await remote.write({"b": pattern(MIB, 1), "a": pattern(MIB, 2)})
    assert np.array_equal(tied, pattern(MIB, 2))


@pytest.mark.parametrize("seed", range(8))
async def test_tensors_that_overlap_end_as_if_stored_one_after_another(cabled, seed):
    random = np.random.default_rng(seed)
    spans = [slice(*sorted(random.integers(9, size=2) * 100_000)) for _ in range(6)]
    spans.append(spans[2])
    memory, expected = np.zeros(MIB, np.uint8), np.zeros(MIB, np.uint8)
    views = {str(at): memory[span] for at, span in enumerate(spans)}
    order = list(map(str, random.permutation(len(spans))))
    data = {name: pattern(MIB, int(name))[: views[name].size].copy() for name in order}
    for name in order:
        expected[spans[int(name)]] = data[name]

    cabled.server.register_dict(views, "overlapping", access="rw")
    overlapping = await cabled.to_server.region_dict("overlapping")
    await overlapping.write(data, imm=1)
    assert np.array_equal(memory, expected)
    np.testing.assert_equal(await overlapping.read(), views)
    # No byte has moved twice, so the order of the rails cannot matter.
    covered = np.zeros(MIB, bool)
    for span in spans:
        covered[span] = True
    assert (await cabled.to_client.notification()).nbytes == covered.sum()

    memory[:] = 0
    await (await exposed(cabled, data)).read({name: views[name] for name in order})
    assert np.array_equal(memory, expected)


@pytest.mark.parametrize("order", [("plain", "turned"), ("turned", "plain")])
async def test_a_tensor_that_is_tied_to_its_transpose_keeps_the_later_name(pair, order):
    data = {"plain": np.arange(6.0).reshape(2, 3), "turned": -np.arange(6.0).reshape(3, 2)}
    own = {"plain": (tied := np.zeros((2, 3))), "turned": tied.T}
    await (await exposed(pair, data)).read({name: own[name] for name in order})
    assert np.array_equal(own[order[-1]], data[order[-1]])


@pytest.mark.parametrize("dtype", [np.uint8, np.int8, bool, ml_dtypes.float8_e4m3fn])
async def test_tensors_of_single_bytes_keep_their_shapes(pair, dtype):
    remote = await exposed(pair, {"w": np.zeros((2, 3), dtype)})
    for call in (remote.write, remote.read):
        with pytest.raises(ValueError, match=r"'w'.*shape \(3, 2\)"):
            call({"w": np.ones((3, 2), dtype)})
        await call({"w": bytearray(6)})


async def test_a_dicts_tensors_take_views_sums_and_atomics(pair):
    tensors = {
        "odd": np.zeros(3, np.uint8),
        "n": np.zeros(2, np.int64),
        "kv": np.zeros((8, 4, 512)),
    }
    remote = await exposed(pair, tensors)
    await remote["kv"][[5, 1], :, :300].write(np.ones((2, 4, 300)))
    await remote["kv"][:, 2].accumulate(np.ones((8, 512)))
    assert await remote["n"][1].fetch_add(7) == 0
    assert (tensors["kv"].sum(), tensors["kv"][5, 2, 0], *tensors["n"]) == (2400 + 4096, 2, 0, 7)
    out = {"kv": np.zeros((512, 4, 8)).T}
    assert np.array_equal((await remote.read(out))["kv"], tensors["kv"])
    await remote.write({"kv": np.full((512, 4, 8), 3.0).T})
    assert (tensors["kv"] == 3).all()
    assert await remote.read({}) == {}


async def test_what_does_not_fit_is_named_and_nothing_moves(pair):
    tensors = {"a": np.zeros((3, 4)), "b": np.zeros(2)}
    remote, ones = await exposed(pair, tensors), {"b": np.ones(2)}
    for error, words, more in [
        (KeyError, "no tensor 'c'", {"c": np.ones(2)}),
        (ValueError, r"'a'.*shape \(4, 3\)", {"a": np.ones((4, 3))}),
        (ValueError, r"'a'.*shape \(12,\) here", {"a": np.ones(12)}),
        (TypeError, "'a'.*int64", {"a": np.ones((3, 4), np.int64)}),
        (TypeError, "'a'.*not list", {"a": [1.0] * 12}),
    ]:
        with pytest.raises(error, match=words):
            remote.write(ones | more)
    with pytest.raises(ValueError, match=r"'b'.*read-only"):
        remote.read({"b": bytes(16)})
    await pair.to_server.flush()
    assert not tensors["b"].any()

    with pytest.raises(ValueError, match=r"'t'.*C-contiguous"):
        pair.server.register_dict({"t": np.zeros((3, 4)).T}, "other")
    pair.server.register(np.zeros(1), "plain")
    with pytest.raises(TypeError, match="use `region`"):
        await pair.to_server.region_dict("plain")
    with pytest.raises(TypeError, match="use `region_dict`"):
        await pair.to_server.region("model")


async def test_a_dict_keeps_its_rights_and_closes_as_a_region_does(pair):
    buffer = bytearray(100)
    async with pair.server.register_dict({"b": buffer}, "model") as region:
        remote = await pair.to_server.region_dict("model")
        with pytest.raises(rdma.AccessError, match="does not allow"):
            await remote.write({"b": bytes(100)})
    with pytest.raises(rdma.AccessError, match="has closed"):
        await remote.read()
    buffer.clear()
    assert (region.nbytes, await pair.to_server.regions()) == (100, [])


async def test_a_tensor_in_a_file_that_has_shrunk_fails_alone(pair, tmp_path):
    with open(tmp_path / "file", "w+b") as file:
        file.truncate(16384)
        mapped = np.frombuffer(mmap.mmap(file.fileno(), 16384), np.uint8)
        file.truncate(0)
    sound = {"a": np.zeros(100, np.uint8), "b": np.zeros(16384, np.uint8)}
    broken = sound | {"b": mapped}
    pair.server.register_dict(broken, "broken", access="rw")
    there, remote = await pair.to_server.region_dict("broken"), await exposed(pair, sound)
    for operation in (there.read, lambda: there.write(sound), lambda: remote.read(broken)):
        with pytest.raises(rdma.AccessError, match="refused the operation"):
            await operation()
    await remote.read()


async def test_local_rows_are_checked(pair):
    remote, pool = expose(pair, np.zeros((2, 4))), np.zeros((5, 4))
    for error, words, rows in [
        (ValueError, "twice", [1, -4]),
        (ValueError, "those rows have 96 bytes", [0, 1, 2]),
        (IndexError, "out of bounds", [0, 5]),
        (TypeError, "list or a 1-D array", slice(2)),
        (IndexError, "flatnonzero", [True, True, False, False, False]),
    ]:
        with pytest.raises(error, match=words):
            remote.read(pool, rows=rows)
    with pytest.raises(TypeError, match="rows of `out`"):
        remote.read(rows=[0, 1])
    with pytest.raises(ValueError, match=r"shape \(4, 2\) and the region's view \(2, 4\)"):
        remote.read(np.zeros((5, 2)), rows=[0, 1, 2, 3])
    await remote.write(np.arange(20.0).reshape(5, 4), rows=[3, 3], imm=1)
    assert (await remote.read()).tolist() == [[12, 13, 14, 15]] * 2
    assert (await pair.to_client.notification()).offset == 0


async def test_cancelling_gives_scattered_buffers_back(pair):
    memory = {f"t{at}": pattern(300_000, at).copy() for at in range(100)}
    remote = await exposed(pair, memory)
    out = {name: np.zeros_like(array) for name, array in memory.items()}
    remote.read(out).cancel()
    for array in out.values():
        array[:] = 7
    assert np.array_equal((await remote.read())["t99"], pattern(300_000, 99))
    assert all((array == 7).all() for array in out.values())


async def test_rows_that_lie_4_gib_apart_are_not_taken_for_one(pair):
    pool = np.frombuffer(mmap.mmap(-1, (2**20 + 1) * 4096), np.uint8).reshape(-1, 4096)
    remote = expose(pair, np.repeat(np.uint8([1, 2]), 4096))
    await remote.read(pool, rows=[2**20, 0])
    assert (pool[2**20, -1], pool[0, -1]) == (1, 2)
