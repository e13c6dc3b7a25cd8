"""Copying between host memory and torch's tensors on a GPU. torch is never imported here.

Copies begin once the work that the caller's stream held at the call is done. They run on a side
stream, and are waited for there. So whoever learns that they have ended needs no wait of its own.
Pinned memory comes from torch's allocator, which reuses it.

Arrays on the host whose runs are too narrow for the engine are copied by the same means.
"""

import concurrent.futures
import functools
import os
import sys
import threading
import time
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple, Protocol, TypeAlias

import numpy as np

from aiotbrdma._api.buffers import BYTE, Array, Elements, elements_of
from aiotbrdma._api.indexing import Strided

Tensor: TypeAlias = Any
# A target and its source: two tensors, or a `Strided` and a contiguous buffer.
Pairs: TypeAlias = Sequence[tuple[Tensor, Tensor]]

PIECE_BYTES = 4 << 20
# torch never gives pinned memory back, so a larger buffer is an ordinary one.
_MOST_PINNED = 1 << 30
_SHORTEST_PAUSE, _LONGEST_PAUSE = 20e-6, 2e-3


def is_on_device(buffer: object) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(buffer, torch.Tensor) and not buffer.is_cpu


def host_tensor(shape: Sequence[int], dtype: Any) -> Tensor:
    """Uninitialised, for copies to and from a device."""
    is_pinned = int(np.prod(shape)) * dtype.itemsize <= _MOST_PINNED
    return sys.modules["torch"].empty(shape, dtype=dtype, device="cpu", pin_memory=is_pinned)


def _check_is_plain(tensor: Tensor) -> None:
    torch = sys.modules["torch"]
    is_plain = type(tensor.data) is torch.Tensor and tensor.layout is torch.strided
    if not is_plain or tensor.is_meta or tensor.is_quantized:
        raise TypeError(
            "a meta, sparse, quantized or sharded tensor has no plain memory; make it dense"
        )


def elements_like(tensor: Tensor) -> Elements:
    """Of its shape and type, but with no memory, for checks."""
    _check_is_plain(tensor)
    sample, foreign = elements_of(sys.modules["torch"].empty(0, dtype=tensor.dtype, device="cpu"))
    return Elements(np.broadcast_to(np.empty((), sample.dtype), tuple(tensor.shape)), foreign)


class DeviceBytes(NamedTuple):
    """A tensor's bytes in C order, on its device."""

    flat: Tensor
    # If those are a copy: what stores them back.
    scatter: Pairs

    @property
    def nbytes(self) -> int:
        return len(self.flat)

    def part(self, start: int, nbytes: int) -> Tensor:
        return self.flat[start : start + nbytes]

    @classmethod
    def of(cls, tensor: Tensor, *, to_store: bool) -> "DeviceBytes":
        torch = sys.modules["torch"]
        _check_is_plain(tensor)
        axes = zip(tensor.shape, tensor.stride(), strict=True)
        if to_store and tensor.numel() and any(n > 1 and not stride for n, stride in axes):
            raise ValueError(
                "the tensor is expanded, so its elements share memory; use a copy of it"
            )
        whole = tensor.data
        packed = whole.resolve_conj().resolve_neg().contiguous()
        flat = packed.as_strided([packed.numel()], [1]).view(torch.uint8)
        return cls(flat, [(whole, packed)] if to_store and packed is not whole else [])


@functools.cache
def _side_stream(device: Any) -> Any:
    return sys.modules["torch"].Stream(device)


class Copier:
    """The copies of one operation. Make it after the operation's work on the caller's stream."""

    def __init__(self, tensors: Iterable[Tensor], arrays: Sequence[Strided] = ()) -> None:
        """It keeps `arrays` until it is stopped, since their parts do not."""
        self.devices, self._arrays = list({tensor.device for tensor in tensors}), arrays
        self._events = [
            sys.modules["torch"].accelerator.current_stream(device).record_event()
            for device in self.devices
        ]
        self._lock, self._is_stopped = threading.Lock(), False

    def is_ready(self) -> bool:
        self._events = [event for event in self._events if not event.query()]
        return not self._events

    def copy(self, pairs: Pairs) -> None:
        """Once it is ready."""
        with self._lock:
            on_devices = []
            for pair in pairs:
                if Strided in map(type, pair):
                    self._copy_on_host(*pair)
                else:
                    on_devices.append(pair)
            for device in () if self._is_stopped else self.devices:
                with sys.modules["torch"].inference_mode(), _side_stream(device):
                    try:
                        for target, source in on_devices:
                            if device in (target.device, source.device):
                                target.copy_(source, non_blocking=True)
                    finally:
                        _side_stream(device).synchronize()

    def _copy_on_host(self, target: Any, source: Any) -> None:
        """Piece by piece, so that `stop` never waits for long."""
        for start in range(0, len(source), PIECE_BYTES):
            if self._is_stopped:
                return
            size = min(PIECE_BYTES, len(source) - start)
            if isinstance(target, Strided):
                target.part(start, size).store(memoryview(source)[start : start + size])
            else:
                source.part(start, size).load(memoryview(target)[start : start + size])

    def run(self, pairs: Pairs) -> None:
        """On the caller's thread."""
        for event in self._events:
            event.synchronize()
        self.copy(pairs)

    def start(self, pairs: Pairs) -> concurrent.futures.Future[None]:
        """On the worker's. The future cannot be cancelled."""
        (future := concurrent.futures.Future[None]()).set_running_or_notify_cancel()
        worker.submit(_Copy(self, pairs, future))
        return future

    def stop(self) -> None:
        """Afterwards it touches no tensor. It waits for a copy, never for the caller's stream."""
        self._is_stopped = True
        with self._lock:
            self._events, self._arrays = [], ()


class Upload:
    """For a receive: a buffer on the host, whose first bytes then go to the tensor's."""

    def __init__(self, tensor: Tensor) -> None:
        self._bytes = DeviceBytes.of(tensor, to_store=True)
        self.host = host_tensor([tensor.nbytes], self._bytes.flat.dtype)
        self.array: Array = elements_of(self.host).array
        self.copier = Copier([tensor])

    def pairs(self, nbytes: int) -> Pairs:
        return [(self._bytes.flat[:nbytes], self.host[:nbytes]), *self._bytes.scatter]


class Scatter:
    """As `Upload`, for an array on the host."""

    def __init__(self, target: Strided) -> None:
        self._target = target.part(0, target.nbytes)
        self.array, self.copier = np.empty(target.nbytes, BYTE), Copier([], [target])

    def pairs(self, nbytes: int) -> Pairs:
        return [(self._target, self.array[:nbytes])]


# ---- The thread that copies for those who must not wait ----


class Job(Protocol):
    is_over: bool

    def advance(self) -> bool:
        """Does what is possible now, raises nothing, and returns whether that was anything."""


class _Copy:
    is_over = False

    def __init__(
        self, copier: Copier, pairs: Pairs, future: concurrent.futures.Future[None]
    ) -> None:
        self._copier, self._pairs, self._future = copier, pairs, future

    def advance(self) -> bool:
        try:
            if not self._copier.is_ready():
                return False
            self._copier.copy(self._pairs)
            del self._copier, self._pairs  # the buffers are the caller's once the future is done
        except Exception as error:
            self._future.set_exception(error)
        else:
            self._future.set_result(None)
        self.is_over = True
        return True


class _Worker:
    """It polls, since no one call waits for a device and for the engine."""

    def __init__(self) -> None:
        self._reset()
        os.register_at_fork(after_in_child=self._reset)

    def _reset(self) -> None:
        self._submitted: list[Job] = []
        self._changed, self._has_work = threading.Condition(), False
        self._thread: threading.Thread | None = None

    def submit(self, *jobs: Job) -> None:
        """With none, it only looks at once."""
        with self._changed:
            self._submitted += jobs
            self._has_work = True
            if not (self._thread and self._thread.is_alive()):
                self._thread = threading.Thread(
                    target=self._work, name="aiotbrdma copies", daemon=True
                )
                self._thread.start()
            self._changed.notify()

    def _work(self) -> None:
        jobs: list[Job] = []
        moved_at, pause = 0.0, 0.0
        while True:
            with self._changed:
                has_work = self._changed.wait_for(lambda: self._has_work, pause if jobs else None)
                jobs, self._submitted, self._has_work = jobs + self._submitted, [], False
            if sum(job.advance() for job in jobs) or has_work:
                moved_at, pause = time.monotonic(), 0
            else:
                pause = min(_SHORTEST_PAUSE + (time.monotonic() - moved_at) / 16, _LONGEST_PAUSE)
            jobs = [job for job in jobs if not job.is_over]


worker = _Worker()
