"""Work requests, and posting chains of them."""

from __future__ import annotations

import errno
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from aiotbrdma._engine import device
from aiotbrdma._engine.device import VerbsError
from aiotbrdma._engine.native import Handle
from aiotbrdma.verbs import enums
from aiotbrdma.verbs._ah import AH


@dataclass(slots=True)
class SGE:
    addr: int
    length: int
    lkey: int


@dataclass(slots=True)
class RecvWR:
    """`num_sge` may be left out: the list is used whole."""

    wr_id: int = 0
    num_sge: int | None = None
    sg: Sequence[SGE] | None = None
    next_wr: RecvWR | None = None

    def _fields(self, entries: Handle) -> tuple[Any, ...]:
        return self.wr_id, entries, len(entries)


@dataclass(slots=True)
class SendWR:
    wr_id: int = 0
    opcode: int = enums.IBV_WR_SEND
    num_sge: int | None = None
    imm_data: int = 0
    sg: Sequence[SGE] | None = None
    send_flags: int = enums.IBV_SEND_SIGNALED
    next_wr: SendWR | None = None
    _remote: tuple[int, ...] = field(default=(), init=False)
    _destination: tuple[AH, int, int] | None = field(default=None, init=False)

    def set_wr_ud(self, ah: AH, rqpn: int, rqkey: int) -> SendWR:
        if not isinstance(ah, AH):
            raise TypeError(f"expected an AH, not {type(ah).__name__}; make one by AH(pd, gid)")
        if not (0 <= rqpn < 1 << 24 and 0 <= rqkey < 1 << 32):
            raise ValueError(f"rqpn has 24 bits and rqkey 32; these are {rqpn} and {rqkey}")
        self._destination = (ah, rqpn, rqkey)
        return self

    def set_wr_rdma(self, rkey: int, addr: int) -> SendWR:
        self._remote = (rkey, addr)
        return self

    def set_wr_atomic(self, rkey: int, addr: int, compare_add: int, swap: int = 0) -> SendWR:
        self._remote = (rkey, addr, compare_add, swap)
        return self

    def _fields(self, entries: Handle) -> tuple[Any, ...]:
        # No key guards inline data, and a slip must not crash the interpreter.
        if self.send_flags & enums.IBV_SEND_INLINE and any(
            device.pin_address(entry.addr, entry.length, False) is None for entry in entries
        ):
            raise VerbsError(errno.EFAULT, "the inline data's address has no such memory")
        return (
            self.wr_id,
            entries,
            len(entries),
            self.opcode,
            self.send_flags,
            self.imm_data,
            *self._remote,
        )


def post_receives(how: device.Posting, queue: Handle, first: RecvWR) -> None:
    if not isinstance(first, RecvWR):
        raise TypeError(f"expected a RecvWR, not {type(first).__name__}")
    _post_chain(how, queue, first)


def post_sends(how: device.Posting, qp: Handle, first: SendWR) -> None:
    if not isinstance(first, SendWR):
        raise TypeError(f"expected a SendWR, not {type(first).__name__}")
    _post_chain(how, qp, first)


def _destination_of(request: SendWR | RecvWR) -> tuple[Any, ...]:
    if not isinstance(request, SendWR) or not request._destination:
        return ()
    ah, number, qkey = request._destination
    return ah._native, number, qkey


def _post_chain(how: device.Posting, queue: Handle, first: SendWR | RecvWR) -> None:
    """Those before a bad request are posted. The error's `bad_wr` is that one."""
    chain: list[SendWR | RecvWR] = []
    fields = []
    request: SendWR | RecvWR | None = first
    while request:
        if len(chain) == device.MAX_WR:
            raise ValueError(f"a chain has at most {device.MAX_WR} requests; is it a loop?")
        given = request.sg or ()
        if request.num_sge is not None and not 0 <= request.num_sge <= len(given):
            raise ValueError(f"num_sge is {request.num_sge}, and the list has {len(given)} entries")
        entries = [(entry.addr, entry.length, entry.lkey) for entry in given[: request.num_sge]]
        plain = request._fields(device.new_list(entries))
        fields.append((plain, *_destination_of(request)) if how is device.DATAGRAMS else plain)
        chain.append(request)
        request = request.next_wr
    device.post_requests(how, queue, fields, chain)
