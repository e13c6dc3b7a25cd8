"""The one owner of a stream's end: it tells the state machine what happens, and does as that says.

It has a thread of its own, since opening and closing block, and since the peer's close must be
followed within half a second, however busy the event loop is.
"""

import asyncio
import contextlib
import errno
import os
import select
import socket
import threading
import time
from collections.abc import Callable, Iterator

from aiotbrdma import thunderbolt
from aiotbrdma._engine.native import Handle
from aiotbrdma._engine.rails import RailMaker
from aiotbrdma._rails.packets import REQUEST, VERDICT, Packet, Scanner
from aiotbrdma._rails.stream_device import Device, device_error, locate
from aiotbrdma._rails.stream_life import ID_BYTES, Life, State

_READ_BYTES = 1 << 16
# Enough for the largest ring.
_MOST_READS = 512
# Linux 7.2 reports each CLOSE once. Later ones repeat it until the stream is opened anew.
_MOST_STALE_CLOSES = 8
# What follows a verdict is the engine's. If that has not come for it by now, the loop is busy.
_HAND_OVER_SECONDS = 0.1
# A damaged frame wakes no reader, so the device is read this often in any case.
_LONGEST_SLEEP = 0.1
# With busy_poll the driver's poll says nothing. The first pause is for a handshake.
_BLIND_PAUSES = (0.002, 0.02)
_HANDSHAKE_SECONDS = 2.0


class Stream:
    """All but `step` and `_run` is for the event loop's thread. Others only look at `life`."""

    clock = staticmethod(time.monotonic)

    def __init__(self, device: Device) -> None:
        self.device, self.life = device, Life()
        # Set by a listener.
        self.on_packet: Callable[[Packet], None] | None = None
        # For a dialler, the last packet that came.
        self.reply: Packet | None = None
        self._lock = threading.Lock()
        self._loop = asyncio.get_running_loop()
        self._changed = asyncio.Event()
        self._is_loop_called = False
        self._thread: threading.Thread | None = None
        self._wake_fd = -1
        self._scanner = Scanner()
        self._packet: Packet | None = None
        self._awaits_verdict = False
        self._reads_at = self._active_at = 0.0

    # ---- For the loop ----

    @contextlib.contextmanager
    def changing(self) -> Iterator[Life]:
        """Every change to `life` is made in this. It has seen all that has arrived."""
        with self._lock:
            self._read()
            try:
                yield self.life
            finally:
                self._active_at = self.clock()
                self._wake()

    def open(self, life: Life) -> None:
        """Begins it. To be called while `changing`."""
        life.check_may_open(self.clock())
        self._start()
        life.open(self.clock())

    async def until(self, condition: Callable[[], object], seconds: float | None = None) -> None:
        """Also returns when the time is up."""
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                while not condition():
                    await self._changed.wait()

    async def settled(self) -> None:
        await self.until(lambda: not self.life.is_changing)

    async def opened(self) -> None:
        await self.until(lambda: self.life.state is not State.OPENING)

    async def returned(self, seconds: float | None = None) -> None:
        await self.until(lambda: self.life.state is not State.LENT, seconds)

    def check_confirmed(self, id: str) -> None:
        if self.life.id != id or self.life.state is not State.CONFIRMED:
            raise self.why_unusable()

    def why_unusable(self) -> OSError:
        if self.life.state in (State.CLOSED, State.CLOSING):
            return OSError(self.life.failure.errno, self.life.failure.strerror)
        return ConnectionResetError("the peer has given this handshake up")

    def send(self, packet: Packet, id: str, copies: int = 1) -> None:
        """Raises unless the opening of this id still lasts, and is confirmed."""
        with self.changing():
            self.check_confirmed(id)
            self._awaits_verdict = packet.step == REQUEST
            for _ in range(copies):
                self.device.write(packet.encode())
            if packet.step == VERDICT:
                self._reads_at = self.clock() + _HAND_OVER_SECONDS

    def lend(self, maker: RailMaker, id: str, ring_frames: int) -> Handle:
        with self.changing() as life:
            self.check_confirmed(id)
            rail = self.device.lend(maker, ring_frames)
            self._note_lent(life)
            return rail

    def lend_out(self) -> socket.socket:
        """To another process's engine, which needs the device's descriptor and this socket."""
        with self.changing() as life:
            self.check_confirmed(life.id)
            borrowers_end = self.device.lend_out()
            self._note_lent(life)
            return borrowers_end

    def _note_lent(self, life: Life) -> None:
        life.lend(self.clock())
        self._packet, self._scanner, self._reads_at = None, Scanner(), 0.0

    def recall(self) -> None:
        """Asks that process to give it back."""
        with self.changing() as life:
            if life.state is State.LENT:
                self.device.recall()

    def shut(self) -> None:
        with self._lock:
            self.life.shut()
            self._wake()

    async def until_closed(self) -> None:
        """After `shut`."""
        await self.settled()
        if self._thread:
            self._thread.join()

    def _tell_loop(self) -> None:
        with self._lock:
            packet, self._packet, self._is_loop_called = self._packet, None, False
        if packet and self.life.dials:
            self.reply = packet
        elif packet and self.on_packet:
            self.on_packet(packet)
        changed, self._changed = self._changed, asyncio.Event()
        changed.set()

    # ---- With the lock, on either thread ----

    def _call_loop(self) -> None:
        """However long the loop is busy, one call and one packet wait for it."""
        if not self._is_loop_called:
            self._is_loop_called = True
            with contextlib.suppress(RuntimeError):  # the loop is closed
                self._loop.call_soon_threadsafe(self._tell_loop)

    def _read(self) -> bool:
        """Returns whether anything had arrived."""
        for count in range(_MOST_READS):
            if not self.life.is_readable or self.clock() < self._reads_at:
                return count > 0
            try:
                is_exact = self._awaits_verdict
                data = self.device.read(self._scanner.shortfall if is_exact else _READ_BYTES)
                if data is None:
                    return count > 0
                if data:
                    self._take(data)
                else:
                    self._note_close()
            except OSError as error:
                self.life.fail(error)
                self._call_loop()
        return True

    def _take(self, data: bytes) -> None:
        for packet in self._scanner.feed(data):
            if self.life.hear(packet.attempt[:ID_BYTES].hex()):
                self._packet, self._active_at = packet, self.clock()
                self._call_loop()
                if packet.step == VERDICT and self._awaits_verdict:
                    self._awaits_verdict = False
                    self._reads_at = self.clock() + _HAND_OVER_SECONDS

    def _note_close(self) -> None:
        self._packet, self._awaits_verdict = None, False
        self._call_loop()
        self.life.peer_closed(is_final=self.device.read(_READ_BYTES) == b"")

    # ---- The thread ----

    def step(self) -> float:
        """Does the next thing that is due. Returns when to come again, if nothing happens."""
        life, device = self.life, self.device
        # Only this thread leaves these two states, so they last without the lock.
        if life.state is State.OPENING and device.fd < 0:
            return self._open()
        if life.state is State.CLOSING and device.fd >= 0:
            device.close()
            return 0
        with self._lock:
            before = life.state
            if life.state is State.CLOSING and device.fd < 0:
                life.closed()
            elif life.state is State.LENT:
                self._take_back()
            elif life.state is State.SPOILED:
                self._look_for_unplug()
            self._read()
            due = life.tick(self.clock())
            if life.state is not before:
                self._call_loop()
            if life.is_readable and self.clock() < self._reads_at:
                due = min(due, self._reads_at)
            return 0 if life.is_changing else due

    def _open(self) -> float:
        try:
            self.device.open()
        except OSError as error:
            with self._lock:
                self.life.open_failed(self.clock(), error.with_traceback(None))
                self._call_loop()
            return 0
        is_spoiled, failure = False, None
        try:
            is_spoiled = self._drain()
        except OSError as error:
            failure = error.with_traceback(None)
        with self._lock:
            self._packet, self._scanner = None, Scanner()
            self._awaits_verdict, self._reads_at = False, 0.0
            self.life.opened(self.clock(), is_spoiled=is_spoiled)
            if failure:
                self.life.fail(failure)
            self._call_loop()
        return 0

    def _drain(self) -> bool:
        """Discards what earlier runs have left. Returns whether an end-of-file remains."""
        closes = 0
        for _ in range(_MOST_READS):
            data = self.device.read(_READ_BYTES)
            closes = closes + 1 if data == b"" else 0
            if data is None or closes > _MOST_STALE_CLOSES:
                break
        return closes > _MOST_STALE_CLOSES

    def _look_for_unplug(self) -> None:
        """Nothing reads a spoiled stream, and its descriptor would look well after a replug."""
        try:
            self.device.read(_READ_BYTES)
        except OSError as error:
            self.life.fail(error)

    def _take_back(self) -> None:
        if (error := self.device.take_back()) is None:
            return
        is_sound = error in (0, errno.ECONNRESET)
        self.life.returned(self.clock(), None if is_sound else device_error(error))
        if error == errno.ECONNRESET:
            try:
                self._note_close()
            except OSError as failure:
                self.life.fail(failure)

    def _start(self) -> None:
        if self._thread:
            return
        self._wake_fd = os.eventfd(0, os.EFD_CLOEXEC | os.EFD_NONBLOCK)
        self._thread = threading.Thread(target=self._run, name="aiotbrdma stream", daemon=True)
        self._thread.start()

    def _wake(self) -> None:
        if self._wake_fd >= 0:
            os.eventfd_write(self._wake_fd, 1)

    def _run(self) -> None:
        life = self.life
        while not (life.is_shut and life.state is State.CLOSED):
            if due := self.step():
                self._sleep(min(due - self.clock(), _LONGEST_SLEEP))
            if self._loop.is_closed():
                with self._lock:
                    life.shut()
        with self._lock:
            os.close(self._wake_fd)
            self._wake_fd = -1

    def _sleep(self, seconds: float) -> None:
        with self._lock:
            if self.life.is_shut:
                return
            is_read = self.life.is_readable and self.clock() >= self._reads_at
            fd = self.device.fd if is_read else self.device.report_fd
        if _wait_for([self._wake_fd, fd], seconds) == [fd] and is_read:
            with self._lock:
                is_blind = self.life.is_readable and not self._read()
            if is_blind:
                is_quiet = self.clock() - self._active_at > _HANDSHAKE_SECONDS
                _wait_for([self._wake_fd], min(seconds, _BLIND_PAUSES[is_quiet]))
        with contextlib.suppress(BlockingIOError):
            os.eventfd_read(self._wake_fd)


def _wait_for(descriptors: list[int], seconds: float) -> list[int]:
    poller = select.poll()
    for fd in descriptors:
        if fd >= 0:
            poller.register(fd, select.POLLIN)
    return [fd for fd, _ in poller.poll(max(seconds, 0) * 1000)]


class Streams:
    """The streams of one endpoint. One connection after another uses them."""

    def __init__(self) -> None:
        self._by_name: dict[str, Stream] = {}

    def __iter__(self) -> Iterator[Stream]:
        return iter(list(self._by_name.values()))

    def get(self, name: str) -> Stream:
        if stream := self._by_name.get(name) or self._under_another_name(name):
            return stream
        return self._by_name.setdefault(name, Stream(Device(name)))

    def _under_another_name(self, name: str) -> Stream | None:
        topology = thunderbolt.read_topology()
        for other, stream in self._by_name.items():
            with contextlib.suppress(OSError):
                if locate(other, topology).path == locate(name, topology).path:
                    return stream
        return None

    def expect_no_more_clients(self) -> None:
        """A stream that is opened again for one would end with a CLOSE to nobody."""
        for stream in self:
            with stream.changing() as life:
                life.opens_first = False

    async def until_returned(self, seconds: float) -> None:
        """An engine gives a stream back once both ends have said goodbye on it."""
        if lent := [stream for stream in self if stream.life.state is State.LENT]:
            await asyncio.gather(*(stream.returned(seconds) for stream in lent))

    def shut(self) -> None:
        for stream in self:
            stream.shut()

    async def until_closed(self) -> None:
        for stream in self:
            await stream.until_closed()
