"""The library of an engine that lives in another process: a program under `aiotbrdma run`.

It has the calls that set connections up, and messages for the control channel. Each blocks until
the program's thread has answered. A handle is a number that the program has given out.
"""

import errno
import functools
import struct
from collections.abc import Callable
from typing import Any

from aiotbrdma._engine.native import Handle, Status, ffi, lib
from aiotbrdma._engine.packets import Call, Packet, ProgramSocket

# How many of the first arguments are descriptors.
_DESCRIPTORS = {Call.TCP_RAIL: 1, Call.SHM_RAIL: 2, Call.STREAM_RAIL: 2}
_COMPLETION = struct.Struct("4Q")


class LibraryProxy:
    """Forwards calls to the program. Once that is gone, connections abort and nothing is made."""

    def __init__(self, program: ProgramSocket, wake_fd: int, pid: int) -> None:
        self.pid = pid
        self._program, self._wake_fd = program, wake_fd
        self._is_gone = False
        self._ring, self._tail = ffi.new("struct tbr_completion[]", lib.TBR_RING_ENTRIES), 0
        self._pending: dict[int, Handle] = {}
        # A finalizer may run in the middle of an exchange, so it only leaves a note here.
        self._dropped: list[Handle] = []
        self.tbr_connection_free = self._dropped.append

    def __getattr__(self, name: str) -> Callable[..., int]:
        if not (call := Call.__members__.get(name.removeprefix("tbr_").upper())):
            raise AttributeError(name)
        return functools.partial(self._call, call)

    def _exchange(self, call: Call, *arguments: Any) -> Packet:
        count, numbers, data = _DESCRIPTORS.get(call, 0), [], b""
        for argument in arguments[count:]:
            if isinstance(argument, bytes):
                data += argument
            else:
                numbers.append(int(ffi.cast("uintptr_t", argument)))
        packet = Packet(kind=call, arguments=numbers, data=data)
        answer = self._program.call(packet, arguments[:count])
        self._is_gone = answer is None
        answer = answer or Packet(status=errno.ENOTCONN)
        ffi.errno = answer.status
        return answer

    def _call(self, call: Call, *arguments: Any) -> int:
        """Makes a call in the program. The answer's data, if any, fills the last argument."""
        while self._dropped:
            self._exchange(Call.CONNECTION_FREE, self._dropped.pop())
        answer = self._exchange(call, *arguments)
        if answer.data:
            ffi.buffer(arguments[-1])[:] = answer.data
        return answer.id

    def welcome(self, slot: int, gids: list[bytes]) -> None:
        """Gives the program's device its slot on this host, and its table of GIDs."""
        self._call(Call.WELCOME, slot, len(gids), *gids)

    def tbr_engine_new(self, _: object) -> Handle:
        """Returns a dummy handle. The program's one engine, queue and device end with it."""
        return ffi.cast("void *", 1)

    tbr_queue_new = tbr_device_new = tbr_engine_free = tbr_device_free = tbr_engine_new

    def tbr_queue_fd(self, _queue: Handle) -> int:
        return self._wake_fd

    def tbr_connection_new(self, *arguments: Any) -> Handle:
        return ffi.cast("void *", self._call(Call.CONNECTION_NEW, *arguments))

    def tbr_rail_attach(self, connection: Handle, rail: int, options: Handle) -> int:
        answer = self._exchange(Call.RAIL_ATTACH, connection, rail, bytes(ffi.buffer(options)))
        return -answer.status if answer.status else answer.id

    def tbr_post(
        self, _queue: Handle, connection: Handle, command: int, memory: Handle, *more: Any
    ) -> int:
        nbytes, *_, token = more
        data = b"" if command & 0xFF == lib.TBR_RECEIVE else bytes(ffi.buffer(memory))
        handle = self._call(Call.POST, connection, command, nbytes, token, data) or self._is_gone
        if handle:
            self._pending[token] = memory
        return handle

    def tbr_cancel(self, _operation: int) -> int:
        """Does nothing: the program works on a copy, so the buffer is free at any time."""
        return -1

    def tbr_completions(self, _queue: Handle) -> Handle:
        return self._ring

    def tbr_poll(self, _queue: Handle, head: int, _drive: Handle, _flags: int) -> int:
        while self._tail - head < len(self._ring) and (completion := self._next_completion()):
            self._ring[self._tail % len(self._ring)] = completion
            self._tail += 1
        return self._tail

    def _next_completion(self) -> tuple[int, ...] | None:
        if answer := self._exchange(Call.POLL).data:
            _, status, _, token = completion = _COMPLETION.unpack_from(answer)
            if status != lib.TBR_EVENT:
                memory, message = self._pending.pop(token), answer[_COMPLETION.size :]
                if message:
                    ffi.memmove(memory, message, min(len(message), len(memory)))
            return completion
        if self._is_gone and self._pending:
            return 0, Status.ABORTED, 0, self._pending.popitem()[0]
        return None
