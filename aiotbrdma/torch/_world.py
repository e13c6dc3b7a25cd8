"""The endpoint and the connections that a process group shares with its subgroups."""

import math
import secrets
import socket
from typing import Any

from aiotbrdma import RdmaError, _settings, sync
from aiotbrdma._group.team import GOODBYE_SECONDS, timed_out
from aiotbrdma._rails import url as rail_url
from aiotbrdma.torch import _meeting
from aiotbrdma.torch._slow_rails import warn_of_slow_pairs


class World:
    def __init__(self, store: Any, rank: int, size: int, timeout: float) -> None:
        rails = _rails()
        # Silence alone ends nothing: each operation has the timeout of its own group.
        self.endpoint = sync.Endpoint(
            name=f"rank {rank} on {socket.gethostname()}",
            peer_timeout=_settings.peer_timeout() or math.inf,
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
        except BaseException as error:
            self.endpoint.__exit__(type(error))
            raise

    def close(self, seconds: float | None) -> None:
        """Waits that long for the others to get all that was sent. After a failure, with None, it
        waits only a moment and raises nothing."""
        group, thread = self.group._inner, self.group._thread

        patience = max(seconds or 0, GOODBYE_SECONDS)
        try:
            if thread.is_running:
                thread.call(group.close, patience)
        except TimeoutError:
            if seconds is not None:
                raise TimeoutError(timed_out(patience, "the other ranks to answer")) from None
        except RdmaError:
            if seconds is not None:
                raise
        finally:
            self.endpoint.__exit__(ConnectionAbortedError)  # no connection is left to finish


def _rails() -> list[str]:
    try:
        return list(map(str, rail_url.parse_all(_settings.rails())))
    except ValueError as error:
        raise ValueError(f"{_settings.RAILS}: {error}; part several by commas") from None
