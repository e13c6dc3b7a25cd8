"""Starting and ending the library's own tasks."""

import asyncio
import threading
from collections.abc import Callable, Collection, Coroutine, Iterable
from concurrent.futures import Future
from contextvars import Context
from typing import Any, TypeVar

_Result = TypeVar("_Result")


def start_task(
    work: Coroutine[Any, Any, _Result], name: str, context: Context | None = None
) -> asyncio.Task[_Result]:
    """Not by the loop's factory, which may be eager, and run it before its owner has stored it."""
    loop = asyncio.get_running_loop()
    return asyncio.Task(work, loop=loop, name=f"aiotbrdma {name}", context=context)


async def in_daemon_thread(call: Callable[[], _Result]) -> _Result:
    """As `asyncio.to_thread`, but the program's end does not wait for it."""
    outcome: Future[_Result] = Future()
    outcome.set_running_or_notify_cancel()

    def run() -> None:
        try:
            outcome.set_result(call())
        except (StopIteration, SystemExit, KeyboardInterrupt) as error:  # no future carries these
            failure = RuntimeError(f"it raised {error!r}")
            outcome.set_exception(failure.with_traceback(error.__traceback__))
        except Exception as error:
            outcome.set_exception(error)

    threading.Thread(target=run, name="aiotbrdma call", daemon=True).start()
    return await asyncio.wrap_future(outcome)


async def cancel_and_wait(tasks: Collection[asyncio.Future[Any]]) -> None:
    """Cancels the tasks, waits until they have ended, and discards their outcomes."""
    for task in tasks:
        task.cancel()
    await asyncio.gather(*tasks, return_exceptions=True)


async def wait_for_any(events: Iterable[asyncio.Event], seconds: float) -> None:
    """Also returns when the time is up."""
    waits = [start_task(event.wait(), "wait") for event in events]
    try:
        await asyncio.wait(waits, timeout=seconds, return_when=asyncio.FIRST_COMPLETED)
    finally:
        for wait in waits:
            wait.cancel()
