"""An endpoint's connections, and the decision which one an arriving rail belongs to."""

import contextlib
from collections import deque
from collections.abc import Callable

from aiotbrdma._api.connection import Connection
from aiotbrdma._api.region import Registry
from aiotbrdma._control.dialler import (
    ONLY_A_PROBE,
    PEERS_TROUBLE,
    UNKNOWN_CONNECTION,
    Dialler,
    Site,
)
from aiotbrdma._control.handshake import Reception, Request, Verdict
from aiotbrdma._control.policy import Policy
from aiotbrdma._control.scheduler import Scheduler
from aiotbrdma._engine.engine import Engine
from aiotbrdma._engine.rails import NO_OPENSSL, can_encrypt
from aiotbrdma._engine.session import Session
from aiotbrdma._errors import explain
from aiotbrdma._rails.wire import Wire

_REMEMBERED_ENDINGS = 4096


class ConnectionTable:
    def __init__(self, site: Site, peer_timeout: float, policy: Policy, engine: Engine) -> None:
        self.identity = site.identity
        self.site = site
        self.engine = engine
        self.registry = Registry(self.engine)
        # By id and by role, since an endpoint may connect to itself.
        self.connections: dict[tuple[str, bool], Connection] = {}
        self.is_closing = False
        self.peer_timeout = peer_timeout
        self._policy = policy
        # A slow rail of a connection that is over must not found it again.
        self._ended: deque[str] = deque(maxlen=_REMEMBERED_ENDINGS)

    def new_connection(self, id: str, *, founder: bool) -> Connection:
        session = Session(self.engine, self.peer_timeout)
        dialler = Dialler(session, self.site, id, founder=founder)
        scheduler = Scheduler(session, dialler, self._policy)
        connection = self.connections[id, founder] = Connection(scheduler, self.registry)

        def forget(_: object) -> None:
            del self.connections[id, founder]
            self._ended.append(id)

        scheduler.task.add_done_callback(forget)
        return connection

    def admit(
        self, wire: Wire, reception: Reception, request: Request, no_room: Callable[[], str]
    ) -> Connection | None:
        """Answers an authenticated request. Returns the connection if the rail founded one."""
        if not request.rail:
            arrival = wire.url.option("interface") or ""
            reception.answer(Verdict(ONLY_A_PROBE, self.identity.name, description=arrival))
            return None
        connection = self.connections.get((request.connection, not request.founder))
        is_new = connection is None
        if connection is None:
            may_found = request.founding and request.founder and not self.is_closing
            is_fresh = may_found and request.connection not in self._ended
            refusal = no_room() if is_fresh else UNKNOWN_CONNECTION
        elif (
            connection._session.has_ended()
            or connection._scheduler.dialler.peer_id != reception.peer_id
        ):
            refusal = UNKNOWN_CONNECTION
        else:
            refusal = connection._scheduler.refusal(request.rail)
        agreement = reception.answer(self._verdict(wire, request, refusal))
        if agreement.verdict.refusal:
            return None
        if connection is None:
            connection = self.new_connection(request.connection, founder=False)
            connection._session.peer = request.name
            connection._scheduler.dialler.peer_id = reception.peer_id
        # The peer has been welcomed. If descriptors have run out, it must be able to redial.
        with contextlib.suppress(OSError):
            connection._scheduler.admit(request, wire, agreement)
        return connection if is_new else None

    def _verdict(self, wire: Wire, request: Request, refusal: str) -> Verdict:
        encrypt = (request.encrypt or self.identity.encrypt) and not wire.is_local
        if encrypt and not can_encrypt():
            return Verdict(f"the peer cannot encrypt, since there {NO_OPENSSL}", self.identity.name)
        wants_checksum = request.checksum and wire.url.switch("checksum", True) and not encrypt
        description = ""
        try:
            if not refusal:
                description = wire.describe(self.engine.rails)
                wire.learn(request.description)
        except OSError as error:
            refusal = f"{PEERS_TROUBLE}{explain(error)}"
        checksum = wants_checksum or wire.is_lossy
        return Verdict(refusal, self.identity.name, encrypt, checksum, description)
