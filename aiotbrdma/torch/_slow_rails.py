"""Finding, as a job starts, the pairs of hosts that would hold all others back.

A link's nominal speed says little of the path behind it, so each pair times a few messages.
"""

import itertools
import logging
import time

import numpy as np

from aiotbrdma import sync

logger = logging.getLogger("aiotbrdma")

# The pairs take turns, so the time grows with the hosts.
_MOST_HOSTS = 16
_FIRST_BYTES, _MOST_BYTES = 256 << 10, 8 << 20
_LONG_ENOUGH, _REPEATS = 0.03, 3
_MUCH_SLOWER = 5


def warn_of_slow_pairs(group: sync.Group, hosts: list[str], timeout: float) -> None:
    """The first rank of each host measures, and rank 0 warns."""
    firsts = sorted({hosts.index(host) for host in hosts})
    if not 2 < len(firsts) <= _MOST_HOSTS:
        return
    pairs = list(itertools.combinations(firsts, 2))
    rates, room = np.zeros(len(pairs)), np.zeros(_MOST_BYTES, np.uint8)
    for at, (low, high) in enumerate(pairs):
        if group.rank == low:
            rates[at] = _measure(group.connection(high), room, timeout)
        elif group.rank == high:
            while group.connection(low).recv_into(room, timeout=timeout):
                group.connection(low).send(b"", timeout=timeout)
    group.timeout = timeout
    group.all_reduce(rates)
    slow = [
        f"ranks {low} and {high} ({rate * 8e-6:,.0f} Mbit/s)"
        for (low, high), rate in zip(pairs, rates, strict=True)
        if rate * _MUCH_SLOWER < rates.max()
    ]
    if slow and group.rank == 0:
        logger.warning(
            "the rails between %s are much slower than the best (%s Mbit/s), and will hold back "
            "what those hosts exchange; cable them, or run `aiotbrdma relay` on every host of a "
            "ring, and see `aiotbrdma doctor`",
            *(", and between ".join(slow), f"{rates.max() * 8e-6:,.0f}"),
        )


def _measure(connection: sync.Connection, data: np.ndarray, timeout: float) -> float:
    """In bytes a second. Short messages would pass a slow link in one burst."""

    def seconds_for(nbytes: int) -> float:
        began = time.monotonic()
        connection.send(data[:nbytes], timeout=timeout)
        connection.recv(0, timeout=timeout)
        return time.monotonic() - began

    nbytes = _FIRST_BYTES
    while nbytes < _MOST_BYTES and min(seconds_for(nbytes) for _ in range(2)) < _LONG_ENOUGH:
        nbytes *= 2
    rate = nbytes / min(seconds_for(nbytes) for _ in range(_REPEATS))
    connection.send(b"", timeout=timeout)
    return rate
