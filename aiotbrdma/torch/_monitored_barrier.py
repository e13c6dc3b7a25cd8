"""torch's barrier that names the ranks that did not come, in the words of gloo's."""

import contextlib
import time
from datetime import timedelta

import torch

import aiotbrdma as rdma
from aiotbrdma._errors import printable
from aiotbrdma.torch._messages import Messages

_MOST_COMPLAINT_BYTES = 1 << 16
# A wait with no time would have no limit.
_MOMENT = timedelta(microseconds=1)


class MonitoredBarrier:
    def __init__(self, messages: Messages) -> None:
        # A user's tags are not negative.
        self._messages, self._tag = messages, 0

    def run(self, timeout: float, group_timeout: float, names_all: bool) -> None:
        """Rank 0 hears from each rank, and tells all what went wrong, if anything."""
        self._tag -= 1
        if self._messages.team.rank:
            self._report(timeout and timeout + group_timeout)
            return
        deadline, ranks = time.monotonic() + timeout, sorted(self._messages.ranks)
        missing = [str(rank) for rank in ranks if not (self._hear(rank, deadline) and timeout)]
        complaint = _complaint(missing, names_all, timeout) if missing else ""
        for rank in ranks:  # it is not waited for, since a rank may be stopped
            with contextlib.suppress(rdma.RdmaError):
                self._messages.send(_tensor_of(complaint), rank, self._tag, group_timeout)
        if complaint:
            raise TimeoutError(complaint)

    def _hear(self, rank: int, deadline: float) -> bool:
        with contextlib.suppress(TimeoutError, rdma.RdmaError):
            left = max(timedelta(seconds=deadline - time.monotonic()), _MOMENT)
            return self._messages.receive(_tensor_of(""), rank, self._tag, 0).wait(left)
        return False

    def _report(self, seconds: float) -> None:
        messages, room = self._messages, _tensor_of("\0" * _MOST_COMPLAINT_BYTES)
        try:
            messages.send(_tensor_of(""), 0, self._tag, seconds)
            messages.receive(room, 0, self._tag, 0).wait(max(timedelta(seconds=seconds), _MOMENT))
            if complaint := room.numpy().tobytes().rstrip(b"\0").decode(errors="replace"):
                raise TimeoutError(printable(complaint, len(complaint)))
            if not seconds:
                raise TimeoutError("the timeout was zero")
        except (TimeoutError, rdma.RdmaError) as error:
            error.args = (
                f"Rank {messages.team.rank} successfully reached monitoredBarrier, but "
                f"received errors while waiting for send/recv from rank 0: {error}",
            )
            raise


def _tensor_of(text: str) -> torch.Tensor:
    return torch.frombuffer(bytearray(text.encode() + b"\0"), dtype=torch.uint8)


def _complaint(missing: list[str], names_all: bool, timeout: float) -> str:
    who = f"Ranks {', '.join(missing)}" if names_all else f"Rank {missing[0]}"
    return (
        f"[Rank 0]: {who} failed to pass monitoredBarrier in {timeout * 1000:.0f} ms, so Rank 0 "
        "timed out in monitoredBarrier; see what holds them up, or give the timeout more time"
    )
