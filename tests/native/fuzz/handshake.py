"""All that Python parses of a peer's bytes: the handshake, from both sides, and tokens."""

import contextlib
import inspect
import struct
import sys

import atheris

from aiotbrdma import AuthenticationError, TokenError
from aiotbrdma._api import tokens
from aiotbrdma._control import handshake
from aiotbrdma._control.secret import Secret
from aiotbrdma._rails.wire import Wire

IDENTITY = handshake.Identity("fuzzed", Secret(b"a secret for the fuzzer"), encrypt=False)
REQUEST = handshake.Request("fuzzed", "c", "r", True, True, False, True)
BODY = bytes(handshake._KEY_BYTES + handshake._ID_BYTES)
HELLO = handshake._HEADER.pack(handshake._MAGIC, handshake.PROTOCOL_VERSION, len(BODY)) + BODY
FIELDS = b'{"name":null,"foreign":null,"shape":[2],"dtype":'


class Recording(Wire):
    def __init__(self, data):
        self.data = data

    def send(self, data):
        pass

    async def receive(self, nbytes):
        if len(self.data) < nbytes:
            raise ConnectionResetError
        taken, self.data = self.data[:nbytes], self.data[nbytes:]
        return taken

    def make_rail(self, maker):
        raise AssertionError("nobody proved the secret")

    def close(self):
        pass


def must_be_refused(handshake):
    with contextlib.suppress(OSError, AuthenticationError):
        handshake.send(None)  # raises StopIteration if it succeeds


def decode_token(body):
    with contextlib.suppress(TokenError):
        header = struct.pack("<4sHIQ", b"TBRT", 1, 18 + len(body), 0)
        assert not tokens.decode(header + body).dtype.hasobject


def fuzz(data):
    for stream in (data, HELLO + data):
        must_be_refused(handshake.Reception(Recording(stream), IDENTITY).hear())
        must_be_refused(handshake.introduce(Recording(stream), IDENTITY, lambda _: REQUEST))
    for kind in (handshake.Request, handshake.Reply):
        with contextlib.suppress(ConnectionError):
            assert handshake.decode_body(kind, data).name.isprintable()
    with contextlib.suppress(TokenError):
        tokens.decode(data)
    for body in (b"%s", b"%s}", b'"%s"}', b'{"itemsize":8,"fields":[%s]}}', b'{"base":"<f4",%s}}'):
        decode_token(FIELDS + body % data)
    decode_token(data)


if __name__ == "__main__":
    for holder in (tokens, handshake, handshake._Exchange, handshake.Reception):
        for _, function in inspect.getmembers(holder, inspect.isfunction):
            if function.__module__.startswith("aiotbrdma"):
                atheris.instrument_func(function)
    atheris.Setup(sys.argv, fuzz)
    atheris.Fuzz()
