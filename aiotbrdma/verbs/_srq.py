"""Shared receive queues."""

import dataclasses

from aiotbrdma._engine import device
from aiotbrdma.verbs._attributes import SrqAttr, SrqInitAttr
from aiotbrdma.verbs._events import new_tag
from aiotbrdma.verbs._memory import PD
from aiotbrdma.verbs._requests import RecvWR, post_receives
from aiotbrdma.verbs._resource import Resource


class SRQ(Resource):
    """Receives for any number of queue pairs. Each completes in its user's `rcq`."""

    def __init__(self, pd: PD, attr: SrqInitAttr | SrqAttr | None = None) -> None:
        sizes = attr.attr if isinstance(attr, SrqInitAttr) else attr or SrqAttr()
        if min(sizes.max_wr, sizes.max_sge) < 0:
            raise ValueError(f"max_wr and max_sge cannot be negative: {sizes}")
        alarms = pd.context._alarms._native
        made = device.new_srq(pd._native, sizes.max_wr, sizes.max_sge, alarms, new_tag(self))
        super().__init__(made, pd)
        self.pd = pd

    def post_recv(self, wr: RecvWR) -> None:
        post_receives(device.SHARED_RECEIVES, self._native, wr)

    def query(self) -> SrqAttr:
        return SrqAttr(*device.query_srq(self._native))

    def modify(self, attr: SrqAttr, comp_mask: int) -> None:
        """A limit asks for one event, when a message leaves fewer receives than that."""
        device.modify_srq(self._native, dataclasses.astuple(attr), comp_mask)
