"""Choosing the backend, replacing gloo, and meeting."""

import contextlib
import re
import subprocess
import sys
from datetime import timedelta

import pytest

from support import network
from support.processes import run_command, run_python, spawn, tell
from support.torch_ranks import needs_torch, on_ranks, without_gloos_lines

pytestmark = needs_torch
REPLACING = {"AIOTBRDMA_REPLACE_GLOO": "1"}

# ---- Choosing ----

ALONE = """
import sys, torch.distributed as dist
dist.init_process_group("cpu:gloo", store=dist.HashStore(), rank=0, world_size=1)
print(dist.group.WORLD.name(), type(dist.group.WORLD).__module__, "aiotbrdma" in sys.modules)
"""


def test_importing_torch_and_using_gloo_needs_nothing_of_ours():
    result = run_python("-c", ALONE, env={"GLOO_SOCKET_IFNAME": "lo"})
    expected = "gloo torch.distributed.distributed_c10d False\n"
    assert without_gloos_lines(result.stdout) == expected, result.stderr


@pytest.mark.slow
def test_a_plugin_that_cannot_register_does_not_break_the_import():
    script = "import sys, _aiotbrdma_torch as p; p.register = None; import torch; print('imported')"
    assert run_python("-c", script).stdout == "imported\n"


def describe_groups(torch, dist, rank, backends):
    found = []
    for backend in backends:
        group = dist.new_group([1, 2], backend=backend)
        if rank:
            dist.all_reduce(total := torch.tensor([rank]), group=group)
            assert total == 3
            is_ours = type(group).__module__.startswith("aiotbrdma")
            found.append([dist.get_backend(group), group.name(), is_ours])
    return found


@pytest.mark.parametrize("world", ["gloo", "aiotbrdma"])
@pytest.mark.slow
def test_groups_of_both_kinds_live_under_either_world(world):
    backends = ["gloo", "aiotbrdma", "cpu:aiotbrdma", "cpu:aiotbrdma,cuda:gloo"]
    assert on_ranks(describe_groups, 3, backends, backend=world)[1] == [
        ["gloo", "gloo", False],
        ["aiotbrdma", "aiotbrdma", True],
        ["cpu:aiotbrdma", "aiotbrdma", True],
        ["cpu:aiotbrdma,cuda:gloo", "aiotbrdma", True],
    ]


@pytest.mark.parametrize("world", ["gloo", None])
@pytest.mark.slow
def test_a_replaced_group_keeps_the_name_that_was_asked_for(world):
    backends = [None, "gloo", "cpu:gloo"]
    working = on_ranks(describe_groups, 3, backends, backend=world, env=REPLACING)[1]
    assert working == [[name, "gloo", True] for name in (world or "undefined", "gloo", "cpu:gloo")]


def split_in_two(torch, dist, rank):
    half = dist.split_group(split_ranks=[[0, 2], [1, 3]])
    dist.all_reduce(total := torch.tensor([rank]), group=half)
    for wrong in ([], [[0, 1], [1]], [[4]]):
        with pytest.raises(ValueError, match="distinct ranks below 4"):
            dist.split_group(split_ranks=wrong)
    first = dist.split_group(half, split_ranks=[[0]])
    return [int(total), dist.get_process_group_ranks(half), first and first.size()]


@pytest.mark.slow
def test_a_group_can_be_split():
    assert on_ranks(split_in_two, 4) == [
        [2, [0, 2], 1],
        [4, [1, 3], 1],
        [2, [0, 2], None],
        [4, [1, 3], None],
    ]


@pytest.mark.slow
def test_run_says_if_nothing_was_replaced():
    result = run_command("run", "--replace-gloo", "--", sys.executable, "-c", ALONE)
    assert (result.stdout, result.stderr) == ("gloo aiotbrdma.torch._process_group True\n", "")
    assert "no process group ran" in run_command("run", "--replace-gloo", "--", "true").stderr


# ---- Meeting ----


def meet(rank, size, how, place):
    import torch
    import torch.distributed as dist

    options = {"rank": rank, "world_size": size, "timeout": timedelta(seconds=60)}
    if how == "store":
        options["store"] = dist.TCPStore(place, 29500, is_master=rank == size - 1)
    else:
        options["init_method"] = f"file://{place}" if how == "file" else f"tcp://{place}:29500"
    dist.init_process_group("aiotbrdma", **options)
    dist.all_reduce(total := torch.ones(1))
    dist.destroy_process_group()
    return total.item()


def sums_of(namespaces, how, places, **options):
    with contextlib.ExitStack() as stack:
        ranks = [
            stack.enter_context(
                spawn(meet, rank, len(places), how, place, namespace=host, **options)
            )
            for rank, (host, place) in enumerate(zip(namespaces, places, strict=True))
        ]
        return [rank.communicate() for rank in ranks]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("how", "places"),
    [
        ("tcp", ["localhost", "10.77.1.1"]),
        ("tcp", ["0.0.0.0", "10.77.1.1"]),
        ("store", ["10.77.1.2", "localhost"]),
        ("file", ["{}/store"] * 2),
    ],
)
def test_ranks_meet_wherever_the_store_is(hosts, tmp_path, how, places):
    """Rank 0's first address is on a link that is silent."""
    hosts.join(0, 0)
    hosts.links[0].silence()
    places = [place.format(tmp_path) for place in places]
    assert sums_of(hosts.hosts, how, places) == [("2.0\n", None)] * 2


def meet_on(path, rank):
    import torch
    import torch.distributed as dist

    store = dist.FileStore(path, -1)
    tell("imported")
    for line in sys.stdin:
        dist.init_process_group("aiotbrdma", store=store, rank=rank, world_size=3)
        dist.all_reduce(total := torch.tensor([float(line)]))
        dist.destroy_process_group()
        tell(total.item())


@pytest.mark.slow
@pytest.mark.one_loop
@pytest.mark.parametrize("first", [[1], [0, 2]], ids=str)
async def test_ranks_meet_on_a_store_in_which_others_died(tmp_path, first):
    path = tmp_path / "store"
    with contextlib.ExitStack() as stack:
        dying, ranks = (
            [
                stack.enter_context(spawn(meet_on, str(path), r, stdin=subprocess.PIPE))
                for r in group
            ]
            for group in (first, range(3))
        )
        assert {await rank.hear() for rank in dying + ranks} == {"imported"}
        for number, order in enumerate([ranks[::-1], ranks]):
            for rank in dying if number else ():
                print(0, file=rank.stdin, flush=True)
                with pytest.raises(subprocess.TimeoutExpired):
                    rank.wait(0.3)
            for rank in dying if number else ():
                rank.kill()
                rank.wait()
            for rank in order:
                print(number, file=rank.stdin, flush=True)
            assert [await rank.hear() for rank in ranks] == [3 * number] * 3


@pytest.mark.slow
@pytest.mark.parametrize("megabits", [20, 500])
def test_a_job_warns_once_of_a_slow_pair(tmp_path, megabits):
    if reason := network.why_unavailable():
        pytest.skip(reason)
    with network.Network(3) as hosts:
        for pair, rate in [((0, 1), 500), ((0, 2), 500), ((1, 2), megabits)]:
            hosts.join(rate, between=pair)
        for host, via, far in [(1, "10.77.2.2", "10.77.1.2"), (2, "10.77.2.1", "10.77.0.2")]:
            subprocess.run(
                ["ip", "-n", hosts.hosts[host], "route", "add", far, "via", via], check=True
            )
        outputs = sums_of(hosts.hosts, "file", [f"{tmp_path}/store"] * 3, stderr=subprocess.PIPE)
    assert [output for output, _ in outputs] == ["3.0\n"] * 3
    named = re.findall(r"ranks \d and \d", "".join(errors for _, errors in outputs))
    assert named == ["ranks 1 and 2"] * (megabits == 20)
