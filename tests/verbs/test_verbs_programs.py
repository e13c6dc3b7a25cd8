"""`aiotbrdma run`: Debian's own verbs programs, and ours, on the drop-in libibverbs."""

import asyncio
import contextlib
import json
import re
import shutil
import signal
import socket
import subprocess
import sys
import time

import psutil
import pytest

from aiotbrdma._cli import main
from aiotbrdma._run import launcher

from support import MIB, eventually
from support.native import build, need
from support.processes import run_command
from support.queue_pairs import (
    SCENARIOS,
    SYSTEM_PYTHON,
    expected_cm_transcript,
    expected_outcomes,
    loopback_rails,
)
from support.streams import stand_in
from support.verbs_programs import (
    SERVER,
    SHM,
    as_options,
    carried,
    launch,
    library,  # noqa: F401
    output_of_both,
    run,
    server_and_client,
    until_each_carries,
)

pytestmark = pytest.mark.one_loop


# ---- The command ----


def test_status_streams_and_arguments_pass_through():
    script = 'cat; echo "$@" >&2; yes | head -1; exit 42'
    with launch(
        "sh", "-c", script, "sh", "--rail", "a b", stdin=subprocess.PIPE, stderr=subprocess.PIPE
    ) as process:
        assert process.communicate("in\n") == ("in\ny\n", "--rail a b\n")
    assert process.returncode == 42


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
async def test_signals_pass_through_and_no_helper_stays(number):
    def helpers():
        return [
            p
            for p in psutil.process_iter(["cmdline"])
            if marker in " ".join(p.info["cmdline"] or ())
        ]

    marker = f"echo {time.time_ns()}"
    with launch("sh", "-c", f"{marker}; exec sleep 100") as process:
        await process.hear()
        await eventually(lambda: len(helpers()) == 1)
        assert not psutil.Process(process.pid).children()
        process.send_signal(number)
        assert await process.exit_status() == -number
    await eventually(lambda: not helpers())


@pytest.mark.parametrize(
    ("options", "command", "status", "words"),
    [
        (SHM, "no-such-program", 127, "cannot run no-such-program"),
        (SHM, "/etc/passwd", 126, "Permission denied"),
        (["--rail", "udp://x"], "true", 2, "not a rail's URL"),
        (["--rail", "verbs://?device=rxe0"], "true", 1, "which ours replaces"),
    ],
)
def test_what_cannot_run_is_explained(options, command, status, words):
    result = run(command, options=options)
    assert result.returncode == status
    assert words in result.stderr
    assert "Traceback" not in result.stderr


def test_a_rail_that_cannot_be_opened_fails_the_device():
    need("ibv_devinfo")
    result = run("ibv_devinfo", options=["--rail", "tb:///nowhere"])
    assert result.returncode
    assert "aiotbrdma: cannot open the device: cannot listen on tb:///nowhere" in result.stderr


def test_without_the_library_it_says_what_to_install(monkeypatch, tmp_path, capsys):
    monkeypatch.setattr(launcher, "LIBRARY", tmp_path / "libibverbs.so.1")
    monkeypatch.setattr(sys, "argv", ["aiotbrdma", "run", "true"])
    with pytest.raises(SystemExit, match="1"):
        main()
    assert "apt install libibverbs-dev" in capsys.readouterr().err


def test_a_program_in_the_background_outlives_the_command():
    need("ibv_devices")
    result = run("sh", "-c", "(sleep 0.5; exec ibv_devinfo) &")
    assert ("PORT_ACTIVE" in result.stdout, result.stderr) == (True, "")


@pytest.mark.parametrize(
    ("command", "words"),
    [("true", "had never opened the device"), ("ibv_devinfo", "never connected through it")],
)
@pytest.mark.slow
def test_it_can_tell_that_the_device_was_not_used(command, words):
    need(command)
    assert words in run_command("-v", "run", *SHM, "--", command).stderr
    assert not run(command).stderr


@pytest.mark.slow
def test_it_sets_what_programs_need_unless_the_user_has():
    script = "echo $NCCL_GDR_FLUSH_DISABLE $NCCL_NET $NCCL_PROTO; echo $LD_PRELOAD"
    result = run("sh", "-c", script, env={"NCCL_PROTO": "Simple", "LD_PRELOAD": "libm.so.6"})
    variables, preloaded = result.stdout.splitlines()
    assert variables == "1 IB Simple"
    assert preloaded.startswith("libm.so.6:")
    for env, transports in [({}, "^tcp\n"), ({"UCX_NET_DEVICES": "eth0"}, "")]:
        assert run("printenv", "UCX_TLS", env=env).stdout == transports


# ---- The library ----


@pytest.mark.parametrize(
    ("ours", "newest"),
    [
        (launcher.LIBRARY, "ibv_query_port_speed@@IBVERBS_1.16"),
        (launcher.MANAGER_LIBRARY, "rdma_write_cm_event@@RDMACM_1.4"),
    ],
    ids=["libibverbs", "librdmacm"],
)
def test_it_has_the_systems_symbols_and_newer_ones(ours, newest):
    def symbols(path):
        listing = subprocess.check_output(["nm", "-D", "--defined-only", path], text=True)
        found = re.findall(r"\w+@@\S+", listing)
        return {re.sub(r"@@\w+_PRIVATE_\d+", "", name) for name in found}

    need("nm", "cc")
    system = subprocess.check_output(["cc", f"-print-file-name={ours.stem}"], text=True).strip()
    listing = subprocess.check_output(["nm", "-D", "--defined-only", ours], text=True)
    assert len(symbols(system)) > 30
    assert symbols(system) | {newest} <= set(re.findall(r"(?m)\S+$", listing))


def test_the_pure_helpers_say_what_the_systems_do():
    theirs = subprocess.check_output([build("verbs_program"), "helpers"], text=True)
    assert run(build("verbs_program"), "helpers").stdout == theirs


def test_it_wins_over_a_library_that_a_program_brings(tmp_path):
    need("cc")
    system = subprocess.check_output(["cc", "-print-file-name=libibverbs.so"], text=True).strip()
    shutil.copy(system, tmp_path / "libibverbs.so.1")
    (tmp_path / "count.c").write_text(
        "#include <infiniband/verbs.h>\n#include <stdio.h>\n"
        "int main(void) { puts(ibv_get_device_name(*ibv_get_device_list(0))); }"
    )
    rpath = f"-Wl,--disable-new-dtags,-rpath,{tmp_path}"
    subprocess.run(["cc", "count.c", "-libverbs", rpath], cwd=tmp_path, check=True)
    assert run(tmp_path / "a.out").stdout == "aiotbrdma0\n"


def test_the_devices_files_are_there_and_no_other_path_changes():
    script = """
        test -c /dev/infiniband/rdma_cm -a -w /dev/infiniband/aiotbrdma0 && echo nodes
        cat /sys/class/infiniband/aiotbr*/ports/1/state
        ls //sys/class//infiniband_verbs/aiotbrdma0/
    """
    assert run("sh", "-c", script).stdout == "nodes\n4: ACTIVE\nibdev\n"
    others = """
        ls -d /dev/infinibandx /dev/infiniband/other dev/infiniband /sys/class/infiniband_mad \\
            /sys/class/infiniband/aiotbrdma01 /sys/class/net/lo /tmp/dev/infiniband 2>&1
        ls /sys/class; cat /sys/class/net/lo/type
    """
    assert run("sh", "-c", others).stdout == subprocess.getoutput(others) + "\n"


DLOPEN = """
import ctypes as c, sys
dlvsym = c.CDLL(None).dlvsym
dlvsym.restype, dlvsym.argtypes = c.c_void_p, [c.c_void_p, c.c_char_p, c.c_char_p]
handle = c.CDLL(sys.argv[1])._handle
find = lambda name, *types: c.CFUNCTYPE(*types)(dlvsym(handle, name, b"IBVERBS_1.1"))
device = find(b"ibv_get_device_list", c.POINTER(c.c_void_p), c.c_void_p)(None)[0]
assert find(b"ibv_open_device", c.c_void_p, c.c_void_p)(device)
print(find(b"ibv_get_device_name", c.c_char_p, c.c_void_p)(device).decode())
"""


@pytest.mark.parametrize("name", ["libibverbs.so", "libibverbs.so.1"])
@pytest.mark.slow
def test_a_program_may_dlopen_it_and_ask_for_versions(name):
    result = run(sys.executable, "-c", DLOPEN, name)
    assert (result.returncode, result.stdout, result.stderr) == (0, "aiotbrdma0\n", "")


@pytest.mark.parametrize("check", ["order", "loss"])
@pytest.mark.parametrize("kind", ["shm", "tcp", "encrypted"])
@pytest.mark.slow
def test_a_c_program_sees_a_cards_order_and_a_killed_peer(kind, check):
    options = SHM if kind == "shm" else as_options(loopback_rails(3))
    options = [*options, "--peer-timeout", "3" if check == "loss" else "30"] + ["--encrypt"] * (
        kind == "encrypted"
    )
    result = run(build("verbs_program"), check, options=options)
    assert (result.returncode, "Traceback" in result.stderr) == (0, False), result.stderr


@pytest.mark.parametrize("kind", ["shm", "tcp", "damaged stream"])
@pytest.mark.slow
async def test_a_write_shows_in_ascending_whole_words_and_only_once_verified(kind):
    with contextlib.ExitStack() as stack:
        rails = [["shm://any"] if kind == "shm" else loopback_rails(3)] * 2
        if kind == "damaged stream":
            (stream,) = stack.enter_context(stand_in(damage=300))
            rails = [[stream.client_url + "?peer_open=1"], [stream.server_url]]
        ends = []
        for check, urls, line in zip(["write", "watch"], rails, socket.socketpair(), strict=True):
            with line:
                command = build("verbs_program"), check
                ends.append(
                    stack.enter_context(launch(*command, options=as_options(urls), stdin=line))
                )
        assert [await end.exit_status() for end in ends] == [0, 0]
        assert kind != "damaged stream" or stream.counts().damaged > 5


@pytest.mark.slow
def test_a_search_for_a_dead_peer_delays_no_other_thread():
    result = run(build("verbs_program"), "search", options=[*SHM, "--peer-timeout", "3"])
    assert result.returncode == 0, result.stderr


def test_the_connection_manager_does_what_soft_roces_does(hosts):
    hosts.join(0)
    result = run(build("cm_scenarios"), SERVER, SERVER, namespace=hosts.hosts[1])
    assert (result.returncode, result.stdout) == (0, expected_cm_transcript()), result.stderr


def test_what_is_not_supported_fails_cleanly():
    result = run(build("verbs_program"), "unsupported")
    assert result.returncode == 0, result.stderr
    assert "both ends must use one" in result.stderr


@pytest.mark.slow
def test_the_scenarios_pass_through_pyverbs():
    if subprocess.run([SYSTEM_PYTHON, "-c", "import pyverbs"], capture_output=True).returncode:
        pytest.skip("needs the system's pyverbs")
    result = run(SYSTEM_PYTHON, SCENARIOS, "pyverbs", "aiotbrdma0", "aiotbrdma0")
    assert (result.returncode, result.stderr) == (0, "")
    assert json.loads(result.stdout) == expected_outcomes()


# ---- Debian's programs. Their servers listen on every address, so these need namespaces. ----


def test_ibv_devinfo_shows_one_roce_device():
    need("ibv_devinfo")
    result = run("ibv_devinfo", "-v")
    assert (result.returncode, result.stderr, result.stdout.count("hca_id")) == (0, "", 1)
    assert re.search(
        r"PORT_ACTIVE.*Ethernet.*GID\[  0\].*RoCE v2.*GID\[  1\].*RoCE v2", result.stdout, re.DOTALL
    )


@pytest.mark.parametrize(("named", "gigabits"), [(0, 30), (1, 10), (2, 20)])
@pytest.mark.slow
def test_the_ports_speed_follows_the_rails(hosts, named, gigabits):
    """A virtual link claims 10 Gbit/s."""
    need("ibv_devinfo")
    hosts.join(0, 0, 0)
    rails = [f"tcp://{link.addresses[0]}:7471" for link in hosts.links[:named]]
    with launch("ibv_devinfo", "-v", options=as_options(rails), namespace=hosts.hosts[0]) as end:
        found = re.search(r"width:\s+(\d+)X.*speed:\s+([\d.]+) Gbps", end.stdout.read(), re.DOTALL)
    assert int(found[1]) * float(found[2]) == gigabits


def check_ping_pong(hosts, output):
    """The bytes that the program counts have crossed the links."""
    assert "200 iters in" in output
    assert carried(hosts) > int(re.search(r"(\d+) bytes in", output)[1]) > 0


@pytest.mark.parametrize("options", ["-g 0 -c", "-g 1 -e -c", "-g 1 -c -s 100000"])
@pytest.mark.slow
async def test_ibv_rc_pingpong(hosts, options):
    hosts.join(0, 0)
    async with server_and_client(hosts, ["ibv_rc_pingpong", "-n", "200", *options.split()]) as ends:
        check_ping_pong(hosts, await output_of_both(ends))


@pytest.mark.parametrize(
    "command", ["ibv_srq_pingpong -c -q 8", "ibv_srq_pingpong -c -e", "ibv_ud_pingpong -c -s 4096"]
)
@pytest.mark.slow
async def test_the_other_pingpongs(hosts, command):
    hosts.join(0, 0)
    async with server_and_client(hosts, [*command.split(), "-g", "0", "-n", "200"]) as ends:
        check_ping_pong(hosts, await output_of_both(ends))


@pytest.mark.slow
async def test_a_program_may_exit_while_further_rails_are_being_encrypted(hosts):
    hosts.join(0, 0, 0, 0)
    for port in range(18000, 18010):
        command = ["ibv_ud_pingpong", "-g", "0", "-n", "200", "-p", port]
        async with server_and_client(hosts, command, port=port) as ends:
            assert "200 iters in" in await output_of_both(ends)


@pytest.mark.parametrize("options", ["", "-q"], ids=["managed", "own queue pair"])
async def test_rping(hosts, options):
    hosts.join(0, 0)
    server, client = (f"rping -{end} -a {SERVER} -V -v -C 20 {options}".split() for end in "sc")
    async with server_and_client(hosts, server, port=7174, client=client) as ends:
        assert "rdma-ping-19:" in await output_of_both(ends)


async def test_rdma_cores_example_works_on_its_port_which_is_also_ours(hosts):
    hosts.join(0)
    client = ["ucmatose", "-s", SERVER]
    async with server_and_client(hosts, ["ucmatose"], port=17471, client=client) as ends:
        assert "test complete" in await output_of_both(ends)


@pytest.mark.parametrize("rail", ["rail0", SERVER])
def test_an_end_of_a_link_is_not_taken_for_a_host(hosts, rail):
    hosts.join(0)
    result = run("true", options=["--rail", rail], namespace=hosts.hosts[1])
    assert (result.returncode, "leave all links in use" in result.stderr) == (1, True)


def test_a_bad_secret_is_told_at_the_start():
    result = run("true", options=[], env={"AIOTBRDMA_SECRET": "short"})
    assert (result.returncode, "needs at least 16" in result.stderr) == (1, True)


async def test_a_program_that_names_no_gid_is_told_to(hosts):
    hosts.join(0)
    async with server_and_client(hosts, ["ibv_rc_pingpong"]) as (server, _):
        assert await server.exit_status() == 1
        assert "give the program a GID index" in server.stdout.read()


PERFTESTS = [
    *(
        f"ib_{kind}_{how}"
        for kind in ("write", "read", "send", "atomic")
        for how in ("bw -q 8 -b", "lat")
    ),
    "ib_send_bw --use-srq -q 8",
    "ib_send_bw -c UD -s 4096",
    "ib_send_bw -c UC",
    "ib_write_lat -c UC",
    "ib_send_bw -c UD -R --use-srq",
    "ib_read_bw -R -q 8",
    "ib_send_bw -e",
    "ib_read_lat -e",
    "ib_atomic_bw -A CMP_AND_SWAP",
    "ib_write_bw -l 10 -s 64 -I 64 -x 1",
]


@pytest.mark.slow
@pytest.mark.parametrize("command", PERFTESTS)
async def test_perftest(hosts, command):
    hosts.join(0, 0)
    async with server_and_client(hosts, [*command.split(), "-F", "-n", "200"]) as ends:
        row = re.search(r"^ (\d+) +(200|1600) +\d", await output_of_both(ends), re.MULTILINE)
    assert carried(hosts) > int(row[1]) * int(row[2])


ENDLESS = ["ib_write_bw", "-F", "-s", str(MIB), "--run_infinitely", "-D", "1"]


@pytest.mark.slow
async def test_one_queue_pair_uses_every_rail_outlives_a_cut_and_fails_with_its_peer(hosts):
    hosts.join(500, 500, 500)
    async with server_and_client(hosts, ENDLESS, [("--peer-timeout", "3")] * 2) as (server, client):
        await until_each_carries(hosts.links)
        hosts.links[1].cut()
        await until_each_carries(hosts.links[::2])
        hosts.links[1].mend()
        await until_each_carries(hosts.links)
        server.kill()
        assert await client.exit_status() > 0
        assert "Failed status 12" in client.stdout.read()


@pytest.mark.slow
async def test_a_gid_is_found_though_its_hint_leads_nowhere(hosts):
    """Each host's first address is on a link to nowhere, and one rail has only link-local ones,
    which are tentative at first."""
    hosts.join(0, 0)
    for end, host in enumerate(hosts.hosts):
        for command in (
            "link add a-decoy type veth peer a-decoy2",
            "link set a-decoy up",
            "link set a-decoy2 up",
            f"address add 10.99.{end}.1/24 dev a-decoy",
            "-4 address flush dev rail1",
            "link set rail1 down",
            "ntable change name ndisc_cache dev rail1 retrans 3000",
            "link set rail1 up",
        ):
            subprocess.run(["ip", "-n", host, *command.split()], check=True)
    async with server_and_client(hosts, ENDLESS), asyncio.timeout(45):
        await until_each_carries(hosts.links)


@pytest.mark.parametrize("whose", ["each its own", "both the server's"])
@pytest.mark.slow
async def test_only_the_named_rails_are_used(hosts, whose):
    hosts.join(500, 500, 500)
    rails = [
        [f"tcp://{link.addresses[end]}:7471" for link in hosts.links[1:]]
        for end in (whose != "each its own", 1)
    ]
    async with server_and_client(hosts, ENDLESS, [*map(as_options, rails)]):
        await until_each_carries(hosts.links[1:])
        assert hosts.links[0].bytes_sent() < MIB


@pytest.mark.parametrize("helped", [False, True], ids=["alone", "beside tcp"])
@pytest.mark.slow
async def test_a_program_runs_on_a_stream(hosts, helped):
    hosts.join(100)
    with stand_in() as (stream,):
        rails = [[stream.client_url + "?peer_open=1" * (not helped)], [stream.server_url]]
        options = [as_options(end + ["tcp://0.0.0.0:0"] * helped) for end in rails]
        async with server_and_client(hosts, ENDLESS, options):
            await eventually(lambda: stream.counts().frames > 10_000, 60)
