"""Requests and their replies on one channel. docs/protocol.md has the format.

The program's calls and the library's own questions each have a channel, so that setting up a rail
never waits behind a large reply.
"""

import abc
import asyncio
import contextvars
import enum
import itertools
import logging
import struct
from typing import Any, ClassVar, TypeAlias

from aiotbrdma._engine.channel import EngineChannel
from aiotbrdma._engine.inbox import Inbox
from aiotbrdma._engine.native import DELAYED_ACK, Status, pin
from aiotbrdma._engine.runs import Runs
from aiotbrdma._errors import RdmaError, printable
from aiotbrdma._tasks import start_task

logger = logging.getLogger("aiotbrdma")

MOST_CALLS = 1024
MOST_NAME_BYTES = 1024
# A body up to this size is copied, which is quicker than gathering it.
SMALL_BYTES = 65536
_MOST_REASON_CHARACTERS = 4096
_WARNING_SECONDS = 10.0
_NO_ROOM = (
    "a call to %r still waits for one of the %d that are running there to end; "
    "if those wait for further calls of ours, start fewer at once"
)
# An honest peer has no more than a reply and the answer to a cancellation to take for each call,
# and as many messages of our own calls.
_MOST_UNSENT = 8 * MOST_CALLS
# The call's number, the length of the name before this, and the kind. It comes last, so that a
# body is where it arrived.
_TRAILER = struct.Struct("<QHB")

# Bytes, or whatever else `Calls.gather` takes.
Body: TypeAlias = Any


class Message(enum.IntEnum):
    CALL = 0
    REPLY = 1
    FAILURE = 2
    CANCEL = 3


_CALL, _REPLY, _FAILURE, _CANCEL = map(int, Message)


class Failure(Exception):
    """What a call is answered with in place of a reply."""

    def __init__(self, code: str, reason: str) -> None:
        self.code, self.reason = code, reason


def trailer(kind: int, number: int, name: bytes = b"") -> bytes:
    return name + _TRAILER.pack(number, len(name), kind)


class Calls(abc.ABC):
    """Both ends' calls. Each gets one answer, even if cancelled, and counts until then."""

    # Of one body, and of all the requests that one end has running at the other.
    most_bytes: ClassVar[int]
    cancels_handlers: ClassVar[bool]

    def __init__(self, channel: EngineChannel) -> None:
        self._channel, self.session = channel, channel.session
        channel.is_quiet = True
        self._numbers = itertools.count()
        # Ours and the peer's, by their numbers, each with the size of its request.
        self._awaited: dict[int, tuple[asyncio.Future[Any], int]] = {}
        self._running: dict[int, tuple[asyncio.Task[None], int]] = {}
        self._awaited_bytes = self._running_bytes = 0
        self._line, self._room = asyncio.Lock(), asyncio.Event()
        self._ended, self._context = asyncio.Event(), contextvars.copy_context()
        self.inbox: Inbox | None = None

    @abc.abstractmethod
    async def answer(self, name: str, request: bytearray) -> Body:
        """Returns the reply to one of the peer's calls, or raises Failure."""

    def gather(self, body: Body, tail: bytes) -> Runs:
        """Joins a body that is not small bytes with the end of its message."""
        raise ValueError(f"a message of the library has at most {SMALL_BYTES} bytes")

    def listen(self) -> None:
        """Takes the peer's messages from now on. The session must be open."""
        most_bytes = self.most_bytes + MOST_NAME_BYTES + _TRAILER.size
        self.inbox = Inbox(self._channel, most_bytes, _MOST_UNSENT, self._take, self.end)

    async def wait_ended(self) -> None:
        """Waits until the replies that have arrived are taken, and all handlers have ended."""
        if not self.inbox:
            self.end()
        await self._ended.wait()
        if self._running:
            await asyncio.wait([task for task, _ in self._running.values()])

    # ---- Our calls ----

    async def call(self, name: bytes, request: Body) -> bytearray:
        """Returns the reply, or raises Failure. It waits while the peer has no room for it."""
        number = next(self._numbers)
        message, nbytes = self._pack(request, trailer(_CALL, number, name))
        if self._line.locked() or not self._has_room(nbytes):
            await self._wait_for_room(nbytes)
        if self._ended.is_set():
            raise self._ending()
        answered = self.session.engine.loop.create_future()
        self._awaited[number] = answered, nbytes
        self._awaited_bytes += nbytes
        try:
            if isinstance(message, Runs):
                await self._channel.send_runs(message)
            else:
                self._post(message)
                if self.inbox and len(self._awaited) == 1:
                    self.inbox.spin()
            outcome: bytearray | Exception = await answered
        except BaseException:
            if number in self._awaited and not self.session.engine.loop.is_closed():
                self._post(trailer(_CANCEL, number))
            raise
        finally:
            del message  # a traceback would keep the caller's buffer pinned
        if isinstance(outcome, Exception):
            raise outcome
        return outcome

    def _has_room(self, nbytes: int) -> bool:
        return len(self._awaited) < MOST_CALLS and self._awaited_bytes + nbytes <= self.most_bytes

    async def _wait_for_room(self, nbytes: int) -> None:
        async with self._line:
            warning = asyncio.get_running_loop().call_later(
                _WARNING_SECONDS, logger.warning, _NO_ROOM, self.session.peer, len(self._awaited)
            )
            try:
                while not self._has_room(nbytes):
                    self._room.clear()
                    await self._room.wait()
            finally:
                warning.cancel()

    def _resolve(self, number: int, outcome: bytearray | Exception) -> None:
        if number in self._awaited:
            answered, nbytes = self._awaited.pop(number)
            self._awaited_bytes -= nbytes
            self._room.set()
            if not answered.done():
                answered.set_result(outcome)

    async def probe(self) -> None:
        """Returns when the peer's engine has taken a message, however busy its loop is."""
        await self._channel.send(pin(trailer(_REPLY, next(self._numbers))))

    # ---- Messages ----

    def _pack(self, body: Body, tail: bytes) -> tuple[bytes | bytearray | Runs, int]:
        """Returns the message, and the size of its body."""
        if (type(body) is bytes or type(body) is bytearray) and len(body) <= SMALL_BYTES:
            return body + tail, len(body)
        runs = self.gather(body, tail)
        if (nbytes := runs.nbytes - len(tail)) > self.most_bytes:
            raise ValueError(
                f"a request or reply has at most {self.most_bytes >> 30} GiB, not {nbytes} bytes; "
                "move more through a region"
            )
        return runs, nbytes

    def _post(self, message: bytes | bytearray) -> None:
        """Sends it unawaited. It can fail only with the connection, which ends all calls."""
        self._channel.send(pin(message), DELAYED_ACK)

    def _take(self, message: bytearray) -> None:
        """Acts on a message. Raises ValueError if it is malformed."""
        if len(message) < _TRAILER.size:
            raise ValueError("the message has no trailer")
        number, name_bytes, kind = _TRAILER.unpack_from(message, -_TRAILER.size)
        if (nbytes := len(message) - _TRAILER.size - name_bytes) < 0:
            raise ValueError("the name is longer than the message")
        name = message[nbytes : -_TRAILER.size].decode()
        del message[nbytes:]
        if kind == _REPLY:
            self._resolve(number, message)
        elif kind == _CALL:
            self._start(number, name, message)
        elif kind == _FAILURE:
            reason = message[: 4 * _MOST_REASON_CHARACTERS].decode(errors="replace")
            self._resolve(number, Failure(name, printable(reason, _MOST_REASON_CHARACTERS)))
        elif kind == _CANCEL:
            self._cancel(number)
        else:
            raise ValueError("no such kind of message")

    def end(self) -> None:
        """Fails our calls, and cancels the peer's."""
        self._ended.set()
        for number in list(self._awaited):
            self._resolve(number, self._ending())
        for task, _ in self._running.values():
            if not task.cancelling():
                task.cancel()

    def _ending(self) -> Exception:
        """Returns the connection's error. Receiving ends before an orderly close is complete."""
        return self.session.failure(0 if self.session.has_ended() else Status.CLOSED)

    # ---- The peer's calls ----

    def _start(self, number: int, name: str, request: bytearray) -> None:
        nbytes = len(request)
        is_full = len(self._running) >= MOST_CALLS or self._running_bytes + nbytes > self.most_bytes
        if is_full or number in self._running:
            raise ValueError("the peer has not waited for room")
        if self._ended.is_set():
            return
        # Any task may be reaping just now, and a handler must not see its variables.
        work = self._run(number, name, request)
        self._running[number] = start_task(work, "handler", self._context.copy()), nbytes
        self._running_bytes += nbytes

    async def _run(self, number: int, name: str, request: bytearray) -> None:
        try:
            reply = await self.answer(name, request)
            del request
            message, _ = self._pack(reply, trailer(_REPLY, number))
            self._leave(number)
            if isinstance(message, Runs):
                await self._channel.send_runs(message)
            else:
                self._post(message)
        except Failure as failure:
            self._fail(number, failure.code, failure.reason)
        except (ValueError, TypeError, BufferError, RdmaError) as error:
            self._fail(number, "reply", f"the reply could not be sent: {error}")
        except asyncio.CancelledError:
            self._fail(number, "cancelled", "the handler was cancelled")

    def _leave(self, number: int) -> None:
        """Frees a call's room. This comes before its answer, after which the peer may use that."""
        _, nbytes = self._running.pop(number, (None, 0))
        self._running_bytes -= nbytes

    def _fail(self, number: int, code: str, reason: str) -> None:
        self._leave(number)
        text = reason[:_MOST_REASON_CHARACTERS].encode(errors="replace")
        self._post(text + trailer(_FAILURE, number, code.encode()))

    def _cancel(self, number: int) -> None:
        def answer_if_unanswered(_: object) -> None:
            if number in self._running:  # the task never began
                self._fail(number, "cancelled", "")

        if number not in self._running:  # it has been answered, or was not sent whole
            self._fail(number, "cancelled", "")
        elif self.cancels_handlers and not (task := self._running[number][0]).cancelling():
            task.cancel()
            task.add_done_callback(answer_if_unanswered)
