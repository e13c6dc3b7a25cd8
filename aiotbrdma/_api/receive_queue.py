"""Receiving a channel's messages or notifications: in order, and losing none to cancellation."""

import asyncio

import numpy as np

from aiotbrdma._api.buffers import (
    BYTE,
    Array,
    Buffer,
    bytes_of,
    store_prefix,
    uninitialised_bytearray,
)
from aiotbrdma._engine.channel import EngineChannel
from aiotbrdma._engine.native import pin

_LEAST_GUESS = 256
_LARGEST_GUESS = 4 << 20


class ReceiveQueue:
    def __init__(self, channel: EngineChannel, command: int) -> None:
        self._channel = channel
        self._command = command
        self._turn = asyncio.Lock()
        # A message that arrived just as its receiver was cancelled.
        self._held: bytearray | None = None
        self._last_size = 0

    async def _fill(self, buffer: Buffer) -> int:
        """Returns the next message's size. If that exceeds the buffer's, the message stays."""
        done = self._channel.post_receive(self._command, pin(buffer))
        try:
            size: int = await done
        except (asyncio.CancelledError, KeyboardInterrupt, TimeoutError):
            size = done.withdraw()
            if 0 <= size <= len(buffer):
                self._held = bytearray(memoryview(buffer)[:size])
            raise
        return size

    async def receive(self, max_size: int) -> bytearray:
        async with self._turn:
            if self._held is not None:
                _check_fit(len(self._held), max_size, "raise max_size")
                message, self._held = self._held, None
                return message
            # A right guess lets the rails store the message in its final place.
            size = min(max(self._last_size, _LEAST_GUESS), _LARGEST_GUESS, max_size)
            while True:
                message = uninitialised_bytearray(None, size)
                size = await self._fill(message)
                if size <= len(message):
                    del message[size:]
                    self._last_size = size
                    return message
                _check_fit(size, max_size, "raise max_size")

    async def receive_into(self, target: Array) -> int:
        async with self._turn:
            if self._held is not None:
                size = len(self._held)
                _check_fit(size, target.nbytes, "pass a larger buffer")
                store_prefix(target, self._held)
                self._held = None
                return size
            in_place = target.flags.c_contiguous
            staged = bytes_of(target) if in_place else np.empty(target.nbytes, BYTE)
            size = await self._fill(staged)
            _check_fit(size, target.nbytes, "pass a larger buffer")
            if not in_place:
                store_prefix(target, staged[:size])
            return size


def _check_fit(size: int, room: int, remedy: str) -> None:
    if size > room:
        raise ValueError(
            f"the next message has {size} bytes and there is room for {room}; "
            f"it is still waiting, so {remedy}"
        )
