"""Which way a TCP socket's packets take, and whether anybody could be on it."""

import contextlib
import errno
import fcntl
import ipaddress
import os
import socket
import struct
from collections.abc import Callable
from typing import Any, NamedTuple

from aiotbrdma import _settings

# The relay's, which has this host's address in the cluster.
INTERFACE, PREFIX = "tbr0", 16
# The cluster's addresses with this bit are routed over Thunderbolt cables alone.
CABLES_ONLY = 16
_GET_ADDRESS = 0x8915
# Of rtnetlink: a message's header, a route, and the header of an attribute.
_MESSAGE, _ROUTE, _ATTRIBUTE = struct.Struct("IHHII"), struct.Struct("8BI"), struct.Struct("HH")
_NEW_ROUTE, _GET_ROUTE, _REQUEST, _LOCAL_ROUTE = 24, 26, 1, 2
_DESTINATION, _SOURCE, _OUTPUT, _GATEWAY, _OTHER_GATEWAY = 1, 2, 4, 5, 18
# For each version of IP: the level, the option that asks for the interface, the one that reads
# it, and where it lies in the answer.
_ARRIVAL = {4: (socket.IPPROTO_IP, 8, 9, 0), 6: (socket.IPPROTO_IPV6, 49, 6, 16)}


class Path(NamedTuple):
    # By which the packets leave. Empty if that is not known.
    interface: str = ""
    # Whether they stay on this host, or cross Thunderbolt cables and nothing else.
    is_private: bool = False
    # Whether it is so only while they leave by that interface.
    needs_binding: bool = False


def this_network() -> str:
    """Names this network namespace, until the host reboots."""
    with contextlib.suppress(OSError), open("/proc/sys/kernel/random/boot_id") as boot:
        return f"{boot.read().strip()} {os.stat('/proc/self/ns/net').st_ino}"
    return ""


def host_address() -> str:
    """Returns this host's address in the cluster, or "" if no relay has given it one."""
    with contextlib.suppress(OSError), socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as sock:
        request = INTERFACE.encode().ljust(40, b"\0")
        return socket.inet_ntoa(fcntl.ioctl(sock, _GET_ADDRESS, request)[20:24])
    return ""


def _try_address(host: str, call: Callable[[socket.socket, Any], None]) -> int:
    """Returns the errno of `call` on a UDP socket, which sends nothing. A name gives 0."""
    try:
        family, *_, address = socket.getaddrinfo(host, 0, flags=socket.AI_NUMERICHOST)[0]
        with socket.socket(family, socket.SOCK_DGRAM) as sock:
            call(sock, address)
    except OSError as error:
        return 0 if isinstance(error, socket.gaierror) else error.errno or 0
    return 0


def lacks_route(host: str) -> bool:
    return _try_address(host, socket.socket.connect) == errno.ENETUNREACH


def is_own(address: str) -> bool:
    return not _try_address(address, socket.socket.bind)


def is_thunderbolt(interface: str) -> bool:
    """Whether the interface is a cable's: by its name, or if it was renamed, by sysfs."""
    devices = _settings.directory("SYSFS") / "bus" / "thunderbolt" / "devices"
    names = (net.name for net in devices.glob("*/net/*"))
    return interface.startswith("thunderbolt") or interface in names


def path_of(sock: socket.socket, *, is_accepted: bool) -> Path:
    ours, theirs = sock.getsockname(), sock.getpeername()
    source, destination = _address(ours[0]), _address(theirs[0])
    if destination.is_loopback or source == destination:
        return Path("lo", is_private=True)
    with contextlib.suppress(OSError):
        bound = sock.getsockopt(socket.SOL_SOCKET, socket.SO_BINDTODEVICE, 16).rstrip(b"\0")
        kind, route = _route(
            source, destination, socket.if_nametoindex(bound.decode()) if bound else 0
        )
        if kind == _LOCAL_ROUTE:
            return Path("lo", is_private=True)
        (index,) = struct.unpack("I", route.get(_OUTPUT, bytes(4)))
        name = socket.if_indextoname(index)
        if is_thunderbolt(name) and _is_on_cables(source) and _is_on_cables(destination):
            return Path(name, is_private=True)
        is_cable = is_thunderbolt(name) and route.keys().isdisjoint((_GATEWAY, _OTHER_GATEWAY))
        # The listener sees to it that both directions take the same cable.
        is_private = is_cable and (not is_accepted or _arrival(sock, source.version) == index)
        return Path(name, is_private, needs_binding=is_private)
    return Path()


def stay_on(sock: socket.socket, interface: str) -> None:
    """Binds the socket to the interface, so that a pulled cable cannot reroute its packets."""
    if not sock.getsockopt(socket.SOL_SOCKET, socket.SO_BINDTODEVICE, 16):
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_BINDTODEVICE, interface.encode())


_Address = ipaddress.IPv4Address | ipaddress.IPv6Address


def _address(host: str) -> _Address:
    address = ipaddress.ip_address(host.partition("%")[0])
    return getattr(address, "ipv4_mapped", None) or address


def _is_on_cables(address: _Address) -> bool:
    network = ipaddress.ip_network(f"{own}/{PREFIX}", False) if (own := host_address()) else ()
    return address in network and bool(int(address) & CABLES_ONLY)


def _route(source: _Address, destination: _Address, index: int) -> tuple[int, dict[int, bytes]]:
    """Asks the kernel as `ip route get` does. Returns the route's type and its attributes."""
    family, bits = socket.AF_INET if source.version == 4 else socket.AF_INET6, source.max_prefixlen
    asked = {
        _DESTINATION: destination.packed,
        _SOURCE: source.packed,
        _OUTPUT: struct.pack("I", index),
    }
    body = _ROUTE.pack(family, bits, bits, *[0] * 6) + b"".join(
        _ATTRIBUTE.pack(_ATTRIBUTE.size + len(value), key) + value for key, value in asked.items()
    )
    with socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, socket.NETLINK_ROUTE) as kernel:
        kernel.send(_MESSAGE.pack(_MESSAGE.size + len(body), _GET_ROUTE, _REQUEST, 0, 0) + body)
        answer = kernel.recv(4096)
    if _MESSAGE.unpack_from(answer)[1] != _NEW_ROUTE:
        raise OSError("there is no route")
    attributes, at = {}, _MESSAGE.size + _ROUTE.size
    while at < len(answer):
        length, key = _ATTRIBUTE.unpack_from(answer, at)
        attributes[key] = answer[at + _ATTRIBUTE.size : at + length]
        at += (length + 3) & ~3
    return _ROUTE.unpack_from(answer, _MESSAGE.size)[7], attributes


def _arrival(sock: socket.socket, version: int) -> int:
    """The index of the interface by which an accepted socket's first packet came."""
    level, asks, reads, place = _ARRIVAL[version]
    sock.setsockopt(level, asks, 1)
    message = sock.getsockopt(level, reads, 256)[socket.CMSG_LEN(0) :]
    sock.setsockopt(level, asks, 0)
    return int.from_bytes(message[place : place + 4], "little")
