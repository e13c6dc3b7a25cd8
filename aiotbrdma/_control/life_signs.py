"""How a listener learns that a dialler has died.

A reset alone proves nothing, and a listener has nothing to redial. So a dialler keeps a TCP port
open, which says nothing and takes nothing. Its kernel answers there however busy or stopped the
process is, and refuses once it is gone.
"""

import asyncio

from aiotbrdma._rails import sockets, tcp
from aiotbrdma._rails.url import RailUrl
from aiotbrdma._rails.wire import Wire

_FIRST_PAUSE, _LONGEST_PAUSE = 0.02, 0.5


class LifePorts:
    """The ports that show that an endpoint lives, one on each address that it has dialled from."""

    def __init__(self) -> None:
        self._acceptors: dict[tuple[object, ...], sockets.SocketAcceptor] = {}

    def port_for(self, wire: Wire) -> int:
        """Returns the port at this wire's address, and opens it if need be. 0 unless it is TCP."""
        if not isinstance(wire, tcp.TcpWire):
            return 0
        host, _, *scope = wire.socket.getsockname()
        if (host, *scope) not in self._acceptors:
            with sockets.closed_on_error(sockets.new(wire.socket.family)) as sock:
                tcp.bind_free_port(sock, (host, 0, *scope))
            url = RailUrl("tcp", host, sock.getsockname()[1])
            self._acceptors[host, *scope] = sockets.SocketAcceptor(
                sock, url, self, lambda accepted: sockets.SocketWire(accepted, url)
            )
        return self._acceptors[host, *scope].url.port or 0

    def greet(self, wire: Wire) -> None:
        wire.close()

    def make_room(self, error: OSError) -> None:
        """Does nothing, since it holds no descriptors that it could give up."""

    def close(self) -> None:
        while self._acceptors:
            self._acceptors.popitem()[1].close()


async def wait_for_refusal(url: RailUrl) -> ConnectionRefusedError:
    pause = _FIRST_PAUSE
    while not isinstance(error := await knock(url), ConnectionRefusedError):
        await asyncio.sleep(pause)
        pause = min(2 * pause, _LONGEST_PAUSE)
    return error


async def knock(url: RailUrl, seconds: float = tcp.CONNECT_SECONDS) -> OSError | None:
    """Connects and hangs up. Returns the error, if there was one."""
    try:
        (await tcp.open_wire(url, seconds)).close()
    except OSError as error:
        return error.with_traceback(None)
    return None
