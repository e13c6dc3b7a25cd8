"""`aiotbrdma run --hosts`."""

import asyncio
import json
import os
import signal
import subprocess
import sys
import uuid

import psutil
import pytest

from aiotbrdma import __version__

from support.processes import python, run_command
from support.relays import hosts_in_line, start_sshd, without_secrets
from support.torch_ranks import needs_torch

pytestmark = pytest.mark.one_loop

# As ssh, it gives its words to a shell, in a bare environment and another directory.
SHELL = """#!/bin/sh
echo "$@" >>"$0.log"; export HOST=$1; shift
echo "Welcome to $HOST"
cd /; exec env -i HOST=$HOST PATH=/usr/bin:/bin HOME=$HOME $(cat "$0.$HOST" 2>/dev/null) sh -c "$*"
"""


@pytest.fixture
def run_on(tmp_path):
    (shell := tmp_path / "rsh").write_text(SHELL)
    shell.chmod(0o755)
    return lambda hosts, *command: ("run", "--hosts", hosts, "--rsh", shell, "--", *command)


def said_by(host, output):
    return [line[len(host) + 2 :] for line in output.splitlines() if line.startswith(f"{host}: ")]


def test_arguments_variables_and_the_directory_arrive_as_they_are(run_on, tmp_path):
    words = [
        "two words",
        "$HOME",
        "`id`;",
        "'",
        '"',
        "",
        "*",
        "\\",
        "a\nb",
        "--hosts",
        "\udcff\u00e9",
    ]
    show = "import json, os, sys; print(json.dumps([sys.argv[1:], os.getcwd(), dict(os.environ)]))"
    env = {"AIOTBRDMA_SECRET": "a secret for the eyes of ranks alone", "NCCL_DEBUG": "INFO"}
    result = run_command(*run_on("x,y,x", "python", "-c", show, *words), cwd=tmp_path, env=env)
    assert (result.returncode, result.stderr) == (0, "")
    told = [json.loads(line) for host in "xy" for line in said_by(host, result.stdout)]
    assert [each[:2] for each in told] == [[words, str(tmp_path)]] * 3
    names = "RANK", "HOST", "LOCAL_RANK", "WORLD_SIZE", "MASTER_ADDR"
    places = sorted(" ".join(variables[name] for name in names) for *_, variables in told)
    assert places == ["0 x 0 3 x", "1 y 0 3 x", "2 x 1 3 x"]
    assert len({variables["MASTER_PORT"] for *_, variables in told}) == 1
    assert all(env.items() <= variables.items() for *_, variables in told)
    assert sorted((tmp_path / "rsh.log").read_text().splitlines()) == ["x sh", "x sh", "y sh"]


def test_every_line_names_its_host_and_none_is_lost_or_mixed(run_on):
    script = r"seq 20000; printf '1%%\r2%%\r\nlast' >&2; head -c 200000 /dev/zero | tr '\0' z"
    result = run_command(*run_on("x,y", "sh", "-c", script))
    for host in "xy":
        lines = said_by(host, result.stdout)
        assert lines[:20000] == [str(number) for number in range(1, 20001)]
        assert "".join(lines[20000:]) == "z" * 200000
        assert said_by(host, result.stderr) == ["1%", "2%", "last"]


def marked(mark):
    return [
        p for p in psutil.process_iter(["environ"]) if mark in (p.info["environ"] or {}).values()
    ]


@pytest.mark.parametrize(
    ("cause", "status"),
    [
        ("exit 3", 3),
        ("kill -9 $$", 137),
        (signal.SIGINT, 130),
        pytest.param(signal.SIGTERM, 143, marks=pytest.mark.slow),
        pytest.param(signal.SIGKILL, -9, marks=pytest.mark.slow),
        pytest.param("trap '' TERM; setsid sleep 100 & exit 4", 4, marks=pytest.mark.slow),
    ],
)
async def test_no_process_is_left_behind(run_on, tmp_path, cause, status):
    """Each rank has a daemon in a session of its own."""
    mark, failing = uuid.uuid4().hex, "" if isinstance(cause, int) else cause
    script = f"""(setsid env --default-signal sleep 100 &); echo up
        while [ ! -e {tmp_path}/go ]; do sleep 0.05; done
        if [ $HOST = y ]; then :; {failing or ":"}; fi; sleep 100"""
    options = {"env": {"NCCL_MARK": mark}, "stderr": subprocess.PIPE, "start_new_session": True}
    with python("-m", "aiotbrdma", *run_on("x,y", "sh", "-c", script), **options) as job:
        assert {job.stdout.readline(), job.stdout.readline()} == {"x: up\n", "y: up\n"}
        scratch = {p.info["environ"].get("AIOTBRDMA_DEVICE_FILES") for p in marked(mark)} - {None}
        (tmp_path / "go").touch()
        if cause == signal.SIGINT:
            os.killpg(job.pid, cause)  # as a terminal does
        elif not failing:
            job.send_signal(cause)
        assert await job.exit_status() == status
        async with asyncio.timeout(10):
            while status == -9 and marked(mark):
                await asyncio.sleep(0.05)
        assert not marked(mark)
        assert not failing or "rank 1, on y" in job.stderr.read()
    assert len(scratch) == 2
    assert status == 4 or not any(map(os.path.exists, scratch))


@pytest.mark.slow
def test_a_job_that_succeeds_may_leave_a_daemon(run_on):
    mark = uuid.uuid4().hex
    result = run_command(*run_on("x", "sh", "-c", "setsid sleep 100 &"), env={"NCCL_MARK": mark})
    (daemon,) = [process for process in marked(mark) if process.name() == "sleep"]
    daemon.kill()
    assert result.returncode == 0


def test_nothing_starts_if_a_host_lacks_the_command(run_on, tmp_path):
    (tmp_path / "rsh.x").write_text(f"PATH={tmp_path}:/usr/bin:/bin")
    (tmp_path / "job").write_text(f"#!/bin/sh\ntouch {tmp_path}/started")
    (tmp_path / "job").chmod(0o755)
    result = run_command("run", "--hosts=y", *run_on("x,z", "job")[1:])
    assert (result.returncode, (tmp_path / "started").exists()) == (127, False)
    assert "no command job on y, z;" in result.stderr


def test_each_host_with_another_version_or_none_is_named(run_on, tmp_path):
    for host, text in (("y", "__version__ = '9.1'"), ("z", "raise ImportError")):
        (tmp_path / host).mkdir()
        (tmp_path / host / "sitecustomize.py").write_text(
            f"import sys, types\nm = sys.modules['aiotbrdma'] = types.ModuleType('m')\n"
            f"m.__getattr__ = lambda name: exec({text!r}, vars(m)) or vars(m)[name]"
        )
        (tmp_path / f"rsh.{host}").write_text(f"PYTHONPATH={tmp_path / host}")
    (tmp_path / "rsh.w").write_text("false")
    result = run_command(*run_on("w,x,y,z", "true"))
    assert result.returncode == 1
    assert f"y: aiotbrdma has the version 9.1 there; install {__version__}" in result.stderr
    assert all(part in result.stderr for part in ("z: aiotbrdma is not installed", "w: "))
    assert "x: " not in result.stderr


@pytest.mark.parametrize("hosts", ["", ",", "all,x", "-oProxyCommand=x", "a;b"])
def test_what_is_no_list_of_hosts_is_refused(hosts):
    assert "no list of hosts" in run_command("run", f"--hosts={hosts}", "--", "true").stderr


SCRIPT = """
import os, socket, torch, torch.distributed as dist
dist.init_process_group("gloo")
dist.all_reduce(total := torch.full((1 << 18,), dist.get_rank() + 1.0))
print(dist.get_rank(), total.unique().tolist(), type(dist.group.WORLD).__module__.split(".")[0])
dist.destroy_process_group()
"""


@needs_torch
@pytest.mark.slow
@pytest.mark.timeout(240)
async def test_a_bare_ring_pairs_and_runs_a_torch_script_through_ssh(tmp_path):
    (script := tmp_path / "train.py").write_text(SCRIPT)
    with hosts_in_line(4, ring=True, bare=True) as hosts:
        without_secrets(hosts)
        ssh, order = start_sshd(hosts, tmp_path), ["a", "c", "b", "d"]
        for at, name in enumerate(order):
            hosts.relays[at] = hosts.command(at, "relay", "--name", name)
        assert all("is ready" in relay.stdout.readline() for relay in hosts.relays.values())
        code = hosts.command(0, "pair").stdout.readline().split()[-1]
        joiners = [hosts.command(at, "pair", code) for at in (1, 2, 3)]
        assert [await joiner.exit_status() for joiner in joiners] == [0, 0, 0]

        options = "--hosts", "all", "--rsh", ssh, "--replace-gloo"
        job = hosts.command(0, "run", *options, "--", "python", script)
        lines = sorted((await asyncio.to_thread(job.stdout.read)).splitlines())
        assert await job.exit_status() == 0
        assert lines == sorted(f"{n}: {rank} [10.0] aiotbrdma" for rank, n in enumerate(order))

        launcher = sys.executable, "-m", "torch.distributed.run"
        job = hosts.command(0, "run", "--hosts", "b,c", *options[2:], "--", *launcher, script)
        lines = sorted((await asyncio.to_thread(job.stdout.read)).splitlines())
        assert lines == ["b: 1 [3.0] aiotbrdma", "c: 0 [3.0] aiotbrdma"]
