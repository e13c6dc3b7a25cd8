"""A parameter server that trains a classifier on scikit-learn's handwritten digits.

Workers read the weights and accumulate their gradients one-sidedly. They may die and join.
The model also has an embedding table, of which a step uses few rows. Its rows are spread over
shards, and a worker reads and changes just those that it uses, without waiting for the others.
So one that dies may leave some of its rows changed, and others not.

On one machine, with three workers and two shards:
    python parameter_server.py [--asynchronous] [--checkpoint FILE]
On several:
    server:  python parameter_server.py --listen tcp://10.0.0.1:7471 tcp://10.0.1.1:7471
    worker:  python parameter_server.py --connect tcp://10.0.0.1:7471 tcp://10.0.1.1:7471
There the server holds the table itself, unless you start shards and name each to it:
    shard:   python parameter_server.py --hold tcp://10.0.0.2:7471
    server:  python parameter_server.py --listen ... --shard tcp://10.0.0.2:7471 --shard ...
"""

import argparse
import asyncio
import contextlib
import io
import json
import os
import sys
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import TypeAlias

import aiofiles
import aiofiles.os
import numpy as np
import numpy.typing as npt
from sklearn.datasets import load_digits

import aiotbrdma as rdma

Floats: TypeAlias = npt.NDArray[np.float32]
Ids: TypeAlias = npt.NDArray[np.int64]

PIXELS, HIDDEN, CLASSES = 65, 64, 10  # the last pixel is always 1, and serves as the bias
PARAMETERS = (PIXELS + CLASSES) * HIDDEN
LINES, PATTERNS = 8, 256  # the table has a row for each pattern of ink in each line of an image
BATCH, LEARNING_RATE, ROW_RATE, REPORT_EVERY, PEER_TIMEOUT = 64, 0.2, 0.05, 300, 5.0

digits = load_digits()
order = np.random.default_rng(0).permutation(len(digits.target))
IMAGES = np.c_[digits.data / 16, np.ones(len(order))].astype(np.float32)[order]
IDS = np.packbits(digits.images > 7, axis=2)[order, :, 0] + PATTERNS * np.arange(LINES)
LABELS = digits.target[order]
TRAINING = len(order) * 4 // 5  # the others are the test set


def forward(weights: Floats, images: Floats, rows: Floats) -> tuple[Floats, Floats]:
    layers = weights.reshape(-1, HIDDEN)
    hidden = np.maximum(images @ layers[:PIXELS], 0)
    return hidden, hidden @ layers[PIXELS:].T + rows.reshape(-1, LINES, CLASSES).sum(axis=1)


def gradients(weights: Floats, rows: Floats, batch: Ids) -> tuple[Floats, Floats]:
    """Those of the weights, and of the rows."""
    hidden, scores = forward(weights, IMAGES[batch], rows)
    errors = np.exp(scores - scores.max(axis=1, keepdims=True))
    errors /= errors.sum(axis=1, keepdims=True)
    errors[np.arange(BATCH), LABELS[batch]] -= 1
    errors /= BATCH
    blame = errors @ weights.reshape(-1, HIDDEN)[PIXELS:] * (hidden > 0)
    layers = np.concatenate([IMAGES[batch].T @ blame, errors.T @ hidden])
    return layers.reshape(-1), errors.repeat(LINES, axis=0)


def accuracy(weights: Floats, table: Floats) -> float:
    _, scores = forward(weights, IMAGES[TRAINING:], table[IDS[TRAINING:]])
    return float(np.mean(scores.argmax(axis=1) == LABELS[TRAINING:]))


class ShardedTable:
    """Of n shards, number `id % n` holds a row, at `id // n`. Ids may repeat."""

    def __init__(self, shards: list[rdma.RemoteRegion]) -> None:
        self.shards = shards

    def split(self, ids: Ids) -> Iterator[tuple[rdma.RemoteRegion, Ids]]:
        """Gives each shard's rows among `ids`, and their positions in `ids`."""
        places, owners = np.divmod(ids, len(self.shards))
        for number, shard in enumerate(self.shards):
            positions = np.flatnonzero(owners == number)
            yield shard[places[positions]], positions

    async def read(self, ids: Ids) -> Floats:
        rows = np.empty((len(ids), CLASSES), np.float32)
        async with rdma.batch():
            for remote, positions in self.split(ids):
                remote.read(rows, rows=positions)
        return rows

    async def add(self, ids: Ids, changes: Floats) -> None:
        async with rdma.batch():
            for remote, positions in self.split(ids):
                remote.accumulate(changes, rows=positions)


async def hold(urls: list[str]) -> None:
    """A shard gets its rows from the server. From then on its engine does all the work."""
    async with rdma.Endpoint(peer_timeout=PEER_TIMEOUT) as ep, ep.listen(*urls) as listener:
        print("holding rows on", *listener.urls, flush=True)
        server = await listener.accept()  # workers come later, since the server names us to them
        rows = np.frombuffer(await server.recv(), np.float32).reshape(-1, CLASSES)
        ep.register(rows, "rows", access="ra")
        if error := await server.wait_closed():
            raise error


async def work(urls: list[str]) -> None:
    random = np.random.default_rng()
    async with rdma.Endpoint(peer_timeout=PEER_TIMEOUT) as ep:
        conn = await ep.connect(*urls, timeout=60)
        weights, steps = await conn.region("weights"), await conn.region("steps")
        shards = [await ep.connect(*rails) for rails in json.loads(await conn.call("shards"))]
        table = ShardedTable([await shard.region("rows") for shard in shards or [conn]])

        async def learn() -> Floats:
            """Updates the rows that a batch uses, and returns the gradient of the weights."""
            batch = random.integers(TRAINING, size=BATCH)
            ids = IDS[batch].reshape(-1)
            dense, sparse = gradients(await weights.read(), await table.read(ids), batch)
            await table.add(ids, -ROW_RATE * sparse)
            return dense

        with contextlib.suppress(rdma.ConnectionClosedError):  # the training is over
            if token := await conn.recv():
                slot = conn.attach(token)
                while True:
                    await conn.recv()
                    await slot.accumulate(await learn(), imm=0)
            while True:
                await weights.accumulate(-LEARNING_RATE * await learn())
                await steps[0].fetch_add(1)


class Server:
    def __init__(self, ep: rdma.Endpoint, *, asynchronous: bool) -> None:
        self.ep, self.asynchronous = ep, asynchronous
        self.weights = np.random.default_rng(0).normal(0, 0.125, PARAMETERS).astype(np.float32)
        self.steps = np.zeros(1, np.int64)
        self.slots: dict[rdma.Connection, Floats] = {}
        self.table = np.zeros((LINES * PATTERNS, CLASSES), np.float32)
        self.shards: dict[rdma.Connection, rdma.RemoteRegion] = {}

    async def spread_table(self, shards: list[list[str]]) -> None:
        async def name_shards(conn: rdma.Connection, request: bytearray) -> bytes:
            return json.dumps(shards).encode()

        self.ep.handle("shards", name_shards)
        for number, rails in enumerate(shards):
            conn = await self.ep.connect(*rails, timeout=60)
            await conn.send(self.table[number :: len(shards)])
            self.shards[conn] = await conn.region("rows", timeout=60)
        if not shards:
            self.ep.register(self.table, "rows", access="ra")

    async def gather_table(self) -> None:
        """A checkpoint holds the whole table, so a run may resume with any number of shards."""
        async with rdma.batch():
            for number, rows in enumerate(self.shards.values()):
                rows.read(self.table[number :: len(self.shards)])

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
            if lost := [conn.peer for conn in self.shards if conn.closed]:
                raise ConnectionError(f"shard {lost[0]} is lost; start again from a checkpoint")
            if self.asynchronous or not self.slots:
                await asyncio.sleep(0.005)
                continue
            slots = await asyncio.gather(*(self.collect(*pair) for pair in self.slots.items()))
            if whole := [slot for slot in slots if slot is not None]:
                self.weights -= LEARNING_RATE * np.mean(whole, axis=0)
                self.steps += 1

    async def save(self, path: Path) -> None:
        content = io.BytesIO()
        np.savez(content, version=2, weights=self.weights, steps=self.steps, table=self.table)
        draft = path.with_name(f"{path.name}.partial")
        async with aiofiles.open(draft, "wb") as file:
            await file.write(content.getvalue())
            await file.flush()
            await asyncio.to_thread(os.fsync, file.fileno())  # or a crash could lose both files
        await aiofiles.os.replace(draft, path)

    async def load(self, path: Path) -> None:
        async with aiofiles.open(path, "rb") as file:
            content = io.BytesIO(await file.read())
        try:
            saved = np.load(content)
            self.weights[:], self.steps[:] = saved["weights"].reshape(PARAMETERS), saved["steps"]
            if saved["version"] > 1:  # version 1 has no table, and rows of zeros change no score
                self.table[:] = saved["table"].reshape(self.table.shape)
        except (ValueError, LookupError, EOFError, zipfile.BadZipFile):
            raise ValueError(f"{path} is no checkpoint of this model; name another file") from None
        print(f"resuming at step {self.steps[0]}", flush=True)


async def serve(urls: list[str], shards: list[list[str]], args: argparse.Namespace) -> None:
    async with rdma.Endpoint(peer_timeout=PEER_TIMEOUT) as ep:
        server = Server(ep, asynchronous=args.asynchronous)
        if args.checkpoint and args.checkpoint.exists():
            await server.load(args.checkpoint)
        ep.register(server.weights, "weights", access="ra" if args.asynchronous else "r")
        ep.register(server.steps, "steps", access="a")
        await server.spread_table(shards)
        listener = await ep.listen(*urls)
        print("listening on", *listener.urls, flush=True)
        admitting = asyncio.create_task(listener.serve(server.look_after))
        while len(server.slots) < args.workers:
            await asyncio.sleep(0.01)
        while server.steps[0] < args.steps:
            await server.train_until(min(int(server.steps[0]) + REPORT_EVERY, args.steps))
            await server.gather_table()
            score = accuracy(server.weights, server.table)
            print(f"step {server.steps[0]}: accuracy {score:.1%}", flush=True)
            if args.checkpoint:
                await server.save(args.checkpoint)
        admitting.cancel()
    print(f"test accuracy: {accuracy(server.weights, server.table):.1%}")


async def serve_own_workers(args: argparse.Namespace) -> None:
    url = f"shm://parameters-{os.getpid()}"
    own_shards = [] if args.shard else [[f"{url}-shard-{number}"] for number in range(2)]
    command = (sys.executable, __file__, "--connect", url)
    workers = [await asyncio.create_subprocess_exec(*command) for _ in range(args.workers)]
    try:
        await asyncio.gather(serve([url], args.shard or own_shards, args), *map(hold, own_shards))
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
    role.add_argument("--hold", nargs="+", metavar="URL", help="be a shard, on these rails")
    parser.add_argument(
        "--shard", nargs="+", action="append", default=[], metavar="URL", help="one shard's rails"
    )
    parser.add_argument("--asynchronous", action="store_true", help="no worker waits for another")
    parser.add_argument("--workers", type=int, default=3, help="how many the training starts with")
    parser.add_argument("--steps", type=int, default=3000)
    parser.add_argument("--checkpoint", type=Path, help="resume from this file, and save to it")
    args = parser.parse_args()
    if args.connect:
        rdma.run(work(args.connect))
    elif args.hold:
        rdma.run(hold(args.hold))
    else:
        rdma.run(serve(args.listen, args.shard, args) if args.listen else serve_own_workers(args))


if __name__ == "__main__":
    try:
        main()
    except (rdma.RdmaError, OSError, ValueError) as error:
        sys.exit(f"Error: {error}")
    except KeyboardInterrupt:
        sys.exit(130)
