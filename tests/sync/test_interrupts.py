"""Ctrl-C at random moments of blocking calls. Each test has a process, for the signals' sake."""

import contextlib
import json
import random
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import aiotbrdma as rdma
from aiotbrdma import sync

from support import KIB, pattern, shm_url
from support.pairs import ANY_PORT
from support.processes import spawn

PACKAGE = str(Path(rdma.__file__).parent)
INTERRUPTS = 1500
SIZES = [8, 100, 5 * KIB, 300 * KIB]
POISON = 0xEE


class Interrupter:
    """Its delays follow how long the calls take, so that they fall anywhere within them."""

    def __init__(self):
        self.count, self._random, self._span = 0, random.Random(0), 1e-4
        self._is_armed = False

    def arm(self, delay, interval=0):
        signal.signal(signal.SIGALRM, self._handle)
        self._is_armed = True
        signal.setitimer(signal.ITIMER_REAL, delay, interval)

    def disarm(self):
        self._is_armed = False
        signal.setitimer(signal.ITIMER_REAL, 0)

    def _handle(self, _, frame):
        # Between our own lines a result would be lost through no fault of the package.
        while frame and not frame.f_code.co_filename.startswith(PACKAGE):
            frame = frame.f_back
        # Another thread may take the signal, and pass it on only after the call has ended.
        if frame and self._is_armed:
            raise KeyboardInterrupt

    def attempt(self, call, *arguments, **options):
        """Returns the result in a list, which is empty if the call was interrupted."""
        try:
            self.arm(1e-6 + self._random.random() * self._span)
            result = call(*arguments, **options)
        except KeyboardInterrupt:
            self.count, self._span = self.count + 1, self._span * 1.03
            return []
        finally:
            self.disarm()
        # Shorter delays would all end before the call begins, and the span shrink for ever.
        self._span = max(self._span * 0.95, 2e-5)
        return [result]


@contextlib.contextmanager
def ends(kind):
    with sync.Endpoint() as server, sync.Endpoint() as client:
        listener = server.listen(shm_url() if kind == "shm" else ANY_PORT)
        to_server = client.connect(*listener.urls)
        yield server, to_server, listener.accept()
        to_server.abort()


def outcome_of(function, *arguments):
    with spawn(function, *arguments) as process:
        output, _ = process.communicate(timeout=100)
    assert process.returncode == 0
    return json.loads(output)


def numbered(number):
    return number.to_bytes(4, "little") * (SIZES[number % len(SIZES)] // 4)


def interrupt_transfers(kind):
    interrupter, sizes = Interrupter(), random.Random(1)
    with ends(kind) as (server, to_server, _):
        memory = np.full(max(SIZES), 1, np.uint8)
        whole = to_server.attach(server.register(memory, access="rwa").token)
        while interrupter.count < INTERRUPTS:
            remote = whole[: (size := sizes.choice(SIZES))]
            for call in (remote.read, remote.write):
                buffer = bytearray(b"\1" * size)
                interrupter.attempt(call, buffer)
                buffer[:] = poison = bytes([POISON]) * size
                whole[:0].write(b"", fence=True)
                assert buffer == poison, "a read stored after it had ended"
                assert memory.max() == 1, "a write loaded after it had ended"
                buffer.clear()  # which fails while it is exported
    return interrupter.count


def interrupt_receives(kind, call):
    interrupter, enough = Interrupter(), threading.Event()
    with ends(kind) as (server, to_server, to_client), ThreadPoolExecutor() as pool:
        remote = to_server.attach(server.register(bytearray(1), access="w").token)
        ahead = threading.Semaphore(3)

        def feed():
            number = 0
            while ahead.acquire() and not enough.is_set():
                if call == "notification":
                    remote.write(b"x", imm=number)
                else:
                    to_server.start_send(numbered(number))
                number += 1

        pool.submit(feed)
        number, buffer = 0, bytearray(max(SIZES))
        try:
            while interrupter.count < INTERRUPTS:
                arguments = [buffer] * (call == "recv_into")
                for got in interrupter.attempt(getattr(to_client, call), *arguments, timeout=30):
                    if call == "notification":
                        assert got.imm == number
                    else:
                        assert (buffer[:got] if arguments else got) == numbered(number)
                    number += 1
                    ahead.release()
                buffer.append(buffer.pop())  # which fails while it is exported
        finally:
            enough.set()
            ahead.release()
    return number


def interrupt_sends(kind):
    interrupter, number, sent = Interrupter(), 0, []
    with ends(kind) as (_, to_server, to_client), ThreadPoolExecutor() as pool:

        def drain():
            arrived = []
            while message := to_client.recv(timeout=30):
                arrived.append(int.from_bytes(message[:4], "little"))
                assert message == numbered(arrived[-1])
            return arrived

        draining = pool.submit(drain)
        while interrupter.count < INTERRUPTS:
            message = bytearray(numbered(number := number + 1))
            sent += [number] * len(interrupter.attempt(to_server.send, message, timeout=30))
            message[:] = bytes([POISON]) * len(message)
            message.clear()
        to_server.send(b"", timeout=30)
        arrived = draining.result()
    assert arrived == sorted(set(arrived))
    assert set(sent) <= set(arrived)
    return len(sent)


@pytest.mark.parametrize("kind", ["shm", "tcp"])
def test_an_interrupted_read_or_write_leaves_its_buffer_alone(kind):
    assert outcome_of(interrupt_transfers, kind) >= INTERRUPTS


@pytest.mark.parametrize(
    ("kind", "call"),
    [("shm", "recv"), ("tcp", "recv"), ("tcp", "recv_into"), ("shm", "notification")],
)
def test_an_interrupted_receive_loses_nothing(kind, call):
    assert outcome_of(interrupt_receives, kind, call) > INTERRUPTS / 10


@pytest.mark.parametrize("kind", ["shm", "tcp"])
def test_an_interrupted_send_arrives_whole_or_not_at_all(kind):
    assert outcome_of(interrupt_sends, kind) > INTERRUPTS / 10


def interrupt_setting_up():
    calls = {name: Interrupter() for name in ("connect", "accept", "register")}
    with sync.Endpoint(peer_timeout=1000) as server, sync.Endpoint() as client:
        listener = server.listen(ANY_PORT)
        for number in range(150):
            while not (made := calls["connect"].attempt(client.connect, *listener.urls)):
                pass
            made[0].send(greeting := str(number).encode())
            while True:
                # One that was given up may be accepted too, but it must end at once.
                for connection in calls["accept"].attempt(listener.accept, timeout=30):
                    with contextlib.suppress(rdma.ConnectionClosedError):
                        assert connection.recv(timeout=30) == greeting
                        break
                else:
                    continue
                break
            made[0].close()
            # The name would be taken if an interrupted call had left its region behind.
            while not (made := calls["register"].attempt(server.register, b"memory", "name")):
                pass
            made[0].close()
    return min(interrupter.count for interrupter in calls.values())


@pytest.mark.slow
def test_an_interrupted_connect_accept_or_register_leaves_nothing_behind():
    assert outcome_of(interrupt_setting_up) > 50


def interrupt_iterators():
    interrupter = Interrupter()
    with ends("tcp") as (server, to_server, _):
        (url,) = (listener := server.listen(ANY_PORT)).urls
        events, connections = to_server.rail_events(), iter(listener)
        for _ in range(50):
            to_server.add_rail(url)
            to_server.remove_rail(url)
            for state in ("up", "down"):
                while not (got := interrupter.attempt(next, events)):
                    pass
                assert got[0].state == state
        interrupter.arm(0.05, 1)
        with pytest.raises(KeyboardInterrupt):
            next(connections)
        interrupter.disarm()
        server.connect(url)
        assert next(connections).peer == server.name
    return interrupter.count


def test_an_interrupted_iterator_goes_on():
    assert outcome_of(interrupt_iterators) > 10


def interrupt_collectives(count):
    interrupter, meeting, rounds = Interrupter(), shm_url(), 60

    def join(endpoint, rank):
        return sync.Group.join(endpoint, rank=rank, size=2, rendezvous=meeting, listen=[shm_url()])

    def take_part(group):
        with contextlib.suppress(rdma.RdmaError):
            while True:
                group.all_reduce(array := np.ones(count))
                assert array.min() == array.max() == 2

    with sync.Endpoint() as here, sync.Endpoint() as there, ThreadPoolExecutor() as pool:
        joining = pool.submit(join, there, 1)
        worlds = join(here, 0), joining.result()
        for _ in range(rounds):
            ours, theirs = (world.subgroup([0, 1]) for world in worlds)
            theirs.timeout = 30
            other = pool.submit(take_part, theirs)
            while interrupter.attempt(ours.all_reduce, array := np.ones(count)):
                assert array.min() == array.max() == 2
            array.view(np.uint8)[:] = poison = pattern(array.nbytes)
            time.sleep(0.001)
            ours.close()
            other.result()
            assert np.array_equal(array.view(np.uint8), poison)
    return interrupter.count


@pytest.mark.parametrize("count", [4, 100_000])
def test_an_interrupted_collective_leaves_its_array_alone_and_hangs_no_one(count):
    assert outcome_of(interrupt_collectives, count) == 60
