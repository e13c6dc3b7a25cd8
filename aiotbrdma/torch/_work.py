"""What torch waits on."""

import concurrent.futures
import threading
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from aiotbrdma.sync._callbacks import LoopFuture, when_done
from aiotbrdma.torch import _errors

Step = concurrent.futures.Future[Any]
StartClock = Callable[[float | None], object]


def seconds_of(timeout: timedelta | float | None) -> float | None:
    """torch says 0 or -1 for none."""
    seconds = timeout.total_seconds() if isinstance(timeout, timedelta) else timeout
    return seconds if seconds and seconds > 0 else None


class Work(dist.Work):
    """Ends when all its steps have, and `finish` has run. Each step has a time limit of its own.

    As on gloo, a `wait` that times out leaves a collective running, and gives a send or a receive
    up. Those come with `start_clock`, which takes the seconds, or None for the group's.
    """

    def __init__(
        self,
        steps: Sequence[Step],
        outputs: list[torch.Tensor],
        finish: Callable[[], object] | None,
        start_clock: StartClock | None = None,
    ) -> None:
        super().__init__()
        self._steps, self._outputs, self._finish = steps, outputs, finish
        self._start_clock, self._is_watched = start_clock, False
        self._outcome: Step = LoopFuture()
        self._left, self._lock = len(steps) + 1, threading.Lock()
        for step in steps:
            when_done(step, self._count_down)
        self._count_down(None)

    def _count_down(self, _: object) -> None:
        with self._lock:
            self._left -= 1
            if self._left:
                return
        finish, self._finish = self._finish, None
        try:
            for step in self._steps:
                step.result()
            if finish:
                finish()
        except Exception as error:
            self._outcome.set_exception(_errors.translated(error))
        else:
            self._outcome.set_result(None)

    def _watch(self, seconds: float | None = None) -> None:
        if self._start_clock and (seconds or not self._is_watched) and not self._outcome.done():
            self._is_watched = True
            self._start_clock(seconds)

    def wait(self, timeout: timedelta = timedelta()) -> bool:
        self._watch(seconds := seconds_of(timeout))
        may_go_on = seconds and not self._start_clock
        if may_go_on and not concurrent.futures.wait([self._outcome], seconds).done:
            raise _errors.TimeoutError(f"the other ranks did not do their part in {seconds} s")
        self._outcome.result()
        return True

    def is_completed(self) -> bool:
        self._watch()
        return self._outcome.done()

    def is_success(self) -> bool:
        return self.is_completed() and not self._outcome.exception()

    def exception(self) -> BaseException | None:
        return self._outcome.exception() if self.is_completed() else None

    def result(self) -> list[torch.Tensor]:
        return self._outputs

    def _source_rank(self) -> int:
        return int(self._steps[0].result())

    source_rank = _source_rank

    def get_future(self) -> torch.futures.Future[list[torch.Tensor]]:
        self._watch()
        # DDP crashes on a future that was failed by `set_exception`, but not on a callback's error.
        ended: torch.futures.Future[None] = torch.futures.Future()
        future = ended.then(lambda _: self._outcome.result() or self._outputs)
        self._outcome.add_done_callback(lambda _: ended.set_result(None))
        return future


class EndedWork(Work):
    """Of a call that has waited itself."""

    def __init__(self) -> None:
        super().__init__([], [], None)

    def wait(self, timeout: timedelta = timedelta()) -> bool:
        return True
