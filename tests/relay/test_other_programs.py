"""Unchanged programs that know only a host's address."""

import asyncio
import subprocess
import sys
from pathlib import Path

import pytest

from support.native import build, need
from support.processes import start
from support.relays import hosts_in_line, start_sshd
from support.torch_ranks import needs_torch
from support.verbs_programs import as_a_host, carried, library, under_run  # noqa: F401

pytestmark = [pytest.mark.one_loop, pytest.mark.slow]

TRAINING = """
import os, sys, time, torch, torch.distributed as dist
torch.set_num_threads(1)
dist.init_process_group(sys.argv[1])
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(256, 256))
optimizer, stop, steps = torch.optim.SGD(model.parameters(), 0.01), torch.zeros(1), 0
while not stop:
    optimizer.zero_grad()
    model(torch.randn(8, 256)).square().mean().backward()
    optimizer.step()
    steps += 1
    if steps % 20 == 0:
        print("step", steps, flush=True)
    stop += os.path.exists(sys.argv[2])
    dist.all_reduce(stop)
    time.sleep(0.01)
print("weights", model.module.weight.sum().item(), flush=True)
dist.destroy_process_group()
"""


@pytest.fixture
async def ring():
    with hosts_in_line(4, ring=True, bare=True) as hosts:
        await hosts.start_relays()
        await hosts.until_routed()
        yield hosts


def on_host(hosts, at, directory, *command):
    """With a name and a boot of its own, which tell programs that it is another machine."""
    line = *as_a_host(hosts.net.hosts[at], directory), *command
    return hosts.enter(start(*line, stderr=subprocess.STDOUT))


async def output_of(process):
    output = (await asyncio.to_thread(process.communicate))[0]
    assert process.returncode == 0, output
    return output


async def test_ssh_and_mpirun_reach_every_host(ring, tmp_path):
    need("mpirun")
    ssh = start_sshd(ring, tmp_path)
    far = on_host(ring, 0, tmp_path, *ssh.split(), ring.addresses[2], "hostname")
    assert await output_of(far) == f"{ring.net.hosts[2]}\n"

    options = ["--allow-run-as-root", "--bind-to", "none", "--mca", "plm_rsh_agent", ssh]
    options += ["-x", "AIOTBRDMA_SECRET"]
    places = ["--host", f"{ring.addresses[0]},{ring.addresses[2]}"]
    for job in (["--mca", "osc", "pt2pt", build("mpi_program")], under_run(build("mpi_program"))):
        before = carried(ring)
        await output_of(on_host(ring, 0, tmp_path, "mpirun", *options, *places, *job))
        assert carried(ring) - before > 1 << 20
    places = ["--host", ",".join(ring.addresses[at] for at in range(4))]
    names = await output_of(on_host(ring, 0, tmp_path, "mpirun", *options, *places, "hostname"))
    # mpirun warns when it loses a harmless race with its own child.
    assert sorted(line for line in names.splitlines() if line and "setpgid" not in line) == sorted(
        ring.net.hosts
    )


async def test_ib_write_bw_reaches_the_opposite_host_both_ways_round(ring):
    need("ib_write_bw")
    perftest = "ib_write_bw", "-F", "-n", 1000, "-s", 65536
    server = ring.start(2, *under_run(*perftest))
    while ":4853 " not in Path(f"/proc/{server.pid}/net/tcp").read_text():
        await asyncio.sleep(0.05)
    before = ring.links[0].bytes_sent(0), ring.links[3].bytes_sent(1)
    await output_of(ring.start(0, *under_run(*perftest, ring.addresses[2])))
    after = ring.links[0].bytes_sent(0), ring.links[3].bytes_sent(1)
    assert min(late - early for early, late in zip(before, after, strict=True)) > 20e6


async def train(hosts, places, backend, directory, links):
    """While each of the links is pulled in turn, and the last stays out."""
    (directory / "train.py").write_text(TRAINING)
    master = "--master-addr", hosts.addresses[places[0]], "--nnodes", len(places)
    jobs = [
        hosts.start(
            at,
            *("env", "GLOO_SOCKET_IFNAME=tbr0", sys.executable, "-m", "torch.distributed.run"),
            *(*master, "--node-rank", rank, directory / "train.py", backend, directory / "stop"),
        )
        for rank, at in enumerate(places)
    ]
    assert (await asyncio.to_thread(jobs[0].stdout.readline)).startswith("step")
    for link in links:
        link.cut()
        for _ in range(3):
            assert (await asyncio.to_thread(jobs[0].stdout.readline)).startswith("step")
        if link is not links[-1]:
            link.mend()
            while "==/==" in str(await hosts.until_drawn(0)):
                pass
    (directory / "stop").touch()
    (last,) = {(await output_of(job)).splitlines()[-1] for job in jobs}
    assert last.startswith("weights")


@needs_torch
@pytest.mark.timeout(300)
async def test_torchrun_trains_with_the_opposite_host_on_gloo(ring, tmp_path):
    await train(ring, [0, 2], "gloo", tmp_path, ring.links[:1])


@needs_torch
@pytest.mark.timeout(300)
async def test_torchrun_ends_normally_whichever_of_two_cables_is_pulled(tmp_path):
    with hosts_in_line(2, ring=True, bare=True) as pair:
        await pair.start_relays()
        await pair.until_routed()
        await train(pair, [0, 1], "aiotbrdma", tmp_path, pair.links)
