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


def seconds_of(timeout: timedelta | float | None) -> float | None:
    """torch says 0 or -1 for none."""
    seconds = timeout.total_seconds() if isinstance(timeout, timedelta) else timeout
    return seconds if seconds and seconds > 0 else None


class Work(dist.Work):
    """Ends when all its steps have, and `finish` has run. Each step has a time limit of its own.

    As on gloo, a `wait` that times out leaves a collective running, and gives a send or a receive
    up. Those come with `give_up`.
    """

    def __init__(
        self,
        steps: Sequence[Step],
        outputs: list[torch.Tensor],
        finish: Callable[[], object] | None,
        give_up: Callable[[], object] | None = None,
    ) -> None:
        super().__init__()
        self._steps, self._outputs, self._finish, self._give_up = steps, outputs, finish, give_up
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

    def wait(self, timeout: timedelta = timedelta()) -> bool:
        seconds = seconds_of(timeout)
        if seconds and not concurrent.futures.wait([self._outcome], seconds).done:
            if not self._give_up:
                raise _errors.TimeoutError(f"the other ranks did not do their part in {seconds} s")
            self._give_up()
        self._outcome.result()
        return True

    def is_completed(self) -> bool:
        return self._outcome.done()

    def is_success(self) -> bool:
        return self._outcome.done() and not self._outcome.exception()

    def exception(self) -> BaseException | None:
        return self._outcome.exception() if self._outcome.done() else None

    def result(self) -> list[torch.Tensor]:
        return self._outputs

    def _source_rank(self) -> int:
        return int(self._steps[0].result())

    source_rank = _source_rank

    def get_future(self) -> torch.futures.Future[list[torch.Tensor]]:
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
