"""Writes through the rings of a write-only queue pair, each to a place of its own, in any order."""

import json

import numpy as np

from aiotbrdma import sync, verbs
from aiotbrdma.verbs import direct
from benchmarks.contenders import Stopwatch, payload, room, verify, wait_for_the_end

from support.processes import tell
from support.queue_pairs import ALL_ACCESS, new_end


def serve(job):
    with sync.Endpoint() as endpoint:
        listener, context = endpoint.listen(*job["listen"]), verbs.Context(endpoint)
        qp = new_end(context).qp
        mr = verbs.MR(qp.pd, target := room(job), ALL_ACCESS)
        tell([listener.urls, str(context.query_gid(1, 0)), qp.qp_num, mr.rkey, mr.buf])
        qp.connect(*json.loads(listener.accept().recv()))
        wait_for_the_end()
        verify(target, job)


def run(job, server):
    urls, gid, qp_num, rkey, address = server
    depth, nbytes = job["depth"], job["nbytes"]
    with sync.Endpoint() as endpoint:
        context = verbs.Context(endpoint)
        mr, cq = verbs.MR(verbs.PD(context), payload(job)), verbs.CQ(context, depth)
        qp = direct.WriteQP(mr, cq, rkey=rkey, remote_addr=address, max_send_wr=depth)
        endpoint.connect(*urls).send(json.dumps([str(context.query_gid(1, 0)), qp.qp_num]).encode())
        qp.connect(gid, qp_num)
        rings, offsets = direct.Rings(qp), np.random.default_rng(0).permutation(depth) * nbytes
        for _ in (watch := Stopwatch(job)):
            batch = rings.reserve(depth)
            batch["local_offset"] = batch["remote_offset"] = offsets
            batch["length"], batch["send_flags"] = nbytes, verbs.enums.IBV_SEND_SIGNALED
            rings.submit(depth)
            left = depth
            while left:
                left -= len(done := rings.reap())
                assert not done["status"].any()
        watch.report()
