"""Memory that an endpoint exposes to its peers."""

from __future__ import annotations

import secrets
import weakref
from typing import Self

import numpy as np

from aiotbrdma._api import tokens
from aiotbrdma._api.buffers import BYTE, Array, Buffer, check_writable, elements_of, maps_a_file
from aiotbrdma._api.tokens import Descriptor
from aiotbrdma._engine.engine import Engine
from aiotbrdma._engine.native import MAPS_A_FILE, NULL, RIGHTS, Handle, pin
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


class Registry:
    """The regions of one endpoint."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._open: dict[int, Region] = {}
        self._names: set[str] = set()
        # A notification may be received after its region was closed.
        self._closed: weakref.WeakValueDictionary[int, Region] = weakref.WeakValueDictionary()
        self._closed_names: dict[int, str | None] = {}

    @releasing_frames
    def register(self, buffer: Buffer, name: str | None, access: str, only: Handle) -> Region:
        if not isinstance(access, str) or not access or not set(access) <= RIGHTS.keys():
            raise ValueError(
                f"access holds the letters 'r', 'w' and 'a', as in 'rw'; not {access!r}"
            )
        lookup_key = None if name is None else tokens.lookup_key(name)
        if name in self._names:
            raise ValueError(f"a region is already named {name!r}; close it or use another name")
        array, foreign = elements_of(buffer)
        if not array.flags.c_contiguous:
            raise ValueError(
                "only a C-contiguous buffer can be exposed in place; "
                "register the array that it is a view of, or np.ascontiguousarray of it"
            )
        if set(access) != {"r"}:
            check_writable(array)
        key = secrets.randbits(63)
        token = tokens.encode(Descriptor(key, name, array.shape, array.dtype, foreign))
        rights = sum(RIGHTS[letter] for letter in set(access))
        # Checking costs a system call, and a file that we only read was written before.
        rights += MAPS_A_FILE * (array.flags.writeable and maps_a_file(array))
        self._engine.expose(key, pin(array), rights, only or NULL)
        region = self._open[key] = Region(self, buffer, array, key, name, token)
        if name is not None and lookup_key is not None:
            self._names.add(name)
            padded = token.ljust(tokens.LOOKUP_BYTES, b"\0")
            self._engine.expose(lookup_key, pin(padded), RIGHTS["r"], only or NULL)
        return region

    def withdraw(self, region: Region) -> None:
        if not self._engine.forked:
            self._engine.check_caller()
        if self._open.pop(region._key, None) is None:
            return
        if region.name is not None:
            self._names.remove(region.name)
            self._engine.withdraw(tokens.lookup_key(region.name))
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
