"""Links, holes, devices and mounts; sources that fail; and copies that are repeated."""

import asyncio
import itertools
import os
import re
import shutil
import stat
import struct
import subprocess
import sys

import pytest
from files.trees import put

from aiotbrdma import files

from support import GIB, MIB, pattern
from support.native import need
from support.processes import start

pytestmark = pytest.mark.one_loop
needs_root = pytest.mark.skipif(os.geteuid() != 0, reason="needs root")


def names_in(root):
    return sorted(str(path.relative_to(root)) for path in root.rglob("*") if not path.is_dir())


@pytest.fixture
def hub(tmp_path):
    put(tmp_path / "hub" / "blobs" / "0a", pattern(3 * MIB))
    (tmp_path / "hub" / "snapshots" / "r1").mkdir(parents=True)
    (tmp_path / "hub" / "snapshots" / "r1" / "model").symlink_to("../../blobs/0a")
    return tmp_path / "hub"


@pytest.mark.parametrize("links", [False, True])
async def test_a_push_sends_nothing_from_outside_its_folder(connect, served, hub, tmp_path, links):
    (hub / "file").symlink_to("../private")
    (hub / "folder").symlink_to(put(tmp_path / "elsewhere" / "private").parent)
    (hub / "detour").symlink_to("folder/private")
    (tmp_path / "typed").symlink_to(hub)
    with pytest.raises(PermissionError, match=r"--follow-links.* more could not"):
        await files.push(await connect(), tmp_path / "typed", "", links=links)
    assert names_in(served / "typed") == ["blobs/0a", *["detour"] * links, "snapshots/r1/model"]
    assert not (served / "typed/detour").exists()


@pytest.mark.parametrize("pulls", [True, False])
async def test_a_folder_that_becomes_a_link_during_the_walk_leads_nowhere(
    connect, served, tmp_path, monkeypatch, pulls
):
    inner, listdir = put(served / "run" / "inner" / "x").parent, os.listdir
    outside = put(tmp_path / "outside" / "token").parent

    def swapping(place):
        if place == str(inner):
            inner.rename(tmp_path / "moved")
            inner.symlink_to(outside)
        return listdir(place)

    monkeypatch.setattr(os, "listdir", swapping)
    copy, ends = (files.pull, ("run", served / "b")) if pulls else (files.push, (inner.parent, "b"))
    with pytest.raises(OSError, match="leads out of the folder"):
        await copy(await connect(), *ends)
    assert names_in(served / "b") == []


async def test_links_inside_the_tree_arrive_as_links_and_others_as_files(connect, served, hub):
    (hub / "outside").symlink_to("../private")
    progress = await files.push(await connect(), hub, "", links=True, follow_links=True)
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


@pytest.mark.slow
async def test_holes_stay_holes_whatever_was_there(connect, served, tmp_path):
    with open(served / "sparse", "wb") as file:
        for offset in (5 * MIB, GIB):
            file.seek(offset)
            file.write(b"data")
        file.truncate(5 * GIB)
    put(copy := tmp_path / "copy", pattern(8 * MIB))
    for _ in range(2):
        progress = await files.pull(await connect(), "sparse", copy, checksum=True)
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
    os.utime(tree / "same", (5, 5))
    assert (await files.push(await connect(), tree, "")).sent_bytes == 4
    assert (await files.push(await connect(), tree, "", checksum=True)).sent_bytes == MIB
    for name in os.listdir(tree):
        here, there = tree / name, served / "tree" / name
        assert here.read_bytes() == there.read_bytes()
        assert here.stat().st_mtime_ns == there.stat().st_mtime_ns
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

        def command(*words, under=(), is_root=False, **options):
            line = [*under, *tool[len(unprivileged) * is_root :], *words, "--rail", url]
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


def test_advice_that_is_followed_gives_the_right_result(command, served, tmp_path):
    put(served / "run" / "last.pt")
    (served / "run" / "latest").symlink_to("gone")
    advice = command("cp", "box:run", "out").stderr
    assert re.search(r"--links.*put /\. after the source", advice)
    assert command("cp", "--links", "box:run/.", "out").returncode == 0
    assert names_in(tmp_path / "out") == ["last.pt", "latest"]
    assert "/." not in command("cp", "box:run", "out").stderr
    assert "write box:run" in command("cp", "box:~/run", ".").stderr


def describe(root):
    def access_list(path):
        return {name: os.getxattr(path, name) for name in os.listxattr(path)}

    return {
        str(path.relative_to(root)): (
            *(oct(path.stat().st_mode), path.stat().st_uid, path.stat().st_gid, access_list(path)),
            path.is_dir() or path.read_bytes(),
        )
        for path in root.rglob("*")
    }


@needs_root
@pytest.mark.parametrize(("umask", "is_root"), [(0o022, True), (0o077, False), (0o002, False)])
def test_modes_groups_and_owners_are_those_of_gnu_cp(command, served, tmp_path, umask, is_root):
    names = "private shared protected theirs listed team/old team/new team/deep/x listing/new"
    for name, mode in zip(names.split(), itertools.cycle([0o777, 0o644, 0o444]), strict=False):
        put(served / "tree" / name, pattern(2 * MIB + 1)).chmod(mode)
    put(served / "tree" / "fresh" / "x").parent.chmod(0o775)
    # User 1234 may read, and the group may not.
    entries = [(1, 7, -1), (2, 4, 1234), (4, 0, -1), (16, 4, -1), (32, 0, -1)]
    access_list = struct.pack("<I" + "HHi" * 5, 2, *itertools.chain(*entries))
    for place in ("ours", "gnu"):
        root = tmp_path / place / "tree"
        for name, mode in {"private": 0o600, "shared": 0o666, "protected": 0o444}.items():
            put(root / name, b"old").chmod(mode)
        os.chown(put(root / "theirs", b"old"), 1234, 1234)
        (root / "theirs").chmod(0o666)
        os.setxattr(put(root / "listed", b"old"), "system.posix_acl_access", access_list)
        os.chown(put(root / "team" / "old", b"old").parent, 0, 4321)
        (root / "team").chmod(0o2770)
        (root / "listing").mkdir()
        os.setxattr(root / "listing", "system.posix_acl_default", access_list)
    user = [] if is_root else ["setpriv", "--groups=4321", "--bounding-set=-all"]
    judge = subprocess.run([*user, "cp", "-r", served / "tree", tmp_path / "gnu"], umask=umask)
    ours = command("cp", "box:tree", "ours", under=user, umask=umask, is_root=True)
    assert ours.returncode == judge.returncode == (not is_root)
    assert is_root or "write-protected" in ours.stderr
    assert describe(tmp_path / "ours") == describe(tmp_path / "gnu")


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
