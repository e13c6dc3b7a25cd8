"""All that Python parses of a peer's bytes: the handshake, from both sides, and tokens."""

import contextlib
import inspect
import struct
import sys

import atheris

from aiotbrdma import AuthenticationError, TokenError, _descriptor, _handshake
from aiotbrdma._rails.wire import Wire
from aiotbrdma._secret import Secret

IDENTITY = _handshake.Identity("fuzzed", Secret(b"a secret for the fuzzer"), encrypt=False)
REQUEST = _handshake.Request("fuzzed", "c", "r", True, True, False, True)
HELLO = b"\x89TBRDMA\n" + struct.pack("<HH", 1, 48) + bytes(48)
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
        assert not _descriptor.decode(header + body).dtype.hasobject


def fuzz(data):
    for stream in (data, HELLO + data):
        must_be_refused(_handshake.Reception(Recording(stream), IDENTITY).hear())
        must_be_refused(_handshake.introduce(Recording(stream), IDENTITY, lambda _: REQUEST))
    for kind in (_handshake.Request, _handshake.Verdict):
        with contextlib.suppress(ConnectionError):
            assert _handshake.decode_body(kind, data).name.isprintable()
    with contextlib.suppress(TokenError):
        _descriptor.decode(data)
    for body in (b"%s", b"%s}", b'"%s"}', b'{"itemsize":8,"fields":[%s]}}', b'{"base":"<f4",%s}}'):
        decode_token(FIELDS + body % data)
    decode_token(data)


if __name__ == "__main__":
    for holder in (_descriptor, _handshake, _handshake._Exchange, _handshake.Reception):
        for _, function in inspect.getmembers(holder, inspect.isfunction):
            if function.__module__.startswith("aiotbrdma"):
                atheris.instrument_func(function)
    atheris.Setup(sys.argv, fuzz)
    atheris.Fuzz()
