"""A channel: messages, notifications, and finding the peer's regions."""

import asyncio
import operator
import struct
from dataclasses import dataclass

from aiotbrdma._api import tokens
from aiotbrdma._api.buffers import Buffer, check_writable, elements_of, in_c_order
from aiotbrdma._api.receive_queue import ReceiveQueue
from aiotbrdma._api.region import Region, Registry
from aiotbrdma._api.remote import RemoteRegion
from aiotbrdma._engine.channel import EngineChannel
from aiotbrdma._engine.native import READ, RECEIVE, RECEIVE_NOTIFICATION, SKIPPED_ROW, pin
from aiotbrdma._errors import AccessError

_NOTIFICATION = struct.Struct("<4Q")
_FIRST_LOOKUP_PAUSE = 0.001
_LONGEST_LOOKUP_PAUSE = 0.05


@dataclass(frozen=True, slots=True)
class Notification:
    """A write that carried `imm` has landed, all of it."""

    imm: int
    region: Region
    offset: int | None
    """In bytes. None for picked rows."""
    nbytes: int


class Channel:
    """An ordered channel of a connection. `Connection.channel` returns it."""

    def __init__(self, channel: EngineChannel, lookups: EngineChannel, registry: Registry) -> None:
        self._channel = channel
        self._lookups = lookups
        self._registry = registry
        self._messages = ReceiveQueue(channel, RECEIVE)
        self._notifications = ReceiveQueue(channel, RECEIVE_NOTIFICATION)

    @property
    def peer(self) -> str:
        """The name of the peer's endpoint."""
        return self._channel.session.peer

    async def region(self, name: str, timeout: float | None = 0) -> RemoteRegion:
        """The peer's region of this name. Waits up to `timeout` seconds for it to be registered."""
        key = tokens.lookup_key(name)
        clock = asyncio.get_running_loop().time
        deadline = clock() + (float("inf") if timeout is None else timeout)
        pause = _FIRST_LOOKUP_PAUSE
        while True:
            try:
                return self.attach(await self._read_token(key))
            except AccessError:
                if not clock() < deadline:
                    raise AccessError(
                        f"peer {self.peer!r} has no region named {name!r} for this connection; "
                        "check the name, or pass a timeout to wait for it"
                    ) from None
            await asyncio.sleep(min(pause, deadline - clock()))
            pause = min(2 * pause, _LONGEST_LOOKUP_PAUSE)

    async def _read_token(self, key: int) -> bytes:
        length = tokens.LOOKUP_BYTES
        for _ in range(2):
            token = bytearray(length)
            await self._lookups.post(READ, pin(token), length, key, 0, 0, None, None)
            length = tokens.token_length(bytes(token))
            if length <= len(token):
                break
        return bytes(token[:length])

    def attach(self, token: bytes) -> RemoteRegion:
        """The peer's region with this token. The peer checks it at the first operation."""
        return RemoteRegion(self._channel, tokens.decode(bytes(memoryview(token))))

    def send(self, buffer: Buffer) -> asyncio.Future[None]:
        """Sends one message. Done when the peer holds all of it.

        If cancelled, the message arrives whole or not at all.
        """
        kind = type(buffer)
        is_plain = kind is bytes or kind is bytearray
        return self._channel.post_send(
            pin(buffer if is_plain else in_c_order(elements_of(buffer).array))
        )

    async def recv(self, max_size: int = 2**30) -> bytearray:
        """The next message. Cancelling loses nothing, and neither does one that is too large."""
        if operator.index(max_size) < 0:
            raise ValueError(f"max_size cannot be negative: {max_size}")
        return await self._messages.receive(max_size)

    async def recv_into(self, buffer: Buffer) -> int:
        """Like `recv`, but stores the message at the start of `buffer`, and returns its size."""
        target = elements_of(buffer).array
        check_writable(target)
        return await self._messages.receive_into(target)

    async def notification(self) -> Notification:
        """The next write that carried `imm`. Cancelling loses nothing."""
        body = await self._notifications.receive(_NOTIFICATION.size)
        imm, key, offset, nbytes = _NOTIFICATION.unpack(body)
        region = self._registry.find(key)
        return Notification(imm, region, None if offset == SKIPPED_ROW else offset, nbytes)

    async def flush(self) -> None:
        """Waits for all that was posted here, and raises the first failure that no one awaited."""
        await self._channel.flush()

    def __repr__(self) -> str:
        return f"<Channel {self._channel.number} to {self.peer!r}>"
