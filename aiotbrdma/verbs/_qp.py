"""Queue pairs."""

import contextlib
import dataclasses
import errno

from aiotbrdma._engine import device
from aiotbrdma._engine.device import VerbsError
from aiotbrdma._engine.native import NULL
from aiotbrdma.verbs import enums as e
from aiotbrdma.verbs._attributes import GID, AHAttr, GlobalRoute, QPAttr, QPCap
from aiotbrdma.verbs._cq import CQ
from aiotbrdma.verbs._events import new_tag
from aiotbrdma.verbs._memory import PD
from aiotbrdma.verbs._requests import RecvWR, SendWR, post_receives, post_sends
from aiotbrdma.verbs._resource import Resource
from aiotbrdma.verbs._srq import SRQ

_NEEDED = {
    e.IBV_QPS_INIT: e.IBV_QP_PKEY_INDEX | e.IBV_QP_PORT | e.IBV_QP_ACCESS_FLAGS,
    e.IBV_QPS_RTR: e.IBV_QP_AV
    | e.IBV_QP_PATH_MTU
    | e.IBV_QP_DEST_QPN
    | e.IBV_QP_RQ_PSN
    | e.IBV_QP_MAX_DEST_RD_ATOMIC
    | e.IBV_QP_MIN_RNR_TIMER,
    e.IBV_QPS_RTS: e.IBV_QP_TIMEOUT
    | e.IBV_QP_RETRY_CNT
    | e.IBV_QP_RNR_RETRY
    | e.IBV_QP_SQ_PSN
    | e.IBV_QP_MAX_QP_RD_ATOMIC,
}
_NEEDED_IF_UNRELIABLE = _NEEDED | {
    e.IBV_QPS_RTR: e.IBV_QP_AV | e.IBV_QP_PATH_MTU | e.IBV_QP_DEST_QPN | e.IBV_QP_RQ_PSN,
    e.IBV_QPS_RTS: e.IBV_QP_SQ_PSN,
}
_NEEDED_FOR_DATAGRAMS = {
    e.IBV_QPS_INIT: e.IBV_QP_PKEY_INDEX | e.IBV_QP_PORT | e.IBV_QP_QKEY,
    e.IBV_QPS_RTR: 0,
    e.IBV_QPS_RTS: e.IBV_QP_SQ_PSN,
}
_NEEDED_BY_TYPE = {
    e.IBV_QPT_RC: _NEEDED,
    e.IBV_QPT_UC: _NEEDED_IF_UNRELIABLE,
    e.IBV_QPT_UD: _NEEDED_FOR_DATAGRAMS,
}
_PLAIN_FIELDS = [
    f.name for f in dataclasses.fields(QPAttr) if f.name not in ("cur_qp_state", "ah_attr")
]
_ALL_REMOTE = e.IBV_ACCESS_REMOTE_WRITE | e.IBV_ACCESS_REMOTE_READ | e.IBV_ACCESS_REMOTE_ATOMIC
# How long `connect` lets a request wait for the other end: 8 times 1.07 s.
_TIMEOUT, _RETRIES, _FOR_EVER = 18, 7, 7


@dataclasses.dataclass(slots=True)
class QPInitAttr:
    qp_type: int = e.IBV_QPT_RC
    qp_context: object = None
    scq: CQ | None = None
    rcq: CQ | None = None
    srq: SRQ | None = None
    cap: QPCap = dataclasses.field(default_factory=QPCap)
    sq_sig_all: int = 1


class Connectable(Resource):
    """The states of a queue pair, whatever may be posted to it."""

    _grants = _ALL_REMOTE

    def __init__(self, pd: PD, init_attr: QPInitAttr) -> None:
        scq, rcq, context = init_attr.scq, init_attr.rcq, pd.context
        self.srq, self.qp_type = init_attr.srq, init_attr.qp_type
        if not scq or not rcq:
            raise VerbsError(errno.EINVAL, "a queue pair needs scq and rcq, which may be one CQ")
        queues = [scq._native, rcq._native, self.srq._native if self.srq else NULL]
        settings = dataclasses.astuple(init_attr.cap), self.qp_type, bool(init_attr.sq_sig_all)
        made, self.qp_num, cap = device.new_qp(
            pd._native, queues, context._alarms._native, new_tag(self), *settings
        )
        super().__init__(made, pd, scq, rcq, *filter(None, [self.srq]))
        self.pd, self.scq, self.rcq = pd, scq, rcq
        self._init_attr = dataclasses.replace(init_attr, cap=QPCap(*cap))

    def _stop(self) -> None:
        with contextlib.suppress(VerbsError):  # the device is closed
            device.modify_qp(self._native, {}, e.IBV_QP_STATE)

    @property
    def qp_state(self) -> int:
        return self.query()[0].qp_state

    def query(self, attr_mask: int = 0) -> tuple[QPAttr, QPInitAttr]:
        """All attributes, whatever the mask."""
        found = device.query_qp(self._native)
        route = GlobalRoute(GID(bytes(found.dgid)), sgid_index=found.sgid_index)
        attr = QPAttr(
            cur_qp_state=found.qp_state,
            ah_attr=AHAttr(is_global=found.is_global, gr=route),
            **{name: getattr(found, name) for name in _PLAIN_FIELDS},
        )
        return attr, dataclasses.replace(self._init_attr)

    def modify(self, qp_attr: QPAttr, comp_mask: int) -> None:
        """It never waits. From RTR on, the peer is found in the background, while requests wait."""
        fields = {name: getattr(qp_attr, name) for name in _PLAIN_FIELDS}
        path, gid = qp_attr.ah_attr, GID(qp_attr.ah_attr.gr.dgid)
        fields |= {
            "is_global": path.is_global,
            "sgid_index": path.gr.sgid_index,
            "dgid": list(bytes(gid)),
        }
        fields["qp_access_flags"] &= self._grants | ~_ALL_REMOTE
        device.modify_qp(self._native, fields, comp_mask)
        if comp_mask & e.IBV_QP_AV:
            self.pd.context._want(gid)

    def _advance(self, qp_attr: QPAttr, goal: int) -> None:
        state = self.qp_state
        needed = _NEEDED_BY_TYPE[self.qp_type]
        for step in range(state + 1 if state < goal else goal, goal + 1):
            qp_attr.qp_state = step
            self.modify(qp_attr, e.IBV_QP_STATE | needed[step])

    def to_init(self, qp_attr: QPAttr) -> None:
        self._advance(qp_attr, e.IBV_QPS_INIT)

    def to_rtr(self, qp_attr: QPAttr) -> None:
        """Through INIT, if need be."""
        self._advance(qp_attr, e.IBV_QPS_RTR)

    def to_rts(self, qp_attr: QPAttr) -> None:
        """Through INIT and RTR, if need be."""
        self._advance(qp_attr, e.IBV_QPS_RTS)

    def connect(self, gid: GID | str | bytes, qp_num: int) -> None:
        """To RTS in one call. Regions alone limit the peer, and a send waits for its receive."""
        if self.qp_type == e.IBV_QPT_UD:
            raise VerbsError(errno.EINVAL, "a UD queue pair has no one peer; use `to_rts`")
        if self.qp_state > e.IBV_QPS_INIT:
            raise VerbsError(errno.EINVAL, "the queue pair was connected before; reset it first")
        attr = QPAttr(
            ah_attr=AHAttr(is_global=1, gr=GlobalRoute(GID(gid))),
            dest_qp_num=qp_num,
            qp_access_flags=_ALL_REMOTE,
            timeout=_TIMEOUT,
            retry_cnt=_RETRIES,
            rnr_retry=_FOR_EVER,
        )
        self.to_init(attr)
        self.to_rts(attr)

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.qp_num}>"


class QP(Connectable):
    """It stripes over all rails. With `qp_attr` it starts in INIT, or if it is UD, in RTS."""

    def __init__(self, pd: PD, init_attr: QPInitAttr, qp_attr: QPAttr | None = None) -> None:
        super().__init__(pd, init_attr)
        if qp_attr:
            self._advance(
                qp_attr, e.IBV_QPS_RTS if self.qp_type == e.IBV_QPT_UD else e.IBV_QPS_INIT
            )

    def post_send(self, wr: SendWR) -> None:
        if self.qp_type != e.IBV_QPT_UD:
            post_sends(device.SENDS, self._native, wr)
            return
        try:
            post_sends(device.DATAGRAMS, self._native, wr)
        finally:
            for gid in device.wanted_gids(self.pd.context._native):
                self.pd.context._want(GID(gid))

    def post_recv(self, wr: RecvWR) -> None:
        post_receives(device.RECEIVES, self._native, wr)
