"""Which of this host's interfaces, streams and verbs devices may lead to which of the peer's."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from aiotbrdma import thunderbolt
from aiotbrdma._control.discovery.interfaces import Interface
from aiotbrdma._control.discovery.rail_lists import RailList, stream_url, verbs_url
from aiotbrdma._rails.url import RailUrl
from aiotbrdma._rails.verbs_ports import controller_link

# These are the kernel's own work, and slower than TCP on the same link.
_SOFTWARE_VERBS = ("rxe", "siw")


class Candidate(NamedTuple):
    """An interface of each host that a link may join, and the URL that would use that link."""

    ours: str
    theirs: str
    url: RailUrl


def candidates(
    interfaces: Sequence[Interface], rail_list: RailList, versions: Sequence[int] = (4, 6)
) -> list[Candidate]:
    """Pairs the addresses that share a subnet. Only a probe can tell whether a link joins them."""
    own = {a.ip for i in interfaces for a in i.addresses if a.version == 4 or not a.is_link_local}
    found: dict[tuple[str, str, int], Candidate] = {}
    for interface in interfaces:
        for address in interface.addresses if interface.is_usable else ():
            for name, theirs, port in rail_list.entrances:
                if (
                    address.version in versions
                    and theirs.ip in address.network
                    and theirs.ip not in own
                ):
                    url = RailUrl("tcp", str(theirs.ip), port).given(interface=interface.name)
                    if address.version == 6 and address.is_link_local:
                        url = url.at(f"{theirs.ip}%{interface.name}", port)
                    found.setdefault(
                        (interface.name, name, address.version),
                        Candidate(interface.name, name, url),
                    )
    return list(found.values())


def streams(cable: thunderbolt.Cable, rail_list: RailList) -> list[RailUrl]:
    """The streams that the peer offers too, by cable and HopIDs: names and numbers are local."""
    return [
        stream_url(stream)
        for stream in cable.streams
        if ((stream.out_hopid, stream.in_hopid), (cable.peer_id, cable.local_id))
        in rail_list.streams
    ]


def why_no_stream(
    topology: thunderbolt.Topology, cable: thunderbolt.Cable, rail_list: RailList
) -> str:
    if topology.hides_streams:
        return "this host's configfs is not mounted here; run `aiotbrdma doctor`"
    if not topology.has_stream_driver:
        return "this host has not loaded thunderbolt_stream; run `aiotbrdma doctor`"
    if not cable.stream_service:
        return "the peer has not loaded thunderbolt_stream; run `aiotbrdma doctor` there"
    if not cable.streams:
        return "this host has no stream on it; run `sudo aiotbrdma setup` on both hosts"
    if any(ends == (cable.peer_id, cable.local_id) for _, ends in rail_list.streams):
        return "the HopIDs of its two ends differ; run `sudo aiotbrdma setup` on both hosts"
    causes = "; ".join(rail_list.troubles) or "run `sudo aiotbrdma setup` there"
    return f"the peer listens on no stream of it; {causes}"


def verbs_on(
    ours: str, theirs: str, devices: Mapping[str, str], rail_list: RailList
) -> list[RailUrl]:
    """The verbs rails of the link that has these two ends. InfiniBand's ends have no names."""
    here = sorted(name for name, link in devices.items() if link == ours)
    there = sorted(name for name, link in rail_list.verbs.items() if link == theirs)
    urls = []
    for device, peer_device in zip(here, there, strict=False):
        url = verbs_url(device).given(peer_device=peer_device)
        urls.append(url.given(reserve="1") if device.startswith(_SOFTWARE_VERBS) else url)
    return urls


def verbs_on_cable(
    cable: thunderbolt.Cable, devices: Mapping[str, str], rail_list: RailList
) -> list[RailUrl]:
    return verbs_on(
        controller_link(cable.local_id), controller_link(cable.peer_id), devices, rail_list
    )
