"""A stream's life, through seeded orders of everything that can befall it, in virtual time."""

import functools

import pytest

from aiotbrdma._rails.stream_life import LONGEST_SPACING, Life, State

from support.stream_model.driver import CLOSE
from support.stream_model.world import PEER_TIMEOUT, World

every_generation = pytest.mark.parametrize("generation", [72, 73, 74])
# The longest rest, an unanswered handshake before and after it, and a peer that is given up.
RETURN_SECONDS = LONGEST_SPACING + 2 * 5 + PEER_TIMEOUT


def busy_loop(world):
    process = world.random.choice([world.client, world.listener])
    process.loop.busy_until = max(process.loop.busy_until, world.clock.now + pause(world))


def close_connection(world):
    end = world.random.choice([world.connection, world.connection.other])
    end.process.loop.create_task(end.close())
    world.run(10, lambda: end.is_over)


def exit_process(world):
    process = world.random.choice([world.client, world.listener])
    process.exit()
    world.run(10, lambda: not process.loop.tasks)


def cancel_rail(world):
    end = world.connection
    rail = world.random.choice(end.rails)
    end.process.loop.run_now(functools.partial(end.remove_rail, rail))
    world.run(pause(world))
    end.add_rail(rail.url.place)


def stale_bytes(world):
    end = world.random.choice(world.random.choice(world.cables).ends)
    if not end.user:
        end.frames += world.random.choices([CLOSE, b"\x89TBRPKT\n", bytes(4096)], k=3)


def lose_frames(world):
    world.random.choice(world.cables).loss = world.random.choice([0, 0, 0.3, 1])


def replug(world):
    cable = world.random.choice(world.cables)
    cable.plug(False)
    world.disturb()
    world.run(pause(world))
    cable.plug(True)
    world.disturb()


def run_out_of_rings(world):
    cable = world.random.choice(world.cables)
    cable.has_rings = not cable.has_rings


def stop_process(world):
    process = world.random.choice([world.client, world.listener])
    process.stop(pause(world))
    world.disturb()
    world.clock.at(process.stopped_until, world.disturb)


def kill_process(world):
    world.disturb()
    world.random.choice([world.client, world.listener]).kill()


def pause(world):
    return world.random.random() * world.random.choice([0, 0.01, 0.05, 0.5, 2, 8])


# In a round of only these, nothing excuses a CLOSE that finds no open end.
EVERYDAY = [busy_loop, close_connection, exit_process, cancel_rail, stale_bytes]
FAULTS = [lose_frames, replug, run_out_of_rings, stop_process, kill_process]


def play(seed):
    world = World(seed)
    events = EVERYDAY + FAULTS * (seed % 3)
    steps = world.random.randint(1, 8)
    for _ in range(steps):
        if not world.is_connected:
            world.connect()
        world.run(pause(world))
        if world.is_connected:
            world.random.choice(events)(world)
    world.run(pause(world))

    for cable in world.cables:
        cable.loss, cable.has_rings = 0, True
    if not world.is_connected:
        world.connect()
    world.run(8.1, lambda: all(p.loop.busy_until < world.clock.now for p in world.processes))
    world.run(RETURN_SECONDS, world.all_are_up)
    assert world.all_are_up(), f"seed {seed}: a mended stream did not return"
    assert world.opens() <= 4 + 3 * steps, f"seed {seed}: it was reopened too often"

    close_connection(world)
    world.run(PEER_TIMEOUT + 3)
    assert not world.open_ends(), f"seed {seed}: an idle endpoint holds a stream"
    for process in (world.client, world.listener):
        process.exit()
    world.run(11)
    assert not any(process.loop.tasks for process in world.processes), f"seed {seed}"


@pytest.mark.parametrize(
    "first", [pytest.param(n, marks=[pytest.mark.slow] * (n > 0)) for n in range(0, 10_000, 250)]
)
def test_no_order_of_events_breaks_an_invariant(first):
    for seed in range(first, first + 250):
        play(seed)


@every_generation
def test_a_stream_that_stays_silent_is_reopened_ever_more_rarely(generation):
    world = World(1, cables=1, generation=generation, busy_poll=False)
    world.connect()
    world.run(2)
    world.cables[0].loss = 1
    world.run(100)
    early = world.opens()
    world.run(10 * LONGEST_SPACING)
    assert 3 <= early <= 10
    assert 5 <= world.opens() - early <= 10
    world.cables[0].loss = 0
    world.run(RETURN_SECONDS, world.all_are_up)
    assert world.all_are_up()
    world.client.kill()
    world.listener.kill()
    world.run(11)


def test_the_model_notices_a_listener_that_does_not_follow_a_close(monkeypatch):
    monkeypatch.setattr(Life, "peer_closed", lambda life, is_final: life.release())
    with pytest.raises(AssertionError, match="went to an end that was not open"):
        list(map(play, range(0, 300, 3)))


def test_what_is_given_up_while_it_is_being_opened_is_closed_afterwards():
    life = Life()
    life.open(0)
    life.shut()
    assert life.state is State.OPENING
    life.opened(0, is_spoiled=False)
    assert life.state is State.CLOSING
