"""The library of an engine that lives in another process: a program under `aiotbrdma run`.

It has the calls that set connections up, and messages for the control channel. Each blocks until
the program's thread has answered. Handles are that process's pointers, as numbers.
"""

import errno
import socket
import struct
from collections.abc import Sequence

from aiotbrdma._engine.native import RING_MASK, Handle, RailState, Status, ffi, lib

# As in _native/host/calls.h.
_CALL = struct.Struct("24s6Q")
_ANSWER = struct.Struct("qQ")
_COMPLETION = struct.Struct("4Q")
_MOST_BYTES = _ANSWER.size + _COMPLETION.size + 65536
# The program has one engine, one queue and one device for us, so they need no handle.
_THE_ONE = 1


class LibraryProxy:
    """Once the program is gone, every connection has been aborted, and nothing new can be made."""

    def __init__(self, calls: socket.socket, wake_fd: int, pid: int) -> None:
        self.pid = pid
        self._calls, self._wake_fd = calls, wake_fd
        self._is_gone = False
        self._ring, self._tail = ffi.new("struct tbr_completion[]", RING_MASK + 1), 0
        self._pending: dict[int, Handle] = {}

    def _exchange(
        self, name: str, *numbers: int, data: bytes = b"", fds: Sequence[int] = ()
    ) -> tuple[int, bytes]:
        call = _CALL.pack(name.encode(), *numbers, *[0] * (6 - len(numbers))) + data
        try:
            socket.send_fds(self._calls, [call], fds) if fds else self._calls.send(call)
            answer = self._calls.recv(_MOST_BYTES)
        except ConnectionError:
            answer = b""
        self._is_gone = not answer
        result, ffi.errno = _ANSWER.unpack_from(answer) if answer else (0, errno.ENOTCONN)
        return result, answer[_ANSWER.size :]

    def _call(self, name: str, *numbers: int, data: bytes = b"", fds: Sequence[int] = ()) -> int:
        return self._exchange(name, *numbers, data=data, fds=fds)[0]

    # ---- The engine, its queue and its device ----

    def tbr_engine_new(self, _threads: int) -> int:
        return _THE_ONE

    tbr_queue_new = tbr_device_new = tbr_engine_new

    def tbr_engine_free(self, _engine: int) -> None:
        """It ends with its process."""

    def tbr_queue_fd(self, _queue: int) -> int:
        return self._wake_fd

    def tbr_device_attach(self, _device: int, gid: bytes, outgoing: int, incoming: int) -> int:
        return self._call("device_attach", outgoing, incoming, data=gid)

    def tbr_device_detach(self, _device: int, gid: bytes) -> None:
        self._call("device_detach", data=gid)

    def tbr_device_close(self, _device: int) -> None:
        self._call("device_close")

    # ---- Messages ----

    def tbr_post(
        self, _queue: int, connection: int, command: int, memory: Handle, nbytes: int, *more: int
    ) -> int:
        token = more[-1]
        data = b"" if command & 0xFF == lib.TBR_RECEIVE else bytes(ffi.buffer(memory))
        operation = (
            self._call("post", connection, command, nbytes, token, data=data) or self._is_gone
        )
        if operation:
            self._pending[token] = memory
        return operation

    def tbr_cancel(self, _operation: int) -> int:
        """The program works on a copy, so the buffer is free at any time."""
        return -1

    def tbr_completions(self, _queue: int) -> Handle:
        return self._ring

    def tbr_poll(self, _queue: int, head: int, _drive: Handle, _flags: int) -> int:
        while self._tail - head <= RING_MASK and (completion := self._next_completion()):
            self._ring[self._tail & RING_MASK] = completion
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

    # ---- Connections ----

    def tbr_connection_new(self, _queue: int, tag: int, timeout_ns: int) -> int:
        return self._call("connection_new", tag, timeout_ns)

    def tbr_connection_close(self, connection: int) -> None:
        self._call("connection_close", connection)

    def tbr_connection_abort(self, connection: int, status: int) -> None:
        self._call("connection_abort", connection, status)

    def tbr_connection_free(self, connection: int) -> None:
        self._call("connection_free", connection)

    def tbr_connection_state(self, connection: int, state: Handle) -> None:
        state.status = Status.ABORTED
        self._fill(state, "connection_state", connection)

    def _fill(self, record: Handle, name: str, *numbers: int) -> None:
        if answer := self._exchange(name, *numbers)[1]:
            ffi.buffer(record)[:] = answer

    # ---- Rails ----

    def tbr_tcp_rail(self, socket_fd: int) -> int:
        return self._call("tcp_rail", fds=[socket_fd])

    def tbr_shm_rail(self, socket_fd: int, memory_fd: int, dialler: bool, peer_pid: int) -> int:
        return self._call("shm_rail", dialler, peer_pid, fds=[socket_fd, memory_fd])

    def tbr_shm_can_pull(self, peer_pid: int) -> bool:
        return bool(self._call("shm_can_pull", peer_pid))

    def tbr_stream_rail(self, device_fd: int, report_fd: int) -> int:
        return self._call("stream_rail", fds=[device_fd, report_fd])

    def tbr_sealed_rail(self, inner: int, key_out: bytes, key_in: bytes) -> int:
        return self._call("sealed_rail", inner, data=key_out + key_in)

    def tbr_rail_attach(self, connection: int, rail: int, options: Handle) -> int:
        slot = self._call("rail_attach", connection, rail, data=bytes(ffi.buffer(options)))
        return -errno.ENOTCONN if self._is_gone else slot

    def tbr_rail_plan(
        self, connection: int, slot: int, stripe_bytes: int, window_bytes: int
    ) -> None:
        self._call("rail_plan", connection, slot, stripe_bytes, window_bytes)

    def tbr_rail_stats(self, connection: int, slot: int, stats: Handle) -> None:
        stats.state = RailState.BROKEN
        self._fill(stats, "rail_stats", connection, slot)

    def tbr_rail_detach(self, connection: int, slot: int, farewell: bool) -> None:
        self._call("rail_detach", connection, slot, farewell)
