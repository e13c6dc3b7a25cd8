"""The host that has the secret."""

import asyncio
import contextlib
import secrets
import socket
from collections.abc import Callable

from aiotbrdma._control.secret import Secret, note_as_shared
from aiotbrdma._errors import AuthenticationError
from aiotbrdma._pairing import exchange, meeting
from aiotbrdma._rails.wire import Wire

SECONDS, MOST_WRONG_CODES = 600, 3


async def offer(on_ready: Callable[[str], object], say: Callable[[str], object]) -> None:
    """`on_ready` gets the code. Raises AuthenticationError after too many wrong ones."""
    if len(secret := Secret(None).value()) > exchange.MAX_SECRET_BYTES:
        raise ValueError(
            f"pairing passes a secret of up to {exchange.MAX_SECRET_BYTES} bytes; copy its file"
        )
    code, wrong, is_over = exchange.new_code(), 0, asyncio.Event()

    async def attend(wire: Wire) -> None:
        nonlocal wrong
        try:
            name, is_stored = await exchange.offer(
                wire, code, socket.gethostname(), secret, lambda: wrong < MOST_WRONG_CODES
            )
        except exchange.WrongCodeError:
            wrong += 1
            say(f"a host has tried a wrong code ({wrong} of {MOST_WRONG_CODES})")
            if wrong == MOST_WRONG_CODES:
                is_over.set()
            return
        note_as_shared()
        say(f"{name} now has the secret" if is_stored else f"{name} has kept its own secret")
        await wire.receive(1)  # it passes the offer on for as long as this stays open

    async with meeting.answering(secrets.token_bytes(16), attend):
        on_ready(code)
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(SECONDS):
                await is_over.wait()
            raise AuthenticationError(
                f"{wrong} wrong codes have ended the pairing; run it again for a new code"
            )
