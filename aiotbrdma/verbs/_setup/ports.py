"""The ports of rdma_cm. Each holds the UDP port of the same number, and says nothing there. So the
kernel keeps programs apart, and a TCP port of that number stays free. Beacons tell whose device
listens, which proves nothing: the request itself travels on the authenticated connection."""

import asyncio
import contextlib
import errno
import hashlib
import socket

from aiotbrdma._control.discovery import beacon, cluster
from aiotbrdma._control.discovery.watch import Watch
from aiotbrdma._engine.packets import Address
from aiotbrdma._rails import paths, sockets
from aiotbrdma._rails.url import DEFAULT_PORT, RailUrl

# Programs connect as soon as their peer says that it is about to listen, which takes us longer
# than it takes the kernel.
_PAUSES_AFTER_REFUSALS = (0.005, 0.02, 0.075, 0.2)
# rdma-core's examples listen on 7471, which in UDP is the beacons'.
_ELSEWHERE = {DEFAULT_PORT: 17471}


def _key(space: int, host: str, port: int) -> bytes:
    return hashlib.sha256(f"{space} {host} {port}".encode()).digest()[:16]


class Port:
    def __init__(self, address: Address, space: int, *, ipv6_only: bool) -> None:
        self.space, self._ipv6_only, self._is_listening = space, ipv6_only, False
        with contextlib.ExitStack() as stack:
            sock = stack.enter_context(sockets.new(address.family, socket.SOCK_DGRAM))
            if address.family == socket.AF_INET6:
                sock.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY, ipv6_only)
            sock.bind(address._replace(port=_ELSEWHERE.get(address.port, address.port)).for_sockets)
            self.address = address._replace(port=address.port or sock.getsockname()[1])
            self._resources = stack.pop_all()

    def listen(self, gid: bytes, tcp_port: int) -> None:
        if not self._is_listening:
            host, self._is_listening = self.address.plain_host, True
            for each in [host, "0.0.0.0"] if host == "::" and not self._ipv6_only else [host]:
                key = _key(self.space, each, self.address.port)
                self._resources.enter_context(beacon.publish(key, gid, tcp_port))
            self._resources.callback(beacon.Beacon().close)

    def takes(self, address: Address, space: int) -> bool:
        """Whether a request to this address is for us."""
        is_ours = not any(self.address.ip) or address.plain_host == self.address.plain_host
        is_here = (address.port, space) == (self.address.port, self.space)
        return self._is_listening and is_here and is_ours

    def close(self) -> None:
        self._resources.close()


def source_by_relay(remote: Address) -> Address:
    """For an address with no route. Whether the relay knows it shows when the id connects."""
    if not (own := paths.host_address()) or cluster.relay_pid() is None:
        raise OSError(errno.ENETUNREACH, "no route and no relay leads there")
    packed = socket.inet_aton(own)
    as_asked = packed if remote.family == socket.AF_INET else bytes(10) + b"\xff\xff" + packed
    return Address(as_asked.ljust(16, b"\0"), family=remote.family)


async def find_listener(address: Address, space: int, watch: Watch) -> tuple[bytes, RailUrl]:
    """Its GID, and where its device listens, on port 0 if it has no TCP.

    Raises ConnectionRefusedError if nobody listens, and asks for ever.
    """
    host = address.plain_host
    keys = [_key(space, each, address.port) for each in (host, "::" if ":" in host else "0.0.0.0")]
    url = RailUrl(
        "tcp", host + (f"%{socket.if_indextoname(address.scope)}" if address.scope else "")
    )
    known = None if paths.is_own(url.place) else await watch.ask_relay()
    place = ((known and known.url_for(url)) or url).place
    for pause in (*_PAUSES_AFTER_REFUSALS, None):
        try:
            gid, tcp_port = await beacon.ask_host(place, *keys)
            break
        except ConnectionRefusedError:
            if pause is None:
                raise
            await asyncio.sleep(pause)
    return gid, url.at(url.place, tcp_port)
