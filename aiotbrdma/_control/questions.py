"""Questions that the two ends of a connection ask each other, to set up further rails."""

import asyncio
import itertools
import json
from collections.abc import Awaitable, Callable
from typing import Any

from aiotbrdma._api.receive_queue import ReceiveQueue
from aiotbrdma._engine.channel import EngineChannel
from aiotbrdma._engine.native import RECEIVE, Status, pin
from aiotbrdma._engine.session import Session
from aiotbrdma._errors import RdmaError, explain, printable
from aiotbrdma._rails.wire import Fields

_CHANNEL = 65534
_MAX_MESSAGE_BYTES = 65536


class Control:
    """Answers one question at a time, so a peer that floods us waits for its own credit."""

    def __init__(
        self, session: Session, answer: Callable[[str, Fields], Awaitable[Fields]]
    ) -> None:
        self._session = session
        self._channel = EngineChannel(session, _CHANNEL)
        self._answer = answer
        self._numbers = itertools.count()
        self._awaited: dict[int, asyncio.Future[Fields]] = {}

    async def _send(self, **message: Any) -> None:
        await self._channel.post_send(pin(json.dumps(message).encode()))

    async def ask(self, topic: str, **fields: Any) -> Fields:
        """Waits as long as the connection lives. The peer's objection is a ConnectionError."""
        number = next(self._numbers)
        self._awaited[number] = reply = asyncio.get_running_loop().create_future()
        try:
            await self._send(ask=number, topic=topic, fields=fields)
            message = await reply
        finally:
            del self._awaited[number]
        if not isinstance(message.get("fields"), dict):
            raise ConnectionError(printable(message.get("error"), 1024))
        return dict(message["fields"])

    async def serve(self) -> None:
        inbox = ReceiveQueue(self._channel, RECEIVE)
        self._session.engine.standing_receives += 1
        try:
            while True:
                await self._take(json.loads(await inbox.receive(_MAX_MESSAGE_BYTES)))
        except RdmaError:
            pass  # the connection has ended
        except (ValueError, TypeError, LookupError, AttributeError, RecursionError):
            self._session.abort(Status.PEER_FAULTY)
        finally:
            self._session.engine.standing_receives -= 1

    async def _take(self, message: Fields) -> None:
        if "ask" not in message:
            reply = self._awaited.get(message["answer"])
            if reply and not reply.done():
                reply.set_result(message)
            return
        try:
            outcome = {"fields": await self._answer(message["topic"], message["fields"])}
        except OSError as error:
            await self._send(answer=message["ask"], error=explain(error))
        else:
            await self._send(answer=message["ask"], **outcome)
