"""llama.cpp loads a model onto its RPC server and generates: on TCP, forwarded, or under `run`."""

import contextlib
import re
import subprocess
import time

from benchmarks.contenders import wait_for_the_end
from benchmarks.contenders.forwarded import exposed, forwarded

from support.llama_cpp import complete, rpc_server
from support.processes import start, tell
from support.verbs_programs import under_run

NEEDS_VARIABLE = "AIOTBRDMA_TEST_INFERENCE"


def _command(job, words):
    return under_run(*words) if job.get("under_run") else words


def serve(job):
    host = "127.0.0.1" if job.get("forwarded") else job["hosts"][0]
    with (
        start(*_command(job, rpc_server(job["port"], host)), stdout=subprocess.DEVNULL),
        exposed(job["port"]) if job.get("forwarded") else contextlib.nullcontext(),
    ):
        time.sleep(1.5)
        tell(job["port"])
        wait_for_the_end()


def run(job, port):
    if job.get("forwarded"):
        with forwarded(job, port):
            _time_completion(job, "127.0.0.1", port)
    else:
        _time_completion(job, job["hosts"][0], port)


def _time_completion(job, host, port):
    """The time includes starting the command."""
    tell("warm")
    began = time.monotonic()
    command = _command(job, complete(job.get("tokens", 1), host, port))
    log = subprocess.run(command, capture_output=True, check=True, text=True).stderr
    rate = re.search(r"\s\seval time.*?(\S+) tokens per second", log)[1]
    tell({"seconds": time.monotonic() - began, "tokens_a_second": float(rate)})
