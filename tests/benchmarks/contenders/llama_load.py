"""llama.cpp loads a model onto its RPC server and makes one token: on TCP, or under `run`."""

import subprocess
import time

from benchmarks.contenders import wait_for_the_end

from support.llama_cpp import complete, rpc_server
from support.processes import start, tell
from support.verbs_programs import under_run

NEEDS_VARIABLE = "AIOTBRDMA_TEST_INFERENCE"


def _command(job, words):
    return under_run(*words) if job["under_run"] else words


def serve(job):
    with start(*_command(job, rpc_server(job["port"])), stdout=subprocess.DEVNULL):
        time.sleep(1.5)
        tell(job["port"])
        wait_for_the_end()


def run(job, port):
    """The time includes starting the command."""
    tell("warm")
    began = time.monotonic()
    subprocess.run(
        _command(job, complete(1, job["hosts"][0], port)), capture_output=True, check=True
    )
    tell({"seconds": time.monotonic() - began})
