"""Memory that the kernel refuses: a mapping whose file has shrunk, or whose disk is full."""

import asyncio
import mmap
import os
import subprocess

import numpy as np
import pytest

import aiotbrdma as rdma

from support import KIB, MIB, expose, network, pattern
from support.pairs import RAIL_SETS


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


def mapping(path, nbytes, *, backed):
    with open(path, "w+b") as file:
        file.truncate(nbytes)
        memory = mmap.mmap(file.fileno(), 0)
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
