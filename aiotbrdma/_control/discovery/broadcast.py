"""Datagrams to every host on one link."""

import contextlib
import socket
from typing import Any

from aiotbrdma._rails import sockets, tcp
from aiotbrdma._rails.url import RailUrl

EVERYONE = {socket.AF_INET: "255.255.255.255", socket.AF_INET6: "ff02::1"}


def link_socket(family: int, interface: str, port: int = 0) -> socket.socket:
    """Several processes may have one port, and each hears all broadcasts to it."""
    with contextlib.ExitStack() as undo:
        sock = undo.enter_context(sockets.adopt(socket.socket(family, socket.SOCK_DGRAM)))
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_BROADCAST, 1)
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, bool(port))
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_BINDTODEVICE, interface.encode())
        if family == socket.AF_INET6:
            sock.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY, 1)
        sock.bind(("", port))
        undo.pop_all()
    return sock


def plain_host(address: Any) -> str:
    return tcp.plain_host(str(address[0]).partition("%")[0])


def url_of_sender(address: Any, interface: str, port: int) -> RailUrl:
    host = plain_host(address) + f"%{interface}" * address[0].startswith("fe80:")
    return RailUrl("tcp", host, port).given(interface=interface)
