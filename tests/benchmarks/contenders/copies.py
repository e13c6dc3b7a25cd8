"""One thread's memcpy, or with `job["across"]`, its process_vm_writev into another process."""

import ctypes
import os

from benchmarks.contenders import Stopwatch, payload, room, verify, wait_for_the_end

from support.processes import tell


def serve(job):
    target = room(job)
    tell([os.getpid(), target.ctypes.data])
    wait_for_the_end()
    if job.get("across"):
        verify(target, job)


def run(job, address):
    source, target, watch = payload(job), room(job), Stopwatch(job)
    if job.get("across"):
        write, word = ctypes.CDLL(None).process_vm_writev, ctypes.c_size_t
        ours, theirs = ((word * 2)(at, source.nbytes) for at in (source.ctypes.data, address[1]))
        for _ in watch:
            assert write(address[0], ours, word(1), theirs, word(1), word(0)) == source.nbytes
    else:
        for _ in watch:
            target[:] = source
        verify(target, job)
    watch.report()
