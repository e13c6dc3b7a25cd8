"""The endpoint and the connections that all process groups of one process share."""

import contextlib
import ipaddress
import os
import secrets
import socket
from typing import Any

from aiotbrdma import _settings, sync
from aiotbrdma._rails import url as rail_url
from aiotbrdma.torch._point_to_point import PointToPoint

_KEY = "aiotbrdma/rendezvous"


class World:
    def __init__(self, store: Any, rank: int, size: int, timeout: float) -> None:
        # Before the store, where a rank that failed would leave the others waiting.
        rails, peer_timeout, encrypt = _rails(), _settings.peer_timeout(), _settings.encrypt()
        host = _store_host(store)
        if not rails and (
            size == 1 or _is_loopback(host) or os.environ.get("LOCAL_WORLD_SIZE") == str(size)
        ):
            rails = [_shm_url()]
        # A store may outlive a world, so each has a key of its own.
        key = f"{_KEY}/{(store.add(_KEY, 1) - 1) // size}"
        if rank == 0:
            is_local = rails and all(url.lower().startswith("shm:") for url in rails)
            store.set(key, _shm_url() if is_local else _free_port_url(host))
        rendezvous = store.get(key).decode()
        self.endpoint = sync.Endpoint(
            name=f"rank {rank} on {socket.gethostname()}",
            encrypt=encrypt,
            peer_timeout=peer_timeout,
        )
        try:
            self.group = sync.Group.join(
                self.endpoint,
                rank=rank,
                size=size,
                rendezvous=rendezvous,
                listen=rails,
                timeout=timeout,
            )
        except BaseException:
            self.endpoint.close()
            raise
        self.point_to_point = PointToPoint(self.group)


def _rails() -> list[str]:
    try:
        return list(map(str, rail_url.parse_all(_settings.rails())))
    except ValueError as error:
        raise ValueError(f"{_settings.RAILS}: {error}; part several by commas") from None


def _shm_url() -> str:
    return f"shm://torch-{secrets.token_hex(8)}"


def _store_host(store: Any) -> str:
    while hasattr(store, "underlying_store"):
        store = store.underlying_store
    return getattr(store, "host", None) or os.environ.get("MASTER_ADDR") or socket.gethostname()


def _is_loopback(host: str) -> bool:
    with contextlib.suppress(ValueError):
        return ipaddress.ip_address(host).is_loopback
    return host == "localhost"


def _free_port_url(host: str) -> str:
    with socket.socket() as sock:
        sock.bind(("", 0))
        port = sock.getsockname()[1]
    return f"tcp://[{host}]:{port}" if ":" in host else f"tcp://{host}:{port}"
