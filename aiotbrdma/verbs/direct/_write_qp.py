"""A queue pair that only writes, from one region to one other."""

from aiotbrdma._engine import device
from aiotbrdma.verbs import enums
from aiotbrdma.verbs._attributes import QPCap
from aiotbrdma.verbs._cq import CQ
from aiotbrdma.verbs._memory import MR
from aiotbrdma.verbs._qp import Connectable, QPInitAttr
from aiotbrdma.verbs._requests import SGE, SendWR, post_sends


class WriteQP(Connectable):
    """Writes from `mr` into the peer's region `rkey`, where offsets count from `remote_addr`.

    It connects like a `QP`, to a `QP`. The peer can do nothing through it.
    """

    _grants = 0

    def __init__(
        self, mr: MR, cq: CQ, *, rkey: int, remote_addr: int = 0, max_send_wr: int = 4096
    ) -> None:
        if not (0 <= rkey < 2**32 and 0 <= remote_addr < 2**64):
            raise ValueError(
                "an rkey has 32 bits and an address 64; pass the peer's `rkey` and `buf`"
            )
        super().__init__(mr.pd, QPInitAttr(scq=cq, rcq=cq, cap=QPCap(max_send_wr, 0), sq_sig_all=0))
        self._mr, self._rkey, self._remote_addr = mr, rkey, remote_addr

    def write(
        self,
        local_offset: int,
        remote_offset: int,
        length: int,
        *,
        wr_id: int = 0,
        signaled: bool = True,
    ) -> None:
        if min(local_offset, remote_offset, length) < 0:
            raise ValueError("offsets and lengths cannot be negative")
        entry = SGE(self._mr.buf + local_offset, length, self._mr.lkey)
        flags = enums.IBV_SEND_SIGNALED if signaled else 0
        request = SendWR(wr_id, enums.IBV_WR_RDMA_WRITE, sg=[entry], send_flags=flags)
        request.set_wr_rdma(self._rkey, self._remote_addr + remote_offset)
        post_sends(device.SENDS, self._native, request)
