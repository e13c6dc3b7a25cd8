"""The thread, loop and process that an engine belongs to."""

import asyncio
import threading

from aiotbrdma._engine.native import Handle, Library
from aiotbrdma._engine.rails import RailMaker

FORKED = "an endpoint does not survive fork; make a new one in the child"


class Binding:
    """The part of an `Engine` that its sessions and queues use."""

    loop: asyncio.AbstractEventLoop

    def __init__(self, library: Library) -> None:
        self.native: Handle = None
        self.lib, self.rails = library, RailMaker(library)
        self.thread: threading.Thread | None = None
        # Whether other threads may post.
        self.is_shared = self.forked = False

    def is_foreign_thread(self) -> bool:
        """Whether the caller may not post, since it is neither the loop's nor a blocking call."""
        return not self.is_shared and self.thread not in (None, threading.current_thread())

    def check_fork(self) -> None:
        if self.forked:
            raise RuntimeError(FORKED)

    def check_caller(self) -> None:
        self.check_fork()
        if not self.native or self.thread is None:
            return
        if self.thread is not threading.current_thread():
            raise RuntimeError(
                "an endpoint may be used only on the thread of its event loop; "
                "from others, give asyncio.run_coroutine_threadsafe an `async def` that calls it"
            )
        if asyncio._get_running_loop() not in (None, self.loop):
            raise RuntimeError("this endpoint belongs to another event loop; make one per loop")

    def check_usable(self) -> None:
        self.check_caller()
        if not self.native:
            raise RuntimeError("the endpoint is closed")
