"""UCX through ucxx's asyncio API."""

import os

import numpy as np

from benchmarks.contenders import Stopwatch, payload, room, until_the_end, verify

from support.processes import tell

NEEDS_MODULE = "ucxx"


async def serve(job):
    import ucxx

    target, answer = room(job), np.zeros(1, np.uint8)

    async def receive(endpoint):
        while True:
            for part in target.reshape(job["depth"], -1):
                await endpoint.recv(part)
            await endpoint.send(answer)

    listener = ucxx.create_listener(receive, job["port"])
    tell(listener.port)
    await until_the_end()
    verify(target, job)
    os._exit(0)  # its teardown may hang


async def run(job, port):
    import ucxx

    endpoint, watch = await ucxx.create_endpoint(job["hosts"][0], port), Stopwatch(job)
    messages, answer = list(payload(job).reshape(job["depth"], -1)), np.zeros(1, np.uint8)
    for _ in watch:
        for message in messages:
            await endpoint.send(message)
        await endpoint.recv(answer)
    watch.report()
    os._exit(0)
