"""The messages of a pairing, at both ends, from a stranger and from a host that has the code."""

import contextlib
import inspect
import struct
import sys

import atheris
import spake2
from cryptography.hazmat.primitives.ciphers.aead import ChaCha20Poly1305

from aiotbrdma._pairing import exchange

CODE, KEY = "1234-5678", bytes(32)
POINTS = [side(b"another code").start() for side in (spake2.SPAKE2_A, spake2.SPAKE2_B)]


class Recording:
    def __init__(self, data):
        self.data = data

    def send(self, data):
        pass

    async def receive(self, nbytes):
        if len(self.data) < nbytes:
            raise ConnectionResetError
        taken, self.data = self.data[:nbytes], self.data[nbytes:]
        return taken


def framed(*messages):
    return b"".join(struct.pack("<7sBH", b"TBRPAIR", 1, len(each)) + each for each in messages)


def outcomes(stream):
    """Of the two ends, or None for one that has refused."""
    offering = exchange.offer(Recording(stream), CODE, "a", b"secret", lambda: True)
    for end in (offering, exchange.join(Recording(stream), CODE, "b", lambda: None)):
        outcome = None
        with contextlib.suppress(OSError, exchange.WrongCodeError):
            try:
                end.send(None)
            except StopIteration as stop:
                outcome = stop.value
        yield outcome


class Quick:
    """The group's arithmetic takes a tenth of a second, so most inputs go without."""

    def __init__(self, *_, **__):
        pass

    def start(self):
        return POINTS[0]

    def finish(self, theirs):
        return KEY


def fuzz(data):
    if len(data) == 33 and data[:1] in b"AB":
        exchange.spake2 = spake2
        assert not any(outcomes(framed(data, bytes(80))))
    exchange.spake2 = type("module", (), {"SPAKE2_A": Quick, "SPAKE2_B": Quick})
    for stream in (
        data,
        b"TBRPAIR" + data,
        framed(POINTS[0]) + data,
        framed(POINTS[1], data[:999]),
    ):
        assert not any(outcomes(stream))
    for nonce in (exchange._PROOF, exchange._SECRET):
        sealed = ChaCha20Poly1305(KEY).encrypt(nonce, data[:999], None)
        (outcome,) = filter(None, outcomes(framed(POINTS[0], sealed) + data))
        assert outcome[0].isprintable()


if __name__ == "__main__":
    for _, function in inspect.getmembers(exchange, inspect.isfunction):
        if function.__module__ == exchange.__name__:
            atheris.instrument_func(function)
    for start in POINTS:
        fuzz(start)
    atheris.Setup(sys.argv, fuzz)
    atheris.Fuzz()
