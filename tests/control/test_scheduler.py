"""Sharing a transfer among rails, and replacing the policy."""

import asyncio

import numpy as np

import aiotbrdma as rdma
from aiotbrdma.testing import connected_pair

from support import MIB, eventually, expose, pattern


def sent(connection):
    return np.array([rail.bytes_sent for rail in connection.rails])


async def test_one_transfer_uses_every_rail_and_is_counted(cabled):
    for cable in cabled.cables:
        cable.slow(50e6)
    await expose(cabled, np.zeros(12 * MIB, np.uint8)).write(pattern(12 * MIB))
    assert (sent(cabled.to_server) > MIB).all()
    assert sum(rail.bytes_received for rail in cabled.to_client.rails) >= 12 * MIB
    assert all(rail.rate > 0 and rail.rtt > 0 for rail in cabled.to_server.rails)


async def test_a_slow_rail_gets_a_small_share(cabled):
    for cable, rate in zip(cabled.cables, [60e6, 60e6, 2e6], strict=True):
        cable.slow(rate)
    await expose(cabled, np.zeros(24 * MIB, np.uint8)).write(pattern(24 * MIB))
    assert sent(cabled.to_server)[2] < 3 * MIB


async def test_a_policy_can_hold_a_rail_in_reserve():
    class FirstOnly:
        def plan(self, rails):
            return [rdma.RailPlan(65536, 0 if at else 2**20) for at in range(len(rails))]

    async with connected_pair(scheduler=FirstOnly()) as pair:
        memory = np.zeros(MIB, np.uint8)
        remote = expose(pair, memory)
        pair.cables[1].silence()  # so that a busy machine cannot make it look the better one
        await asyncio.sleep(0.7)
        await remote.write(pattern(MIB))
        assert sent(pair.to_server)[0] >= MIB
        pair.cables[1].mend()
        pair.cables[0].cut()
        await remote.write(pattern(MIB, 1))
        assert np.array_equal(memory, pattern(MIB, 1))


async def test_a_policy_sees_the_measurements_and_sets_the_stripes():
    class Tiny:
        rates = ()

        def plan(self, rails):
            self.rates += tuple(rail.rate for rail in rails)  # of both ends
            return [rdma.RailPlan(4096, 2**20)] * len(rails)

    policy = Tiny()
    async with connected_pair(rails=1, scheduler=policy) as pair:
        relayed = []
        pair.cables[0].alter = lambda data, _: relayed.append(data) or data
        await expose(pair, np.zeros(MIB, np.uint8)).write(bytes(MIB))
        assert b"".join(relayed).count(b"\xb5\xa7\x10") >= MIB // 4096 - 4  # headers of writes
        await eventually(lambda: any(policy.rates))


async def test_a_policy_that_fails_is_logged_and_replaced(caplog):
    class Broken:
        def plan(self, rails):
            return []

    async with connected_pair(scheduler=Broken()) as pair:
        await expose(pair, np.zeros(MIB, np.uint8)).write(pattern(MIB))
    assert "policy failed" in caplog.text
