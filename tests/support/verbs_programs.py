"""Programs under `aiotbrdma run`, on one host and on two."""

import asyncio
import contextlib
import os
import re
import shlex
import subprocess
import sys
import uuid
from pathlib import Path

import psutil
import pytest

from aiotbrdma._run import launcher

from support import MIB, eventually
from support.native import build, need
from support.processes import run_command, start

SHM = ["--rail", "shm://any"]
SERVER = "10.77.0.2"
# A second host has its own name and boot, so that no library tries shared memory with it.
_AS_A_HOST = """
hostname "$1"; mount --bind "$2" /proc/sys/kernel/random/boot_id; shift 2; exec "$@"
"""


@pytest.fixture(autouse=True)
def library():
    if not launcher.MANAGER_LIBRARY.exists():
        pytest.skip("needs a build with the headers of libibverbs and librdmacm")


def under_run(*command, options=()):
    return [sys.executable, "-P", "-m", "aiotbrdma", "run", *options, "--", *map(str, command)]


def run(*command, options=SHM, **more):
    return run_command("run", *options, "--", *command, **more)


def launch(*command, options=SHM, **more):
    return start(*under_run(*command, options=options), **more)


def as_options(rails):
    return [word for rail in rails for word in ("--rail", rail)]


def as_a_host(namespace, directory):
    """What to put before a command."""
    boot = Path(directory, f"{namespace}.boot")
    if not boot.exists():
        boot.write_text(f"{uuid.uuid4()}\n")
    apart = ["unshare", "--uts", "--ipc", "sh", "-ec", _AS_A_HOST, "sh", namespace, str(boot)]
    return ["ip", "netns", "exec", namespace, *apart]


def _has_port(pid, port):
    """Of TCP, or of rdma_cm, which shows as UDP."""
    tables = [Path(f"/proc/{pid}/net/{kind}{v}") for kind in ("tcp", "udp") for v in ("", "6")]
    return any(re.search(rf"^ *\d+: \w+:{port:04X} ", t.read_text(), re.MULTILINE) for t in tables)


@contextlib.asynccontextmanager
async def server_and_client(
    hosts, command, options=((), ()), *, port=18515, client=None, directory=None, **more
):
    """The client's command is the server's and its address, unless it is given."""
    need(str(command[0]))

    def on_host(end, words):
        namespace = hosts.hosts[end]
        prefix = (
            as_a_host(namespace, directory) if directory else ["ip", "netns", "exec", namespace]
        )
        line = *prefix, *under_run(*words, options=options[end])
        return start(*line, **{"stderr": subprocess.STDOUT} | more)

    with on_host(1, command) as server:

        def listens():
            assert server.poll() is None, server.stdout.read()
            is_there = os.readlink(f"/proc/{server.pid}/ns/net") != os.readlink("/proc/self/ns/net")
            return is_there and _has_port(server.pid, port)

        await eventually(listens, 60)
        with on_host(0, client or [*command, SERVER]) as started:
            yield server, started


async def output_of_both(ends):
    outputs = [(await asyncio.to_thread(end.communicate))[0] for end in ends]
    assert [end.returncode for end in ends] == [0, 0], outputs
    complaints = ("aiotbrdma: cannot", "invalid data", "Traceback", " ERROR ", " WARN ")
    # NCCL says that of any device that is not on a PCI bus.
    said = re.sub(r"WARN Could not find real path.*", "", "".join(outputs))
    assert not any(words in said for words in complaints), outputs
    return outputs[1]


def carried(hosts):
    """The bytes that the kernel has sent on all links, both ways."""
    return sum(link.bytes_sent(end) for link in hosts.links for end in (0, 1))


async def until_each_carries(links, nbytes=20 * MIB):
    before = [link.bytes_sent() for link in links]
    await eventually(
        lambda: all(
            link.bytes_sent() - earlier > nbytes
            for link, earlier in zip(links, before, strict=True)
        ),
        60,
    )


# ---- NCCL and MPI ----


def nccl_libraries():
    """The files `libnccl.so.2` of NVIDIA's wheels, as a list like PATH."""
    return [path for path in os.environ.get("AIOTBRDMA_TEST_NCCL", "").split(":") if path]


def nccl_command(library, table, directory, role, work):
    symbols = subprocess.check_output(["nm", library], text=True)
    offset = re.search(rf"^(\w+) . {table}$", symbols, re.MULTILINE)[1]
    return [str(build("nccl_transport")), library, offset, str(directory), role, work]


@contextlib.contextmanager
def mpirun(namespaces, directory, *command, options=(), **more):
    """One rank on each host. The first runs mpirun, which reaches the second as ssh would."""
    need("mpirun")
    agent = Path(directory, "agent")
    far = shlex.join(as_a_host(namespaces[1], directory))
    agent.write_text(f'#!/bin/sh\nshift\nexec {far} sh -c "$*"\n')
    agent.chmod(0o755)
    meeting = ["--mca", "plm_rsh_agent", agent, "--mca", "oob_tcp_if_include", "rail0"]
    places = ["--host", f"localhost,{SERVER}", "--bind-to", "none", "--allow-run-as-root"]
    line = *as_a_host(namespaces[0], directory), "mpirun", *meeting, *places, *options, *command
    with start(*line, **more) as process:
        try:
            yield process
        finally:
            with contextlib.suppress(psutil.Error):
                for child in psutil.Process(process.pid).children(recursive=True):
                    child.kill()
