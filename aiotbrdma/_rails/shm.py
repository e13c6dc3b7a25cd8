"""shm:// rails. The name is an abstract Unix socket, so nothing is left behind by a crash."""

import os
import re
import socket
import struct

from aiotbrdma._engine.native import SHM_BYTES, Handle, memory_file
from aiotbrdma._engine.rails import RailMaker
from aiotbrdma._errors import AuthenticationError
from aiotbrdma._rails import sockets
from aiotbrdma._rails.rail import DialAttempt
from aiotbrdma._rails.url import RailUrl
from aiotbrdma._rails.wire import Acceptor, AcceptorOwner, Wire


def _address(url: RailUrl) -> str:
    return f"\0aiotbrdma/{os.geteuid()}/{url.place}"


class _ShmWire(sockets.SocketWire):
    """A Unix socket, whose first message from the dialler carries the memory's descriptor."""

    is_local = True

    def __init__(self, sock: socket.socket, url: RailUrl, *, dialler: bool) -> None:
        super().__init__(sock, url)
        self._dialler = dialler
        self._memory_fd = -1
        self._peer_pid, self.peer_uid = sockets.peer_of(sock)

    def send(self, data: bytes) -> None:
        if self._dialler and self._memory_fd < 0:
            self._memory_fd = memory_file("aiotbrdma", SHM_BYTES)
            socket.send_fds(self.socket, [data], [self._memory_fd])
        else:
            super().send(data)

    def receive_some(self, nbytes: int) -> bytes:
        if self._memory_fd >= 0:
            return super().receive_some(nbytes)
        data, extras, _, _ = self.socket.recvmsg(
            nbytes, socket.CMSG_LEN(4), socket.MSG_CMSG_CLOEXEC
        )
        for level, kind, payload in extras:
            if (level, kind, len(payload)) == (socket.SOL_SOCKET, socket.SCM_RIGHTS, 4):
                (self._memory_fd,) = struct.unpack("i", payload)
        return data

    def describe(self, maker: RailMaker) -> str:
        """Returns the engine's pid and then ours, which the socket names, if the two differ."""
        return "" if maker.pid is None else f"{maker.pid} {os.getpid()}"

    def learn(self, description: str) -> None:
        if pids := re.fullmatch(r"([0-9]{1,9}) ([0-9]{1,9})", description):
            # In another namespace of processes the number would name a stranger.
            self._peer_pid = int(pids[1]) if int(pids[2]) == self._peer_pid else 0
        else:
            super().learn(description)

    def make_rail(self, maker: RailMaker) -> Handle:
        self.detail = (
            "one copy (process_vm_readv)"
            if maker.can_pull_from(self._peer_pid)
            else "two copies (shared ring): the kernel refuses process_vm_readv"
        )
        return maker.shm(
            self.socket.fileno(), self._memory_fd, dialler=self._dialler, peer_pid=self._peer_pid
        )

    def close(self) -> None:
        super().close()
        if self._memory_fd >= 0:
            os.close(self._memory_fd)
            self._memory_fd = -1


async def dial(attempt: DialAttempt) -> Wire:
    url = attempt.rail.url
    with sockets.closed_on_error(sockets.new(socket.AF_UNIX)) as sock:
        await sockets.connect(sock, _address(url))
        wire = _ShmWire(sock, url, dialler=True)
        if wire.peer_uid != os.geteuid():
            raise AuthenticationError(f"user {wire.peer_uid} holds this name; use another")
    return wire


async def listen(url: RailUrl, owner: AcceptorOwner) -> Acceptor:
    def make_wire(accepted: socket.socket) -> Wire:
        wire = _ShmWire(accepted, url, dialler=False)
        if wire.peer_uid != os.geteuid():
            raise PermissionError
        return wire

    with sockets.closed_on_error(sockets.new(socket.AF_UNIX)) as sock:
        sock.bind(_address(url))
        return sockets.SocketAcceptor(sock, url, owner, make_wire)
