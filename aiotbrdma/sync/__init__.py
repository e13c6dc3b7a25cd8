"""The same API with blocking calls, for scripts and notebooks. Any thread may use it.

Transfers wait on the engine directly. Setting up, and large collectives, run on an event loop that
each endpoint keeps on a thread of its own. Ctrl-C or a `timeout` cancels the call that it ends.
"""

from aiotbrdma.sync._connection import Channel, Connection
from aiotbrdma.sync._endpoint import Endpoint, Listener
from aiotbrdma.sync._group import Group
from aiotbrdma.sync._regions import Region, RemoteDict, RemoteRegion

__all__ = [
    "Channel",
    "Connection",
    "Endpoint",
    "Group",
    "Listener",
    "Region",
    "RemoteDict",
    "RemoteRegion",
]
