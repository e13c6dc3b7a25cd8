"""`aiotbrdma bench`, and how the command line treats mistakes."""

import json

import pytest

from support import shm_url
from support.pairs import ANY_PORT
from support.processes import python, run_command, run_python


def test_bench_with_no_arguments_runs_its_own_peer():
    result = run_command("bench", "--seconds", "0")
    assert result.returncode == 0
    assert all(line.endswith(" Gbit/s") for line in result.stderr.splitlines())  # progress
    for expected in (
        "bandwidth",
        "latency",
        "operations/s",
        "64 MiB",
        "shm://",
        "tcp://",
        "100.0%",
    ):
        assert expected in result.stdout
    assert result.stdout.count("All data verified") == 2
    assert "\x1b" not in result.stdout


def test_bench_between_two_ends_prints_json():
    with python("-m", "aiotbrdma", "bench", "--once", "--listen", ANY_PORT, shm_url()) as listener:
        urls = json.loads(listener.stdout.readline().removeprefix("listening on "))
        result = run_command("bench", "--json", "--seconds", "0", "--connect", *urls)
        assert listener.wait(30) == 0
    (run,) = json.loads(result.stdout)["runs"]
    assert [rail["url"] for rail in run["rails"]] == urls
    assert sum(rail["share"] for rail in run["rails"]) == pytest.approx(1)
    assert {timing["operation"] for timing in run["timings"]} == {"write", "read"}
    assert all(timing["bytes_per_second"] > 0 for timing in run["timings"])
    assert "atomics" in run["checked"]


@pytest.mark.parametrize(
    ("arguments", "advice"),
    [
        (["bench", "--connect", "udp://127.0.0.1:1"], "tcp://HOST:PORT"),
        (["bench", "--listen", "--connect", ANY_PORT], "on one host"),
        (["bench", "--listen", ANY_PORT + "?interface=nosuch0"], "cannot listen on"),
        (["bench", "--seconds", "-1"], "range"),
    ],
)
@pytest.mark.slow
def test_a_mistake_gets_advice_and_no_traceback(arguments, advice):
    result = run_command(*arguments)
    assert result.returncode != 0
    assert advice in result.stderr
    assert "Traceback" not in result.stderr


def test_importing_the_library_loads_nothing_heavy():
    code = "import aiotbrdma, sys; print({'click', 'rich', 'torch'} & sys.modules.keys())"
    assert run_python("-c", code).stdout == "set()\n"
