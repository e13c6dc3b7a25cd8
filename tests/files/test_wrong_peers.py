"""A peer whose messages are malformed gets a clean error, and nothing is written out of place."""

import contextlib
import json
import os
import shutil

import pytest
from files.trees import FILE, FOLDER, LINK, contents, group, put
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from xxhash import xxh3_128_hexdigest

import aiotbrdma as rdma
from aiotbrdma import files
from aiotbrdma.files._blocks import CHANNELS
from aiotbrdma.files._protocol import VERSION, beside, receive_json, send_json

pytestmark = pytest.mark.one_loop

# Each example clears what it has changed.
examples = settings(max_examples=100, suppress_health_check=[HealthCheck.function_scoped_fixture])

NAMES = [
    "",
    ".",
    "..",
    "../..",
    "../private",
    "a/..",
    "a",
    "A",
    "b",
    "up",
    "\0",
    "\ud800",
    "x" * 300,
]
names = st.sampled_from(NAMES)
junk = st.recursive(
    st.none() | st.booleans() | st.sampled_from([-1, 0, 1, 2, 0.5, 2**63]) | names,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(names, inner, max_size=1),
    max_leaves=4,
)
groups = st.builds(
    group,
    st.sampled_from(["", "a"]) | names,
    st.sampled_from(["b", "c", "up"]) | names,
    st.sampled_from([FILE, FOLDER, LINK]),
    st.sampled_from([None, None, None, -1, 0, 2**62]),
    st.just("") | names,
)


@st.composite
def branches(draw):
    """A file at the end of a path, whose directories are all listed."""
    *folders, name = draw(st.lists(st.sampled_from(["..", "b", "up"]), min_size=1, max_size=3))
    above = [group("/".join(folders[:at]), folder, FOLDER) for at, folder in enumerate(folders)]
    return [*above, group("/".join(folders), name)]


@st.composite
def spoiled(draw, value):
    """The value, with junk in the place of one of its parts."""
    if not isinstance(value, list | dict) or not value or not draw(st.integers(0, 5)):
        return draw(junk)
    key = draw(st.sampled_from(list(value) if isinstance(value, dict) else range(len(value))))
    copy = value.copy()
    copy[key] = draw(spoiled(value[key]))
    return copy


TREE = [
    group("", "", FOLDER),
    group("", "a", FOLDER),
    group("a", "x"),
    group("", "l", LINK, link="a"),
]
OFFER = {"name": "tree", "is_directory": True, "several": ""}
manifests = st.one_of(
    (branches() | st.lists(groups, min_size=1, max_size=3)).map(
        lambda more: (OFFER, {"entries": TREE + more})
    ),
    st.tuples(st.just(OFFER), spoiled(TREE).map(lambda entries: {"entries": entries})),
    st.tuples(
        spoiled(OFFER).filter(lambda offer: isinstance(offer, dict)), st.just({"entries": TREE})
    ),
)


async def supply(channel):
    while True:
        data = [b"x" * length for *_, length in (await receive_json(channel))["pieces"]]
        await send_json(channel, verdicts=list(map(xxh3_128_hexdigest, data)))
        await channel.send(b"".join(data))


async def until_outcome(connection):
    while "files" not in await receive_json(connection):
        pass


def refusal_of(request):
    """What is not even a JSON object gets no answer."""
    return files.PeerFileError if isinstance(request, dict) else rdma.ConnectionClosedError


def check_log(caplog):
    """The server logs a refusal as a warning. What it has not foreseen is an error."""
    assert [record.getMessage() for record in caplog.records if record.levelname == "ERROR"] == []


@examples
@given(manifest=manifests)
async def test_a_malformed_manifest_writes_nothing_outside_the_destination(
    connect, served, tmp_path, caplog, manifest
):
    shutil.rmtree(into := served / "into", ignore_errors=True)
    (into / "tree").mkdir(parents=True)
    (into / "tree" / "up").symlink_to(tmp_path)
    connection = await connect()
    await send_json(connection, version=VERSION, put="into")
    await receive_json(connection)
    with contextlib.suppress(rdma.ConnectionClosedError):
        for message in (*manifest, {}, {"checksum": False}):
            await send_json(connection, **message)
    with contextlib.suppress(files.PeerFileError):
        await beside(until_outcome(connection), *map(supply, map(connection.channel, CHANNELS[0])))
    connection.abort()
    check_log(caplog)
    assert (sorted(os.listdir(tmp_path)), os.listdir(served)) == (["private", "served"], ["into"])
    assert manifest[0] != OFFER or os.listdir(into) == ["tree"]
    assert (tmp_path / "private").read_text() == "private"


@examples
@given(request_=spoiled({"pieces": [[1, 0, 2], [1, 2, 2]], "known": [None, "0"]}))
@pytest.mark.slow
async def test_a_malformed_request_for_pieces_is_refused(connect, served, caplog, request_):
    put(served / "tree" / "x", b"data")
    connection = await connect()
    await send_json(connection, version=VERSION, get=["tree"], links=False)
    for _ in ("ready", "offer", "entries", "end"):
        await receive_json(connection)
    await (channel := connection.channel(1)).send(json.dumps(request_).encode())
    with contextlib.suppress(rdma.ConnectionClosedError):
        await receive_json(channel)
        assert set(await channel.recv()) <= set(b"data")
        await send_json(connection)
    with contextlib.suppress(refusal_of(request_)):
        assert (await receive_json(connection))["count"] == 0
    connection.abort()
    check_log(caplog)


@examples
@given(
    request_=st.one_of(
        spoiled({"version": VERSION, "get": ["a"], "links": False}),
        spoiled({"version": VERSION, "put": "a"}),
        spoiled({"version": VERSION, "list": "a"}),
    )
)
async def test_a_malformed_first_request_is_answered(connect, served, tmp_path, caplog, request_):
    put(served / "a" / "x")
    before, connection = contents(tmp_path), await connect()
    await connection.send(json.dumps(request_).encode())
    with contextlib.suppress(refusal_of(request_)):
        await receive_json(connection)
        if "put" in request_:
            with contextlib.suppress(rdma.ConnectionClosedError):  # the refusal has come already
                await send_json(connection)
        assert "private" not in str((await receive_json(connection)).get("entries"))
    connection.abort()
    check_log(caplog)
    assert contents(tmp_path) == before
