"""Making the engine's rails. Each takes its own duplicate of the descriptors."""

from aiotbrdma._engine.native import Handle, checked, lib


def tcp_rail(socket_fd: int) -> Handle:
    return checked(lib.tbr_tcp_rail(socket_fd))


def shm_rail(socket_fd: int, memory_fd: int, *, dialler: bool, peer_pid: int) -> Handle:
    return checked(lib.tbr_shm_rail(socket_fd, memory_fd, dialler, peer_pid))


def can_pull_from(pid: int) -> bool:
    return lib.tbr_shm_can_pull(pid)
