"""A server that keeps the KV caches of prompts, for clients that come and go.

Each layer is laid out as in vLLM: (keys and values, pages, tokens, heads, numbers of a head).
The server only hands out pages. Clients move the bytes themselves, from page to page.

On one machine, with a prefill client and two decode clients that have half the heads each:
    python kv_cache.py
On two:
    server:   python kv_cache.py --listen
    clients:  python kv_cache.py --connect HOST
"""

import argparse
import asyncio
import json
import sys
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any, Self, TypeAlias

import numpy as np
import numpy.typing as npt

import aiotbrdma as rdma

Cache: TypeAlias = Mapping[str, npt.NDArray[Any]]

# A page is as in Llama 3.1 8B.
LAYERS, TOKENS, HEADS, HEAD_SIZE = 8, 16, 8, 128
ALL_HEADS = slice(None)


def new_cache(pages: int, heads: int = HEADS) -> Cache:
    shape = (2, pages, TOKENS, heads, HEAD_SIZE)
    return {f"layers.{layer}": np.zeros(shape, np.float16) for layer in range(LAYERS)}


class Server:
    """When pages run out, it forgets the prompts that were used longest ago."""

    def __init__(self, ep: rdma.Endpoint, pages: int) -> None:
        ep.register_dict(new_cache(pages), "kv", access="rw")
        self.free = list(range(pages))
        self.prompts: dict[str, list[int]] = {}
        self.readers: Counter[str] = Counter()

    async def attend(self, conn: rdma.Connection) -> None:
        async for message in conn:
            request = json.loads(message)
            if "store" in request:
                await self.store(conn, request["store"], request["pages"])
            else:
                await self.lend(conn, request["fetch"])

    def allocate(self, count: int) -> list[int] | None:
        idle = [prompt for prompt in self.prompts if not self.readers[prompt]]
        if not 0 <= count <= len(self.free) + sum(len(self.prompts[prompt]) for prompt in idle):
            return None
        while len(self.free) < count:
            self.free += self.prompts.pop(idle.pop(0))
        return [self.free.pop() for _ in range(count)]

    async def store(self, conn: rdma.Connection, prompt: str, count: int) -> None:
        pages = self.allocate(count)
        try:
            await conn.send(json.dumps(pages).encode())
            await conn.recv()  # a message arrives only after all earlier writes have landed
            if pages is not None and prompt not in self.prompts:
                self.prompts[prompt], pages = pages, None
        finally:
            self.free += pages or []  # also if the client has died halfway
        await conn.send(b"")

    async def lend(self, conn: rdma.Connection, prompt: str) -> None:
        if (pages := self.prompts.pop(prompt, None)) is not None:
            self.prompts[prompt] = pages
        self.readers[prompt] += 1
        try:
            await conn.send(json.dumps(pages).encode())
            await conn.recv()
        finally:
            self.readers -= Counter([prompt])
        await conn.send(b"")


class Client:
    """One call at a time. Close the connection after one that was cancelled or has failed."""

    def __init__(self, conn: rdma.Connection, remote: rdma.RemoteDict) -> None:
        self.conn, self.remote = conn, remote

    @classmethod
    async def on(cls, conn: rdma.Connection) -> Self:
        return cls(conn, await conn.region_dict("kv"))

    async def ask(self, **request: object) -> list[int] | None:
        await self.conn.send(json.dumps(request).encode())
        places: list[int] | None = json.loads(await self.conn.recv())
        return places

    async def finish(self) -> None:
        await self.conn.flush()
        await self.conn.send(b"")
        await self.conn.recv()

    async def store(self, prompt: str, cache: Cache, pages: Sequence[int]) -> bool:
        """Stores these pages of the cache. Returns False if the server has no room."""
        if (places := await self.ask(store=prompt, pages=len(pages))) is not None:
            for name, layer in cache.items():
                for half in range(2):
                    self.remote[name][half, places].write(layer[half], rows=pages)
        await self.finish()
        return places is not None

    async def fetch(
        self, prompt: str, cache: Cache, pages: Sequence[int], heads: slice = ALL_HEADS
    ) -> bool:
        """Fetches some heads into these pages. Returns False if the server lacks the prompt."""
        if (places := await self.ask(fetch=prompt)) is not None:
            for name, layer in cache.items():
                for half in range(2):
                    self.remote[name][half, places, :, heads].read(layer[half], rows=pages)
        await self.finish()
        return places is not None


async def prefill_and_decode(urls: Sequence[str]) -> None:
    random, computed = np.random.default_rng(), new_cache(256)
    for layer in computed.values():
        layer[:] = random.random(layer.shape, np.float32)
    prompt = f"prompt {random.integers(10**9)}"
    async with rdma.Endpoint() as ep:
        async with ep.connect(*urls, timeout=60) as conn:
            await (await Client.on(conn)).store(prompt, computed, range(256))
        for heads in (slice(0, HEADS // 2), slice(HEADS // 2, HEADS)):
            cache, free_pages = new_cache(512, HEADS // 2), random.permutation(512)[:256].tolist()
            async with ep.connect(*urls) as conn:
                await (await Client.on(conn)).fetch(prompt, cache, free_pages, heads)
            for name, layer in cache.items():
                if not np.array_equal(layer[:, free_pages], computed[name][:, :, :, heads]):
                    raise ValueError("the pages arrived wrong")
    print(f"all {LAYERS * 256} pages are in their places")


async def serve(urls: Sequence[str], *, with_clients: bool) -> None:
    async with rdma.Endpoint() as ep, ep.listen(*urls) as listener:
        serving = asyncio.create_task(listener.serve(Server(ep, pages=512).attend))
        if with_clients:
            await prefill_and_decode(listener.urls)
            await listener.close()
        await serving


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    role = parser.add_mutually_exclusive_group()
    role.add_argument("--listen", nargs="*", metavar="URL", help="serve, on all rails or on these")
    role.add_argument("--connect", nargs="+", metavar="HOST", help="the server, or its rails' URLs")
    args = parser.parse_args()
    if args.connect:
        rdma.run(prefill_and_decode(args.connect))
    elif args.listen is not None:
        rdma.run(serve(args.listen, with_clients=False))
    else:
        rdma.run(serve(["tcp://127.0.0.1:0"], with_clients=True))


if __name__ == "__main__":
    try:
        main()
    except (rdma.RdmaError, OSError, ValueError) as error:
        sys.exit(f"Error: {error}")
    except KeyboardInterrupt:
        sys.exit(130)
