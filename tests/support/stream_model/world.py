"""A listener and its clients, the connections between them, and what can befall them."""

import asyncio
import contextlib
import functools
import json
import math
import random

from aiotbrdma._rails import tb
from aiotbrdma._rails.rail import DialAttempt
from aiotbrdma._rails.stream import Stream, Streams
from aiotbrdma._rails.stream_pairing import Pairing
from aiotbrdma._rails.url import RailUrl

from support.stream_model.clock import Clock, Loop
from support.stream_model.driver import Cable, Device, Engine

PEER_TIMEOUT = 10


class ModelStream(Stream):
    """Its thread is a chain of events."""

    def __init__(self, process, device):
        super().__init__(device)
        self.clock, self._process, self._due = process.loop.time, process, math.inf
        device.stream = self

    def _start(self):
        pass

    def poke(self):
        self._step_at(self.clock() + self._process.world.random.random() / 200)

    _wake = poke

    def _step_at(self, when):
        if (when := max(when, self.clock())) < self._due:
            self._due = when
            self._process.on_thread(functools.partial(self._come, when), when - self.clock() + 1e-6)

    def _come(self, when):
        if when == self._due:
            self._due = math.inf
            blocked_until = self.device.blocked_until
            self._step_at(blocked_until if self.clock() < blocked_until else self.step())


class Process(Streams):
    """An endpoint, with one end of every cable."""

    can_be_asked = True

    def __init__(self, world, side):
        super().__init__()
        self.world, self.streams, self.loop = world, self, Loop(world.clock, world.random)
        self.stopped_until, self.is_gone = 0, False
        self.ends, self.acceptors = [], []
        world.processes.append(self)
        for number, cable in enumerate(world.cables):
            make = functools.partial(ModelStream, self, Device(cable, side))
            self._by_name[str(number)] = self.loop.run_now(make)
        if side:
            self.loop.create_task(self._listen())

    def on_thread(self, action, after=0):
        def run():
            if self.world.clock.now < self.stopped_until:
                self.world.clock.at(self.stopped_until, run)
            else:
                action()

        self.world.clock.at(self.world.clock.now + after, run)

    async def _listen(self):
        self.acceptors = [await tb.listen(RailUrl("tb", name), self) for name in self._by_name]

    def greet(self, wire):
        async def receive():
            with contextlib.closing(wire):
                async with asyncio.timeout(10):
                    await wire.receive(1)
                    wire.send(b"h")
                    rail = (await wire.receive(4)).decode()
                end = next((e for e in self.ends if rail in e.known and not e.is_over), None)
                wire.send(b"y" if end else b"n")
                if end:
                    end.drop(rail)
                    end.engines[rail] = wire.make_rail(Engine(self, wire.attempt))

        self.loop.create_task(receive())

    def stop(self, seconds):
        self.stopped_until = self.world.clock.now + seconds
        self.loop.busy_until = max(self.loop.busy_until, self.stopped_until)

    def kill(self):
        self.is_gone = True
        self.stopped_until = self.loop.busy_until = 0
        for stream in self:
            stream.device.close()
            stream.device.is_dead = True
        for end in self.ends:
            self.loop.run_now(functools.partial(end.finish, told_after=PEER_TIMEOUT))
        for task in list(self.loop.tasks):
            task.cancel()
        self.shut()

    def exit(self):
        """As ConnectionTable.close."""

        async def close():
            for end in self.ends:
                await end.close()
            for acceptor in self.acceptors:
                acceptor.close()
            await self.until_returned(0.6)
            for end in self.ends:
                for engine in end.engines.values():
                    engine.end()
            self.shut()
            await self.until_closed()

        self.is_gone = True
        self.loop.create_task(close())


class Rail:
    def __init__(self, end, number):
        self.end, self.url, self.id = end, RailUrl("tb", str(number)), end.process.world.new_id()
        self.attached_at, self.has_spoken, self.opener = None, False, None

    @property
    def needs_dialling(self):
        engine = self.end.engines.get(self.id)
        return not (engine and engine.is_up)

    def check_still_down(self):
        if not self.needs_dialling:
            raise ConnectionAbortedError

    def detach(self):
        self.end.drop(self.id)

    async def keep_up(self):
        end, process = self.end, self.end.process
        while True:
            if self.needs_dialling:
                with contextlib.suppress(OSError):
                    attempt = DialAttempt(self, [], end.pairing, end.ask)
                    with contextlib.closing(await tb.dial(attempt)) as wire:
                        wire.send(b"h")
                        await wire.receive(1)
                        wire.send(self.id.encode())
                        if await wire.receive(1) == b"y":
                            end.engines[self.id] = wire.make_rail(Engine(process, wire.attempt))
                            self.attached_at = process.loop.time()
            await asyncio.sleep(process.world.random.uniform(0.125, 0.25))


class ConnectionEnd:
    """As Peer, on a rail that is not a stream and that never fails."""

    def __init__(self, process):
        self.process, self.other, self.is_over = process, None, False
        self.rails, self.engines, self.known, self._tasks = [], {}, set(), {}
        self.pairing = Pairing(process, self.rails, self.ask, self.spawn)
        process.ends.append(self)

    def spawn(self, work, name):
        task = self._tasks[name, id(work)] = self.process.loop.create_task(work)
        if self.is_over:
            task.cancel()
        return task

    async def ask(self, topic, **fields):
        world, reply = self.process.world, self.process.loop.create_future()

        async def answer():
            await asyncio.sleep(world.delay)
            result = {}
            if topic == "tb":
                for rail, engine in list(self.other.engines.items()):
                    if rail == fields["rail"] or not engine.is_up:
                        self.other.drop(rail)
                streams = tb.streams_of(self.other.process.acceptors)
                result = await self.other.pairing.answer(streams, **json.loads(json.dumps(fields)))
            await asyncio.sleep(world.delay)
            self.process.loop.call_soon(lambda: reply.done() or reply.set_result(result))

        self.other.spawn(answer(), "answer")
        return await reply

    def drop(self, rail_id):
        if engine := self.engines.pop(rail_id, None):
            engine.end()

    def add_rail(self, number):
        self.rails.append(rail := Rail(self, number))
        self.other.known.add(rail.id)
        rail.task = self.spawn(rail.keep_up(), "dialler")

    def remove_rail(self, rail):
        self.rails.remove(rail)
        rail.task.cancel()
        if engine := self.engines.get(rail.id):
            engine.part()
        self.pairing.release()

    async def close(self):
        began = self.process.loop.time()
        await self.pairing.settle()
        self.process.world.disturb(self.process.loop.time() - began >= 0.999)
        self.finish(told_after=self.process.world.delay)

    def finish(self, told_after=None):
        if self.is_over:
            return
        self.is_over = True
        for engine in self.engines.values():
            engine.part()
        for task in self._tasks.values():
            task.cancel()
        self.pairing.release(all=True)
        if told_after is not None:
            self.other.process.loop.call_later(told_after, self.other.finish)


class World:
    def __init__(self, seed, *, cables=None, **driver):
        self.seed, self.random, self.clock = seed, random.Random(seed), Clock()
        pick = self.random.choice
        generation = driver.pop("generation", None) or pick([72, 73, 74])
        driver = {
            "generation": generation,
            "busy_poll": generation != 72 and pick([False, False, True]),
            "is_known": pick([True, True, False]),
        } | driver
        self.cables = [Cable(self, n, **driver) for n in range(cables or pick([1, 1, 2, 3]))]
        self.has_one_cable = len(self.cables) == 1
        self.delay = pick([0.0001, 0.002, 0.03])
        self.processes, self.violations, self._disturbed_at, self._ids = [], [], 0, 0
        self.listener, self.client = Process(self, 1), Process(self, 0)
        self.connection = None
        self.run(0.1)

    def new_id(self):
        self._ids += 1
        return f"{self._ids:04}"

    def disturb(self, does=True):
        """Something has happened after which a CLOSE may find no open end."""
        self._disturbed_at = self.clock.now if does else self._disturbed_at

    def was_disturbed_since(self, opened_at):
        return self._disturbed_at >= opened_at - 1

    def check(self, holds, complaint):
        if not holds:
            self.violations.append(f"seed {self.seed}, at {self.clock.now:.3f}: {complaint}")

    def run(self, seconds, until=lambda: False):
        self.clock.run(seconds, until)
        for process in self.processes:
            for error in process.loop.errors:
                raise AssertionError(f"seed {self.seed}") from error
        assert not self.violations, self.violations

    def connect(self):
        if self.listener.is_gone:
            self.listener = Process(self, 1)
        if self.client.is_gone:
            self.client = Process(self, 0)
        ours, theirs = ConnectionEnd(self.client), ConnectionEnd(self.listener)
        ours.other, theirs.other, self.connection = theirs, ours, ours
        for number in range(len(self.cables)):
            ours.add_rail(number)

    @property
    def is_connected(self):
        ends = [self.connection, self.connection.other] if self.connection else []
        return bool(ends) and not any(end.is_over or end.process.is_gone for end in ends)

    def all_are_up(self):
        return not any(rail.needs_dialling for rail in self.connection.rails)

    def open_ends(self):
        return sum(bool(end.user) for cable in self.cables for end in cable.ends)

    def opens(self):
        return max(end.opens for cable in self.cables for end in cable.ends)
