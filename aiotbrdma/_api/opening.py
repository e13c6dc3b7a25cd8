"""What `connect` and `listen` return."""

from collections.abc import Coroutine, Generator
from contextlib import AbstractAsyncContextManager
from typing import Any, TypeVar

_Opened = TypeVar("_Opened", bound=AbstractAsyncContextManager[Any, None])


class Opening(Coroutine[Any, Any, _Opened]):
    """A coroutine that also works in `async with`, which closes its result afterwards."""

    def __init__(self, work: Coroutine[Any, Any, _Opened]) -> None:
        self._work = work

    def __await__(self) -> Generator[Any, None, _Opened]:
        return self._work.__await__()

    def send(self, value: Any) -> Any:
        return self._work.send(value)

    def throw(self, *exception: Any) -> Any:
        return self._work.throw(*exception)

    def close(self) -> None:
        self._work.close()

    def __getattr__(self, name: str) -> Any:
        """Such as `cr_frame`, by which a task describes itself."""
        return getattr(self._work, name)

    async def __aenter__(self) -> _Opened:
        self._opened = await self._work
        return self._opened

    async def __aexit__(self, *exception: Any) -> None:
        await self._opened.__aexit__(*exception)
