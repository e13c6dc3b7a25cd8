"""Setting rails up, one module for each kind."""

from typing import Protocol

from aiotbrdma._rails import shm, tcp
from aiotbrdma._rails.wire import Door, Doorman, Wire
from aiotbrdma._url import RailUrl


class Kind(Protocol):
    async def dial(self, url: RailUrl) -> Wire: ...

    async def listen(self, url: RailUrl, doorman: Doorman) -> Door: ...


KINDS: dict[str, Kind] = {"shm": shm, "tcp": tcp}
