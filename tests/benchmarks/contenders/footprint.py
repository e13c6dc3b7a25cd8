"""One huge write by aiotbrdma, and how far it raises the peak memory of both processes."""

import resource
import zlib

import numpy as np

import aiotbrdma as rdma

from support.processes import tell


def peak_bytes():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024


async def serve(job):
    target = np.ones(job["nbytes"], np.uint8)
    before = peak_bytes()
    async with rdma.Endpoint() as endpoint:
        endpoint.register(target, "target", access="w")
        listener = await endpoint.listen(
            *job.get("listen", [f"tcp://{job['hosts'][0]}:{job['port']}"])
        )
        tell(listener.urls)
        connection = await listener.accept()
        assert (await connection.notification()).imm == zlib.crc32(target)
        await connection.send(str(peak_bytes() - before).encode())


async def run(job, urls):
    source = np.arange(job["nbytes"] // 8)
    before = peak_bytes()
    tell("warm")
    async with rdma.Endpoint() as endpoint:
        connection = await endpoint.connect(*urls)
        await (await connection.region("target")).write(source, imm=zlib.crc32(source))
        tell({"growth": max(int(await connection.recv()), peak_bytes() - before)})
