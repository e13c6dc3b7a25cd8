"""The four messages by which both ends of a rail prove the secret. docs/protocol.md has them."""

import hashlib
import hmac
import json
import secrets
import struct
from collections.abc import Callable
from dataclasses import asdict, dataclass, field, fields
from typing import Any, TypeVar

from aiotbrdma._control.secret import Secret
from aiotbrdma._engine.native import PROTOCOL_VERSION
from aiotbrdma._engine.rails import NO_OPENSSL, can_encrypt, x25519
from aiotbrdma._engine.session import RailOptions
from aiotbrdma._errors import printable
from aiotbrdma._rails.local_sockets import requires_encryption
from aiotbrdma._rails.wire import Refusal, Wire, refusal

MAX_MESSAGE_BYTES = 4096
MAX_TEXT_CHARACTERS = 255

# This header stays the same in every version, so that any two can tell each other theirs.
_HEADER = struct.Struct("<8sHH")  # magic, version, length of the body
_MAGIC = b"\x89TBRDMA\n"
_KEY_BYTES = 32
_ID_BYTES = 16
_PROOF_BYTES = 32


def new_id() -> str:
    return secrets.token_hex(_ID_BYTES)


@dataclass(frozen=True)
class Identity:
    """What an endpoint brings to every handshake."""

    name: str
    secret: Secret
    # None leaves it to each rail's path.
    encrypt: bool | None
    id: str = field(default_factory=new_id)

    def wants_encrypted(self, wire: Wire) -> bool:
        if wire.is_local:
            return False
        is_exposed = self.encrypt is None and not wire.is_private
        return bool(self.encrypt) or is_exposed or requires_encryption()


@dataclass(frozen=True)
class Request:
    """The dialler asks for its rail to join a connection."""

    name: str
    connection: str
    # Empty if it only asks where it has arrived.
    rail: str
    # Whether the dialler is the end that called `connect`, and has had no rail so far.
    is_initiator: bool
    is_first: bool
    encrypt: bool
    checksum: bool
    # What the kind of rail has to tell its other end.
    description: str = ""
    reserve: bool = False
    # The rail is in reserve also while the rail with this id is up.
    stands_in_for: str = ""
    # Or while one of a lower tier is.
    tier: int = 0
    # The hosts that it passes, if they forward it.
    path: str = ""
    purpose: str = ""
    # Whether the dialler has excluded its interface.
    excluded: bool = False
    # A TCP port at the dialler's address that is open for as long as it lives, or 0.
    life_port: int = 0


@dataclass(frozen=True)
class Reply:
    name: str
    # A code, and its reason for people. Empty if the rail is welcome.
    refusal: str = ""
    reason: str = ""
    encrypt: bool = False
    checksum: bool = False
    description: str = ""
    # Whether either end has excluded its interface.
    excluded: bool = False


@dataclass(frozen=True)
class Agreement:
    reply: Reply
    options: RailOptions
    # If it is encrypted: for the way out and for the way in, and fresh for each rail.
    keys: tuple[bytes, bytes] | None = field(repr=False)


_Body = TypeVar("_Body", Request, Reply)


def decode_body(kind: type[_Body], text: bytes) -> _Body:
    """Parses a message. It ignores unknown fields, so that later releases may add some."""
    values: dict[str, Any] = {}
    try:
        given = json.loads(text)
        for wanted in fields(kind):
            value = given.get(wanted.name, wanted.default)
            if type(value) is not wanted.type:
                raise TypeError
            values[wanted.name] = (
                printable(value, MAX_TEXT_CHARACTERS) if type(value) is str else value
            )
    except (ValueError, TypeError, AttributeError, RecursionError):
        raise Refusal("the peer's handshake is malformed") from None
    return kind(**values)


class _Exchange:
    """One end of a handshake. Every proof and key covers all that was said before it."""

    def __init__(self, wire: Wire, identity: Identity, *, dialler: bool) -> None:
        self._wire = wire
        self._identity = identity
        self._transcript = hashlib.sha256(_HEADER.pack(_MAGIC, PROTOCOL_VERSION, 0))
        self._roles = (b"dialler", b"listener") if dialler else (b"listener", b"dialler")
        self._private_key, self._peers_key = secrets.token_bytes(_KEY_BYTES), b""

    def _note(self, body: bytes) -> None:
        self._transcript.update(len(body).to_bytes(2, "little") + body)

    def _derive(self, label: bytes, shared: bytes = b"") -> bytes:
        """One block of HKDF-SHA256, salted with the transcript."""
        secret = shared + self._identity.secret.value()
        extracted = hmac.digest(self._transcript.digest(), secret, "sha256")
        return hmac.digest(extracted, b"aiotbrdma " + label + b"\x01", "sha256")

    def _send(self, body: bytes) -> None:
        self._wire.send(_HEADER.pack(_MAGIC, PROTOCOL_VERSION, len(body)) + body)

    async def _receive(self) -> bytes:
        magic, version, length = _HEADER.unpack(await self._wire.receive(_HEADER.size))
        if magic != _MAGIC or length > MAX_MESSAGE_BYTES:
            raise ConnectionError("what answers there is not aiotbrdma")
        body = await self._wire.receive(length)
        if version != PROTOCOL_VERSION:
            if self._roles[0] == b"listener":
                self._send(b"")
            raise Refusal(
                f"the peer speaks protocol version {version} and this end version "
                f"{PROTOCOL_VERSION}; install the same aiotbrdma on both"
            )
        return body

    def send_hello(self) -> None:
        """Sends the public key, which is also the nonce, or random bytes if it cannot encrypt."""
        key = x25519(self._private_key) or secrets.token_bytes(_KEY_BYTES)
        body = key + bytes.fromhex(self._identity.id)
        self._note(body)
        self._send(body)

    async def receive_hello(self) -> str:
        """Returns the id of the peer's endpoint, which only a later proof confirms."""
        body = await self._receive()
        if len(body) != _KEY_BYTES + _ID_BYTES:
            raise ConnectionError("the peer's handshake is malformed")
        self._note(body)
        self._peers_key = body[:_KEY_BYTES]
        return body[_KEY_BYTES:].hex()

    def send_proven(self, body: Request | Reply) -> None:
        text = json.dumps(asdict(body), ensure_ascii=False).encode()
        self._note(text)
        self._send(self._derive(self._roles[0] + b" proof") + text)

    async def receive_proven(self, kind: type[_Body]) -> _Body:
        body = await self._receive()
        proof, text = body[:_PROOF_BYTES], body[_PROOF_BYTES:]
        self._note(text)
        if not hmac.compare_digest(proof, self._derive(self._roles[1] + b" proof")):
            if self._roles[0] == b"listener":
                self._send(b"")
            raise self._identity.secret.mismatch()
        return decode_body(kind, text)

    def agree(self, reply: Reply) -> Agreement:
        out, in_ = (int.from_bytes(self._derive(r + b" salt")[:4], "little") for r in self._roles)
        keys = None
        if reply.encrypt:
            if not (shared := x25519(self._private_key, self._peers_key)):
                raise Refusal("the peer's handshake is malformed")
            ours, theirs = (self._derive(role + b" key", shared) for role in self._roles)
            keys = ours, theirs
        elif not reply.refusal and self._identity.encrypt is None and self._wire.is_private:
            self._wire.stay_private()
        return Agreement(reply, RailOptions(out, in_, reply.checksum), keys)


async def introduce(wire: Wire, identity: Identity, ask: Callable[[str], Request]) -> Agreement:
    """Runs the dialler's side. `ask` is given the id of the endpoint that answered."""
    exchange = _Exchange(wire, identity, dialler=True)
    exchange.send_hello()
    exchange.send_proven(request := ask(await exchange.receive_hello()))
    reply = await exchange.receive_proven(Reply)
    if reply.refusal:
        raise refusal(reply.refusal, reply.reason)
    if request.encrypt and not reply.encrypt:
        raise Refusal("the peer would not encrypt")
    if reply.encrypt and not can_encrypt():
        raise Refusal(f"this rail must be encrypted, and {NO_OPENSSL}")
    wire.learn(reply.description)
    return exchange.agree(reply)


class Reception:
    """The listener's side of a handshake."""

    def __init__(self, wire: Wire, identity: Identity) -> None:
        self._exchange = _Exchange(wire, identity, dialler=False)
        self.has_spoken = False
        self.peer_id = ""

    async def hear(self) -> Request:
        self.peer_id = await self._exchange.receive_hello()
        self.has_spoken = True
        self._exchange.send_hello()
        return await self._exchange.receive_proven(Request)

    def answer(self, reply: Reply) -> Agreement:
        self._exchange.send_proven(reply)
        return self._exchange.agree(reply)
