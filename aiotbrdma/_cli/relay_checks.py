"""What `aiotbrdma doctor` draws of the hosts and cables, and says of the relay."""

import asyncio
import socket
from collections.abc import Iterator

from aiotbrdma import thunderbolt
from aiotbrdma._cli import display
from aiotbrdma._cli.finding import Finding
from aiotbrdma._control.routing.client import read_map, why_silent
from aiotbrdma._control.routing.map import MUCH_SLOWER, Map
from aiotbrdma._errors import explain
from aiotbrdma._rails.local_sockets import is_relay_running
from aiotbrdma._rails.stream_device import check_unused

_START = "aiotbrdma relay, on every host"
_UP, _DOWN = "=====", "==/=="


def check_relay(topology: thunderbolt.Topology) -> Iterator[Finding]:
    if map := asyncio.run(read_map()):
        yield from _with_relay(map, topology)
    elif is_relay_running():
        yield Finding("relay", "problem", why_silent(), "end that process, and start it again")
    else:
        yield from _without_relay(topology)


def _without_relay(topology: thunderbolt.Topology) -> Iterator[Finding]:
    for cable in topology.cables:
        text = f"{socket.gethostname()} [{cable.name}] {_UP} {cable.peer_name or 'a host'}"
        yield Finding("map", "ok", text)
    if len({cable.peer_name or cable.peer_id for cable in topology.cables}) > 1:
        text = "the hosts on these cables can reach each other through this one only by relays"
        yield Finding("relay", "note", text, _START)
    for stream in topology.streams:
        try:
            check_unused(stream.device)
        except FileNotFoundError:
            continue
        except OSError as error:
            yield Finding("relay", "note", explain(error).partition(";")[0], _START)


def _with_relay(map: Map, topology: thunderbolt.Topology) -> Iterator[Finding]:
    others = sorted(map.label(id) for id in map.reached - {map.here})
    text = (
        f"the relay of {map.label(map.here)}, this host, reaches {', '.join(others) or 'no other'}"
    )
    advice = "aiotbrdma relay, with the same secret, on each host; let port 27471 through firewalls"
    is_alone = not others or len(map.hosts[map.here].links) < len(
        {c.peer_name for c in topology.cables}
    )
    yield Finding("relay", "note" if is_alone else "ok", text, advice * is_alone)
    for name in sorted({map.hosts[id].name for id in map.reached if map.label(id) == id}):
        twins = [
            f"{id} at {map.hosts[id].addresses[0]}"
            for id in sorted(map.find(name))
            if map.hosts[id].addresses
        ]
        text = f"several hosts are named {name}, so only an address finds one: {', '.join(twins)}"
        yield Finding("relay", "note", text, "aiotbrdma relay --name NAME, on each")

    rates = {
        (near, far): sum(part.rate for part in map.link(near, far).parts)
        for near in map.reached
        for far in map.hosts[near].links
        if map.link(near, far).parts
        and (far not in map.reached or map.label(near) < map.label(far))
    }
    fast = [pair for pair, rate in rates.items() if rate * MUCH_SLOWER >= max(rates.values())]
    fast.sort(key=lambda pair: [map.label(id) for id in pair])
    for chain in _chains(map, list(fast)) if len(fast) > 1 else ():
        yield Finding("map", "ok", chain)
    yield from (_link(map, *pair) for pair in fast)
    if slow := len(rates) - len(fast):
        yield Finding(
            "link", "ok", f"{slow} much slower link{'s are' if slow > 1 else ' is'} in reserve"
        )


def _is_up(map: Map, near: str, far: str) -> bool:
    """Ethernet beside a cable that is out does not count."""
    whole = sum(part.rate for part in map.link(near, far).parts)
    return map.rate(near, far) * MUCH_SLOWER >= whole


def _chains(map: Map, pairs: list[tuple[str, str]]) -> Iterator[str]:
    """Each link is drawn once, so a line or a ring is one chain."""
    while pairs:
        ends = [id for pair in pairs for id in pair]
        at = min(ends, key=lambda id: (ends.count(id) % 2 == 0, id != map.here, map.label(id)))
        words = [map.label(at)]
        while pair := next((pair for pair in pairs if at in pair), None):
            pairs.remove(pair)
            at = pair[pair[0] == at]
            words += [_UP if _is_up(map, *pair) else _DOWN, map.label(at)]
        yield " ".join(words)


def _link(map: Map, near: str, far: str) -> Finding:
    ours, theirs = (
        ", ".join(part.name + " (down)" * (not part.is_up) for part in map.link(*pair).parts)
        for pair in ((near, far), (far, near))
    )
    ends = f"{map.label(near)} [{ours}]", f"[{theirs}] {map.label(far)}"
    if _is_up(map, near, far):
        return Finding(
            "link", "ok", f"{f' {_UP} '.join(ends)}, {display.rate_text(map.rate(near, far))}"
        )
    state = "only the slow part of this link works" if map.rate(near, far) else "this link is down"
    fix = (
        "see that the cable is in, and that the relays at both ends run, with one secret; "
        "if it is gone for good, restart them"
    )
    return Finding("link", "problem", f"{f' {_DOWN} '.join(ends)}: {state}", fix)
