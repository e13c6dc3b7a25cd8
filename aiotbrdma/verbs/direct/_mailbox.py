"""Setting a mailbox up. From then on no Python takes part."""

import asyncio
import enum
import mmap
import os
import struct
import threading
from collections.abc import Callable

import numpy as np

from aiotbrdma._api.buffers import BYTE, Array, Buffer
from aiotbrdma._engine import device
from aiotbrdma._engine.native import BUILT, at_end, memory_file
from aiotbrdma._errors import ConnectionClosedError
from aiotbrdma.verbs import enums
from aiotbrdma.verbs._attributes import QPCap
from aiotbrdma.verbs._context import Context
from aiotbrdma.verbs._cq import CQ
from aiotbrdma.verbs._memory import PD, pin_in_place
from aiotbrdma.verbs._qp import Connectable, QPInitAttr
from aiotbrdma.verbs._resource import Resource

_ADDRESS = struct.Struct("<4sH16sIIII")  # magic, version, GID, queue pair, key, slots, slot bytes
_MAGIC, _VERSION = b"TBRM", 1
_LINE = 64
_MOST_SLOTS, _LARGEST_SLOT = 16384, 1 << 30
_STATE_WORD, _SENT_WORD = 3, 16
_LOOK_SECONDS = 0.002


def get_include() -> str:
    """The directory of aiotbrdma_mailbox.h, for a compiler's -I."""
    return str(BUILT / "include")


class MailboxState(enum.IntEnum):
    WAITING = 0
    OPEN = 1
    CLOSED = 2
    PEER_GONE = 3
    BAD_DESCRIPTOR = 4


class Mailbox(Resource):
    """Two rings of `slots` letters in shared memory, which the engine polls once it is connected.

    The memory is a new file that other processes map by `path`. Or it is `buffer`, such as a GPU's
    unified memory, of at least `Mailbox.size(slots, slot_bytes)` bytes and aligned to 64.
    """

    @staticmethod
    def size(slots: int, slot_bytes: int) -> int:
        if (
            not 1 <= slots <= _MOST_SLOTS
            or not 0 <= slot_bytes <= _LARGEST_SLOT
            or slot_bytes % _LINE
        ):
            raise ValueError(
                f"a mailbox has 1 to {_MOST_SLOTS} slots, of a multiple of {_LINE} bytes to 1 GiB"
            )
        return device.mailbox_size(slots, slot_bytes)

    def __init__(
        self,
        context: Context,
        *,
        slots: int = 64,
        slot_bytes: int = 4096,
        buffer: Buffer | None = None,
    ) -> None:
        nbytes = self.size(slots, slot_bytes)
        self._fd: int | None = None
        self._close_file: Callable[[], object] = lambda: None
        memory = pin_in_place(
            self._new_file(nbytes) if buffer is None else buffer, enums.IBV_ACCESS_LOCAL_WRITE
        )
        if len(memory) < nbytes or device.address_of(memory) % _LINE:
            raise ValueError(f"the buffer needs {nbytes} bytes, at an address aligned to {_LINE}")
        self._memory = np.frombuffer(device.bytes_at(memory, nbytes), BYTE)
        # A domain of its own, so that the peer reaches nothing else through it.
        pd, cq = PD(context), CQ(context, 2 * slots + 1)
        self._qp = Connectable(
            pd, QPInitAttr(scq=cq, rcq=cq, cap=QPCap(2 * slots + 1, 0), sq_sig_all=0)
        )
        made, key = device.new_mailbox(self._qp._native, memory, slots, slot_bytes)
        super().__init__(made, self._qp)
        self._free = at_end(self, device.free_mailbox, made, keep=(self._qp._native, memory))
        self._lock = threading.Lock()
        self._shape = (slots, slot_bytes)
        gid = bytes(context.query_gid(1, 0))
        self._address = _ADDRESS.pack(_MAGIC, _VERSION, gid, self._qp.qp_num, key, *self._shape)

    def _new_file(self, nbytes: int) -> mmap.mmap:
        self._fd = fd = memory_file("aiotbrdma mailbox", nbytes)
        self._close_file = at_end(self, os.close, fd, keep=None)
        return mmap.mmap(fd, nbytes)

    @property
    def address(self) -> bytes:
        """What the peer passes to `connect`. It may travel by any way."""
        return self._address

    @property
    def memory(self) -> Array:
        return self._memory[:]

    @property
    def path(self) -> str:
        """Where processes of this user can open the memory, until it is closed."""
        if self._fd is None:
            raise ValueError("the mailbox is closed, or lies in a buffer that you share yourself")
        return f"/proc/{os.getpid()}/fd/{self._fd}"

    @property
    def state(self) -> MailboxState:
        return MailboxState(int(self._memory.view(np.uint64)[_STATE_WORD]))

    @property
    def sent(self) -> int:
        """How many letters have reached the peer's inbox."""
        return int(self._memory.view(np.uint64)[_SENT_WORD])

    async def wait_open(self) -> None:
        """Until both ends have connected. From then on it needs no event loop."""
        while self.state == MailboxState.WAITING:
            await asyncio.sleep(_LOOK_SECONDS)
        if self.state != MailboxState.OPEN:
            raise ConnectionClosedError(f"the mailbox's state is {self.state.name}")

    def connect(self, address: bytes) -> None:
        """Both ends call it. It does not wait: the state is OPEN once both have."""
        if len(address) != _ADDRESS.size or bytes(address[:4]) != _MAGIC:
            raise ValueError("this is not a mailbox's address; pass the peer's `mailbox.address`")
        _, version, gid, qp_num, key, *shape = _ADDRESS.unpack(address)
        if version != _VERSION:
            raise ValueError(
                f"the address has version {version}, and this aiotbrdma reads {_VERSION}"
            )
        if tuple(shape) != self._shape:
            raise ValueError(
                f"the peer's slots and slot_bytes are {tuple(shape)}, and these {self._shape}; "
                "make them equal"
            )
        with self._lock:
            self._qp.connect(gid, qp_num)
            device.start_mailbox(self._native, key)

    def close(self) -> None:
        """Letters that are not yet counted in `sent` may be lost."""
        if self._handle is not None:
            with self._lock:
                self._handle = self._fd = None
                self._free()
            self._close_file()
            self._qp.pd.close()
            self._qp.scq.close()
