"""Memory that an endpoint exposes to its peers."""

from __future__ import annotations

import contextlib
import itertools
import secrets
import weakref
from collections.abc import Mapping
from typing import Literal, Self, TypeAlias

import numpy as np

from aiotbrdma._api import tokens
from aiotbrdma._api.buffers import (
    BYTE,
    Array,
    Buffer,
    Elements,
    as_numbers,
    check_writable,
    elements_of,
)
from aiotbrdma._api.immovable import immovable
from aiotbrdma._api.tokens import Descriptor
from aiotbrdma._control.peer import Peer
from aiotbrdma._engine.engine import Engine
from aiotbrdma._engine.native import NULL, RIGHTS, Handle, pin
from aiotbrdma._engine.runs import Runs, addresses_of, pin_all, runs_at
from aiotbrdma._errors import releasing_frames

# "r" for reads, "w" for writes, and "a" for atomics and accumulate, in any order.
Access: TypeAlias = (
    Literal["r", "w", "a", "rw", "ra", "wr", "wa", "ar", "aw"]
    | Literal["rwa", "raw", "wra", "war", "arw", "awr"]
)

_REMEMBERED_NAMES = 4096


class Region:
    """A buffer that peers may use in place. `Endpoint.register` makes it."""

    __slots__ = (
        "__weakref__",
        "_array",
        "_buffer",
        "_key",
        "_name",
        "_nbytes",
        "_peer",
        "_registry",
        "_token",
    )

    def __init__(
        self,
        registry: Registry,
        buffer: Buffer | None,
        array: Array | None,
        key: int,
        name: str | None,
        token: bytes,
    ) -> None:
        self._registry = registry
        self._array = array
        # Once it is closed, it no longer keeps the memory. The program may, though.
        self._buffer: weakref.ref[Buffer] | None = None
        if buffer is not None:
            with contextlib.suppress(TypeError):  # bytes and bytearray allow no weak references
                self._buffer = weakref.ref(buffer)
        self._key = key
        self._name = name
        self._token = token
        self._nbytes = 0 if array is None else array.nbytes
        self._peer: Peer | None = None

    @property
    def token(self) -> bytes:
        """What a peer passes to `Connection.attach`. It may travel by any way."""
        return self._token

    @property
    def name(self) -> str | None:
        return self._name

    @property
    def nbytes(self) -> int:
        return self._nbytes

    @property
    def array(self) -> Array:
        """The registered memory as a numpy array. A closed region has let go of it, and finds it
        only while the program itself keeps the array or tensor that it registered."""
        if self._array is not None:
            return self._array
        if self._buffer is None or (buffer := self._buffer()) is None:
            raise ValueError(
                f"{self!r} is closed, and has let go of its memory; "
                "take `array` while it is open, or use the buffer that you registered"
            )
        return as_numbers(elements_of(buffer))

    async def close(self) -> None:
        """When this returns, no peer touches the memory again."""
        self._registry.withdraw(self)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.close()

    def __repr__(self) -> str:
        return f"<Region {self._name!r} of {self._nbytes} bytes>"


class _DictRegion(Region):
    __slots__ = ("_index_key",)

    def __init__(
        self, registry: Registry, key: int, name: str, token: bytes, nbytes: int, index_key: int
    ) -> None:
        super().__init__(registry, None, None, key, name, token)
        self._nbytes, self._index_key = nbytes, index_key

    @property
    def array(self) -> Array:
        raise TypeError(f"{self.name!r} is a dict; use the tensors that you registered")


def _exposable(buffer: Buffer, access: str) -> Elements:
    elements = elements_of(buffer)
    if not elements.array.flags.c_contiguous:
        raise ValueError(
            "only a C-contiguous buffer can be exposed in place; "
            "register the array that it is a view of, or np.ascontiguousarray of it"
        )
    if set(access) != {"r"}:
        check_writable(elements.array)
    return elements


def _end_to_end(arrays: list[Array]) -> tuple[Runs, list[int]]:
    """Their memory, and each one's offset in it. Where arrays overlap, peers see that too."""
    pinned = pin_all(arrays)
    addresses = addresses_of(pinned).tolist()
    # For each array, the start of the run that holds it; and by that start, the run's end.
    starts, ends, start, end = [0] * len(arrays), {}, 0, 0
    for at in sorted(range(len(arrays)), key=addresses.__getitem__):
        start = start if addresses[at] < end else addresses[at]
        starts[at] = start
        ends[start] = end = max(end, addresses[at] + arrays[at].nbytes)
    sizes = {start: ends[start] - start for start in starts}  # in the arrays' order
    places = dict(zip(sizes, itertools.accumulate(sizes.values(), initial=0), strict=False))
    offsets = [places[start] + at - start for start, at in zip(starts, addresses, strict=True)]
    runs = runs_at(np.fromiter(sizes, np.uint64), np.fromiter(sizes.values(), np.int64), pinned)
    return runs, offsets


def _only(peer: Peer | None) -> Handle:
    """The one connection that may use a region, or NULL for all."""
    return peer.session.native if peer else NULL


class Registry:
    """The regions of one endpoint."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._open: dict[int, Region] = {}
        # By the one connection that may use them, or None. A private name hides a public one.
        self._names: dict[Peer | None, dict[str, Region]] = {None: {}}
        self._tags: dict[Peer | None, int] = {None: 0}
        self._granted: dict[Peer, set[Region]] = {}
        # A notification may be received after its region was closed.
        self._closed: weakref.WeakValueDictionary[int, Region] = weakref.WeakValueDictionary()
        self._closed_names: dict[int, str | None] = {}

    @releasing_frames
    def register(self, buffer: Buffer, name: str | None, access: str, peer: Peer | None) -> Region:
        rights, only = self._check(name, access, peer), _only(peer)
        if isinstance(buffer, dict):
            raise TypeError("`register` takes one buffer; use `register_dict` for a dict of them")
        array, foreign = elements = _exposable(buffer, access)
        key = secrets.randbits(63)
        token = tokens.encode(Descriptor(key, name, array.shape, array.dtype, foreign))
        self._engine.expose(key, pin(immovable(array, buffer)), rights, only)
        return self._add(Region(self, buffer, as_numbers(elements), key, name, token), peer)

    @releasing_frames
    def register_dict(
        self, tensors: Mapping[str, Buffer], name: str, access: str, peer: Peer | None
    ) -> Region:
        """Peers see the tensors end to end, as one region of bytes, and an index to them."""
        rights, only = self._check(name, access, peer), _only(peer)
        if name is None or not isinstance(tensors, Mapping):
            raise TypeError("register_dict takes a mapping of names to buffers, and then a name")
        exposed, buffers = {}, []
        for label, buffer in tensors.items():
            try:
                if not isinstance(label, str):
                    raise TypeError("its name must be a str")
                exposed[label] = _exposable(buffer, access)
            except (TypeError, ValueError) as error:
                raise type(error)(f"tensor {label!r}: {error}") from None
            buffers.append(buffer)
        arrays = [array for array, _ in exposed.values()]
        runs, offsets = _end_to_end(list(map(immovable, arrays, buffers)))
        index = tokens.encode_index(
            tokens.Entry(label, offset, array.shape, array.dtype, foreign)
            for (label, (array, foreign)), offset in zip(exposed.items(), offsets, strict=True)
        )
        nbytes = runs.nbytes
        key, index_key = secrets.randbits(63), secrets.randbits(62)
        token = tokens.encode(Descriptor(key, name, (nbytes,), BYTE, None, (index_key, len(index))))
        self._engine.expose_runs(key, runs, rights, only)
        self._engine.expose(index_key, pin(index), RIGHTS["r"], only)
        return self._add(_DictRegion(self, key, name, token, nbytes, index_key), peer)

    def _check(self, name: str | None, access: str, peer: Peer | None) -> int:
        """Checks that the name is free, and returns the rights."""
        if not isinstance(access, str) or not access or not set(access) <= RIGHTS.keys():
            raise ValueError(
                f"access holds the letters 'r', 'w' and 'a', as in 'rw'; not {access!r}"
            )
        if name is not None:
            tokens.lookup_key(name)
        if name in self._names.get(peer, ()):
            whose = "a region of this connection" if peer else "a region"
            raise ValueError(f"{whose} is already named {name!r}; close it or use another name")
        return sum(RIGHTS[letter] for letter in set(access))

    def _lookup_key(self, name: str, peer: Peer | None) -> int:
        """Where a name's token lies. The engine tries a connection's own place first."""
        return tokens.lookup_key(name) ^ self._tags[peer]

    def _add(self, region: Region, peer: Peer | None) -> Region:
        self._open[region._key], region._peer = region, peer
        if peer:
            if peer not in self._granted:
                self._welcome(peer)
            self._granted[peer].add(region)
        if region.name is not None:
            self._names[peer][region.name] = region
            key = self._lookup_key(region.name, peer)
            padded = pin(region._token.ljust(tokens.LOOKUP_BYTES, b"\0"))
            self._engine.expose(key, padded, RIGHTS["r"], _only(peer))
        return region

    def _welcome(self, peer: Peer) -> None:
        sessions = self._engine.sessions.items()
        self._tags[peer] = next(tag for tag, session in sessions if session is peer.session)
        self._granted[peer], self._names[peer] = set(), {}
        peer.on_close(lambda: self._withdraw_all_of(peer))

    def _withdraw_all_of(self, peer: Peer) -> None:
        for region in list(self._granted[peer]):
            self.withdraw(region)
        del self._granted[peer], self._names[peer], self._tags[peer]

    def names_for(self, peer: Peer) -> list[str]:
        return sorted({*self._names[None], *self._names.get(peer, ())})

    def withdraw(self, region: Region) -> None:
        if not self._engine.forked:
            self._engine.check_caller()
        if self._open.pop(region._key, None) is None:
            return
        if peer := region._peer:
            self._granted[peer].remove(region)
            region._peer = None
        if region.name is not None:
            del self._names[peer][region.name]
            self._engine.withdraw(self._lookup_key(region.name, peer))
        if isinstance(region, _DictRegion):
            self._engine.withdraw(region._index_key)
        self._engine.withdraw(region._key)
        region._array = None
        self._closed[region._key] = region
        self._closed_names[region._key] = region.name
        if len(self._closed_names) > _REMEMBERED_NAMES:
            del self._closed_names[next(iter(self._closed_names))]

    def find(self, key: int) -> Region:
        region = self._open.get(key) or self._closed.get(key)
        return region or Region(self, None, None, key, self._closed_names.get(key), b"")

    def forget_if_closed(self) -> None:
        for region in [] if self._engine.native else list(self._open.values()):
            self.withdraw(region)
