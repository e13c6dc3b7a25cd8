"""A trainer that updates the weights of serving workers, while they go on generating.

A worker has two copies of the model. A generation pins the copy that is live when it begins, and
the trainer writes only into the other. Either side may be stopped and started again.

On one machine, with two workers:
    python push_weights.py
On several:
    trainer:  python push_weights.py --listen
    workers:  python push_weights.py --connect HOST
"""

import argparse
import asyncio
import contextlib
import itertools
import sys
from collections.abc import AsyncIterator, Sequence
from typing import TypeAlias

import numpy as np
import numpy.typing as npt

import aiotbrdma as rdma

Weights: TypeAlias = dict[str, npt.NDArray[np.float32]]

STEP_SECONDS, TOKEN_SECONDS, TOKENS = 0.05, 0.01, 20  # so a generation outlasts several steps


def new_model(value: float = 0) -> Weights:
    """In this toy every weight is the number of its step, so a mix of two versions would show."""
    return {f"layers.{n}": np.full((256, 256), value, np.float32) for n in range(8)}


class Trainer:
    def __init__(self, ep: rdma.Endpoint) -> None:
        self.version = 0
        self.snapshot: Weights = {}
        self.published = asyncio.Event()
        ep.handle("update", self.update)

    def publish(self, weights: Weights) -> None:
        """Waits for no worker. One that is slow skips versions."""
        # A new copy each time, since the last may still be on its way to a worker.
        self.snapshot = {name: tensor.copy() for name, tensor in weights.items()}
        self.version += 1
        self.published.set()

    async def update(self, conn: rdma.Connection, known: bytearray) -> bytes:
        """Writes a version newer than `known` into the worker's spare, and replies which."""
        while self.version <= int(known):
            self.published.clear()
            await self.published.wait()
        spare = await conn.region_dict("spare")
        version = self.version
        await spare.write(self.snapshot)
        return b"%d" % version


class Copy:
    def __init__(self) -> None:
        self.weights, self.readers = new_model(), 0


class Worker:
    def __init__(self, ep: rdma.Endpoint) -> None:
        self.ep, self.live, self.spare = ep, Copy(), Copy()
        self.loaded, self.unpinned = asyncio.Event(), asyncio.Event()

    @contextlib.asynccontextmanager
    async def pin(self) -> AsyncIterator[Weights]:
        """Gives the newest weights, which stay as they are until the block ends."""
        await self.loaded.wait()
        copy = self.live
        copy.readers += 1
        try:
            yield copy.weights
        finally:
            copy.readers -= 1
            self.unpinned.set()

    async def follow(self, urls: Sequence[str]) -> None:
        """Takes updates until it is cancelled. Without a trainer, the live copy serves on."""
        while True:
            try:
                async with self.ep.connect(*urls, timeout=None) as conn:
                    await self.take_updates(conn)
            except ConnectionError as error:
                print(f"reconnecting: {error}", flush=True)

    async def take_updates(self, conn: rdma.Connection) -> None:
        version = 0  # for each connection, since a trainer that has restarted counts anew
        while True:
            while self.spare.readers:  # generations that began before the last switch
                self.unpinned.clear()
                await self.unpinned.wait()
            # The trainer can write only inside this block, however it ends.
            async with self.ep.register_dict(self.spare.weights, "spare", access="w", peer=conn):
                version = int(await conn.call("update", b"%d" % version))
            self.live, self.spare = self.spare, self.live
            self.loaded.set()


async def generate(worker: Worker) -> list[int]:
    """Stands for a model's forward passes, and returns the steps whose weights they met."""
    steps: set[int] = set()
    async with worker.pin() as weights:
        for _ in range(TOKENS):
            for layer in weights.values():
                steps |= {int(layer.min()), int(layer.max())}
            await asyncio.sleep(TOKEN_SECONDS)
    return sorted(steps)


async def serve(urls: Sequence[str], generations: int | None = None) -> None:
    async with rdma.Endpoint() as ep, asyncio.TaskGroup() as tasks:
        worker = Worker(ep)
        following = tasks.create_task(worker.follow(urls))
        for _ in itertools.islice(itertools.count(), generations):
            print("generated with the weights of step", *await generate(worker), flush=True)
        following.cancel()


async def train(trainer: Trainer, first_step: int) -> None:
    for step in itertools.count(first_step):
        trainer.publish(new_model(step))
        await asyncio.sleep(STEP_SECONDS)


async def run_trainer(urls: Sequence[str], first_step: int, *, with_workers: bool) -> None:
    async with rdma.Endpoint() as ep:
        trainer = Trainer(ep)  # before it listens, so that the first call finds its handler
        listener = await ep.listen(*urls)
        print("listening on", *listener.urls, flush=True)
        training = asyncio.create_task(train(trainer, first_step))
        if with_workers:
            await asyncio.gather(*(serve(listener.urls, generations=3) for _ in range(2)))
            training.cancel()
        else:
            await training


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    role = parser.add_mutually_exclusive_group()
    role.add_argument("--listen", nargs="*", metavar="URL", help="train, on all rails or on these")
    role.add_argument(
        "--connect", nargs="+", metavar="HOST", help="the trainer, or its rails' URLs"
    )
    parser.add_argument("--first-step", type=int, default=1, help="where the trainer resumes")
    args = parser.parse_args()
    if args.connect:
        rdma.run(serve(args.connect))
    elif args.listen is not None:
        rdma.run(run_trainer(args.listen, args.first_step, with_workers=False))
    else:
        rdma.run(run_trainer(["tcp://127.0.0.1:0"], args.first_step, with_workers=True))


if __name__ == "__main__":
    try:
        main()
    except* (rdma.RdmaError, OSError, ValueError) as errors:
        sys.exit(f"Error: {errors.exceptions[0]}")
    except* KeyboardInterrupt:
        sys.exit(130)
