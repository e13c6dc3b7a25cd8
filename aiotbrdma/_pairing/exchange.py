"""The messages between the host that offers the secret and one that joins. They take turns.

SPAKE2 makes a strong key of the code. The joiner proves that key first, so each try at the code
costs one exchange, which the offering host counts. A recording allows no try at all.
"""

import contextlib
import re
import secrets
import struct
from collections.abc import Callable

import spake2
from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import ChaCha20Poly1305

from aiotbrdma._errors import AuthenticationError, printable
from aiotbrdma._rails.wire import Wire

MAX_SECRET_BYTES = 1024
MESSAGES = 5
_DIGITS = 8
_VERSION = 1
# A mark, the version, and the length of what follows.
_HEADER, _MARK = struct.Struct("<7sBH"), b"TBRPAIR"
_NAME_BYTES, _POINT_BYTES, _MAX_BYTES = 64, 33, 2048
_SIDES = {"idA": b"aiotbrdma joins", "idB": b"aiotbrdma offers"}
# The sealed messages, each with a nonce of its own.
_PROOF, _SECRET, _RECEIPT = (number.to_bytes(12, "little") for number in range(3))


class WrongCodeError(AuthenticationError):
    """The two ends have different codes."""


def new_code() -> str:
    return read_code(f"{secrets.randbelow(10**_DIGITS):0{_DIGITS}}")


def read_code(typed: str) -> str:
    digits = re.sub(r"[\s.\u2010-\u2015\u2212-]", "", typed)
    if not re.fullmatch(f"[0-9]{{{_DIGITS}}}", digits):
        raise ValueError(
            f"a code has {_DIGITS} digits, as in 1234-5678; `aiotbrdma pair` alone prints one"
        )
    return f"{digits[:4]}-{digits[4:]}"


def send(wire: Wire, message: bytes) -> None:
    wire.send(_HEADER.pack(_MARK, _VERSION, len(message)) + message)


async def receive(wire: Wire) -> bytes:
    mark, version, nbytes = _HEADER.unpack(await wire.receive(_HEADER.size))
    if mark != _MARK or nbytes > _MAX_BYTES:
        raise ConnectionError("that is no pairing")
    if version != _VERSION:
        raise ConnectionError(f"that host pairs by version {version}, and this one by {_VERSION}")
    return await wire.receive(nbytes)


async def offer(
    wire: Wire, code: str, name: str, secret: bytes, may_guess: Callable[[], bool]
) -> tuple[str, bool]:
    """Returns the joiner's name, and whether it has stored the secret."""
    theirs, side = await receive(wire), spake2.SPAKE2_B(code.encode(), **_SIDES)
    send(wire, side.start())
    cipher, proof = _cipher(side, theirs), await receive(wire)
    if not may_guess():
        raise ConnectionError("the pairing is over")
    try:
        joiner = _open(cipher, _PROOF, proof)
    except WrongCodeError:
        with contextlib.suppress(OSError):
            send(wire, b"")
        raise
    send(wire, cipher.encrypt(_SECRET, _padded(name) + secret, None))
    is_stored = False
    with contextlib.suppress(OSError, WrongCodeError):
        is_stored = bool(_open(cipher, _RECEIPT, await receive(wire)))
    return _name_in(joiner), is_stored


async def join(
    wire: Wire, code: str, name: str, on_guess: Callable[[], object]
) -> tuple[str, bytes, Callable[[bool], None]]:
    """Returns the offering host's name, its secret, and what tells it whether that is stored.

    `on_guess` is called before the proof leaves, with which an impostor could test one code.
    """
    side = spake2.SPAKE2_A(code.encode(), **_SIDES)
    send(wire, side.start())
    cipher = _cipher(side, await receive(wire))
    on_guess()
    send(wire, cipher.encrypt(_PROOF, _padded(name), None))
    answer = _open(cipher, _SECRET, await receive(wire))

    def confirm(is_stored: bool) -> None:
        with contextlib.suppress(OSError):
            send(wire, cipher.encrypt(_RECEIPT, bytes(is_stored), None))

    return _name_in(answer), answer[_NAME_BYTES:], confirm


def _cipher(side: spake2.SPAKE2_A | spake2.SPAKE2_B, theirs: bytes) -> ChaCha20Poly1305:
    if len(theirs) == _POINT_BYTES:
        with contextlib.suppress(Exception):  # the library has no common base for its refusals
            return ChaCha20Poly1305(side.finish(theirs))
    raise ConnectionError("that is no message of SPAKE2")


def _open(cipher: ChaCha20Poly1305, nonce: bytes, sealed: bytes) -> bytes:
    try:
        return cipher.decrypt(nonce, sealed, None)
    except InvalidTag:
        raise WrongCodeError("the code is wrong") from None


def _padded(name: str) -> bytes:
    return name.encode(errors="replace")[:_NAME_BYTES].ljust(_NAME_BYTES, b"\0")


def _name_in(message: bytes) -> str:
    return printable(message[:_NAME_BYTES].rstrip(b"\0").decode(errors="replace"))
