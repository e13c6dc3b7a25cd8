"""A channel of a connection: messages, notifications, and finding the peer's regions."""

import asyncio
import functools
import math
import operator
import struct
from collections.abc import Callable, Coroutine, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Generic, Self, TypeVar

import numpy as np

from aiotbrdma._api import buffers, tokens
from aiotbrdma._api.buffers import Buffer, Message
from aiotbrdma._api.devices import DeviceBytes, Scatter, Upload, is_on_device
from aiotbrdma._api.flushing import Flush
from aiotbrdma._api.indexing import Strided
from aiotbrdma._api.region import Region, Registry
from aiotbrdma._api.remote import Pending, RemoteRegion
from aiotbrdma._api.remote_dict import RemoteDict
from aiotbrdma._api.staging import Local, Staging, local_of, needs_staging, runs_of, spans_of
from aiotbrdma._control.channels import Service
from aiotbrdma._control.peer import Peer
from aiotbrdma._engine.native import READ, SEND, SKIPPED_ROW, Status, pin
from aiotbrdma._engine.operation import Operation, Owner
from aiotbrdma._engine.receive import Receive
from aiotbrdma._errors import AccessError, ConnectionClosedError, releasing_frames

_NOTIFICATION = struct.Struct("<4Q")
_FIRST_LOOKUP_PAUSE = 0.001
_LONGEST_LOOKUP_PAUSE = 0.05

if TYPE_CHECKING:
    import typing_extensions

    # The blocking API has a Region of its own.
    _Region = typing_extensions.TypeVar("_Region", default=Region)
else:
    _Region = TypeVar("_Region")


@dataclass(frozen=True, slots=True)
class Notification(Generic[_Region]):
    """A write that carried `imm` has landed, all of it."""

    imm: int
    region: _Region
    offset: int | None
    """In bytes. None for a view that is not contiguous, and for a dict."""
    nbytes: int


class Messenger:
    """Makes a channel's sends and receives. The async and the blocking API wait for the same."""

    def __init__(self, peer: Peer, number: int, registry: Registry) -> None:
        self.channel, self.registry = peer.channel(Service.USER, number), registry
        self._siblings = peer.channels
        self.channel.give_to_program()

    def flush(self, owner: Owner) -> Flush:
        """Channel 0 is the connection."""
        channel = self.channel
        return Flush([channel] if channel.number else self._siblings.of_program(), owner)

    def send(self, buffer: Message, flags: int = 0) -> Operation:
        if type(buffer) is bytes or type(buffer) is bytearray:
            return self.channel.send(pin(buffer), flags)
        if isinstance(buffer, list | tuple) and type(buffer) is not buffers.Elements:
            return self._send_parts(_sources(buffer), flags)
        if type(buffer) is not np.ndarray and is_on_device(buffer):
            return self._send_parts([DeviceBytes.of(buffer, to_store=False)], flags)
        array = buffers.elements_of(buffer).array
        if array.flags.c_contiguous:
            return self.channel.send(pin(array), flags)
        return self._send_parts([Strided.of(array, to_store=False)], flags)

    def _send_parts(self, parts: Sequence[Local], flags: int) -> Operation:
        if not needs_staging(parts):
            return self.channel.send_runs(runs_of(parts), flags)
        staging = Staging(spans_of(parts), to_store=False)
        runs = staging.runs._replace(owners=(staging.runs, staging))
        post = functools.partial(self.channel.send_runs, runs, flags, pace=staging.pace.native)
        return staging.post(self.channel, post, is_message=True)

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
        channel = self.channel
        if type(buffer) is not np.ndarray and is_on_device(buffer):
            upload = Upload(buffer)
            return Receive(
                channel, channel.messages, len(upload.array), upload.array, upload=upload
            )
        target = buffers.elements_of(buffer).array
        buffers.check_writable(target)
        if target.flags.c_contiguous:
            return Receive(channel, channel.messages, target.nbytes, buffers.bytes_of(target))
        if not needs_staging([strided := Strided.of(target, to_store=True)]):
            return Receive(channel, channel.messages, target.nbytes, strided, is_strided=True)
        scatter = Scatter(strided)
        return Receive(channel, channel.messages, target.nbytes, scatter.array, upload=scatter)

    def notification(self, wrap: Callable[[Region], Any] = lambda region: region) -> Receive:
        def convert(body: bytearray) -> Notification[Any]:
            imm, key, offset, nbytes = _NOTIFICATION.unpack(body)
            offset = None if offset == SKIPPED_ROW else offset
            return Notification(imm, wrap(self.registry.find(key)), offset, nbytes)

        return Receive(
            self.channel, self.channel.notifications, _NOTIFICATION.size, convert=convert
        )


@releasing_frames
def _sources(parts: Sequence[Buffer]) -> list[Local]:
    return [local_of(part, to_store=False) for part in parts]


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

    def attach(self, token: bytes | bytearray | memoryview) -> RemoteRegion:
        """The peer's region with this token. The peer checks it at the first operation."""
        if isinstance(token, str):
            raise TypeError("a token is bytes; to find a region by its name, use `region`")
        descriptor = tokens.decode(bytes(memoryview(token)))
        if descriptor.contents:
            raise TypeError(f"{descriptor.name!r} is a dict of tensors; use `region_dict` for it")
        return RemoteRegion(self._channel, descriptor)

    def send(self, buffer: Message) -> Pending[None]:
        """Sends one message. Done when the peer holds all of it.

        A list or tuple of buffers goes as one message, and large ones are not copied together.
        If cancelled, the message arrives whole or not at all.
        """
        if type(buffer) is bytes or type(buffer) is bytearray:
            channel = self._channel  # as the messenger would, but for the cost of two calls
            return channel.queues.current.post(  # type: ignore[return-value]
                channel, SEND, pin(buffer), len(buffer)
            )
        return self._messenger.send(buffer)  # type: ignore[return-value]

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

    def flush(self) -> Coroutine[Any, Any, None]:
        """Waits for all that was posted here, or for a connection on any of its channels.

        It then raises the first failure that no one has looked at, of this task or of one that has
        ended. Cancelling it cancels the operations that this task has posted.
        """
        engine = self._channel.session.engine
        engine.check_caller()
        return self._messenger.flush(asyncio.current_task(engine.loop))

    def __repr__(self) -> str:
        return f"<Channel {self._channel.number} to {self.peer!r}>"
