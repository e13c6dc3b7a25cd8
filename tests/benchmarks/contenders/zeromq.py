"""pyzmq's asyncio sockets, without copies."""

import numpy as np

from benchmarks.contenders import Stopwatch, payload, verify

from support.processes import tell

NEEDS_MODULE = "zmq"


def new_socket():
    import zmq.asyncio

    return zmq.asyncio.Context.instance().socket(zmq.PAIR)


async def serve(job):
    with new_socket() as sock:
        sock.bind(url := f"tcp://{job['hosts'][0]}:{job['port']}")
        tell(url)
        batch = []
        while len(frame := await sock.recv(copy=job["nbytes"] < 65536)):
            batch = [frame] if len(batch) == job["depth"] else [*batch, frame]
            if len(batch) == job["depth"]:
                await sock.send(b"!")
    verify(np.concatenate([np.frombuffer(frame, np.uint8) for frame in batch]), job)


async def run(job, url):
    messages, watch = list(payload(job).reshape(job["depth"], -1)), Stopwatch(job)
    with new_socket() as sock:
        sock.connect(url)
        for _ in watch:
            for message in messages:
                await sock.send(message, copy=False)
            await sock.recv()
        watch.report()
        await sock.send(b"")
    sock.context.term()
