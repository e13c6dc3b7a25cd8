"""Promise 3: rails that break, fall silent, crawl, lie and come back."""

import asyncio
import logging
import random
import threading
import time

import numpy as np
import pytest

import aiotbrdma as rdma
from aiotbrdma.testing import connected_pair

from support import MIB, eventually, expose, pattern, stays_pending
from support.load import run_load

FAULTS = {
    "cut": lambda cable: cable.cut(),
    "silent": lambda cable: cable.silence(),
    "deaf": lambda cable: cable.silence("to_client"),
    "mute": lambda cable: cable.silence("to_server"),
    "crawling": lambda cable: cable.slow(2000),
}


def states(connection):
    return [rail.state for rail in connection.rails]


@pytest.mark.parametrize("fault", FAULTS)
async def test_work_goes_on_without_a_rail_and_returns_to_it(cabled, fault):
    memory = np.zeros(6 * MIB, np.uint8)
    remote = expose(cabled, memory)
    await remote.write(pattern(6 * MIB))
    work = [remote.write(pattern(6 * MIB, 1)), remote.read()]
    FAULTS[fault](cabled.cables[1])
    assert np.array_equal((await asyncio.gather(*work))[1], pattern(6 * MIB, 1))

    cabled.cables[1].mend()
    before = cabled.to_server.rails[1].bytes_sent
    async with asyncio.timeout(30):
        while cabled.to_server.rails[1].bytes_sent < before + MIB:
            await remote.write(pattern(6 * MIB, 2))
    assert np.array_equal(memory, pattern(6 * MIB, 2))


async def test_failover_needs_no_event_loop(cabled):
    memory, data = np.zeros(6 * MIB, np.uint8), pattern(6 * MIB)
    cabled.cables[0].silence()
    write = expose(cabled, memory).write(data)
    cabled.cables[1].cut()
    deadline = time.monotonic() + 20
    while not np.array_equal(memory, data):
        assert time.monotonic() < deadline
        time.sleep(0.01)
    await write


@pytest.mark.parametrize("fault", ["cut", "silent"])
async def test_changes_of_state_are_events_and_log_lines(cabled, fault, caplog):
    caplog.set_level(logging.INFO, "aiotbrdma")
    cable, events = cabled.cables[2], cabled.to_server.rail_events()
    FAULTS[fault](cable)
    down = await anext(events)
    cable.mend()
    up = await anext(events)
    assert [(down.url, down.state), (up.url, up.state)] == [(cable.url, "down"), (cable.url, "up")]
    assert f"rail {cable.url} to 'server' is down: {down.detail}" in caplog.text
    assert f"rail {cable.url} to 'server' is up" in caplog.text
    await eventually(lambda: states(cabled.to_client) == ["up"] * 3)
    await cabled.to_server.close()
    assert [event async for event in events] == []


@pytest.mark.parametrize("fault", ["cut", "silent"])
async def test_with_every_rail_down_work_waits_for_one(cabled, fault):
    counter = np.zeros(1, np.int64)
    word = expose(cabled, counter)[0]
    for cable in cabled.cables:
        FAULTS[fault](cable)
    work = asyncio.gather(*(word.fetch_add(1) for _ in range(100)))
    assert await stays_pending(work, 0.3)
    cabled.cables[0].mend()
    assert await work == list(range(100))


@pytest.mark.parametrize("fault", ["cut", "silent", "deaf"])
async def test_after_peer_timeout_all_that_is_pending_fails(fault):
    async with connected_pair(peer_timeout=0.4) as pair:
        remote = expose(pair, np.zeros(MIB, np.uint8))
        for cable in pair.cables:
            FAULTS[fault](cable)
        pending = [
            remote.write(pattern(MIB)),
            remote.read(),
            pair.to_server.recv(),
            pair.to_client.recv(),
        ]
        outcomes = await asyncio.gather(*pending, return_exceptions=True)
        assert [type(outcome) for outcome in outcomes] == [rdma.PeerLostError] * 4


@pytest.mark.one_loop
async def test_an_idle_connection_outlives_its_timers_and_its_rails():
    async with connected_pair(peer_timeout=1) as pair:
        for cable in pair.cables:
            cable.cut()
            await asyncio.sleep(0.6)
            cable.mend()
            await eventually(lambda: states(pair.to_server) == ["up", "up"])
        await expose(pair, bytearray(1)).write(b"x")


async def test_a_late_copy_touches_nothing(cabled):
    memory, out = np.zeros(4 * MIB, np.uint8), np.zeros(4 * MIB, np.uint8)
    remote, held = expose(cabled, memory), cabled.cables[0]
    await remote.write(pattern(4 * MIB))

    def hold_after(nbytes, direction):
        def alter(data, way):
            nonlocal nbytes
            if way == direction and 0 < nbytes <= len(data):
                held.silence(direction)  # in the middle of a stripe
            nbytes -= len(data) * (way == direction)
            return data

        held.alter = alter

    for direction, array, start in [
        ("to_server", memory, lambda: remote.write(pattern(4 * MIB, 1))),
        ("to_client", out, lambda: remote.read(out)),
    ]:
        hold_after(20_000, direction)
        resent = cabled.to_server.rails[0].retransmits
        while cabled.to_server.rails[0].retransmits == resent:
            await start()
        end = cabled.to_client if array is memory else cabled.to_server
        received = sum(rail.bytes_received for rail in end.rails)
        array[:] = 7
        held.mend()
        await eventually(lambda: sum(rail.bytes_received for rail in end.rails) > received)  # noqa: B023
        await asyncio.sleep(0.05)
        assert (array == 7).all()


@pytest.mark.one_loop
@pytest.mark.parametrize("encrypt", [False, True])
@pytest.mark.parametrize("harm", ["flip", "drop", "repeat"])
@pytest.mark.slow
async def test_no_operation_completes_with_damaged_data(harm, encrypt):
    chance, harmed = random.Random(harm), []

    def alter(data, _):
        if chance.random() > 0.01 + len(data) / (3 * MIB):
            return data
        harmed.append(at := chance.randrange(len(data)))
        span = chance.choice([1, 56, 4096])
        middle = {
            "flip": bytes([data[at] ^ 4]) + data[at + 1 : at + span],
            "drop": b"",
            "repeat": data[at : at + span] * 2,
        }
        return data[:at] + middle[harm] + data[at + span :]

    async with connected_pair(rails=3, encrypt=encrypt, peer_timeout=60) as pair:
        await eventually(lambda: states(pair.to_server) == ["up"] * 3)
        for cable in pair.cables:
            cable.alter = alter
        await run_load(pair.server, pair.to_client, pair.to_server, lambda: len(harmed) > 25)


async def test_damage_is_let_through_only_where_checksums_were_turned_off():
    async with connected_pair(rails=1) as pair:
        cable, memory = pair.cables[0], np.zeros(1000, np.uint8)
        remote, harms = expose(pair, memory), []

        def alter(data, _):
            return (
                data.replace(b"AAAA", b"ABBA", 1)
                if b"AAAA" in data and harms and harms.pop()
                else data
            )

        cable.alter = alter
        harms.append(True)
        await remote.write(b"A" * 1000)
        assert memory.tobytes() == b"A" * 1000
        assert pair.to_server.rails[0].retransmits == 1

        await pair.to_server.add_rail(cable.url + "?checksum=off")
        await pair.to_server.remove_rail(cable.url)
        harms.append(True)
        await remote.write(b"A" * 1000)
        assert memory.tobytes().startswith(b"ABBA")


async def test_memory_that_keeps_changing_causes_no_error(cabled):
    memory, stop = np.zeros(MIB // 2, np.int64), threading.Event()
    remote, other = expose(cabled, memory), expose(cabled, np.zeros_like(memory))
    events = cabled.to_server.rail_events()

    def rewrite():
        while not stop.is_set():
            np.add(memory, 1, out=memory)

    rewriting = asyncio.create_task(asyncio.to_thread(rewrite))
    try:
        while sum(rail.retransmits for rail in cabled.to_server.rails) < 20:
            await remote.read()
            await other.write(memory)
    finally:
        stop.set()
        await rewriting
    await cabled.to_server.close()
    assert [event async for event in events] == []


@pytest.mark.one_loop
async def test_everything_happens_once_through_random_faults(cabled):
    async def harm():
        chance = random.Random(3)
        for _ in range(40):
            cable = chance.choice(cabled.cables)
            chance.choice(list(FAULTS.values()))(cable)
            await asyncio.sleep(chance.random() * 0.05)
            chance.choice(cabled.cables).mend()
        for cable in cabled.cables:
            cable.mend()

    harming = asyncio.create_task(harm())
    await run_load(cabled.server, cabled.to_client, cabled.to_server, harming.done)


async def test_removing_a_rail_is_explained_when_it_cannot_be(cabled):
    with pytest.raises(ValueError, match=cabled.cables[0].url):
        await cabled.to_server.remove_rail("tcp://127.0.0.1:1")
    for cable in cabled.cables[1:]:
        await cabled.to_server.remove_rail(cable.url)
    with pytest.raises(ValueError, match="last rail"):
        await cabled.to_server.remove_rail(cabled.cables[0].url)


async def test_a_rail_that_the_listener_removed_while_it_was_down_stays_away(cabled):
    await eventually(lambda: len(cabled.to_client.rails) == 3)
    for cable in cabled.cables:
        cable.cut()
    await eventually(lambda: states(cabled.to_client) == ["down"] * 3)
    await cabled.to_client.remove_rail(cabled.to_client.rails[0].url)
    for cable in cabled.cables:
        cable.mend()
    await eventually(lambda: states(cabled.to_server) == states(cabled.to_client) == ["up"] * 2)


async def test_rail_events_hold_nothing_from_before_they_were_asked_for():
    for _ in range(10):
        async with connected_pair(rails=3) as pair:
            events = pair.to_server.rail_events()
            pair.cables[0].cut()
            assert (await anext(events)).state == "down"
