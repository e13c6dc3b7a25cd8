"""What `aiotbrdma bench` does on a connection: it checks every operation, and then times them."""

import asyncio
import contextlib
import hashlib
import statistics
import time
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass

import numpy as np

from aiotbrdma import AccessError, Connection, Endpoint, RdmaError, RemoteRegion
from aiotbrdma._api.buffers import Array

SIZES = (64, 4 << 10, 64 << 10, 1 << 20, 16 << 20, 64 << 20)
_ARENA_BYTES = max(SIZES)
_DEEPEST = 256
_LEAST_ROUNDS = 3
_PEER_SECONDS = 30
_GREETING = b"aiotbrdma bench 1"
_ECHO, _DIGEST, _NOTICE = b"e", b"d", b"n"


class WrongDataError(RdmaError):
    pass


@dataclass(frozen=True)
class Timing:
    """Medians, for one operation at one size."""

    operation: str
    nbytes: int
    latency_seconds: float
    operations_per_second: float
    bytes_per_second: float


async def serve(endpoint: Endpoint, connection: Connection) -> None:
    """The passive end. Only messages and notifications need it to do anything."""
    arena = endpoint.empty(_ARENA_BYTES, np.uint8)
    arena[:] = 0
    async with endpoint.register(arena, access="rwa", peer=connection) as region:
        await connection.send(_GREETING + region.token)
        while True:
            request = await connection.recv(_ARENA_BYTES)
            if request[:1] == _DIGEST:
                await connection.send(_digest(arena[: int.from_bytes(request[1:9], "little")]))
            elif request[:1] == _NOTICE:
                await connection.send(str((await connection.notification()).imm).encode())
            else:
                await connection.send(request)


def _digest(array: Array) -> bytes:
    return hashlib.sha256(array.data).digest()


def _expect(holds: object, what: str) -> None:
    if not holds:
        raise WrongDataError(f"{what} gave wrong data")


class Workload:
    def __init__(self, endpoint: Endpoint, connection: Connection, remote: RemoteRegion) -> None:
        self.doing = "checking"
        self._connection = connection
        self._remote = remote
        self._source = endpoint.empty(_ARENA_BYTES, np.uint8)
        self._target = endpoint.empty(_ARENA_BYTES, np.uint8)
        self._source.view(np.uint64)[:] = np.random.PCG64().random_raw(_ARENA_BYTES // 8)

    @classmethod
    async def start(cls, endpoint: Endpoint, connection: Connection) -> "Workload":
        greeting = bytearray()
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_PEER_SECONDS):
                greeting = await connection.recv(1 << 16)
        if not greeting.startswith(_GREETING):
            raise RdmaError(f"peer {connection.peer!r} is not running `aiotbrdma bench --listen`")
        return cls(endpoint, connection, connection.attach(bytes(greeting[len(_GREETING) :])))

    async def _ask(self, request: bytes) -> bytearray:
        await self._connection.send(request)
        return await self._connection.recv(_ARENA_BYTES)

    async def check(self) -> list[str]:
        """Returns the names of what it checked."""
        checks = {
            "write and read": self._check_write_and_read,
            "immediates": self._check_immediate,
            "picked rows": self._check_rows,
            "messages": self._check_messages,
            "atomics": self._check_atomics,
            "accumulate": self._check_accumulate,
            "order": self._check_order,
            "cancellation": self._check_cancellation,
            "access checks": self._check_access,
        }
        for name, check in checks.items():
            _expect(await check(), name)
        return list(checks)

    async def _check_write_and_read(self) -> bool:
        odd = self._source[3 : (5 << 20) + 4]
        view = self._remote[1 : 1 + len(odd)]
        await view.write(odd)
        return np.array_equal(await view.read(), odd)

    async def _check_immediate(self) -> bool:
        await self._remote[: 1 << 20].write(self._source[: 1 << 20], imm=2**64 - 1)
        return await self._ask(_NOTICE) == str(2**64 - 1).encode()

    async def _check_rows(self) -> bool:
        rows, picked = self._remote.reshape(-1, 4096), [9, 2, 700]
        data = self._source[: 3 * 4096].reshape(3, -1)
        await rows[picked].write(data)
        return np.array_equal(await rows[picked[::-1]].read(), data[::-1])

    async def _check_messages(self) -> bool:
        messages = [_ECHO + self._source[:size].tobytes() for size in (0, 1000, 6 << 20)]
        return [await self._ask(message) for message in messages] == messages

    async def _check_atomics(self) -> bool:
        word = self._remote.view(np.int64)[0]
        await word.write(np.int64(5))
        olds = [await word.fetch_add(-7), await word.compare_swap(-2, 9), await word.fetch_add(0)]
        return olds == [5, -2, 9]

    async def _check_accumulate(self) -> bool:
        numbers = self._source[: 1 << 20].astype(np.float32)
        view = self._remote.view(np.float32)[: len(numbers)]
        view.write(numbers)
        view.accumulate(numbers)
        return np.array_equal(await view.read(), 2 * numbers)

    async def _check_order(self) -> bool:
        view = self._remote[: 1 << 20]
        for start in range(8):
            view.write(self._source[start : start + (1 << 20)], fence=start == 4)
        return np.array_equal(await view.read(), self._source[7 : 7 + (1 << 20)])

    async def _check_cancellation(self) -> bool:
        self._remote.write(self._source).cancel()
        return await self._check_write_and_read()

    async def _check_access(self) -> bool:
        try:
            await self._connection.region("no such region")
        except AccessError:
            return True
        return False

    async def rate_of_writes(self, nbytes: int, seconds: float) -> float:
        """In bytes a second, with a few outstanding."""
        source, parts = self._source[: 4 * nbytes], self._remote[: 4 * nbytes].reshape(4, -1)
        source += 1

        def write_all() -> Awaitable[object]:
            return asyncio.gather(
                *(parts[at].write(part) for at, part in enumerate(source.reshape(4, -1)))
            )

        rate = len(source) / await _median_seconds(write_all, seconds)
        await self._verify_written(source)
        return rate

    async def _verify_written(self, source: Array) -> None:
        digest = await self._ask(_DIGEST + len(source).to_bytes(8, "little"))
        _expect(digest == _digest(source), "a write")

    async def measure(self, nbytes: int, seconds: float) -> list[Timing]:
        depth = min(_DEEPEST, _ARENA_BYTES // nbytes)
        spans = [slice(at * nbytes, (at + 1) * nbytes) for at in range(depth)]
        source, target = self._source[: depth * nbytes], self._target[: depth * nbytes]
        source += 1  # what an earlier size left at the peer must not pass for this one's
        target[:] = 0
        writes = [(self._remote[span].write, source[span]) for span in spans]
        reads = [(self._remote[span].read, target[span]) for span in spans]
        timings = [await self._time("write", writes, seconds)]
        await self._verify_written(source)
        timings.append(await self._time("read", reads, seconds))
        _expect(np.array_equal(source, target), f"a read of {nbytes} bytes")
        return timings

    async def _time(
        self,
        name: str,
        calls: Sequence[tuple[Callable[[Array], Awaitable[object]], Array]],
        seconds: float,
    ) -> Timing:
        first_call, first_array = calls[0]
        nbytes = first_array.nbytes
        self.doing = f"{name}s of {nbytes} bytes"

        def all_at_once() -> Awaitable[None]:
            for call, array in calls:
                call(array)
            return self._connection.flush()

        latency = await _median_seconds(lambda: first_call(first_array), seconds / 2)
        rate = len(calls) / await _median_seconds(all_at_once, seconds / 2)
        return Timing(name, nbytes, latency, rate, rate * nbytes)


async def _median_seconds(start: Callable[[], Awaitable[object]], seconds: float) -> float:
    samples: list[float] = []
    now = time.perf_counter()
    end = now + seconds
    while now < end or len(samples) < _LEAST_ROUNDS:
        began = time.perf_counter()
        await start()
        now = time.perf_counter()
        samples.append(now - began)
    return statistics.median(samples)
