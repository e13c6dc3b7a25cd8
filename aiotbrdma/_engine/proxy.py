"""The library of an engine that lives in another process: a program under `aiotbrdma run`.

It has the calls that set connections up, and messages for the control channel. Each blocks until
the program's thread has answered. Handles are that process's pointers.
"""

import errno
import functools
import socket
import struct
from collections.abc import Callable
from typing import Any

from aiotbrdma._engine.native import Handle, Status, ffi, lib

# As in _native/host/calls.h. A call's number is its place here.
_CALLS = (
    *("post", "poll", "connection_new", "connection_close", "connection_abort", "connection_free"),
    *("connection_state", "tcp_rail", "shm_rail", "shm_can_pull", "stream_rail", "sealed_rail"),
    *("rail_attach", "rail_plan", "rail_stats", "rail_detach"),
    *("device_attach", "device_detach", "device_close"),
)
# How many of the first arguments are descriptors.
_DESCRIPTORS = {"tcp_rail": 1, "shm_rail": 2, "stream_rail": 2}
_CALL = struct.Struct("7Q")
_ANSWER = struct.Struct("qQ")
_COMPLETION = struct.Struct("4Q")
_MOST_BYTES = _ANSWER.size + _COMPLETION.size + 65536


class LibraryProxy:
    """Once the program is gone, every connection has been aborted, and nothing new can be made."""

    def __init__(self, calls: socket.socket, wake_fd: int, pid: int) -> None:
        self.pid = pid
        self._calls, self._wake_fd = calls, wake_fd
        self._is_gone = False
        self._ring, self._tail = ffi.new("struct tbr_completion[]", lib.TBR_RING_ENTRIES), 0
        self._pending: dict[int, Handle] = {}
        # A finalizer may run in the middle of an exchange, so it only leaves a note here.
        self._dropped: list[Handle] = []
        self.tbr_connection_free = self._dropped.append

    def __getattr__(self, name: str) -> Callable[..., int]:
        if name.removeprefix("tbr_") not in _CALLS:
            raise AttributeError(name)
        return functools.partial(self._call, name.removeprefix("tbr_"))

    def _exchange(self, name: str, *arguments: Any) -> tuple[int, bytes]:
        count, numbers, data = _DESCRIPTORS.get(name, 0), [], b""
        for argument in arguments[count:]:
            if isinstance(argument, bytes):
                data += argument
            else:
                numbers.append(int(ffi.cast("uintptr_t", argument)))
        call = _CALL.pack(_CALLS.index(name), *numbers, *[0] * (6 - len(numbers))) + data
        try:
            socket.send_fds(self._calls, [call], arguments[:count])
            answer = self._calls.recv(_MOST_BYTES)
        except ConnectionError:
            answer = b""
        self._is_gone = not answer
        result, ffi.errno = _ANSWER.unpack_from(answer) if answer else (0, errno.ENOTCONN)
        return result, answer[_ANSWER.size :]

    def _call(self, name: str, *arguments: Any) -> int:
        """An answer's bytes fill the last argument."""
        while self._dropped:
            self._exchange("connection_free", self._dropped.pop())
        result, record = self._exchange(name, *arguments)
        if record:
            ffi.buffer(arguments[-1])[:] = record
        return result

    def tbr_engine_new(self, _: object) -> Handle:
        """The program has one engine, one queue and one device for us, which end with it."""
        return ffi.cast("void *", 1)

    tbr_queue_new = tbr_device_new = tbr_engine_free = tbr_device_free = tbr_engine_new

    def tbr_queue_fd(self, _queue: Handle) -> int:
        return self._wake_fd

    def tbr_connection_new(self, *arguments: Any) -> Handle:
        return ffi.cast("void *", self._call("connection_new", *arguments))

    def tbr_rail_attach(self, connection: Handle, rail: int, options: Handle) -> int:
        slot = self._call("rail_attach", connection, rail, bytes(ffi.buffer(options)))
        return -errno.ENOTCONN if self._is_gone else slot

    def tbr_post(
        self, _queue: Handle, connection: Handle, command: int, memory: Handle, *more: Any
    ) -> int:
        nbytes, *_, token = more
        data = b"" if command & 0xFF == lib.TBR_RECEIVE else bytes(ffi.buffer(memory))
        if handle := self._call("post", connection, command, nbytes, token, data) or self._is_gone:
            self._pending[token] = memory
        return handle

    def tbr_cancel(self, _operation: int) -> int:
        """The program works on a copy, so the buffer is free at any time."""
        return -1

    def tbr_completions(self, _queue: Handle) -> Handle:
        return self._ring

    def tbr_poll(self, _queue: Handle, head: int, _drive: Handle, _flags: int) -> int:
        while self._tail - head < len(self._ring) and (completion := self._next_completion()):
            self._ring[self._tail % len(self._ring)] = completion
            self._tail += 1
        return self._tail

    def _next_completion(self) -> tuple[int, ...] | None:
        if answer := self._exchange("poll")[1]:
            _, status, _, token = completion = _COMPLETION.unpack_from(answer)
            if status != lib.TBR_NEWS:
                memory, message = self._pending.pop(token), answer[_COMPLETION.size :]
                if message:
                    ffi.memmove(memory, message, min(len(message), len(memory)))
            return completion
        if self._is_gone and self._pending:
            return 0, Status.ABORTED, 0, self._pending.popitem()[0]
        return None
