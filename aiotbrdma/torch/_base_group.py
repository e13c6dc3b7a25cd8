"""A process group without its operations: starting steps, their works, and shutting down."""

import concurrent.futures
import time
from collections.abc import Sequence
from datetime import timedelta
from types import SimpleNamespace
from typing import Any

import torch
import torch.distributed as dist

from aiotbrdma import sync
from aiotbrdma._api.tensors import address_of
from aiotbrdma._engine.native import Handle, memory_at, pin
from aiotbrdma._group.collectives import Collective, Compound, Eager, Parts
from aiotbrdma._group.schedules import ALL_REDUCE, Kind
from aiotbrdma.sync._callbacks import when_done
from aiotbrdma.sync._group import run_collective
from aiotbrdma.torch import _checks, _exit
from aiotbrdma.torch._call import Call, Step, Tensors, dtype_of, seconds_of
from aiotbrdma.torch._errors import translating
from aiotbrdma.torch._messages import Messages
from aiotbrdma.torch._monitored_barrier import MonitoredBarrier
from aiotbrdma.torch._work import EagerWork, EndedWork, Work
from aiotbrdma.torch._world import World

# As the plugin registers it.
NAME = "aiotbrdma"


class BaseGroup(dist.ProcessGroup):
    # By this the plugin knows it, with no import.
    aiotbrdma = True
    # It is also its own backend, for each device.
    _device_types: Any = (torch.device("cpu"), torch.device("cuda"))
    supports_splitting = supports_coalescing = supports_shrinking = False

    def __init__(self, world: World, group: sync.Group, store: Any, timeout: float) -> None:
        super().__init__(group.rank, group.size)  # type: ignore[call-arg]
        self.world, self.backend_name, self.operations = world, NAME, 0
        self._group, self._store, self._timeout = group, store, timeout
        self._team, self._thread = group._team, group._thread
        self._messages = Messages(self._team)
        self._monitored = MonitoredBarrier(self._messages)
        self._name = self._description = ""
        self._ended = EndedWork(self._team)
        self._unfinished: dict[Step, Work] = {}
        _exit.remember(self)

    # ---- Starting collectives ----

    def _run(
        self, call: Call, kind: Kind, pairs: Sequence[tuple[Any, Any]], detail: Any, why: str = ""
    ) -> None:
        """Starts a collective for each output and input. None starts unless all are valid."""
        if len(pairs) == 1:
            self._start(call, Collective(self._team, kind, *pairs[0], detail, why))
            return
        sources = [source for _, source in pairs]
        why = f"{len(pairs)} of {_checks.shapes_of(sources)} x {[*map(dtype_of, sources)]}"
        parts = [Collective(self._team, kind, *pair, detail, why) for pair in pairs]
        self._start(call, Compound(self._team, kind.name, (part for part in parts)))

    def _start(self, call: Call, collective: Collective) -> None:
        collective.after = call.begin()
        call.step = run_collective(self._group, collective, call.waits, call.timeout)

    def _run_parts(self, call: Call, name: str, parts: Parts, outputs: Tensors) -> Work:
        self._start(call, Compound(self._team, name, parts))
        return self._work(call, outputs)

    def _work(self, call: Call, outputs: Tensors) -> Work:
        return self._track(call.step, outputs, call)

    def _track(self, step: Step | None, outputs: Tensors, call: Call | None) -> Work:
        work = Work(self._team, step, outputs, call)
        if step:
            self._unfinished[work.outcome] = work
            when_done(work.outcome, self._unfinished.pop)
        return work

    def _begin_eagerly(
        self, tensor: torch.Tensor, address: int, schedule: Handle, timeout: float
    ) -> EagerWork:
        """Begins an all_reduce of a copy, which no other thread hears of unless it has to."""
        copy = bytearray(memory_at(address, tensor.nbytes))
        collective = Eager.again(self._team, ALL_REDUCE, schedule, pin(copy))

        def copy_back() -> None:
            if not (address := address_of(tensor, torch)) or tensor.nbytes != len(copy):
                raise RuntimeError("the tensor was changed while a collective used it")
            memory_at(address, len(copy))[:] = copy

        def make_work(ended: Step | None) -> Work:
            step = ended or run_collective(self._group, collective, False, timeout)
            return self._track(step, [tensor], None)

        self._team.engine.check_fork()
        work = EagerWork(lambda: run_collective(self._group, collective, True, timeout), make_work)
        collective.on_hurry, collective.on_finish = work.hand_over, copy_back
        if not collective.begin():
            work.hand_over()
        return work

    # ---- What torch asks of a group besides operations ----

    @translating
    def monitored_barrier(self, timeout: Any = None, wait_all_ranks: bool = False) -> None:
        seconds = self._timeout if timeout is None else seconds_of(timeout) or 0
        self._monitored.run(seconds, self._timeout, wait_all_ranks)

    @translating
    def set_timeout(self, timeout: timedelta) -> None:
        """Sets the timeout of the operations that start from now on."""
        if not (seconds := seconds_of(timeout)):
            raise ValueError(f"a timeout must be positive, not {timeout}")
        self._timeout = seconds

    _set_default_timeout = set_timeout

    @property
    def options(self) -> Any:
        return SimpleNamespace(backend=self.backend_name, _timeout=timedelta(seconds=self._timeout))

    def _get_backend(self, device: torch.device) -> Any:
        return self

    def _get_sequence_number_for_group(self) -> int:
        return self.operations

    def get_group_store(self) -> Any:
        return self._store

    @translating
    def shutdown(self) -> None:
        """Finishes what was started within its timeout, and raises a failure that no one saw."""
        _exit.forget(self)
        deadline = time.monotonic() + self._timeout
        self._messages.start_clocks()
        if last := self._team.line.last:
            last.hurry()
        works = list(self._unfinished.values())
        for work in works:
            work.has_future = False  # no one has waited for it
        # Before the sends, which a rank that waits for us in a collective would never take.
        has_failed = not self._thread.is_running or self._thread.call(self._team.finish)
        concurrent.futures.wait(work.outcome for work in works)
        self._messages.finish(deadline, self._timeout)
        self._messages.close()
        try:
            self._team.ledger.raise_first()
        except Exception:
            has_failed = True
            raise
        finally:
            if self._group is self.world.group:
                self.world.close(None if has_failed else deadline - time.monotonic())

    def abort(self) -> None:
        _exit.forget(self)
        self._messages.close()
        self._group.__exit__(ConnectionAbortedError)
        if self._group is self.world.group:
            self.world.endpoint.__exit__(ConnectionAbortedError)

    def name(self) -> str:
        return self.backend_name

    _get_backend_name = name

    def getBackendName(self) -> str:
        """For C++, which would take a group named gloo for an object of gloo's class."""
        return NAME

    def getGroupName(self) -> str:
        return self._name

    def setGroupName(self, name: str) -> None:
        self._name = name

    def getGroupDesc(self) -> str:
        return self._description

    def setGroupDesc(self, description: str) -> None:
        self._description = description
