"""RDMA for asyncio over Thunderbolt and USB4 cables."""

from aiotbrdma._channel import Channel, Notification
from aiotbrdma._connection import Connection
from aiotbrdma._endpoint import Endpoint, run
from aiotbrdma._errors import (
    AccessError,
    AuthenticationError,
    ConnectError,
    ConnectionClosedError,
    MismatchError,
    PeerLostError,
    RdmaError,
    TokenError,
)
from aiotbrdma._group.group import Group
from aiotbrdma._listener import Listener
from aiotbrdma._policy import DefaultPolicy, Policy, RailPlan, RailStats
from aiotbrdma._region import Region
from aiotbrdma._remote import RemoteRegion

__all__ = [
    "AccessError",
    "AuthenticationError",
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
    "RemoteRegion",
    "TokenError",
    "run",
]
