"""The choice of routes, on made-up maps."""

import itertools
import json
import random

import pytest

from aiotbrdma._control.routing.map import Host, Link, Map, Part, read_host
from aiotbrdma._control.routing.routes import choose


def id_of(at):
    return f"{at:012x}"


def map_of(count, cables, *, ethernet=0, down=(), is_live=True):
    """Host 0's. `cables` has the rate of each, and `down` the links that both ends report so."""
    parts = {pair: [(f"to{max(pair)}{min(pair)}", rate)] for pair, rate in cables.items()}
    for pair in itertools.combinations(range(count), 2) if ethernet else ():
        parts.setdefault(pair, []).append(("eth0", ethernet))
    links = [{} for _ in range(count)]
    for pair, named in parts.items():
        for near, far in (pair, pair[::-1]):
            both = (Part(name, pair not in down, rate, f"10.0.0.{near}") for name, rate in named)
            links[near][id_of(far)] = Link(tuple(both))
    hosts = [Host(id_of(at), 1, f"box{at}", 1, (f"10.0.0.{at}",), links[at]) for at in range(count)]
    return Map(id_of(0), [read_host(json.loads(json.dumps(h))) for h in hosts], is_live=is_live)


def ring(count, rate=1000):
    return {tuple(sorted((at, (at + 1) % count))): rate for at in range(count)}


def chosen(map, far, direct_rate=0):
    """Each as the digits of its relays, with a * if it is in reserve."""
    return sorted(
        "".join(id[-1] for id in route.relays) + "*" * route.is_reserve
        for route in choose(map, id_of(far), direct_rate)
    )


@pytest.mark.parametrize(
    ("map", "far", "routes"),
    [
        (map_of(4, ring(4)), 2, ["012", "032"]),
        (map_of(4, ring(4)), 1, ["01", "0321*"]),
        (map_of(4, ring(4), down=[(0, 1)]), 1, ["0321"]),
        (map_of(8, ring(8)), 3, ["0123", "076543"]),
        # Ethernet counts unless it is much slower, and one port carries one route.
        (map_of(4, ring(4), ethernet=40), 2, ["012", "032"]),
        (map_of(4, ring(4), ethernet=200), 2, ["012", "02", "032"]),
        (map_of(4, {}, ethernet=200), 2, ["02"]),
        # An end whose relay is dead is left out.
        (map_of(4, ring(4), down=[(1, 2), (2, 3)]), 2, ["01", "03"]),
        (map_of(4, ring(4), is_live=False), 2, ["12", "32"]),
        (map_of(4, {(0, 1): 9, (1, 2): 9, (2, 3): 9}, down=[(0, 1)]), 3, []),
    ],
)
def test_routes(map, far, routes):
    assert chosen(map, far) == routes


def fewest_cuts(count, cables, far):
    """By Menger's theorem, as many paths can share no cable."""
    others = [at for at in range(1, count) if at != far]
    sides = ({0, *more} for n in range(count) for more in itertools.combinations(others, n))
    return min(sum((a in side) != (b in side) for a, b in cables) for side in sides)


def test_there_are_as_many_routes_as_the_cables_allow_and_they_share_none():
    chance = random.Random(1)
    for _ in range(300):
        count = chance.randint(3, 9)
        pairs = [pair for pair in itertools.combinations(range(count), 2) if pair != (0, count - 1)]
        cables = dict.fromkeys(chance.sample(pairs, min(len(pairs), count + 3)), 1000)
        routes = choose(map_of(count, cables), id_of(count - 1), 0)
        steps = [pair for route in routes for pair in itertools.pairwise(route.hosts)]
        used = [tuple(sorted(int(id, 16) for id in pair)) for pair in steps]
        assert len(routes) == min(fewest_cuts(count, cables, count - 1), 4)
        assert len(set(used)) == len(used)
        assert set(used) <= set(cables)
        assert all(len(set(route.hosts)) == len(route.hosts) for route in routes)


def test_two_hosts_of_one_name_are_told_apart_and_one_that_rebooted_is_not():
    hosts = list(map_of(3, ring(3)).hosts.values())
    twins = Map(id_of(0), [host._replace(name="box") for host in hosts])
    assert (len(twins.find("box")), twins.label(id_of(1))) == (3, id_of(1))
    assert twins.find("10.0.0.1") == {id_of(1)}
    rebooted = Map(id_of(0), [*hosts, hosts[1]._replace(id=id_of(7))])
    assert list(rebooted.hosts) == [host.id for host in hosts]
