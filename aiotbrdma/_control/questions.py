"""Questions that the two ends of a connection ask each other. docs/protocol.md has the format."""

from __future__ import annotations

import asyncio
import itertools
import json
import logging
from collections.abc import Awaitable, Callable, Mapping
from typing import TYPE_CHECKING, Any, TypeAlias

from aiotbrdma._control.channels import Service
from aiotbrdma._engine.native import Status, pin
from aiotbrdma._engine.receive import Receive
from aiotbrdma._errors import explain, printable
from aiotbrdma._rails.wire import Code, Fields, refusal

if TYPE_CHECKING:
    from aiotbrdma._control.peer import Peer

logger = logging.getLogger("aiotbrdma")

Handler: TypeAlias = Callable[..., Awaitable[Fields | None]]

MAX_QUESTIONS = 256
_MAX_MESSAGE_BYTES = 65536


class Questions:
    """Each is answered by a task of its own. A peer that floods us waits for its own credit."""

    def __init__(self, peer: Peer) -> None:
        self.handlers: dict[str, tuple[Handler, Mapping[str, type]]] = {}
        self._peer, self._channel = peer, peer.channel(Service.QUESTIONS)
        self._channel.is_quiet = True
        self._numbers = itertools.count()
        self._awaited: dict[int, asyncio.Future[Fields]] = {}
        self._answering = 0

    async def _send(self, **message: Any) -> None:
        await self._channel.send(pin(json.dumps(message, default=bytes.hex).encode()))

    async def ask(self, topic: str, fields: Fields) -> Fields:
        number = next(self._numbers)
        await self._peer.scheduler.until(lambda: bool(self._peer.session.native))
        self._awaited[number] = reply = asyncio.get_running_loop().create_future()
        try:
            await self._send(ask=number, topic=topic, fields=fields)
            await asyncio.wait([reply, self._peer.task], return_when=asyncio.FIRST_COMPLETED)
        finally:
            del self._awaited[number]
        match reply.result() if reply.done() else None:
            case {"fields": dict(answer)}:
                return answer
            case {"refusal": code, "reason": reason}:
                raise refusal(code, printable(reason, 1024))
        raise self._peer.session.failure()

    async def listen(self) -> None:
        channel, queue = self._channel, self._peer.session.engine.queue
        await self._peer.scheduler.until(lambda: bool(channel.session.native))
        queue.standing_receives += 1
        try:
            while not channel.session.status:
                try:
                    text = await Receive(channel, channel.messages, _MAX_MESSAGE_BYTES).run()
                    question = self._take(json.loads(text))
                except (ValueError, RecursionError):
                    channel.session.abort(Status.PEER_FAULTY)
                    return
                if question and self._answering >= MAX_QUESTIONS:
                    await self._refuse(question[0], Code.TROUBLE, "too many questions are open")
                elif question:
                    self._answering += 1
                    self._peer.spawn(self._answer(*question), "answer to the peer")
        finally:
            queue.standing_receives -= 1

    def _take(self, message: Any) -> tuple[int, str, Fields | None] | None:
        """Returns it if it is a question. Raises ValueError if it is malformed."""
        match message:
            case {"ask": int(number), "topic": str(topic), "fields": dict(fields)}:
                if topic not in self.handlers:
                    return number, topic, None
                kinds = self.handlers[topic][1]
                return number, topic, {n: _checked(fields.get(n), kinds[n]) for n in kinds}
            case {"answer": int(number), "fields": dict()} | {
                "answer": int(number),
                "refusal": str(),
                "reason": str(),
            }:
                if (reply := self._awaited.get(number)) and not reply.done():
                    reply.set_result(message)
                return None
        raise ValueError("neither a question nor an answer")

    async def _answer(self, number: int, topic: str, fields: Fields | None) -> None:
        try:
            if fields is not None:
                await self._send(
                    answer=number, fields=await self.handlers[topic][0](**fields) or {}
                )
            else:
                await self._refuse(number, Code.UNKNOWN_TOPIC, "the peer does not offer this")
        except OSError as error:
            await self._refuse(number, Code.TROUBLE, explain(error))
        except Exception as error:
            logger.exception("failed to answer %r from %r", topic, self._peer.name)
            await self._refuse(number, Code.TROUBLE, f"the peer's aiotbrdma failed: {error!r}")
        finally:
            self._answering -= 1

    async def _refuse(self, number: int, code: Code, reason: str) -> None:
        await self._send(answer=number, refusal=code, reason=reason[:1024])


def _checked(value: object, kind: type) -> object:
    """Bytes travel in hex."""
    if not isinstance(value, str if kind is bytes else kind):
        raise ValueError("a field is missing, or of the wrong type")
    return bytes.fromhex(str(value)) if kind is bytes else value
