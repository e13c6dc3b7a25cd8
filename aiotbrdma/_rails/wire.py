"""What the handshake, the dialler and the listener need from each kind of rail, and give it."""

import abc
from collections.abc import Callable, Sequence
from typing import Any, Protocol, TypeAlias

from aiotbrdma._engine.native import Handle
from aiotbrdma._engine.rails import RailMaker
from aiotbrdma._rails.stream_device import Devices
from aiotbrdma._rails.url import RailUrl

# A JSON object. From a peer, it may hold anything.
Fields: TypeAlias = dict[str, Any]


class Refusal(ConnectionError):
    """Dialling again at once would not help."""


class FinalRefusal(Refusal):
    """The rail must not be dialled again."""


class Wire(abc.ABC):
    """An open path to a peer that has not yet proved itself. It ends as a rail of the engine's."""

    url: RailUrl
    # Whether the kernel has vouched that the peer is this user, on this host.
    is_local = False
    is_lossy = False
    detail = ""
    handshake_seconds: float | None = 3.0

    @abc.abstractmethod
    def send(self, data: bytes) -> None:
        """Takes one small message at once."""

    @abc.abstractmethod
    async def receive(self, nbytes: int) -> bytes:
        """Exactly this many bytes: what follows may be the engine's."""

    def local_host(self) -> str:
        """This end's IP address, if the path has one."""
        return ""

    def describe(self, maker: RailMaker) -> str:
        """What the peer must know to make its rail. A listener is asked only after the proof."""
        return ""

    def learn(self, description: str) -> None:
        """Takes what the peer's `describe` returned."""
        if description:
            raise Refusal(f"that is a {self.url.kind}:// rail")

    def make_rail(self, maker: RailMaker) -> Handle:
        raise NotImplementedError("this wire only carries another one's handshake")

    @abc.abstractmethod
    def close(self) -> None:
        """Leaves the rail open, if one was made."""


class MessageWire(Wire):
    """For paths that deliver whole messages."""

    handshake_seconds = None
    _received = b""

    @abc.abstractmethod
    async def next_message(self) -> bytes: ...

    async def receive(self, nbytes: int) -> bytes:
        if nbytes and not self._received:
            self._received = await self.next_message()
        data, self._received = self._received[:nbytes], self._received[nbytes:]
        if len(data) < nbytes:
            raise ConnectionError("the peer gave the handshake up")
        return data


class Acceptor(Protocol):
    """Where wires arrive for one URL of a listener."""

    url: RailUrl

    def close(self) -> None: ...


class AcceptorOwner(Protocol):
    devices: Devices

    def greet(self, wire: Wire) -> None: ...

    def make_room(self) -> None:
        """Descriptors have run out."""


class DialAttempt(Protocol):
    """One attempt to bring one rail of a connection up."""

    url: RailUrl
    rail_id: str
    devices: Devices
    # The URLs of the connection's rails that this end dials, this one's included.
    siblings: Sequence[RailUrl]
    was_up: bool
    # Of earlier attempts: how many went unanswered, whether any wrote, why the last failed.
    silent_handshakes: int
    has_spoken: bool
    trouble: str

    async def ask(self, topic: str, **fields: Any) -> Fields:
        """Asks the peer, once another rail is up. The topic "ping" has no effect there."""

    def drop_silent_wire(self) -> None:
        """Raises if the rail has come back by itself."""


class Kind(Protocol):
    async def dial(self, attempt: DialAttempt) -> Wire: ...

    async def listen(self, url: RailUrl, owner: AcceptorOwner) -> Acceptor: ...


DropRail: TypeAlias = Callable[[str], None]
