"""The hosts that `a,b,c` or `all` names."""

import asyncio
import contextlib
import logging
import re
import socket
import time
from typing import NamedTuple

from aiotbrdma._control.discovery.cluster import (
    Cluster,
    KnownHost,
    read_cluster,
    read_report,
    relay_pid,
    this_host,
)
from aiotbrdma._errors import ConnectError

logger = logging.getLogger("aiotbrdma")

_FORMING_SECONDS = 10
_NAME = re.compile(r"(\w[\w.-]*@)?\w[\w.:%-]*")


class Target(NamedTuple):
    # For the remote shell, and for people. It may begin with a user and an @.
    name: str
    is_here: bool
    # What the relay knows of it, if anything.
    known: KnownHost | None = None
    # Why the relay does not lead to it, or empty. An unknown host may be reached otherwise.
    trouble: str = ""

    @property
    def address(self) -> str:
        """The one in the cluster, or empty."""
        return self.known.cluster_address if self.known else ""


def names_in(text: str) -> list[str]:
    names = text.replace(",", " ").split()
    if not names or not all(map(_NAME.fullmatch, names)) or ("all" in names and len(names) > 1):
        raise ValueError(f"{text!r} is no list of hosts; write a,b,c or all")
    return names


async def find(name: str) -> Target:
    """Looks one host up, without waiting for the cluster to form."""
    cluster = None
    with contextlib.suppress(OSError):
        cluster = read_cluster(await read_report())
    return _look_up(name, cluster)


async def resolve(text: str) -> list[Target]:
    """Returns a job's hosts in the order of the cables. A relay must lead to all, if one runs."""
    targets, cluster = await _look_all_up(names_in(text))
    if troubles := [target.trouble for target in targets if target.trouble]:
        raise ConnectError(f"{'; '.join(troubles)}. Mend that, or name the other hosts")
    return sorted(targets, key=lambda target: _position(target, cluster))


async def round_the_ring(text: str, source: str) -> list[Target]:
    """Returns the hosts of a copy, each once, from the source on. `all` leaves the source out."""
    targets, cluster = await _look_all_up(names := names_in(text))
    first = _look_up(source, cluster).known
    if names == ["all"] and not (targets := [each for each in targets if each.known != first]):
        raise ConnectError("the relay knows no other host; see `aiotbrdma doctor`")
    once = {each.known.id if each.known else each.name: each for each in targets}
    return sorted(once.values(), key=lambda target: _position(target, cluster, first))


async def _look_all_up(names: list[str]) -> tuple[list[Target], Cluster | None]:
    cluster = None
    if names == ["all"] or relay_pid() is not None:
        cluster = await _formed_cluster(needs_all=names == ["all"])
    if cluster and names == ["all"]:
        return [_target(host.name, host) for host in cluster.hosts], cluster
    return [_look_up(name, cluster) for name in names], cluster


def _position(target: Target, cluster: Cluster | None, first: KnownHost | None = None) -> float:
    """Counts round the ring from `first`. Hosts that no relay knows come last."""
    if not cluster or not target.known:
        return float("inf")
    start = cluster.hosts.index(first) if first else 0
    return (cluster.hosts.index(target.known) - start) % len(cluster.hosts)


def _look_up(name: str, cluster: Cluster | None) -> Target:
    if not cluster:
        return Target(name, name in ("localhost", socket.gethostname()))
    bare = name.rpartition("@")[2].strip("[]")
    if len(found := cluster.find(this_host() if bare == "localhost" else bare)) != 1:
        return Target(name, False, trouble=cluster.why_not_reached(bare))
    return _target(name, found[0])


def _target(name: str, host: KnownHost) -> Target:
    trouble = f"{name} cannot be reached: {host.cut}" if host.cut else ""
    return Target(name, host.id == this_host() and "@" not in name, host, trouble)


async def _formed_cluster(*, needs_all: bool) -> Cluster:
    """Just after a pairing or a plug, the map may lack hosts, or have them in another order."""
    end = time.monotonic() + _FORMING_SECONDS
    while True:
        is_late = time.monotonic() > end
        try:
            report = await read_report()
        except OSError:
            if is_late or relay_pid() is None:
                raise
        else:
            if not report.get("is_forming"):
                return read_cluster(report)
            if is_late:
                text = "a neighbour or a link is left out; `aiotbrdma doctor` tells why"
                if needs_all:
                    raise ConnectError(f"{text}. Mend that, or name the hosts")
                logger.warning(text)
                return read_cluster(report)
        await asyncio.sleep(0.1)
