"""Coroutines that can do more, such as those that `connect` and `listen` return."""

from collections.abc import Coroutine, Generator
from contextlib import AbstractAsyncContextManager
from typing import Any, TypeVar

_Result = TypeVar("_Result")
_Opened = TypeVar("_Opened", bound=AbstractAsyncContextManager[Any, None])


class WrappedCoroutine(Coroutine[Any, Any, _Result]):
    def __init__(self, work: Coroutine[Any, Any, _Result]) -> None:
        self._work = work

    def __await__(self) -> Generator[Any, None, _Result]:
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


class Opening(WrappedCoroutine[_Opened]):
    """It also works in `async with`, which closes its result afterwards."""

    async def __aenter__(self) -> _Opened:
        self._opened = await self._work
        return self._opened

    async def __aexit__(self, *exception: Any) -> None:
        await self._opened.__aexit__(*exception)
