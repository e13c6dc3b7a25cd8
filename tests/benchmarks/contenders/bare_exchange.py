"""Two blocking Python sockets, each of which sends its array and receives the other's."""

import socket
import time

import numpy as np

from benchmarks.contenders import Stopwatch, compute, payload, room, verify
from benchmarks.contenders.sockets import new_socket

from support.processes import tell

ONE = {"depth": 1}


def serve(job):
    source, target = payload(job | ONE), room(job | ONE)
    with new_socket(job) as listener:
        listener.bind((job["hosts"][0], job["port"]))
        listener.listen()
        tell(None)
        with listener.accept()[0] as sock:
            while sock.send(source) and sock.recv_into(target, 0, socket.MSG_WAITALL):
                compute(job)
    verify(target, job | ONE)


def run(job, _):
    source, target, watch = payload(job | ONE), room(job | ONE), Stopwatch(job)
    with new_socket(job) as sock:
        waits = []
        sock.connect((job["hosts"][0], job["port"]))
        for _ in watch:
            for _ in range(job["depth"]):
                compute(job)
                began = time.perf_counter()
                sock.sendall(source)
                sock.recv_into(target, 0, socket.MSG_WAITALL)
                waits.append(time.perf_counter() - began)
        watch.report(p50=np.median(waits), p99=np.quantile(waits, 0.99))
        sock.recv_into(target, 0, socket.MSG_WAITALL)
    verify(target, job | ONE)
