"""What all the connections of an endpoint share: its engine, settings and listeners."""

import asyncio
import functools
import os
import socket
from collections.abc import Sequence
from typing import Protocol

from aiotbrdma import _settings
from aiotbrdma._control.discovery import rail_lists
from aiotbrdma._control.discovery.interfaces import InterfaceFilter
from aiotbrdma._control.discovery.watch import Watch
from aiotbrdma._control.handshake import (
    MAX_TEXT_CHARACTERS,
    Identity,
)
from aiotbrdma._control.life_signs import LifePorts
from aiotbrdma._control.policy import DefaultPolicy, Policy
from aiotbrdma._control.secret import Secret
from aiotbrdma._engine.engine import Engine
from aiotbrdma._engine.native import Library
from aiotbrdma._engine.pump import Pumps
from aiotbrdma._engine.rails import NO_OPENSSL, can_encrypt
from aiotbrdma._rails.wire import Acceptor

_PEER_TIMEOUT = 10.0


class Listening(Protocol):
    """A `Server`, as the connections see it."""

    acceptors: list[Acceptor]

    async def open_hardware(self) -> list[str]: ...

    def shut(self) -> list[asyncio.Task[None]]: ...


class Shared:
    """The state that an endpoint's connections share. It takes the arguments of `Endpoint`."""

    def __init__(
        self,
        name: str | None = None,
        secret: bytes | str | None = None,
        encrypt: bool | None = None,
        peer_timeout: float | None = None,
        scheduler: Policy | None = None,
        interfaces: str | Sequence[str] | None = None,
        library: Library | None = None,
    ) -> None:
        _settings.check_names()
        if peer_timeout is None:
            peer_timeout = _settings.peer_timeout() or _PEER_TIMEOUT
        name = f"{socket.gethostname()}:{os.getpid()}" if name is None else name
        if not isinstance(name, str) or len(name) > MAX_TEXT_CHARACTERS or not name.isprintable():
            raise ValueError(
                f"name must be a str of at most {MAX_TEXT_CHARACTERS} printable characters"
            )
        if not peer_timeout > 0:
            raise ValueError(f"peer_timeout must be a positive time in seconds, not {peer_timeout}")
        if scheduler is not None and not callable(getattr(scheduler, "plan", None)):
            raise TypeError("scheduler must have a method plan(rails); see aiotbrdma.Policy")
        if encrypt not in (None, True, False):
            raise TypeError(f"encrypt is True, False or None, not {encrypt!r}")
        if (encrypt := _settings.encrypt() if encrypt is None else encrypt) and not can_encrypt():
            raise RuntimeError(f"cannot encrypt: {NO_OPENSSL}")
        self.identity = Identity(name, Secret(secret), encrypt)
        self.peer_timeout, self.interfaces = min(peer_timeout, 1e9), InterfaceFilter(interfaces)
        self.policy = DefaultPolicy() if scheduler is None else scheduler
        self.engine, self.is_closing = Engine(library), False
        self.watch = Watch(
            self.interfaces, functools.partial(rail_lists.usable_verbs_devices, self.engine)
        )
        self.life_ports = LifePorts()
        self.servers: list[Listening] = []

    @functools.cached_property
    def pumps(self) -> Pumps:
        self.engine.check_usable()
        return Pumps(self.engine)

    @property
    def acceptors(self) -> list[Acceptor]:
        return [acceptor for server in self.servers for acceptor in server.acceptors]
