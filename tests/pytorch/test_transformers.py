"""Hugging Face's programs, unchanged, between two hosts with four rails."""

import asyncio
import contextlib
import json
import sys

import pytest

from support import MIB
from support.processes import ROOT, TESTS, run_python, start
from support.torch_ranks import fetch_model, needs_torch
from support.verbs_programs import under_run, until_each_carries

pytestmark = [needs_torch, pytest.mark.slow, pytest.mark.one_loop, pytest.mark.timeout(400)]


@contextlib.contextmanager
def job(hosts, *arguments, replaces_gloo):
    """With the variables that torchrun sets."""
    command = [sys.executable, "-P", *arguments]
    command = under_run(*command, options=["--replace-gloo"]) if replaces_gloo else command
    env = {"MASTER_ADDR": "10.77.0.1", "MASTER_PORT": "29500", "WORLD_SIZE": "2", "LOCAL_RANK": "0"}
    env |= {"LOCAL_WORLD_SIZE": "1", "GLOO_SOCKET_IFNAME": "rail0", "OMP_NUM_THREADS": "1"}
    env |= {"HF_HUB_OFFLINE": "1"}
    with contextlib.ExitStack() as stack:
        yield [
            stack.enter_context(start(*command, namespace=host, env=env | {"RANK": str(rank)}))
            for rank, host in enumerate(hosts.hosts)
        ]


async def output_of(ranks):
    outputs = await asyncio.gather(*(asyncio.to_thread(rank.communicate) for rank in ranks))
    assert [rank.returncode for rank in ranks] == [0, 0]
    return outputs[0][0].splitlines()


async def test_trainer_gives_gloos_losses_through_a_cut_and_resumes(hosts, tmp_path):
    hosts.join(500, 500, 500, 500)
    script = TESTS / "pytorch" / "trainer_script.py"
    with job(hosts, script, tmp_path / "gloo", replaces_gloo=False) as ranks:
        expected = json.loads((await output_of(ranks))[-1])
    assert expected[-1] < expected[0]
    with job(hosts, script, tmp_path, replaces_gloo=True) as ranks:
        await until_each_carries(hosts.links, 5 * MIB)
        hosts.links[2].cut()
        await until_each_carries([hosts.links[1], hosts.links[3]], 5 * MIB)
        assert json.loads((await output_of(ranks))[-1]) == expected
    with job(
        hosts, script, tmp_path / "more", tmp_path / "checkpoint-8", replaces_gloo=True
    ) as ranks:
        assert json.loads((await output_of(ranks))[-1]) == expected


async def test_tensor_parallel_generation_gives_the_tokens_of_one_process(hosts):
    hosts.join(2000, 2000, 2000, 2000)
    example = [ROOT / "examples" / "generate_tp.py", "--tokens", "24"]
    fetch_model()
    options = {"namespace": hosts.hosts[0], "env": {"HF_HUB_OFFLINE": "1"}, "seconds": 300}
    *alone, _ = run_python(*example, "--ranks", "1", **options).stdout.splitlines()
    assert len(" ".join(alone).split()) > 15
    with job(hosts, *example, replaces_gloo=False) as ranks:
        *together, _ = await output_of(ranks)
    assert together == alone
    assert hosts.links[0].bytes_sent() + hosts.links[1].bytes_sent() > MIB / 4
