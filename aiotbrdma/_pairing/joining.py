"""A host that asks for the secret, and then lets its other neighbours reach the offer."""

import asyncio
import contextlib
import socket
from collections.abc import Callable
from typing import NamedTuple

from aiotbrdma._errors import ConnectError, explain
from aiotbrdma._pairing import exchange, meeting, offering
from aiotbrdma._rails import tcp
from aiotbrdma._rails.url import DEFAULT_PORT, PORTS, RailUrl
from aiotbrdma._rails.wire import Wire

SEARCH_SECONDS = 20
_EXCHANGE_SECONDS = 10
# After a wrong code, for another host's offer. Each that is tried gets one guess at the code.
_GRACE_SECONDS, _MOST_OFFERS = 1.0, 3


class Joined(NamedTuple):
    host: str
    secret: bytes
    confirm: Callable[[bool], None]
    # Of the offer. The wire stays open until that ends.
    id: bytes
    url: RailUrl
    wire: tcp.TcpWire


async def join(code: str) -> Joined:
    wrong, cause, loop = set[bytes](), "", asyncio.get_running_loop()
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(SEARCH_SECONDS) as search:
            async with contextlib.aclosing(meeting.offers()) as offers:
                async for id, url in offers:
                    if id in wrong or len(wrong) >= _MOST_OFFERS:
                        continue
                    try:
                        return await _try(code, id, url, wrong)
                    except exchange.WrongCodeError:
                        search.reschedule(loop.time() + _GRACE_SECONDS)
                    except OSError as error:
                        cause = f"{url.option('interface')}: {explain(error)}"
    if wrong:
        raise exchange.WrongCodeError(
            "the code is wrong, or the pairing has ended; compare it with the one that "
            "`aiotbrdma pair` shows on the first host"
        )
    raise ConnectError(_why_none_was_found(cause))


async def _try(code: str, id: bytes, url: RailUrl, tried: set[bytes]) -> Joined:
    with contextlib.ExitStack() as undo:
        wire = undo.enter_context(contextlib.closing(await tcp.open_wire(url)))
        async with asyncio.timeout(_EXCHANGE_SECONDS):
            answer = await exchange.join(wire, code, socket.gethostname(), lambda: tried.add(id))
        undo.pop_all()
    return Joined(*answer, id, url, wire)


def _why_none_was_found(cause: str) -> str:
    setup = "run `sudo aiotbrdma setup` on both hosts"
    if cause:
        ports = f"TCP ports {PORTS[0]} to {PORTS[-1]}"
        return f"a host offers to pair, but not on {cause}; {setup}, or let {ports} through"
    if not (names := ", ".join(interface.name for interface in meeting.links())):
        return f"this host has no cable or Ethernet that is up; plug one in, and {setup}"
    return (
        f"no host offers to pair on {names}. Keep `aiotbrdma pair` running on the first host, and "
        f"pair the hosts in between before this one. If that is so, {setup}, or let UDP port "
        f"{DEFAULT_PORT} through"
    )


async def pass_on(joined: Joined) -> None:
    """Until the offer ends. The messages only pass through, so its host still counts each guess."""

    async def attend(near: Wire) -> None:
        with contextlib.closing(await tcp.open_wire(joined.url)) as far:
            for turn in range(exchange.MESSAGES):
                source, target = (far, near) if turn % 2 else (near, far)
                exchange.send(target, await exchange.receive(source))
            await near.receive(1)

    with contextlib.suppress(OSError):
        async with meeting.answering(joined.id, attend), asyncio.timeout(offering.SECONDS):
            await joined.wire.receive(1)
