"""Listening on a stream. It is borrowed only for a handshake that the peer has announced."""

import asyncio
import contextlib
import errno
import logging

from aiotbrdma._errors import explain
from aiotbrdma._rails.streams import places
from aiotbrdma._rails.streams.borrowing import BorrowedStream, borrow
from aiotbrdma._rails.streams.packets import HELLO
from aiotbrdma._rails.streams.wires import AcceptedWire
from aiotbrdma._rails.url import RailUrl
from aiotbrdma._rails.wire import Fields, Greeter, Lent
from aiotbrdma._tasks import start_task

logger = logging.getLogger("aiotbrdma")

# The answer that it listens may wait behind bulk on a slow rail. A stream that only might be the
# right one is let go sooner.
_HANDSHAKE_SECONDS, _DOUBTFUL_SECONDS = 10.0, 3.0
_RETURN_SECONDS = 0.5
_PAUSE_AFTER_FAILURE = 0.25


class StreamAcceptor:
    def __init__(self, url: RailUrl, place: places.Place, owner: Greeter) -> None:
        self.url, self.place, self._owner = url, place, owner
        self._task: asyncio.Task[None] | None = None
        self._stream: BorrowedStream | None = None
        # Why it has no stream, once the keeper has said so.
        self._trouble: OSError | None = None
        self._changed = asyncio.Event()
        self._timer: asyncio.TimerHandle | None = None
        self._stays = self._is_closed = False

    async def expect(self, wish: Fields | None, *, is_certain: bool) -> OSError | None:
        """Listens for a while. Returns why it does not yet. If that is `Lent`, it is open."""
        if self._is_closed:
            return ConnectionError("the listener is closed")
        if not self._is_listening:
            self._stop()
            self._trouble, self._task = None, start_task(self._run(wish), "stream acceptor")
        self._put_off_stop(_HANDSHAKE_SECONDS if is_certain else _DOUBTFUL_SECONDS)
        await self._until_listening(OSError, None)
        if is_certain and isinstance(self._trouble, Lent):
            await self._until_listening((), _RETURN_SECONDS)
        return None if self._is_listening else self._trouble

    def meet(self, opening: str, *, is_certain: bool) -> str:
        """Has its stream, if any, meet the peer's opening. Returns the name of ours."""
        if not (self._stream and self._is_listening):
            return ""
        self._stream.meet(opening, is_certain=is_certain)
        return self._stream.opening

    async def stay(self) -> None:
        """Listens whenever no rail has the stream, for diallers that cannot ask."""
        self._stays = True
        trouble = await self.expect(None, is_certain=True)
        if isinstance(trouble, Lent):
            raise OSError(errno.EBUSY, f"{self.place.path} is {trouble}")
        if trouble and trouble.errno == errno.ECONNRESET:  # an earlier run's CLOSE was in it
            await self._until_listening((), _HANDSHAKE_SECONDS)
        elif trouble and trouble.errno == errno.ENXIO:
            logger.warning("%s is not open yet: %s", self.url, explain(trouble))
        elif trouble:
            raise trouble

    def close(self) -> None:
        self._is_closed = True
        self._stop()
        self._note(ConnectionError("the listener is closed"))

    @property
    def _is_listening(self) -> bool:
        return bool(self._stream and not self._stream.is_over)

    async def _until_listening(self, or_trouble: type | tuple[()], seconds: float | None) -> None:
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                while not self._is_listening and not isinstance(self._trouble, or_trouble):
                    self._changed.clear()
                    await self._changed.wait()

    def _note(self, trouble: OSError | None) -> None:
        self._trouble = trouble
        self._changed.set()

    def _put_off_stop(self, seconds: float) -> None:
        if self._timer:
            self._timer.cancel()
        if not self._stays:
            self._timer = asyncio.get_running_loop().call_later(seconds, self._time_out)

    def _time_out(self) -> None:
        self._stop()
        self._note(TimeoutError("the stream's keeper does not answer"))

    def _stop(self) -> None:
        if self._task and not self._task.get_loop().is_closed():
            self._task.cancel()
        if self._stream:
            self._stream.close()

    async def _run(self, wish: Fields | None) -> None:
        while True:
            try:
                self.place = await asyncio.to_thread(places.find, self.url.place)
                self._stream = await borrow(self.place, wish, self._note)
                self._stream.is_alone = self._stays
                self._note(Lent("lent to another connection"))  # by the time that it is over
                with contextlib.closing(self._stream):
                    await self._answer(self._stream)
            except OSError as error:
                self._note(error.with_traceback(None))
            if not self._stays:
                return
            wish = None
            await asyncio.sleep(0 if isinstance(self._trouble, Lent) else _PAUSE_AFTER_FAILURE)

    async def _answer(self, stream: BorrowedStream) -> None:
        """Answers handshakes until the engine has the stream."""
        wire = None
        with contextlib.suppress(ConnectionAbortedError):
            while True:
                for packet in await stream.receive():
                    if packet.step == HELLO and (not wire or wire.attempt != packet.attempt):
                        self._owner.greet(wire := AcceptedWire(stream, self.url, packet.attempt))
                    if wire and wire.attempt == packet.attempt:
                        self._put_off_stop(_HANDSHAKE_SECONDS)
                        wire.take(packet)
