"""What programs for GPUs expect of a RoCE card, and of the process that they run in."""

import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from aiotbrdma._run.leftovers import leftovers

from support import MIB, eventually
from support.native import build, need
from support.verbs_programs import (
    SERVER,
    launch,
    library,  # noqa: F401
    output_of_both,
    run,
    server_and_client,
    until_each_carries,
)

pytestmark = pytest.mark.one_loop


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["rc", "uc", "ud"])
async def test_a_gid_may_be_an_address(hosts, kind):
    hosts.join(0)
    command = [f"ibv_{kind}_pingpong", "-c", "-g", "2", "-n", "200"]
    async with server_and_client(hosts, command) as ends:
        output = await output_of_both(ends)
    assert "200 iters in" in output
    assert f"GID ::ffff:{SERVER}" in output


@pytest.mark.slow
async def test_an_unreliable_queue_pair_outlives_a_cut(hosts):
    hosts.join(500, 500)
    command = ["ib_write_bw", "-c", "UC", "-F", "-s", str(MIB), "--run_infinitely", "-D", "1"]
    async with server_and_client(hosts, command) as ends:
        await until_each_carries(hosts.links)
        hosts.links[1].cut()
        await until_each_carries(hosts.links[:1], 50 * MIB)
        assert [end.poll() for end in ends] == [None, None]


@pytest.mark.slow
@pytest.mark.parametrize("check", ["mapping", "dmabuf", "ports", "retitled"])
def test_a_c_program_gets_what_a_card_gives(check):
    result = run(build("expectations"), check)
    assert (result.stdout, result.stderr) == ("done\n", "")


@pytest.mark.verbs
def test_a_dmabuf_of_the_kernels_is_written_and_read():
    """In the virtual machine that has Soft-RoCE."""
    if not (cards := list(Path("/sys/devices/platform/vgem/drm").glob("card*"))):
        pytest.skip("needs the kernel's module vgem")
    result = run(build("expectations"), "dmabuf", f"/dev/dri/{cards[0].name}", seconds=300)
    assert (result.stdout, result.stderr) == ("done\n", "")


@pytest.mark.slow
async def test_a_program_is_told_that_its_helper_has_died():
    pipes = {"stdin": subprocess.PIPE, "stderr": subprocess.PIPE}
    with launch(program := build("expectations"), "wait", **pipes) as process:
        assert process.stdout.readline() == "done\n"
        found = [p for p in psutil.process_iter(["cmdline"]) if p.pid != process.pid]
        [helper] = [p for p in found if (p.info["cmdline"] or [])[-2:] == [str(program), "wait"]]
        helper.kill()
        await eventually(lambda: not helper.is_running() or helper.status() == "zombie")
        assert "helper process of `aiotbrdma run` has died" in process.stderr.readline()


@pytest.mark.slow
def test_realpath_allocates_as_the_c_librarys_does():
    script = (
        "import ctypes; f = ctypes.CDLL(None).realpath; f.restype = ctypes.c_char_p; "
        "print(f(b'/usr/../usr', None).decode())"
    )
    assert run(sys.executable, "-c", script).stdout == "/usr\n"


@pytest.mark.parametrize(
    ("name", "harmless", "harmful"),
    [
        ("NCCL_IB_DISABLE", ["0", ""], ["1"]),
        ("NCCL_NET", ["IB", "ib"], ["Socket"]),
        (
            "NCCL_IB_HCA",
            ["aiotbrdma0:1", "aiotb", "^mlx5", "=aiotbrdma0"],
            ["mlx5", "=aiotb", "^aio"],
        ),
        ("GGML_RDMA_DEV", ["aiotbrdma0"], ["mlx5_0"]),
        ("UCX_NET_DEVICES", ["all", "eth0,aiotbrdma0:1"], ["mlx5_0:1", "eth0"]),
        ("UCX_TLS", ["rc,sm", "^tcp", "all"], ["tcp,sm"]),
        ("OMPI_MCA_pml", ["ucx", "^cm"], ["ob1", "^ucx"]),
    ],
)
def test_only_a_variable_that_turns_the_device_off_is_warned_of(name, harmless, harmful):
    assert [value for value in harmless + harmful if any(leftovers({name: value}))] == harmful


@pytest.mark.slow
def test_run_warns_of_a_leftover_and_lets_nccl_use_its_sockets():
    need("printenv")
    result = run("printenv", "NCCL_NET", env={"NCCL_IB_DISABLE": "1"})
    assert (result.stdout, "NCCL_IB_DISABLE=1 keeps NCCL off" in result.stderr) == ("", True)
