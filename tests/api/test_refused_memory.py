"""Memory that the kernel refuses: a mapping whose file has shrunk, or whose disk is full."""

import asyncio
import ctypes
import functools
import mmap
import os
import signal
import subprocess
import threading

import numpy as np
import pytest

import aiotbrdma as rdma

from support import KIB, MIB, expose, network, pattern
from support.pairs import RAIL_SETS
from support.processes import spawn


@pytest.fixture(params=["tcp", "shm", "mix", "encrypted", "tb"])
async def pair(request):
    async with RAIL_SETS[request.param]() as pair:
        attached = [rail.attached_at for rail in pair.to_server._peer.rails]
        yield pair
        # It was the operation that failed, and not a rail. With several rails, a busy machine
        # alone can make one take over another's stripe.
        rails = pair.to_server.rails
        assert all(rail.state == "up" for rail in rails)
        assert [rail.attached_at for rail in pair.to_server._peer.rails] == attached
        assert len(rails) > 1 or not rails[0].retransmits
        await pair.to_server.send(b"still open")
        assert await pair.to_client.recv() == b"still open"


def mapping(path, nbytes, *, backed, access=mmap.ACCESS_WRITE):
    with open(path, "w+b") as file:
        file.truncate(nbytes)
        memory = mmap.mmap(file.fileno(), 0, access=access)
        file.truncate(backed)
    return memory


@pytest.mark.parametrize("nbytes", [16 * KIB, 8 * MIB])
@pytest.mark.parametrize("call", ["write", "accumulate", "read"])
async def test_an_operation_on_a_refused_region_fails_alone(pair, tmp_path, call, nbytes):
    memory = mapping(tmp_path / "file", nbytes, backed=nbytes // 2)
    remote, data = expose(pair, memory), pattern(nbytes).copy()
    with pytest.raises(rdma.AccessError, match="disk"):
        await getattr(remote, call)(data)
    await remote[: nbytes // 2].write(half := pattern(nbytes // 2, 1))
    assert memory[: nbytes // 2] == half.tobytes()


async def test_a_receive_into_refused_memory_fails(pair, tmp_path):
    memory = mapping(tmp_path / "file", 8 * MIB, backed=MIB)
    outcomes = await asyncio.gather(
        pair.to_client.recv_into(memory),
        pair.to_server.send(bytes(8 * MIB)),
        return_exceptions=True,
    )
    assert [type(outcome) for outcome in outcomes] == [rdma.AccessError] * 2


async def outcome_of(call):
    with pytest.raises(rdma.AccessError, match="disk"):
        await call()


@pytest.mark.parametrize("nbytes", [8 * KIB, 4 * MIB])
@pytest.mark.parametrize("step", [1, 2])
async def test_a_buffer_that_has_shrunk_fails_its_operation_alone(pair, tmp_path, nbytes, step):
    memory = mapping(tmp_path / "file", step * nbytes, backed=nbytes // 2)
    # Nothing shows that this is a file.
    own = np.from_dlpack(np.frombuffer(memory, np.uint8))[::step]
    remote = expose(pair, np.zeros(nbytes, np.uint8))
    for call in (remote.write, remote.accumulate, remote.read):
        await outcome_of(functools.partial(call, own))
    if step == 1:
        await asyncio.gather(
            outcome_of(lambda: pair.to_server.send(own)), outcome_of(pair.to_client.recv)
        )


@pytest.mark.parametrize("nbytes", [8, MIB])
async def test_a_store_into_a_mapping_that_is_secretly_read_only_fails_alone(
    pair, tmp_path, nbytes
):
    memory = mapping(tmp_path / "file", MIB, backed=MIB, access=mmap.ACCESS_READ)
    # As `torch.from_numpy` does, this forgets that it may not be written to.
    writable = (ctypes.c_uint8 * nbytes).from_address(np.frombuffer(memory, np.uint8).ctypes.data)
    await outcome_of(lambda: expose(pair, writable).write(bytes(nbytes)))
    await outcome_of(lambda: expose(pair, bytes(nbytes), "r").read(writable))


async def test_atomics_rows_and_dicts_of_a_file_that_has_shrunk_fail_alone(pair, tmp_path):
    table = np.frombuffer(mapping(tmp_path / "file", MIB, backed=4 * KIB), np.int64).reshape(
        256, -1
    )
    remote, rows = expose(pair, table), np.zeros((3, 512), np.int64)
    await outcome_of(lambda: remote[9, 0].fetch_add(1))
    for call in ("read", "write", "accumulate"):
        await outcome_of(functools.partial(getattr(remote[[0, 200, 7]], call), rows))
    memory = mapping(tmp_path / "other", MIB, backed=0, access=mmap.ACCESS_READ)
    pair.server.register_dict({"fine": rows, "gone": memory}, "model")
    await outcome_of((await pair.to_server.region_dict("model")).read)


@pytest.mark.one_loop
@pytest.mark.parametrize("rails", ["tcp", "shm", "encrypted"])
async def test_a_file_that_shrinks_under_traffic_kills_nobody(rails, tmp_path):
    def shrink_and_grow():
        while not is_over.wait(0.0005):
            os.truncate(path, 0)
            os.truncate(path, 2 * MIB)

    memory, is_over = mapping(path := tmp_path / "file", 2 * MIB, backed=2 * MIB), threading.Event()
    async with RAIL_SETS[rails]() as pair:
        plain, mapped = expose(pair, np.zeros(2 * MIB, np.uint8)), expose(pair, memory)
        (thread := threading.Thread(target=shrink_and_grow)).start()
        try:
            for _ in range(5):
                calls = (
                    plain.write(memory),
                    plain.read(memory),
                    mapped.read(),
                    mapped.write(bytes(2 * MIB)),
                )
                for outcome in await asyncio.gather(*calls, return_exceptions=True):
                    assert not isinstance(outcome, Exception) or type(outcome) is rdma.AccessError
        finally:
            is_over.set()
            thread.join()
        await mapped.write(data := pattern(2 * MIB))
        assert memory[:] == data.tobytes()


async def touch_what_is_gone(path):
    async with RAIL_SETS["tcp"]():
        return mapping(path, MIB, backed=0)[0]


@pytest.mark.parametrize("handler", ["", "1"])
def test_the_programs_own_fault_still_ends_it(tmp_path, handler):
    options = {"env": {"PYTHONFAULTHANDLER": handler}, "stderr": subprocess.PIPE}
    with spawn(touch_what_is_gone, str(tmp_path / "file"), **options) as process:
        assert ("Bus error" in process.stderr.read()) == bool(handler)
        assert process.wait() == -signal.SIGBUS


@pytest.fixture
def small_disk(tmp_path):
    if reason := network.why_unavailable():
        pytest.skip(reason.replace("network namespaces", "mounts"))
    subprocess.run(["mount", "-t", "tmpfs", "-o", "size=4m", "small", tmp_path], check=True)
    yield tmp_path
    subprocess.run(["umount", "--lazy", tmp_path], check=True)


async def test_a_write_to_a_full_disk_fails_until_there_is_room(small_disk, pair):
    (small_disk / "other").write_bytes(bytes(3 * MIB))
    memory = np.memmap(small_disk / "file", np.uint8, "w+", shape=3 * MIB)
    remote = expose(pair, memory)
    with pytest.raises(rdma.AccessError, match="disk"):
        await remote.write(data := pattern(3 * MIB))
    os.remove(small_disk / "other")
    await remote.write(data)
    assert np.array_equal(memory, data)
