"""Copying files and trees: the API, and the commands `serve` and `cp`."""

import asyncio
import contextlib
import errno
import os
import re
import shutil
import signal
import subprocess
import time

import pytest
from files.trees import FOLDER, LINK, group, put

import aiotbrdma as rdma
from aiotbrdma import files
from aiotbrdma.files import _protocol
from aiotbrdma.testing import Cable

from support import MIB, eventually, pattern
from support.pairs import ANY_PORT
from support.processes import python, run_command

pytestmark = pytest.mark.one_loop


def with_modes_and_times(root):
    return {
        path.relative_to(root): path.is_dir()
        or (path.read_bytes(), path.stat().st_mode, path.stat().st_mtime_ns)
        for path in root.rglob("*")
    }


def plant(tree, small_files):
    odd = [
        "a b",
        " ",
        "é日本語🙂",
        "new\nline",
        "\x1b[31m\t",
        "-rf",
        "a:b",
        "x" * 255,
        os.fsdecode(b"\xff\xfe"),
    ]
    for number in range(small_files):
        (directory := tree / f"d{number % 50}" / "deeper").mkdir(parents=True, exist_ok=True)
        (directory / str(number)).write_bytes(pattern(number % 3000, number))
    for name in odd:
        (tree / name).mkdir(parents=True)
        (tree / name / name).write_text(ascii(name))
    (tree / "empty directory").mkdir()
    (tree / "empty").touch(0o755)
    (tree / "large").write_bytes(pattern(9 * MIB + 1))
    (tree / "large").chmod(0o444)
    return tree


@pytest.mark.slow
async def test_a_tree_of_many_small_and_oddly_named_files_arrives_the_same(
    connect, served, tmp_path
):
    tree, connection = plant(tmp_path / "tree", 10_000), await connect()
    assert (await files.push(connection, tree, "there")).files == 10_011
    await files.pull(connection, "there", tmp_path / "back")
    assert (
        with_modes_and_times(tmp_path / "back")
        == with_modes_and_times(served / "there")
        == with_modes_and_times(tree)
    )
    assert os.listdir(served) == ["there"]


async def test_the_destination_means_what_it_does_to_cp(connect, served, tmp_path):
    (served / "tree").mkdir()
    (served / "tree" / "file").write_text("new")
    (into := tmp_path / "into" / "tree").mkdir(parents=True)
    for name in ("file", "other"):
        (into / name).write_text("old")
    connection = await connect()
    await files.pull(connection, "tree/", into.parent)
    await files.pull(connection, "tree/file", into / "renamed")
    await files.pull(connection, ".", into)
    await files.push(connection, into / "other", "")
    texts = {
        str(path): entry is True or entry[0] for path, entry in with_modes_and_times(into).items()
    }
    assert texts == {
        "file": b"new",
        "other": b"old",
        "renamed": b"new",
        "tree": True,
        "tree/file": b"new",
    }
    assert (served / "other").read_text() == "old"
    with pytest.raises(FileExistsError, match="in the way of a directory"):
        await files.pull(connection, "tree", into / "other")


@pytest.mark.parametrize(
    "path", ["../private", "{outside}/private", "link", "up/private", "up/*", "tree/../.."]
)
async def test_nothing_outside_the_directory_is_read_or_written(connect, served, tmp_path, path):
    (served / "tree").mkdir()
    (served / "link").symlink_to(tmp_path / "private")
    (served / "up").symlink_to(tmp_path)
    (source := tmp_path / "source").write_text("intruder")
    (served / "tree" / "source").symlink_to(tmp_path / "private")
    with pytest.raises(files.PeerFileError, match="leads outside"):
        await files.push(await connect(follow_links=True), source, "tree")
    path, before = path.format(outside=tmp_path), sorted(os.listdir(tmp_path))
    with pytest.raises(files.PeerFileError, match=r"leads outside|is relative to"):
        await files.pull(await connect(), path, tmp_path / "copy")
    with pytest.raises(files.PeerFileError, match=r"leads outside|is relative to"):
        await files.push(await connect(), source, path)
    assert (sorted(os.listdir(tmp_path)), (tmp_path / "private").read_text()) == (before, "private")


async def test_links_within_it_are_followed(connect, served, tmp_path):
    (served / "snapshot").mkdir()
    (served / "blob").write_text("weights")
    (served / "snapshot" / "model").symlink_to("../blob")
    await files.pull(await connect(), "snapshot", tmp_path / "copy")
    assert not (tmp_path / "copy" / "model").is_symlink()
    assert (tmp_path / "copy" / "model").read_text() == "weights"


async def test_what_cannot_be_copied_is_named(connect, served, tmp_path):
    os.mkfifo(served / "pipe")
    (served / "loop").mkdir()
    (served / "loop" / "again").symlink_to(".")
    for path, cause in [
        ("nothing", "'nothing': No such file"),
        ("pipe", "only files"),
        ("loop", "above it"),
    ]:
        with pytest.raises(files.PeerFileError, match=f"at server: .*{cause}"):
            await files.pull(await connect(), path, tmp_path / "copy")
    with pytest.raises(files.PeerFileError, match="--writable"):
        await files.push(await connect(writable=False), tmp_path / "private", "")
    with pytest.raises(files.PeerFileError, match="no such directory"):
        await files.push(await connect(), tmp_path / "private", "missing/file")


@pytest.mark.parametrize(
    "entries",
    [
        *([group("", name)] for name in ("..", "a/../../../x", "/x", "x", "", "x\0")),
        *([group(directory, "x")] for directory in ("..", "a/../../..", "/", "/a", 7, "b")),
        *([group("a", "x", LINK, link=text)] for text in ("/etc", "../..", "b/../..", "")),
        [group("", "up", LINK, link="a"), group("up", "x")],
        [group("", "x"), group("", "x", FOLDER)],
        [group("", "X", FOLDER), group("", "x", FOLDER), group("", "x", LINK, link="a")],
        [group("", "x", size=0, link="a")],
        [group("", "x", FOLDER, link="a")],
        [group("", "x", FOLDER, size=1)],
        [group("", "x", size=-1)],
        *([["", "x", numbers, ""]] for numbers in ("", "AAAA", "A", 1.0, None)),
        [group("", "x", 0o020644)],
        [["x"]],
    ],
)
async def test_a_server_cannot_lead_the_client_astray_or_slip_it_damaged_data(
    pair, tmp_path, entries
):
    (into := tmp_path / "into").mkdir()
    pulling = asyncio.create_task(files.pull(pair.to_server, "tree", into, links=True))
    await _protocol.receive_json(server := pair.to_client)
    await _protocol.send_json(server)
    await _protocol.send_json(server, name="tree", is_directory=True, several="")
    folders = [group("", name, FOLDER) for name in ("", "a")]
    with contextlib.suppress(rdma.ConnectionClosedError):
        await _protocol.send_json(server, entries=folders + entries)
        await _protocol.send_json(server)
        await _protocol.send_json(server.channel(1), verdicts=["0" * 32])
        await server.channel(1).send(b"x")
    with pytest.raises((ValueError, OSError), match=r"forbidden|arrived damaged|malformed"):
        await pulling
    assert list(tmp_path.rglob("*")) == [into]


async def test_what_an_earlier_attempt_left_is_used_only_where_it_is_right(
    connect, served, tmp_path
):
    """This layout is version 1 of the state, which every later release must take up."""
    (served / "tree").mkdir()
    (served / "tree" / "file").write_bytes(data := pattern(12 * MIB).tobytes())
    (staging := tmp_path / ".aiotbrdma-partial-6f5a6034e770acbf" / "1").mkdir(parents=True)
    (staging.parent / "version").write_text("1\n")
    (staging / "file").write_bytes(data[: 5 * MIB] + bytes(MIB) + data[6 * MIB :] + b"and more")
    (staging / "no longer there").touch()
    progress = await files.pull(await connect(), "tree", tmp_path / "copy")
    assert (progress.sent_bytes, progress.done_bytes) == (MIB, 12 * MIB)
    assert with_modes_and_times(tmp_path / "copy") == with_modes_and_times(served / "tree")
    assert not staging.parent.exists()


@pytest.mark.skipif(os.geteuid() != 0, reason="mounting a small disk needs root")
async def test_a_copy_that_cannot_fit_is_refused_at_once(connect, served, tmp_path):
    (served / "small").mkdir()
    (served / "large").write_bytes(pattern(20 * MIB))
    subprocess.run(["mount", "-t", "tmpfs", "-o", "size=6m", "small", served / "small"], check=True)
    try:
        for copy in (
            files.push(await connect(), served / "large", "small"),
            files.pull(await connect(), "large", served / "small" / "b"),
        ):
            with pytest.raises(OSError, match=r"needs 20 MiB, and [56] MiB are free") as caught:
                await copy
            assert caught.value.errno == errno.ENOSPC
        assert not os.listdir(served / "small")
    finally:
        subprocess.run(["umount", "--lazy", served / "small"], check=True)


@contextlib.contextmanager
def serving(directory):
    with python(
        "-m", "aiotbrdma", "serve", directory, "--writable", "--listen", "tcp://127.0.0.1:0"
    ) as server:
        yield server, server.stdout.readline().split()[-1]


@pytest.mark.parametrize("victim", ["client", "server"])
@pytest.mark.parametrize("pulls", [True, False])
@pytest.mark.slow
def test_a_copy_that_is_killed_halfway_resumes_and_sends_only_the_rest(
    served, tmp_path, victim, pulls
):
    source, target = (served / "a", tmp_path / "b")[:: 1 if pulls else -1]
    ends = ("host:a", target) if pulls else (source, "host:a")
    source.write_bytes(pattern(96 * MIB))

    def staged_bytes():
        return sum(
            path.stat().st_blocks * 512 for path in target.parent.glob(".aiotbrdma-partial-*/1")
        )

    with contextlib.ExitStack() as stack:
        server, url = stack.enter_context(serving(served))
        cable = stack.enter_context(Cable(url))
        cable.alter = lambda data, _: data if staged_bytes() < 40 * MIB else cable.silence() or data
        client = stack.enter_context(python("-m", "aiotbrdma", "cp", *ends, "--rail", cable.url))
        while staged_bytes() < 40 * MIB:
            time.sleep(0.01)
        if victim == "server":
            server.kill()
            _, url = stack.enter_context(serving(served))
        client.kill()
        cable.cut()
        assert not target.exists()
        result = run_command("cp", *ends, "--rail", url)
    assert 24 <= int(re.search(r"(\d+) MiB had arrived before", result.stdout)[1]) < 96, (
        result.stderr
    )
    assert target.read_bytes() == source.read_bytes()


def test_ctrl_c_says_that_the_copy_resumes(served, tmp_path):
    put(served / "file", pattern(8 * MIB))
    with serving(served) as (_, url), Cable(url) as cable:
        cable.slow(100e3)
        words = "cp", "host:file", tmp_path / "copy", "--rail", cable.url
        with python("-m", "aiotbrdma", *words, stderr=subprocess.STDOUT) as client:
            while not any(tmp_path.glob(".aiotbrdma-partial-*")):
                assert client.poll() is None
                time.sleep(0.01)
            client.send_signal(signal.SIGINT)
            assert client.stdout.read().endswith("the same command resumes.\n")
            assert client.wait() == 1


def test_only_what_has_been_read_is_called_verified(served, tmp_path):
    put(tmp_path / "tree" / "old", bytes(2048))
    put(served / "tree" / "new", bytes(1024))
    shutil.copy2(tmp_path / "tree" / "old", served / "tree")
    with serving(served) as (_, url):
        pulled, pushed = (
            run_command("cp", *ends, "--rail", url, cwd=tmp_path).stdout
            for ends in (("host:tree", "."), ("tree", "host:"))
        )
    assert re.match(r"copied and verified 1 file, 1 KiB, .*; 1 file, 2 KiB, unchanged by", pulled)
    assert pushed.startswith("nothing to copy: 2 files, 3 KiB, unchanged by size and time")


async def test_a_second_writer_is_refused_until_the_first_has_lost_its_rails(served, tmp_path):
    (source := tmp_path / "file").write_bytes(pattern(8 * MIB))
    async with rdma.Endpoint(peer_timeout=600) as server, rdma.Endpoint() as client:
        listener = await server.listen(ANY_PORT)
        serving = asyncio.create_task(files.serve(listener, served, writable=True))
        with Cable(listener.urls[0]) as cable:
            lost = await client.connect(cable.url)
            (first_peer,) = server._table.peers.values()
            cable.slow(100e3)
            first = asyncio.create_task(files.push(lost, source, "copy"))
            await eventually(lambda: any(served.iterdir()))
            with pytest.raises(OSError, match="another copy to it is running"):
                await files.push(await client.connect(*listener.urls), source, "copy")
            cable.cut()
            await eventually(lambda: not first_peer.rails[0].is_up)
            await files.push(await client.connect(*listener.urls), source, "copy")
            lost.abort()
            with pytest.raises(rdma.RdmaError):
                await first
    await serving
    assert [path.read_bytes() for path in served.iterdir()] == [source.read_bytes()]


def test_cp_needs_only_the_hosts_address(hosts, served, tmp_path):
    hosts.join(500, 500)
    plant(served / "tree", 10)
    with python("-m", "aiotbrdma", "serve", served, namespace=hosts.hosts[1]):
        result = run_command("cp", "10.77.0.2:tree", tmp_path / "copy", namespace=hosts.hosts[0])
    assert result.stdout.startswith("copied and verified 21 files, 9 MiB")
    assert with_modes_and_times(tmp_path / "copy") == with_modes_and_times(served / "tree")
    assert all(link.bytes_sent(1) > MIB for link in hosts.links)


@pytest.mark.slow
def test_a_terminal_shows_each_rail_and_a_pipe_gets_plain_lines(served, tmp_path):
    (served / "file").write_bytes(pattern(3 * MIB))
    with serving(served) as (_, url), Cable(url) as cable:
        command = ("-m", "aiotbrdma", "cp", "host:file", tmp_path / "copy", "--rail", cable.url)
        cable.slow(1.2e6)
        plain = run_command(*command[2:]).stderr
        assert re.match(rf"0 B of 3 MiB; {cable.url} up \S+ Gbit/s\n", plain)
        cable.slow(5e6)
        (tmp_path / "copy").unlink()
        screen, terminal = os.openpty()
        with python(*command, stderr=terminal, env={"TERM": "xterm", "COLUMNS": "100"}) as client:
            assert client.wait() == 0
        shown = os.read(screen, 1 << 16).decode(errors="replace")
        os.close(screen)
        os.close(terminal)
    assert "\x1b[" in shown
    assert cable.url in shown


@pytest.mark.parametrize(
    ("arguments", "advice"),
    [
        (["cp", "a", "b"], "SOURCE or DEST is"),
        (["cp", "a,b:x", "."], "all sources are on one host"),
        (["cp", "all:x", "."], "from each in turn, as HOST:x"),
        (["cp", ".", "a,b:", "--rail", "tcp://a"], "one host"),
        (["cp", "no-one/no-model", "all:"], "hf download no-one/no-model"),
        (["cp", "tcp://a/x", "b"], "--rail"),
        (["cp", "a:x", "b:y", "."], "all sources are on one host"),
        (["cp", "a:x"], "a destination is missing"),
        (["cp", "a:7000:x", "."], "--port 7000 a:x"),
        (["ls", "a"], "such as a:"),
        (["cp", "missing", "localhost:"], "missing: No such file"),
        (["cp", "a b:x", "b"], "write HOST"),
        (["cp", "a:x", "b", "--rail", "tpc://a"], "tcp://HOST:PORT"),
        (["serve", "missing"], "does not exist"),
        (["serve", ".", "--listen", "a"], "tcp://HOST:PORT"),
    ],
)
@pytest.mark.slow
def test_a_mistake_gets_advice_and_no_traceback(arguments, advice, tmp_path):
    result = run_command(*arguments, cwd=tmp_path)
    assert (result.returncode != 0, advice in result.stderr, "Traceback" in result.stderr) == (
        True,
        True,
        False,
    )
