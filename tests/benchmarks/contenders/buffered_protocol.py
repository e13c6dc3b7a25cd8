"""uvloop's BufferedProtocol, receiving each message into its place. Each batch is answered."""

import asyncio

from benchmarks.contenders import Stopwatch, payload, room, until_the_end, verify

from support.processes import tell

ANSWER = bytes(64)


class Receiver(asyncio.BufferedProtocol):
    def __init__(self, memory, message_bytes, on_full):
        self.memory, self.message_bytes, self.on_full = memoryview(memory), message_bytes, on_full
        self.filled = 0

    def connection_made(self, transport):
        self.transport = transport

    def get_buffer(self, _):
        filled = self.filled
        return self.memory[filled : filled - filled % self.message_bytes + self.message_bytes]

    def buffer_updated(self, nbytes):
        self.filled += nbytes
        if self.filled == len(self.memory):
            self.filled = 0
            self.on_full()


async def serve(job):
    target = room(job)
    receiver = Receiver(target, job["nbytes"], lambda: receiver.transport.write(ANSWER))
    loop = asyncio.get_running_loop()
    async with await loop.create_server(lambda: receiver, job["hosts"][0], job["port"]):
        tell(job["port"])
        await until_the_end()
    verify(target, job)


async def run(job, port):
    loop, watch = asyncio.get_running_loop(), Stopwatch(job)
    receiver = Receiver(bytearray(ANSWER), len(ANSWER), lambda: answered.set_result(None))
    transport, _ = await loop.create_connection(lambda: receiver, job["hosts"][0], port)
    messages = [part.data for part in payload(job).reshape(job["depth"], -1)]
    for _ in watch:
        answered = loop.create_future()
        for message in messages:
            transport.write(message)
        await answered
    watch.report()
    transport.close()
