"""NCCL, UCX, Open MPI and libfabric, unchanged, between two hosts."""

import asyncio
import contextlib
import re
import subprocess

import pytest

from support import MIB
from support.native import build
from support.streams import stand_in
from support.verbs_programs import (
    SERVER,
    as_options,
    carried,
    launch,
    library,  # noqa: F401
    mpirun,
    nccl_command,
    nccl_libraries,
    output_of_both,
    server_and_client,
    under_run,
    until_each_carries,
)

pytestmark = [pytest.mark.one_loop, pytest.mark.slow]
ONLY_VERBS = {"UCX_TLS": "rc_verbs,ud_verbs,self"}

# ---- NCCL ----


@pytest.fixture(
    params=nccl_libraries() or [None],
    ids=lambda path: re.sub(r".*nccl/([^/]+)/nvidia/.*", r"\1", str(path)),
)
def nccl(request, hosts, tmp_path):
    if not request.param:
        pytest.skip("needs AIOTBRDMA_TEST_NCCL, a list of libnccl.so.2 files")

    @contextlib.asynccontextmanager
    async def start_both(options=((), ())):
        with contextlib.ExitStack() as stack:
            ends = [
                stack.enter_context(
                    launch(
                        *nccl_command(request.param, "ncclNetIb", tmp_path, role, "check"),
                        options=options[end],
                        namespace=hosts.hosts[end],
                        env={"NCCL_SOCKET_IFNAME": "rail0", "NCCL_DEBUG": "WARN"},
                        stdin=subprocess.PIPE,
                        stderr=subprocess.STDOUT,
                    )
                )
                for end, role in enumerate(["send", "receive"])
            ]
            yield ends[0]
            await output_of_both(ends)

    return start_both


async def finish_passes(sender, count):
    while count:
        line = await asyncio.to_thread(sender.stdout.readline)
        assert line, "the sender has ended"
        count -= bool(re.fullmatch(r"[\d.]+\n", line))


async def test_nccl_moves_single_and_grouped_receives_through_a_cut(hosts, nccl):
    hosts.join(1000, 1000, 1000)
    async with nccl() as sender:
        await finish_passes(sender, 1)
        await until_each_carries(hosts.links, 5 * MIB)
        hosts.links[1].cut()
        await until_each_carries(hosts.links[::2])


async def test_nccl_is_exact_on_a_damaged_stream(hosts, nccl):
    hosts.join(0)
    with stand_in(damage=300) as (stream,):
        rails = [[stream.client_url + "?peer_open=1"], [stream.server_url]]
        async with nccl([*map(as_options, rails)]) as sender:
            await finish_passes(sender, 2)
        assert stream.counts().damaged > 10


# ---- UCX ----


@pytest.mark.parametrize(
    ("test", "env"),
    [
        ("tag_lat -s 8", ONLY_VERBS),
        ("tag_bw -s 1048576", ONLY_VERBS),
        ("ucp_put_bw -s 65536", ONLY_VERBS),
        ("ucp_put_lat -s 8", ONLY_VERBS),
        ("ucp_get -s 100000", ONLY_VERBS),
        ("tag_bw -s 20000", {"UCX_TLS": "ud_verbs,self"}),
    ],
)
async def test_ucx_perftest(hosts, tmp_path, test, env):
    hosts.join(0, 0)
    client = ["ucx_perftest", SERVER, "-n", "200", "-w", "10", "-t", *test.split()]
    more = {"port": 13337, "client": client, "directory": tmp_path, "env": env}
    async with server_and_client(hosts, ["ucx_perftest"], **more) as ends:
        assert re.search(r"^Final: +200 ", await output_of_both(ends), re.MULTILINE)
    assert carried(hosts) > 200 * int(test.split()[-1])


async def test_ucx_chooses_the_device_by_itself(hosts, tmp_path):
    """Its own TCP would use two links at most."""
    hosts.join(1000, 1000, 1000, 1000)
    client = f"ucx_perftest {SERVER} -n 1000 -w 1 -t tag_bw -s {MIB}".split()
    more = {"port": 13337, "client": client, "directory": tmp_path}
    async with server_and_client(hosts, ["ucx_perftest"], **more) as ends:
        await output_of_both(ends)
    shares = [link.bytes_sent() / (1000 * MIB) for link in hosts.links]
    assert all(0.1 < share < 0.4 for share in shares), shares


# ---- Open MPI ----


@pytest.mark.parametrize(
    "options",
    [[], ["--mca", "pml", "ucx", "-x", f"UCX_TLS={ONLY_VERBS['UCX_TLS']}"]],
    ids=["no settings", "only verbs"],
)
async def test_open_mpi_runs_over_ucx(hosts, tmp_path, options):
    hosts.join(1000, 1000, 1000)
    command = under_run(build("mpi_program"), "0.01")
    command.insert(command.index("aiotbrdma") + 1, "-v")
    with mpirun(hosts.hosts, tmp_path, *command, options=options, stderr=subprocess.STDOUT) as job:
        output = (await asyncio.to_thread(job.communicate))[0]
    assert job.returncode == 0, output
    assert not re.search("never|WARN|ERROR|cannot", output), output
    # Only the 128 MiB of the stream show the shares: the rest has gone before any rate is known.
    sent = [link.bytes_sent() for link in hosts.links]
    assert min(sent) > sum(sent) / 6 > 20 * MIB, sent


# ---- libfabric ----


@pytest.mark.parametrize("kind", ["msg", "rdm"])
async def test_fi_pingpong(hosts, kind):
    hosts.join(0, 0)
    command = ["fi_pingpong", "-p", "verbs", "-e", kind, "-c", "-I", "10"]
    async with server_and_client(hosts, command, port=47592) as ends:
        assert re.search(r"^1m +10 +=10 ", await output_of_both(ends), re.MULTILINE)
    assert carried(hosts) > 2 * 10 * MIB
