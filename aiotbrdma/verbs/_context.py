"""An open device."""

import contextlib
import errno
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from aiotbrdma import Endpoint, sync
from aiotbrdma._engine import device
from aiotbrdma._engine.device import VerbsError
from aiotbrdma._engine.native import at_end
from aiotbrdma._rails.verbs_ports import OWN_DEVICE
from aiotbrdma.verbs._attributes import GID, DeviceAttr, PortAttr
from aiotbrdma.verbs._events import Events
from aiotbrdma.verbs._resource import Resource
from aiotbrdma.verbs._setup.directory import Directory, directory_of
from aiotbrdma.verbs._setup.resolver import open_resolver


class AsyncEvent(NamedTuple):
    event_type: int
    element: Any
    """The CQ, SRQ or QP."""

    def ack(self) -> None:
        """Needless here."""


class Context(Resource):
    """The one device, for all rails. Any thread may use it and its objects.

    Args:
        endpoint: an `Endpoint` (call this on its loop) or a `sync.Endpoint`. Queue pairs then use
            its connections. Without one, the device listens and finds its peers by their GIDs.
        name: if given, "aiotbrdma0".
        rails: URLs, each of which it listens on if it can, and dials if not. The default is all.
        options: for the endpoint that it makes, such as `secret` or `encrypt`.
    """

    name = OWN_DEVICE

    def __init__(
        self,
        endpoint: Endpoint | sync.Endpoint | None = None,
        *,
        name: str | None = None,
        rails: Sequence[str] | str = (),
        **options: Any,
    ) -> None:
        if name not in (None, OWN_DEVICE):
            raise VerbsError(
                errno.ENODEV, f"there is no device {name!r}; the only one is {OWN_DEVICE!r}"
            )
        self._on_close: list[Callable[[], object]] = []
        if endpoint is None:
            self._directory = self._open([rails] if isinstance(rails, str) else rails, options)
        elif rails or options:
            raise TypeError("an endpoint has its rails and options already; pass it alone")
        elif isinstance(endpoint, sync.Endpoint):
            inner, self._thread = endpoint._inner, endpoint._thread
            self._directory = self._thread.call(lambda: directory_of(inner._table))
        elif isinstance(endpoint, Endpoint):
            self._directory = directory_of(endpoint._table)
        else:
            raise TypeError(
                f"expected an Endpoint, not {endpoint!r}; a device's name goes in `name=`"
            )
        super().__init__(self._directory.device.native)
        # It does not refer to the context, which then closes with its last reference.
        self._alarms = Events(self._native)
        self._children.add(self._alarms)

    def _open(self, rails: Sequence[str], options: dict[str, Any]) -> Directory:
        endpoint = sync.Endpoint(**options)
        inner, self._thread = endpoint._inner, endpoint._thread
        try:
            directory = self._thread.call(lambda: open_resolver(inner._table, rails))
        except BaseException:
            endpoint.close()
            raise
        # That ends the connections, so that the endpoint's close waits for no silent peer.
        self._on_close = [at_end(self, _close_soon, directory, keep=endpoint), endpoint.close]
        return directory

    def _stop(self) -> None:
        for step in self._on_close:
            step()

    def _want(self, gid: GID) -> None:
        directory = self._directory
        try:
            directory.loop.call_soon_threadsafe(directory.want, bytes(gid))
        except RuntimeError:  # the loop is closed
            directory.device.detach(bytes(gid))

    def query_device(self) -> DeviceAttr:
        return DeviceAttr()

    def query_port(self, port_num: int) -> PortAttr:
        if not 1 <= port_num <= device.PORTS:
            raise VerbsError(errno.EINVAL, f"there is no port {port_num}; port 1 uses all rails")
        return PortAttr()

    def query_gid(self, port_num: int, index: int) -> GID:
        """The same at indexes 0 and 1, and new for each device."""
        if not 0 <= index < self.query_port(port_num).gid_tbl_len:
            raise VerbsError(errno.EINVAL, f"there is no GID {index}; use index 0 or 1")
        return GID(self._directory.gid)

    def get_async_event(self) -> AsyncEvent:
        """Blocks until something happens that no completion tells."""
        return AsyncEvent(*self._alarms._block())

    async def async_event(self) -> AsyncEvent:
        """Awaits the same."""
        return AsyncEvent(*await self._alarms._next())

    def __repr__(self) -> str:
        return f"<Context {GID(self._directory.gid)}>"


def _close_soon(directory: Directory) -> None:
    with contextlib.suppress(RuntimeError):  # the loop has ended
        directory.loop.call_soon_threadsafe(directory.close)
