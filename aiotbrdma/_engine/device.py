"""The engine's verbs device, and the calls on its objects. `aiotbrdma.verbs` gives them classes."""

import errno
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from aiotbrdma._engine.engine import Engine
from aiotbrdma._engine.native import NULL, Handle, ffi, lib, owned, pin
from aiotbrdma._engine.session import Session

PORTS, GID_BYTES = lib.TBR_PORTS, lib.TBR_GID_BYTES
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
    """An engine's verbs device. It has one at most, which stops with it."""

    def __init__(self, engine: Engine) -> None:
        engine.check_usable()
        self._lib = engine.lib
        # What it may use until it is closed: the engine, and by GID, connections.
        self._used: dict[bytes | None, Any] = {None: engine.native}
        made = _made(self._lib.tbr_device_new(engine.native))
        self.native = owned(made, self._lib.tbr_device_free, self._used)

    def attach(self, own_gid: bytes, gid: bytes, outgoing: Session, incoming: Session) -> None:
        ends = outgoing.native, incoming.native
        if error := self._lib.tbr_device_attach(self.native, own_gid, gid, *ends):
            raise OSError(error, os.strerror(error))
        self._used[gid] = ends

    def detach(self, gid: bytes) -> None:
        self._lib.tbr_device_detach(self.native, gid)
        self._used.pop(gid, None)

    def close(self) -> None:
        self._lib.tbr_device_close(self.native)
        self._used.clear()


def wanted_gids(device: Handle) -> Iterator[bytes]:
    """Yields the GIDs without a connection for which datagrams have begun to wait."""
    gid = ffi.new("uint8_t[]", GID_BYTES)
    while lib.tbr_device_next_wanted(device, gid):
        yield bytes(gid)


# ---- Events ----

events_fd = lib.tbr_events_fd


def new_events(device: Handle) -> Handle:
    return owned(_made(lib.tbr_events_new(device, NULL)), lib.tbr_events_free, device)


def take_event(events: Handle) -> tuple[int, int] | None:
    """Returns the next event's type and tag, or None if there is none."""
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
    """Returns a buffer for this range, or None if there is no such memory."""
    pointer = ffi.cast("void *", address)
    is_usable = lib.tbr_memory_is_usable(pointer, length, writable)
    return pin(ffi.buffer(pointer, length)) if is_usable else None


def new_pd(device: Handle) -> Handle:
    return owned(_made(lib.tbr_pd_new(device)), lib.tbr_pd_free, device)


def new_mr(pd: Handle, memory: Handle, length: int, access: int) -> int:
    """Registers memory, and returns its key. With NULL, `map_mr` supplies it in parts."""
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
    """Takes up to `room` completions, and returns their bytes."""
    entries = ffi.new("struct tbr_wc[]", max(room, 0))
    _check(-min(count := lib.tbr_cq_poll(cq, room, entries), 0))
    return ffi.buffer(entries, count * ffi.sizeof("struct tbr_wc")) if count else b""


def resize_cq(cq: Handle, entries: int) -> None:
    _check(lib.tbr_cq_resize(cq, entries))


def wc_meaning(status: int) -> str:
    return str(ffi.string(lib.tbr_wc_meaning(status)).decode())


# ---- Shared receive queues and address handles ----


def new_srq(pd: Handle, max_wr: int, max_sge: int, alarms: Handle, tag: int) -> Handle:
    srq = _made(lib.tbr_srq_new(pd, max_wr, max_sge, alarms, tag))
    return owned(srq, lib.tbr_srq_free, pd, alarms)


def query_srq(srq: Handle) -> tuple[int, int, int]:
    lib.tbr_srq_query(srq, found := ffi.new("struct tbr_srq_attr *"))
    return found.max_wr, found.max_sge, found.srq_limit


def modify_srq(srq: Handle, fields: Sequence[int], mask: int) -> None:
    _check(lib.tbr_srq_modify(srq, ffi.new("struct tbr_srq_attr *", fields), mask))


def new_ah(pd: Handle, fields: Mapping[str, object]) -> Handle:
    ah = _made(lib.tbr_ah_new(pd, ffi.new("struct tbr_ah_attr *", fields)))
    return owned(ah, lib.tbr_ah_free, pd)


# ---- Queue pairs ----


def new_qp(
    pd: Handle, queues: Sequence[Handle], alarms: Handle, tag: int, *settings: object
) -> tuple[Handle, int, Any]:
    """Returns a new queue pair, its number and its capacities. The arguments are a tbr_qp_init."""
    init = ffi.new("struct tbr_qp_init *", (*queues, *settings))
    qp = _made(lib.tbr_qp_new(pd, init, alarms, tag))
    capacities = [getattr(init.cap, name) for name, _ in ffi.typeof(init.cap).fields]
    return owned(qp, lib.tbr_qp_free, pd, alarms, *queues), lib.tbr_qp_number(qp), capacities


def query_qp(qp: Handle) -> Any:
    lib.tbr_qp_query(qp, found := ffi.new("struct tbr_qp_attr *"))
    return found


def modify_qp(qp: Handle, fields: Mapping[str, object], mask: int) -> None:
    _check(lib.tbr_qp_modify(qp, ffi.new("struct tbr_qp_attr *", fields), mask))


def new_list(entries: Sequence[tuple[int, int, int]]) -> Handle:
    return ffi.new("struct tbr_sge[]", entries)


class Posting(NamedTuple):
    call: Callable[..., int]
    array: str


SENDS = Posting(lib.tbr_qp_post_send, "struct tbr_wr[]")
DATAGRAMS = Posting(lib.tbr_qp_post_datagrams, "struct tbr_datagram_wr[]")
RECEIVES = Posting(lib.tbr_qp_post_recv, "struct tbr_wr[]")
SHARED_RECEIVES = Posting(lib.tbr_srq_post_recv, "struct tbr_wr[]")


def post_requests(
    how: Posting, queue: Handle, requests: Sequence[Any], names: Sequence[object]
) -> None:
    """Posts a chain of requests. An error's `bad_wr` is the refused one's entry in `names`."""
    posted = ffi.new("unsigned *")
    try:
        _check(how.call(queue, ffi.new(how.array, requests), len(requests), posted))
    except VerbsError as error:
        error.bad_wr = names[posted[0]]
        raise


# ---- Direct access ----

mailbox_size, start_mailbox = lib.tbr_mailbox_size, lib.tbr_mailbox_start
free_mailbox: Callable[[Handle], None] = lib.tbr_mailbox_free


def new_mailbox(qp: Handle, memory: Handle, slots: int, slot_bytes: int) -> tuple[Handle, int]:
    """Returns a new mailbox and its key."""
    key = ffi.new("uint32_t *")
    return _made(lib.tbr_mailbox_new(qp, memory, slots, slot_bytes, key)), key[0]


def layout_of(struct: str) -> Any:
    """Describes a C struct as numpy's dtypes take it."""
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
