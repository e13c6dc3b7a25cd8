"""Borrowing one end of a stream from its keeper, and the handshake's packets on it."""

import asyncio
import contextlib
import errno
import io
import json
import os
import socket
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

from aiotbrdma._devices import keeper_address, name_of_process
from aiotbrdma._engine.native import Handle
from aiotbrdma._engine.rails import RailMaker
from aiotbrdma._rails import sockets
from aiotbrdma._rails.streams import keeper
from aiotbrdma._rails.streams.packets import Packet, Scanner
from aiotbrdma._rails.streams.places import Place, device_error
from aiotbrdma._rails.wire import Fields, Lent, parse_fields

_Argument = TypeVar("_Argument")
_Result = TypeVar("_Result")

_READ_BYTES, _MOST_READS = 1 << 16, 512
# A damaged frame wakes no reader, and with busy_poll nothing does.
_FIRST_PAUSE, _LONGEST_PAUSE = 0.001, 0.05
# A keeper that is just leaving takes no more requests.
_ATTEMPTS = 3


def _new_socket() -> socket.socket:
    return sockets.new(socket.AF_UNIX, socket.SOCK_SEQPACKET)


def _start_keeper(path: Path) -> None:
    """Starts a keeper unless one runs. Binding here keeps two programs from both starting one."""
    with _new_socket() as listener:
        try:
            listener.bind(keeper_address(path))
        except OSError as error:
            if error.errno == errno.EADDRINUSE:
                return
            raise
        listener.listen()
        subprocess.run(
            [sys.executable, "-I", "-S", keeper.__file__, path],
            stdin=listener.fileno(),
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            cwd="/",
            env={name: os.environ[name] for name in ["LD_LIBRARY_PATH"] if name in os.environ},
            start_new_session=True,
        )


async def reach_keeper(path: Path) -> socket.socket:
    """Connects to the keeper, or starts it. With its stream closed, it then stays a minute."""
    with contextlib.ExitStack() as undo:
        sock = undo.enter_context(_new_socket())
        if sock.connect_ex(keeper_address(path)):
            await asyncio.to_thread(_start_keeper, path)
            sock.connect(keeper_address(path))
        undo.pop_all()
    return sock


async def hear(sock: socket.socket) -> tuple[Fields, io.FileIO | None]:
    """The keeper's next message, and the device if that came with it."""
    while True:
        with contextlib.suppress(BlockingIOError):
            room = socket.CMSG_LEN(4)
            text, extras, _, _ = sock.recvmsg(keeper.MESSAGE_BYTES, room, socket.MSG_CMSG_CLOEXEC)
            break
        await sockets.ready(sock)
    devices = [io.FileIO(fd, "r+") for *_, data in extras for fd in memoryview(data).cast("i")]
    if (fields := parse_fields(text)) is None:
        raise ConnectionResetError("the stream's keeper has gone, or serves another user")
    return fields, sockets.keep_from_children(devices[0]) if devices else None


async def borrow(
    place: Place, wish: Fields | None, on_lent: Callable[[Lent], object]
) -> "BorrowedStream":
    """Borrows the stream. It waits while another has it, whom the keeper tells of the wish."""
    for _ in range(_ATTEMPTS):
        with contextlib.ExitStack() as undo:
            try:
                sock = undo.enter_context(await reach_keeper(place.path))
                dated = wish and wish | {"made_at": time.monotonic()}
                sock.send(json.dumps({"wish": dated}).encode())
                while "borrower" in (answer := await hear(sock))[0]:
                    on_lent(Lent(f"lent to {name_of_process(answer[0]['borrower'])}"))
            except ConnectionError as error:
                failure = error
                continue
            fields, device = answer
            if not device:
                raise device_error(int(fields.get("errno") or errno.EMFILE), place.path)
            _check_is(undo.enter_context(device), place.path)
            undo.pop_all()
            return BorrowedStream(place, sock, device, fields)
    raise failure


def _check_is(device: io.FileIO, path: Path) -> None:
    """Checks that the device is the one at `path`, since any user can take a keeper's name."""
    given, wanted = os.fstat(device.fileno()), path.stat()
    if not (given.st_rdev == wanted.st_rdev != 0 or os.path.samestat(given, wanted)):
        raise PermissionError(errno.EPERM, f"the keeper of {path} has lent something else")


class BorrowedStream:
    """It is ours until `close`, or until the engine lets go of the rail made of it."""

    def __init__(
        self, place: Place, lender: socket.socket, device: io.FileIO, facts: Fields
    ) -> None:
        self.place, self.lender, self.is_reopened = place, lender, bool(facts.get("is_reopened"))
        self.opening, self._old_partner = str(facts.get("opening", "")), facts.get("partner")
        # The peer's opening, once a handshake has told it.
        self.partner = ""
        # Whether only a close can tell the peer of this process's death.
        self.is_alone = False
        self._device, self._scanner = device, Scanner()

    @property
    def is_over(self) -> bool:
        return self._device.closed

    def meet(self, opening: str, *, is_certain: bool) -> None:
        """Raises if this opening of the peer's has replaced the one that ours was joined to.

        Then the cable was replugged while this host slept, and the descriptor carries nothing.
        Among streams that look alike, the keeper's name shows which is the other end of this one.
        """
        if opening and self._old_partner and opening != self._old_partner:
            keepers = {name.partition(".")[0] for name in (opening, str(self._old_partner))}
            if is_certain or len(keepers) == 1:
                raise self._fail(errno.ENXIO)

    def send(self, packet: Packet) -> None:
        """Sends the packet as one frame. What finds no room is lost, as on the cable."""
        self._call(self._device.write, packet.encode())

    def poll(self, *, exactly: bool = False) -> list[Packet]:
        """Returns what came. `exactly` stops at a packet's end, as the engine's frames follow."""
        for _ in range(_MOST_READS):
            data = self._call(
                self._device.read, self._scanner.shortfall if exactly else _READ_BYTES
            )
            if data == b"":
                raise self._fail(errno.ECONNRESET)
            if (packets := self._scanner.feed(data or b"")) or not data:
                return packets
        return []

    async def receive(self, *, exactly: bool = False) -> list[Packet]:
        pause = _FIRST_PAUSE
        while not (packets := self.poll(exactly=exactly)):
            await asyncio.sleep(pause)
            pause = min(1.2 * pause, _LONGEST_PAUSE)
        return packets

    def _call(self, method: Callable[[_Argument], _Result], argument: _Argument) -> _Result | None:
        self._check_lasts()
        try:
            return method(argument)
        except OSError as error:
            if error.errno == errno.EIO:  # a damaged frame
                return None
            raise self._fail(error.errno or errno.EIO) from None

    def _check_lasts(self) -> None:
        if self.is_over:
            raise ConnectionAbortedError("this handshake has been given up")

    def _fail(self, number: int) -> OSError:
        self.close(number)
        return device_error(number, self.place.path)

    def make_rail(self, maker: RailMaker, ring_frames: int) -> Handle:
        """Hands the stream to the engine, which reports to the keeper. Callers close `lender`."""
        self._check_lasts()
        with contextlib.suppress(OSError):
            report = {"is_alone": self.is_alone, "partner": self.partner}
            self.lender.send(json.dumps(report).encode())
        rail = maker.stream(self._device.fileno(), self.lender.fileno(), ring_frames)
        self._device.close()
        return rail

    def close(self, error_number: int = 0) -> None:
        if not self.is_over:
            with self.lender, contextlib.suppress(OSError):
                self._device.close()
                self.lender.send(bytes([error_number]))
