"""Handing each message of a channel to a function, as soon as the loop's queue has reaped it."""

import asyncio
from collections.abc import Callable

from aiotbrdma._engine.channel import EngineChannel
from aiotbrdma._engine.native import RECEIVE, Status, lib, pin
from aiotbrdma._engine.operation import Operation
from aiotbrdma._engine.receive import LARGEST_GUESS, uninitialised_bytearray
from aiotbrdma._errors import AccessError, RdmaError

# How many messages that are there already are taken before the loop goes on.
_MOST_AT_ONCE = 64
_LANDING_BYTES = 4096


class Inbox:
    """It keeps one receive posted. A message that is too large, or for which `take` raises
    ValueError, ends the connection."""

    def __init__(
        self,
        channel: EngineChannel,
        most_bytes: int,
        most_unsent: int,
        take: Callable[[bytearray], object],
        on_end: Callable[[], object],
    ) -> None:
        """It pauses while the channel has `most_unsent` operations pending."""
        self._channel, self._queue = channel, channel.engine.queue
        self._most_bytes, self._most_unsent = most_bytes, most_unsent
        self._take, self._on_end = take, on_end
        self._landing = self._buffer = bytearray(_LANDING_BYTES)
        self._pinned = pin(self._landing)
        self._is_standing = True
        self._queue.standing_receives += 1
        self._guess, self._is_taken = 0, False
        self._post()

    def expect_traffic(self) -> None:
        """Lets the loop spin for the next message, as it does for a receive of the program's."""
        if self._is_standing:
            self._is_standing = False
            self._queue.standing_receives -= 1

    def spin(self) -> None:
        """Waits a moment for the next message, without a turn of the loop."""
        if self._is_taken and len(self._channel.pending) < self._most_unsent:
            self._post()
        self._queue.wait(self._receive)

    def _post(self) -> None:
        """Posts the next receive. If its size fits, a message lands in its final place."""
        if self._guess <= _LANDING_BYTES:
            self._buffer, pinned = self._landing, self._pinned
        else:
            self._buffer = uninitialised_bytearray(None, self._guess)
            pinned = pin(self._buffer)
        self._is_taken = False
        self._receive: Operation = self._queue.post(
            self._channel, RECEIVE, pinned, len(pinned), 0, 0, 0, None, None, self._finish
        )
        self._receive.add_done_callback(self._go_on)

    def _finish(self, nbytes: int) -> None:
        """Takes what the receive has brought. The next is posted later, so a reply leaves first."""
        buffer, self._buffer = self._buffer, self._landing
        if nbytes > self._most_bytes:
            raise ValueError("the message is too large")
        if nbytes > len(buffer):
            self._guess = nbytes
        elif buffer is self._landing:
            self._take(buffer[:nbytes])
        else:
            self._guess = min(nbytes, LARGEST_GUESS)
            del buffer[nbytes:]
            self._take(buffer)
        self._is_taken = True

    def _go_on(self, receive: asyncio.Future[object]) -> None:
        if receive is not self._receive:  # `spin` has gone on
            return
        channel = self._channel
        try:
            # Of a message that could not be loaded, its sender has been told too.
            if (error := receive.exception()) and not isinstance(error, AccessError):
                raise error
            if len(channel.pending) >= self._most_unsent:
                next(iter(channel.pending)).add_done_callback(lambda _: self._go_on(receive))
                return
            if not self._is_standing:
                self._take_waiting()
            self._post()
            return
        except ValueError:
            channel.session.abort(Status.PEER_FAULTY)
        except MemoryError:
            channel.session.abort(Status.NO_MEMORY)
        except RdmaError:
            pass
        self.expect_traffic()
        self._on_end()

    def _take_waiting(self) -> None:
        channel = self._channel
        for _ in range(_MOST_AT_ONCE):
            if not (native := channel.session.native):
                return
            nbytes = lib.tbr_take_message(native, channel.number, self._pinned, _LANDING_BYTES)
            if nbytes < 0:
                return
            self._take(self._landing[:nbytes])
