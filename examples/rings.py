"""A million small writes through the rings, into a region that is made of two arrays.

    python examples/rings.py

No Python runs for a request: numpy fills each batch, and one call rings the doorbell.
"""

import time

import numpy as np

from aiotbrdma import verbs
from aiotbrdma.verbs import direct
from aiotbrdma.verbs import enums as e

ROWS, ROW_BYTES = 1_000_000, 64


def scatter(rings: direct.Rings, order: np.ndarray) -> None:
    """Writes row i of the source to row order[i] of the target."""
    posted = finished = 0
    while finished < len(order):
        batch = rings.reserve(len(order) - posted)
        rows = np.arange(posted, posted + len(batch))
        batch["wr_id"] = rows + 1
        batch["local_offset"] = rows * ROW_BYTES
        batch["remote_offset"] = order[rows] * ROW_BYTES
        batch["length"] = ROW_BYTES
        # Requests complete in order, so the last one of a batch speaks for all.
        batch["send_flags"] = 0
        batch["send_flags"][-1:] = e.IBV_SEND_SIGNALED
        rings.submit(len(batch))
        posted += len(batch)
        done = rings.reap()
        if done["status"].any():
            raise SystemExit(verbs.wc_status_to_str(done["status"][done["status"] != 0][0]))
        finished = done["wr_id"].max(initial=finished)


def main() -> None:
    random = np.random.default_rng(0)
    source = random.integers(256, size=(ROWS, ROW_BYTES), dtype=np.uint8)
    halves = [np.zeros_like(half) for half in np.split(source, 2)]
    order = random.permutation(ROWS)
    with verbs.Context(rails=["shm://any"]) as here, verbs.Context(rails=["shm://any"]) as there:
        pd, cq = verbs.PD(there), verbs.CQ(there, 1)
        target = direct.MappedRegion(pd, source.nbytes, e.IBV_ACCESS_REMOTE_WRITE)
        target.map(0, halves[0])
        target.map(halves[0].nbytes, halves[1])
        receiver = verbs.QP(pd, verbs.QPInitAttr(scq=cq, rcq=cq))

        mr = verbs.MR(verbs.PD(here), source)
        writer = direct.WriteQP(mr, verbs.CQ(here, 4096), rkey=target.rkey, max_send_wr=4096)
        writer.connect(there.query_gid(1, 0), receiver.qp_num)
        receiver.connect(here.query_gid(1, 0), writer.qp_num)

        began = time.perf_counter()
        scatter(direct.Rings(writer), order)
        seconds = time.perf_counter() - began
    assert np.array_equal(np.concatenate(halves)[order], source)
    print(f"{ROWS:,} writes of {ROW_BYTES} bytes, verified: {ROWS / seconds:,.0f} a second")


if __name__ == "__main__":
    main()
