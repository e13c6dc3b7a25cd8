"""Making the engine's rails. Each takes its own duplicate of the descriptors."""

import os

from aiotbrdma._engine.native import Handle, Library, checked, ffi, lib

NO_OPENSSL = "OpenSSL's libcrypto is not installed (on Debian: apt install libssl3)"


class RailMaker:
    """Makes rails in the process that has the engine."""

    def __init__(self, library: Library = lib) -> None:
        self._lib = library
        # None if that is this process.
        self.pid: int | None = getattr(library, "pid", None)

    def tcp(self, socket_fd: int) -> Handle:
        return checked(self._lib.tbr_tcp_rail(socket_fd))

    def shm(self, socket_fd: int, memory_fd: int, *, dialler: bool, peer_pid: int) -> Handle:
        return checked(self._lib.tbr_shm_rail(socket_fd, memory_fd, dialler, peer_pid))

    def can_pull_from(self, pid: int) -> bool:
        return self._lib.tbr_shm_can_pull(pid)

    def stream(self, device_fd: int, report_fd: int, ring_frames: int) -> Handle:
        return checked(self._lib.tbr_stream_rail(device_fd, report_fd, ring_frames))

    def sealed(self, inner: Handle, key_out: bytes, key_in: bytes) -> Handle:
        return checked(self._lib.tbr_sealed_rail(inner, key_out, key_in))


def x25519(scalar: bytes, point: bytes = b"\x09" + bytes(31)) -> bytes | None:
    """The shared key, or with no point ours. None without OpenSSL, or for a small-order point."""
    product = ffi.new("uint8_t[32]")
    return bytes(product) if lib.tbr_x25519(product, scalar, point) else None


can_encrypt = lib.tbr_can_encrypt
# Returns 0, or an error number that says what is missing.
verbs_support = lib.tbr_verbs_support
close_rail = lib.tbr_rail_close


def verbs_rail(device: str, port: int, gid_index: int, window_bytes: int) -> tuple[Handle, bytes]:
    """Returns the rail, and the address that the peer connects its own to."""
    address = ffi.new("struct tbr_verbs_address *")
    rail = checked(lib.tbr_verbs_rail(os.fsencode(device), port, gid_index, window_bytes, address))
    return rail, bytes(ffi.buffer(address))


def connect_verbs(rail: Handle, remote: bytes, *, peer_is_ready: bool) -> None:
    address = ffi.new("struct tbr_verbs_address *")
    ffi.buffer(address)[:] = remote
    if error := lib.tbr_verbs_connect(rail, address, peer_is_ready):
        raise OSError(error, os.strerror(error))
