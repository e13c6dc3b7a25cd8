"""Move a paged KV cache from a prefill process to a decode process, a layer in each call.

The decoder says which of its pages are free. `remote[indices]` scatters a layer into them, and one
notification says that the layer is whole.

On one machine:
    python kv_cache.py
On two:
    decode:   python kv_cache.py --listen tcp://10.0.0.1:7471 tcp://10.0.1.1:7471
    prefill:  python kv_cache.py --connect tcp://10.0.0.1:7471 tcp://10.0.1.1:7471
"""

import argparse
import asyncio
import os
import sys
import time
import zlib

import numpy as np

import aiotbrdma as rdma

# A page has the shape that it has in Llama 3.1 8B: keys and values of 16 tokens, in 64 KiB.
LAYERS, POOL_PAGES, PROMPT_PAGES, PAGE = 8, 512, 256, (2, 16, 8, 128)


async def decode(urls: list[str]) -> None:
    async with rdma.Endpoint() as ep:
        pool = ep.empty((LAYERS, POOL_PAGES, *PAGE), np.float16)
        pool[:] = 0
        conn = await (await ep.listen(*urls)).accept()
        ep.register(pool, "pool", access="w", peer=conn)
        free_pages = np.random.default_rng().permutation(POOL_PAGES)[:PROMPT_PAGES]
        await conn.send(free_pages)
        # Attention could start on each layer as soon as its notification has come.
        checksums = [(await conn.notification()).imm for _ in range(LAYERS)]
        if checksums != [zlib.crc32(layer[free_pages].data) for layer in pool]:
            raise ValueError("the pages arrived wrong")
        print(f"all {LAYERS * PROMPT_PAGES} pages are in their places")


async def prefill(urls: list[str]) -> None:
    async with rdma.Endpoint() as ep:
        cache = ep.empty((LAYERS, PROMPT_PAGES, *PAGE), np.float16)
        for layer in cache:
            layer[:] = np.random.default_rng().random(layer.shape, np.float32)
        checksums = [zlib.crc32(layer.data) for layer in cache]
        conn = await ep.connect(*urls, timeout=60)
        pages = np.frombuffer(await conn.recv(), np.int64)
        pool = await conn.region("pool")
        began = time.perf_counter()
        for number, layer in enumerate(cache):
            pool[number][pages].write(layer, imm=checksums[number])
        await conn.flush()
        seconds = time.perf_counter() - began
        print(f"moved {cache.nbytes >> 20} MiB at {cache.nbytes * 8 / seconds / 1e9:.1f} Gbit/s")


async def prefill_for_own_decoder() -> None:
    url = f"shm://kv-cache-{os.getpid()}"
    decoder = await asyncio.create_subprocess_exec(sys.executable, __file__, "--listen", url)
    try:
        await prefill([url])
        if await decoder.wait():
            raise OSError("the decoder failed")
    finally:
        if decoder.returncode is None:
            decoder.kill()
            await decoder.wait()


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    role = parser.add_mutually_exclusive_group()
    role.add_argument("--listen", nargs="+", metavar="URL", help="decode, on these rails")
    role.add_argument("--connect", nargs="+", metavar="URL", help="prefill, over these rails")
    args = parser.parse_args()
    if args.listen:
        rdma.run(decode(args.listen))
    else:
        rdma.run(prefill(args.connect) if args.connect else prefill_for_own_decoder())


if __name__ == "__main__":
    try:
        main()
    except (rdma.RdmaError, OSError, ValueError) as error:
        sys.exit(f"Error: {error}")
    except KeyboardInterrupt:
        sys.exit(130)
