"""The commands of llama.cpp, from a directory that holds its build and a model."""

import os
from pathlib import Path

import pytest

from support.verbs_programs import SERVER

PORT = 50052


def installed():
    if not (directory := os.environ.get("AIOTBRDMA_TEST_INFERENCE")):
        pytest.skip("needs AIOTBRDMA_TEST_INFERENCE, which .ci/inference prepares")
    return Path(directory)


def rpc_server(port=PORT, host=SERVER):
    return [installed() / "llama/bin/ggml-rpc-server", "-H", host, "-p", str(port), "-t", "1"]


def complete(tokens, host=None, port=PORT):
    """With a host, all layers run there."""
    program, model = installed() / "llama/bin/llama-completion", installed() / "model.gguf"
    options = f"-n {tokens} -t 1 -c 256 -fa off --temp 0 --ignore-eos -no-cnv --no-warmup".split()
    remote = ["--rpc", f"{host}:{port}", "-ngl", "99"] if host else []
    return [program, "-m", model, "-p", "The history of the telegraph", *options, *remote]
