"""The library's own calls, whose requests and replies are JSON objects."""

import json
import logging
from collections.abc import Awaitable, Callable, Mapping
from typing import TypeAlias

from aiotbrdma._control.calls import SMALL_BYTES, Calls, Failure
from aiotbrdma._engine.channel import EngineChannel
from aiotbrdma._engine.native import Status
from aiotbrdma._errors import explain
from aiotbrdma._rails.wire import Code, Fields, parse_fields, refusal

logger = logging.getLogger("aiotbrdma")

Handler: TypeAlias = Callable[..., Awaitable[Fields | None]]


class Questions(Calls):
    most_bytes = 64 * SMALL_BYTES
    # A rail or a queue pair that is half set up would be left behind.
    cancels_handlers = False

    def __init__(self, channel: EngineChannel) -> None:
        super().__init__(channel)
        self.handlers: dict[str, tuple[Handler, Mapping[str, type]]] = {}

    async def ask(self, topic: str, fields: Fields) -> Fields:
        try:
            return self._decode(await self.call(topic.encode(), _encode(fields)), {})
        except Failure as failure:
            raise refusal(failure.code, failure.reason) from None

    async def answer(self, name: str, request: bytearray) -> bytes:
        if name not in self.handlers:
            raise Failure(Code.UNKNOWN_TOPIC, "the peer does not offer this")
        handler, kinds = self.handlers[name]
        fields = self._decode(request, kinds)
        try:
            return _encode(await handler(**{field: fields[field] for field in kinds}) or {})
        except OSError as error:
            raise Failure(Code.TROUBLE, explain(error)) from None
        except Exception as error:
            logger.exception("failed to answer %r from %r", name, self.session.peer)
            raise Failure(Code.TROUBLE, f"the peer's aiotbrdma failed: {error!r}") from None

    def _decode(self, text: bytearray, kinds: Mapping[str, type]) -> Fields:
        """Returns an object that has these fields. Anything else ends the connection."""
        try:
            if len(text) > SMALL_BYTES or (fields := parse_fields(text)) is None:
                raise ValueError("no object, or too long a one")
            return fields | {name: _checked(fields.get(name), kinds[name]) for name in kinds}
        except ValueError:
            self.session.abort(Status.PEER_FAULTY)
            raise self.session.failure() from None


def _encode(fields: Fields) -> bytes:
    return json.dumps(fields, default=bytes.hex).encode()


def _checked(value: object, kind: type) -> object:
    """Returns a field's value if it has this type. Bytes travel in hex."""
    if not isinstance(value, str if kind is bytes else kind):
        raise ValueError("a field is missing, or of the wrong type")
    return bytes.fromhex(str(value)) if kind is bytes else value
