"""Running a function of a test module in a process of its own."""

import asyncio
import contextlib
import inspect
import json
import os
import subprocess
import sys
from pathlib import Path

TESTS = Path(__file__).parent.parent
ROOT = TESTS.parent
_RUNNER = """
import inspect, json, runpy, sys, aiotbrdma
outcome = runpy.run_path(sys.argv[1])[sys.argv[2]](*json.loads(sys.argv[3]))
if inspect.iscoroutine(outcome):
    outcome = aiotbrdma.run(outcome)
if outcome is not None:
    print(json.dumps(outcome), flush=True)
"""


def tell(value):
    """For the child: what `Process.hear` returns."""
    print(json.dumps(value), flush=True)


class Process(subprocess.Popen):
    async def hear(self):
        line = await asyncio.to_thread(self.stdout.readline)
        assert line, f"the process exited with status {self.wait()}"
        return json.loads(line)

    async def exit_status(self, seconds=60):
        return await asyncio.to_thread(self.wait, seconds)


@contextlib.contextmanager
def start(*command, namespace=None, env=None, **options):
    prefix = ["ip", "netns", "exec", namespace] if namespace else []
    env = os.environ | {"PYTHONPATH": str(TESTS)} | (env or {})
    options = {"stdout": subprocess.PIPE, "text": True} | options
    with Process([*prefix, *map(str, command)], env=env, **options) as process:
        try:
            yield process
        finally:
            process.kill()


def python(*arguments, **options):
    return start(sys.executable, "-P", *arguments, **options)


def as_command(function, *arguments):
    """The arguments and the result travel as JSON."""
    call = inspect.getfile(function), function.__name__, json.dumps(arguments)
    return [sys.executable, "-P", "-c", _RUNNER, *call]


def spawn(function, *arguments, **options):
    return start(*as_command(function, *arguments), **options)


def run_python(*arguments, seconds=100, **options):
    with python(*arguments, stderr=subprocess.PIPE, **options) as process:
        output, errors = process.communicate(timeout=seconds)
    return subprocess.CompletedProcess(process.args, process.returncode, output, errors)


def run_command(*arguments, **options):
    return run_python("-m", "aiotbrdma", *arguments, **options)
