"""The kinds of rail, by the scheme of their URLs."""

from typing import Protocol

from aiotbrdma._rails import relay, shm, tb, tcp, verbs
from aiotbrdma._rails.rail import DialAttempt
from aiotbrdma._rails.url import RailUrl
from aiotbrdma._rails.wire import Acceptor, AcceptorOwner, Wire


class Kind(Protocol):
    async def dial(self, attempt: DialAttempt) -> Wire: ...

    async def listen(self, url: RailUrl, owner: AcceptorOwner) -> Acceptor: ...


KINDS: dict[str, Kind] = {"shm": shm, "tcp": tcp, "tb": tb, "verbs": verbs, "relay": relay}


def stands_alone(url: RailUrl) -> bool:
    """Whether it can come up without another rail's help."""
    return {"tb": tb.stands_alone(url), "verbs": verbs.stands_alone(url)}.get(url.kind, True)
