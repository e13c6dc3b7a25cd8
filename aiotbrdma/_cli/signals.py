"""SIGTERM ends a command as Ctrl-C does, so that its peers hear a goodbye."""

import asyncio
import signal
import sys
from collections.abc import Coroutine
from typing import Any, TypeVar

import aiotbrdma as rdma

_Result = TypeVar("_Result")


def run_until_stopped(work: Coroutine[Any, Any, _Result], *, on_uvloop: bool = True) -> _Result:
    """`aiotbrdma.run`. After SIGTERM and the clean-up, the process ends by that signal."""
    is_terminated = False

    async def main() -> _Result:
        loop, task = asyncio.get_running_loop(), asyncio.current_task()
        assert task

        def terminate() -> None:
            nonlocal is_terminated
            is_terminated = True
            task.cancel()

        loop.add_signal_handler(signal.SIGTERM, terminate)
        try:
            return await work
        finally:
            loop.remove_signal_handler(signal.SIGTERM)

    try:
        return rdma.run(main()) if on_uvloop else asyncio.run(main())
    finally:
        if is_terminated:
            sys.stdout.flush()
            signal.raise_signal(signal.SIGTERM)
