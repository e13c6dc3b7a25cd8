"""Receiving a channel's messages or notifications: in order, and losing none to cancellation."""

import asyncio
import ctypes
import operator
from collections.abc import Callable
from typing import Any

from aiotbrdma._engine.channel import EngineChannel
from aiotbrdma._engine.native import NULL, pin
from aiotbrdma._engine.operation import Operation, ReceiveQueue
from aiotbrdma._engine.queue import deadline_after, other_fields
from aiotbrdma._engine.turn import Turn
from aiotbrdma._errors import release_frames

_LEAST_GUESS = 256
LARGEST_GUESS = 4 << 20

# bytearray(n) would zero the memory that a message is about to overwrite.
uninitialised_bytearray: Callable[[None, int], bytearray] = ctypes.PYFUNCTYPE(
    ctypes.py_object, ctypes.c_char_p, ctypes.c_ssize_t
)(("PyByteArray_FromStringAndSize", ctypes.pythonapi))


class Receive(Turn):
    """One call. Its result is a bytearray of at most `room` bytes, or the size of what was stored
    into `target`, or what `convert` makes of either. Until the very last step it can give up, and
    so leave the message to the next call."""

    _operation: Operation | None = None
    _buffer: Any = None

    def __init__(
        self,
        channel: EngineChannel,
        queue: ReceiveQueue,
        room: int,
        target: Any = None,
        convert: Callable[[Any], Any] | None = None,
        upload: Any = None,
        is_strided: bool = False,
    ) -> None:
        """With `upload`, the target stands in for memory that the engine cannot fill. One that
        `is_strided` is no buffer, but has a length, `runs`, `store` and `load`."""
        self._channel, self._queue, self._room = channel, queue, room
        self._target, self._convert, self._upload = target, convert, upload
        self._is_strided = is_strided

    def line_up(self) -> None:
        self.enter(self._queue)

    async def run(self) -> Any:
        try:
            self.enter(self._queue)
            if self.waits_for():
                await self.wait()
            size = self._unclaimed_size()
            while not self._is_stored(size):
                size = await self._post(size)
            if self._upload:
                await asyncio.wrap_future(self._upload.copier.start(self._uploads(size)))
            return self._hand_over(size)
        except GeneratorExit:  # the loop is gone
            raise
        except BaseException as error:
            self.give_up(error)
            raise

    def run_blocking(self, timeout: float | None) -> Any:
        queue = self._channel.for_blocking()
        outer = queue.deadline
        try:
            queue.deadline = deadline_after(timeout)
            self.enter(self._queue)
            self.block(queue.deadline)
            return self._hand_over(self._block_until_stored())
        except BaseException as error:
            try:
                self.give_up(error)
            finally:
                self.give_up(error)  # Ctrl-C may have cut the first short
            raise
        finally:
            queue.deadline = outer

    def _block_until_stored(self) -> int:
        """Receives. Not inlined: in Python 3.13.0, Ctrl-C in a `while` can escape its `try`."""
        size = self._unclaimed_size()
        while not self._is_stored(size):
            size = self._post(size).wait()
        if self._upload:
            self._upload.copier.run(self._uploads(size))
        return size

    def _uploads(self, size: int) -> Any:
        if self._queue.unclaimed is not None:
            memoryview(self._target)[:size] = self._queue.unclaimed
        return self._upload.pairs(size)

    def _unclaimed_size(self) -> int:
        return -1 if self._queue.unclaimed is None else len(self._queue.unclaimed)

    def _is_stored(self, size: int) -> bool:
        if size > self._room:
            remedy = "raise max_size" if self._target is None else "pass a larger buffer"
            raise ValueError(
                f"the next message has {size} bytes and there is room for {self._room}; "
                f"it is still waiting, so {remedy}"
            )
        return size >= 0 and (self._operation is None or size <= len(self._buffer))

    def _post(self, size: int) -> Operation:
        """Posts a receive. With -1 it guesses the size: if rightly, the message lands in place."""
        if size < 0:
            size = min(max(self._queue.last_size, _LEAST_GUESS), LARGEST_GUESS, self._room)
        self._operation, self._buffer = None, self._target
        if self._buffer is None:
            self._buffer = uninitialised_bytearray(None, size)
        queue = self._channel.queues.current
        outer, queue.last = queue.last, None
        try:
            if self._is_strided:
                channel, runs = self._channel, self._target.runs()
                more, command = other_fields(runs, runs=runs.table), self._queue.command
                return queue.post(
                    channel, command, NULL, runs.nbytes, finish=operator.index, more=more
                )
            return self._channel.receive(self._queue.command, pin(self._buffer))
        finally:
            self._operation, queue.last = queue.last, outer

    def _hand_over(self, size: int) -> Any:
        queue = self._queue
        if self._target is None:
            result = self._buffer if queue.unclaimed is None else queue.unclaimed
            del result[size:]
        else:
            result = size
            if queue.unclaimed is not None and self._is_strided:
                self._target.store(queue.unclaimed)
            elif queue.unclaimed is not None:
                memoryview(self._target)[:size] = queue.unclaimed
        if self._convert:
            result = self._convert(result)
        self.announce_end()
        queue.unclaimed = None
        self._operation = self._buffer = self._target = self._convert = self._upload = None
        queue.last_size, self.is_over = size, True
        return result

    def give_up(self, error: BaseException) -> None:
        if self._upload:
            self._upload.copier.stop()
        if operation := self._operation:
            operation.withdraw()
            if 0 <= operation.value <= len(self._buffer):
                message = uninitialised_bytearray(None, operation.value)
                if self._is_strided:
                    self._buffer.load(message)
                else:
                    memoryview(message)[:] = memoryview(self._buffer)[: operation.value]
                self._queue.unclaimed = message
        self._operation = self._buffer = self._target = self._convert = self._upload = None
        self.end()
        release_frames(error)
