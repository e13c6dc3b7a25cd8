"""The environment variables, as people type them."""

import asyncio
import re

import pytest

import aiotbrdma as rdma
from aiotbrdma import _settings, sync
from aiotbrdma._control.discovery.interfaces import InterfaceFilter
from aiotbrdma._control.secret import secret_path
from aiotbrdma.testing import connected_pair

from support.pairs import ANY_PORT, pair_on
from support.processes import ROOT, run_command


@pytest.mark.parametrize(
    ("text", "is_on"),
    [(text, True) for text in ("1", "yes", "True", " ON\n")]
    + [(text, False) for text in ("0", "no", "FALSE", "off\r", "", " ")],
)
async def test_encryption_is_switched_in_any_usual_way(monkeypatch, text, is_on):
    monkeypatch.setenv("AIOTBRDMA_ENCRYPT", text)
    async with pair_on(ANY_PORT) as pair:
        assert ("encrypted" in pair.to_server.rails[0].detail) == is_on


@pytest.mark.parametrize("text", ["y", "2", "enabled", "'1'", "1 # for the lab"])
def test_a_switch_that_is_not_understood_is_refused(monkeypatch, text):
    monkeypatch.setenv("AIOTBRDMA_ENCRYPT", text)
    for make in (rdma.Endpoint, sync.Endpoint):
        with pytest.raises(ValueError, match=r"AIOTBRDMA_ENCRYPT is .*yes.*no"):
            make()


@pytest.mark.parametrize(("text", "seconds"), [("", None), (" 2.5\n", 2.5), ("1e3", 1000)])
def test_a_time_is_read(monkeypatch, text, seconds):
    monkeypatch.setenv("AIOTBRDMA_PEER_TIMEOUT", text)
    assert _settings.peer_timeout() == seconds


@pytest.mark.parametrize("text", ["30s", "0", "-1", "nan", "2,5"])
def test_a_time_that_is_not_understood_is_refused(monkeypatch, text):
    monkeypatch.setenv("AIOTBRDMA_PEER_TIMEOUT", text)
    with pytest.raises(ValueError, match=r"AIOTBRDMA_PEER_TIMEOUT is .*seconds"):
        _settings.peer_timeout()


@pytest.mark.parametrize("between", [",", " , ", " ", "\n", "; "])
def test_rails_are_parted_in_any_usual_way(monkeypatch, between):
    urls = ["shm://two words", "tcp://127.0.0.1:1"]
    monkeypatch.setenv("AIOTBRDMA_RAILS", f" {between.join(urls)},\n")
    assert _settings.rails() == urls


@pytest.mark.parametrize(
    ("text", "warns"), [("l?", False), ("lo,thunderblot*", True), ("^x", True)]
)
def test_a_pattern_that_matches_no_interface_gets_a_warning(monkeypatch, caplog, text, warns):
    monkeypatch.setenv("AIOTBRDMA_INTERFACES", text)
    rdma.Endpoint()
    assert bool(re.search("AIOTBRDMA_INTERFACES: .* matches no interface", caplog.text)) == warns


@pytest.mark.parametrize(
    ("name", "meant"),
    [
        ("AIOTBRDMA_ENCRYPTION", "AIOTBRDMA_ENCRYPT"),
        ("AIOTBRDMA_INTERFACE", "AIOTBRDMA_INTERFACES"),
        ("AIOTBRMDA_SECRET", "AIOTBRDMA_SECRET"),
        ("aiotbrdma_encrypt", "AIOTBRDMA_ENCRYPT"),
        ("AIOTBRDMA_TIMEOUT", "AIOTBRDMA_PEER_TIMEOUT"),
    ],
)
def test_a_misspelt_variable_is_refused(monkeypatch, name, meant):
    monkeypatch.setenv(name, "1")
    with pytest.raises(ValueError, match=f"no variable {name}; .*{meant}"):
        rdma.Endpoint()


async def test_the_peer_timeout_reaches_an_endpoint(monkeypatch):
    monkeypatch.setenv("AIOTBRDMA_PEER_TIMEOUT", "0.2")
    async with connected_pair(rails=1) as pair, asyncio.timeout(8):
        pair.cables[0].silence()
        with pytest.raises(rdma.PeerLostError, match="timeout"):
            await pair.to_server.send(b"unheard")


@pytest.mark.parametrize(
    ("text", "excluded"),
    [
        ("^eth1,docker0", "eth1 docker0"),
        ("^eth1,^docker0", "eth1 docker0"),
        ("^ docker, lo", "docker0"),
        ("^=eth,docker0", "docker0"),
        ("eth", "docker0 thunderbolt0"),
        ("eth*,^eth1", "eth1 docker0 thunderbolt0"),
    ],
)
def test_interfaces_are_named_as_in_nccl(text, excluded):
    names = ["lo", "eth1", "eth10", "docker0", "thunderbolt0"]
    assert list(filter(InterfaceFilter(text).excludes, names)) == excluded.split()


async def test_a_blank_secret_counts_as_not_set(monkeypatch):
    monkeypatch.setenv("AIOTBRDMA_SECRET", " \n")
    async with pair_on(ANY_PORT):
        assert secret_path().exists()


@pytest.mark.parametrize(
    ("variable", "command"),
    [
        ("AIOTBRDMA_ENCRYPT", ["doctor"]),
        ("AIOTBRDMA_RAIL", ["doctor"]),
        ("AIOTBRDMA_RAIL", ["status"]),
        ("AIOTBRDMA_SECRET", ["serve", ".", "--listen", ANY_PORT]),
    ],
)
def test_a_command_tells_of_a_bad_value_at_once(variable, command, tmp_path):
    result = run_command(*command, env={variable: "y"}, cwd=tmp_path, seconds=30)
    assert (result.returncode, variable in result.stdout + result.stderr) == (1, True)


def test_no_other_module_names_a_variable_in_code():
    naming = [
        path.name
        for path in (ROOT / "aiotbrdma").rglob("*.py")
        if re.search(r"""["']AIOTBRDMA_\w*["'{]""", path.read_text())
    ]
    # torch's plugin cannot import the package.
    assert sorted(naming) == ["_plugin.py", "_settings.py"]
