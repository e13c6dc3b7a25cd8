"""A parameter server: workers read the weights and write their gradients one-sidedly.

python parameter_server.py    # a server and three workers fit a linear model
"""

import asyncio
import multiprocessing
import os

import numpy as np

import aiotbrdma as rdma

FEATURES, WORKERS, STEPS, LEARNING_RATE = 256, 3, 100, 0.3
TRUTH = np.random.default_rng(0).standard_normal(FEATURES)


async def work(url: str, rank: int) -> None:
    random = np.random.default_rng(rank + 1)
    async with rdma.Endpoint() as ep:
        conn = await ep.connect(url)
        weights, gradients = await conn.region("weights"), await conn.region("gradients")
        for step in range(STEPS):
            await conn.recv()
            inputs = random.standard_normal((256, FEATURES))
            errors = inputs @ (await weights.read() - TRUTH)
            await gradients[rank].write(inputs.T @ errors / len(inputs), imm=step)


async def serve(url: str) -> None:
    weights, gradients = np.zeros(FEATURES), np.zeros((WORKERS, FEATURES))
    async with rdma.Endpoint() as ep:
        ep.register(weights, "weights")
        ep.register(gradients, "gradients", access="w")
        listener = await ep.listen(url)
        workers = [await listener.accept() for _ in range(WORKERS)]
        for _ in range(STEPS):
            await asyncio.gather(*(conn.send(b"") for conn in workers))
            await asyncio.gather(*(conn.notification() for conn in workers))
            weights -= LEARNING_RATE * gradients.mean(axis=0)
    print(f"largest error after {STEPS} steps: {np.abs(weights - TRUTH).max():.1e}")


def run_worker(url: str, rank: int) -> None:
    rdma.run(work(url, rank))


if __name__ == "__main__":
    url = f"shm://parameters-{os.getpid()}"
    for rank in range(WORKERS):
        multiprocessing.get_context("spawn").Process(target=run_worker, args=(url, rank)).start()
    rdma.run(serve(url))
