"""What torch waits on."""

import concurrent.futures
import threading
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from aiotbrdma._group.team import Team, timed_out
from aiotbrdma.sync._callbacks import LoopFuture, when_done
from aiotbrdma.torch import _errors
from aiotbrdma.torch._call import Call, Step, seconds_of


def future_for(outputs: list[torch.Tensor]) -> torch.futures.Future[None]:
    """To be followed by a callback, since DDP crashes on a future failed by `set_exception`.

    With the devices, torch has a waiter's stream wait for what later callbacks do there.
    """
    devices: list[Any] = list({output.device for output in outputs if not output.is_cpu})
    return torch.futures.Future(devices=devices)


class Work(dist.Work):
    """Ends when its step has, and its call's outputs are in place.

    The step has its own time limit. As on gloo, a `wait` that times out leaves it running.
    """

    def __init__(
        self,
        team: Team,
        step: Step | None,
        outputs: list[torch.Tensor],
        call: Call | None,
    ) -> None:
        super().__init__()
        self.outcome: Step = LoopFuture()
        # Whether a failure counts as seen, since it goes to a future that may be waited for.
        self.has_future = False
        self._team, self._outputs, self._call = team, outputs, call
        if step:
            team.ledger.enter(self)
            when_done(step, self._end)
        else:
            self._end(None)

    def _end(self, step: Step | None) -> None:
        call, self._call = self._call, None
        try:
            if step and (failure := step.exception()):
                raise failure
            if call and (upload := call.finish()):
                when_done(upload, self._end)
                return
        except Exception as error:
            if call:
                call.stop()
            self._team.ledger.note_failure(self, error)
            if self.has_future:
                self._team.note_seen(self, isinstance(error, ConnectionError))
            self.outcome.set_exception(_errors.translated(error))
        else:
            self._team.ledger.strike(self)
            self.outcome.set_result(None)

    def _look(self) -> BaseException | None:
        if error := self.outcome.exception():
            self._team.note_seen(self, isinstance(error, ConnectionError))
        return error

    def wait(self, timeout: timedelta = timedelta()) -> bool:
        seconds = seconds_of(timeout)
        if seconds and not concurrent.futures.wait([self.outcome], seconds).done:
            self._team.ledger.strike(self)
            raise _errors.TimeoutError(timed_out(seconds, "the other ranks"))
        if self._look():
            self.outcome.result()
        return True

    def is_completed(self) -> bool:
        return self.outcome.done()

    def is_success(self) -> bool:
        return self.is_completed() and not self._look()

    def exception(self) -> BaseException | None:
        return self._look() if self.is_completed() else None

    def result(self) -> list[torch.Tensor]:
        if self.outcome.done():
            self.wait()
        return self._outputs

    def get_future(self) -> torch.futures.Future[list[torch.Tensor]]:
        self.has_future = True
        if self.outcome.done():
            self._look()
        ended = future_for(self._outputs)
        future = ended.then(lambda _: self.outcome.result() or self._outputs)
        self.outcome.add_done_callback(lambda _: ended.set_result(None))
        return future


class EndedWork(Work):
    """Of a call that has waited itself."""

    def __init__(self, team: Team) -> None:
        super().__init__(team, None, [], None)

    def wait(self, timeout: timedelta = timedelta()) -> bool:
        return True


class EagerWork(dist.Work):
    """Of a collective that has been begun. A plain `wait` finishes it on the caller's thread. For
    all else it is left to the loop, and becomes a `Work`."""

    def __init__(
        self, finish_here: Callable[[], object], make_work: Callable[[Step | None], Work]
    ) -> None:
        """`make_work` takes the step that has ended here, or else starts one."""
        super().__init__()
        self._finish_here, self._make_work = finish_here, make_work
        self._is_taken, self._lock = False, threading.RLock()
        self._failure: Exception | None = None
        self._work: Work | None = None

    def hand_over(self) -> None:
        """Unless a thread is at it."""
        if self._lock.acquire(blocking=False):
            try:
                if not self._is_taken:
                    self._in_full()
            finally:
                self._lock.release()

    def _in_full(self) -> Work:
        with self._lock:
            if not self._work:
                ended: Step | None = LoopFuture() if self._is_taken else None
                if ended:
                    ended.set_exception(self._failure) if self._failure else ended.set_result(None)
                self._is_taken, self._work = True, self._make_work(ended)
            return self._work

    def wait(self, timeout: timedelta = timedelta()) -> bool:
        with self._lock:
            if not self._is_taken and not timeout:
                self._is_taken, self._failure = True, RuntimeError("a wait was interrupted")
                try:
                    self._finish_here()
                except Exception as error:
                    self._failure = error
                else:
                    self._failure = None
                    return True
        return self._in_full().wait(timeout)

    def is_completed(self) -> bool:
        return self._in_full().is_completed()

    def is_success(self) -> bool:
        return self._in_full().is_success()

    def exception(self) -> BaseException | None:
        return self._in_full().exception()

    def result(self) -> list[torch.Tensor]:
        return self._in_full().result()

    def get_future(self) -> torch.futures.Future[list[torch.Tensor]]:
        return self._in_full().get_future()
