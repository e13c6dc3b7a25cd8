"""A bare loop of reads and writes on a stream device, with no framing and no checks."""

import os
import select

from benchmarks.contenders import Stopwatch, payload, room, verify, wait_for_the_end

from support.processes import tell

CALL_BYTES = 256 << 10


def open_stream(url):
    return os.open(url.removeprefix("tb://"), os.O_RDWR | os.O_NONBLOCK)


def move(fd, memory, *, out):
    """Returns False if the other end has closed."""
    memory = memoryview(memory)
    while memory:
        try:
            count = (os.writev if out else os.readv)(fd, [memory[:CALL_BYTES]])
        except BlockingIOError:
            select.select([fd] * (not out), [fd] * out, [])
            continue
        if not count:
            return False
        memory = memory[count:]
    return True


def serve(job):
    fd, target = open_stream(job["listen"][0]), room(job)
    tell(job["connect"][0])
    while move(fd, target, out=False):
        move(fd, b"!", out=True)
    wait_for_the_end()
    verify(target, job)


def run(job, url):
    fd, source, watch = open_stream(url), payload(job), Stopwatch(job)
    for _ in watch:
        move(fd, source, out=True)
        move(fd, bytearray(1), out=False)
    watch.report()
