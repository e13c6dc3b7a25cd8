"""What the handshake and the listener need from each kind of rail."""

import abc
from typing import Protocol

from aiotbrdma._engine.native import Handle
from aiotbrdma._url import RailUrl


class Refusal(ConnectionError):
    """Dialling again at once would not help."""


class Wire(abc.ABC):
    """An open path to a peer that has not yet proved itself. It ends as a rail of the engine's."""

    url: RailUrl
    # Whether the kernel has vouched that the peer is this user, on this host.
    is_local = False
    is_lossy = False
    detail = ""

    @abc.abstractmethod
    def send(self, data: bytes) -> None:
        """Takes one small message at once."""

    @abc.abstractmethod
    async def receive(self, nbytes: int) -> bytes:
        """Exactly this many bytes: what follows may be the engine's."""

    @abc.abstractmethod
    def make_rail(self) -> Handle: ...

    @abc.abstractmethod
    def close(self) -> None:
        """Leaves the rail open, if one was made."""


class Door(Protocol):
    """Where wires arrive for one URL of a listener."""

    url: RailUrl

    def close(self) -> None: ...


class Doorman(Protocol):
    def greet(self, wire: Wire) -> None: ...

    def make_room(self) -> None:
        """Descriptors have run out."""
