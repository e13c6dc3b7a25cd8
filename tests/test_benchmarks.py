"""The benchmarks judge speed. This only sees to it that they still run."""

import re

import pytest

from support.processes import TESTS, run_python


@pytest.mark.slow
def test_a_row_prints_its_table():
    options = ["--rounds", "1", "--seconds", "0.01", "--no-peers"]
    result = run_python("-m", "benchmarks", *options, "latency", cwd=TESTS)
    assert (result.returncode, result.stderr) == (0, "")
    times = re.findall(r"^\| \*\*aiotbrdma\*\* \w+, \w+ \| (\S+) ", result.stdout, re.MULTILINE)
    assert [float(microseconds) > 0 for microseconds in times] == [True] * 4
