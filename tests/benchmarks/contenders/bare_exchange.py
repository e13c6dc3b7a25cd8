"""Two blocking Python sockets, each of which sends its array and receives the other's."""

import socket

from benchmarks.contenders import Stopwatch, payload, room, verify
from benchmarks.contenders.sockets import new_socket

from support.processes import tell


def serve(job):
    source, target = payload(job), room(job)
    with new_socket(job) as listener:
        listener.bind((job["hosts"][0], job["port"]))
        listener.listen()
        tell(None)
        with listener.accept()[0] as sock:
            while sock.send(source) and sock.recv_into(target, 0, socket.MSG_WAITALL):
                pass
    verify(target, job)


def run(job, _):
    source, target, watch = payload(job), room(job), Stopwatch(job)
    with new_socket(job) as sock:
        sock.connect((job["hosts"][0], job["port"]))
        for _ in watch:
            sock.sendall(source)
            sock.recv_into(target, 0, socket.MSG_WAITALL)
        watch.report()
        sock.recv_into(target, 0, socket.MSG_WAITALL)
    verify(target, job)
