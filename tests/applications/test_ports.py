"""`aiotbrdma expose` and `forward`, between network namespaces."""

import asyncio
import hashlib
import subprocess
import sys

import pytest

import aiotbrdma as rdma

from support import MIB, eventually, pattern
from support.processes import run_command
from support.relays import hosts_in_line

pytestmark = pytest.mark.one_loop

FAR = "10.77.0.2"
# In Mbit/s. A transfer stays slow until the test has done its harm.
SLOW, FAST = 10, 1000
FETCH = """
import hashlib, sys, urllib.request
try:
    print(hashlib.sha256(urllib.request.urlopen(sys.argv[1]).read()).hexdigest())
except ConnectionError as error:
    print("reset")
"""


async def line_of(process):
    return await asyncio.to_thread(process.stdout.readline)


async def serve_http(hosts, directory, port, address="127.0.0.1"):
    command = sys.executable, "-um", "http.server", port, "-b", address, "-d", directory
    assert "Serving" in await line_of(hosts.start(1, *command, stderr=subprocess.DEVNULL))


async def fetch(hosts, port):
    url = f"http://127.0.0.1:{port}/model"
    return (await hosts.output(0, "env", "no_proxy=*", sys.executable, "-c", FETCH, url)).strip()


@pytest.fixture
def two_hosts():
    with hosts_in_line(2, SLOW) as hosts:
        hosts.net.join(SLOW)
        yield hosts


@pytest.mark.slow
async def test_an_unchanged_program_gets_both_links_and_outlives_one(two_hosts, tmp_path):
    hosts, data = two_hosts, pattern(32 * MIB)
    (tmp_path / "model").write_bytes(data)
    await serve_http(hosts, tmp_path, 8000, "::1")
    expose = hosts.command(1, "expose", 8000, 8001)
    assert (await line_of(expose)).startswith("exposing 8000, 8001 on ")
    forward = hosts.command(0, "forward", f"{FAR}:8000", f"9001:{FAR}:8001", stderr=subprocess.PIPE)
    assert await line_of(forward) == (
        f"forwarding 127.0.0.1:8000 to {FAR}:8000, 127.0.0.1:9001 to {FAR}:8001\n"
    )

    fetching = asyncio.create_task(fetch(hosts, 8000))
    await eventually(lambda: all(link.bytes_sent(1) > MIB for link in hosts.links))
    hosts.links[0].cut()
    hosts.links[1].shape(FAST)
    assert await fetching == hashlib.sha256(data).hexdigest()
    hosts.links[0].mend()
    hosts.links[1].shape(SLOW)

    assert "reset" in await fetch(hosts, 9001)
    assert any("does the program there listen at 127.0.0.1:8001?" in s for s in forward.stderr)

    # A transfer that loses `expose` fails, and the next finds the new one.
    before = hosts.links[1].bytes_sent(1)
    fetching = asyncio.create_task(fetch(hosts, 8000))
    await eventually(lambda: hosts.links[1].bytes_sent(1) > before + MIB // 4)
    expose.kill()
    hosts.links[1].shape(FAST)
    assert await fetching == "reset"
    assert "exposing" in await line_of(hosts.command(1, "expose", 8000))
    assert await fetch(hosts, 8000) == hashlib.sha256(data).hexdigest()


async def ask_for(ports):
    """As a `forward` that does not check first."""
    refusals = []
    async with rdma.Endpoint() as ep, ep.connect(f"{FAR}:7472") as conn:
        for port in ports:
            try:
                await conn.call("connect", port.encode())
            except rdma.CallError as error:
                refusals.append("exposes only 8000" in str(error))
    return refusals


async def test_only_exposed_ports_are_reached_and_only_with_the_secret(two_hosts, tmp_path):
    hosts = two_hosts
    for port in (8000, 8001):
        await serve_http(hosts, tmp_path, port)
    await line_of(hosts.command(1, "expose", 8000))
    forward = sys.executable, "-Pm", "aiotbrdma", "forward"
    assert "exposes only 8000" in await hosts.output(0, *forward, f"{FAR}:8001")
    ports = ["8001", "", "08000", "8000 ", "73536", f"{FAR}:8000"]
    assert await hosts.spawn(0, ask_for, ports).hear() == [True] * len(ports)

    other = "AIOTBRDMA_SECRET=not the secret of these two hosts"
    said = await hosts.output(0, "env", other, *forward, f"{FAR}:8000")
    assert "secret" in said
    assert "forwarding" not in said

    await line_of(hosts.command(0, "forward", f"{FAR}:8000"))
    assert "local port 8000 is in use" in await hosts.output(0, *forward, f"{FAR}:8000")
    listening = await hosts.output(0, "ss", "-Hltn", "sport = 8000")
    assert [line.split()[3] for line in listening.splitlines()] == ["127.0.0.1:8000"]


@pytest.mark.parametrize("route", ["b", "8000:9000", "b:0", "70000:b:80", "fe80::1:80", "b:http"])
def test_a_route_that_is_mistyped_is_refused(route):
    result = run_command("forward", route)
    assert result.returncode == 2
    assert repr(route) in result.stderr
