"""Whatever users hand over as a buffer."""

import array
import asyncio
import gc
import mmap
import weakref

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
STRIDED = {
    "column": lambda a: a[:, 0],
    "transposed": lambda a: a.T,
    "reversed": lambda a: a[::-1],
    "every other": lambda a: a[::2, 1::2],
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
        ones.view(np.uint8),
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


async def test_dlpack_alone_is_enough(pair):
    class Foreign:
        def __init__(self, inner):
            self.__dlpack__, self.__dlpack_device__ = inner.__dlpack__, inner.__dlpack_device__

    memory = np.zeros(3)
    await expose(pair, memory).write(Foreign(np.arange(3.0)))
    assert memory.tolist() == [0, 1, 2]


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


async def test_types_that_numpy_lacks_are_not_confused(pair):
    torch = pytest.importorskip("torch")
    remote = expose(pair, torch.ones(4, dtype=torch.bfloat16))
    assert (await remote.read()).tolist() == [0x3F80] * 4
    await remote.write(await remote.read())
    with pytest.raises(TypeError, match="bfloat16"):
        remote.write(torch.ones(4, dtype=torch.float16))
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


async def test_a_tensor_can_be_resized_once_nothing_uses_it(pair):
    torch = pytest.importorskip("torch")
    remote = expose(pair, np.arange(4, dtype=np.float32))

    async def receive(tensor):
        await pair.to_server.send(tensor)
        await pair.to_client.recv_into(tensor)

    async def register(tensor):
        async with pair.server.register(tensor):
            with pytest.raises(RuntimeError, match="not resizable"):
                tensor.resize_(1000)

    for use in (remote.read, remote.write, remote.accumulate, receive, register):
        await use(tensor := torch.arange(4.0))
        assert tensor.resize_(1000)[:4].tolist() == [0, 1, 2, 3]
        tensor.untyped_storage().resize_(0)


async def test_a_region_keeps_the_memory_that_its_tensor_has_left(pair):
    torch = pytest.importorskip("torch")
    # So large that freeing it would unmap it.
    remote = expose(pair, tensor := torch.zeros(64 * MIB, dtype=torch.uint8))
    tensor.share_memory_()
    await remote[-MIB:].write(data := pattern(MIB))
    assert np.array_equal(await remote[-MIB:].read(), data)
    assert not tensor.any()


async def test_a_shared_tensor_stays_shared_while_it_is_registered(pair):
    torch = pytest.importorskip("torch")
    remote = expose(pair, tensor := torch.zeros(4).share_memory_())
    await remote.write(torch.ones(4))
    assert (tensor.is_shared(), tensor.share_memory_().tolist()) == (True, [1] * 4)
