"""verbs:// rails, beyond what the conformance suite covers."""

import asyncio
import contextlib
import errno
import itertools
import json
import os
import resource
import socket
import subprocess

import numpy as np
import pytest

import aiotbrdma as rdma
from aiotbrdma import thunderbolt
from aiotbrdma._control.discovery import pairing, rail_lists
from aiotbrdma._engine import rails
from aiotbrdma._rails import url as rail_url
from aiotbrdma._rails import verbs_ports
from aiotbrdma.testing import Cable

from support import MIB, eventually, expose, pattern
from support.pairs import ANY_PORT, pair_on, pair_on_hardware, verbs_devices
from support.processes import spawn
from support.streams import joined_stream
from support.topology import Host

pytestmark = pytest.mark.one_loop

SO_RCVBUFFORCE, EVERY_PROTOCOL, ROCE_PORT = 33, 3, 4791
READ_OPCODES = range(0x0C, 0x11)  # the request, and the four kinds of response


@pytest.fixture
def devices(tmp_path, monkeypatch):
    """Makes up a device in sysfs, from its table of (address, type)."""
    monkeypatch.setattr(verbs_ports, "_DEVICES", tmp_path)

    def add(name, table, state="4: ACTIVE", port=1):
        directory = tmp_path / name / "ports" / str(port)
        for part in ("gids", "gid_attrs/types"):
            (directory / part).mkdir(parents=True)
        (directory / "state").write_text(state)
        for index, (address, kind) in enumerate(table):
            (directory / "gids" / str(index)).write_text(address)
            (directory / "gid_attrs" / "types" / str(index)).write_text(kind)

    return add


def test_the_gid_is_chosen_as_a_user_would(devices):
    addresses = ["fe80::1", "2001:db8::1", "::ffff:10.0.0.1", "::ffff:10.0.1.1", "::"]
    devices("card", [], "1: DOWN")
    devices("card", list(itertools.product(addresses, ["IB/RoCE v1", "RoCE v2"])), port=2)
    devices("six", [("fe80::1", "RoCE v2"), ("2001:db8::1", "RoCE v2")])
    devices("infiniband", [("fe80::2:c903:1", "IB/RoCE v1"), ("fe80::", "")])
    for url, local_host, choice in [
        ("verbs://?device=card", None, ("card", 2, 5)),
        ("verbs://?device=card", "10.0.1.1", ("card", 2, 7)),
        ("verbs://?device=card&gid=1", "10.0.1.1", ("card", 2, 1)),
        ("verbs://?device=six", None, ("six", 1, 1)),
        ("verbs://?device=infiniband", None, ("infiniband", 1, 0)),
    ]:
        assert verbs_ports.choose(rail_url.parse(url), local_host) == choice


@pytest.mark.parametrize(
    ("support", "url", "advice"),
    [
        (errno.ELIBACC, "verbs://?device=card", "apt install ibverbs-providers"),
        (errno.ENOSYS, "verbs://?device=card", "install libibverbs-dev"),
        (0, "verbs://?device=crad", "one of: card"),
    ],
)
async def test_what_is_missing_is_named_and_tcp_goes_on(devices, monkeypatch, support, url, advice):
    devices("card", [])
    monkeypatch.setattr(rails, "verbs_support", lambda: support)
    async with rdma.Endpoint() as server, rdma.Endpoint() as client:
        with pytest.raises(OSError, match=advice):
            await server.listen(url)
        with pytest.raises(rdma.ConnectError, match=advice):
            await client.connect(url.replace("//", "//127.0.0.1:1"), timeout=600)
        connection = await client.connect(*(await server.listen(ANY_PORT)).urls, url)
        assert [rail.state for rail in connection.rails] == ["up", "down"]
        assert advice in connection.rails[1].detail


def test_a_port_that_is_down_is_named(devices):
    devices("card", [], "1: DOWN")
    with pytest.raises(OSError, match="card has no such port that is up"):
        verbs_ports.choose(rail_url.parse("verbs://?device=card"), None)


def test_thunderbolt_devices_pair_by_their_controller_whatever_their_names(devices, tmp_path):
    host = Host(tmp_path / "host")
    for number, name in enumerate(["usb4_rdma0", "rocep2s0"]):
        devices(name, [])
        (tmp_path / name / "device").symlink_to(host.add_controller(number, f"A{number}"))
    host.add_cable("0-2", "B0")
    host.add_cable("1-2", "C1")
    devices("card", [])
    ours = {name: verbs_ports.link_of(name) for name in ("usb4_rdma0", "rocep2s0", "card")}
    of_c = rail_lists.RailList(
        "", "", 0, [], [], [], [], {"usb4_rdma0": "usb4/C0", "usb4_rdma5": "usb4/C1"}, []
    )
    cables = thunderbolt.read_topology(**host.roots).cables
    assert [list(map(str, pairing.verbs_on_cable(cable, ours, of_c))) for cable in cables] == [
        [],
        ["verbs://?device=rocep2s0&peer_device=usb4_rdma5"],
    ]
    assert [verbs_ports.window_bytes(name) // MIB for name in ours] == [2, 2, 16]


def registered_sizes():
    listing = json.loads(subprocess.check_output(["rdma", "-j", "resource", "show", "mr"]))
    # The kernel names the thread that registered, and the engine's are called aiotbrdma.
    ours = [mr for mr in listing if mr.get("pid") == os.getpid() or mr.get("comm") == "aiotbrdma"]
    return sorted(mr["mrlen"] for mr in ours)


def user_memory_registered():
    return [size for size in registered_sizes() if size != rails.lib.TBR_VERBS_POOL_BYTES]


@pytest.mark.verbs
async def test_a_region_stays_registered_and_a_buffer_only_while_it_moves():
    async with pair_on_hardware(verbs=True) as pair:
        memory = np.zeros(2 * MIB + 5, np.uint8)
        region = pair.server.register(memory, access="rw")
        remote = pair.to_server.attach(region.token)
        for seed in range(2):
            await remote[:MIB].write(pattern(MIB, seed))
            assert user_memory_registered() == [memory.nbytes]
        assert np.array_equal(await remote[:MIB].read(), pattern(MIB, 1))
        assert user_memory_registered() == [memory.nbytes] * 2  # as a target, and as a source
        await region.close()
        assert user_memory_registered() == []
    assert registered_sizes() == []


@pytest.mark.verbs
async def test_dialling_a_tcp_listener_founds_no_connection():
    async with rdma.Endpoint() as server, rdma.Endpoint() as client:
        listener = await server.listen(ANY_PORT)
        url = f"{listener.urls[0].replace('tcp', 'verbs')}?device={verbs_devices()[0]}"
        with pytest.raises(rdma.ConnectError, match="that is a tcp:// rail"):
            await client.connect(url, timeout=5)
        assert not server._table.peers


@pytest.mark.verbs
async def test_with_encryption_the_card_sees_only_the_pool():
    async with pair_on_hardware(verbs=True, encrypt=True) as pair:
        remote = expose(pair, np.zeros(MIB, np.uint8))
        await remote.write(pattern(MIB))
        assert np.array_equal(await remote.read(), pattern(MIB))
        assert user_memory_registered() == []


@pytest.mark.verbs
async def test_memory_beyond_one_window_of_registration():
    async with pair_on_hardware(verbs=True) as pair:
        memory = np.zeros(34 * MIB, np.uint8)
        await expose(pair, memory)[15 * MIB + 1 :].write(pattern(19 * MIB - 1))
        assert np.array_equal(memory[15 * MIB + 1 :], pattern(19 * MIB - 1))


@pytest.mark.verbs
async def test_a_device_with_small_windows_gets_no_larger_registration(monkeypatch):
    monkeypatch.setattr(verbs_ports, "window_bytes", lambda device: 2 * MIB)
    async with pair_on_hardware(verbs=True) as pair:
        memory = np.zeros(9 * MIB, np.uint8)
        await expose(pair, memory).write(pattern(9 * MIB))
        assert np.array_equal(memory, pattern(9 * MIB))
        sizes = user_memory_registered()
        assert len(sizes) > 2
        assert max(sizes) <= 2 * MIB + rails.lib.TBR_MAX_STRIPE


async def move_with_each_memlock(*limits):
    async with pair_on(ANY_PORT):
        pass  # imports what is needed, while that is still allowed
    verbs_devices()
    resource.setrlimit(resource.RLIMIT_MEMLOCK, (max(limits), max(limits)))
    os.setuid(65534)
    return [await move_with_memlock(limit) for limit in limits]


async def move_with_memlock(limit):
    resource.setrlimit(resource.RLIMIT_MEMLOCK, (limit, limit))
    try:
        async with pair_on_hardware(verbs=True) as pair:
            remote = expose(pair, np.zeros(4 * MIB, np.uint8))
            await remote.write(pattern(4 * MIB))
            return bool(np.array_equal(await remote.read(), pattern(4 * MIB)))
    except rdma.ConnectError as error:
        return str(error)


@pytest.mark.verbs
@pytest.mark.skipif(os.geteuid() != 0, reason="becoming another user needs root")
async def test_a_low_memlock_limit_means_copies_or_advice():
    verbs_devices()
    with spawn(move_with_each_memlock, 4 * MIB, 65536) as user:
        enough_for_the_pools, too_little = await user.hear()
    assert enough_for_the_pools is True
    assert "limit is 64 KiB; raise it with `ulimit -l`" in too_little


@pytest.fixture
def verbs_interface():
    """The one beneath the first device."""
    if not (name := os.environ.get("AIOTBRDMA_TEST_VERBS_INTERFACE")):
        pytest.skip("AIOTBRDMA_TEST_VERBS_INTERFACE names no interface that may be taken down")
    return name


@contextlib.contextmanager
def delayed(interface):
    """Or Soft-RoCE would answer each request within the call that sends it."""
    place = ["dev", interface, "root"]
    subprocess.run(["tc", "qdisc", "add", *place, "netem", "delay", "10ms"], check=True)
    try:
        yield
    finally:
        subprocess.run(["tc", "qdisc", "delete", *place], check=True)


def roce_opcodes(capture):
    with contextlib.suppress(BlockingIOError):
        while frame := capture.recv(43, socket.MSG_DONTWAIT):
            if frame[12:14] == b"\x08\x00" and frame[36:38] == ROCE_PORT.to_bytes(2):
                yield frame[42]


@pytest.mark.verbs
async def test_several_reads_are_on_the_wire_at_once(verbs_interface):
    async with pair_on_hardware(verbs=True) as pair:
        remote = expose(pair, np.zeros(4 * MIB, np.uint8))
        with socket.socket(socket.AF_PACKET, socket.SOCK_RAW) as capture, delayed(verbs_interface):
            capture.setsockopt(socket.SOL_SOCKET, SO_RCVBUFFORCE, 64 * MIB)
            capture.bind((verbs_interface, EVERY_PROTOCOL))
            await remote.read()
            opcodes = list(roce_opcodes(capture))
    # Requests that follow each other with no answer between. A repeated one would make two.
    runs = itertools.groupby(opcode for opcode in opcodes if opcode in READ_OPCODES)
    lengths = [len(list(run)) for opcode, run in runs if opcode == READ_OPCODES[0]]
    assert max(lengths) > 2


@pytest.fixture
def verbs_link(verbs_interface):
    """Takes the interface up or down."""

    def set_up(is_up):
        state = "up" if is_up else "down"
        subprocess.run(["ip", "link", "set", verbs_interface, state], check=True)

    yield set_up
    set_up(True)


@pytest.mark.verbs
@pytest.mark.parametrize("survivor", ["tcp", "tb", "verbs"])
async def test_one_transfer_on_three_kinds_survives_the_loss_of_any_two(verbs_link, survivor):
    ours, theirs = verbs_devices()
    await eventually(lambda: verbs_ports.active_ports(ours) and verbs_ports.active_ports(theirs))
    with joined_stream() as stream, contextlib.ExitStack() as stack:
        cables = []

        def dial(urls):
            cables.append(stack.enter_context(Cable(urls[0])))
            return [cables[0].url, stream.client_url, f"verbs://?device={theirs}"]

        async with pair_on(
            ANY_PORT, stream.server_url, f"verbs://?device={ours}", dial=dial, peer_timeout=60
        ) as pair:
            memory, connection = np.zeros(24 * MIB, np.uint8), pair.to_server
            switches = {
                "tcp": lambda up: cables[0].mend() if up else cables[0].cut(),
                "tb": stream.plug,
                "verbs": verbs_link,
            }
            del switches[survivor]
            write = expose(pair, memory).write(pattern(24 * MIB))
            while not all(rail.bytes_sent > 100_000 for rail in connection.rails):
                assert not write.done()
                await asyncio.sleep(0)
            for switch in switches.values():
                switch(False)
            try:
                await write
                assert np.array_equal(memory, pattern(24 * MIB))
                await eventually(
                    lambda: [r.kind for r in connection.rails if r.state == "up"] == [survivor]
                )
            finally:
                for switch in switches.values():
                    switch(True)
            await eventually(lambda: all(rail.state == "up" for rail in connection.rails), 60)
