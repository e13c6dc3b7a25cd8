"""The engine's verbs device, and the calls on its objects. `aiotbrdma.verbs` gives them classes."""

import errno
import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from aiotbrdma._engine.engine import Engine
from aiotbrdma._engine.native import NULL, Handle, ffi, lib, owned, pin
from aiotbrdma._engine.session import Session

PORTS, GIDS, GID_BYTES = lib.TBR_PORTS, lib.TBR_GIDS, lib.TBR_GID_BYTES
MAX_QP, MAX_WR, MAX_SGE, MAX_CQE = lib.TBR_MAX_QP, lib.TBR_MAX_WR, lib.TBR_MAX_SGE, lib.TBR_MAX_CQE
MAX_RD_ATOMIC, MAX_MESSAGE = lib.TBR_MAX_RD_ATOMIC, lib.TBR_MAX_MESSAGE
FIRST_CHANNEL = lib.TBR_FIRST_DEVICE_CHANNEL


class VerbsError(OSError):
    """The device refused a call. `errno` is what libibverbs would return."""

    bad_wr: object = None
    """If it refused a request of a chain, that one. Those before it were posted."""

    @property
    def error_code(self) -> int | None:
        """`errno`, under its name in pyverbs."""
        return self.errno


def _check(error: int) -> None:
    if error:
        raise VerbsError(error, ffi.string(lib.tbr_why()).decode())


def _made(pointer: Handle) -> Handle:
    _check(0 if pointer else ffi.errno)
    return pointer


class Device:
    """An engine has one at most, which stops with it."""

    def __init__(self, engine: Engine) -> None:
        engine.check_usable()
        self._lib = engine.lib
        # What it may use until it is closed: the engine, and by GID, connections.
        self._used: dict[bytes | None, Any] = {None: engine.native}
        made = _made(self._lib.tbr_device_new(engine.native))
        self.native = owned(made, self._lib.tbr_device_free, self._used)

    def attach(self, gid: bytes, outgoing: Session, incoming: Session) -> None:
        if error := self._lib.tbr_device_attach(self.native, gid, outgoing.native, incoming.native):
            raise OSError(error, os.strerror(error))
        self._used[gid] = outgoing.native, incoming.native

    def detach(self, gid: bytes) -> None:
        self._lib.tbr_device_detach(self.native, gid)
        self._used.pop(gid, None)

    def close(self) -> None:
        self._lib.tbr_device_close(self.native)
        self._used.clear()


# ---- Events ----

events_fd = lib.tbr_events_fd


def new_events(device: Handle) -> Handle:
    return owned(_made(lib.tbr_events_new(device)), lib.tbr_events_free, device)


def take_event(events: Handle) -> tuple[int, int] | None:
    """Its type and its tag."""
    event = ffi.new("struct tbr_event *")
    if (error := lib.tbr_events_take(events, event)) == errno.EAGAIN:
        return None
    _check(error)
    return event.type, event.tag


# ---- Memory ----

free_mr = lib.tbr_mr_free
bytes_at = ffi.buffer


def address_of(memory: Handle) -> int:
    return int(ffi.cast("uintptr_t", memory))


def pin_address(address: int, length: int, writable: bool) -> Handle:
    """None if there is no such memory."""
    pointer = ffi.cast("void *", address)
    is_usable = lib.tbr_memory_is_usable(pointer, length, writable)
    return pin(ffi.buffer(pointer, length)) if is_usable else None


def new_pd(device: Handle) -> Handle:
    return owned(_made(lib.tbr_pd_new(device)), lib.tbr_pd_free, device)


def new_mr(pd: Handle, memory: Handle, length: int, access: int) -> int:
    """Returns its key. With NULL, it is in parts."""
    key = ffi.new("uint32_t *")
    _check(lib.tbr_mr_new(pd, memory, length, address_of(memory), access, memory is NULL, key))
    return int(key[0])


def map_mr(pd: Handle, key: int, offset: int, length: int, memory: Handle) -> None:
    _check(lib.tbr_mr_map(pd, key, offset, length, memory))


# ---- Completion queues ----

arm_cq, set_cq_channel = lib.tbr_cq_arm, lib.tbr_cq_set_channel


def new_cq(device: Handle, entries: int, alarms: Handle, tag: int, parents: object) -> Handle:
    return owned(_made(lib.tbr_cq_new(device, entries, alarms, tag)), lib.tbr_cq_free, parents)


def poll_cq(cq: Handle, room: int) -> Any:
    """The bytes of the completions."""
    entries = ffi.new("struct tbr_wc[]", max(room, 0))
    _check(-min(count := lib.tbr_cq_poll(cq, room, entries), 0))
    return ffi.buffer(entries, count * ffi.sizeof("struct tbr_wc")) if count else b""


def resize_cq(cq: Handle, entries: int) -> None:
    _check(lib.tbr_cq_resize(cq, entries))


def wc_meaning(status: int) -> str:
    return str(ffi.string(lib.tbr_wc_meaning(status)).decode())


# ---- Queue pairs ----


def new_qp(
    parents: Sequence[Handle], cap: Sequence[int], signals_all: bool, tag: int
) -> tuple[Handle, int, Any]:
    """From a domain, two completion queues and alarms. Also returns its number and capacities."""
    (pd, sends, receives, alarms), granted = parents, ffi.new("struct tbr_qp_cap *", cap)
    qp = _made(lib.tbr_qp_new(pd, sends, receives, granted, signals_all, alarms, tag))
    return owned(qp, lib.tbr_qp_free, *parents), lib.tbr_qp_number(qp), granted


def query_qp(qp: Handle) -> Any:
    lib.tbr_qp_query(qp, found := ffi.new("struct tbr_qp_attr *"))
    return found


def modify_qp(qp: Handle, fields: Mapping[str, object], mask: int) -> None:
    _check(lib.tbr_qp_modify(qp, ffi.new("struct tbr_qp_attr *", fields), mask))


def new_list(entries: Sequence[tuple[int, int, int]]) -> Handle:
    return ffi.new("struct tbr_sge[]", entries)


def post_requests(qp: Handle, requests: Sequence[Any], names: Sequence[object], send: bool) -> None:
    """`bad_wr` of an error is that request's name."""
    post, posted = lib.tbr_qp_post_send if send else lib.tbr_qp_post_recv, ffi.new("unsigned *")
    try:
        _check(post(qp, ffi.new("struct tbr_wr[]", requests), len(requests), posted))
    except VerbsError as error:
        error.bad_wr = names[posted[0]]
        raise


# ---- Direct access ----

mailbox_size, start_mailbox = lib.tbr_mailbox_size, lib.tbr_mailbox_start
free_mailbox: Callable[[Handle], None] = lib.tbr_mailbox_free


def new_mailbox(qp: Handle, memory: Handle, slots: int, slot_bytes: int) -> tuple[Handle, int]:
    """Also returns its key."""
    key = ffi.new("uint32_t *")
    return _made(lib.tbr_mailbox_new(qp, memory, slots, slot_bytes, key)), key[0]


def layout_of(struct: str) -> Any:
    """As numpy's dtypes take it."""
    fields = {name: field for name, field in ffi.typeof(struct).fields if name != "unused"}
    return {
        "names": list(fields),
        "formats": [f"u{ffi.sizeof(field.type)}" for field in fields.values()],
        "offsets": [field.offset for field in fields.values()],
        "itemsize": ffi.sizeof(struct),
    }


def new_rings(arrays: Mapping[str, Any], **numbers: int) -> Any:
    pointers = {name: ffi.cast("void *", array.ctypes.data) for name, array in arrays.items()}
    return ffi.new("struct tbr_rings *", pointers | numbers)


def ring(rings: Any, qp: Handle) -> None:
    rings.qp = qp
    _check(lib.tbr_rings_ring(rings))
