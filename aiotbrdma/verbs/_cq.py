"""Completion queues and their channels."""

import asyncio
import struct
from typing import NamedTuple, Self

from aiotbrdma._engine import device
from aiotbrdma.verbs._context import Context
from aiotbrdma.verbs._events import Events, new_tag
from aiotbrdma.verbs._resource import Resource

_WC = struct.Struct("<Q8I8x")
# Before a task sleeps it polls this often, and it yields after this many waits that did not sleep.
_POLLS = 12
_WAITS_IN_A_ROW = 64


def wc_status_to_str(status: int) -> str:
    return device.wc_meaning(status)


class WC(NamedTuple):
    """Of one that has failed, only `wr_id`, `status` and `qp_num` mean anything."""

    wr_id: int
    status: int
    opcode: int
    vendor_err: int
    byte_len: int
    imm_data: int
    qp_num: int
    src_qp: int
    wc_flags: int


class CompChannel(Events):
    """Tells of completions in the queues that `req_notify` has armed."""

    def __init__(self, context: Context) -> None:
        super().__init__(context._native, context)

    @property
    def fd(self) -> int:
        _ = self._native
        return self._fd

    def get_cq_event(self, expected_cq: "CQ | None" = None) -> "CQ":
        """Blocks, and returns the queue."""
        cq: CQ = self._block()[1]
        if expected_cq not in (None, cq):
            raise ValueError("the event is of another queue; pass none, and use the one returned")
        return cq

    async def cq_event(self) -> "CQ":
        """Awaits the same."""
        cq: CQ = (await self._next())[1]
        return cq


class CQ(Resource):
    """Any number of queue pairs may share it. It must have room for all that they complete."""

    def __init__(
        self,
        context: Context,
        cqe: int,
        cq_context: object = None,
        channel: CompChannel | None = None,
        comp_vector: int = 0,
    ) -> None:
        if channel and channel._parents != (context,):
            raise ValueError("the channel belongs to another context")
        # Its channels must outlive it.
        self._queues = [context._native, context._alarms._native]
        made = device.new_cq(self._queues[0], cqe, self._queues[1], new_tag(self), self._queues)
        super().__init__(made, context, *filter(None, [channel]))
        self.context, self.cqe = context, cqe
        self.cq_context, self.comp_channel = cq_context, channel
        self._own_channel: CompChannel | None = None
        self._turn = asyncio.Lock()
        self._waits = 0
        if channel:
            self._use(channel)

    def _use(self, channel: CompChannel) -> None:
        self._queues.append(channel._native)
        device.set_cq_channel(self._native, channel._native)

    def close(self) -> None:
        super().close()
        self._queues = []
        if self._own_channel:
            self._own_channel.close()

    def poll(self, num_entries: int = 1) -> tuple[int, list[WC]]:
        """How many completions there were, and they. It never waits."""
        entries = device.poll_cq(self._native, min(num_entries, self.cqe))
        completions = list(map(WC._make, _WC.iter_unpack(entries))) if entries else []
        return len(completions), completions

    async def wait(self, num_entries: int = 1) -> list[WC]:
        """At least one completion, and at most this many. Cancelling loses none."""
        if self.comp_channel or num_entries < 1:
            raise ValueError("wait for at least one; and with a channel, await its `cq_event`")
        async with self._turn:
            self._waits += 1
            if self._waits % _WAITS_IN_A_ROW == 0:
                await asyncio.sleep(0)
            for _ in range(_POLLS):
                if completions := self.poll(num_entries)[1]:
                    return completions
            if not self._own_channel:
                self._own_channel = CompChannel(self.context)
                self._use(self._own_channel)
            while True:
                self.req_notify()
                if completions := self.poll(num_entries)[1]:
                    return completions
                await self._own_channel.cq_event()

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> WC:
        try:
            return (await self.wait())[0]
        except OSError:
            if self._handle is None:
                raise StopAsyncIteration from None
            raise

    def req_notify(self, solicited_only: bool = False) -> None:
        device.arm_cq(self._native, solicited_only)

    def ack_events(self, num_events: int) -> None:
        """Needless here."""

    def resize(self, cqe: int) -> None:
        device.resize_cq(self._native, cqe)
        self.cqe = cqe
