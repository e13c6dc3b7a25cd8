"""What `aiotbrdma doctor` draws of the hosts and cables, and says of the relay."""

import asyncio
import errno
import socket
from collections.abc import Iterator

from aiotbrdma import thunderbolt
from aiotbrdma._cli import display
from aiotbrdma._cli.finding import Finding, Status
from aiotbrdma._control import secret
from aiotbrdma._control.discovery.cluster import (
    Cluster,
    Way,
    read_cluster,
    read_report,
    relay_pid,
    this_host,
)
from aiotbrdma._control.discovery.interfaces import InterfaceFilter, read_interfaces
from aiotbrdma._errors import explain
from aiotbrdma._rails import paths, sockets
from aiotbrdma._rails.url import DEFAULT_PORT, PORTS, PROBE_PORT
from aiotbrdma._rails.wire import Fields
from aiotbrdma._relay.addresses import network_of
from aiotbrdma._relay.map import Hop, Map
from aiotbrdma._relay.records import End, read_record
from aiotbrdma._relay.routes import MUCH_SLOWER
from aiotbrdma._setup.rings import MTU

_SETUP = "sudo aiotbrdma setup"
_START = f"{_SETUP}, on every host"
_OPEN = (
    f"in a firewall that setup does not know, let through ICMPv6, UDP port {DEFAULT_PORT} and TCP "
    f"ports {PORTS[0]} to {PORTS[-1]}, on IPv4 and IPv6"
)
_UP, _DOWN = "=====", "==/=="
_PROBES, _PROBE_SECONDS = 3, 0.5


def check_relay(topology: thunderbolt.Topology) -> Iterator[Finding]:
    if relay_pid() is None:
        yield from _without_relay(topology)
        return
    try:
        report = asyncio.run(read_report())
        known, cluster = map_of(report), read_cluster(report)
    except (OSError, LookupError) as error:
        yield Finding("relay", "problem", explain(error), f"end that relay, and run {_SETUP}")
        return
    if trouble := report.get("trouble"):
        text, _, fix = trouble.rpartition("; ")
        yield Finding("relay", "problem", text or fix, fix if text else "")
    if report["secret"] != secret.default_source():
        text = f"the relay takes its secret from {report['secret']}, and your programs do not"
        yield Finding("relay", "note", text, f"if they should, end it, and run {_SETUP}")
    yield from _hosts(known)
    yield from describe_links(known)
    yield from asyncio.run(_forwarding(known, cluster))


def map_of(report: Fields) -> Map:
    return Map(this_host(), map(read_record, report["records"]))


def describe_links(map: Map) -> Iterator[Finding]:
    yield from _links(map)
    yield from _strangers(map)


def _without_relay(topology: thunderbolt.Topology) -> Iterator[Finding]:
    for cable in topology.cables:
        text = f"{socket.gethostname()} [{cable.name}] {_UP} {cable.peer_name or 'a host'}"
        yield Finding("map", "ok", text)
    if len({cable.peer_name or cable.peer_id for cable in topology.cables}) > 1:
        text = "the hosts on these cables can reach each other through this one only by relays"
    else:
        text = "no relay runs, so this host has no address in a cluster"
    yield Finding("relay", "note", text, _START)


def _hosts(map: Map) -> Iterator[Finding]:
    own, others = map.hosts[map.here], sorted(map.label(id) for id in map.reached - {map.here})
    at = f" at {own.address}" if own.address else ""
    reached = ", ".join(others) or "no other"
    text = f"the relay of {map.label(own.id)}, this host{at}, reaches {reached}"
    advice = f"{_SETUP} and `aiotbrdma pair`, on each host; {_OPEN}"
    is_alone = not others and not own.strangers
    yield Finding("relay", "ok" if others else "note", text, advice if is_alone else "")
    met = {map.interface(hop.near) for hop in map.hops if hop.near.host == map.here}
    met |= {stranger.interface for stranger in own.strangers}
    for cable in read_interfaces(InterfaceFilter(None)):
        if cable.is_usable and cable.name not in met and paths.is_thunderbolt(cable.name):
            text = f"no relay is heard on {cable.name}: none runs there, or a firewall blocks it"
            yield Finding("link", "problem", text, f"{_SETUP}, here and there; {_OPEN}")
    for bare in read_interfaces(InterfaceFilter(None)) if is_alone else ():
        if bare.is_up and not bare.addresses and not bare.why_not:
            text = f"no neighbour can be met on {bare.name}, which has not even an IPv6 address"
            fix = f"sudo sysctl net.ipv6.conf.{bare.name}.disable_ipv6=0, or give it any address"
            yield Finding("relay", "note", text, fix)
    for name in sorted({host.name for id, host in map.hosts.items() if map.label(id) == id}):
        twins = [f"{id} at {h.address or 'none'}" for id, h in map.hosts.items() if h.name == name]
        text = f"several hosts are named {name}, so only an address finds one: {', '.join(twins)}"
        yield Finding("relay", "problem", text, "aiotbrdma relay --name NAME, on each")
    for id in sorted(map.reached - map.addresses.keys()) if own.address else ():
        text = f"the relay of {map.label(id)} does not route, or has another --network"
        yield Finding("relay", "problem", text, "aiotbrdma doctor, there")


def _links(map: Map) -> Iterator[Finding]:
    hops = [
        hop
        for hop in map.hops
        if hop.near.host in map.reached
        and (hop.far.host not in map.reached or map.label(hop.near.host) < map.label(hop.far.host))
    ]
    fast = [hop for hop in hops if hop.rate * MUCH_SLOWER >= max(hop.rate for hop in hops)]
    fast.sort(key=lambda hop: (map.label(hop.near.host), map.label(hop.far.host), hop.near.port))
    working = {(hop.near.host, hop.far.host) for hop in fast if hop.is_up}
    pairs = {pair: pair in working for pair in ((hop.near.host, hop.far.host) for hop in fast)}
    for chain in _chains(map, pairs) if len(pairs) > 1 else ():
        yield Finding("map", "ok", chain)
    for hop in fast:
        yield from _link(map, hop)
    if slow := len(hops) - len(fast):
        text = f"{slow} much slower link{'s are' if slow > 1 else ' is'} in reserve"
        yield Finding("link", "ok", text)


def _chains(map: Map, pairs: dict[tuple[str, str], bool]) -> Iterator[str]:
    """Each pair is drawn once, so a line or a ring is one chain."""
    while pairs:
        ends = [id for pair in pairs for id in pair]
        at = min(ends, key=lambda id: (ends.count(id) % 2 == 0, id != map.here, map.label(id)))
        words = [map.label(at)]
        while pair := next((pair for pair in pairs if at in pair), None):
            at = pair[pair[0] == at]
            words += [_UP if pairs.pop(pair) else _DOWN, map.label(at)]
        yield " ".join(words)


def _link(map: Map, hop: Hop) -> Iterator[Finding]:
    here, there = map.label(hop.near.host), map.label(hop.far.host)
    ends = f"{here} [{map.interface(hop.near)}]", f"[{map.interface(hop.far)}] {there}"
    up, down = f" {_UP} ".join(ends), f" {_DOWN} ".join(ends)
    strangers = map.hosts[hop.near.host].strangers
    if hop.is_up and hop.is_heard:
        yield Finding("link", "ok", f"{up}, {display.rate_text(hop.rate)}")
    elif any(stranger.interface == map.interface(hop.near) for stranger in strangers):
        return  # that is the better explanation
    elif hop.is_up:
        text = f"{up}, {display.rate_text(hop.rate)}: a relay there has stopped"
        fix = f"{_SETUP}, there, which starts `aiotbrdma relay`"
        yield Finding("link", "problem", f"{text}, so its routes will not follow a cut", fix)
    elif hop.is_heard and hop.rate:
        text = f"{down}: the relays hear each other, but a firewall blocks the cluster's addresses"
        yield Finding("link", "problem", text, f"{_SETUP}, on {here} and {there}; {_OPEN}")
    else:
        fix = "plug it in; if it is gone for good, restart the relays at both ends"
        yield Finding("link", "problem", f"{down}: this link is down", fix)
    if hop.is_up or hop.is_heard:
        yield from _mtu(map, hop)


def _mtu(map: Map, hop: Hop) -> Iterator[Finding]:
    def mtu(end: End) -> int:
        return map.hosts[end.host].port(end.port).mtu

    wanted = MTU if hop.is_cable else max(mtu(hop.near), mtu(hop.far))
    for end, other in ((hop.near, hop.far), (hop.far, hop.near)):
        if mtu(end) < wanted:
            host, name = map.label(end.host), map.interface(end)
            effect = (
                "wastes CPU"
                if mtu(end) == mtu(other)
                else f"differs from {mtu(other)} at the other end"
            )
            text = f"{name} of {host} has the MTU {mtu(end)}, which {effect}"
            yield Finding(
                "mtu", "problem", text, f"sudo ip link set {name} mtu {wanted}, on {host}"
            )


def _strangers(map: Map) -> Iterator[Finding]:
    """Where a link also leads to our own hosts, it is a switch, which may have anyone's."""
    for id in sorted(map.reached, key=map.label):
        host, own = map.label(id), [hop for hop in map.hops if hop.near.host == id]
        for interface, address, has_other_secret, refusal in map.hosts[id].strangers:
            hops = [hop for hop in own if map.interface(hop.near) == interface]
            if any(hop.is_heard and hop.address == address for hop in hops):
                continue  # it has been met since, after a restart or a pairing
            status: Status = "note" if any(hop.is_heard for hop in hops) else "problem"
            was = f", last known as {map.label(hops[0].far.host)}," if len(hops) == 1 else ""
            who = f"the neighbour of {host} on {interface}, at {address}"
            who += was if was and status == "problem" else ","
            if has_other_secret:
                fix = f"aiotbrdma pair, on {host}, and then `aiotbrdma pair CODE` on the neighbour"
                yield Finding("link", status, f"{who} has a different secret", fix)
            elif refusal:
                fix = "install the same version of aiotbrdma on both, and run setup again"
                yield Finding("link", status, f"{who} cannot be used: {refusal}", fix)
            else:
                text = f"{who} is heard, but a firewall blocks connections to it"
                yield Finding("link", status, text, f"{_SETUP}, on the neighbour; {_OPEN}")


async def _forwarding(map: Map, cluster: Cluster) -> list[Finding]:
    """Each link has passed the relays' own probes, so a longer way fails in a host between."""
    ways = [way for host in cluster.hosts for way in host.ways if way.is_up and not way.link]
    ways.sort(key=lambda way: way.path.count(">"))
    findings, blamed, cleared = [], set[str](), set[str]()
    passing = await asyncio.gather(*(_passes(way) for way in ways))
    for way, passes in zip(ways, passing, strict=True):
        between = way.path.split(" > ")[1:-1]
        if passes:
            cleared.update(between)
        elif between and blamed.isdisjoint(between):
            suspects = [name for name in between if name not in cleared] or between
            blamed.update(suspects)
            network = network_of(map.hosts[map.here].address)
            text = f"{' or '.join(suspects)} drops what it should forward, on the way {way.path}"
            fix = (
                f"{_SETUP}, on {' and '.join(suspects)}; in a firewall that setup does not know, "
                f"let packets from and to {network} be forwarded"
            )
            findings.append(Finding("forwarding", "problem", text, fix))
    if ways and not findings:
        findings.append(Finding("forwarding", "ok", "every way through other hosts passes packets"))
    return findings


async def _passes(way: Way) -> bool:
    """The far kernel's refusal is the answer."""
    for _ in range(_PROBES):
        with sockets.new() as sock:
            try:
                sock.bind((way.source, 0))
                async with asyncio.timeout(_PROBE_SECONDS):
                    await sockets.connect(sock, (way.address, PROBE_PORT))
            except OSError as error:
                if error.errno != errno.ECONNREFUSED:
                    continue
            return True
    return False
