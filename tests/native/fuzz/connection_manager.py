"""A peer that has the secret and says anything to the connection manager, while the program makes
any call; and a stranger who sends anything to a beacon."""

import asyncio
import contextlib
import inspect
import socket
import sys
from types import SimpleNamespace

import atheris

from aiotbrdma._control.discovery.beacon import Beacon
from aiotbrdma._engine import packets
from aiotbrdma._engine.packets import Address, Packet, Request
from aiotbrdma.verbs._setup import manager, ports

STEPS = ["request", "reply", "ready", "reject", "disconnect", "other"]
CALLS = [Request.LISTEN, Request.ACCEPT, Request.REJECT, Request.ESTABLISH, Request.DISCONNECT]
SPACES = [0x106, 0x111]
LOOPBACK = Address(bytes([127, 0, 0, 1]).ljust(16, b"\0"), family=socket.AF_INET)
GID = bytes(range(16))
LOOP = asyncio.new_event_loop()


def terms_for(space):
    return (bytes(10) + space.to_bytes(2, "little")).ljust(packets.TERMS_BYTES, b"\0")


class Rig:
    """The connection is gone, so each answer is followed by the loss of its exchange."""

    def __init__(self, data):
        self.input = atheris.FuzzedDataProvider(data)
        self.numbers, self.bound, self.beacon = [1, 2], [], Beacon()
        table = SimpleNamespace(services=[], peers={}, peer_timeout=5.0)
        resolver = SimpleNamespace(gid=GID, tcp_port=1, loop=LOOP, connection_to=lambda _: None)
        self.manager = manager.ConnectionManager(table, resolver, self.report)
        for number, space in zip(self.numbers, SPACES, strict=True):
            bind = Packet(kind=Request.BIND, id=number, local=LOOPBACK, terms=terms_for(space))
            self.manager.call(bind)
            self.manager.call(Packet(kind=Request.LISTEN, id=number))
            self.bound.append(bind.local)

    def report(self, packet):
        assert Packet.unpack(bytes(packet)).id == packet.id
        self.numbers.append(packet.id)

    def pick(self, choices):
        return self.input.PickValueInList(choices)

    def spoil(self, data):
        """Mostly it stays as it is."""
        if self.input.ConsumeIntInRange(0, 7):
            return data
        at = self.input.ConsumeIntInRange(0, len(data))
        return data[:at] + self.input.ConsumeBytes(self.pick([1, 2, 3])) + data[at + 2 :]

    def hear(self):
        key = manager.Key(GID, self.pick([0, 1, 2, -1, 1 << 63]), self.input.ConsumeBool())
        addresses = self.spoil(bytes(LOOPBACK) + bytes(self.pick(self.bound)))
        terms, reason = self.spoil(terms_for(self.pick(SPACES))), self.pick([0, 8, 28, -1, 1 << 40])
        with contextlib.suppress(ConnectionError):
            self.manager.take(key, self.pick(STEPS), terms, reason, addresses)

    def connect(self):
        """As once the listener has been found."""
        key = manager.Key(GID, self.pick([0, 1, 2]), is_active=True)
        if key not in self.manager._exchanges:
            number, state = max(self.numbers) + 100, manager.State.REQUEST_SENT
            id = manager.Id(number, state, self.pick(SPACES), key=key)
            self.manager._ids[number] = self.manager._exchanges[key] = id
            self.numbers.append(number)

    def call(self):
        packet = Packet(kind=self.pick([*CALLS, Request.DESTROY]), id=self.pick(self.numbers))
        with contextlib.suppress(OSError):
            self.manager.call(packet)

    def ask_a_beacon(self):
        question = self.spoil(b"TBR?\x02\x01" + self.input.ConsumeBytes(34).ljust(34, b"\0"))
        with socket.socket(type=socket.SOCK_DGRAM | socket.SOCK_NONBLOCK) as stranger:
            stranger.sendto(question, ("127.0.0.1", 7471))
            self.beacon._hear(4)
            with contextlib.suppress(BlockingIOError):
                assert len(stranger.recv(100)) <= len(question)


async def play(data):
    rig = Rig(data)
    while rig.input.remaining_bytes():
        if action := rig.pick([rig.hear, rig.hear, rig.call, rig.connect, rig.ask_a_beacon, None]):
            action()
        else:
            await asyncio.sleep(0)
    rig.manager.close()
    rig.beacon.close()
    await asyncio.sleep(0)
    assert not any([rig.manager._ids, rig.manager._exchanges, rig.manager._unanswered])


def fuzz(data):
    troubles = []
    LOOP.set_exception_handler(lambda _, context: troubles.append(context))
    LOOP.run_until_complete(play(data))
    assert not troubles


if __name__ == "__main__":
    for holder in (manager.ConnectionManager, ports.Port, Beacon):
        for _, function in inspect.getmembers(holder, inspect.isfunction):
            atheris.instrument_func(function)
    atheris.Setup([*sys.argv, "-len_control=0", "-max_len=256"], fuzz)
    atheris.Fuzz()
