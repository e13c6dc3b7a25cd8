"""The process that keeps one end of a stream open, and lends it to one program at a time.

Opening a stream again can hang the controller, so it outlives the programs and the relay. It runs
as a script with the standard library alone, which keeps it small. Its argument is the device, and
its standard input a listening socket. docs/protocol.md has the messages.
"""

import contextlib
import errno
import fcntl
import json
import os
import select
import socket
import struct
import sys
import time

MESSAGE_BYTES = 512
# The peer's close must be followed within the half second for which it goes on receiving.
_TICK_SECONDS = 0.1
# Enough to empty the largest ring.
_READ_BYTES, _MOST_READS = 1 << 16, 512
# Linux 7.2 reports each CLOSE once. Later ones repeat it until the stream is opened anew.
_MOST_STALE_CLOSES = 8
_LONGEST_REST, _MEMORY_SECONDS = 32.0, 60.0
_MOST_CLIENTS = 512
_SO_PEERGROUPS = 59


class Keeper:
    def __init__(self, path: str, listener: socket.socket) -> None:
        self._path, self._listener = path, listener
        self._fd = -1
        # Each with its process and its last request.
        self._clients: dict[socket.socket, tuple[int, dict[str, object]]] = {}
        self._waiters: list[socket.socket] = []
        self._borrower: socket.socket | None = None
        # Why the descriptor is of no more use, as an errno.
        self._fault = 0
        self._openings = self._short_lives = 0
        self._name = os.urandom(8).hex()
        # An opening is one open() of the device, named by its keeper and its number. These are
        # ours, and the peer's with which it has carried a rail.
        self._opening = self._partner = ""
        self._opened_at = self._needed_at = self._rests_until = time.monotonic()

    def run(self) -> None:
        while time.monotonic() - self._needed_at < _MEMORY_SECONDS:
            self._take_events()
            if self._fd >= 0:
                self._fault = self._fault or self._look_for_fault()
            if self._fault and not self._borrower:
                self._close()
            while self._waiters and not self._borrower:
                # The last to come is the one for whom a borrower has given way.
                self._lend(self._waiters.pop())
            if self._fd < 0 and not os.path.exists(self._path):
                return
            if self._clients or self._fd >= 0:
                self._needed_at = time.monotonic()

    # ---- The device ----

    def _open(self) -> None:
        if time.monotonic() < self._rests_until:
            raise OSError(errno.EAGAIN, "")
        fd = os.open(self._path, os.O_RDWR | os.O_NONBLOCK | os.O_NOCTTY)
        try:
            # The driver lets two processes open one stream, and mixes their bytes.
            fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError:
            os.close(fd)
            raise OSError(errno.EBUSY, "") from None
        self._fd, self._opened_at, self._openings = fd, time.monotonic(), self._openings + 1
        self._opening, self._partner = f"{self._name}.{self._openings}", ""
        # An earlier run's CLOSE may have ended this descriptor. It is lent all the same, since
        # closing before the peer has opened would leave the same trap there.
        for _ in range(_MOST_STALE_CLOSES):
            if not self._drain():
                break

    def _drain(self) -> int:
        """Discards what has arrived. Returns the errno of an end, or 0."""
        for _ in range(_MOST_READS):
            try:
                if not os.read(self._fd, _READ_BYTES):
                    return errno.ECONNRESET
            except OSError as error:
                if error.errno != errno.EIO:  # a damaged frame
                    return 0 if error.errno == errno.EAGAIN else error.errno or errno.EIO
        return 0

    def _events(self) -> int:
        poller = select.poll()
        poller.register(self._fd, 0)
        return sum(events for _, events in poller.poll(0))

    def _look_for_fault(self) -> int:
        """Returns a fault's errno, or 0. After a replug the descriptor looks well but is dead."""
        if (events := self._events()) & select.POLLHUP:
            return errno.ENXIO if events & select.POLLERR else errno.ECONNRESET
        return 0 if self._borrower else self._drain()

    def _close(self) -> None:
        """Closes the device. Openings that do not last are spaced ever further apart."""
        now = time.monotonic()
        is_short = self._fault != errno.ENXIO and now - self._opened_at < _MEMORY_SECONDS
        self._short_lives = min(self._short_lives + 1, 16) if is_short else 0
        if self._short_lives > 1:
            self._rests_until = now + min(2.0 ** (self._short_lives - 2), _LONGEST_REST)
        with contextlib.suppress(OSError):
            os.close(self._fd)
        self._fd, self._fault = -1, 0

    # ---- The programs ----

    def _take_events(self) -> None:
        poller, by_fd = select.poll(), {client.fileno(): client for client in self._clients}
        for fd in (self._listener.fileno(), *by_fd):
            poller.register(fd, select.POLLIN)
        # With busy_poll the driver answers every poll at once, with an error.
        if self._fd >= 0 and not self._borrower and not self._events():
            poller.register(self._fd, select.POLLIN)
        for fd, _ in poller.poll(_TICK_SECONDS * 1000):
            if fd in by_fd:
                self._hear(by_fd[fd])
            elif fd != self._fd:
                with contextlib.suppress(OSError):
                    self._accept(self._listener.accept()[0])

    def _accept(self, client: socket.socket) -> None:
        self._needed_at = time.monotonic()
        credentials = client.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)
        pid, user, group = struct.unpack("iII", credentials)
        if len(self._clients) < _MOST_CLIENTS and self._may_open(client, user, group):
            client.setblocking(False)
            self._clients[client] = pid, {}
        else:
            client.close()

    def _may_open(self, client: socket.socket, user: int, group: int) -> bool:
        if user in (0, os.geteuid()):
            return True
        groups = memoryview(client.getsockopt(socket.SOL_SOCKET, _SO_PEERGROUPS, 1024)).cast("I")
        device = os.stat(self._path)
        wanted = 0o060 if device.st_gid in (group, *groups) else 0o006
        return device.st_mode & wanted == wanted

    def _hear(self, client: socket.socket) -> None:
        try:
            message = client.recv(MESSAGE_BYTES)
        except ConnectionResetError:  # it has left a wish unread, and its report may follow
            return
        except OSError:
            message = b""
        pid, earlier = self._clients[client]
        if client is self._borrower and len(message) > 1:
            self._clients[client] = pid, (request := _request_of(message))
            self._partner = str(request.get("partner") or self._partner)[:32]
            return
        if client is self._borrower:
            # It reports an errno or 0 in one byte, unless it was killed.
            was_killed = errno.ECONNRESET if earlier.get("is_alone") else 0
            self._fault = self._fault or (message[0] if message else was_killed)
            self._borrower = None
        elif not earlier and (request := _request_of(message)):
            self._clients[client] = pid, request
            self._take_request(client, request)
            return
        del self._clients[client]
        self._waiters = [waiter for waiter in self._waiters if waiter is not client]
        client.close()

    def _take_request(self, client: socket.socket, request: dict[str, object]) -> None:
        if request.get("closes") and self._fd >= 0 and not self._borrower:
            self._close()
            self._short_lives, self._rests_until = 0, 0.0
        if self._borrower and self._fault:
            _tell(client, errno=self._fault)
        elif self._borrower:
            _tell(client, borrower=self._clients[self._borrower][0])
            self._waiters += [] if request.get("closes") else [client]
            if request.get("wish"):
                _tell(self._borrower, wish=request["wish"])
        elif request.get("closes"):
            _tell(client)
        else:
            self._waiters.append(client)

    def _lend(self, client: socket.socket) -> None:
        is_reopened = self._fd < 0 and self._openings > 0
        try:
            if self._fd < 0:
                self._open()
            names = {"opening": self._opening, "partner": self._partner}
            message = json.dumps({"is_reopened": is_reopened, **names}).encode()
            socket.send_fds(client, [message], [self._fd])
            self._borrower = client
        except OSError as error:
            _tell(client, errno=error.errno)


def _request_of(message: bytes) -> dict[str, object]:
    with contextlib.suppress(ValueError, RecursionError):
        if type(request := json.loads(message)) is dict:
            return request
    return {}


def _tell(client: socket.socket, **fields: object) -> None:
    with contextlib.suppress(OSError):
        client.send(json.dumps(fields).encode())


if __name__ == "__main__" and not os.fork():
    Keeper(sys.argv[1], socket.socket(fileno=0)).run()
