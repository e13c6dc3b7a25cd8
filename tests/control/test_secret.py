"""The default secret, and its file."""

import asyncio
import base64
import codecs
import os
import random
import string

import pytest

import aiotbrdma as rdma
from aiotbrdma._control.secret import Secret

from support import SECRET, shm_url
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
    async with rdma.Endpoint():
        assert not path.exists()
    async with pair_on(shm_url()):
        assert (path.stat().st_mode & 0o777, path.parent.stat().st_mode & 0o777) == (0o600, 0o700)
    await connect_with_default_to(path.read_text().strip())
    assert {entry.name for entry in path.parent.iterdir()} == {"secret", ".unshared"}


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
@pytest.mark.parametrize("mode", [0o644, 0o640, 0o622])
async def test_a_file_that_is_open_to_others_is_closed_to_them(path, caplog, mode):
    path.parent.mkdir(parents=True)
    path.write_text(TEXT)
    path.chmod(mode)
    await connect_with_default_to(TEXT)
    assert path.stat().st_mode & 0o777 == 0o600
    assert "secret --replace" in caplog.text


@pytest.mark.one_loop
@pytest.mark.skipif(os.geteuid() != 0, reason="needs root, to give a file away")
async def test_another_users_file_that_is_open_to_others_is_refused(path):
    path.parent.mkdir(parents=True)
    path.write_text(TEXT)
    path.chmod(0o644)
    os.chown(path, 12345, -1)
    with pytest.raises(rdma.AuthenticationError, match="a copy of your own"):
        await connect_with_default_to(TEXT)
    assert path.stat().st_mode & 0o777 == 0o644


SLIPS = {
    "no shell has expanded": [
        "$(cat ~/.config/aiotbrdma/secret)",
        "$(< /run/secrets/rdma)",
        "`openssl rand -hex 32`",
        "$MY_CLUSTER_SECRET",
        '"${CLUSTER_SECRET:-none}"',
        "$HOME/keys/cluster",
        "%CLUSTER_SECRET%",
        "${{ secrets.CLUSTER }}",
        "{{ vault_rdma | trim }}",
        "secrets.token_hex(32)",
    ],
    "path": [
        "~/.config/aiotbrdma/secret",
        "/run/secrets/not-on-this-host",
        "./keys/of-the-cluster",
        "/data/keys/cluster",
        "secrets/cluster.key",
        "The secret is in /a/aiotbrdma/secret\nFingerprint: 0a1b2c3d",
        f"AIOTBRDMA_SECRET={TEXT}",
        __file__,
    ],
    "placeholder": [
        "<the secret of host a>",
        "YOUR_SECRET_HERE",
        "change-me-in-production",
        "password12345678",
        "aiotbrdma-secret-1-",
        "aiotbrdma-secret-1-...",
    ],
    "repeated": ["a" * 16, "\0" * 32, "1234" * 4],
    "quotes": [f'"{TEXT}"', f"'{TEXT}'", f"\u201c{TEXT}\u201d"],
}


@pytest.mark.one_loop
@pytest.mark.parametrize("words", SLIPS)
async def test_a_slip_is_refused_wherever_it_is_given(path, monkeypatch, words):
    path.parent.mkdir(parents=True)
    for slip in SLIPS[words]:
        with pytest.raises(ValueError, match=f"secret looks like .*{words}.*; give"):
            rdma.Endpoint(secret=slip)
        path.write_text(slip + "\n")
        with pytest.raises(rdma.AuthenticationError, match=f"{path} looks like .*{words}"):
            await connect_with_default_to(TEXT)
    monkeypatch.setenv("AIOTBRDMA_SECRET", SLIPS[words][0])
    with pytest.raises(rdma.AuthenticationError, match=f"_SECRET looks like .*{words}"):
        await connect_with_default_to(TEXT)


def test_random_secrets_and_passphrases_are_no_slips():
    chance, letters = random.Random(0), string.ascii_letters + string.digits + string.punctuation
    for phrase in (SECRET, "correct horse battery staple", "$5 for your thoughts, Renée?"):
        Secret(phrase)
    for _ in range(2000):
        raw, typed = chance.randbytes(16), "".join(chance.choices(letters, k=16))
        for secret in (raw, raw.hex(), base64.b64encode(raw), typed):
            Secret(secret)
        Secret(b"/" + base64.b64encode(raw))
        Secret(chance.choice([b"~/", b"$", b"./"]) + raw)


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
