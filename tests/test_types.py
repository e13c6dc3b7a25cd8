"""What mypy makes of the manual's programs, of other right ones, and of mistakes."""

import importlib.util
import re

import pytest
from test_docs import programs

from support.processes import ROOT, run_python

# The manual's functions have no annotations, and are checked all the same.
OPTIONS = ["--strict", "--check-untyped-defs", "--allow-untyped-defs", "--allow-untyped-calls"]
OPTIONS += ["--allow-incomplete-defs", "--ignore-missing-imports", "--follow-imports=silent"]
ERROR = re.compile(r"^(?P<file>\w+)\.py:(?P<line>\d+): error: (?P<text>.*)", re.MULTILINE)

PREAMBLE = """
import array, asyncio, mmap
from collections.abc import Coroutine
from typing import Any, assert_type

import numpy as np
import numpy.typing as npt

import aiotbrdma as rdma
from aiotbrdma import sync

ep: rdma.Endpoint
conn: rdma.Connection
remote: rdma.RemoteRegion
model: rdma.RemoteDict
blocking_ep: sync.Endpoint
blocking_conn: sync.Connection
blocking_remote: sync.RemoteRegion
blocking_model: sync.RemoteDict
numbers: npt.NDArray[np.float32]

class Exporter:
    def __dlpack__(self, *, stream: int | None = None) -> Any: ...

async def main(tasks: asyncio.TaskGroup) -> None:
"""

BUFFERS = ["numbers", "np.int64(1)", "b''", "bytearray()", "memoryview(b'')", "mmap.mmap(-1, 1)"]
BUFFERS += ["array.array('f')", "Exporter()"]
TAKING_A_BUFFER = """
    await conn.send({0})
    await conn.send([b"head", {0}])
    await conn.recv_into({0})
    await remote.write({0})
    await remote.accumulate({0}, rows=[0], op="max")
    await model.write({{"w": {0}}})
    ep.register({0}, access="war")
    blocking_conn.send(({0}, b"tail"))
    blocking_conn.start_send([{0}])
    blocking_remote.accumulate({0}, rows=range(2))
"""
RIGHT = """
    conn.attach(await conn.recv())
    blocking_conn.attach(blocking_conn.recv())
    chunks = [b"a", b"b"]
    await conn.send(chunks)
    assert_type(await remote.read(), npt.NDArray[Any])
    assert_type(await remote.read(numbers, rows=np.arange(2)), npt.NDArray[np.float32])
    assert_type(await remote.read(bytearray()), bytearray)
    assert_type(await model.read({"w": numbers}), dict[str, npt.NDArray[np.float32]])
    assert_type(blocking_remote.read(bytearray()), bytearray)
    assert_type(blocking_model.read(), dict[str, npt.NDArray[Any]])
    assert_type((await conn.notification()).region, rdma.Region)
    assert_type(blocking_conn.notification().region, sync.Region)
    notification: rdma.Notification = await conn.notification()

    remote.write(numbers)  # it has started, and need not be awaited
    future: asyncio.Future[None] = conn.send(b"")
    coroutine: Coroutine[Any, Any, int] = remote.fetch_add(1)
    assert_type(tasks.create_task(remote.read(bytearray())), asyncio.Task[bytearray])
    assert_type(tasks.create_task(model.write({})), asyncio.Task[None])
    asyncio.run_coroutine_threadsafe(conn.send(b""), asyncio.get_running_loop())
    await asyncio.gather(remote.write(numbers), conn.send(b""))
    await asyncio.wait([remote.write(numbers)])
"""
WITH_TORCH = """
    import torch

    tensor, state = torch.zeros(1), torch.nn.Linear(1, 1).state_dict()
    assert_type(await remote.read(tensor), torch.Tensor)
    ep.register_dict(state, "model", access="rw")
    await model.write(await model.read(state))
    await model.write(dict(torch.nn.Linear(1, 1).named_parameters()))
"""
MISTAKES = """
    await conn.send("text")
    await conn.send(["text"])
    await conn.send([1, 2])
    await conn.send(None)
    await conn.send({"w": numbers})
    await conn.recv_into([numbers])
    await remote.write([1, 2])
    await remote.write(1.5)
    await remote.read([0, 0])
    await remote.read(rows=[0])
    await remote.accumulate(numbers, op="add")
    await model.write(numbers)
    await model.write({"w": [1, 2]})
    await model.read({"w": "text"})
    conn.attach("weights")
    conn.recv()
    ep.register(numbers, access="read")
    ep.register({"w": numbers})
    ep.register_dict({"w": numbers}, "model", access="write")
    text: str = await remote.read(bytearray())
    blocking_conn.send("text")
    blocking_conn.start_send("text")
    blocking_remote.write([1, 2])
    blocking_remote.accumulate(numbers, op="add")
    blocking_ep.register(numbers, access="read")
    blocking_ep.register_dict({"w": numbers}, "model", access="write")
"""


def right_program():
    if importlib.util.find_spec("torch"):
        body, buffers = RIGHT + WITH_TORCH, [*BUFFERS, "tensor"]
    else:
        body, buffers = RIGHT, BUFFERS
    return PREAMBLE + body + "".join(map(TAKING_A_BUFFER.format, buffers))


@pytest.mark.slow
@pytest.mark.timeout(600)  # it reads all of torch
@pytest.mark.skipif(not importlib.util.find_spec("mypy"), reason="needs mypy, of the extra `lint`")
def test_mypy_passes_the_manual_and_rejects_each_mistake(tmp_path):
    sources = {re.sub(r"\W", "_", program.id): program.values[0] for program in programs()}
    sources |= {"right": right_program(), "mistakes": PREAMBLE + MISTAKES}
    for name, source in sources.items():
        (tmp_path / f"{name}.py").write_text(source, encoding="utf-8")
    files = [f"{name}.py" for name in sources]
    result = run_python(
        "-m", "mypy", *OPTIONS, *files, cwd=tmp_path, env={"MYPYPATH": str(ROOT)}, seconds=600
    )

    errors = list(ERROR.finditer(result.stdout))
    assert errors, result.stdout + result.stderr
    assert [error[0] for error in errors if error["file"] != "mistakes"] == []
    lines = sources["mistakes"].splitlines()
    rejected = {lines[int(error["line"]) - 1] for error in errors}
    assert rejected == set(MISTAKES.strip("\n").splitlines())
