"""Virtual time, and event loops that run on it."""

import asyncio
import heapq
import itertools


class Clock:
    def __init__(self):
        self.now = 1000.0
        self._events, self._order = [], itertools.count()

    def at(self, when, action):
        heapq.heappush(self._events, (max(when, self.now), next(self._order), action))

    def run(self, seconds, until=lambda: False):
        end = self.now + seconds
        while self._events and self._events[0][0] <= end:
            if until():
                return
            self.now, _, action = heapq.heappop(self._events)
            action()
        self.now = self.now if until() else end


class Loop(asyncio.AbstractEventLoop):
    def __init__(self, clock, random):
        self.busy_until = 0
        self.tasks = {}  # as a set that keeps its order
        self.errors = []
        self._clock, self._random = clock, random

    def time(self):
        return self._clock.now

    def call_at(self, when, callback, *arguments, context=None):
        handle = asyncio.TimerHandle(when, callback, arguments, self, context)

        def run():
            if handle.cancelled():
                return
            if self._clock.now < self.busy_until:
                self._clock.at(self.busy_until, run)
            else:
                self.run_now(handle._run)

        self._clock.at(when, run)
        return handle

    def run_now(self, action):
        before = asyncio._get_running_loop()
        asyncio._set_running_loop(self)
        try:
            return action()
        finally:
            asyncio._set_running_loop(before)

    def call_later(self, delay, callback, *arguments, context=None):
        return self.call_at(self.time() + delay, callback, *arguments, context=context)

    def call_soon(self, callback, *arguments, context=None):
        return self.call_later(0, callback, *arguments, context=context)

    call_soon_threadsafe = call_soon

    def run_in_executor(self, executor, function):
        async def run():
            await asyncio.sleep(self._random.random() / 100)
            return function()

        return self.create_task(run())

    def create_future(self):
        return asyncio.Future(loop=self)

    def create_task(self, coroutine, **options):
        self.tasks[task := asyncio.Task(coroutine, loop=self, **options)] = None
        task.add_done_callback(self._note_end)
        return task

    def _note_end(self, task):
        del self.tasks[task]
        if not task.cancelled() and not isinstance(task.exception(), OSError | None):
            self.errors.append(task.exception())

    def call_exception_handler(self, context):
        if not isinstance(error := context.get("exception"), OSError):
            self.errors.append(error or AssertionError(context["message"]))

    def get_debug(self):
        return False

    def is_running(self):
        return True

    def is_closed(self):
        return False

    def _timer_handle_cancelled(self, handle):
        pass
