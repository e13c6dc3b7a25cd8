import asyncio
import gc
import os
import signal

import pytest
import uvloop
from hypothesis import settings

from aiotbrdma.testing import connected_pair

from support import SECRET, network
from support.pairs import RAIL_SETS

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


def pytest_configure(config):
    # A shell's background job ignores Ctrl-C, and our child processes would inherit that.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    # Otherwise numpy's idle threads spin for a while in each of those processes.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    config.addinivalue_line("markers", "slow: left out of `make test`, and run by `make test-all`")
    config.addinivalue_line("markers", "of_tests: checks other tests, so CI leaves it out")
    config.addinivalue_line("markers", "one_loop: its work is in other processes, or is heavy")
    config.addinivalue_line("markers", "inference: needs what .ci/inference installs")
    config.addinivalue_line("markers", "gpu: `make test-gpu` runs it on a real one")
    config.addinivalue_line("markers", "verbs: needs a verbs device")
    config.addinivalue_line(
        "markers", "driver: needs the kernel's stream driver on a simulated cable"
    )


def pytest_asyncio_loop_factories(config, item):
    loops = {"uvloop": uvloop.new_event_loop, "asyncio": asyncio.SelectorEventLoop}
    return {"uvloop": uvloop.new_event_loop} if item.get_closest_marker("one_loop") else loops


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    """With AIOTBRDMA_NO_SKIPS, whatever lacks root, a tool or a device fails instead."""
    report = yield
    if report.skipped and os.environ.get("AIOTBRDMA_NO_SKIPS"):
        report.outcome = "failed"
    return report


@pytest.fixture(autouse=True)
def isolated_secret(monkeypatch, tmp_path):
    monkeypatch.setenv("AIOTBRDMA_SECRET", SECRET)
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path / "config"))
    monkeypatch.delenv("AIOTBRDMA_RAILS", raising=False)


@pytest.fixture(autouse=True)
def no_stray_loop_errors(caplog):
    yield
    gc.collect(1)
    records = caplog.get_records("call") + caplog.get_records("teardown")
    assert not [r.getMessage() for r in records if r.name == "asyncio" and r.levelname == "ERROR"]


@pytest.fixture(
    params=[pytest.param(name, marks=[pytest.mark.verbs] * ("verbs" in name)) for name in RAIL_SETS]
)
async def any_pair(request):
    async with RAIL_SETS[request.param]() as pair:
        yield pair


@pytest.fixture
async def pair():
    async with RAIL_SETS["mix"]() as pair:
        yield pair


@pytest.fixture
async def cabled():
    async with connected_pair(rails=3) as pair:
        yield pair


@pytest.fixture
def hosts():
    if reason := network.why_unavailable():
        pytest.skip(reason)
    with network.Network() as two_hosts:
        yield two_hosts
