"""A server that keeps the KV caches of prompts, for clients that come and go.

Each layer is laid out as in vLLM: (keys and values, pages, tokens, heads, numbers of a head).
Calls do the bookkeeping, and reads move the bytes from page to page. Neither side writes: the one
that owns the pages reads into them, so it knows when nothing more can land there.

On one machine, with a prefill client and two decode clients that have half the heads each:
    python kv_cache.py
On two:
    server:   python kv_cache.py --listen
    clients:  python kv_cache.py --connect HOST
"""

import argparse
import itertools
import json
import sys
import uuid
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Self, TypeAlias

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


async def read_pages(
    remote: rdma.RemoteDict,
    theirs: Sequence[int],
    cache: Cache,
    ours: Sequence[int],
    heads: slice = ALL_HEADS,
) -> None:
    # Without the batch, a cancelled request's reads would land in the next request's pages.
    async with rdma.batch():
        for name, layer in cache.items():
            for half in range(2):
                remote[name][half, theirs, :, heads].read(layer[half], rows=ours)


class Entry(NamedTuple):
    serial: int  # it differs if the prompt was forgotten and stored again
    pages: list[int]


class Server:
    """When pages run out, it forgets the prompts that were used longest ago."""

    def __init__(self, ep: rdma.Endpoint, pages: int) -> None:
        self.cache, self.free = new_cache(pages), list(range(pages))
        self.prompts: dict[str, Entry] = {}
        self.serials = itertools.count()
        ep.register_dict(self.cache, "kv", access="r")
        ep.handle("find", self.find)
        ep.handle("store", self.store)

    def allocate(self, count: int) -> list[int] | None:
        if count > len(self.free) + sum(len(entry.pages) for entry in self.prompts.values()):
            return None
        while len(self.free) < count:
            self.free += self.prompts.pop(next(iter(self.prompts))).pages
        return [self.free.pop() for _ in range(count)]

    async def find(self, conn: rdma.Connection, request: bytearray) -> bytes:
        if entry := self.prompts.pop(prompt := request.decode(), None):
            self.prompts[prompt] = entry  # now it is the last to be forgotten
        return json.dumps(entry).encode()

    async def store(self, conn: rdma.Connection, request: bytearray) -> bytes:
        prompt, region, theirs = json.loads(request)
        if (ours := self.allocate(len(theirs))) is None:
            return b"no room"
        try:
            await read_pages(await conn.region_dict(region), theirs, self.cache, ours)
            if prompt not in self.prompts:
                self.prompts[prompt], ours = Entry(next(self.serials), ours), []
        except rdma.AccessError:
            raise rdma.CallError("the client has taken its pages back") from None
        finally:
            self.free += ours  # also if the client has hung up, or died halfway
        return b"stored"


class Client:
    """Any number of calls may run at once. However one ends, its pages are the caller's again."""

    def __init__(self, ep: rdma.Endpoint, conn: rdma.Connection, remote: rdma.RemoteDict) -> None:
        self.ep, self.conn, self.remote = ep, conn, remote

    @classmethod
    async def on(cls, ep: rdma.Endpoint, conn: rdma.Connection) -> Self:
        return cls(ep, conn, await conn.region_dict("kv"))

    async def store(self, prompt: str, cache: Cache, pages: Sequence[int]) -> bool:
        """Stores these pages of the cache. Returns False if the server has no room."""
        region = uuid.uuid4().hex
        request = json.dumps([prompt, region, list(pages)]).encode()
        # The server hears of a cancellation late. Closing the region stops its reads at once.
        async with self.ep.register_dict(cache, region, access="r", peer=self.conn):
            return await self.conn.call("store", request) == b"stored"

    async def fetch(
        self, prompt: str, cache: Cache, pages: Sequence[int], heads: slice = ALL_HEADS
    ) -> bool:
        """Fetches some heads into these pages. After False, they hold nothing of use."""
        if not (entry := await self.find(prompt)):
            return False
        await read_pages(self.remote, entry.pages, cache, pages, heads)
        # If the server has forgotten the prompt meanwhile, we may have read its successor.
        return await self.find(prompt) == entry

    async def find(self, prompt: str) -> Entry | None:
        entry = json.loads(await self.conn.call("find", prompt.encode()))
        return Entry(*entry) if entry else None


async def prefill_and_decode(urls: Sequence[str]) -> None:
    random, computed = np.random.default_rng(), new_cache(256)
    for layer in computed.values():
        layer[:] = random.random(layer.shape, np.float32)
    prompt = f"prompt {random.integers(10**9)}"
    async with rdma.Endpoint() as ep:
        async with ep.connect(*urls, timeout=60) as conn:
            await (await Client.on(ep, conn)).store(prompt, computed, range(256))
        for heads in (slice(0, HEADS // 2), slice(HEADS // 2, HEADS)):
            cache, free_pages = new_cache(512, HEADS // 2), random.permutation(512)[:256].tolist()
            async with ep.connect(*urls) as conn:
                await (await Client.on(ep, conn)).fetch(prompt, cache, free_pages, heads)
            for name, layer in cache.items():
                if not np.array_equal(layer[:, free_pages], computed[name][:, :, :, heads]):
                    raise ValueError("the pages arrived wrong")
    print(f"all {LAYERS * 256} pages are in their places")


async def serve(urls: Sequence[str], *, with_clients: bool) -> None:
    async with rdma.Endpoint() as ep:
        Server(ep, pages=512)  # before it listens, so that the first call finds its handler
        listener = await ep.listen(*urls)
        if with_clients:
            await prefill_and_decode(listener.urls)
        else:
            await listener.serve(rdma.Connection.wait_closed)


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
