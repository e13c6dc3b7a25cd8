"""What `doctor` and `status` say of a cluster with one thing wrong."""

import asyncio
import json
import subprocess
import sys

import pytest

from support.relays import client, hosts_in_line, server

pytestmark = [pytest.mark.one_loop, pytest.mark.slow]


def on(hosts, at, *command):
    subprocess.run(["ip", "netns", "exec", hosts.net.hosts[at], *command], check=True)


def wall(hosts, at, hook, *rules, policy="drop"):
    chain = f"type filter hook {hook} priority 0; policy {policy}; " + "".join(
        f"{r}; " for r in rules
    )
    on(hosts, at, "nft", f"table inet wall {{ chain {hook} {{ {chain} }}; }}")


async def until_problems(hosts, at, *expected):
    """Until there are just so many. Each is given by parts of its text and its fix."""
    async with asyncio.timeout(30):
        while True:
            output = await asyncio.to_thread(hosts.command(at, "doctor", "--json").stdout.read)
            findings = json.loads(output)["findings"]
            found = [f"{f['text']}. {f['fix']}" for f in findings if f["status"] == "problem"]
            print(found)
            pairs = zip(expected, found, strict=False)
            if len(found) == len(expected) and all(p in text for ps, text in pairs for p in ps):
                return


async def test_a_neighbour_with_another_secret_is_named_everywhere():
    with hosts_in_line(3, bare=True) as hosts:
        hosts.environments[2]["AIOTBRDMA_SECRET"] = "the one that box2 has made for itself"
        await hosts.start_relays()
        for at in (0, 1):
            await until_problems(hosts, at, ("box1 on rail1", "different secret", "aiotbrdma pair"))
        await until_problems(hosts, 2, ("box2 on rail1", "different secret"))
        said = await hosts.output(
            0, sys.executable, *["-m", "aiotbrdma", "run", "--hosts", "all", "true"]
        )
        assert said.startswith("Error: a neighbour or a link is left out")
        assert "different secret" in await asyncio.to_thread(hosts.command(0, "status").stdout.read)


async def test_a_firewall_on_a_cable_is_named_from_both_sides():
    with hosts_in_line(2, bare=True, prefix="thunderbolt") as hosts:
        for at in range(2):
            on(hosts, at, *["ip", "link", "set", "thunderbolt0", "mtu", "65520"])
        usual = "iif lo accept", "ct state established accept", "meta l4proto ipv6-icmp accept"
        wall(hosts, 1, "input", *usual)
        await hosts.start_relays()
        await until_problems(hosts, 0, ("thunderbolt0", "firewall blocks", "on the neighbour"))
        await until_problems(hosts, 1, ("thunderbolt0", "firewall blocks", "setup"))
        on(hosts, 1, "nft", "add rule inet wall input ip6 saddr fe80::/10 accept")
        await until_problems(hosts, 0, ("box1", "blocks the cluster's addresses", "setup"))
        on(hosts, 1, "nft", "add rule inet wall input ip saddr 10.171.0.0/16 accept")
        await until_problems(hosts, 0)


async def test_dropped_forwarding_and_a_wrong_mtu_are_named_by_their_hosts():
    with hosts_in_line(4, ring=True, bare=True) as hosts:
        await hosts.start_relays()
        await hosts.until_routed()
        await until_problems(hosts, 0)
        wall(hosts, 3, "forward")
        await until_problems(hosts, 0, ("box3 drops", "box0 > box3 > box2", "setup, on box3"))
        on(hosts, 3, "nft", "delete table inet wall")
        on(hosts, 2, *["ip", "link", "set", "rail2", "mtu", "1500"])
        await until_problems(hosts, 0, ("rail2 of box2", "ip link set rail2 mtu 9000, on box2"))

        hosts.links[1].cut()
        await hosts.until_drawn(0, "box1 ==/== box2")
        output = await asyncio.to_thread(hosts.command(0, "status", "--json").stdout.read)
        cluster = json.loads(output)["cluster"]
        assert {host["address"] for host in cluster["hosts"]} == {*hosts.addresses.values()}
        assert [k["hosts"] for k in cluster["links"] if not k["is_up"]] == [["box1", "box2"]]


async def test_a_connection_warns_of_the_link_that_a_firewall_keeps_it_from():
    with hosts_in_line(2) as hosts:
        hosts.net.join(500)
        wall(hosts, 1, "input", "iifname rail1 drop", policy="accept")
        assert await hosts.spawn(1, server).hear() == "listening"
        dialler = hosts.spawn(0, client, "10.77.0.2", stderr=subprocess.PIPE)
        warning = await asyncio.to_thread(dialler.stderr.readline)
        assert all(part in warning for part in ("not using rail1", "10.77.1.2", "firewall"))
