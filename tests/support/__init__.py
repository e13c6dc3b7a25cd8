"""What the tests share."""

import asyncio
import secrets

import numpy as np

SECRET = "a secret that only these tests use"
KIB, MIB, GIB = 1 << 10, 1 << 20, 1 << 30


def pattern(nbytes, seed=0):
    """Bytes that depend on their position, since a constant would hide misplacement."""
    return np.random.PCG64(seed).random_raw(nbytes // 8 + 1).view(np.uint8)[:nbytes]


def shm_url():
    return f"shm://test-{secrets.token_hex(6)}"


async def eventually(condition, seconds=20):
    async with asyncio.timeout(seconds):
        while not condition():
            await asyncio.sleep(0.005)


async def stays_pending(future, seconds=0.1):
    return bool((await asyncio.wait([future], timeout=seconds))[1])


def expose(pair, array, access="rwa"):
    """Registers the array at the server, and returns the client's view of it."""
    return pair.to_server.attach(pair.server.register(array, access=access).token)
