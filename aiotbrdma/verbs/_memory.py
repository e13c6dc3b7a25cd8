"""Protection domains and memory regions."""

import errno

import numpy as np

from aiotbrdma._api.buffers import (
    BYTE,
    Array,
    Buffer,
    allocate,
    bytes_of,
    check_writable,
    elements_of,
    in_c_order,
)
from aiotbrdma._api.immovable import immovable
from aiotbrdma._engine import device
from aiotbrdma._engine.device import VerbsError
from aiotbrdma._engine.native import Handle, at_end, pin
from aiotbrdma._errors import releasing_frames
from aiotbrdma.verbs import enums
from aiotbrdma.verbs._context import Context
from aiotbrdma.verbs._resource import Resource


class PD(Resource):
    def __init__(self, context: Context) -> None:
        super().__init__(device.new_pd(context._native), context)
        self.context = context


@releasing_frames
def pin_in_place(buffer: Buffer, access: int) -> Handle:
    array = elements_of(buffer).array
    if not array.flags.c_contiguous:
        raise ValueError("only a C-contiguous buffer can be registered; use np.ascontiguousarray")
    if access & enums.IBV_ACCESS_LOCAL_WRITE:
        check_writable(array)
    return pin(immovable(array, buffer))


class Keyed(Resource):
    """A range of addresses that has a key."""

    _closes_late = True

    def __init__(self, pd: PD, memory: Handle, length: int, access: int, keep: object) -> None:
        key = device.new_mr(pd._native, memory, length, access & ~enums.IBV_ACCESS_RELAXED_ORDERING)
        super().__init__(pd._native, pd)
        self.pd, self.length, self.rkey, self.buf = pd, length, key, device.address_of(memory)
        self._deregister = at_end(self, device.free_mr, pd._native, key, keep=keep)

    def _stop(self) -> None:
        self._deregister()


class MR(Keyed):
    """Registers a buffer in place; or `length` new zeroed bytes; or that many at `address`.

    Requests name its bytes by their addresses, from `buf` on. Once it is closed or collected,
    nothing touches the memory.
    """

    def __init__(
        self, pd: PD, length: int | Buffer = 0, access: int = 0, address: int | None = None
    ) -> None:
        writes = bool(access & enums.IBV_ACCESS_LOCAL_WRITE)
        if not isinstance(length, int | np.integer):
            memory = pin_in_place(length, access)
        elif length < 0:
            raise ValueError(f"a length cannot be negative: {length}")
        elif address is None:
            fresh = allocate(int(length), BYTE)
            fresh.fill(0)
            memory = pin(fresh)
        elif (memory := device.pin_address(address, int(length), writes)) is None:
            raise VerbsError(
                errno.EFAULT, "that address has no such memory; pass the buffer itself"
            )
        super().__init__(pd, memory, len(memory), access, memory)
        self.lkey = self.rkey
        self._memory = memory
        self._is_writable = writes or (isinstance(length, int | np.integer) and address is None)

    def _stop(self) -> None:
        super()._stop()
        self._memory = None

    @property
    def array(self) -> Array:
        """Its bytes. Read-only if the memory was given, and registered without local write."""
        _ = self._native
        array = np.frombuffer(device.bytes_at(self._memory), BYTE)
        array.flags.writeable = self._is_writable
        return array

    def _range(self, length: int, offset: int) -> Array:
        if min(length, offset) < 0 or offset + length > self.length:
            raise ValueError(f"{length} bytes at {offset} lie outside the {self.length} registered")
        return self.array[offset : offset + length]

    def read(self, length: int, offset: int = 0) -> bytes:
        return self._range(length, offset).tobytes()

    def write(self, data: Buffer | str, length: int | None = None, offset: int = 0) -> None:
        array = elements_of(data.encode() if isinstance(data, str) else data).array
        source = bytes_of(in_c_order(array))[:length]
        self._range(len(source) if length is None else length, offset)[:] = source

    def __repr__(self) -> str:
        return f"<MR of {self.length} bytes>"
