"""What the handshake, the dialler and the listener need from each kind of rail, and give it."""

import abc
import enum
import json
import socket
from typing import Any, Protocol, TypeAlias

from aiotbrdma._engine.native import Handle
from aiotbrdma._engine.rails import RailMaker
from aiotbrdma._rails.url import RailUrl

# A JSON object. From a peer, it may hold anything.
Fields: TypeAlias = dict[str, Any]


def parse_fields(text: bytes | bytearray) -> Fields | None:
    """Parses a peer's JSON object. Returns None if the text is anything else."""
    try:
        fields = json.loads(text)
    except (ValueError, RecursionError):
        return None
    return fields if isinstance(fields, dict) else None


class Code(enum.StrEnum):
    """Why the peer refused a rail or a question. One of a later release counts as REFUSED."""

    REFUSED = "refused"
    TROUBLE = "trouble"  # which may pass at any moment
    UNKNOWN_CONNECTION = "unknown-connection"
    REMOVED_RAIL = "removed-rail"
    UNKNOWN_TOPIC = "unknown-topic"
    PROBE = "probe"  # the reason names the interface at which it arrived


class Refusal(ConnectionError):
    """A failure for which trying again at once would not help."""

    def __init__(self, *arguments: object, code: str = Code.REFUSED) -> None:
        super().__init__(*arguments)
        self.code = code


class FinalRefusal(Refusal):
    """The rail must not be dialled again."""


class Lent(ConnectionError):
    """Another connection has the stream."""


def refusal(code: str, reason: str) -> ConnectionError:
    return ConnectionError(reason) if code == Code.TROUBLE else Refusal(reason, code=code)


class Wire(abc.ABC):
    """An open path to a peer that has not yet proved itself. It ends as a rail of the engine's."""

    url: RailUrl
    # Whether the kernel has vouched that the peer is this user, on this host.
    is_local = False
    is_lossy = False
    detail = ""
    handshake_seconds: float | None = 3.0
    # Of a stream that has become a rail: the socket to its keeper.
    lender: socket.socket | None = None

    @property
    def is_private(self) -> bool:
        """Whether nobody can be on its path, as far as this end can see."""
        return self.is_local

    @property
    def interface(self) -> str:
        """The interface that its packets leave by, if it has one."""
        return ""

    def stay_private(self) -> None:
        """Keeps it from ever taking another path."""
        return

    @abc.abstractmethod
    def send(self, data: bytes) -> None:
        """Sends one small message, without waiting."""

    @abc.abstractmethod
    async def receive(self, nbytes: int) -> bytes:
        """Reads exactly this many bytes, since what follows may be the engine's."""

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
        """Closes the wire. A rail that was made from it stays open."""


class MessageWire(Wire):
    """A wire on a path that delivers whole messages."""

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


class Greeter(Protocol):
    def greet(self, wire: Wire) -> None: ...

    def make_room(self, error: OSError) -> None:
        """Gives up some descriptors, since they have run out."""


class AcceptorOwner(Greeter, Protocol):
    # Whether it has a rail over which a peer on another host can ask for a stream.
    can_be_asked: bool
