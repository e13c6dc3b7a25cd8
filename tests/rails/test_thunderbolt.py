"""Reading the topology; and, on the kernel's own driver, making streams and using them."""

import asyncio
import signal

import numpy as np
import pytest

import aiotbrdma as rdma
from aiotbrdma import thunderbolt

from support import MIB, eventually, expose, pattern
from support.pairs import ANY_PORT, pair_on
from support.processes import spawn, tell
from support.streams import SIMULATED_CABLE, DriverStream, close_driver_streams
from support.topology import Host


def test_a_host_without_thunderbolt_has_an_empty_topology(tmp_path):
    assert thunderbolt.read_topology(sysfs=tmp_path, configfs=tmp_path) == thunderbolt.Topology(
        (), (), False
    )


def test_two_cables_and_a_dock(tmp_path):
    host = Host(tmp_path)
    host.add_controller(0, "local-a")
    host.add_controller(1, "local-b", iommu=0)
    host.add_dock("0-1")
    host.add_cable("0-2", "remote-x", interface="thunderbolt0", peer="b\x1b[2J")
    host.add_cable("1-2", "remote-y", services=["stream", "network"], speed=10)
    host.add_cable("1-503", "remote-z", services=["network"], lanes=1)
    host.add_stream("0-2.1", "data", 0)
    host.add_stream("1-2.0", "data", 1, hopid=10)
    host.add_stream("3-1.0", "gone", 2)
    topology = thunderbolt.read_topology(**host.roots)

    assert [
        (c.name, c.id, c.iommu_protection, c.pci_id, c.security) for c in topology.controllers
    ] == [
        ("domain0", "local-a", True, "1022:158d", "user"),
        ("domain1", "local-b", False, "1022:158d", "user"),
    ]
    stream = thunderbolt.Stream("data", "0-2.1", host.dev / "tbstream0", 9, 9, 256, False)
    assert topology.cables[0] == thunderbolt.Cable(
        "0-2",
        "local-a",
        "remote-x",
        "b [2J",
        2,
        2,
        40,
        40,
        19,
        "0-2.1",
        (stream,),
        ("thunderbolt0",),
    )
    assert [(c.tx_gbps, c.stream_service, len(c.streams)) for c in topology.cables[1:]] == [
        (20, "1-2.0", 1),
        (20, None, 0),
    ]
    assert [stream.name for stream in topology.streams] == ["data", "data", "gone"]


def test_bad_requests_for_streams_are_explained(tmp_path):
    host = Host(tmp_path / "host")
    for service, name, hopid, advice in [
        ("../x", "data", 9, "not a service"),
        ("0-2.1", "too-long-a-name", 9, "1 to 8"),
        ("0-2.1", "..", 9, "1 to 8"),
        ("0-2.1", "data", 7, "at least 8"),
    ]:
        with pytest.raises(ValueError, match=advice):
            thunderbolt.create_stream(service, name, hopid=hopid, configfs=host.configfs)
    assert not list(host.streams.iterdir())
    with pytest.raises(FileNotFoundError, match="modprobe thunderbolt_stream"):
        thunderbolt.create_stream("0-2.1", "data", hopid=9, configfs=tmp_path)


async def serve_until_terminated(url):
    async with rdma.Endpoint(peer_timeout=60) as endpoint:
        endpoint.register(np.zeros(MIB, np.uint8), "memory", access="rw")
        ended = asyncio.Event()
        asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, ended.set)
        tell((await endpoint.listen(ANY_PORT, url)).urls[0])
        await ended.wait()


@pytest.mark.driver
@pytest.mark.one_loop
@pytest.mark.skipif(not SIMULATED_CABLE.exists(), reason="needs the driver on a simulated cable")
class TestOnTheDriver:
    async def test_streams_are_made_used_and_removed(self):
        before = thunderbolt.read_topology()
        try:
            ends = [
                thunderbolt.create_stream(f"{end}-1.0", "made", hopid=9, ring_size=64)
                for end in (0, 1)
            ]
            assert [(s.in_hopid, s.out_hopid, s.ring_size, s.device.exists()) for s in ends] == [
                (9, 9, 64, True)
            ] * 2
            assert thunderbolt.create_stream("0-1.0", "made", hopid=9) == ends[0]
            with pytest.raises(OSError, match="HopID"):
                thunderbolt.create_stream("0-1.0", "clash", hopid=9)
            async with pair_on(
                ANY_PORT, "tb://1-1.0/made", dial=lambda urls: [urls[0], "tb://0-1.0/made"]
            ) as pair:
                await pair.to_server.remove_rail(pair.to_server.rails[0].url)
                assert np.array_equal(await expose(pair, pattern(MIB)).read(), pattern(MIB))
                with pytest.raises(OSError, match="in use by process"):
                    thunderbolt.create_stream("0-1.0", "made", hopid=9, ring_size=128)
        finally:
            close_driver_streams()
            for end in (0, 1, 1):
                thunderbolt.remove_stream(f"{end}-1.0", "made")
        assert thunderbolt.read_topology() == before

    async def test_no_frame_goes_to_an_end_that_is_not_open(self):
        async def visit(endpoint):
            connection = await endpoint.connect(address, stream.client_url, timeout=60)
            await eventually(lambda: connection.rails[1].state == "up", 60)
            remote = await connection.region("memory")
            while not connection.rails[1].bytes_sent:
                await remote.write(pattern(MIB))
            assert np.array_equal(await remote.read(), pattern(MIB))
            return connection

        close_driver_streams()
        stream = DriverStream()
        before = stream.counts()
        with spawn(serve_until_terminated, stream.server_url) as server:
            await server.hear()
            server.terminate()
            await server.exit_status()
        assert stream.counts() == before
        with spawn(serve_until_terminated, stream.server_url) as server:
            address = await server.hear()
            for _ in range(3):
                async with rdma.Endpoint(peer_timeout=60) as client:
                    await visit(client)
            async with rdma.Endpoint(peer_timeout=60) as client:
                await (await visit(client)).close()
                await visit(client)
                server.terminate()
                await server.exit_status()
        counts = stream.counts() - before
        print(dict(counts))
        assert (counts["starts"], counts["lone_data"], counts["lone_close"]) == (2, 0, 0)

    async def test_damaged_frames_are_mended(self):
        stream, memory = DriverStream(), np.zeros(MIB, np.uint8)
        async with pair_on(
            stream.server_url, dial=lambda _: [stream.client_url + "?peer_open=1"]
        ) as pair:
            remote = expose(pair, memory)
            for seed, size in enumerate([1, 5000, MIB] * 4):
                stream.damage_next_frame()
                await remote[:size].write(pattern(size, seed))
                assert np.array_equal(memory[:size], pattern(size, seed))
            assert pair.to_server.rails[0].retransmits >= 6

    async def test_a_replugged_cable_rejoins(self):
        stream, memory = DriverStream(), np.zeros(4 * MIB, np.uint8)
        async with pair_on(
            ANY_PORT, stream.server_url, dial=lambda urls: [urls[0], stream.client_url]
        ) as pair:
            remote, connection = expose(pair, memory), pair.to_server
            write = remote.write(pattern(4 * MIB))
            await asyncio.sleep(0.02)
            stream.plug(False)
            try:
                await write
                await eventually(lambda: connection.rails[1].state == "down")
            finally:
                stream.plug(True)
            await eventually(lambda: connection.rails[1].state == "up")
            await connection.remove_rail(connection.rails[0].url)
            assert np.array_equal(await remote.read(), pattern(4 * MIB))
