"""A scope that owns the operations that are posted inside it."""

import asyncio
from contextlib import AbstractAsyncContextManager

from aiotbrdma._engine.operation import Operation, withdraw_all
from aiotbrdma._engine.queue import batches

_FIRST_PRUNING = 1024


def batch() -> AbstractAsyncContextManager[None, None]:
    """Owns the operations that this task posts inside `async with`, on any connection.

    It awaits them at its end, and raises the first failure that nobody has looked at. If one
    fails, or an exception leaves the block, the rest are cancelled first. So once the block has
    ended, in whatever way, all their buffers are the caller's again.
    """
    return _Batch()


class _Batch(AbstractAsyncContextManager[None, None]):
    def __init__(self) -> None:
        self._operations: list[Operation] = []
        self._pruning_at = _FIRST_PRUNING
        self._task: asyncio.Task[object] | None = None

    async def __aenter__(self) -> None:
        if self._task:
            raise RuntimeError("a batch is entered once; call batch() again for the next")
        self._task = asyncio.current_task()
        self._outer, batches[self._task] = batches.get(self._task), self._add

    def _add(self, operation: Operation) -> None:
        if not operation.channel.is_programs or operation.is_receive:
            return
        if len(self._operations) >= self._pruning_at:
            self._operations = [each for each in self._operations if _is_open(each)]
            self._pruning_at = 2 * len(self._operations) + _FIRST_PRUNING
        operation.is_awaited = True
        self._operations.append(operation)

    async def __aexit__(self, kind: type[BaseException] | None, *_: object) -> None:
        del batches[self._task]
        if self._outer:
            batches[self._task] = self._outer
        operations, self._operations = list(filter(_is_open, self._operations)), []
        try:
            if operations and kind is None:
                if not any(each.done() for each in operations):
                    await asyncio.wait(operations, return_when=asyncio.FIRST_EXCEPTION)
                for operation in operations:
                    if operation.done() and not operation.cancelled():
                        operation.result()
        finally:
            withdraw_all(operations)


def _is_open(operation: Operation) -> bool:
    """Whether it is pending, or has failed and nobody has looked at that."""
    return not operation.done() or id(operation) in operation.channel.failures
