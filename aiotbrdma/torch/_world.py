"""The endpoint and the connections that a process group shares with its subgroups."""

import secrets
import socket
from typing import Any

from aiotbrdma import _settings, sync
from aiotbrdma._rails import url as rail_url
from aiotbrdma.sync._group import inner_of
from aiotbrdma.torch import _meeting
from aiotbrdma.torch._point_to_point import PointToPoint
from aiotbrdma.torch._slow_rails import warn_of_slow_pairs


class World:
    def __init__(self, store: Any, rank: int, size: int, timeout: float) -> None:
        rails = _rails()
        self.endpoint = sync.Endpoint(
            name=f"rank {rank} on {socket.gethostname()}",
            encrypt=_settings.encrypt(),
            peer_timeout=_settings.peer_timeout(),
        )
        try:
            rendezvous, hosts = _meeting.arrange(store, rank, size, self.endpoint, timeout)
            if not rails and len(set(hosts)) == 1:
                rails = [f"shm://torch-{secrets.token_hex(8)}"]
            self.group = sync.Group.join(
                self.endpoint,
                rank=rank,
                size=size,
                rendezvous=rendezvous,
                listen=rails,
                timeout=timeout,
            )
            warn_of_slow_pairs(self.group, hosts, timeout)
        except BaseException:
            self.endpoint.close()
            raise
        self.point_to_point = PointToPoint(inner_of(self.group))


def _rails() -> list[str]:
    try:
        return list(map(str, rail_url.parse_all(_settings.rails())))
    except ValueError as error:
        raise ValueError(f"{_settings.RAILS}: {error}; part several by commas") from None
