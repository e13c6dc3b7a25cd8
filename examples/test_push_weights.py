"""Tests of push_weights.py, to start your own from. They need no root, hardware or network.

pip install pytest pytest-asyncio pytest-timeout
pytest test_push_weights.py
"""

import asyncio
import contextlib
from collections.abc import AsyncIterator

import pytest
import pytest_asyncio
from push_weights import Trainer, Weights, Worker, new_model

from aiotbrdma.testing import Pair, connected_pair, eventually

pytestmark = pytest.mark.asyncio


@pytest_asyncio.fixture
async def pair() -> AsyncIterator[Pair]:
    async with connected_pair(rails=1) as pair:
        yield pair


@contextlib.asynccontextmanager
async def following(pair: Pair, url: str) -> AsyncIterator[Worker]:
    worker = Worker(pair.client)
    async with asyncio.TaskGroup() as tasks:
        task = tasks.create_task(worker.follow([url]))
        yield worker
        task.cancel()


def steps_in(weights: Weights) -> set[int]:
    return {int(end) for layer in weights.values() for end in (layer.min(), layer.max())}


async def reaches(worker: Worker, step: int) -> None:
    await eventually(lambda: steps_in(worker.live.weights) == {step})


async def test_a_generation_keeps_its_version_through_many_steps(pair: Pair) -> None:
    trainer, url = Trainer(pair.server), pair.listener.urls[0]
    trainer.publish(new_model(1))
    async with following(pair, url) as busy, following(pair, url) as idle:
        async with busy.pin() as old:
            trainer.publish(new_model(2))
            await reaches(busy, 2)
            async with busy.pin() as new:
                for step in range(3, 20):
                    trainer.publish(new_model(step))
                    await reaches(idle, step)  # the busy worker holds up nobody
                    assert (steps_in(old), steps_in(new)) == ({1}, {2})
        await reaches(busy, 19)


async def test_an_update_that_breaks_off_halfway_is_never_served(pair: Pair) -> None:
    trainer, cable = Trainer(pair.server), pair.cables[0]
    trainer.publish(new_model(1))
    async with following(pair, cable.url) as worker:
        await reaches(worker, 1)
        cable.slow(50_000)
        trainer.publish(new_model(2))
        await eventually(lambda: len(steps_in(worker.spare.weights)) > 1)
        cable.cut()
        for conn in pair.client.connections:
            conn.abort()
        await eventually(lambda: not pair.client.connections)
        async with worker.pin() as weights:
            assert steps_in(weights) == {1}
        cable.mend()
        await reaches(worker, 2)


async def test_the_trainer_may_change_its_weights_once_it_has_published(pair: Pair) -> None:
    trainer, model = Trainer(pair.server), new_model(1)
    trainer.publish(model)
    model["layers.0"] += 1
    async with following(pair, pair.listener.urls[0]) as worker, worker.pin() as weights:
        assert steps_in(weights) == {1}
