"""Whatever users hand over as a buffer."""

import array
import asyncio
import functools
import gc
import itertools
import mmap
import sys
import weakref

import ml_dtypes
import numpy as np
import pytest

import aiotbrdma as rdma

from support import MIB, expose, pattern

RECORD = np.dtype([("id", "<u2"), ("at", ">f8", (2,)), ("tag", [("text", "S3")])], align=True)
ARRAYS = {
    "zero-length": np.zeros((0, 3), np.float32),
    "zero-width": np.zeros((3, 0), np.float32),
    "0-d": np.array(2.5),
    "bool": np.array([True, False, True]),
    "big-endian": np.arange(12, dtype=">i4").reshape(3, 4),
    "complex": np.arange(4) * 1j,
    "datetime": np.array(["2026-12-25T03:00", "NaT"], "M8[s]"),
    "timedelta": np.arange(3).astype("m8[25ms]"),
    "text": np.array(["one", "twö"]),
    "structured": np.array([(1, [2, 3], (b"abc",)), (4, [5, 6], (b"de",))], RECORD),
}


@pytest.mark.parametrize("name", ARRAYS)
async def test_arrays_keep_shape_dtype_and_bits(pair, name):
    data = ARRAYS[name]
    memory, out = np.zeros_like(data), np.zeros_like(data)
    remote = expose(pair, memory)
    assert (remote.shape, remote.dtype, remote.nbytes) == (data.shape, data.dtype, data.nbytes)
    await remote.write(data)
    fetched = await remote.read()
    assert (fetched.shape, fetched.dtype) == (data.shape, data.dtype)
    await pair.to_server.send(data)
    assert await pair.to_client.recv_into(out) == data.nbytes
    for copy in (memory, fetched, out):
        np.testing.assert_array_equal(copy, data)


async def test_read_only_buffers_are_sources_and_never_targets(pair):
    frozen = np.arange(4)
    frozen.flags.writeable = False
    remote = expose(pair, np.zeros(4, int))
    await remote.write(frozen)
    assert np.array_equal(await expose(pair, frozen, "r").read(), frozen)
    for target in (frozen, frozen.tobytes()):
        with pytest.raises(ValueError, match="read-only"):
            remote.read(target)
        with pytest.raises(ValueError, match="read-only"):
            await pair.to_server.recv_into(target)
        for access in ("w", "ra"):
            with pytest.raises(ValueError, match="read-only"):
                pair.server.register(target, access=access)
    with pytest.raises(ValueError, match="read-only"):
        remote[0].read(np.int64(0))


async def test_objects_are_refused_everywhere(pair):
    remote = expose(pair, np.zeros(8, np.uint8))
    for objects in (np.array([None]), np.zeros(1, [("o", "O")]), memoryview(np.array([None]))):
        for call in (pair.server.register, remote.write, remote.read, pair.to_server.send):
            with pytest.raises(TypeError, match="pointers"):
                call(objects)
    with pytest.raises(TypeError, match="pointers"):
        remote.view(object)
    for no_buffer in ("text", [1, 2], None, 5):
        with pytest.raises(TypeError, match="expected a buffer"):
            pair.to_server.send(no_buffer)


async def test_nothing_is_cast_or_broadcast(pair):
    memory = np.zeros(4, np.float32)
    remote = expose(pair, memory)
    for other in (np.ones(4, np.int32), np.ones(4, ">f4"), np.ones(2), array.array("i", range(4))):
        with pytest.raises(TypeError, match="float32"):
            remote.write(other)
        with pytest.raises(TypeError, match="float32"):
            remote.read(other)
    for other in (np.ones(1, np.float32), np.ones(5, np.float32), bytes(15)):
        with pytest.raises(ValueError, match="bytes"):
            remote.write(other)
    ones = np.ones((2, 2), np.float32)
    for same in (
        ones,
        ones.tobytes(),
        ones.reshape(-1).view(np.uint8),
        memoryview(ones),
        array.array("f", [1] * 4),
    ):
        memory[:] = 0
        await remote.write(same)
        assert (memory == 1).all()
    await expose(pair, bytearray(16)).write(ones)


async def test_a_mapped_file_is_used_in_place_and_then_let_go(pair, tmp_path):
    path = tmp_path / "weights"
    path.write_bytes(pattern(MIB).tobytes())
    with (
        path.open("rb") as file,
        mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as source,
        mmap.mmap(-1, MIB) as target,
    ):
        async with pair.server.register(target, access="w") as region:
            await pair.to_server.attach(region.token).write(source)
        assert target[:] == source[:]


class Foreign:
    def __init__(self, inner):
        self.__dlpack__, self.__dlpack_device__ = inner.__dlpack__, inner.__dlpack_device__


async def test_dlpack_alone_is_enough(pair):
    memory = np.zeros(3)
    await expose(pair, memory).write(Foreign(np.arange(3.0)))
    assert memory.tolist() == [0, 1, 2]


@pytest.mark.one_loop
@pytest.mark.parametrize(
    "name",
    ["bfloat16", *(f"float8_{n}" for n in ("e4m3fn", "e4m3fnuz", "e5m2", "e5m2fnuz", "e8m0fnu"))],
)
async def test_types_that_numpy_lacks_come_by_dlpack(pair, name):
    torch = pytest.importorskip("torch")
    numbers, dtype = [[0.5, 2], [4, 0.25]], np.dtype(getattr(ml_dtypes, name))
    source = torch.tensor(numbers).to(getattr(torch, name))
    memory, out, received = (torch.ones(2, 2).to(source.dtype) for _ in range(3))
    region = pair.server.register(Foreign(memory), access="rw")
    remote = pair.to_server.attach(region.token)
    await remote.write(Foreign(source))
    assert (remote.dtype, region.array.dtype, region.array.tolist()) == (dtype, dtype, numbers)
    await remote.read(Foreign(out.T))
    await pair.to_server.send(Foreign(source))
    await pair.to_client.recv_into(Foreign(received))
    assert out.T.tolist() == received.tolist() == numbers
    with pytest.raises(TypeError, match=f"holds {name}"):
        expose(pair, np.zeros((2, 2), f"u{dtype.itemsize}")).write(Foreign(source))

    class BeforeVersion1:
        def __dlpack__(self, stream=None):
            return source.T.__dlpack__()

    await remote.write(BeforeVersion1())
    assert memory.T.tolist() == numbers


@pytest.mark.one_loop
async def test_a_tensor_that_only_wraps_others_is_refused_and_leaves_nothing(pair, monkeypatch):
    torch = pytest.importorskip("torch")

    class Sharded(torch.Tensor):
        """Like a DTensor, it has a storage with no memory."""

        __torch_dispatch__ = classmethod(lambda *_, **__: NotImplemented)

    tensor, remote = torch.Tensor._make_wrapper_subclass(Sharded, [4]), expose(pair, bytearray(16))
    monkeypatch.setattr(sys, "unraisablehook", (failures := []).append)
    for call in (pair.server.register, remote.write, remote.read, pair.to_server.send):
        with pytest.raises(TypeError, match="no plain memory"):
            call(tensor)
    gc.collect()
    assert not failures


@pytest.mark.parametrize("name", ["float32", "bfloat16", "float8_e4m3fn", "bool", "int64"])
async def test_tensors_move_bit_for_bit(pair, name):
    torch = pytest.importorskip("torch")
    data = torch.arange(12.0).reshape(3, 4).to(getattr(torch, name))
    memory, out = torch.zeros_like(data), torch.zeros((4, 3), dtype=data.dtype)
    remote = expose(pair, memory)
    assert (remote.shape, remote.dtype_name) == ((3, 4), name)
    await remote.write(data.clone().requires_grad_(data.is_floating_point()))
    await remote.read(out.T)
    assert torch.equal(memory.float(), data.float())
    assert torch.equal(out.T.float(), data.float())


@pytest.mark.one_loop
@pytest.mark.parametrize("name", ["bfloat16", "float8_e4m3fn", "float8_e5m2"])
async def test_types_that_numpy_lacks_are_read_as_numbers(pair, name):
    torch = pytest.importorskip("torch")
    numbers, dtype = [[0.5, -2], [3, 0.25]], np.dtype(getattr(ml_dtypes, name))
    tensor = torch.tensor(numbers).to(getattr(torch, name))
    region = pair.server.register(tensor, access="rw")
    pair.server.register_dict({"w": tensor}, "model")
    remote, model = pair.to_server.attach(region.token), await pair.to_server.region_dict("model")
    for found in (
        await remote.read(),
        await remote.view(np.uint8).view(dtype).read(),
        await remote.read(np.empty(remote.shape, remote.dtype)),
        (await model.read())["w"],
        region.array,
    ):
        assert (found.dtype, found.tolist()) == (dtype, numbers)

    await remote.write(np.array(numbers, dtype).T)
    assert tensor.T.tolist() == numbers
    await expose(pair, memory := np.zeros((2, 2), dtype)).write(tensor.T)
    assert memory.tolist() == numbers


async def test_a_type_that_ml_dtypes_lacks_too_is_read_as_opaque_bytes(pair):
    torch = pytest.importorskip("torch")
    remote = expose(pair, torch.ones(2, 2, dtype=torch.uint8).view(torch.float4_e2m1fn_x2))
    assert (await remote.read()).dtype == "V1"
    await remote.write(await remote.read())
    with pytest.raises(TypeError, match="bits8"):
        remote.write(torch.ones(2, 2, dtype=torch.uint8).view(torch.bits8))


@pytest.mark.one_loop
async def test_types_of_one_size_are_not_confused(pair):
    names = ["uint8", "int8", "bool", "float8_e4m3fn", "float8_e5m2", "uint16", "bfloat16"]
    arrays = {name: np.zeros((2, 3), name) for name in names}
    pair.server.register_dict(arrays, "model", access="rwa")
    model = await pair.to_server.region_dict("model")
    for there, here in itertools.permutations(names, 2):
        remote, own = model[there], arrays[here]
        for call in (remote.write, remote.read, remote.accumulate):
            with pytest.raises(TypeError):
                call(own)
        for call in (remote.write, remote.read):
            with pytest.raises(TypeError, match=f"holds {here} and the region {there}"):
                call(own, rows=[0, 1])
        for call in (model.write, model.read):
            with pytest.raises(TypeError, match=f"holds {here} and the region {there}"):
                call({there: own})


@pytest.mark.one_loop
@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "uint8", "int8"])
async def test_shapes_fit_if_one_is_flat_or_numpy_would_assign_them(pair, dtype):
    shapes = [(6,), (2, 3), (3, 2), (1, 2, 3), (2, 1, 3), (2, 3, 1), (6, 1), (1, 6)]
    for there, here in itertools.product(shapes, shapes):
        remote, own = expose(pair, np.zeros(there, dtype)), np.ones(here, dtype)
        calls = [remote.write, remote.read, remote.accumulate]
        calls += [functools.partial(call, rows=range(len(own))) for call in calls]
        try:
            np.empty(there)[...] = np.empty(here)
            fits = True
        except ValueError:
            fits = 1 in (len(there), len(here))
        for call in calls:
            if fits:
                await call(own)
            else:
                with pytest.raises(ValueError, match="transpose or reshape"):
                    call(own)


async def test_an_expanded_tensor_is_no_target(pair):
    torch = pytest.importorskip("torch")
    with pytest.raises(ValueError, match="expanded"):
        expose(pair, torch.ones(2, 3)).read(torch.zeros(3).expand(2, 3))


async def test_types_that_numpy_lacks_are_not_confused(pair):
    torch = pytest.importorskip("torch")
    remote = expose(pair, torch.ones(4, dtype=torch.bfloat16))
    for other in (torch.float16, torch.uint16):
        with pytest.raises(TypeError, match="bfloat16"):
            remote.write(torch.ones(4, dtype=other))
    with pytest.raises(TypeError, match="e5m2"):
        expose(pair, torch.zeros(4, dtype=torch.float8_e4m3fn)).write(
            torch.zeros(4, dtype=torch.float8_e5m2)
        )
    with pytest.raises(TypeError, match="meta"):
        remote.write(torch.empty(4, device="meta"))


async def test_a_source_lives_as_long_as_its_operation_and_no_longer(cabled):
    memory = np.zeros(4 * MIB, np.uint8)
    remote, source = expose(cabled, memory), pattern(4 * MIB).copy()
    alive = weakref.ref(source)
    for cable in cabled.cables:
        cable.silence()
    write = remote.write(source)
    del source
    gc.collect()
    assert alive() is not None
    for cable in cabled.cables:
        cable.mend()
    await write
    assert alive() is None
    assert np.array_equal(memory, pattern(4 * MIB))


async def test_a_bytearray_cannot_be_resized_under_the_engine(pair):
    source = bytearray(5 * MIB)
    send = pair.to_server.send(source)
    with pytest.raises(BufferError):
        source.clear()
    send.cancel()
    source.clear()


@pytest.mark.parametrize("shape", [0, (), (3, 5), (3, MIB)])
async def test_empty_makes_ordinary_arrays(pair, shape):
    memory, out = pair.server.empty(shape, np.float32), pair.client.empty(shape, np.float32)
    data = np.random.default_rng(0).random(shape, np.float32)
    assert type(memory) is np.ndarray
    remote = expose(pair, memory)
    await remote.write(data)
    assert np.array_equal(await remote.read(out), data)
    assert np.array_equal(memory, data)


async def test_a_call_that_gave_up_has_let_go_of_its_buffer(pair):
    remote = expose(pair, bytes(MIB), "r")
    await pair.to_server.channel(1).send(bytes(2 * MIB))
    for error, call in [
        (TimeoutError, lambda buffer: asyncio.wait_for(pair.to_client.recv_into(buffer), 0.01)),
        (ValueError, pair.to_client.channel(1).recv_into),
        (rdma.AccessError, remote.write),
        (ValueError, remote[1:].read),
    ]:
        with pytest.raises(error) as _kept_with_its_frames:
            await call(buffer := bytearray(MIB))
        buffer.clear()  # which fails while it is exported
