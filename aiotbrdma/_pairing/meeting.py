"""How the hosts of a pairing find each other: by beacons, on every fit link."""

import asyncio
import contextlib
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable

from aiotbrdma._control.discovery.beacon import Beacon
from aiotbrdma._control.discovery.interfaces import Interface, InterfaceFilter, read_interfaces
from aiotbrdma._rails import tcp
from aiotbrdma._rails.url import RailUrl
from aiotbrdma._rails.wire import Wire
from aiotbrdma._tasks import cancel_and_wait

_KEY = b"aiotbrdma pairs\0"
_ASKING_SECONDS = 0.25
_MOST_CALLERS, _MOST_ANSWERS = 64, 64


def links() -> list[Interface]:
    return [
        interface for interface in read_interfaces(InterfaceFilter(None)) if interface.is_usable
    ]


class _Callers:
    """When there are too many, the one that has waited longest gives way."""

    def __init__(self, attend: Callable[[Wire], Awaitable[object]]) -> None:
        self._attend = attend
        self.tasks: list[asyncio.Task[None]] = []

    def greet(self, wire: Wire) -> None:
        if len(self.tasks) >= _MOST_CALLERS:
            self.make_room(ConnectionError())
        self.tasks.append(task := asyncio.create_task(self._serve(wire)))
        task.add_done_callback(self.tasks.remove)
        task.add_done_callback(lambda _: wire.close())

    def make_room(self, error: OSError) -> None:
        if oldest := next((task for task in self.tasks if not task.cancelling()), None):
            oldest.cancel()

    async def _serve(self, wire: Wire) -> None:
        with contextlib.suppress(OSError):
            await self._attend(wire)


@contextlib.asynccontextmanager
async def answering(id: bytes, attend: Callable[[Wire], Awaitable[object]]) -> AsyncIterator[None]:
    """Meanwhile, joiners find the offer of this id here."""
    callers, url = _Callers(attend), RailUrl("tcp", tcp.any_address(), 0)
    acceptor = tcp.TcpAcceptor(*(await tcp.resolve(url))[0], url, callers)

    def port_for(interface: str, asker: object) -> int | None:
        usable = links()
        acceptor.bind_to_each((i.name, str(a.ip)) for i in usable for a in i.addresses)
        return acceptor.url.port if any(i.name == interface for i in usable) else None

    with contextlib.closing(acceptor), contextlib.closing(Beacon([_KEY], id, port_for)):
        try:
            yield
        finally:
            await cancel_and_wait(callers.tasks)


async def offers() -> AsyncGenerator[tuple[bytes, RailUrl], None]:
    """The id and the place of each that is heard of, again and again."""
    heard: dict[tuple[bytes, RailUrl], None] = {}

    def hear(key: bytes, id: bytes, url: RailUrl) -> None:
        if key == _KEY and len(heard) < _MOST_ANSWERS:
            heard[id, url] = None

    with contextlib.closing(Beacon(on_answer=hear)) as beacon:
        while True:
            beacon.ask(_KEY, usable := links())
            await asyncio.sleep(_ASKING_SECONDS)
            found = [o for o in heard if any(i.name == o[1].option("interface") for i in usable)]
            heard.clear()
            for offer in found:
                yield offer
