"""Making the engine's rails. Each takes its own duplicate of the descriptors."""

from aiotbrdma._engine.native import Handle, checked, lib


def tcp_rail(socket_fd: int) -> Handle:
    return checked(lib.tbr_tcp_rail(socket_fd))


def shm_rail(socket_fd: int, memory_fd: int, *, dialler: bool, peer_pid: int) -> Handle:
    return checked(lib.tbr_shm_rail(socket_fd, memory_fd, dialler, peer_pid))


def can_pull_from(pid: int) -> bool:
    return lib.tbr_shm_can_pull(pid)


NO_OPENSSL = "OpenSSL's libcrypto is not installed (on Debian: apt install libssl3)"


def can_encrypt() -> bool:
    return lib.tbr_can_encrypt()


def sealed_rail(inner: Handle, key_out: bytes, key_in: bytes) -> Handle:
    return checked(lib.tbr_sealed_rail(inner, key_out, key_in))
