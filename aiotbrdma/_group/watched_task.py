"""A task that knows whether the program has looked at it."""

import asyncio
from collections.abc import Callable, Generator
from typing import Any


class WatchedTask(asyncio.Task[None]):
    """Calls `on_seen` when the program looks at its outcome, or cancels it."""

    on_seen: Callable[..., None] = staticmethod(lambda **_: None)

    def _look(self) -> None:
        if self.done():
            self.on_seen()

    def __await__(self) -> Generator[Any, None, None]:
        self._look()  # if it is not done yet, the task that waits calls `result`
        return super().__await__()

    __iter__ = __await__

    def result(self) -> None:
        self._look()
        super().result()

    def exception(self) -> BaseException | None:
        self._look()
        return super().exception()

    def cancel(self, msg: Any = None) -> bool:
        # `asyncio.run` cancels what is left once the loop has stopped, and tells no one.
        if not self.done() and self.get_loop().is_running():
            self.on_seen(ends_group=True)
        return super().cancel(msg)
