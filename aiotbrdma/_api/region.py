"""Memory that an endpoint exposes to its peers."""

from __future__ import annotations

import secrets
import weakref
from collections.abc import Mapping
from typing import Self

import numpy as np

from aiotbrdma._api import tokens
from aiotbrdma._api.buffers import (
    BYTE,
    Array,
    Buffer,
    Elements,
    check_writable,
    elements_of,
    maps_a_file,
)
from aiotbrdma._api.tokens import Descriptor
from aiotbrdma._control.peer import Peer
from aiotbrdma._engine.engine import Engine
from aiotbrdma._engine.native import MAPS_A_FILE, NULL, RIGHTS, Handle, pin
from aiotbrdma._engine.runs import runs_of
from aiotbrdma._errors import releasing_frames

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
        buffer: Buffer,
        array: Array,
        key: int,
        name: str | None,
        token: bytes,
    ) -> None:
        self._registry = registry
        self._buffer = buffer
        self._array: Array | None = array
        self._key = key
        self._name = name
        self._token = token
        self._nbytes = array.nbytes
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
        """The registered memory as a numpy array."""
        return elements_of(self._buffer).array if self._array is None else self._array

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
        super().__init__(registry, b"", np.empty(0, BYTE), key, name, token)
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


def _only(peer: Peer | None) -> Handle:
    """The one connection that may use a region, or NULL for all."""
    return peer.session.native if peer else NULL


def _file_flag(arrays: list[Array]) -> int:
    """Checking costs a system call, and a file that we only read was written before."""
    return MAPS_A_FILE * any(array.flags.writeable and maps_a_file(array) for array in arrays)


class Registry:
    """The regions of one endpoint."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._open: dict[int, Region] = {}
        self._names: dict[str, Region] = {}
        self._granted: dict[Peer, set[Region]] = {}
        # A notification may be received after its region was closed.
        self._closed: weakref.WeakValueDictionary[int, Region] = weakref.WeakValueDictionary()
        self._closed_names: dict[int, str | None] = {}

    @releasing_frames
    def register(self, buffer: Buffer, name: str | None, access: str, peer: Peer | None) -> Region:
        rights, only = self._check(name, access), _only(peer)
        if isinstance(buffer, dict):
            raise TypeError("`register` takes one buffer; use `register_dict` for a dict of them")
        array, foreign = _exposable(buffer, access)
        key = secrets.randbits(63)
        token = tokens.encode(Descriptor(key, name, array.shape, array.dtype, foreign))
        self._engine.expose(key, pin(array), rights | _file_flag([array]), only)
        return self._add(Region(self, buffer, array, key, name, token), peer)

    @releasing_frames
    def register_dict(
        self, tensors: Mapping[str, Buffer], name: str, access: str, peer: Peer | None
    ) -> Region:
        """Peers see the tensors end to end, as one region of bytes, and an index to them."""
        rights, only = self._check(name, access), _only(peer)
        if name is None or not isinstance(tensors, Mapping):
            raise TypeError("register_dict takes a mapping of names to buffers, and then a name")
        entries, nbytes = [], 0
        # By address and size, since tied tensors are exposed once.
        places: dict[tuple[int, int], tuple[int, Array]] = {}
        for label, buffer in tensors.items():
            try:
                if not isinstance(label, str):
                    raise TypeError("its name must be a str")
                array, foreign = _exposable(buffer, access)
            except (TypeError, ValueError) as error:
                raise type(error)(f"tensor {label!r}: {error}") from None
            offset, first = places.setdefault((array.ctypes.data, array.nbytes), (nbytes, array))
            nbytes = max(nbytes, offset + first.nbytes)
            entries.append(tokens.Entry(label, offset, array.shape, array.dtype, foreign))
        index, arrays = tokens.encode_index(entries), [array for _, array in places.values()]
        key, index_key = secrets.randbits(63), secrets.randbits(62)
        token = tokens.encode(Descriptor(key, name, (nbytes,), BYTE, None, (index_key, len(index))))
        self._engine.expose_runs(key, runs_of(arrays), rights | _file_flag(arrays), only)
        self._engine.expose(index_key, pin(index), RIGHTS["r"], only)
        return self._add(_DictRegion(self, key, name, token, nbytes, index_key), peer)

    def _check(self, name: str | None, access: str) -> int:
        """Returns the rights."""
        if not isinstance(access, str) or not access or not set(access) <= RIGHTS.keys():
            raise ValueError(
                f"access holds the letters 'r', 'w' and 'a', as in 'rw'; not {access!r}"
            )
        if name is not None:
            tokens.lookup_key(name)
        earlier = self._names.get(name) if name is not None else None
        if earlier and earlier._peer and earlier._peer.session.has_ended():
            self.withdraw(earlier)  # as it would be in the loop's next turn
        elif earlier:
            raise ValueError(f"a region is already named {name!r}; close it or use another name")
        return sum(RIGHTS[letter] for letter in set(access))

    def _add(self, region: Region, peer: Peer | None) -> Region:
        self._open[region._key], region._peer = region, peer
        if region.name is not None:
            self._names[region.name] = region
            padded = pin(region._token.ljust(tokens.LOOKUP_BYTES, b"\0"))
            self._engine.expose(tokens.lookup_key(region.name), padded, RIGHTS["r"], _only(peer))
        if peer:
            if peer not in self._granted:
                self._granted[peer] = set()
                peer.on_close(lambda: self._withdraw_all_of(peer))
            self._granted[peer].add(region)
        return region

    def _withdraw_all_of(self, peer: Peer) -> None:
        for region in list(self._granted[peer]):
            self.withdraw(region)
        del self._granted[peer]

    def names_for(self, peer: Peer) -> list[str]:
        return sorted(name for name, region in self._names.items() if region._peer in (None, peer))

    def withdraw(self, region: Region) -> None:
        if not self._engine.forked:
            self._engine.check_caller()
        if self._open.pop(region._key, None) is None:
            return
        if region._peer:
            self._granted[region._peer].remove(region)
            region._peer = None
        if region.name is not None:
            del self._names[region.name]
            self._engine.withdraw(tokens.lookup_key(region.name))
        if isinstance(region, _DictRegion):
            self._engine.withdraw(region._index_key)
        self._engine.withdraw(region._key)
        region._array = None  # it would stop an mmap from closing
        self._closed[region._key] = region
        self._closed_names[region._key] = region.name
        if len(self._closed_names) > _REMEMBERED_NAMES:
            del self._closed_names[next(iter(self._closed_names))]

    def find(self, key: int) -> Region:
        region = self._open.get(key) or self._closed.get(key)
        return region or Region(self, b"", np.empty(0, BYTE), key, self._closed_names.get(key), b"")

    def forget_if_closed(self) -> None:
        for region in [] if self._engine.native else list(self._open.values()):
            self.withdraw(region)
