"""The kinds of rail, by the scheme of their URLs."""

from typing import Protocol

from aiotbrdma._rails import shm, tb, tcp, verbs
from aiotbrdma._rails.rail import DialAttempt
from aiotbrdma._rails.url import RailUrl, Scheme
from aiotbrdma._rails.wire import Acceptor, AcceptorOwner, Wire


class Transport(Protocol):
    """The module that opens one kind of rail."""

    async def dial(self, attempt: DialAttempt) -> Wire: ...

    async def listen(self, url: RailUrl, owner: AcceptorOwner) -> Acceptor: ...


KINDS: dict[Scheme, Transport] = {"shm": shm, "tcp": tcp, "tb": tb, "verbs": verbs}


def stands_alone(url: RailUrl) -> bool:
    """Whether it can come up without another rail's help."""
    if url.kind == "tb":
        return tb.stands_alone(url)
    return url.kind != "verbs" or verbs.stands_alone(url)
