"""Room for the cluster in firewalld and ufw. Docker's rule is in cables.sh.

The cluster's addresses may talk to each other, and pass through. Before a neighbour has such an
address, it may reach our own ports from its link-local one.
"""

import shlex
from collections.abc import Iterator
from ipaddress import IPv4Network
from pathlib import Path

from aiotbrdma._rails.url import DEFAULT_PORT, PORTS
from aiotbrdma._setup.steps import Step, calling, has, keeping, output_of
from aiotbrdma._setup.system_files import MARK

_LINK_LOCAL = "fe80::/10"
_POLICIES = Path("/etc/firewalld/policies")
_POLICY = """\
<?xml version="1.0" encoding="utf-8"?>
<policy target="CONTINUE" priority="-100">
  <description>{mark}</description>
  <ingress-zone name="ANY"/>
  <egress-zone name="{to}"/>
{rules}</policy>
"""
_COMMENT = "comment 'aiotbrdma'"


def steps(network: IPv4Network | None) -> Iterator[Step]:
    """With None, the room is taken back. A firewall that is off gets it too, for later."""
    if has("firewall-cmd") or not network:
        yield from _firewalld(network)
    if has("ufw"):
        yield from _ufw(network)


def _firewalld(network: IPv4Network | None) -> Iterator[Step]:
    """By policies, so that no interface changes its zone."""
    cluster = [("ipv4", f'<source address="{network}"/><destination address="{network}"/>')]
    neighbours = [
        ("ipv6", f'<source address="{_LINK_LOCAL}"/><port protocol="{kind}" port="{ports}"/>')
        for kind, ports in (("tcp", f"{PORTS[0]}-{PORTS[-1]}"), ("udp", DEFAULT_PORT))
    ]
    changes: list[Step] = []
    for name, to, matches in (("input", "HOST", cluster + neighbours), ("forward", "ANY", cluster)):
        rules = "".join(f'  <rule family="{ip}">{match}<accept/></rule>\n' for ip, match in matches)
        policy = _POLICY.format(mark=MARK, to=to, rules=rules) if network else None
        changes += keeping(_POLICIES / f"aiotbrdma-{name}.xml", policy)
    yield from changes
    if changes and output_of("systemctl", "is-active", "firewalld") is not None:
        yield calling("reload firewalld", "firewall-cmd", "--reload")


def _ufw(network: IPv4Network | None) -> Iterator[Step]:
    wanted = [
        f"allow from {network} to {network}",
        f"route allow from {network} to {network}",
        f"allow from {_LINK_LOCAL} to any port {PORTS[0]}:{PORTS[-1]} proto tcp",
        f"allow from {_LINK_LOCAL} to any port {DEFAULT_PORT} proto udp",
    ]
    lines = (output_of("ufw", "show", "added") or "").splitlines()
    added = [line[4:].removesuffix(_COMMENT).strip() for line in lines if line.startswith("ufw ")]
    ours = [line[4:].removesuffix(_COMMENT).strip() for line in lines if line.endswith(_COMMENT)]
    for rule in ours:
        if not network or rule not in wanted:
            words = rule.replace("allow", "delete allow", 1).split()
            yield calling(f"remove from ufw: {rule}", "ufw", *words)
    for rule in wanted if network else ():
        if rule not in added:
            yield calling(f"add to ufw: {rule}", "ufw", *shlex.split(f"{rule} {_COMMENT}"))
