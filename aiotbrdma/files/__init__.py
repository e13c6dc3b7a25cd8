"""Copying files and trees over a connection: verified, resumable, and in bounded memory.

A copy appears under its name only when it is whole. One that is broken off or cancelled closes its
connection, and keeps what has arrived, so that the same call later sends only the rest.
"""

from aiotbrdma.files._calls import pull, push
from aiotbrdma.files._protocol import PeerFileError, Progress
from aiotbrdma.files._server import serve

__all__ = ["PeerFileError", "Progress", "pull", "push", "serve"]
