"""Threads other than the loop's that post operations, each through a queue of its own."""

import contextlib
import threading
import time
from collections.abc import Iterator
from typing import Protocol

from aiotbrdma._engine.native import RING_MASK, Handle, checked, completion_ring, lib


class Pending(Protocol):
    def complete(self, status: int, value: int) -> None: ...


class ThreadQueue:
    """The engine is freed only while `lock` is not held, and `queue` is None from then on."""

    def __init__(self, queue: Handle) -> None:
        self.queue = queue
        self.lock = threading.RLock()
        self.pending: dict[int, Pending] = {}
        self.last_token = 0
        # When, by time.monotonic, this thread's waits give up.
        self.deadline: float | None = None
        self._ring = completion_ring(queue) if queue else memoryview(b"")
        self._head = 0

    @contextlib.contextmanager
    def within(self, timeout: float | None) -> Iterator[None]:
        self.deadline = None if timeout is None else time.monotonic() + timeout
        try:
            yield
        finally:
            self.deadline = None

    def reap(self, drive: Handle, flags: int) -> bool:
        """Returns whether anything had completed."""
        tail, ring = lib.tbr_poll(self.queue, first := self._head, drive, flags), self._ring
        while (head := self._head) != tail:
            entry = (head & RING_MASK) * 4
            self._head = head + 1
            self.pending.pop(ring[entry + 3]).complete(ring[entry + 1], ring[entry + 2])
        return tail != first


class _Stay:
    """Ends with its thread. The guest may still have operations, so it goes to the next thread."""

    def __init__(self, guest: ThreadQueue, vacant: list[ThreadQueue]) -> None:
        self._guest, self._vacant = guest, vacant

    def __del__(self) -> None:
        self._vacant.append(self._guest)


class ThreadQueues:
    def __init__(self) -> None:
        self._engine: Handle = None
        self._lock = threading.Lock()
        self._all: list[ThreadQueue] = []
        self._vacant: list[ThreadQueue] = []
        self._local = threading.local()

    def open(self, engine: Handle) -> None:
        self._engine = engine

    def current(self) -> ThreadQueue:
        try:
            guest: ThreadQueue = self._local.guest
        except AttributeError:
            with self._lock:
                if not self._vacant:
                    self._all.append(
                        ThreadQueue(self._engine and checked(lib.tbr_queue_new(self._engine)))
                    )
                    self._vacant.append(self._all[-1])
                guest = self._local.guest = self._vacant.pop()
            self._local.stay = _Stay(guest, self._vacant)
        return guest

    def evict(self) -> None:
        """The connections must have ended, so that no guest goes on waiting."""
        with self._lock:
            self._engine = None
            for guest in self._all:
                with guest.lock:
                    guest.queue = None

    def forget(self) -> None:
        """In a forked child, where the threads that hold the locks are gone."""
        self._engine, self._lock = None, threading.Lock()
        for guest in self._all:
            guest.queue, guest.lock = None, threading.RLock()
