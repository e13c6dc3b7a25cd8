"""A parameter server that trains a classifier on scikit-learn's handwritten digits.

Workers read the weights and accumulate their gradients one-sidedly. They may die and join.

On one machine, with three workers:
    python parameter_server.py [--asynchronous] [--checkpoint FILE]
On several:
    server:  python parameter_server.py --listen tcp://10.0.0.1:7471 tcp://10.0.1.1:7471
    worker:  python parameter_server.py --connect tcp://10.0.0.1:7471 tcp://10.0.1.1:7471
"""

import argparse
import asyncio
import contextlib
import io
import os
import sys
import zipfile
from pathlib import Path
from typing import TypeAlias

import aiofiles
import aiofiles.os
import numpy as np
import numpy.typing as npt
from sklearn.datasets import load_digits

import aiotbrdma as rdma

Floats: TypeAlias = npt.NDArray[np.float32]

PIXELS, HIDDEN, CLASSES = 65, 64, 10  # the last pixel is always 1, and serves as the bias
PARAMETERS = (PIXELS + CLASSES) * HIDDEN
BATCH, LEARNING_RATE, REPORT_EVERY, PEER_TIMEOUT = 64, 0.2, 300, 5.0

digits = load_digits()
order = np.random.default_rng(0).permutation(len(digits.target))
IMAGES = np.c_[digits.data / 16, np.ones(len(order))].astype(np.float32)[order]
LABELS = digits.target[order]
TRAINING = len(order) * 4 // 5  # the others are the test set


def forward(weights: Floats, images: Floats) -> tuple[Floats, Floats]:
    layers = weights.reshape(-1, HIDDEN)
    hidden = np.maximum(images @ layers[:PIXELS], 0)
    return hidden, hidden @ layers[PIXELS:].T


def gradient(weights: Floats, random: np.random.Generator) -> Floats:
    batch = random.integers(TRAINING, size=BATCH)
    hidden, scores = forward(weights, IMAGES[batch])
    errors = np.exp(scores - scores.max(axis=1, keepdims=True))
    errors /= errors.sum(axis=1, keepdims=True)
    errors[np.arange(BATCH), LABELS[batch]] -= 1
    blame = errors @ weights.reshape(-1, HIDDEN)[PIXELS:] * (hidden > 0)
    layers: Floats = np.concatenate([IMAGES[batch].T @ blame, errors.T @ hidden]) / BATCH
    return layers.reshape(-1)


def accuracy(weights: Floats) -> float:
    return float(
        np.mean(forward(weights, IMAGES[TRAINING:])[1].argmax(axis=1) == LABELS[TRAINING:])
    )


async def work(urls: list[str]) -> None:
    random = np.random.default_rng()
    async with rdma.Endpoint(peer_timeout=PEER_TIMEOUT) as ep:
        conn = await ep.connect(*urls, timeout=60)
        weights, steps = await conn.region("weights"), await conn.region("steps")
        with contextlib.suppress(rdma.ConnectionClosedError):  # the training is over
            if token := await conn.recv():
                slot = conn.attach(bytes(token))
                while True:
                    await conn.recv()
                    await slot.accumulate(gradient(await weights.read(), random), imm=0)
            while True:
                await weights.accumulate(-LEARNING_RATE * gradient(await weights.read(), random))
                await steps[0].fetch_add(1)


class Server:
    def __init__(self, ep: rdma.Endpoint, *, asynchronous: bool) -> None:
        self.ep, self.asynchronous = ep, asynchronous
        self.weights = np.random.default_rng(0).normal(0, 0.125, PARAMETERS).astype(np.float32)
        self.steps = np.zeros(1, np.int64)
        self.slots: dict[rdma.Connection, Floats] = {}

    async def look_after(self, conn: rdma.Connection) -> None:
        """A gradient goes to its worker's own slot, so half of one never reaches the weights."""
        slot = np.zeros(PARAMETERS, np.float32)
        with contextlib.suppress(rdma.RdmaError):
            region = self.ep.register(slot, access="a", peer=conn)  # it ends with the connection
            await conn.send(b"" if self.asynchronous else region.token)
            self.slots[conn] = slot
            print(f"{conn.peer} has joined", flush=True)
            await conn.wait_closed()
            del self.slots[conn]
            print(f"{conn.peer} is gone", flush=True)

    async def collect(self, conn: rdma.Connection, slot: Floats) -> Floats | None:
        slot[:] = 0
        try:
            await conn.send(b"")
            await conn.notification()  # which comes only when all of the gradient has landed
        except rdma.RdmaError:
            return None
        return slot

    async def train_until(self, step: int) -> None:
        while self.steps[0] < step:
            if self.asynchronous or not self.slots:
                await asyncio.sleep(0.005)
                continue
            slots = await asyncio.gather(*(self.collect(*pair) for pair in self.slots.items()))
            if whole := [slot for slot in slots if slot is not None]:
                self.weights -= LEARNING_RATE * np.mean(whole, axis=0)
                self.steps += 1

    async def save(self, path: Path) -> None:
        np.savez(content := io.BytesIO(), version=1, weights=self.weights, steps=self.steps)
        draft = path.with_name(f"{path.name}.partial")
        async with aiofiles.open(draft, "wb") as file:
            await file.write(content.getvalue())
        await aiofiles.os.replace(draft, path)

    async def load(self, path: Path) -> None:
        async with aiofiles.open(path, "rb") as file:
            content = io.BytesIO(await file.read())
        try:
            saved = np.load(content)
            self.weights[:], self.steps[:] = saved["weights"], saved["steps"]
        except (ValueError, LookupError, EOFError, zipfile.BadZipFile):
            raise ValueError(f"{path} is no checkpoint of this model; name another file") from None
        print(f"resuming at step {self.steps[0]}", flush=True)


async def serve(urls: list[str], args: argparse.Namespace) -> None:
    async with rdma.Endpoint(peer_timeout=PEER_TIMEOUT) as ep:
        server = Server(ep, asynchronous=args.asynchronous)
        if args.checkpoint and args.checkpoint.exists():
            await server.load(args.checkpoint)
        ep.register(server.weights, "weights", access="ra" if args.asynchronous else "r")
        ep.register(server.steps, "steps", access="a")
        listener = await ep.listen(*urls)
        print("listening on", *listener.urls, flush=True)
        admitting = asyncio.create_task(listener.serve(server.look_after))
        while len(server.slots) < args.workers:
            await asyncio.sleep(0.01)
        while server.steps[0] < args.steps:
            await server.train_until(min(int(server.steps[0]) + REPORT_EVERY, args.steps))
            print(f"step {server.steps[0]}: accuracy {accuracy(server.weights):.1%}", flush=True)
            if args.checkpoint:
                await server.save(args.checkpoint)
        admitting.cancel()
    print(f"test accuracy: {accuracy(server.weights):.1%}")


async def serve_own_workers(args: argparse.Namespace) -> None:
    url = f"shm://parameters-{os.getpid()}"
    command = (sys.executable, __file__, "--connect", url)
    workers = [await asyncio.create_subprocess_exec(*command) for _ in range(args.workers)]
    try:
        await serve([url], args)
    finally:
        for worker in workers:
            with contextlib.suppress(ProcessLookupError):
                worker.kill()
            await worker.wait()


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    role = parser.add_mutually_exclusive_group()
    role.add_argument("--listen", nargs="+", metavar="URL", help="be the server, on these rails")
    role.add_argument("--connect", nargs="+", metavar="URL", help="be a worker, over these rails")
    parser.add_argument("--asynchronous", action="store_true", help="no worker waits for another")
    parser.add_argument("--workers", type=int, default=3, help="how many the training starts with")
    parser.add_argument("--steps", type=int, default=3000)
    parser.add_argument("--checkpoint", type=Path, help="resume from this file, and save to it")
    args = parser.parse_args()
    if args.connect:
        rdma.run(work(args.connect))
    else:
        rdma.run(serve(args.listen, args) if args.listen else serve_own_workers(args))


if __name__ == "__main__":
    try:
        main()
    except (rdma.RdmaError, OSError, ValueError) as error:
        sys.exit(f"Error: {error}")
    except KeyboardInterrupt:
        sys.exit(130)
