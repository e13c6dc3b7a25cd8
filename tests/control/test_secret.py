"""The default secret, and its file."""

import asyncio
import codecs

import pytest

import aiotbrdma as rdma

from support import shm_url
from support.pairs import ANY_PORT, pair_on
from support.processes import run_command

TEXT = "aiotbrdma-secret-1-" + "5e" * 32


@pytest.fixture
def path(monkeypatch, tmp_path):
    monkeypatch.delenv("AIOTBRDMA_SECRET")
    return tmp_path / "config" / "aiotbrdma" / "secret"


async def connect_with_default_to(secret):
    async with rdma.Endpoint(secret=secret) as server, rdma.Endpoint() as client:
        await client.connect(*(await server.listen(ANY_PORT)).urls)


async def test_the_file_is_made_at_first_need_for_its_owner_alone(path):
    async with pair_on(shm_url()):
        assert not path.exists()
    async with pair_on(ANY_PORT):
        assert (path.stat().st_mode & 0o777, path.parent.stat().st_mode & 0o777) == (0o600, 0o700)
    await connect_with_default_to(path.read_text().strip())
    assert [entry.name for entry in path.parent.iterdir()] == ["secret"]


async def test_a_mismatch_says_which_file_to_copy(path):
    with pytest.raises(rdma.AuthenticationError, match=f"copy {path} "):
        await connect_with_default_to(TEXT)


@pytest.mark.parametrize(
    "content",
    [
        TEXT.encode() + b"\n",
        TEXT.encode(),
        TEXT.encode() + b"\r\n",
        codecs.BOM_UTF8 + TEXT.encode() + b" \n\n",
        (TEXT + "\r\n").encode("utf-16"),
    ],
)
async def test_what_editors_do_leaves_the_secret_the_same(path, content):
    path.parent.mkdir(parents=True)
    path.write_bytes(content)
    await connect_with_default_to(TEXT)
    assert path.read_bytes() == content


async def test_the_variable_comes_before_the_file(path, monkeypatch):
    monkeypatch.setenv("AIOTBRDMA_SECRET", TEXT + "\n")
    await connect_with_default_to(TEXT.encode())
    assert not path.exists()


async def test_an_unusable_file_is_named_and_kept(path):
    path.parent.mkdir(parents=True)
    path.write_text("short\n")
    with pytest.raises(rdma.AuthenticationError, match=f"{path} has 5 bytes"):
        await connect_with_default_to(TEXT)
    assert path.read_text() == "short\n"


@pytest.mark.one_loop
@pytest.mark.slow
async def test_processes_that_race_to_make_the_file_agree(path):
    results = await asyncio.gather(*(asyncio.to_thread(run_command, "secret") for _ in range(4)))
    assert len({result.stdout for result in results}) == 1
    assert results[0].returncode == 0


def test_the_command_shows_the_place_and_replaces_on_request(path):
    shown = run_command("secret").stdout
    first = path.read_text()
    assert str(path) in shown
    assert first.strip()[-64:][:8] not in shown
    assert run_command("secret", "--path").stdout == f"{path}\n"
    assert path.read_text() == first
    assert run_command("secret", "--replace").stdout.splitlines()[1] != shown.splitlines()[1]
    assert path.read_text() != first
    assert path.stat().st_mode & 0o777 == 0o600
