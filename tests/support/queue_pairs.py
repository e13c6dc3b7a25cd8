"""Connected queue pairs, and what the scenarios must give."""

import json
import secrets
from dataclasses import dataclass

import numpy as np

from aiotbrdma import verbs
from aiotbrdma.verbs import enums as e

from support.processes import TESTS

ALL_ACCESS = (
    e.IBV_ACCESS_LOCAL_WRITE
    | e.IBV_ACCESS_REMOTE_WRITE
    | e.IBV_ACCESS_REMOTE_READ
    | e.IBV_ACCESS_REMOTE_ATOMIC
)
SCENARIOS = TESTS / "verbs" / "scenarios.py"
SYSTEM_PYTHON = "/usr/bin/python3"
# What scenarios.py printed on Soft-RoCE of Linux 6.1, which a test checks where there is one.
SOFT_ROCE = json.loads((TESTS / "verbs" / "soft_roce.json").read_text())
# Likewise, of cm_scenarios.c.
CM_ON_SOFT_ROCE = (TESTS / "verbs" / "soft_roce_cm.txt").read_text()

# Where Soft-RoCE departs from the manual and we do not. docs/verbs.md lists them.
_DIFFERENCES = {
    "a_wrong_lkey": [("LOC_QP_OP_ERR", "LOC_PROT_ERR")],
    "an_lkey_of_another_domain": [("LOC_QP_OP_ERR", "LOC_PROT_ERR")],
    "a_receive_with_a_wrong_lkey": [("LOC_QP_OP_ERR", "LOC_PROT_ERR")],
    "a_send_larger_than_its_receive": [
        ("LOC_QP_OP_ERR", "LOC_LEN_ERR"),
        ("REM_OP_ERR", "REM_INV_REQ_ERR"),
    ],
    "a_receive_posted_in_error_is_flushed": [("[]", '["#00 at 0 WR_FLUSH_ERR"]')],
    "a_datagram_with_a_wrong_lkey": [("LOC_QP_OP_ERR", "LOC_PROT_ERR")],
    "a_datagram_larger_than_its_receive": [("LOC_QP_OP_ERR", "LOC_LEN_ERR")],
    "a_datagram_larger_than_the_mtu": [("SUCCESS SEND", "LOC_LEN_ERR"), ('["RTS', '["ERR')],
    "a_completion_queue_overflows": [('["RTS', '["ERR')],
}
_CM_DIFFERENCES = [
    (
        "  device: no event\n  destroying returns at once\n",
        "  device: last WQE reached\n  destroying waits for the acknowledgement\n",
    )
]


def expected_outcomes():
    outcomes = dict(SOFT_ROCE)
    for name, changes in _DIFFERENCES.items():
        text = json.dumps(outcomes[name])
        for theirs, ours in changes:
            assert text.count(theirs) == 1
            text = text.replace(theirs, ours)
        outcomes[name] = json.loads(text)
    return outcomes


def expected_cm_transcript():
    text = CM_ON_SOFT_ROCE
    for theirs, ours in _CM_DIFFERENCES:
        assert text.count(theirs) == 1
        text = text.replace(theirs, ours)
    return text


def loopback_rails(count):
    """For both ends: the first listens there and the second dials. The address is ours alone."""
    address = ".".join(str(1 + secrets.randbelow(250)) for _ in range(3))
    return [f"tcp://127.{address}:{7471 + at}" for at in range(count)]


@dataclass
class End:
    qp: verbs.QP
    mr: verbs.MR
    memory: np.ndarray

    def entry(self, offset, length):
        return [verbs.SGE(self.mr.buf + offset, length, self.mr.lkey)]

    def post(self, opcode, offset, length, *, to=None, at=0, wr_id=0):
        request = verbs.SendWR(wr_id, opcode, sg=self.entry(offset, length))
        self.qp.post_send(request.set_wr_rdma(to.rkey, to.buf + at) if to else request)

    def receive(self, offset, length, wr_id=0):
        self.qp.post_recv(verbs.RecvWR(wr_id, sg=self.entry(offset, length)))

    async def take(self, count=1):
        found = []
        while len(found) < count:
            found += await self.qp.scq.wait(count - len(found))
        return found

    async def statuses(self, count=1):
        return [completion.status for completion in await self.take(count)]


def new_end(context, nbytes=4096, depth=64):
    pd, cq, memory = verbs.PD(context), verbs.CQ(context, 2 * depth), np.zeros(nbytes, np.uint8)
    qp = verbs.QP(pd, verbs.QPInitAttr(scq=cq, rcq=cq, cap=verbs.QPCap(depth, depth, 4, 4)))
    return End(qp, verbs.MR(pd, memory, ALL_ACCESS), memory)


def join(a, b):
    a.connect(b.pd.context.query_gid(1, 0), b.qp_num)
    b.connect(a.pd.context.query_gid(1, 0), a.qp_num)


def ends_on(here, there, nbytes=4096, depth=64):
    """Each is a context, or an endpoint to open one on."""
    contexts = [
        end if isinstance(end, verbs.Context) else verbs.Context(end) for end in (here, there)
    ]
    a, b = (new_end(context, nbytes, depth) for context in contexts)
    join(a.qp, b.qp)
    return a, b
