"""Tokens: what a peer must know of a region to use it. docs/protocol.md has the format."""

import hashlib
import json
import math
import re
import struct
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

from aiotbrdma._errors import TokenError, printable

MAX_NAME_BYTES = 1024
MAX_TOKEN_BYTES = 65536
MAX_INDEX_BYTES = 64 << 20
# A name's token is readable as a region of at least this size, so most look-ups are one read.
LOOKUP_BYTES = 512

_MAGIC = b"TBRT"
_VERSION = 1
_HEADER = struct.Struct("<4sHIQ")  # magic, version, length of the whole token, key
_MAX_DIMENSIONS = 32
_MAX_NESTING = 16
_DAMAGE = (ValueError, TypeError, LookupError, OverflowError, RecursionError)
_PLAIN_DTYPE = re.compile(r"[<>|][biufcSUVmM]\d{1,9}(\[\d{0,9}[a-zA-Z]{1,2}\])?", re.ASCII)
_FOREIGN_NAME = re.compile(r"\w{1,40}", re.ASCII)


class Descriptor(NamedTuple):
    key: int
    name: str | None
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    foreign: str | None
    # Of a dict, which is a region of bytes: the key and the size of the region with its index.
    contents: tuple[int, int] | None = None


class Entry(NamedTuple):
    """One tensor in a dict's index."""

    name: str
    offset: int
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    foreign: str | None


def lookup_key(name: str) -> int:
    """The key of the region that holds a name's token. Other keys have the top bit clear."""
    if not isinstance(name, str):
        raise TypeError(f"a region's name is a str, not {type(name).__name__}")
    encoded = name.encode(errors="surrogatepass")
    if len(encoded) > MAX_NAME_BYTES:
        raise ValueError(f"a region's name has at most {MAX_NAME_BYTES} bytes, not {len(encoded)}")
    return int.from_bytes(hashlib.blake2b(encoded, digest_size=8).digest(), "little") | 1 << 63


def encode(descriptor: Descriptor) -> bytes:
    fields = descriptor._asdict() | {"dtype": _encode_dtype(descriptor.dtype)}
    del fields["key"]
    if not descriptor.contents:
        del fields["contents"]
    body = json.dumps(fields, separators=(",", ":")).encode()
    length = _HEADER.size + len(body)
    if length > MAX_TOKEN_BYTES or len(descriptor.shape) > _MAX_DIMENSIONS:
        raise ValueError(
            f"a region has at most {_MAX_DIMENSIONS} dimensions, and a dtype that fits into "
            f"{MAX_TOKEN_BYTES} bytes of text; register a flat view of its bytes"
        )
    return _HEADER.pack(_MAGIC, _VERSION, length, descriptor.key) + body


def token_length(prefix: bytes) -> int:
    if len(prefix) < _HEADER.size or not prefix.startswith(_MAGIC):
        raise TokenError("this is not a region's token; pass the bytes of `region.token`")
    _, version, length, _ = _HEADER.unpack_from(prefix)
    if version != _VERSION:
        raise TokenError(
            f"the token has version {version} and this aiotbrdma reads {_VERSION}; upgrade it"
        )
    if not _HEADER.size < length <= MAX_TOKEN_BYTES:
        raise TokenError("the token is damaged: its length is impossible")
    return int(length)


def decode(token: bytes) -> Descriptor:
    if token_length(token) != len(token):
        raise TokenError("the token was cut short or added to; pass all of `region.token`")
    try:
        fields = json.loads(token[_HEADER.size :])
        name, contents = fields["name"], None
        array = _decode_array(fields["shape"], fields["dtype"], fields["foreign"])
        if not (name is None or isinstance(name, str)):
            raise ValueError("impossible name")
        if "contents" in fields:
            contents = _decode_size(fields["contents"][0]), _decode_size(fields["contents"][1])
            if contents[1] > MAX_INDEX_BYTES:
                raise ValueError("impossible index")
    except _DAMAGE as error:
        raise TokenError(f"the token is damaged: {printable(error)}") from None
    return Descriptor(_HEADER.unpack_from(token)[3], name, *array, contents)


def encode_index(entries: Iterable[Entry]) -> bytes:
    listed = [entry._replace(dtype=_encode_dtype(entry.dtype)) for entry in entries]
    index = json.dumps(listed, separators=(",", ":")).encode()
    if len(index) > MAX_INDEX_BYTES or any(len(entry.shape) > _MAX_DIMENSIONS for entry in listed):
        raise ValueError(
            f"a dict's names and shapes take at most {MAX_INDEX_BYTES} bytes, with at most "
            f"{_MAX_DIMENSIONS} dimensions a tensor; register it as several"
        )
    return index


def decode_index(index: bytes, nbytes: int) -> list[Entry]:
    """Each entry lies within the dict's `nbytes`."""
    try:
        entries = [
            Entry(name, _decode_size(offset), *_decode_array(*array))
            for name, offset, *array in json.loads(index)
        ]
        for name, offset, shape, dtype, _ in entries:
            if type(name) is not str or offset + math.prod(shape) * dtype.itemsize > nbytes:
                raise ValueError("impossible name or place")
    except _DAMAGE as error:
        raise TokenError(f"the dict's index is damaged: {printable(error)}") from None
    return entries


def _decode_array(
    shape: Any, text: Any, foreign: Any
) -> tuple[tuple[int, ...], np.dtype[Any], str | None]:
    dtype = _decode_dtype(text, _MAX_NESTING)
    if dtype.subdtype:
        raise ValueError("impossible dtype")
    if foreign is not None and not (_FOREIGN_NAME.fullmatch(foreign) and dtype.kind == "u"):
        raise ValueError("impossible type name")
    return _decode_shape(shape, dtype.itemsize), dtype, foreign


def _encode_dtype(dtype: np.dtype[Any]) -> Any:
    if dtype.subdtype:
        return {"base": _encode_dtype(dtype.subdtype[0]), "shape": dtype.subdtype[1]}
    if dtype.names is None or dtype.fields is None:
        return dtype.str
    fields = dtype.fields
    return {
        "itemsize": dtype.itemsize,
        "fields": [[name, fields[name][1], _encode_dtype(fields[name][0])] for name in dtype.names],
    }


def _decode_dtype(text: Any, nesting: int) -> np.dtype[Any]:
    """Lets through only the forms that we write. None of them can hold an object."""
    if isinstance(text, str) and _PLAIN_DTYPE.fullmatch(text):
        return np.dtype(text)
    if not isinstance(text, dict) or not nesting:
        raise ValueError(f"dtype {text!r} is not allowed")
    if "base" in text:
        base = _decode_dtype(text["base"], nesting - 1)
        return np.dtype((base, _decode_shape(text["shape"], base.itemsize)))
    names, offsets, formats = [], [], []
    itemsize = _decode_size(text["itemsize"])
    for name, offset, field in text["fields"]:
        names.append(name)
        offsets.append(_decode_size(offset))
        formats.append(_decode_dtype(field, nesting - 1))
        if offset + formats[-1].itemsize > itemsize:
            raise ValueError("a field lies outside its element")
    return np.dtype({"names": names, "offsets": offsets, "formats": formats, "itemsize": itemsize})


def _decode_size(number: Any) -> int:
    if type(number) is not int or not 0 <= number < 2**62:
        raise ValueError(f"{number!r} is not a size")
    return number


def _decode_shape(sizes: Any, itemsize: int) -> tuple[int, ...]:
    if not isinstance(sizes, list) or len(sizes) > _MAX_DIMENSIONS:
        raise ValueError("impossible shape")
    shape = tuple(map(_decode_size, sizes))
    _decode_size(math.prod(size or 1 for size in (*shape, itemsize)))
    return shape
