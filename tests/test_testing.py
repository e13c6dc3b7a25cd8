"""What `aiotbrdma.testing` gives to the tests of other programs."""

import socket
import threading

import pytest

from aiotbrdma.testing import Cable


class StalledCable(Cable):
    """Holds the bytes with which a cut becomes due."""

    def __init__(self, url):
        super().__init__(url)
        self.has_stalled, self.may_go_on = threading.Event(), threading.Event()

    def alter(self, data, direction):
        self.has_stalled.set()
        self.may_go_on.wait()
        return data


@pytest.fixture
def server():
    with socket.create_server(("127.0.0.1", 0)) as sock:
        sock.settimeout(30)
        yield sock


@pytest.fixture
def cable(server):
    with StalledCable(f"tcp://127.0.0.1:{server.getsockname()[1]}") as stalled:
        yield stalled
        stalled.may_go_on.set()


def ends(cable, server):
    near = socket.create_connection(("127.0.0.1", int(cable.url.rpartition(":")[2])), 30)
    return near, server.accept()[0]


def test_a_cut_that_was_due_does_not_outlast_mend(cable, server):
    near, far = ends(cable, server)
    with near, far:
        cable.cut(after_bytes=3)
        near.sendall(b"12345")
        assert cable.has_stalled.wait(30)
        cable.mend()
        cable.may_go_on.set()
        # Bytes were lost, so this connection ends.
        assert far.recv(9, socket.MSG_WAITALL) == b"123"
    near, far = ends(cable, server)
    with near, far:
        near.sendall(b"again")
        assert far.recv(5, socket.MSG_WAITALL) == b"again"


def test_the_other_direction_ends_only_with_the_cut(cable, server):
    near, far = ends(cable, server)
    with near, far:
        cable.cut(after_bytes=3)
        near.sendall(b"123")
        assert cable.has_stalled.wait(30)
        far.sendall(b"reply")
        near.settimeout(0.1)
        with pytest.raises(TimeoutError):
            near.recv(9)
        cable.may_go_on.set()
        near.settimeout(30)
        assert near.recv(9) == b""
