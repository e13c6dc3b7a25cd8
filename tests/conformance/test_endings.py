"""Several tasks share a connection, which is cancelled, cut, closed and left at random moments.

Each request reads a page, writes one and sends a message. Its task keeps a record of what it was
told, and the peer's memory and messages are the judge.
"""

import asyncio
import contextlib
import dataclasses
import json
import random
import subprocess

import numpy as np
import pytest

import aiotbrdma as rdma
from aiotbrdma.testing import Cable

from support import KIB, pattern
from support.pairs import ANY_PORT
from support.processes import spawn

pytestmark = pytest.mark.one_loop

TASKS, REQUESTS, PAGE, POISON = 4, 6, 192 * KIB, 0xEE
SOURCE = pattern(PAGE) & 0x7F


@dataclasses.dataclass
class Request:
    number: int
    nbytes: int
    is_refused: bool
    source: np.ndarray
    target: np.ndarray
    # "done", "failed" or "cancelled" once its task was told, and until then "posted".
    outcome: str = "posted"


def page_of(number, nbytes):
    return pattern(nbytes, number) & 0x7F | 1


class Server:
    def __init__(self, endpoint):
        self.pages, self.announced = np.zeros((TASKS * REQUESTS, PAGE), np.uint8), set()
        endpoint.register(self.pages, "pages", access="w")
        endpoint.register(SOURCE, "source")

    def has_whole(self, number, nbytes):
        return np.array_equal(self.pages[number, :nbytes], page_of(number, nbytes))

    async def attend(self, connection):
        async def hear(channel):
            with contextlib.suppress(rdma.RdmaError):
                async for message in channel:
                    number, nbytes = json.loads(message)
                    assert self.has_whole(number, nbytes), "announced, and never written"
                    self.announced.add(number)

        await asyncio.gather(hear(connection), hear(connection.channel(1)))
        assert not (self.pages == POISON).any(), "a buffer was read after it was given back"


async def post(channel, request):
    pages, source = await channel.region("pages"), await channel.region("source")
    nbytes = request.nbytes
    target = source if request.is_refused else pages[request.number]
    return lambda: [
        source[:nbytes].read(request.target),
        target[:nbytes].write(request.source),
        channel.send(json.dumps([request.number, nbytes]).encode()),
    ]


def new_request(number, chance, refusals):
    nbytes = chance.choice([8, 20 * KIB, PAGE])
    buffers = page_of(number, nbytes), np.zeros(nbytes, np.uint8)
    return Request(number, nbytes, chance.random() < refusals, *buffers)


async def work(connection, task, seed, requests):
    chance = random.Random(f"{seed} {task}")
    for number in range(task * REQUESTS, (task + 1) * REQUESTS):
        request = new_request(number, chance, 0.15)
        try:
            start = await post(connection.channel(task % 2), request)
        except rdma.RdmaError:
            return
        requests.append(request)
        operations = start()
        try:
            async with asyncio.timeout(chance.choice([None, None, chance.random() / 300])):
                await connection.flush()
        except rdma.RdmaError:
            request.outcome = "failed"
            assert any(each.exception() for each in operations), "the failure of another task"
        except TimeoutError:
            request.outcome = "cancelled"
        else:
            request.outcome = "done"
            assert np.array_equal(request.target, SOURCE[: request.nbytes])
        finally:
            assert all(each.done() for each in operations)
            request.source[:] = request.target[:] = POISON


@pytest.mark.parametrize("seed", range(40))
async def test_every_operation_takes_effect_or_is_reported_to_its_task(seed):
    chance, requests = random.Random(seed), []
    async with rdma.Endpoint() as owner, rdma.Endpoint() as client:
        server, listener = Server(owner), await owner.listen(ANY_PORT)
        with Cable(*listener.urls) as first, Cable(*listener.urls) as second:
            connection = await client.connect(first.url, second.url)
            attending = asyncio.create_task(server.attend(accepted := await listener.accept()))
            tasks = [asyncio.create_task(work(connection, n, seed, requests)) for n in range(TASKS)]
            for _ in range(chance.randrange(8)):
                await asyncio.sleep(chance.random() / 200)
                chance.choice([first.cut, first.silence, first.mend, chance.choice(tasks).cancel])()
            first.mend()
            ending = chance.choice(["wait", "close", "peer closes", "abort", "peer aborts"])
            if ending == "wait":
                await asyncio.wait(tasks)
            elif "abort" in ending:
                (connection if ending == "abort" else accepted).abort()
            with contextlib.suppress(rdma.RdmaError):
                await (accepted if ending == "peer closes" else connection).close()
            await asyncio.wait(tasks)
            await attending
    assert not [task.exception() for task in tasks if not task.cancelled() and task.exception()]
    for request in requests:
        assert (request.target == POISON).all(), "data landed in a buffer that was given back"
        assert not (request.is_refused and request.outcome == "done")
        if request.outcome == "done":
            assert server.has_whole(request.number, request.nbytes)
            # After an abort, a message may be stranded behind one that never arrived.
            assert request.number in server.announced or "abort" in ending


async def post_and_exit(url, seed):
    """Returns what was posted. Nothing is awaited, and nothing closed."""

    async def work(task):
        for number in range(task * REQUESTS, (task + 1) * REQUESTS):
            request = new_request(number, chance, 0.03 * (seed % 2))
            (await post(connection.channel(task % 2), request))()
            posted.append([number, request.nbytes])

    chance, posted, connection = random.Random(seed), [], await rdma.Endpoint().connect(url)
    tasks = [asyncio.create_task(work(task)) for task in range(TASKS)]
    while len(posted) < 1 + seed * 3 and not all(task.done() for task in tasks):
        await asyncio.sleep(0)
    return posted


@pytest.mark.parametrize("seed", range(8))
@pytest.mark.slow
async def test_an_exit_at_any_moment_finishes_everything_or_fails(seed):
    async with rdma.Endpoint() as owner, owner.listen(ANY_PORT) as listener:
        server = Server(owner)
        with spawn(post_and_exit, *listener.urls, seed, stderr=subprocess.PIPE) as program:
            await server.attend(await listener.accept())
            posted, status = await program.hear(), await program.exit_status()
    is_complete = all(number in server.announced for number, _ in posted)
    assert status == (0 if is_complete else 1)
    assert is_complete or seed % 2
