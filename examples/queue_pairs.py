"""The verbs model: a client finds a table by a send, reads and writes it, and signs off.

    python examples/queue_pairs.py

Both ends are in this process, on shared memory. On two hosts each would make `verbs.Context()`,
and they would exchange the GID and the queue pair's number by any way.
"""

import asyncio
import struct

import numpy as np

import aiotbrdma as rdma
from aiotbrdma import verbs
from aiotbrdma.verbs import enums as e

PLACE = struct.Struct("QI")  # a region's address and rkey
EVERYTHING = e.IBV_ACCESS_LOCAL_WRITE | e.IBV_ACCESS_REMOTE_READ | e.IBV_ACCESS_REMOTE_WRITE


def whole(mr: verbs.MR) -> list[verbs.SGE]:
    return [verbs.SGE(mr.buf, mr.length, mr.lkey)]


def new_queue_pair(context: verbs.Context) -> verbs.QP:
    cq = verbs.CQ(context, 32)
    return verbs.QP(verbs.PD(context), verbs.QPInitAttr(scq=cq, rcq=cq, cap=verbs.QPCap(16, 16)))


async def completion(qp: verbs.QP) -> verbs.WC:
    (done,) = await qp.scq.wait()
    if done.status:
        raise SystemExit(f"request {done.wr_id} failed: {verbs.wc_status_to_str(done.status)}")
    return done


async def server(qp: verbs.QP) -> None:
    table = np.arange(1_000_000, dtype=np.float32)
    with verbs.MR(qp.pd, table, EVERYTHING) as exposed:
        place = verbs.MR(qp.pd, PLACE.pack(exposed.buf, exposed.rkey))
        qp.post_recv(verbs.RecvWR())
        qp.post_send(verbs.SendWR(sg=whole(place)))
        while (done := await completion(qp)).opcode != e.IBV_WC_RECV_RDMA_WITH_IMM:
            pass
    assert np.array_equal(table, 2 * np.arange(1_000_000))
    print(f"the client doubled {done.byte_len:,} bytes, and signed them {done.imm_data}")


async def client(qp: verbs.QP) -> None:
    place = verbs.MR(qp.pd, PLACE.size, e.IBV_ACCESS_LOCAL_WRITE)
    qp.post_recv(verbs.RecvWR(sg=whole(place)))
    await completion(qp)
    address, rkey = PLACE.unpack(place.read(PLACE.size))

    copy = np.empty(1_000_000, np.float32)
    local = verbs.MR(qp.pd, copy, e.IBV_ACCESS_LOCAL_WRITE)
    read = verbs.SendWR(opcode=e.IBV_WR_RDMA_READ, sg=whole(local))
    qp.post_send(read.set_wr_rdma(rkey, address))
    await completion(qp)
    copy *= 2
    write = verbs.SendWR(opcode=e.IBV_WR_RDMA_WRITE_WITH_IMM, imm_data=42, sg=whole(local))
    qp.post_send(write.set_wr_rdma(rkey, address))
    await completion(qp)


async def main() -> None:
    with verbs.Context(rails=["shm://any"]) as here, verbs.Context(rails=["shm://any"]) as there:
        ours, theirs = new_queue_pair(here), new_queue_pair(there)
        ours.connect(there.query_gid(1, 0), theirs.qp_num)
        theirs.connect(here.query_gid(1, 0), ours.qp_num)
        await asyncio.gather(client(ours), server(theirs))


if __name__ == "__main__":
    rdma.run(main())
