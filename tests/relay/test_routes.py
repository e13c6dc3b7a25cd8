"""Routes and ways on made-up maps. Packets are walked from host to host by the tables."""

import contextlib
import json
import random
from ipaddress import IPv4Address

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from aiotbrdma._relay.map import Map
from aiotbrdma._relay.records import End, LinkRecord, PortRecord, Record, read_record
from aiotbrdma._relay.routes import Routes


def id_of(name):
    return f"{ord(name):012x}"


def address_of(name):
    return str(IPv4Address("10.171.0.1") + 32 * ord(name))


def records_of(text):
    """As in "ab bc- ac/", where - is a link that is down, and / one of slow Ethernet."""
    ports, links = {}, {}
    for a, b, *marks in text.split():
        ends = [End(id_of(name), len(ports.setdefault(name, [])) + 1) for name in (a, b)]
        for name, near, far in ((a, *ends), (b, *ends[::-1])):
            is_cable, is_up = "/" not in marks, "-" not in marks
            ports[name].append(PortRecord(near.port, a + b, "", is_cable, 1e9 if is_cable else 1e8))
            links.setdefault(name, []).append(LinkRecord(near.port, far, "fe80::1", is_up, is_up))
    return [
        Record(id_of(name), 1, name, address_of(name), 1, (), (*ports[name],), (*links[name],))
        for name in ports
    ]


@pytest.mark.parametrize(
    ("links", "far", "ways", "direct"),
    [
        ("ab bc cd da", "c", {"abc": 0, "adc": 0}, {}),
        ("ab bc cd da", "b", {"adcb": 1}, {"ab": 0}),
        ("ab bc- cd da", "c", {"abc-": 0, "adc": 0}, {}),
        ("ab- bc cd da", "b", {"adcb": 1}, {}),
        ("ab bc cd de ea", "c", {"abc": 0, "aedc": 0}, {}),
        ("ab bc cd da ac/", "c", {"abc": 0, "adc": 0}, {"ac": 2}),
        ("ab bc/", "c", {"abc": 0}, {}),
        ("ab bc cd", "d", {"abcd": 0}, {}),
    ],
)
def test_ways(links, far, ways, direct):
    host = Routes(Map(id_of("a"), records_of(links))).describe(id_of(far))
    assert {
        w.path.replace(" > ", "") + "-" * (not w.is_up): w.tier for w in host.ways if not w.link
    } == ways
    assert host.links == direct


@pytest.mark.parametrize("seed", range(60))
def test_every_packet_arrives_by_the_port_that_its_address_names(seed):
    chance = random.Random(seed)
    names = "abcdefg"[: chance.randint(2, 7)]
    marks = ["", "", "", "-", "/"]
    text = " ".join("".join(chance.sample(names, 2)) + chance.choice(marks) for _ in range(9))
    maps = {record.id: Map(record.id, records_of(text)) for record in records_of(text)}
    tables = {id: Routes(map).table() for id, map in maps.items()}

    def arrivals(at, address, owner, hops=0):
        assert hops < len(names), "a loop"
        if address not in tables[at]:
            return
        for hop in tables[at][address]:
            assert hop.is_up
            assert hop.is_cable or not int(IPv4Address(address)) & 16
            if hop.far.host == owner:
                yield hop.far.port
            else:
                yield from arrivals(hop.far.host, address, owner, hops + 1)

    for here, map in maps.items():
        for far in map.hosts.keys() - {here}:
            own = IPv4Address(map.addresses[far])
            assert any(arrivals(here, str(own), far)) == (far in map.reached)
            for way in Routes(map).describe(far).ways:
                port = int(IPv4Address(way.address)) % 16 - 1
                assert not way.is_up or set(arrivals(here, way.address, far)) == {port}
                assert not way.is_up or any(arrivals(far, way.source, here)), (text, way)


@pytest.mark.parametrize(
    ("links", "order"), [("ac cb bd da", "acbd"), ("ca ab bd", "cabd"), ("ac cb ab/", "acb")]
)
def test_all_hosts_agree_on_the_order_of_the_cables(links, order):
    for record in (records := records_of(links)):
        map = Map(record.id, records)
        assert "".join(map.hosts[id].name for id in map.in_cable_order()) == order


def test_a_host_that_rebooted_replaces_its_record_and_a_clone_gives_way():
    a, b, c = records_of("ab- ac")
    twin = c._replace(name="b", address=b.address, since=2)
    assert Map(a.id, [a, b, twin]).addresses == {a.id: a.address, twin.id: b.address}
    a, b, c = records_of("ab ac")
    assert Map(a.id, [a, b, twin]).addresses == {a.id: a.address, b.id: b.address}


ANYTHING = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text() | st.just("10.171.0.1"),
    st.lists,
    max_leaves=4,
)


@settings(derandomize=True, max_examples=400, deadline=None)
@given(st.data())
@pytest.mark.slow
def test_a_record_with_any_value_in_any_place_is_refused_or_harmless(data):
    a, b, c = records_of("ab bc ca")
    place = fields = json.loads(json.dumps(b))
    while isinstance(place[at := data.draw(st.sampled_from(range(len(place))))], list) and (
        place[at] and data.draw(st.booleans())
    ):
        place = place[at]
    place[at] = data.draw(ANYTHING)
    with contextlib.suppress(ConnectionError):
        routes = Routes(map := Map(a.id, [a, read_record(fields), c]))
        assert address_of("c") in routes.table()
        assert json.dumps([routes.describe(id) for id in map.in_cable_order()], allow_nan=False)


@pytest.mark.parametrize(("link", "hosts"), [("ac-", "ab"), ("ac", "abc")])
def test_a_host_that_is_gone_gives_way_to_one_of_its_name_but_a_clone_does_not(link, hosts):
    a, b, c = records_of(f"ab {link}")
    c = c._replace(name="b", links=(c.links[0]._replace(is_heard=False),))
    assert set(Map(a.id, [a, b, c]).hosts) == set(map(id_of, hosts))


def test_a_relay_that_does_not_route_blames_itself_alone():
    a, *others = records_of("ab bc")
    cause = Map(a.id, [a._replace(address=""), *others]).why_unreached(id_of("c"))
    assert cause.startswith("the relay does not route on a;")
