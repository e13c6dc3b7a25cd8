"""A channel of a connection: messages, notifications, and finding the peer's regions."""

import asyncio
import functools
import math
import operator
import struct
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from aiotbrdma._api import buffers, tokens
from aiotbrdma._api.buffers import Array, Buffer
from aiotbrdma._api.region import Region, Registry
from aiotbrdma._api.remote import RemoteRegion
from aiotbrdma._api.remote_dict import RemoteDict
from aiotbrdma._control.channels import Service
from aiotbrdma._control.peer import Peer
from aiotbrdma._engine.native import INTO_A_FILE, READ, SEND, SKIPPED_ROW, Status, pin
from aiotbrdma._engine.operation import Operation
from aiotbrdma._engine.receive import Receive
from aiotbrdma._engine.runs import Runs, runs_of
from aiotbrdma._errors import AccessError, ConnectionClosedError, releasing_frames

_NOTIFICATION = struct.Struct("<4Q")
_FIRST_LOOKUP_PAUSE = 0.001
_LONGEST_LOOKUP_PAUSE = 0.05


@dataclass(frozen=True, slots=True)
class Notification:
    """A write that carried `imm` has landed, all of it."""

    imm: int
    region: Region
    offset: int | None
    """In bytes. None for a view that is not contiguous, and for a dict."""
    nbytes: int


class Messenger:
    """Makes a channel's sends and receives. The async and the blocking API wait for the same."""

    def __init__(self, peer: Peer, number: int, registry: Registry) -> None:
        self.channel, self.registry = peer.channel(Service.USER, number), registry

    def send(self, buffer: Buffer, flags: int = 0) -> Operation:
        if isinstance(buffer, list | tuple) and type(buffer) is not buffers.Elements:
            return self.channel.send_runs(_gathered(buffer), flags)
        is_plain = type(buffer) is bytes or type(buffer) is bytearray
        return self.channel.send(pin(buffer) if is_plain else buffers.pin_source(buffer), flags)

    def has_closed_in_order(self) -> bool:
        """After a receive has raised ConnectionClosedError."""
        session = self.channel.session
        return not session.has_ended() or session.status == Status.CLOSED

    def recv(self, max_size: int) -> Receive:
        if operator.index(max_size) < 0:
            raise ValueError(f"max_size cannot be negative: {max_size}")
        return Receive(self.channel, self.channel.messages, max_size)

    @releasing_frames
    def recv_into(self, buffer: Buffer) -> Receive:
        channel, target = self.channel, buffers.elements_of(buffer).array
        buffers.check_writable(target)
        if target.flags.c_contiguous:
            flags = INTO_A_FILE * buffers.maps_a_file(target)
            return Receive(
                channel, channel.messages, target.nbytes, buffers.bytes_of(target), flags
            )
        staged = np.empty(target.nbytes, buffers.BYTE)
        scatter = functools.partial(_store_prefix, target, staged)
        return Receive(channel, channel.messages, target.nbytes, staged, convert=scatter)

    def notification(self, wrap: Callable[[Region], Any] = lambda region: region) -> Receive:
        def convert(body: bytearray) -> Notification:
            imm, key, offset, nbytes = _NOTIFICATION.unpack(body)
            offset = None if offset == SKIPPED_ROW else offset
            return Notification(imm, wrap(self.registry.find(key)), offset, nbytes)

        return Receive(
            self.channel, self.channel.notifications, _NOTIFICATION.size, convert=convert
        )


@releasing_frames
def _gathered(parts: Sequence[Buffer]) -> Runs:
    return runs_of([buffers.in_c_order(buffers.elements_of(part).array) for part in parts])


def _store_prefix(target: Array, data: Array, nbytes: int) -> int:
    """Into the first bytes of `target`, counted in C order."""
    staged = target.copy(order="C")
    buffers.bytes_of(staged)[:nbytes] = data[:nbytes]
    target[...] = staged
    return nbytes


class Channel:
    """An order of operations within a connection. `Connection.channel` returns it."""

    def __init__(self, peer: Peer, number: int, registry: Registry) -> None:
        self._messenger = Messenger(peer, number, registry)
        self._peer, self._channel = peer, self._messenger.channel

    @property
    def peer(self) -> str:
        """The name of the peer's endpoint."""
        return self._peer.name

    async def region(self, name: str, timeout: float | None = 0) -> RemoteRegion:
        """The peer's region of this name. Waits up to `timeout` seconds for it to be registered."""
        return self.attach(await self._look_up(name, timeout))

    async def region_dict(self, name: str, timeout: float | None = 0) -> RemoteDict:
        """The tensors that the peer has exposed under this name with `register_dict`."""
        whole = tokens.decode(await self._look_up(name, timeout))
        if not whole.contents:
            raise TypeError(f"{name!r} is one region and no dict; use `region` for it")
        index = await self._fetch(*whole.contents)
        return RemoteDict(self._channel, whole, tokens.decode_index(index, math.prod(whole.shape)))

    async def _look_up(self, name: str, timeout: float | None) -> bytes:
        key = tokens.lookup_key(name)
        clock = asyncio.get_running_loop().time
        deadline = clock() + (float("inf") if timeout is None else timeout)
        pause = _FIRST_LOOKUP_PAUSE
        while True:
            try:
                return await self._read_token(key)
            except AccessError:
                if not clock() < deadline:
                    raise AccessError(
                        f"peer {self.peer!r} has no region named {name!r} for this connection; "
                        "check the name, or pass a timeout to wait for it"
                    ) from None
            await asyncio.sleep(min(pause, deadline - clock()))
            pause = min(2 * pause, _LONGEST_LOOKUP_PAUSE)

    async def _read_token(self, key: int) -> bytes:
        token = await self._fetch(key, tokens.LOOKUP_BYTES)
        length = tokens.token_length(token)
        return token[:length] if length <= len(token) else await self._fetch(key, length)

    async def _fetch(self, key: int, nbytes: int) -> bytes:
        data, lookups = bytearray(nbytes), self._peer.channel(Service.LOOKUPS)
        await lookups.queues.current.post(lookups, READ, pin(data), nbytes, key)
        return bytes(data)

    def attach(self, token: bytes) -> RemoteRegion:
        """The peer's region with this token. The peer checks it at the first operation."""
        if isinstance(token, str):
            raise TypeError("a token is bytes; to find a region by its name, use `region`")
        descriptor = tokens.decode(bytes(memoryview(token)))
        if descriptor.contents:
            raise TypeError(f"{descriptor.name!r} is a dict of tensors; use `region_dict` for it")
        return RemoteRegion(self._channel, descriptor)

    def send(self, buffer: Buffer) -> asyncio.Future[None]:
        """Sends one message. Done when the peer holds all of it.

        A list or tuple of buffers goes as one message, and large ones are not copied together.
        If cancelled, the message arrives whole or not at all.
        """
        if type(buffer) is bytes or type(buffer) is bytearray:
            channel = self._channel  # as the messenger would, but for the cost of two calls
            return channel.queues.current.post(channel, SEND, pin(buffer), len(buffer))
        return self._messenger.send(buffer)

    async def recv(self, max_size: int = 2**30) -> bytearray:
        """The next message. Cancelling loses nothing, and neither does one that is too large."""
        channel = self._channel
        if (message := channel.queues.current.take_message(channel, max_size)) is not None:
            return message
        received: bytearray = await self._messenger.recv(max_size).run()
        return received

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> bytearray:
        """The next message. An orderly close ends the loop, and any other end raises."""
        try:
            return await self.recv()
        except ConnectionClosedError:
            if not self._messenger.has_closed_in_order():
                raise
        raise StopAsyncIteration

    async def recv_into(self, buffer: Buffer) -> int:
        """Like `recv`, but stores the message at the start of `buffer`, and returns its size."""
        size: int = await self._messenger.recv_into(buffer).run()
        return size

    async def notification(self) -> Notification:
        """The next write that carried `imm`. Cancelling loses nothing."""
        notice: Notification = await self._messenger.notification().run()
        return notice

    async def flush(self) -> None:
        """Waits for all that was posted here, and raises the first failure that no one awaited."""
        await self._channel.flush()

    def __repr__(self) -> str:
        return f"<Channel {self._channel.number} to {self.peer!r}>"


def messenger_of(channel: Channel) -> Messenger:
    return channel._messenger


def peer_of(channel: Channel) -> Peer:
    return channel._peer
