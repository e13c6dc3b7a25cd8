"""The four messages by which both ends of a rail prove the secret. docs/protocol.md has them."""

import hashlib
import hmac
import json
import secrets
import struct
from collections.abc import Callable
from dataclasses import asdict, dataclass, field, fields, replace
from typing import Any, TypeVar

from aiotbrdma._control.secret import Secret
from aiotbrdma._engine.native import PROTOCOL_VERSION
from aiotbrdma._engine.rails import NO_OPENSSL, can_encrypt
from aiotbrdma._engine.session import RailOptions
from aiotbrdma._errors import printable
from aiotbrdma._rails.wire import Refusal, Wire, refusal

MAX_MESSAGE_BYTES = 4096
MAX_TEXT_LETTERS = 255

# This header stays the same in every version, so that any two can tell each other theirs.
_HEADER = struct.Struct("<8sHH")  # magic, version, length of the body
_MAGIC = b"\x89TBRDMA\n"
_NONCE_BYTES = 32
_ID_BYTES = 16
_PROOF_BYTES = 32


def new_id() -> str:
    return secrets.token_hex(_ID_BYTES)


@dataclass(frozen=True)
class Identity:
    """What an endpoint brings to every handshake."""

    name: str
    secret: Secret
    encrypt: bool
    id: str = field(default_factory=new_id)


@dataclass(frozen=True)
class Request:
    """The dialler asks for its rail to join a connection."""

    name: str
    connection: str
    # Empty if it only asks where it has arrived.
    rail: str
    # Whether the dialler is the end that called `connect`, and has had no rail so far.
    founder: bool
    founding: bool
    encrypt: bool
    checksum: bool
    # What the kind of rail has to tell its other end.
    description: str = ""
    reserve: bool = False
    # The rail is in reserve also while the rail with this id is up.
    stands_in_for: str = ""
    # The hosts that it passes, if it goes through relays.
    path: str = ""


@dataclass(frozen=True)
class Verdict:
    name: str
    # A code, and its reason for people. Empty if the rail is welcome.
    refusal: str = ""
    reason: str = ""
    encrypt: bool = False
    checksum: bool = False
    description: str = ""


@dataclass(frozen=True)
class Agreement:
    verdict: Verdict
    options: RailOptions
    # If it is encrypted: for the way out and for the way in, and fresh for each rail.
    keys: tuple[bytes, bytes] | None = field(repr=False)


_Body = TypeVar("_Body", Request, Verdict)


def decode_body(kind: type[_Body], text: bytes) -> _Body:
    """Ignores fields that it does not know, so that later releases may add some."""
    values: dict[str, Any] = {}
    try:
        given = json.loads(text)
        for wanted in fields(kind):
            value = given.get(wanted.name, wanted.default)
            if type(value) is not wanted.type:
                raise TypeError
            values[wanted.name] = (
                printable(value, MAX_TEXT_LETTERS) if type(value) is str else value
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

    def _note(self, body: bytes) -> None:
        self._transcript.update(len(body).to_bytes(2, "little") + body)

    def _derive(self, label: bytes) -> bytes:
        """One block of HKDF-SHA256, salted with the transcript."""
        secret = b"" if self._wire.is_local else self._identity.secret.value()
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
        body = secrets.token_bytes(_NONCE_BYTES) + bytes.fromhex(self._identity.id)
        self._note(body)
        self._send(body)

    async def receive_hello(self) -> str:
        """Returns the id of the peer's endpoint, which only a later proof confirms."""
        body = await self._receive()
        if len(body) != _NONCE_BYTES + _ID_BYTES:
            raise ConnectionError("the peer's handshake is malformed")
        self._note(body)
        return body[_NONCE_BYTES:].hex()

    def send_proven(self, body: Request | Verdict) -> None:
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

    def agree(self, verdict: Verdict) -> Agreement:
        ours, theirs = (self._derive(role + b" key") for role in self._roles)
        out, in_ = (int.from_bytes(self._derive(r + b" salt")[:4], "little") for r in self._roles)
        keys = (ours, theirs) if verdict.encrypt else None
        return Agreement(verdict, RailOptions(out, in_, verdict.checksum), keys)


async def introduce(wire: Wire, identity: Identity, ask: Callable[[str], Request]) -> Agreement:
    """The dialler's side. `ask` is given the id of the endpoint that answered."""
    exchange = _Exchange(wire, identity, dialler=True)
    exchange.send_hello()
    exchange.send_proven(ask(await exchange.receive_hello()))
    verdict = await exchange.receive_proven(Verdict)
    if verdict.refusal:
        raise refusal(verdict.refusal, verdict.reason)
    if identity.encrypt and not wire.is_local and not verdict.encrypt:
        raise Refusal("the peer would not encrypt")
    if verdict.encrypt and not can_encrypt():
        raise Refusal(f"the peer requires encryption, and {NO_OPENSSL}")
    wire.learn(verdict.description)
    return exchange.agree(verdict)


async def knock(wire: Wire, identity: Identity, errand: str = "") -> None:
    """Proves the secret, and asks for no rail. A listener refuses with the code PROBE."""
    request = Request(identity.name, "", "", False, False, False, False, errand)
    await introduce(wire, replace(identity, encrypt=False), lambda _: request)


class Reception:
    """The listener's side."""

    def __init__(self, wire: Wire, identity: Identity) -> None:
        self._exchange = _Exchange(wire, identity, dialler=False)
        self.has_spoken = False
        self.peer_id = ""

    async def hear(self) -> Request:
        self.peer_id = await self._exchange.receive_hello()
        self.has_spoken = True
        self._exchange.send_hello()
        return await self._exchange.receive_proven(Request)

    def answer(self, verdict: Verdict) -> Agreement:
        self._exchange.send_proven(verdict)
        return self._exchange.agree(verdict)
