"""The kinds of rail, by the scheme of their URLs."""

from collections.abc import Sequence

from aiotbrdma._rails import shm, tb, tcp, verbs
from aiotbrdma._rails.url import RailUrl
from aiotbrdma._rails.wire import Acceptor, DropRail, Fields, Kind

KINDS: dict[str, Kind] = {"shm": shm, "tcp": tcp, "tb": tb, "verbs": verbs}
# These kinds may need another rail's help to come up.
_HELPED = {"tb": tb, "verbs": verbs}


def stands_alone(url: RailUrl) -> bool:
    return url.kind not in _HELPED or bool(_HELPED[url.kind].stands_alone(url))


async def answer(
    topic: str, acceptors: Sequence[Acceptor], fields: Fields, drop_rail: DropRail
) -> Fields:
    if topic == "ping":
        return {}
    if topic not in _HELPED:
        raise ConnectionError("the peer's aiotbrdma is too old for this")
    return dict(await _HELPED[topic].answer(acceptors, fields, drop_rail))
