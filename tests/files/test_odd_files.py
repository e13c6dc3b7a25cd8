"""Links, holes, devices and mounts; sources that fail; and copies that are repeated."""

import asyncio
import os
import re
import shutil
import stat
import subprocess
import sys

import pytest

from aiotbrdma import files

from support import GIB, MIB, pattern
from support.native import need
from support.processes import start

pytestmark = pytest.mark.one_loop
needs_root = pytest.mark.skipif(os.geteuid() != 0, reason="needs root")


def put(path, content=b"x"):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content)
    return path


def names_in(root):
    return sorted(str(path.relative_to(root)) for path in root.rglob("*") if not path.is_dir())


@pytest.fixture
def hub(tmp_path):
    put(tmp_path / "hub" / "blobs" / "0a", pattern(3 * MIB))
    (tmp_path / "hub" / "snapshots" / "r1").mkdir(parents=True)
    (tmp_path / "hub" / "snapshots" / "r1" / "model").symlink_to("../../blobs/0a")
    return tmp_path / "hub"


async def test_links_inside_the_tree_arrive_as_links_and_others_as_files(connect, served, hub):
    (hub / "outside").symlink_to("../private")
    progress = await files.push(await connect(), hub, "", links=True)
    assert progress.sent_bytes == 3 * MIB + len("private")
    assert os.readlink(served / "hub/snapshots/r1/model") == "../../blobs/0a"
    assert not (served / "hub/outside").is_symlink()
    await files.pull(await connect(), "hub/snapshots/r1", served / "copy", links=True)
    assert (served / "copy/model").lstat().st_size == 3 * MIB


async def test_a_snapshot_is_served_only_with_follow_links(connect, served, hub, tmp_path):
    (served / "model").symlink_to(hub / "blobs" / "0a")
    (served / "blobs").symlink_to(hub / "blobs")
    with pytest.raises(files.PeerFileError, match="--follow-links"):
        await files.pull(await connect(), ".", tmp_path / "copy")
    await files.pull(await connect(follow_links=True), ".", tmp_path / "copy")
    assert names_in(tmp_path / "copy") == ["blobs/0a", "model"]
    for path in ("../private", "blobs/../../private"):
        with pytest.raises(files.PeerFileError, match="may not have"):
            await files.pull(await connect(follow_links=True), path, tmp_path / "copy")


@pytest.mark.parametrize("change", ["replaced", "rewritten", "removed"])
async def test_a_source_that_changes_is_left_out_and_the_rest_arrives(
    connect, served, tmp_path, change
):
    large, progress = put(served / "run" / "large", bytes(200 * MIB)), files.Progress()
    put(served / "run" / "small")
    put(tmp_path / "run" / "large", b"old")
    os.utime(large, (0, 0))
    other = shutil.copy2(large, tmp_path / "other")
    pulling = asyncio.create_task(files.pull(await connect(), "run", tmp_path, progress=progress))
    while not progress.done_bytes:
        await asyncio.sleep(0)
    if change == "rewritten":
        with open(large, "r+b") as file:
            file.write(b"new")
        os.utime(large, (0, 0))
    else:
        os.replace(other, large) if change == "replaced" else large.unlink()
    with pytest.raises(files.PeerFileError, match=r"'run/large'.*the rest has arrived"):
        await pulling
    assert (names_in(tmp_path / "run"), progress.files) == (["large", "small"], 1)
    assert (tmp_path / "run" / "large").read_bytes() == b"old"


async def test_holes_stay_holes_whatever_was_there(connect, served, tmp_path):
    with open(served / "sparse", "wb") as file:
        for offset in (5 * MIB, GIB):
            file.seek(offset)
            file.write(b"data")
        file.truncate(5 * GIB)
    put(copy := tmp_path / "copy", pattern(8 * MIB))
    for _ in range(2):
        progress = await files.pull(await connect(), "sparse", copy)
        assert (copy.stat().st_size, copy.stat().st_blocks * 512 < MIB) == (5 * GIB, True)
    assert (progress.sent_bytes, progress.done_bytes) == (0, 5 * GIB)
    with open(copy, "rb") as file:
        assert file.read(6 * MIB).strip(b"\0") == os.pread(file.fileno(), 4, GIB) == b"data"


async def test_a_repeated_copy_sends_only_what_differs(connect, served, tmp_path):
    tree, data = tmp_path / "tree", pattern(9 * MIB).copy()
    for name in ("same", "changed", "shorter", "longer"):
        put(tree / name, data)
    await files.push(await connect(), tree, "")
    inode, times = (served / "tree/same").stat().st_ino, (tree / "changed").stat()
    put(tree / "shorter", data[: 2 * MIB])
    put(tree / "longer", data.tobytes() + b"more")
    data[3 * MIB] ^= 1
    os.utime(put(tree / "changed", data), ns=(times.st_atime_ns, times.st_mtime_ns))
    (tree / "same").chmod(0o600)
    assert (await files.push(await connect(), tree, "")).sent_bytes == MIB + 4
    for name in os.listdir(tree):
        here, there = tree / name, served / "tree" / name
        assert here.read_bytes() == there.read_bytes()
        assert here.stat().st_mode == there.stat().st_mode
    assert (len(names_in(served)), (served / "tree/same").stat().st_ino) == (4, inode)


async def test_a_pipe_gets_the_bytes_in_order_and_stays_a_pipe(connect, served, tmp_path):
    data = put(served / "file", pattern(11 * MIB)).read_bytes()
    (tmp_path / "into").mkdir()
    os.mkfifo(pipe := tmp_path / "into" / "file")
    for destination in (pipe, pipe.parent):
        pulling = files.pull(await connect(), "file", destination)
        assert (await asyncio.gather(pulling, asyncio.to_thread(pipe.read_bytes)))[1] == data
    put(served / "other")
    with pytest.raises(FileExistsError, match="in the way"):
        await files.pull(await connect(), ".", pipe.parent)
    assert (os.listdir(pipe.parent), stat.S_ISFIFO(pipe.stat().st_mode)) == (["file"], True)


@needs_root
async def test_a_copy_goes_into_the_directories_and_files_that_are_mounted(
    connect, served, tmp_path
):
    for name in ("config", "volume/a", "volume/bound/b"):
        put(served / "app" / name, b"new")
    app, elsewhere = tmp_path / "app", put(tmp_path / "elsewhere" / "config").parent
    put(app / "config")
    (app / "volume").mkdir()
    try:
        subprocess.run(["mount", "-t", "tmpfs", "none", app / "volume"], check=True)
        (app / "volume/bound").mkdir()
        subprocess.run(["mount", "--bind", elsewhere, app / "volume/bound"], check=True)
        subprocess.run(["mount", "--bind", elsewhere / "config", app / "config"], check=True)
        await files.pull(await connect(), "app", tmp_path)
        assert names_in(app) == ["config", "volume/a", "volume/bound/b", "volume/bound/config"]
        assert {(app / name).read_bytes() for name in names_in(app)} == {b"new"}
    finally:
        subprocess.run(["umount", "--lazy", app / "volume", app / "config"], check=False)


async def test_a_copy_that_cannot_get_memory_ends_alone(connect, served, tmp_path, monkeypatch):
    def refuse(*_, **__):
        raise MemoryError

    put(served / "file")
    with monkeypatch.context() as patch:
        patch.setattr("aiotbrdma.files._source.Source.read", refuse)
        with pytest.raises(files.PeerFileError, match="MemoryError"):
            await files.pull(await connect(), "file", tmp_path / "copy")
    await files.pull(await connect(), "file", tmp_path / "copy")


@pytest.fixture
def command(served, tmp_path):
    """Neither end may read what its permissions forbid, even as root."""
    unprivileged = ["setpriv", "--bounding-set=-all"] * (os.geteuid() == 0)
    tool = [*unprivileged, sys.executable, "-m", "aiotbrdma"]
    with start(*tool, "serve", served, "--writable", "--listen", "tcp://127.0.0.1:0") as server:
        url = server.stdout.readline().split()[-1]

        def command(*words, under=(), **options):
            line = [*under, *tool, *words, "--rail", url]
            return subprocess.run(
                line, cwd=tmp_path, capture_output=True, **{"text": True} | options
            )

        yield command


def test_the_command_reports_each_file_that_it_leaves_out(command, served, tmp_path):
    put(served / "run" / "last.pt")
    put(served / "run" / "secret").chmod(0)
    (served / "run" / "latest").symlink_to("gone")
    result = command("cp", "-r", "box:run", "box:nothing", ".")
    assert (result.returncode, names_in(tmp_path / "run")) == (1, ["last.pt"])
    for words in ("'nothing': No such", "'run/secret': Permission", "'run/latest': .*--links"):
        assert re.search(words, result.stderr)


def test_the_command_lists_and_writes_to_standard_output(command, served):
    os.utime(put(served / "run" / "a\x1b.pt", bytes(2048)), (1e9, 1e9))
    (served / "run" / "latest").symlink_to("gone")
    lines = command("ls", "box:run").stdout.splitlines()
    assert re.fullmatch(r" +2 KiB  2001-09-0. ..:..  a\?\.pt", lines[0])
    assert lines[1].endswith("latest -> gone")
    assert command("ls", "box:").stdout.endswith(" run/\n")
    assert command("ls", "box:*/*.pt").stdout.endswith(" run/a?.pt\n")
    assert command("ls", "box:nothing").returncode == 1
    assert command("cp", "box:run/*.pt", "/dev/stdout", text=False).stdout == bytes(2048)


def test_what_is_renamed_into_place_has_been_synced(command, served, tmp_path):
    need("strace")
    for name in ("a", "deeper/b"):
        put(served / "tree" / name)
    tracing = ["strace", "-fy", "-e", "fsync,rename,renameat,renameat2", "-o", "trace"]
    assert command("cp", "box:tree", "copy", under=tracing).returncode == 0
    before, after = re.split(r'rename.*/copy"', (tmp_path / "trace").read_text())
    assert set(re.findall(r"fsync\(.*/1(\S*)>", before)) == {"", "/a", "/deeper", "/deeper/b"}
    assert f"<{tmp_path}>" in after


async def test_every_byte_is_counted_though_batches_arrive_side_by_side(connect, served, tmp_path):
    (served / "large").write_bytes(b"x" * (nbytes := 40 << 20))
    progress = await files.pull(await connect(), "large", tmp_path / "copy")
    assert (progress.sent_bytes, progress.done_bytes, progress.total_bytes) == (nbytes,) * 3
