"""aiotbrdma. `job["work"]` names one of the functions below."""

import asyncio
import contextlib
import time
from functools import partial

import numpy as np

import aiotbrdma as rdma
from benchmarks.contenders import Stopwatch, payload, room, until_the_end, verify

from support import KIB, MIB, pattern
from support.processes import tell


def endpoint_for(job):
    return rdma.Endpoint(encrypt=job.get("encrypt", False))


def placed(endpoint, array, job):
    if not job.get("own_memory"):
        return array
    own = endpoint.empty(array.shape, array.dtype)
    own[:] = array
    return own


def picked_rows(job):
    return np.random.default_rng(0).permutation(2 * job["rows"])[: job["rows"]]


async def serve(job):
    async with endpoint_for(job) as endpoint:
        source, target = placed(endpoint, payload(job), job), placed(endpoint, room(job), job)
        endpoint.register(source, "source")
        endpoint.register(target, "target", access="w")
        endpoint.register(np.zeros(64 * MIB, np.uint8), "bulk", access="w")
        if "rows" in job:
            table = np.ones((2 * job["rows"], job["nbytes"] // job["rows"]), np.uint8)
            endpoint.register(table, "table", access="w")
        if "tensors" in job:
            parts = source.reshape(job["tensors"], -1)
            endpoint.register_dict(
                {f"t{at}": t.copy() for at, t in enumerate(parts)}, "dict", access="rw"
            )
        if "heads" in job:
            cache = np.ones((job["nbytes"] // 4096, job["heads"], 4096), np.uint8)
            cache[:, 1] = source.reshape(-1, 4096)
            endpoint.register(cache, "cache", access="rw")
        slots = target.reshape(job.get("regions", 1), -1)
        for number, slot in enumerate(slots):
            endpoint.register(slot, f"slot {number}", access="w")
        endpoint.handle("echo", answer)
        urls = job.get("listen") or [f"tcp://{host}:{job['port']}" for host in job["hosts"]]
        listener = await endpoint.listen(*([] if job.get("finds") else urls))
        tell({"urls": job.get("connect") or listener.urls})
        if job["work"] in ("round_trip", "beside_starved"):
            await echo(listener)
        await until_the_end()
        if "rows" in job:
            target = table[picked_rows(job)].reshape(-1)
        verify(source if job["work"] in ("read", "dict_of", "head_of") else target, job)


async def run(job, address):
    async with endpoint_for(job) as endpoint:
        urls = [url + job.get("options", "") for url in address["urls"]]
        connection = await endpoint.connect(*(job["hosts"][:1] if job.get("finds") else urls))
        await globals()[job["work"]](job | address, endpoint, connection)


def _slots(job, remote, array):
    return zip(remote.reshape(job["depth"], -1), array.reshape(job["depth"], -1), strict=True)


async def _time_calls(job, calls):
    watch = Stopwatch(job)
    *earlier, (last_call, last_array) = calls
    for _ in watch:
        posted = [call(array) for call, array in earlier] if earlier else ()
        await last_call(last_array)
        for operation in posted:
            if not operation.done():
                await operation
    watch.report()


async def write(job, endpoint, connection):
    remote, source = await connection.region("target"), placed(endpoint, payload(job), job)
    await _time_calls(job, [(view.write, part) for view, part in _slots(job, remote, source)])


async def fenced(job, endpoint, connection):
    slots = _slots(job, await connection.region("target"), payload(job))
    await _time_calls(job, [(partial(view.write, fence=True), part) for view, part in slots])


async def read(job, endpoint, connection):
    remote, target = await connection.region("source"), placed(endpoint, room(job), job)
    await _time_calls(job, [(view.read, part) for view, part in _slots(job, remote, target)])
    verify(target, job)


async def both_ways(job, endpoint, connection):
    """Each direction runs on its own, and the slower one counts."""
    other = await endpoint.connect(*job["urls"]) if job.get("apart") else connection.channel(1)
    back, fetched, ends = await other.region("source"), room(job), []

    async def fetch_for_ever():
        while True:
            await back.read(fetched)
            ends.append(time.monotonic())

    remote, source, watch = await connection.region("target"), payload(job), Stopwatch(job)
    async with _meanwhile(fetch_for_ever()):
        for _ in watch:
            await remote.write(source)
    watch.report(seconds=max(np.median(np.diff(ends)), np.median(np.diff(watch.times))))
    verify(fetched, job)


@contextlib.asynccontextmanager
async def _meanwhile(coroutine):
    task = asyncio.create_task(coroutine)
    yield
    assert task.cancel(), task.exception()
    await asyncio.wait([task])


async def beside_bulk(job, endpoint, connection):
    bulk, load = await connection.channel(1).region("bulk"), pattern(64 * MIB)

    async def push_for_ever():
        while True:
            await bulk.write(load)

    remote, source, watch, waits = (
        await connection.region("target"),
        payload(job),
        Stopwatch(job),
        [],
    )
    async with _meanwhile(push_for_ever()):
        for _ in watch:
            await asyncio.sleep(0.001)
            began = time.monotonic()
            await remote.write(source)
            waits.append(time.monotonic() - began)
    watch.report(p99=np.quantile(waits[-len(watch.times) :], 0.99))


async def scatter(job, endpoint, connection):
    table, rows = await connection.region("table"), picked_rows(job)
    await _time_calls(job, [(lambda source: table[rows].write(source), payload(job))])


async def dict_of(job, endpoint, connection):
    """With `job["writes"]` it writes what is there already, and so can verify in the same way."""
    remote = await connection.region_dict("dict")
    parts = (payload if job.get("writes") else room)(job).reshape(len(remote), -1)
    tensors = {name: part.copy() for name, part in zip(remote, parts, strict=True)}
    await _time_calls(job, [(remote.write if job.get("writes") else remote.read, tensors)])
    verify(np.concatenate([*(await remote.read() if job.get("writes") else tensors).values()]), job)


async def head_of(job, endpoint, connection):
    cache, array = await connection.region("cache"), (payload if job.get("writes") else room)(job)

    def move(array):
        return cache[:, 1].write(array) if job.get("writes") else cache[:, 1].read(array)

    await _time_calls(job, [(move, array)])
    verify((await cache[:, 1].read()).reshape(-1) if job.get("writes") else array, job)


async def spread(job, endpoint, connection):
    """Writes in turn to each of `regions`, or on each of `channels`, or to each of `peers`."""
    slots = payload(job).reshape(job["depth"], -1)
    if "regions" in job:
        regions = [await connection.region(f"slot {n}") for n in range(job["regions"])]
        views = [view for region in regions for view in region.reshape(-1, job["nbytes"])]
        order = np.arange(len(slots)).reshape(len(regions), -1).T.reshape(-1)
    else:
        ways = [connection.channel(number) for number in range(job.get("channels", 1))]
        ways += [await endpoint.connect(*job["urls"]) for _ in range(job.get("peers", 1) - 1)]
        wholes = [(await way.region("target")).reshape(len(slots), -1) for way in ways]
        order = range(len(slots))
        views = [wholes[at % len(wholes)][at] for at in order]
    await _time_calls(job, [(views[at].write, slots[at]) for at in order])


async def round_trip(job, endpoint, connection):
    source, watch = payload(job).tobytes(), Stopwatch(job)
    for _ in watch:
        await connection.send(source)
        echo = await connection.recv()
    watch.report()
    await (await connection.region("target")).write(echo)


async def answer(_, request):
    return request


async def call(job, endpoint, connection):
    source, watch = payload(job).tobytes(), Stopwatch(job)
    for _ in watch:
        echo = await connection.call("echo", source)
    watch.report()
    await (await connection.region("target")).write(echo)


async def beside_starved(job, endpoint, connection):
    """A message and its echo, while each of `starved` channels has a send that waits for credit."""
    for number in range(1, 17):
        await connection.channel(number).send(bytes(4 * MIB - 32 * KIB))
    load, source, watch = bytes(MIB), payload(job), Stopwatch(job)
    waiting = [connection.channel(100 + number).send(load) for number in range(job["starved"])]
    for _ in watch:
        await connection.send(source)
        echo = await connection.recv()
    watch.report()
    assert not any(send.done() for send in waiting)
    await (await connection.region("target")).write(echo)
    connection.abort()


async def echo(listener):
    connection = await listener.accept()
    with contextlib.suppress(rdma.ConnectionClosedError):
        while True:
            await connection.send(await connection.recv())


async def trickle(job, endpoint, connection):
    """One write every `pause` seconds, with a receive posted."""
    remote, source, watch = await connection.region("target"), payload(job), Stopwatch(job)
    async with _meanwhile(connection.recv()):
        for _ in watch:
            await remote.write(source)
            await asyncio.sleep(job["pause"])
        watch.report()


async def timeline(job, endpoint, connection):
    """Also reports when each rail last went a step without delivering anything."""
    remote, source, watch = await connection.region("target"), payload(job), Stopwatch(job)
    idle_at, sent = [0.0] * len(connection.rails), [0] * len(connection.rails)
    for _ in watch:
        await remote.write(source)
        for at, rail in enumerate(connection.rails):
            if rail.state == "down" or rail.bytes_sent == sent[at]:
                idle_at[at] = time.monotonic()
            sent[at] = rail.bytes_sent
    watch.report(idle_at=idle_at)
