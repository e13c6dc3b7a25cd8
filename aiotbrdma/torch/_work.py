"""What torch waits on."""

import concurrent.futures
import threading
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from aiotbrdma.sync._callbacks import LoopFuture, when_done

Step = concurrent.futures.Future[Any]


class Work(dist.Work):
    """Ends when all its steps have, and `finish` has run. None stands for a step that has ended."""

    def __init__(
        self,
        steps: Sequence[Step | None],
        outputs: list[torch.Tensor],
        finish: Callable[[], object] | None,
        timeout: float | None,
    ) -> None:
        super().__init__()
        self._steps = [step for step in steps if step]
        self._outputs, self._finish, self._timeout = outputs, finish, timeout
        self._outcome: Step = LoopFuture()
        self._left, self._lock = len(self._steps) + 1, threading.Lock()
        for step in self._steps:
            when_done(step, self._count_down)
        self._count_down(None)

    def _count_down(self, _: object) -> None:
        with self._lock:
            self._left -= 1
            if self._left:
                return
        try:
            for step in self._steps:
                step.result()
            if self._finish:
                with torch.no_grad():
                    self._finish()
        except Exception as error:
            self._outcome.set_exception(error)
        else:
            self._outcome.set_result(None)
        self._finish = None

    def wait(self, timeout: timedelta = timedelta()) -> bool:
        seconds = timeout.total_seconds() if timeout else self._timeout
        if not concurrent.futures.wait([self._outcome], seconds).done:
            raise TimeoutError(f"the other ranks did not do their part within {seconds} s")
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
        super().__init__([], [], None, None)

    def wait(self, timeout: timedelta = timedelta()) -> bool:
        return True
