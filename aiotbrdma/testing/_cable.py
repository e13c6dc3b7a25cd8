"""A TCP relay that stands in for a cable. On threads, so it works while the loop is busy."""

import contextlib
import math
import socket
import threading
import time
from typing import Literal, Self

from aiotbrdma._rails import url as rail_url

_Direction = Literal["to_server", "to_client"]
_CHUNK_BYTES = 256 << 10
_SLOW_CHUNK_SECONDS = 0.002


class Cable:
    """Relays from `url` to the tcp:// listener at `server_url`."""

    def __init__(self, server_url: str) -> None:
        server = rail_url.parse(server_url)
        if server.kind != "tcp":
            raise ValueError(f"a cable leads to a tcp:// URL, not to {server_url}")
        self._server_address = (server.place, server.port)
        self._entrance = socket.create_server(("127.0.0.1", 0))
        self.url = str(server.at(*self._entrance.getsockname()))
        self._changed = threading.Condition()
        self._sockets: set[socket.socket] = set()
        self._is_cut = False
        self._bytes_until_cut: float = math.inf
        self._silent: set[_Direction] = set()
        self._rate = 0.0
        self._threads = [threading.Thread(target=self._accept, daemon=True)]
        self._threads[0].start()

    def cut(self, after_bytes: int = 0) -> None:
        """Resets the rail at both ends, loses what was on its way, and refuses redials.

        With `after_bytes`, that happens once so many more bytes have passed, both ways together.
        """
        if after_bytes < 0:
            raise ValueError(f"after_bytes cannot be negative: {after_bytes}")
        with self._changed:
            self._bytes_until_cut = after_bytes or math.inf
            if after_bytes:
                return
            self._is_cut = True
            for sock in self._sockets:
                _shut(sock)
            self._sockets.clear()
            self._changed.notify_all()

    def silence(self, direction: _Direction | None = None) -> None:
        """Lets nothing through, in one direction or both. What is held back arrives on `mend`."""
        if direction not in (None, "to_server", "to_client"):
            raise ValueError(f"direction is 'to_server' or 'to_client', not {direction!r}")
        with self._changed:
            self._silent |= {direction} if direction else {"to_server", "to_client"}

    def slow(self, bytes_per_second: float) -> None:
        if not bytes_per_second > 0:
            raise ValueError("the rate must be positive; to stop all traffic, use silence()")
        self._rate = bytes_per_second

    def mend(self) -> None:
        """Undoes `cut`, `silence` and `slow`."""
        with self._changed:
            self._is_cut, self._silent, self._rate = False, set(), 0.0
            self._bytes_until_cut = math.inf
            self._changed.notify_all()

    def alter(self, data: bytes, direction: _Direction) -> bytes:
        """Returns what is relayed in the place of `data`. Override it to record or do damage."""
        return data

    def close(self) -> None:
        _shut(self._entrance)
        self._threads[0].join()
        self._entrance.close()
        self.cut()
        for thread in self._threads:
            thread.join()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _accept(self) -> None:
        with contextlib.suppress(OSError):
            while True:
                client = self._entrance.accept()[0]
                thread = threading.Thread(target=self._relay, args=(client,), daemon=True)
                self._threads[1:] = [old for old in self._threads[1:] if old.is_alive()] + [thread]
                thread.start()

    def _relay(self, client: socket.socket) -> None:
        with (
            contextlib.suppress(OSError),
            client,
            socket.create_connection(self._server_address, timeout=5) as server,
        ):
            server.settimeout(None)
            with self._changed:
                if self._is_cut:
                    return
                self._sockets |= {client, server}
            back = threading.Thread(
                target=self._pump, args=(server, client, "to_client"), daemon=True
            )
            back.start()
            self._pump(client, server, "to_server")
            back.join()
            with self._changed:
                self._sockets -= {client, server}

    def _pump(self, source: socket.socket, sink: socket.socket, direction: _Direction) -> None:
        due = 0.0
        with contextlib.suppress(OSError):
            sink.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            while True:
                slow_chunk = int(self._rate * _SLOW_CHUNK_SECONDS) + 256
                data = source.recv(min(slow_chunk, _CHUNK_BYTES) if self._rate else _CHUNK_BYTES)
                with self._changed:
                    self._changed.wait_for(
                        lambda: self._passes(direction) or source not in self._sockets
                    )
                    data = data[: int(min(len(data), self._bytes_until_cut))]
                    self._bytes_until_cut -= len(data)
                    is_due = not self._bytes_until_cut
                if not data:
                    break
                if rate := self._rate:
                    due = max(due, time.monotonic() - _SLOW_CHUNK_SECONDS) + len(data) / rate
                    time.sleep(min(max(due - time.monotonic(), 0), 0.25))
                sink.sendall(self.alter(data, direction))
                if is_due:
                    with self._changed:
                        if not self._bytes_until_cut:  # it was not mended meanwhile
                            self.cut()
                    break
        _shut(sink)

    def _passes(self, direction: _Direction) -> bool:
        """Whether bytes pass now. Once a cut is due, all wait for the pump that makes it."""
        return direction not in self._silent and self._bytes_until_cut > 0


def _shut(sock: socket.socket) -> None:
    with contextlib.suppress(OSError):
        sock.shutdown(socket.SHUT_RDWR)
