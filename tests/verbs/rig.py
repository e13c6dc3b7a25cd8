"""Two ends of a queue pair for the scenarios, on the library that the command line names."""

import contextlib
import itertools
import os
import random
import select
import sys
import time
import types
import zlib

IS_OURS = sys.argv[1] == "aiotbrdma"
if IS_OURS:
    from aiotbrdma import verbs as v
    from aiotbrdma.verbs import enums as e
else:
    from pyverbs import addr, cq, device, mr, pd, qp, srq, wr
    from pyverbs import enums as e

    v = types.SimpleNamespace(
        **{
            name: thing
            for part in (addr, cq, device, mr, pd, qp, srq, wr)
            for name, thing in vars(part).items()
        }
    )

LOCAL = e.IBV_ACCESS_LOCAL_WRITE
ALL_ACCESS = (
    LOCAL | e.IBV_ACCESS_REMOTE_WRITE | e.IBV_ACCESS_REMOTE_READ | e.IBV_ACCESS_REMOTE_ATOMIC
)
LARGE = 100_000
MEMORY_BYTES = 1 << 18
GID_INDEX = 1
QKEY, GRH_BYTES = 0x11111111, 40
# How long something that must not happen is watched for.
QUIET_SECONDS = 0.03


def names(prefix, which):
    return {getattr(e, prefix + name): name for name in which.split()}


STATUSES = names(
    "IBV_WC_",
    "SUCCESS LOC_LEN_ERR LOC_QP_OP_ERR LOC_PROT_ERR WR_FLUSH_ERR REM_INV_REQ_ERR "
    "REM_ACCESS_ERR REM_OP_ERR RETRY_EXC_ERR RNR_RETRY_EXC_ERR",
)
OPCODES = names("IBV_WC_", "SEND RDMA_WRITE RDMA_READ COMP_SWAP FETCH_ADD RECV RECV_RDMA_WITH_IMM")
STATES = names("IBV_QPS_", "RESET INIT RTR RTS ERR")


class End:
    """Ranges of its memory are written (offset, length)."""

    def __init__(
        self,
        rig,
        context,
        like,
        *,
        access=ALL_ACCESS,
        depth=16,
        cqe=63,
        signals_all=0,
        shared_cq=True,
        with_channel=False,
        qp_type=e.IBV_QPT_RC,
        shares_receives=False,
    ):
        self.rig, self.context = rig, context
        self.pd = like.pd if like else rig.keep(v.PD(context))
        # pyverbs does not tell a channel's descriptor, which is the lowest that is free.
        os.close(free := os.dup(1))
        self.channel = rig.keep(v.CompChannel(context)) if with_channel else None
        self.channel_fd = getattr(self.channel, "fd", free)
        self.cq = like.cq if like else rig.keep(v.CQ(context, cqe, None, self.channel))
        self.recv_cq = self.cq if shared_cq else rig.keep(v.CQ(context, cqe))
        self.mr = rig.keep(v.MR(self.pd, MEMORY_BYTES, access))
        self.mr.write(random.Random(len(rig.ends)).randbytes(MEMORY_BYTES), MEMORY_BYTES)
        cap = v.QPCap(depth, depth, 4, 4, 64)
        self.srq = like.srq if like else None
        if shares_receives and not like:
            self.srq = rig.keep(v.SRQ(self.pd, v.SrqInitAttr(v.SrqAttr(depth - 1, 4))))
        init = v.QPInitAttr(
            qp_type, scq=self.cq, rcq=self.recv_cq, srq=self.srq, cap=cap, sq_sig_all=signals_all
        )
        self.qp = rig.keep(v.QP(self.pd, init))
        self.qp_num, self.is_for_datagrams = self.qp.qp_num, qp_type == e.IBV_QPT_UD
        rig.ends.append(self)

    def path(self):
        route = v.GlobalRoute(dgid=self.context.query_gid(1, GID_INDEX), sgid_index=GID_INDEX)
        return v.AHAttr(port_num=1, is_global=1, gr=route)

    def attr(self, peer, **changes):
        attr = v.QPAttr(path_mtu=e.IBV_MTU_4096)
        attr.ah_attr = peer.path()
        settings = {
            "qkey": QKEY,
            "dest_qp_num": peer.qp_num,
            "qp_access_flags": ALL_ACCESS,
            "timeout": 18,
            "retry_cnt": 6,
            "rnr_retry": 7,
            "min_rnr_timer": 18,
            "max_rd_atomic": 4,
            "max_dest_rd_atomic": 4,
        }
        for name, value in (settings | changes).items():
            setattr(attr, name, value)
        return attr

    def connect(self, peer, **changes):
        self.qp.to_rts(self.attr(peer, **changes))

    def reconnect(self, peer, **changes):
        for end in (self, peer):
            end.enter(e.IBV_QPS_RESET)
        self.connect(peer, **changes)
        peer.connect(self, **changes)

    def enter(self, state):
        self.qp.modify(v.QPAttr(qp_state=state), e.IBV_QP_STATE)

    def _list(self, ranges, local=None, lkey=None):
        # pyverbs refuses an empty list.
        local, ranges = local or self.mr, ranges or [(0, 0)]
        entries = [
            v.SGE(local.buf + offset, length, lkey or local.lkey) for offset, length in ranges
        ]
        return {"wr_id": next(self.rig.ids), "num_sge": len(entries), "sg": entries}

    def _request(self, opcode, ranges, *, imm=None, flags=e.IBV_SEND_SIGNALED, **keys):
        request = v.SendWR(opcode=opcode, send_flags=flags, **self._list(ranges, **keys))
        request.imm_data = imm or 0
        return request

    def send(self, *ranges, **options):
        return self._request(
            e.IBV_WR_SEND_WITH_IMM if "imm" in options else e.IBV_WR_SEND, ranges, **options
        )

    def datagram(self, peer, *ranges, qkey=QKEY, number=None, **options):
        request = self.send(*ranges, **options)
        request.set_wr_ud(
            self.rig.keep(v.AH(self.pd, attr=peer.path())), number or peer.qp_num, qkey
        )
        return request

    def erase_header(self, offset):
        """A GRH holds the devices' addresses, which differ."""
        self.mr.write(bytes(GRH_BYTES), GRH_BYTES, offset)

    def _rdma(self, opcode, peer, offset, ranges, rkey=None, **options):
        request = self._request(opcode, ranges, **options)
        request.set_wr_rdma(peer.mr.rkey if rkey is None else rkey, peer.mr.buf + offset)
        return request

    def write(self, peer, offset, *ranges, **options):
        opcode = e.IBV_WR_RDMA_WRITE_WITH_IMM if "imm" in options else e.IBV_WR_RDMA_WRITE
        return self._rdma(opcode, peer, offset, ranges, **options)

    def read(self, peer, offset, *ranges, **options):
        return self._rdma(e.IBV_WR_RDMA_READ, peer, offset, ranges, **options)

    def atomic(self, peer, offset, result, *, add=None, swap=None):
        opcode = e.IBV_WR_ATOMIC_CMP_AND_SWP if swap else e.IBV_WR_ATOMIC_FETCH_AND_ADD
        request = self._request(opcode, [(result, 8)])
        request.set_wr_atomic(peer.mr.rkey, peer.mr.buf + offset, *(swap or [add]))
        return request

    def post(self, *chain):
        for request, following in itertools.pairwise(chain):
            request.next_wr = following
        self.qp.post_send(chain[0])

    def receive(self, *ranges, **keys):
        (self.srq or self.qp).post_recv(v.RecvWR(**self._list(ranges, **keys)))

    def _describe(self, completion):
        """Only the fields that the manual defines for it."""
        owner = next(
            at
            for at, end in enumerate(self.rig.ends)
            if (end.context, end.qp_num) == (self.context, completion.qp_num)
        )
        words = [
            f"#{completion.wr_id:02} at {owner}",
            STATUSES.get(completion.status, completion.status),
        ]
        if not completion.status:
            words.append(OPCODES[completion.opcode])
            if completion.opcode not in (e.IBV_WC_SEND, e.IBV_WC_RDMA_WRITE):
                words.append(f"of {completion.byte_len}")
            if completion.opcode & e.IBV_WC_RECV and completion.wc_flags & e.IBV_WC_WITH_IMM:
                words.append(f"imm {completion.imm_data}")
            if completion.opcode == e.IBV_WC_RECV and self.is_for_datagrams:
                senders = [end.qp_num for end in self.rig.ends if end.context is not self.context]
                words.append(f"from {senders.index(completion.src_qp)}")
                words.append(f"grh {completion.wc_flags & e.IBV_WC_GRH}")
        return " ".join(map(str, words))

    def take(self, count, cq=None, seconds=20):
        """That many completions, and any more that follow at once."""
        found, deadline = [], time.monotonic() + (seconds if count else QUIET_SECONDS)
        while time.monotonic() < deadline:
            fresh = (cq or self.cq).poll(16)[1]
            found += map(self._describe, fresh)
            if fresh and len(found) >= count:
                deadline = time.monotonic() + QUIET_SECONDS
            time.sleep(0.001)
        return found

    def has_event(self, seconds):
        if not select.select([self.channel_fd], [], [], seconds)[0]:
            return False
        self.channel.get_cq_event(self.cq)
        self.cq.ack_events(1)
        return True

    def digest(self):
        return f"{zlib.crc32(self.mr.read(MEMORY_BYTES, 0)):08x}"


class Rig(contextlib.ExitStack):
    def __init__(self, *arguments):
        super().__init__()
        self.contexts = [
            self.enter_context(
                v.Context(rails=arguments) if IS_OURS else v.Context(name=arguments[at])
            )
            for at in range(2)
        ]
        self.ends, self.ids, self._kept = [], itertools.count(), []

    def keep(self, resource):
        self._kept.append(resource)
        return resource

    def pair(self, connect=True, like=(None, None), **options):
        tuning = {
            name: options.pop(name)
            for name in ("timeout", "retry_cnt", "rnr_retry", "qp_access_flags")
            if name in options
        }
        a, b = (
            End(self, context, other, **options)
            for context, other in zip(self.contexts, like, strict=True)
        )
        if connect:
            b.connect(a, **tuning)
            a.connect(b, **tuning)
        return a, b

    def conclude(self):
        """Each end's state and memory."""
        states = [
            STATES[end.qp.query(e.IBV_QP_STATE)[0].qp_state] if end.qp else "gone"
            for end in self.ends
        ]
        outcome = [f"{state} {end.digest()}" for state, end in zip(states, self.ends, strict=True)]
        while self._kept:
            self._kept.pop().close()
        self.ends, self.ids = [], itertools.count()
        return outcome
