"""NIXL, Mooncake, llama.cpp and a current UCX, unchanged, between two hosts."""

import asyncio
import contextlib
import json
import re
import subprocess
import sys

import numpy as np
import pytest

from support import MIB, pattern
from support.llama_cpp import PORT, complete, installed, rpc_server
from support.processes import as_command, start, tell
from support.verbs_programs import (
    SERVER,
    as_a_host,
    library,  # noqa: F401
    output_of_both,
    server_and_client,
    under_run,
    until_each_carries,
)

pytestmark = [pytest.mark.one_loop, pytest.mark.slow, pytest.mark.inference]
NBYTES = 64 * MIB

# ---- Each engine writes the first half of an array to its peer, and reads the second from it ----


def nixl_engine(array, host):
    from nixl import nixl_agent

    agent = nixl_agent(host)
    agent.register_memory([(array.ctypes.data, array.nbytes, 0, "")], "DRAM")

    def move(how, peer, here, there):
        name = agent.add_remote_agent(bytes.fromhex(peer))
        ends = [agent.get_xfer_descs([(start, NBYTES, 0)], "DRAM") for start in (here, there)]
        transfer = agent.initialize_xfer(how.upper(), *ends, name)
        state = agent.transfer(transfer)
        while state == "PROC":
            state = agent.check_xfer_state(transfer)
        assert state == "DONE"

    return agent.get_agent_metadata().hex(), move


def mooncake_engine(array, host):
    from mooncake.engine import TransferEngine

    engine = TransferEngine()
    assert not engine.initialize(host, "P2PHANDSHAKE", "rdma", "")
    assert not engine.register_memory(array.ctypes.data, array.nbytes)

    def move(how, peer, here, there):
        assert not getattr(engine, f"transfer_sync_{how}")(peer, here, there, NBYTES)

    return f"{host}:{engine.get_rpc_port()}", move


def play(engine, host):
    sys.path.append(str(installed() / "python"))
    whole, own = pattern(2 * NBYTES), slice(NBYTES, None) if host == SERVER else slice(NBYTES)
    array = np.zeros_like(whole)
    array[own] = whole[own]
    name, move = globals()[f"{engine}_engine"](array, host)
    tell([name, array.ctypes.data])
    if peer := json.loads(input()):
        move("write", peer[0], array.ctypes.data, peer[1])
        move("read", peer[0], array.ctypes.data + NBYTES, peer[1] + NBYTES)
    tell(np.array_equal(array, whole))
    input()


async def hear(process):
    """These libraries print lines of their own."""
    while True:
        with contextlib.suppress(ValueError):
            return await process.hear()


@pytest.mark.parametrize("engine", ["nixl", "mooncake"])
async def test_a_transfer_engine_uses_every_rail_at_its_defaults(hosts, tmp_path, engine):
    installed()
    hosts.join(1000, 1000, 1000, 1000)
    with contextlib.ExitStack() as stack:
        client, server = (
            stack.enter_context(
                start(
                    *as_a_host(namespace, tmp_path),
                    *under_run(*as_command(play, engine, address)),
                    stdin=subprocess.PIPE,
                )
            )
            for namespace, address in zip(hosts.hosts, hosts.links[0].addresses, strict=True)
        )
        await hear(client)
        print(json.dumps(await hear(server)), file=client.stdin, flush=True)
        assert await hear(client) is True
        print("null", file=server.stdin, flush=True)
        assert await hear(server) is True
    shares = [link.bytes_sent(end) / NBYTES for end in (0, 1) for link in hosts.links]
    assert all(1 / 8 < share < 1 / 2 for share in shares), str(shares)


async def test_a_ucx_with_libraries_of_its_own(hosts, tmp_path):
    hosts.join(1000, 1000, 1000, 1000)
    program = installed() / "ucx" / "bin" / "ucx_perftest"
    client = f"{program} {SERVER} -n 200 -w 1 -t tag_bw -s {MIB}".split()
    more = {"port": 13337, "client": client, "directory": tmp_path}
    async with server_and_client(hosts, [program], **more) as ends:
        assert re.search(r"^Final: +200 ", await output_of_both(ends), re.MULTILINE)
    assert all(20 * MIB < link.bytes_sent() < 80 * MIB for link in hosts.links)


async def test_llama_cpp_gives_the_local_text_through_a_cut(hosts):
    hosts.join(500, 500, 500)
    local = subprocess.run(complete(64), capture_output=True, text=True, check=True).stdout
    assert len(local.split()) > 30
    async with server_and_client(
        hosts, rpc_server(), port=PORT, client=complete(64, SERVER), stderr=None
    ) as ends:
        await until_each_carries(hosts.links)
        # Not the first, which carries llama.cpp's own TCP connection.
        hosts.links[1].cut()
        await until_each_carries(hosts.links[::2])
        assert (await asyncio.to_thread(ends[1].communicate))[0] == local
