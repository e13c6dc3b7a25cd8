"""All that a relay parses: records and orders from other relays, and its programs' messages.
Whatever records get in, the map and the routes must bear."""

import asyncio
import contextlib
import inspect
import json
import socket
import sys

import atheris

from aiotbrdma._cli import relay_checks
from aiotbrdma._control.routing import map as maps
from aiotbrdma._control.routing import routes
from aiotbrdma._rails import local_sockets
from aiotbrdma._relay import announcer, circuits
from aiotbrdma._relay.hosts import Hosts
from aiotbrdma.thunderbolt import Topology

IDS = [maps.this_host(), *(f"{number:012x}" for number in range(40))]
ODD = [None, True, -1, 2**70, 1e400, float("nan"), "", "\x1b[2J", "\ud800", "a" * 300, [], {}, [[]]]
LOOP = asyncio.new_event_loop()


def spoil(choices, value):
    """Mostly it stays as it is."""
    if not choices.ConsumeIntInRange(0, 127) ^ 127:
        return choices.PickValueInList(ODD)
    if isinstance(value, list | tuple):
        return [spoil(choices, each) for each in value]
    if isinstance(value, dict):
        return {name: spoil(choices, each) for name, each in value.items()}
    return value


def some_id(choices):
    return IDS[choices.ConsumeIntInRange(0, choices.PickValueInList([4, 4, len(IDS) - 1]))]


def some_link(choices):
    name, rate = (
        choices.PickValueInList(["left", "tb://a"]),
        choices.PickValueInList([1, 1e5, 9e14]),
    )
    return maps.Link((maps.Part(name, not choices.ConsumeBool(), rate, "10.0.0.1"),))


def take_records(choices):
    hosts = Hosts("here", 1)
    for version in range(choices.ConsumeIntInRange(0, 48)):
        links = {some_id(choices): some_link(choices) for _ in range(4)}
        name = choices.PickValueInList(["here", "box", "other"])
        record = maps.Host(some_id(choices), version, name, 1, ("10.0.0.1", "fe80::1%x"), links)
        if record.id == hosts.here:
            for to in links.keys() - {hosts.here}:
                hosts.publish_link(to, links[to])
        with contextlib.suppress(ConnectionError):
            hosts.take(maps.read_host(json.loads(json.dumps(spoil(choices, record)))))
    assert len(hosts.records) <= maps.MAX_HOSTS
    map = maps.Map(hosts.here, hosts.records.values(), is_live=choices.ConsumeBool())
    for far in sorted(map.hosts.keys() - {hosts.here})[:4]:
        assert map.why_unreached(far).isprintable()
        for route in routes.choose(map, far, choices.PickValueInList([0, 1e5])):
            assert len(set(route.hosts)) == len(route.hosts) <= maps.MAX_RELAYS_ON_A_PATH
            assert route.relays or route.is_direct
    for finding in relay_checks._with_relay(hosts.map, Topology((), (), False)):
        assert finding.text.isprintable()


def take_order(choices):
    relays = [some_id(choices) for _ in range(choices.ConsumeIntInRange(0, 20))]
    given = circuits.Order(relays, some_id(choices), 1, stream="s" * choices.ConsumeBool())
    with contextlib.suppress(ConnectionError):
        order = circuits.read_order(spoil(choices, given._asdict()))
        assert len(set(order.relays)) == len(order.relays) <= maps.MAX_RELAYS_ON_A_PATH
        assert "".join([*order.relays, order.host, *order[3:]]).isprintable()


async def take_bytes(data):
    for stream in (data, len(data).to_bytes(4, "little") + data):
        ours, theirs = socket.socketpair(type=socket.SOCK_STREAM | socket.SOCK_NONBLOCK)
        with ours, theirs, contextlib.suppress(ConnectionError):
            theirs.sendall(stream)
            theirs.shutdown(socket.SHUT_WR)
            circuits.read_order(await local_sockets.receive(ours, limit=4096))
    listening = announcer.Announcer(None, "00" * 16, 1, None, lambda id, url: str(url))
    with socket.socket(type=socket.SOCK_DGRAM) as sock:
        sock.bind(("127.0.0.1", 0))
        for datagram in (data, b"TBR>\x01" + data[:18]):
            sock.sendto(datagram, sock.getsockname())
            listening._hear(sock, "lo")


def fuzz(data):
    take_records(atheris.FuzzedDataProvider(data))
    take_order(atheris.FuzzedDataProvider(data))
    LOOP.run_until_complete(take_bytes(data))


if __name__ == "__main__":
    for holder in (maps, maps.Map, routes, circuits, Hosts, local_sockets):
        for _, function in inspect.getmembers(holder, inspect.isfunction):
            if function.__module__.startswith("aiotbrdma"):
                atheris.instrument_func(function)
    atheris.Setup([*sys.argv, "-len_control=0", "-max_len=2048"], fuzz)
    atheris.Fuzz()
