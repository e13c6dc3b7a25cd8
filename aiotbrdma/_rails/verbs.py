"""verbs:// rails. The handshake carries the queue pairs' addresses, by TCP or by another rail."""

import asyncio
import errno
import resource
import secrets
from collections.abc import Sequence
from dataclasses import replace

from aiotbrdma._engine import rails
from aiotbrdma._engine.native import VERBS_POOL_BYTES, Handle
from aiotbrdma._errors import explain
from aiotbrdma._rails import tcp, verbs_ports
from aiotbrdma._rails.rail import DialAttempt
from aiotbrdma._rails.url import RailUrl
from aiotbrdma._rails.wire import Acceptor, AcceptorOwner, Fields, MessageWire, Refusal, Wire

MISSING = {
    errno.ELIBACC: "libibverbs is not installed (on Debian: apt install ibverbs-providers)",
    errno.ENOSYS: "aiotbrdma was built without the verbs headers; install libibverbs-dev and "
    "ibverbs-providers, then reinstall it with pip's --force-reinstall --no-cache-dir",
}
QUESTION = {"tunnel": str, "device": str, "position": int, "data": bytes}
_HANDSHAKE_SECONDS = 10.0


def stands_alone(url: RailUrl) -> bool:
    return url.port is not None


def _check_usable(url: RailUrl) -> None:
    if error := rails.verbs_support():
        raise Refusal(error, MISSING[error])
    try:
        verbs_ports.check_device(url)
    except OSError as missing:
        raise Refusal(missing.errno, missing.strerror) from None


class _VerbsWire(Wire):
    def __init__(self, carrier: Wire, url: RailUrl, *, dialler: bool) -> None:
        self.url = url
        # Both ends open their devices meanwhile.
        self.handshake_seconds = carrier.handshake_seconds and _HANDSHAKE_SECONDS
        self._carrier = carrier
        self._dialler = dialler
        self._rail: Handle = None

    @property
    def is_private(self) -> bool:
        """Whether the card is a Thunderbolt controller. Others' packets may cross any network."""
        device, _, _ = verbs_ports.choose(self.url, self._carrier.local_host())
        return verbs_ports.link_of(device).startswith(verbs_ports.controller_link(""))

    def send(self, data: bytes) -> None:
        self._carrier.send(data)

    async def receive(self, nbytes: int) -> bytes:
        return await self._carrier.receive(nbytes)

    def describe(self, maker: rails.RailMaker) -> str:
        if maker.pid is not None:
            raise Refusal("under `aiotbrdma run`, the system's libibverbs cannot be loaded")
        device, port, gid_index = verbs_ports.choose(self.url, self._carrier.local_host())
        self.detail = f"{device} port {port}, GID {gid_index}"
        window_bytes = verbs_ports.window_bytes(device)
        try:
            self._rail, address = rails.verbs_rail(device, port, gid_index, window_bytes)
        except OSError as error:
            raise OSError(error.errno, f"{self.detail}: {_explain_opening(error)}") from None
        return address.hex()

    def learn(self, description: str) -> None:
        try:
            rails.connect_verbs(self._rail, bytes.fromhex(description), peer_is_ready=self._dialler)
        except ValueError:
            raise Refusal("the peer does not offer a verbs rail there") from None
        except OSError as error:
            cause = f"{self.detail} cannot reach the peer's GID: {explain(error)}; try &gid="
            raise OSError(error.errno, cause) from None

    def make_rail(self, maker: rails.RailMaker) -> Handle:
        rail, self._rail = self._rail, None
        return rail

    def close(self) -> None:
        self._carrier.close()
        rail, self._rail = self._rail, None
        if rail:
            rails.close_rail(rail)


def _explain_opening(error: OSError) -> str:
    limit = resource.getrlimit(resource.RLIMIT_MEMLOCK)[0]
    if error.errno in (errno.ENOMEM, errno.EPERM) and limit != resource.RLIM_INFINITY:
        return (
            f"each rail locks about {VERBS_POOL_BYTES // 1024 + 64} KiB of memory and the limit is "
            f"{limit // 1024} KiB; raise it with `ulimit -l`, or memlock in limits.conf"
        )
    if error.errno == errno.ENODEV:
        return "libibverbs has no driver for it (on Debian: apt install ibverbs-providers)"
    return explain(error)


class _DialledInBand(MessageWire):
    """A handshake whose messages are questions and answers on the connection."""

    def __init__(self, attempt: DialAttempt) -> None:
        self.url = attempt.rail.url
        alike = [url for url in attempt.siblings if url.kind == "verbs" and not stands_alone(url)]
        self._attempt = attempt
        self._fields: Fields = {
            "tunnel": secrets.token_hex(8),
            "device": attempt.rail.url.option("peer_device")
            or attempt.rail.url.option("device")
            or "",
            "position": alike.index(attempt.rail.url),
        }

    def send(self, data: bytes) -> None:
        self._fields["data"] = data

    async def next_message(self) -> bytes:
        reply = await self._attempt.ask("verbs", **self._fields)
        try:
            return bytes.fromhex(reply["data"])
        except (KeyError, TypeError, ValueError):
            raise Refusal("the peer's handshake is malformed") from None

    def close(self) -> None:
        pass


class _AcceptedInBand(MessageWire):
    def __init__(self, url: RailUrl, handshakes: "dict[str, _AcceptedInBand]", id: str) -> None:
        self.url = url
        self.inbound: asyncio.Queue[bytes] = asyncio.Queue()
        self.outbound: asyncio.Queue[bytes] = asyncio.Queue()
        self._handshakes, self._id = handshakes, id
        handshakes[id] = self

    def send(self, data: bytes) -> None:
        self.outbound.put_nowait(data)

    async def next_message(self) -> bytes:
        return await self.inbound.get()

    def close(self) -> None:
        self._handshakes.pop(self._id, None)
        self.send(b"")


class _VerbsAcceptor:
    """Accepts handshakes by TCP, or if its URL has no address, through `answer`."""

    def __init__(self, url: RailUrl, owner: AcceptorOwner) -> None:
        self.url = url
        self.can_be_asked = owner.can_be_asked
        self.make_room = owner.make_room
        self.socket_acceptor: Acceptor | None = None
        self.handshakes: dict[str, _AcceptedInBand] = {}
        self._owner = owner

    def greet(self, wire: Wire) -> None:
        url = replace(self.url, place=wire.url.place, port=wire.url.port)
        self._owner.greet(_VerbsWire(wire, url, dialler=False))

    def close(self) -> None:
        if self.socket_acceptor:
            self.socket_acceptor.close()


async def dial(attempt: DialAttempt) -> Wire:
    _check_usable(attempt.rail.url)
    carrier = await tcp.dial(attempt) if stands_alone(attempt.rail.url) else _DialledInBand(attempt)
    return _VerbsWire(carrier, attempt.rail.url, dialler=True)


async def listen(url: RailUrl, owner: AcceptorOwner) -> Acceptor:
    _check_usable(url)
    acceptor = _VerbsAcceptor(url, owner)
    if stands_alone(url):
        acceptor.socket_acceptor = await tcp.listen(url, acceptor)
        acceptor.url = acceptor.socket_acceptor.url
    return acceptor


async def answer(
    acceptors: Sequence[Acceptor], tunnel: str, device: str, position: int, data: bytes
) -> Fields:
    """Answers a handshake's message. Devices pair by a shared name, or else in the order given."""
    ours = [a for a in acceptors if isinstance(a, _VerbsAcceptor) and not a.socket_acceptor]
    if not ours:
        raise ConnectionError("the peer does not listen on verbs://?device=NAME")
    named = [a for a in ours if a.url.option("device") == device] or ours
    acceptor = named[position % len(named)]
    if not (wire := acceptor.handshakes.get(tunnel)):
        acceptor.greet(wire := _AcceptedInBand(acceptor.url, acceptor.handshakes, tunnel))
    wire.inbound.put_nowait(data)
    async with asyncio.timeout(_HANDSHAKE_SECONDS):
        return {"data": await wire.outbound.get()}
