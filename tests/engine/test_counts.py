"""What a small operation costs, in things that can be counted. Each figure is the least of many,
since timers tick meanwhile, and a thread that loses its core hands the rails over."""

import contextlib
import json
import operator
import os
import re
import resource
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest

from aiotbrdma import sync

from support import KIB, network
from support.native import need
from support.processes import as_command, run_python, spawn, start, tell
from support.torch_ranks import needs_torch, on_ranks
from support.verbs_programs import under_run

# Segments are counted by the batch. The pause before one keeps acks from riding on the next 64
# replies, which only a long batch outweighs.
BATCHES = [30] * 30 + [300] * 5


@pytest.fixture
def namespace():
    """Its loopback carries nothing else."""
    if reason := network.why_unavailable():
        pytest.skip(reason)
    with network.Network(1) as net:
        yield net.hosts[0]


def segments(namespace=None):
    """Those with data. Whether TCP sends an empty ACK depends on how the two ends take turns."""
    path = "/proc/net/netstat"
    command = ["ip", "netns", "exec", namespace, "cat", path]
    text = subprocess.check_output(command, text=True) if namespace else Path(path).read_text()
    names, values = (line.split() for line in text.splitlines() if line.startswith("TcpExt:"))
    return int(values[names.index("TCPOrigDataSent")])


def wake_ups():
    """Of this process's other threads."""
    usages = map(resource.getrusage, (resource.RUSAGE_SELF, resource.RUSAGE_THREAD))
    return operator.sub(*(usage.ru_nvcsw for usage in usages))


def traced(command, log):
    """All system calls but those that send, which count as segments, and the looks of a spin."""
    need("strace")
    others = "trace=!sendto,sendmsg,recvfrom,recvmsg,poll,sched_yield,getrusage"
    return ["strace", "-f", "-qq", "--seccomp-bpf", "-e", others, "-o", log, *command]


def system_calls(log):
    """Of both ends, for one step of each kind."""
    least = {}
    _, *steps = re.split(r'.*"/step/(\w+)".*\n', log.read_text())
    for name, lines in zip(steps[::2], steps[1::2], strict=True):
        count = sum("resumed>" not in line for line in lines.splitlines())
        least[name] = min(count, least.get(name, count))
    return least


def count_all(function, namespace, log):
    """In two runs, since tracing wakes threads."""
    for command in (traced(as_command(function), log), as_command(function)):
        with start(*command, namespace=namespace) as program:
            costs = json.loads(program.stdout.read())
    calls = system_calls(log)
    print(costs, calls)
    return {name: [*costs[name], calls[name]] for name in costs}


def costs_of(steps, is_marked=True):
    return {name: _costs_of(step, name if is_marked else None) for name, step in steps.items()}


def _costs_of(step, name):
    """TCP segments of both ends, wake-ups and calls of the package's functions, for one step."""
    sent, woken, calls = [], [], []
    for steps in BATCHES:
        sent_before = segments()
        for _ in range(steps):
            if name:
                os.access(f"/step/{name}", os.F_OK)
            woken_before = wake_ups()
            step()
            woken.append(wake_ups() - woken_before)
        sent.append((segments() - sent_before) / steps)
    package = os.path.dirname(sys.modules["aiotbrdma"].__file__)

    def note(frame, event, _):
        calls[-1] += event == "call" and frame.f_code.co_filename.startswith(package)

    for _ in BATCHES:
        calls.append(0)
        sys.setprofile(note)
        step()
        sys.setprofile(None)
    return [min(sent), min(woken), min(calls)]


def check(costs, limits):
    """Beside these limits, a step may need no system call but to send and receive."""
    excess = {
        name: costs[name]
        for name, most in limits.items()
        if any(cost > limit for cost, limit in zip(costs[name], (*most, 0), strict=True))
    }
    assert not excess


def serve_a_slot():
    with sync.Endpoint() as endpoint:
        endpoint.register(np.zeros(64, np.uint8), "slot", access="rw")
        listener = endpoint.listen("tcp://127.0.0.1:0")
        tell(listener.urls[0])
        connection = listener.accept()
        with contextlib.suppress(ConnectionError):
            while True:
                connection.send(connection.recv())


def use_the_api():
    with spawn(serve_a_slot) as server, sync.Endpoint() as endpoint:
        connection = endpoint.connect(json.loads(server.stdout.readline()))
        remote, data = connection.region("slot"), np.zeros(64, np.uint8)
        return costs_of(
            {
                "write": lambda: remote.write(data),
                "read": lambda: remote.read(data),
                "message": lambda: (connection.send(data), connection.recv_into(data)),
            }
        )


@pytest.mark.slow
def test_a_small_operation_takes_a_packet_each_way(namespace, tmp_path):
    check(
        count_all(use_the_api, namespace, tmp_path / "calls"),
        {"write": (2.2, 0, 20), "read": (2.2, 0, 20), "message": (3, 0, 55)},
    )


def use_torch(torch, dist, rank):
    tensor = torch.zeros(8 * KIB, dtype=torch.bfloat16)

    def there_and_back():
        for sender in (0, 1):
            (dist.send if sender == rank else dist.recv)(tensor, 1 - rank)

    steps = {
        "all_reduce": lambda: dist.all_reduce(tensor),
        "async": lambda: dist.all_reduce(tensor, async_op=True).wait(),
        "send": there_and_back,
    }
    return costs_of(steps, is_marked=rank == 0)


def torch_on_tcp():
    os.environ["AIOTBRDMA_RAILS"] = "tcp://127.0.0.1:0"
    return on_ranks(use_torch, 2)[0]


@pytest.mark.slow
@needs_torch
def test_torch_stays_on_the_callers_thread(namespace, tmp_path):
    limits = {"all_reduce": (2.2, 0, 20), "async": (2.2, 0, 35), "send": (2.2, 0, 35)}
    check(count_all(torch_on_tcp, namespace, tmp_path / "calls"), limits)


@pytest.mark.slow
def test_a_send_and_its_reply_carry_each_others_acks(namespace):
    need("ib_send_lat")
    rounds, counts = 5000, []
    for port in (7001, 7002, 7003):
        command = under_run(
            "ib_send_lat", "-F", "-n", rounds, "-p", port, options=["--rail", "tcp://127.0.0.1:0"]
        )
        before = segments(namespace)
        with start(*command, namespace=namespace) as server:
            while subprocess.run(
                ["ip", "netns", "exec", namespace, *command, "127.0.0.1"], capture_output=True
            ).returncode:
                assert server.poll() is None
            assert not server.wait()
        counts.append((segments(namespace) - before) / rounds)
    print(counts)
    assert min(counts) < 3


def holds_cpus_awake():
    def is_held():
        return any(
            "cpu_dma_latency" in os.path.realpath(fd) for fd in Path("/proc/self/fd").iterdir()
        )

    with spawn(serve_a_slot) as server, sync.Endpoint() as endpoint:
        remote = endpoint.connect(json.loads(server.stdout.readline())).region("slot")
        time.sleep(1)
        at_first = is_held()
        while not is_held():
            for _ in range(100):
                remote.write(bytes(64))
        while is_held():
            time.sleep(0.05)
        return at_first


@pytest.mark.slow
@pytest.mark.skipif(not os.access("/dev/cpu_dma_latency", os.W_OK), reason="needs root")
def test_the_cpus_are_held_awake_only_while_small_operations_flow():
    with spawn(holds_cpus_awake) as program:
        assert json.loads(program.stdout.read()) is False


@pytest.mark.parametrize("words", ["--help", "run --rail shm://any -- true", "secret"])
def test_a_command_starts_without_numpy_and_asyncio(words):
    script = f"""
import os, sys
from aiotbrdma._cli import main
def look(*_):
    print(sorted({{"numpy", "asyncio", "rich"}} & set(sys.modules)), file=sys.stderr, flush=True)
    os._exit(0)
os.execvpe, sys.exit, sys.argv[1:] = look, look, {words.split()}
main()
"""
    assert run_python("-c", script).stderr.splitlines()[0] == "[]"
