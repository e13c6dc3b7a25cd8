"""`aiotbrdma cp` to several hosts, and with no server."""

import asyncio
import os
import re
import subprocess
import sys

import psutil
import pytest
from files.trees import contents

from support import MIB, eventually, pattern
from support.processes import run_python
from support.relays import hosts_in_line, start_sshd
from support.torch_ranks import fetch_model, needs_torch

pytestmark = [pytest.mark.one_loop, pytest.mark.slow]

SIZE = 96 * MIB


def far_ends(home):
    found = psutil.process_iter(["cmdline", "cwd"])
    return [
        p for p in found if "_far_end" in str(p.info["cmdline"]) and str(home) in str(p.info["cwd"])
    ]


@pytest.fixture
async def ring(tmp_path):
    with hosts_in_line(4, 300, ring=True, bare=True) as hosts:
        await hosts.start_relays(stderr=subprocess.DEVNULL)
        await hosts.until_routed()
        shell = hosts.remote_shell(tmp_path)
        (model := tmp_path / "box0" / "model").mkdir()
        for number, nbytes in enumerate([SIZE // 3, SIZE // 3 * 2, *range(0, 60_000, 100)]):
            (model / str(number)).write_bytes(pattern(nbytes, number))

        def cp(*words, at=0):
            home = tmp_path / f"box{at}"
            return hosts.command(
                at, "cp", "--rsh", shell, *words, cwd=home, stderr=subprocess.STDOUT
            )

        def has_it(at):
            return contents(tmp_path / f"box{at}") == contents(tmp_path / "box0")

        hosts.cp, hosts.has_it = cp, has_it
        yield hosts
        await eventually(lambda: not far_ends(tmp_path))


def left_the_source(ring):
    return ring.links[0].bytes_sent(0) + ring.links[3].bytes_sent(1)


async def outcome(process):
    return (await asyncio.to_thread(process.communicate))[0], process.returncode


async def until_halfway(ring):
    before = left_the_source(ring)
    while left_the_source(ring) - before < SIZE / 3:
        await asyncio.sleep(0.02)


async def test_each_byte_leaves_the_source_once_and_both_ways_round(ring, tmp_path):
    """One of the hosts serves, and the others are started."""
    assert "serving" in ring.command(2, "serve", tmp_path / "box2", "--writable").stdout.readline()
    nbytes = sum(map(len, contents(tmp_path / "box0").values()))
    before = ring.links[0].bytes_sent(0), ring.links[3].bytes_sent(1)
    said, status = await outcome(ring.cp("model", "all:"))
    after = ring.links[0].bytes_sent(0), ring.links[3].bytes_sent(1)
    assert (status, [ring.has_it(at) for at in (1, 2, 3)]) == (0, [True] * 3), said
    assert all(0.45 < (b - a) / nbytes < 0.6 for a, b in zip(before, after, strict=True)), said
    assert re.findall(r"^(\w+): copied and verified 602 files", said, re.M) == [
        "box1",
        "box2",
        "box3",
    ]

    # Each host lacks something else.
    (tmp_path / "box1/model/0").unlink()
    (tmp_path / "box3/model/7").unlink()
    with open(tmp_path / "box2/model/1", "r+b") as file:
        file.write(b"damaged")
    before = left_the_source(ring)
    said, status = await outcome(ring.cp("model", "box3,box1,box2:"))
    assert (status, [ring.has_it(at) for at in (1, 2, 3)]) == (0, [True] * 3), said
    assert left_the_source(ring) - before < SIZE / 2


async def test_it_ends_right_through_a_cut_cable(ring):
    copy = ring.cp("model", "all:")
    await until_halfway(ring)
    ring.links[1].cut()
    said, status = await outcome(copy)
    assert (status, [ring.has_it(at) for at in (1, 2, 3)]) == (0, [True] * 3), said


@pytest.mark.parametrize("harm", ["kill", "suspend"])
async def test_the_others_finish_without_a_host_which_then_resumes(ring, tmp_path, harm):
    ring.environments[0]["AIOTBRDMA_PEER_TIMEOUT"] = "60"
    copy = ring.cp("model", "all:")
    await until_halfway(ring)
    (victim,) = far_ends(tmp_path / "box1")
    getattr(victim, harm)()
    await eventually(lambda: all((tmp_path / f"box{at}/model").exists() for at in (2, 3)), 30)
    if harm == "suspend":
        victim.kill()
    said, status = await outcome(copy)
    assert (status, [ring.has_it(at) for at in (1, 2, 3)]) == (1, [False, True, True]), said
    assert said.endswith("not whole on box1\n")
    said, status = await outcome(ring.cp("model", "all:"))
    assert (status, ring.has_it(1)) == (0, True)
    assert 8 < float(re.search(r"box1: .* (\S+) MiB had arrived before", said)[1]) < 96


# The command, with a disk that stores 2 MB a second for as long as the file ../slow exists.
ON_A_SLOW_DISK = """
import os, threading, time
from aiotbrdma._cli import main

def slowly(fd, data, offset, pwrite=os.pwrite, turn=threading.Lock()):
    with turn:
        if os.path.exists("../slow"):
            time.sleep(len(data) / 2e6)
    return pwrite(fd, data, offset)

os.pwrite = slowly
main()
"""


async def until_whole(tmp_path, *hosts):
    """Returns how much of the copy each of the other hosts has by then."""
    await eventually(lambda: all((tmp_path / f"box{at}/model").exists() for at in hosts), 90)
    others = (tmp_path / f"box{at}" for at in {1, 2, 3} - set(hosts))
    return [sum(path.stat().st_blocks * 512 for path in home.rglob("*")) / SIZE for home in others]


async def test_a_host_between_two_slow_disks_does_not_wait_for_them(ring, tmp_path):
    (tmp_path / "slow").touch()
    serve = sys.executable, "-c", ON_A_SLOW_DISK, "serve", ".", "--writable"
    for server in [ring.start(at, *serve, cwd=tmp_path / f"box{at}") for at in (1, 3)]:
        assert "serving" in server.stdout.readline()
    copy = ring.cp("model", "all:")
    assert max(await until_whole(tmp_path, 2)) < 0.5
    (tmp_path / "slow").unlink()
    said, status = await outcome(copy)
    assert (status, [ring.has_it(at) for at in (1, 2, 3)]) == (0, [True] * 3), said


async def test_a_host_with_slow_cables_holds_up_no_other(ring, tmp_path):
    for link in ring.links[:2]:
        link.shape(8)
    copy = ring.cp("model", "all:")
    assert max(await until_whole(tmp_path, 2, 3)) < 0.5
    for link in ring.links[:2]:
        link.shape(1000)
    said, status = await outcome(copy)
    assert (status, [ring.has_it(at) for at in (1, 2, 3)]) == (0, [True] * 3), said


async def test_a_repeated_copy_does_not_nest_where_it_was_whole(ring, tmp_path):
    (tmp_path / "box0/model").rename(tmp_path / "box0/first")
    for hosts in ("box1,box2", "all"):
        assert (await outcome(ring.cp("first", f"{hosts}:model")))[1] == 0
    (tmp_path / "box0/first").rename(tmp_path / "box0/model")
    assert [ring.has_it(at) for at in (1, 2, 3)] == [True] * 3
    (tmp_path / "box0/other").mkdir()
    (tmp_path / "box0/other/3").write_bytes(bytes(7))
    assert (await outcome(ring.cp("other", "all:model")))[1] == 0
    assert (tmp_path / "box2/model/other/3").exists()


async def test_a_full_disk_and_an_unknown_host_are_named(ring, tmp_path, small_disk):
    small_disk(tmp_path / "box2", 20)
    said, status = await outcome(ring.cp("model", "box1,box2,box3,box8,me@box9:"))
    assert (status, ring.has_it(1), ring.has_it(3)) == (1, True, True), said
    assert re.search(r"^box2: .*too full", said, re.M)
    assert re.search(r"^box8: the relays know no host box8, only box0, ", said, re.M)
    assert said.endswith("not whole on box2, box8, me@box9\n")


async def test_a_copy_between_other_hosts_passes_by_the_one_that_asks(ring, tmp_path):
    before = ring.links[1].bytes_sent(0) + ring.links[2].bytes_sent(1)
    said, status = await outcome(ring.cp("box0:~/mod*", "box1:", at=2))
    assert (status, ring.has_it(1)) == (0, True), said
    assert ring.links[1].bytes_sent(0) + ring.links[2].bytes_sent(1) - before < SIZE / 10
    said, status = await outcome(ring.cp("box1:model", "all:", at=2))
    assert (status, ring.has_it(2), ring.has_it(3)) == (0, True, True), said


async def test_real_ssh_starts_the_far_end_with_a_secret_of_its_own(tmp_path):
    with hosts_in_line(2) as hosts:
        ssh = start_sshd(hosts, tmp_path)
        (source := tmp_path / "a b").write_bytes(pattern(5 * MIB))
        there, back = tmp_path / "it's $there", tmp_path / "back"
        for ends in ((source, f"10.77.0.2:{there}"), (f"root@10.77.0.2:{there}", back)):
            assert await hosts.command(0, "cp", "--rsh", ssh, *ends).exit_status() == 0
        assert back.read_bytes() == source.read_bytes()
        assert not os.listdir(hosts.environments[1]["XDG_CONFIG_HOME"])
        assert not far_ends("")

        strict = f"{ssh} -o StrictHostKeyChecking=ask"
        words = "cp", "--rsh", strict, source, "root@10.77.0.2:"
        said, _ = await outcome(
            hosts.command(0, *words, stderr=subprocess.STDOUT, start_new_session=True)
        )
        assert re.search(r"no terminal .* host key .* run `ssh .* root@10.77.0.2` once", said), said


LOAD = """
from transformers import AutoConfig, AutoTokenizer
for kind in (AutoConfig, AutoTokenizer):
    kind.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
from huggingface_hub import hf_hub_download
print(hf_hub_download("HuggingFaceTB/SmolLM2-135M-Instruct", "model.safetensors"))
"""


@needs_torch
async def test_a_repositorys_name_fills_each_hosts_cache(tmp_path):
    fetch_model()
    with hosts_in_line(2, 0) as hosts:
        await hosts.start_relays()
        words = "cp", "--rsh", hosts.remote_shell(tmp_path), "HuggingFaceTB/SmolLM2-135M-Instruct"
        for destination in ("all:", "box1:."):
            assert await hosts.command(0, *words, destination).exit_status() == 0
    home = tmp_path / "box1"
    env = {"HF_HOME": f"{home}/.cache/huggingface", "HF_HUB_CACHE": "", "HF_HUB_OFFLINE": "1"}
    env["HF_HUB_CACHE"] = f"{env['HF_HOME']}/hub"
    result = run_python("-c", LOAD, env=env)
    assert result.stdout.startswith(str(home)), result.stderr
    with open(result.stdout.strip(), "rb") as weights:
        assert weights.read() == (home / "SmolLM2-135M-Instruct/model.safetensors").read_bytes()
