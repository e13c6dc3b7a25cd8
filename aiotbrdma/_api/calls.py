"""The program's calls: `Endpoint.handle` and `Connection.call`."""

import inspect
import logging
from collections.abc import Awaitable, Callable, Mapping, Sequence
from typing import Any

from aiotbrdma._api.buffers import Buffer, elements_of, in_c_order
from aiotbrdma._api.indexing import Strided
from aiotbrdma._api.staging import needs_staging, runs_of
from aiotbrdma._control.calls import MOST_NAME_BYTES, Body, Calls, Failure
from aiotbrdma._engine.channel import EngineChannel
from aiotbrdma._engine.runs import Runs
from aiotbrdma._errors import CallError, ConnectionClosedError, PeerLostError, releasing_frames

logger = logging.getLogger("aiotbrdma")


def log_failure(subject: str, error: Exception) -> None:
    """Logs a handler's exception. Clients come and go, so their loss needs no traceback."""
    if isinstance(error, ConnectionClosedError | PeerLostError):
        logger.warning("the handler for %s has ended: %s", subject, error)
    else:
        logger.error("the handler for %s failed", subject, exc_info=error)


def encode_name(name: str) -> bytes:
    if not isinstance(name, str):
        raise TypeError(f"a call's name is a str, not {type(name).__name__}")
    if len(encoded := name.encode()) > MOST_NAME_BYTES:
        raise ValueError(f"a call's name has at most {MOST_NAME_BYTES} bytes")
    return encoded


@releasing_frames
def _gathered(parts: Sequence[Buffer]) -> Runs:
    """Joins buffers on the host. Where `send` would stage them, it copies the strided ones."""
    arrays = [elements_of(part).array for part in parts]
    sources = [a if a.flags.c_contiguous else Strided.of(a, to_store=False) for a in arrays]
    return runs_of(list(map(in_c_order, arrays)) if needs_staging(sources) else sources)


class ProgramCalls(Calls):
    most_bytes = 4 << 30
    cancels_handlers = True

    def __init__(
        self,
        channel: EngineChannel,
        handlers: Mapping[str, Callable[[Any, bytearray], Awaitable[Body]]],
        find_connection: Callable[[], object],
    ) -> None:
        super().__init__(channel)
        self._handlers, self._find_connection = handlers, find_connection
        # It is kept, so that all calls of a connection see one object.
        self._connection: object = None

    def gather(self, body: Body, tail: bytes) -> Runs:
        return _gathered([*body, tail] if isinstance(body, list | tuple) else [body, tail])

    async def answer(self, name: str, request: bytearray) -> Body:
        if self._connection is None:
            self._connection = self._find_connection()
            if self.inbox:
                self.inbox.expect_traffic()
        if not (handler := self._handlers.get(name)):
            known = ", ".join(map(repr, sorted(self._handlers))) or "nothing"
            raise Failure("unknown", f"it has no handler of that name, and handles {known}")
        try:
            if not inspect.isawaitable(work := handler(self._connection, request)):
                raise TypeError("a handler must be an `async def`; aiotbrdma.sync takes plain ones")
            reply = await work
        except CallError as error:
            raise Failure("refused", str(error)) from None
        except Exception as error:
            log_failure(f"{name!r} from {self.session.peer!r}", error)
            raise Failure("failed", f"{type(error).__name__}: {error}") from None
        return b"" if reply is None else reply
