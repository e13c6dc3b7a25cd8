"""Names, tokens and rights."""

import asyncio
import json
import struct
import weakref

import numpy as np
import pytest

import aiotbrdma as rdma
from aiotbrdma import sync

from support import eventually, shm_url, stays_pending


def forge(token, **changes):
    body = json.dumps(json.loads(token[18:]) | changes).encode()
    return token[:6] + struct.pack("<I", 18 + len(body)) + token[10:18] + body


async def test_a_name_is_unique_until_its_region_closes(pair):
    memory = np.arange(3)
    first = pair.server.register(memory, "wéights/0")
    assert (first.name, first.nbytes) == ("wéights/0", 24)
    assert first.array is memory
    with pytest.raises(ValueError, match="already named"):
        pair.server.register(b"other", "wéights/0")
    stale = await pair.to_server.region("wéights/0")
    await first.close()
    await first.close()
    second = pair.server.register(memory, "wéights/0")
    assert second.token != first.token
    with pytest.raises(rdma.AccessError, match="has closed region 'wéights/0'"):
        await stale.read()
    assert (await (await pair.to_server.region("wéights/0")).read()).tolist() == [0, 1, 2]


async def test_an_unknown_name_fails_or_is_waited_for(pair):
    for timeout in (0, 0.02):
        with pytest.raises(rdma.AccessError, match="no region named 'late'"):
            await pair.to_server.region("late", timeout)
    lookup = asyncio.create_task(pair.to_server.region("late", timeout=30))
    assert await stays_pending(lookup, 0.02)
    pair.server.register(b"here", "late")
    assert (await (await lookup).read()).tobytes() == b"here"


async def test_a_wide_dtype_is_looked_up_whole(pair):
    dtype = np.dtype([(f"column {n}", "f4") for n in range(500)])
    pair.server.register(np.zeros(2, dtype), "table")
    assert (await pair.to_server.region("table")).dtype == dtype


async def test_a_region_granted_to_one_connection_is_hidden_from_the_others(pair):
    region = pair.server.register(b"private", "mine", peer=pair.to_client)
    assert (await (await pair.to_server.region("mine")).read()).tobytes() == b"private"
    listener = await pair.server.listen(shm_url())
    for _ in range(2):  # the second reuses the place of the connection that had the grant
        other = await pair.client.connect(*listener.urls)
        with pytest.raises(rdma.AccessError):
            await other.region("mine")
        with pytest.raises(rdma.AccessError):
            await other.attach(region.token).read()
        await pair.to_client.close()


async def test_each_connection_has_private_names_of_its_own(pair):
    listener, ends = await pair.server.listen(shm_url()), []
    for _ in range(3):
        ends.append((await pair.client.connect(*listener.urls), await listener.accept()))
    for number, (_, to_client) in enumerate(ends):
        pair.server.register(np.array(number), "inbox", peer=to_client)
        pair.server.register_dict({"w": np.array(number)}, "model", peer=to_client)
    with pytest.raises(ValueError, match="this connection is already named 'inbox'"):
        pair.server.register(b"", "inbox", peer=to_client)
    await ends[0][1].close()
    for number, (to_server, _) in list(enumerate(ends))[1:]:
        assert await (await to_server.region("inbox")).read() == number
        assert await (await to_server.region_dict("model")).read() == {"w": number}
        assert await to_server.regions() == ["inbox", "model"]
    assert await pair.to_server.regions() == []


async def test_a_private_name_hides_a_public_one_from_its_connection_alone(pair):
    async def found(connection):
        return (await (await connection.region("config")).read()).tobytes()

    other = await pair.client.connect(*(await pair.server.listen(shm_url())).urls)
    public = pair.server.register(b"public", "config")
    earlier = await pair.to_server.region("config")
    private = pair.server.register(b"private", "config", peer=pair.to_client)
    assert (await found(pair.to_server), await found(other)) == (b"private", b"public")
    assert await pair.to_server.regions() == ["config"]
    assert (await earlier.read()).tobytes() == b"public"
    await public.close()
    assert await found(pair.to_server) == b"private"
    pair.server.register(b"later", "config")
    assert (await found(pair.to_server), await found(other)) == (b"private", b"later")
    await private.close()
    assert await found(pair.to_server) == b"later"


@pytest.mark.parametrize("kind", ["array", "tensor", "dict"])
@pytest.mark.parametrize("closed", ["region", "connection", "endpoint"])
async def test_a_closed_region_lets_go_of_its_memory(pair, kind, closed):
    memory = pytest.importorskip("torch").zeros(4) if kind == "tensor" else np.zeros(4, np.float32)
    alive, options = weakref.ref(memory), {"access": "w", "peer": pair.to_client}
    if kind == "dict":
        region = pair.server.register_dict({"w": memory}, "brief", **options)
        remote = (await pair.to_server.region_dict("brief"))["w"]
    else:
        region = pair.server.register(memory, **options)
        remote = pair.to_server.attach(region.token)
    del memory
    await remote.write(bytes(16), imm=1)
    notification = await pair.to_client.notification()
    assert alive() is not None
    await {"region": region, "connection": pair.to_client, "endpoint": pair.server}[closed].close()
    if closed == "connection":
        await eventually(lambda: alive() is None)
    assert (alive(), notification.region, region.nbytes) == (None, region, 16)
    with pytest.raises((ValueError, TypeError), match=r"is closed|is a dict"):
        _ = region.array


def test_a_closed_region_has_its_array_only_while_the_program_keeps_it():
    with sync.Endpoint() as endpoint:
        with endpoint.register(memory := np.zeros(4)) as region:
            alive = weakref.ref(memory)
        assert region.array is memory
        del memory
        assert alive() is None


async def test_the_target_checks_bounds_whatever_the_token_says(pair):
    memory = np.zeros(200_000, np.uint8)
    token = pair.server.register(memory[:100_000], access="rwa").token
    remote = pair.to_server.attach(forge(token, shape=[200_000]))
    for beyond in (
        remote.write(np.ones_like(memory)),
        remote[99_999:100_001].write(b"xx"),
        remote[[0, 100_000]].write(b"xx"),
        remote[100_000:100_001].read(),
        remote.view(np.int64)[12_500].fetch_add(1),
    ):
        with pytest.raises(rdma.AccessError, match="outside"):
            await beyond
    assert not memory.any()


async def test_a_token_that_is_damaged_or_unsafe_is_refused(pair):
    token = pair.server.register(np.zeros(2)).token
    nested = "<f8"
    for _ in range(50):
        nested = {"itemsize": 8, "fields": [["a", 0, nested]]}
    unsafe = [
        "O",
        "|O8",
        "T",
        "f8,O",
        ["<f8"],
        {"itemsize": 8, "fields": [["a", 0, "|O"]]},
        {"itemsize": 1, "fields": [["a", 0, "<f8"]]},
        {"base": "<f8", "shape": [2]},
        nested,
    ]
    for bad in (
        *(b"", b"junk" * 9, token[:-1], token + b" ", token[:4] + b"\x09" + token[5:]),
        *(forge(token, dtype=dtype) for dtype in unsafe),
        *(
            forge(token, shape=shape)
            for shape in ([-1], [2**40] * 2, [0, 2**40, 2**40], [1] * 99, [1.5], "2")
        ),
        forge(token, foreign="\x1b[2J"),
    ):
        with pytest.raises(rdma.TokenError):
            pair.to_server.attach(bad)


async def test_tokens_of_version_1_stay_readable(pair):
    body = b'{"name":"w","shape":[2,3],"dtype":"<u2","foreign":"bfloat16"}'
    remote = pair.to_server.attach(b"TBRT\x01\x00\x4f\x00\x00\x00" + bytes(8) + body)
    assert (remote.shape, remote.dtype, remote.dtype_name) == ((2, 3), "bfloat16", "bfloat16")


async def test_a_notification_outlives_its_region(pair):
    async with pair.server.register(bytearray(1), "brief", access="w") as region:
        remote = pair.to_server.attach(region.token)
        await asyncio.gather(remote.write(b"x", imm=1), remote.write(b"y", imm=2))
    assert (await pair.to_client.notification()).region is region
    del region
    assert (await pair.to_client.notification()).region.name == "brief"


async def test_register_explains_bad_arguments(pair):
    for access in ("", "x", "read", None):
        with pytest.raises(ValueError, match="access"):
            pair.server.register(bytearray(1), access=access)
    with pytest.raises(ValueError, match="at most 1024"):
        pair.server.register(b"", "n" * 1025)
    with pytest.raises(TypeError, match="str"):
        pair.server.register(b"", b"name")
    with pytest.raises(ValueError, match="this endpoint"):
        pair.server.register(b"", peer=pair.to_server)
