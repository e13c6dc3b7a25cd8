"""Operations for `create_task` and `run_coroutine_threadsafe`, which take only coroutines.

An operation cannot itself be one, since `asyncio.wait` refuses those.
"""

import asyncio
from collections.abc import Callable, Coroutine, Generator
from typing import Any, cast

from aiotbrdma._engine import unseen
from aiotbrdma._engine.operation import Operation


class OperationCoroutine(Coroutine[Any, Any, Any]):
    """Awaits the operation that `find` returns. An exception that is thrown in cancels that."""

    def __init__(self, find: Callable[[], Operation]) -> None:
        self._find = find
        self._operation: Operation | None = None
        self._is_used = False

    def _start(self) -> Operation:
        self._is_used = True
        if self._operation is None:
            self._operation = self._find()
        return self._operation

    def __await__(self) -> Generator[Any, None, Any]:
        return self._start().__await__()

    def send(self, _: object, /) -> Any:
        return next(self.__await__())

    def throw(self, error: Any, value: Any = None, _: Any = None, /) -> Any:
        self.close()
        raise value or error

    def close(self) -> None:
        self._is_used = True
        if self._operation is not None:
            self._operation.withdraw()

    def __del__(self) -> None:
        if not self._is_used:
            unseen.fail_at_exit(
                RuntimeError(
                    "it was called on another thread than that of its endpoint's loop, and never "
                    "started; give what the call returns to asyncio.run_coroutine_threadsafe"
                )
            )


def let_tasks_take_operations(loop: asyncio.AbstractEventLoop) -> None:
    """Gives the loop a task factory, unless the program has chosen one."""
    if loop.get_task_factory() is None:
        loop.set_task_factory(_make_task)


def _make_task(loop: asyncio.AbstractEventLoop, work: Any, **options: Any) -> asyncio.Task[Any]:
    """An operation is under way already, so it stands for its own task."""
    if isinstance(work, Operation):
        return cast(asyncio.Task[Any], work)
    return asyncio.Task(work, loop=loop, **options)
