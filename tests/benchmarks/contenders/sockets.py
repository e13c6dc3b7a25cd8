"""One blocking Python socket. With `job["multipath"]`, the kernel's MPTCP."""

import socket

from benchmarks.contenders import Stopwatch, payload, room, verify

from support.processes import tell

# A Python that was built with old headers lacks it.
IPPROTO_MPTCP = 262


def new_socket(job):
    sock = socket.socket(proto=IPPROTO_MPTCP if job.get("multipath") else 0)
    sock.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return sock


def serve(job):
    target = room(job)
    with new_socket(job) as listener:
        # Subflows arrive at the other addresses of the namespace.
        listener.bind(("" if job.get("multipath") else job["hosts"][0], job["port"]))
        listener.listen()
        tell(job["port"])
        with listener.accept()[0] as sock:
            while sock.recv_into(target, 0, socket.MSG_WAITALL):
                sock.send(b"!")
    verify(target, job)


def run(job, port):
    source, watch = payload(job), Stopwatch(job)
    with new_socket(job) as sock:
        sock.connect((job["hosts"][0], port))
        for _ in watch:
            sock.sendall(source)
            sock.recv(1)
        watch.report()
