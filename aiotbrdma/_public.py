"""The names of the package, which loads them at the first use of one."""

from aiotbrdma._api.batching import batch
from aiotbrdma._api.channel import Channel, Notification
from aiotbrdma._api.connection import Connection
from aiotbrdma._api.endpoint import Endpoint, run
from aiotbrdma._api.listener import Listener
from aiotbrdma._api.region import Region
from aiotbrdma._api.remote import RemoteRegion
from aiotbrdma._api.remote_dict import RemoteDict
from aiotbrdma._control.policy import DefaultPolicy, Policy
from aiotbrdma._errors import (
    AccessError,
    AuthenticationError,
    CallError,
    ConnectError,
    ConnectionClosedError,
    MismatchError,
    PeerLostError,
    RdmaError,
    TokenError,
)
from aiotbrdma._group.group import Group
from aiotbrdma._rails.rail import RailPlan, RailStats

__all__ = [
    "AccessError",
    "AuthenticationError",
    "CallError",
    "Channel",
    "ConnectError",
    "Connection",
    "ConnectionClosedError",
    "DefaultPolicy",
    "Endpoint",
    "Group",
    "Listener",
    "MismatchError",
    "Notification",
    "PeerLostError",
    "Policy",
    "RailPlan",
    "RailStats",
    "RdmaError",
    "Region",
    "RemoteDict",
    "RemoteRegion",
    "TokenError",
    "batch",
    "run",
]
