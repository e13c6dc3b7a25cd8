"""Groups, torch and verbs programs, on hosts that are cabled in rings and lines."""

import asyncio
import contextlib
import itertools
import os
import random
import re
import signal
import subprocess
import time
from datetime import timedelta

import numpy as np
import pytest

import aiotbrdma as rdma

from support import KIB, MIB, pattern
from support.native import need
from support.processes import tell
from support.relays import harm_each_in_turn, hosts_in_line, hosts_on_streams
from support.torch_ranks import needs_torch
from support.verbs_programs import library, under_run  # noqa: F401

pytestmark = pytest.mark.one_loop


async def sum_until_told(rank, size, stop_file):
    """Returns the steps, or why one failed."""
    async with rdma.Endpoint(peer_timeout=5) as endpoint:
        group = await rdma.Group.join(endpoint, rank=rank, size=size, rendezvous="10.77.0.1:7470")
        step = -1
        while True:
            step += 1
            numbers = np.full(32 * KIB, float(rank + step))
            numbers[0] = os.path.exists(stop_file)
            try:
                await group.all_reduce(numbers)
            except rdma.PeerLostError as error:
                return str(error)
            assert (numbers[1:] == sum(range(size)) + size * step).all()
            if not step:
                tell("running")
            if numbers[0]:
                await group.close()
                return step
            await asyncio.sleep(0.01)


async def hear_all(processes):
    return [await process.hear() for process in processes]


@pytest.mark.slow
async def test_a_group_goes_on_through_the_loss_of_each_cable_and_each_relay(tmp_path):
    with hosts_in_line(4, ring=True) as ring:
        await ring.start_relays()
        ranks = [ring.spawn(at, sum_until_told, at, 4, f"{tmp_path}/stop") for at in range(4)]
        assert await hear_all(ranks) == ["running"] * 4
        await harm_each_in_turn(ring)
        (tmp_path / "stop").touch()
        assert min(await hear_all(ranks)) > 20


@pytest.mark.slow
async def test_a_group_joins_with_a_cable_out_and_names_the_link_when_a_second_goes(tmp_path):
    with hosts_in_line(4, ring=True) as ring:
        ring.links[0].cut()
        await ring.start_relays()
        ranks = [ring.spawn(at, sum_until_told, at, 4, f"{tmp_path}/stop") for at in range(4)]
        assert await hear_all(ranks) == ["running"] * 4
        ring.links[2].cut()
        for error in await hear_all(ranks):
            assert re.match(r"rank . cannot be reached: .*between box[23] and box[23]", error), (
                error
            )


async def sum_and_count(rank, size, rendezvous):
    """Returns what this rank sent to each other one."""
    async with rdma.Endpoint() as endpoint:
        group = await rdma.Group.join(endpoint, rank=rank, size=size, rendezvous=rendezvous)
        for count in [8] * 200 + [MIB]:
            await group.all_reduce(numbers := np.full(count, rank, np.float32))
            assert (numbers == sum(range(size))).all()
        others = [other for other in range(size) if other != rank]
        sent = {to: sum(rail.bytes_sent for rail in group.connection(to).rails) for to in others}
        await group.close()
    return sent


@pytest.mark.slow
@pytest.mark.parametrize("places", [[0, 2, 1, 3], [0, 2, 1, 3, 0, 2]], ids=str)
async def test_collectives_pass_between_neighbours_whatever_the_order_of_the_ranks(places):
    with hosts_in_line(4, ring=True, bare=True) as ring:
        await ring.start_relays()
        await ring.until_routed()
        job = len(places), "box0:7470"
        ranks = [ring.spawn(at, sum_and_count, rank, *job) for rank, at in enumerate(places)]
        for at, sent in zip(places, await hear_all(ranks), strict=True):
            used = [places[int(to)] for to, nbytes in sent.items() if nbytes > 4 * KIB]
            assert len(used) == 2
            assert (at + 2) % 4 not in used


async def join_or_say_why(rank, rendezvous):
    try:
        return bool(await sum_and_count(rank, 3, rendezvous))
    except rdma.ConnectError as error:
        return str(error)


@pytest.mark.slow
async def test_a_triangle_with_no_relay_works_or_says_what_is_missing():
    with hosts_in_line(3, ring=True) as ring:
        places = ["10.77.0.1:7470", "10.77.0.1:7470", "10.77.2.2:7470"]
        ranks = [ring.spawn(at, join_or_say_why, at, place) for at, place in enumerate(places)]
        assert await hear_all(ranks) == [True] * 3
        error = await ring.spawn(2, join_or_say_why, 2, places[0]).hear()
        assert "no route to rank 0 at 10.77.0.1; run `aiotbrdma relay`" in error


def train_on_a_mesh(rank, store, stop_file):
    """Four ranks as 2 x 2. Returns the bytes that this one reduced."""
    import torch
    import torch.distributed as dist
    from torch.distributed.device_mesh import init_device_mesh

    torch.set_num_threads(1)
    dist.init_process_group("aiotbrdma", store, timedelta(seconds=120), 4, rank)
    mesh = init_device_mesh("cpu", (2, 2))
    step = -1
    while True:
        step += 1
        numbers = torch.full((MIB // 4,), float(rank + step))
        numbers[0] = os.path.exists(stop_file)
        for dimension in range(2):
            dist.all_reduce(numbers, group=mesh.get_group(dimension))
        assert (numbers[1:] == 6 + 4 * step).all()
        if not step:
            tell("running")
        if numbers[0]:
            dist.destroy_process_group()
            return 2 * MIB * step


@needs_torch
@pytest.mark.slow
@pytest.mark.timeout(300)
@pytest.mark.parametrize("has_ethernet", [True, False])
async def test_a_torch_mesh_uses_the_cables_and_survives(tmp_path, has_ethernet):
    with hosts_in_line(4, ring=True) as ring:
        on_switch = ring.net.add_switch(20) if has_ethernet else None
        await ring.start_relays()
        store = f"tcp://{(on_switch or ring.addresses)[0]}:29500"
        ranks = [ring.spawn(at, train_on_a_mesh, at, store, f"{tmp_path}/stop") for at in range(4)]
        assert await hear_all(ranks) == ["running"] * 4
        if has_ethernet:
            before = ring.net.bytes_on_switch()
            await asyncio.sleep(5)
        else:
            await harm_each_in_turn(ring)
        (tmp_path / "stop").touch()
        reduced = sum(await hear_all(ranks))
        assert reduced > 50 * MIB
        if has_ethernet:
            assert ring.net.bytes_on_switch() - before < reduced / 100


def start_verbs(hosts, at, *command):
    need(command[0])
    return hosts.start(at, *under_run(*command), stderr=subprocess.STDOUT)


async def until_verbs_client_works(hosts, at, *command):
    """Its server takes a moment to listen."""
    for _ in range(20):
        client = start_verbs(hosts, at, *command)
        output = (await asyncio.to_thread(client.communicate))[0]
        if not client.returncode:
            break
    assert not client.returncode, output
    return output


@pytest.mark.slow
async def test_rdma_cm_reaches_an_address_that_has_no_route_through_firewalls():
    with hosts_in_line(3) as line:
        for at in range(3):
            line.close_firewall(at)
        await line.start_relays()
        start_verbs(line, 2, "rping", "-s", "-C", 3, "-V")
        command = "rping", "-c", "-a", "10.77.1.2", "-C", 3, "-V", "-v"
        assert (await until_verbs_client_works(line, 0, *command)).count("ping data") == 3


@needs_torch
@pytest.mark.slow
@pytest.mark.timeout(300)
async def test_torch_cp_and_perftest_share_two_streams(tmp_path):
    (tmp_path / "served").mkdir()
    (tmp_path / "served" / "model").write_bytes(pattern(64 * MIB))
    with hosts_on_streams(tmp_path) as hosts:
        hosts.links[0].shape(200)
        await hosts.start_relays()
        job = "tcp://10.77.0.1:29500", f"{tmp_path}/stop"
        ranks = [hosts.spawn(rank // 2, train_on_a_mesh, rank, *job) for rank in range(4)]
        hosts.command(1, "serve", tmp_path / "served")
        perftest = "ib_write_bw", "-F", "-n", 2000, "-s", 64 * KIB
        start_verbs(hosts, 1, *perftest)
        assert await hear_all(ranks) == ["running"] * 4
        copy = hosts.command(0, "cp", "box1:model", tmp_path)
        await until_verbs_client_works(hosts, 0, *perftest, "10.77.0.2")
        assert await copy.exit_status() == 0
        assert (tmp_path / "model").read_bytes() == pattern(64 * MIB).tobytes()
        assert sum(stream.counts().frames for stream in hosts.streams) > 64 * MIB / 4096
        for rank in ranks:
            assert rank.poll() is None
            rank.kill()
        await asyncio.sleep(1.5)
        assert [stream.counts().opens for stream in hosts.streams] == [2, 2]


# ---- Exactly once, whatever happens ----


async def count_and_talk(at, size, stop_file):
    """Adds to every other host's counter, and sends it numbered messages. Checks what arrives."""
    counters, sent = np.zeros(size, np.int64), {}

    async def speak(to, connection):
        remote = await connection.region("counters", timeout=None)
        for number in itertools.count():
            if os.path.exists(stop_file):
                break
            assert await remote[at : at + 1].fetch_add(1) == number
            await connection.send(
                number.to_bytes(8) + bytes(pattern(number * 7919 % 300_000, number))
            )
        await connection.send(b"")
        sent[to] = number

    async def listen(to, connection):
        number = 0
        while message := await connection.recv():
            assert message == number.to_bytes(8) + bytes(pattern(number * 7919 % 300_000, number))
            number += 1
        assert counters[to] == number

    async with rdma.Endpoint(peer_timeout=120) as endpoint:
        endpoint.register(counters, "counters", access="a")
        group = await rdma.Group.join(endpoint, rank=at, size=size, rendezvous="box0:7470")
        tell("running")
        others = [(to, group.connection(to)) for to in range(size) if to != at]
        await asyncio.gather(*(work(*other) for other in others for work in (speak, listen)))
        await group.barrier()
        await group.close()
    return min(sent.values())


@pytest.mark.slow
@pytest.mark.timeout(600)
async def test_random_cuts_relay_kills_and_stopped_programs_lose_and_repeat_nothing(tmp_path):
    chance, faults = random.Random(17), 0
    with hosts_in_line(4, 200, ring=True) as ring:
        await ring.start_relays()
        programs = [ring.spawn(at, count_and_talk, at, 4, f"{tmp_path}/stop") for at in range(4)]
        assert await hear_all(programs) == ["running"] * 4

        @contextlib.asynccontextmanager
        async def fault(kind, at):
            program, link = programs[at], ring.links[at]
            harm, mend = [
                (link.cut, link.mend),
                (link.silence, link.mend),
                (lambda: ring.kill_relay(at), None),
                (
                    lambda: program.send_signal(signal.SIGSTOP),
                    lambda: program.send_signal(signal.SIGCONT),
                ),
            ][kind]
            harm()
            yield
            if mend:
                mend()
            else:
                await ring.start_relays(at)

        end = time.monotonic() + float(os.environ.get("AIOTBRDMA_SOAK_SECONDS", 15))
        while time.monotonic() < end:
            async with contextlib.AsyncExitStack() as stack:
                for harm in chance.sample(
                    [*itertools.product(range(4), range(4))], chance.randint(1, 3)
                ):
                    await stack.enter_async_context(fault(*harm))
                    await asyncio.sleep(chance.random() * chance.choice([0.1, 1, 3]))
                    faults += 1
            await asyncio.sleep(chance.random())
        (tmp_path / "stop").touch()
        fewest = min(await hear_all(programs))
    print(f"{faults} faults; the slowest pair made {fewest} additions and messages")
    assert fewest > 10
